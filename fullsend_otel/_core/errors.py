"""The package's exceptions, and the texts that mark a refused request or a cut reply."""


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


# A refusal or a cut reply causes an error in other people's code, which is recognised by these.
NOT_SENT = "fullsend-otel did not send this request"
NOT_SENT_HEADER = "x-fullsend-otel-refused"
CUT = "the run's cap cut this reply"
