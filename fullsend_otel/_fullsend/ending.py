"""Tells how a run of fullsend's ended. fullsend records no outcome, only signs of one."""

from __future__ import annotations

from fullsend_otel._core.state import IterationState
from fullsend_otel._fullsend.upstream_run import UpstreamRun
from fullsend_otel._fullsend.upstream_trace import recorded_in
from fullsend_otel._telemetry.spans import Span

_DETAILS = {
    "max_cost_usd": "the cap suppressed a retry",
    "timeout": "the last iteration ran past timeout_minutes",
    "error": "fullsend or its agent failed; fullsend's own output says why",
}
_BY_ERROR = {"context cancel": "cancelled", "timed out": "timeout"}


def ending(upstream: UpstreamRun, last: IterationState | None, cut_short: bool) -> tuple[str, str]:
    """The stop reason, and words for it where the usual ones do not fit.

    `cut_short` says that the output of the `last` iteration stops before the agent's result.
    """
    root, totals = upstream.trace.root, upstream.metrics
    if upstream.stop:
        return upstream.stop.stop_reason, upstream.stop.detail
    if root and not root.error:
        return "verified", "the pre-script skipped the run" if upstream.trace.skipped else ""
    if recorded_in(root).over_budget or (totals and totals.over_budget):
        return "max_cost_usd", _DETAILS["max_cost_usd"]
    if root:
        error, span = root.error.lower(), upstream.trace.agents.get(last.number if last else 0)
        stop_reason = (
            next((reason for words, reason in _BY_ERROR.items() if words in error), "")
            or stopped_by(span)
            or ("max_iterations" if "validation failed" in error else "error")
        )
        return stop_reason, _DETAILS.get(stop_reason, "")
    # fullsend writes metrics.json and the root span unless it is killed.
    if upstream.trace.root_id or (cut_short and not totals):
        return "killed", ""
    if cut_short:
        return "cancelled", "the agent was cancelled, or timed out, before its result"
    if last and last.stream_error:
        return "error", last.error
    return "unverified", "with no root span, fullsend's files do not say how the run ended"


def stopped_by(agent: Span | None) -> str:
    """Whether a "timeout" or being "cancelled" ended fullsend's `agent` span, if either did."""
    exit_code = recorded_in(agent).exit_code
    if not agent or exit_code not in (-1, 124, 130, 143):
        return ""
    # fullsend records both alike, but a timeout comes after a whole number of minutes.
    minutes, seconds = divmod((agent.end_ns - agent.start_ns) / 1e9 + 0.1, 60)
    return "timeout" if exit_code == 124 or (minutes and seconds < 2) else "cancelled"
