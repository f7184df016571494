"""Runs inside runs: what an inner run and its parent tell each other, and each one's side."""
