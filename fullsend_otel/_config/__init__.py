"""The files that users write: harnesses, prices and shared budgets."""
