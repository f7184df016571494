"""The loop. It asks the budget, then tells telemetry and the run directory."""
