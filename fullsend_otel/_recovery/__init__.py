"""Finishes runs that were killed, and sends what no collector or store has accepted yet."""
