"""Put a dollar cap on any agent loop, and see every dollar in OpenTelemetry."""

from importlib import import_module
from typing import TYPE_CHECKING

from fullsend_otel._core import VERSION as __version__

if TYPE_CHECKING:
    from fullsend_otel._core.errors import BudgetExhausted, ConfigError
    from fullsend_otel._guards.idempotency import ActionUnknown, idempotent
    from fullsend_otel._guards.tool_budget import ToolBudget, ToolDecision
    from fullsend_otel._instrumentation.http import instrument_http
    from fullsend_otel._instrumentation.span_processor import UsageSpanProcessor
    from fullsend_otel._run.iteration import Iteration
    from fullsend_otel._run.result import RunResult
    from fullsend_otel._run.run import Run

__all__ = [
    "ActionUnknown",
    "BudgetExhausted",
    "ConfigError",
    "Iteration",
    "Run",
    "RunResult",
    "ToolBudget",
    "ToolDecision",
    "UsageSpanProcessor",
    "__version__",
    "idempotent",
    "instrument_http",
]

# Loaded on first use: the hook starts on every tool call, and needs none of them.
_MODULES = {
    "ActionUnknown": "_guards.idempotency",
    "BudgetExhausted": "_core.errors",
    "ConfigError": "_core.errors",
    "Iteration": "_run.iteration",
    "Run": "_run.run",
    "RunResult": "_run.result",
    "ToolBudget": "_guards.tool_budget",
    "ToolDecision": "_guards.tool_budget",
    "UsageSpanProcessor": "_instrumentation.span_processor",
    "idempotent": "_guards.idempotency",
    "instrument_http": "_instrumentation.http",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
