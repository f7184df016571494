"""Reads configuration: harnesses, prices, shared budgets and the variables that CI sets."""
