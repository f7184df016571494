name: ci
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test]
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          fetch-depth: 0 # the upgrade tests install the released commit
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: make "$TARGET"
        env:
          TARGET: ${{ matrix.target }}

  action:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - id: agent
        uses: ./
        with:
          command: >-
            echo '{"total_cost_usd": 0.25}'
          max-cost-usd: 1
      - run: test "$SPEND" = 0.25
        env:
          SPEND: ${{ steps.agent.outputs.spend }}
