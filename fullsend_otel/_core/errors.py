class ConfigError(ValueError):
    """An argument or a configuration file is wrong. Nothing has run."""


class ProxyError(ConfigError):
    """The proxy cannot start."""


class BudgetExhausted(Exception):
    """A limit refused more work. The `Run` block that it leaves turns it into a result."""

    def __init__(self, message: str, stop_reason: str = "max_cost_usd", run_id: str = "") -> None:
        super().__init__(message)
        self.stop_reason = stop_reason
        self.run_id = run_id


# By these the errors that a refusal causes in other people's code are known.
NOT_SENT = "fullsend-otel did not send this request"
NOT_SENT_HEADER = "x-fullsend-otel-refused"
CUT = "the run's cap cut this reply"
