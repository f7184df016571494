"""The budget contract: whether the next iteration may start."""

from __future__ import annotations

from typing import NamedTuple

from fullsend_otel._core import explain
from fullsend_otel._core.budget import METERS, Limits
from fullsend_otel._core.state import IterationState, RunState


class Stop(NamedTuple):
    reason: str
    # Why, and what to do next, where the usual words for `reason` do not fit.
    detail: str = ""
    advice: str = ""
    # An iteration was otherwise due, and `max_cost_usd` suppressed it.
    over_budget: bool = False


def stop_before_iteration(
    limits: Limits,
    state: RunState,
    last: IterationState | None,
    *,
    last_verified: bool,
    tries_used_up: bool,
    asked: Stop | None,
) -> Stop | None:
    """`asked` is a stop that the figures alone do not show, such as a refused request."""
    if last and last.stopped_by == "timeout" and not last_verified:
        return Stop("timeout")
    if asked and asked.reason not in METERS:
        return asked
    if last and tries_used_up:
        reason = last.stopped_by or "max_iterations"
        return asked if asked and asked.reason == reason else Stop(reason)

    # From here on, the iteration is otherwise due.
    if hit := limits.hit(state.usage):
        return Stop(hit[0], over_budget="max_cost_usd" in hit)
    if not asked and last and state.usage.unpriced_tokens and limits.counts_estimates:
        detail = explain.blind_cap(last.number, state.models)
        asked = Stop(limits.counts_estimates, detail, explain.GIVE_A_PRICE)
    return asked and asked._replace(over_budget=asked.reason == "max_cost_usd")
