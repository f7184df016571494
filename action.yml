name: fullsend-otel
description: Run an agent under a dollar cap, and keep its spend and its trace.
branding: {icon: dollar-sign, color: green}

inputs:
  command:
    description: >-
      The agent's command line. Quotes group words, but no shell reads it.
      It is required, except with resume-from.
  max-cost-usd:
    description: The cap in dollars; 0 is unlimited. With resume-from, how many more it gets.
    required: true
  prompt:
    description: Text for the agent's stdin.
  max-iterations:
    description: How many tries the agent gets. The default is 1.
  validate:
    description: A shell command whose exit status 0 verifies the work.
  flags:
    description: Other flags of `fullsend-otel run`, such as `--label team=web`.
  pack-key:
    description: A secret. With it, a run that a limit stops is uploaded as an encrypted pack.
  resume-from:
    description: The path of a downloaded pack, or of its folder, to go on from. It needs pack-key.
  working-directory:
    description: Where the agent and the validation run.
    default: .
  extras:
    description: The package's extras to install, such as `notify,postgres`.
  python:
    description: The Python, 3.11 or later, to install with.
    default: python3

outputs:
  outcome:
    description: complete, degraded or failed.
    value: ${{ steps.run.outputs.outcome }}
  stop_reason:
    description: Why the run ended, such as verified or max_cost_usd.
    value: ${{ steps.run.outputs.stop_reason }}
  spend:
    description: The best known spend in dollars. Empty if nothing is known.
    value: ${{ steps.run.outputs.spend }}
  cost_source:
    description: reported, estimated, or unknown if a part of the spend is missing.
    value: ${{ steps.run.outputs.cost_source }}
  over_budget:
    description: true if the cap prevented a retry, otherwise false.
    value: ${{ steps.run.outputs.over_budget }}
  run_id:
    description: The run's id.
    value: ${{ steps.run.outputs.run_id }}
  resume_usd:
    description: Dollars that are enough to go on with a stopped run. Empty if it cannot go on.
    value: ${{ steps.run.outputs.resume_usd }}
  pack:
    description: The name of the artifact that holds the pack. Empty if there is none.
    value: ${{ steps.keep-pack.outcome == 'success' && steps.pack.outputs.artifact || '' }}
  output_dir:
    description: The folder that holds the run, for `fullsend-otel show` and `report`.
    value: ${{ steps.install.outputs.work }}/runs

runs:
  using: composite
  steps:
    - id: install
      name: Install fullsend-otel
      shell: bash
      env:
        EXTRAS: ${{ inputs.extras }}
        PYTHON: ${{ inputs.python }}
      # Only our command goes on PATH, so the job keeps its own python and pip.
      run: |
        work=$(mktemp -d "$RUNNER_TEMP/fullsend-otel.XXXXXX")
        "$PYTHON" -m venv "$work/venv"
        "$work/venv/bin/pip" install --quiet --disable-pip-version-check \
          "$(cd "$GITHUB_ACTION_PATH" && pwd)${EXTRAS:+[$EXTRAS]}"
        mkdir "$work/bin" "$work/runs" "$work/artifact" "$work/pack"
        ln -s "$work/venv/bin/fullsend-otel" "$work/bin/"
        echo "$work/bin" >> "$GITHUB_PATH"
        echo "work=$work" >> "$GITHUB_OUTPUT"

    - id: run
      name: Run the agent
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        FULLSEND_ACTION_INPUTS: ${{ toJSON(inputs) }}
        FULLSEND_ACTION_WORK: ${{ steps.install.outputs.work }}
      # With exec, the signal of a cancelled job reaches fullsend-otel.
      run: exec "$FULLSEND_ACTION_WORK/venv/bin/python" "$GITHUB_ACTION_PATH/.github/action/launch.py"

    - id: send
      name: Send the trace
      if: always() && steps.install.outputs.work != ''
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        WORK: ${{ steps.install.outputs.work }}
      # send also finishes a run that was killed, so it is needed with no collector too.
      # The artifact gets two files by name, because the agent's output can hold secrets.
      run: |
        if ! "$WORK/bin/fullsend-otel" send "$WORK/runs" &&
          [ -n "${OTEL_EXPORTER_OTLP_ENDPOINT:-}${OTEL_EXPORTER_OTLP_TRACES_ENDPOINT:-}" ]; then
          echo "::warning title=fullsend-otel::The trace is not delivered. The artifact has a copy."
        fi
        for run in "$WORK"/runs/fs-*/; do
          [ -d "$run" ] || continue
          id=$(basename "$run")
          mkdir "$WORK/artifact/$id"
          find "$run" -maxdepth 1 -type f \( -name metrics.json -o -name run-telemetry.jsonl \) \
            -exec cp {} "$WORK/artifact/$id/" \;
          echo "artifact=spend-$id" >> "$GITHUB_OUTPUT"
        done

    - name: Keep the metrics and the trace
      if: always() && steps.send.outputs.artifact != ''
      uses: actions/upload-artifact@v7
      continue-on-error: true
      with:
        name: ${{ steps.send.outputs.artifact }}
        path: ${{ steps.install.outputs.work }}/artifact

    - id: pack
      name: Pack the stopped run
      # A resume that was cancelled or killed can go on too.
      if: >-
        always() && inputs.pack-key != '' && steps.send.outputs.artifact != '' &&
        (steps.run.outputs.resume_usd != '' || inputs.resume-from != '')
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        FULLSEND_OTEL_PACK_KEY: ${{ inputs.pack-key }}
        WORK: ${{ steps.install.outputs.work }}
        SPEND: ${{ steps.send.outputs.artifact }}
      # Only a run that can be resumed has a command.json.
      run: |
        compgen -G "$WORK/runs/fs-*/command.json" > /dev/null || exit 0
        if "$WORK/bin/fullsend-otel" pack --output-dir "$WORK/runs" -o "$WORK/pack/job.pack"; then
          name="pack-${SPEND#spend-}"
          echo "artifact=$name" >> "$GITHUB_OUTPUT"
          echo "To go on, give the artifact \`$name\` to \`resume-from\`." >> "$GITHUB_STEP_SUMMARY"
        else
          echo "::error title=fullsend-otel::The run is not packed, so it cannot be resumed."
        fi

    - id: keep-pack
      name: Keep the pack
      if: always() && steps.pack.outputs.artifact != ''
      uses: actions/upload-artifact@v7
      with:
        name: ${{ steps.pack.outputs.artifact }}
        path: ${{ steps.install.outputs.work }}/pack
