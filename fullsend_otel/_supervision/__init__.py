"""Runs an agent's command as the iterations of a `Run`: processes, pipes and signals."""
