"""Guards beside the cap: idempotent actions, tool budgets and the hook."""
