budgets: [{name: per-repo, per: [repo], max_cost_usd: 10, max_runs: 5}]
