"""Tells how a run of fullsend's ended. fullsend records no outcome, only signs of one."""

from __future__ import annotations

from typing import NamedTuple

from fullsend_otel._core.state import IterationState
from fullsend_otel._fullsend.upstream_run import UpstreamRun
from fullsend_otel._fullsend.upstream_trace import UpstreamTrace, recorded_in
from fullsend_otel._telemetry.spans import Span

_DETAILS = {
    "max_cost_usd": "the cap suppressed a retry",
    "timeout": "the last iteration ran past timeout_minutes",
    "error": "fullsend or its agent failed; fullsend's own output says why",
}
_BY_ERROR = {"context cancel": "cancelled", "agent timed out": "timeout"}


class Watched(NamedTuple):
    """The signs of a run's ending that fullsend's files lack, and only a wrapper sees."""

    exit_status: int
    # The last validation's result, "passed" or "failed".
    verdict: str
    timed_out: bool


def ending(
    upstream: UpstreamRun | None,
    last: IterationState | None,
    watched: Watched | None = None,
    cut_short: bool = False,
) -> tuple[str, str]:
    """Return the run's stop reason, and an explanation where the usual one does not fit.

    `cut_short` says that the output of the `last` iteration stops before the agent's result.
    """
    trace = upstream.trace if upstream else UpstreamTrace([])
    root = trace.root
    totals = upstream.metrics if upstream else None
    if upstream and upstream.stop:
        return upstream.stop.stop_reason, upstream.stop.detail
    if root and not root.error:
        return "verified", "the pre-script skipped the run" if trace.skipped else ""
    if recorded_in(root).over_budget or (totals and totals.over_budget):
        reason = "max_cost_usd"
    elif root:
        error = root.error.lower()
        reason = (
            next((reason for words, reason in _BY_ERROR.items() if words in error), "")
            or stopped_by(trace.agents.get(last.number if last else 0))
            or ("max_iterations" if "validation failed" in error else "error")
        )
    elif watched:
        reason = _by_exit(watched, agent_failed=bool(last and last.error))
    # fullsend writes metrics.json and the root span unless it is killed.
    elif trace.root_id or (cut_short and not totals):
        reason = "killed"
    elif cut_short:
        return "cancelled", "the agent was cancelled, or timed out, before its result"
    elif last and last.stream_error:
        return "error", last.error
    else:
        return "unverified", "with no root span, fullsend's files do not say how the run ended"
    return reason, _DETAILS.get(reason, "")


def _by_exit(watched: Watched, agent_failed: bool) -> str:
    """Return the stop reason of a wrapped run that left no root span."""
    if watched.exit_status == 0 and (watched.verdict or not agent_failed):
        return "verified"
    if watched.exit_status > 128:
        return "killed"
    if watched.timed_out:
        return "timeout"
    return "max_iterations" if watched.verdict == "failed" else "error"


def stopped_by(agent: Span | None) -> str:
    """Return "timeout" or "cancelled" if that ended fullsend's `agent` span, or else ""."""
    exit_code = recorded_in(agent).exit_code
    if not agent or exit_code not in (-1, 124, 130, 143):
        return ""
    # fullsend records both alike, but a timeout comes after a whole number of minutes.
    minutes, seconds = divmod((agent.end_ns - agent.start_ns) / 1e9 + 0.1, 60)
    return "timeout" if exit_code == 124 or (minutes and seconds < 2) else "cancelled"
