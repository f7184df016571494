store: sqlite:///budgets.sqlite
lease_seconds: 2
budgets:
  - {name: monthly, per: [team], window: month, max_cost_usd: 100}
