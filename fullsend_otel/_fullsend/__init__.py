"""Wraps a running `fullsend run`, and imports finished ones. Both read its run directory."""
