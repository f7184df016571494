"""Budgets that many runs share: reservations, and the database that keeps them."""
