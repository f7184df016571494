"""The note that asks an agent for its last answer."""

NOTE = (
    "[fullsend-otel] The budget for this run is spent. Call no more tools. "
    "Give your last answer now, and keep it short: say what is done and what remains."
)
