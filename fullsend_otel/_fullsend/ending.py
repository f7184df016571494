"""Tells how an upstream run ended. Upstream records no outcome, only signs of one."""

from __future__ import annotations

from fullsend_otel._fullsend.iterations import ImportedIteration
from fullsend_otel._fullsend.source import Source
from fullsend_otel._fullsend.upstream_trace import recorded_in

_OVER_BUDGET = "max_cost_usd", "fullsend's cap suppressed a retry"
_TIMEOUT = "timeout", "the last iteration ran past timeout_minutes"
_BY_ERROR = {
    "cancel": ("cancelled", ""),
    "timed out": _TIMEOUT,
    "validation failed": ("max_iterations", ""),
}


def ending(source: Source, last: ImportedIteration | None, over_budget: bool) -> tuple[str, str]:
    """The stop reason, and words for it where the usual ones do not fit."""
    root = source.trace.root
    if root and not root.error:
        return "verified", "the pre-script skipped the run" if source.trace.skipped else ""
    if over_budget:
        return _OVER_BUDGET
    if root:
        known = (end for words, end in _BY_ERROR.items() if words in root.error.lower())
        killed_by_runner = -1 in (recorded_in(root).exit_code, last and last.state.exit_code)
        return next(known, _TIMEOUT if killed_by_runner else ("error", ""))
    # Upstream writes metrics.json and the root span on every way out that it lives through.
    if source.trace.root_id or (last and last.cut_short and not source.metrics):
        return "killed", ""
    if last and last.cut_short:
        return "cancelled", "the agent was cancelled, or timed out, before its result"
    if last and last.state.stream_error:
        return "error", last.state.error
    return "unverified", "with no root span, fullsend's files do not say how the run ended"
