budgets: [{name: per-team, per: [team], max_cost_usd: 10}]
