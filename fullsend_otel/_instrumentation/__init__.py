"""Finds the model calls that a Python program makes, and charges them to its run."""
