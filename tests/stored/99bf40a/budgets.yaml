if_cost_unknown: keep
store: sqlite:///budgets.sqlite
lease_seconds: 2
budgets:
  - {name: per-pr, per: [work_item], max_cost_usd: 10}
  - {name: monthly, per: [team], window: month, max_cost_usd: 100}
