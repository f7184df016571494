"""What a run tells its user. Each is one log line, and most are a span event too."""

from __future__ import annotations

from typing import NamedTuple

from fullsend_otel._core import explain
from fullsend_otel._core.limits import DOLLAR_LIMITS, Limits
from fullsend_otel._core.state import Event, IterationState, RunState, Scalar
from fullsend_otel._core.stop import StopRequest
from fullsend_otel._core.text import dollars, spend_of_cap
from fullsend_otel._core.usage import Usage


class RunEvent(NamedTuple):
    """Something that has happened in a run, for the log, the listeners and the span."""

    name: str
    message: str
    # None if it is not a span event.
    details: dict[str, Scalar] | None = None
    is_warning: bool = True
    # Why the run stops. The command leaves this to its last lines, so that it is said once.
    cause: str = ""
    # With a stop: what the run has used, for a reader who does not see its summary.
    amounts: str = ""

    @property
    def text(self) -> str:
        """The log line: the message, and the cause if there is one."""
        return ": ".join(filter(None, (self.message, self.cause)))

    def event(self, time_ns: int) -> Event:
        """Make its span event."""
        return Event(self.name, time_ns, self.details or {})


def amounts(limits: Limits, state: RunState) -> str:
    """Say what a run has spent of its cap, and what it has used of each of its other limits."""
    spend_usd, cap_usd = state.usage.spend_usd, limits.dollar_cap
    money = spend_of_cap(spend_usd, state.cost_source, state.unconfirmed_usd, cap_usd)
    others = [
        f"{used:,} of {limit:,} {name.removeprefix('max_').replace('_', ' ')}"
        for name, used, limit in limits.usage_by_limit(state.usage)
        if name not in DOLLAR_LIMITS
    ]
    return f"spent so far: {', '.join([money, *others])}"


def budget_warning(limits: Limits, usage: Usage, is_wrapping_up: bool = False) -> RunEvent:
    """Say that the spend is near the cap, or that the next request's upper bound does not fit."""
    cap = limits.dollar_cap
    if cap == limits.max_cost_usd:
        limit = f"the {dollars(cap)} cap"
    else:
        limit = f"the {dollars(cap)} that the shared budgets leave this run"
    if limits.near_cap(usage):
        why = f"past {limits.warn_at:.0%} of {limit}"
    else:
        beside = ", plus a last answer," if is_wrapping_up else ""
        why = (
            f"but the most that the next request can cost{beside} does not fit in what is left "
            f"of {limit}"
        )
    return RunEvent(
        "budget_warning",
        f"spend is {dollars(usage.spend_usd)}, {why}",
        {"spend_usd": usage.spend_usd, "max_cost_usd": cap},
    )


def cap_reached(limits: Limits, usage: Usage) -> RunEvent:
    """Mark on the span, with no log line, that the spend has reached the cap."""
    details: dict[str, Scalar] = {"spend_usd": usage.spend_usd, "max_cost_usd": limits.max_cost_usd}
    return RunEvent("cap_reached", "", details)


def ended_at_cap(limits: Limits, usage: Usage) -> RunEvent:
    """Say that a run which the cap did not stop has reached it all the same."""
    spent, cap = dollars(usage.spend_usd), dollars(limits.max_cost_usd)
    return RunEvent("ended_at_cap", f"{spent} has reached the {cap} cap")


def retry_suppressed(number: int) -> RunEvent:
    """Say that the cap keeps this iteration from starting."""
    return RunEvent(
        "retry_suppressed",
        f"over budget: iteration {number} was due and is not started",
        {"suppressed_iteration": number},
    )


def cost_mismatch(
    state: IterationState, reported: float, priced: float, report_counts: bool
) -> RunEvent:
    """Say that an iteration's reported cost is far from the price of its tokens."""
    counted = "the reported figure counts" if report_counts else "its requests count at list prices"
    return RunEvent(
        "cost_mismatch",
        f"iteration {state.number} reported {dollars(reported)}, but its tokens price at "
        f"{dollars(priced)}. Check the bill: {counted}, unless you give the model's rates with "
        f"{explain.PRICES_FLAG}",
        {"reported_usd": reported, "priced_usd": priced},
    )


def billed_above_own_price(state: IterationState, billed: float, priced: float) -> RunEvent:
    """Say that a server has stated a cost far above the user's own price, and that it counts."""
    return RunEvent(
        "cost_mismatch",
        f"iteration {state.number} was billed {dollars(billed)} for tokens that your own price "
        f"puts at {dollars(priced)}, so the billed cost counts. Check the bill, and your rates in "
        f"{explain.PRICES_FLAG}",
        {"reported_usd": billed, "priced_usd": priced},
    )


def tool_denied(tool: str, limit: str) -> RunEvent:
    """Say that the tool budget has denied a call."""
    message = f"a call to {tool or 'a tool'} was denied by the tool budget ({limit})"
    return RunEvent("tool_denied", message, {"tool": tool, "limit": limit})


def stop_requested(stop_request: StopRequest) -> RunEvent:
    """Mark on the span who asked the run to stop, and why."""
    details: dict[str, Scalar] = {
        "stopped_by": stop_request.person[:200],
        "reason": stop_request.reason[:500],
    }
    return RunEvent("stop_ordered", "", details)


def action_replayed(action: str) -> RunEvent:
    """Say that an idempotent action was not run again."""
    message = f"{action} has acted before, so its stored result is returned"
    return RunEvent("action_replayed", message, {"action": action}, is_warning=False)


def overdrawn(limits: Limits, usage: Usage) -> RunEvent:
    """Say that the run has spent more than it had reserved of the shared budgets."""
    return RunEvent(
        "overdrawn",
        f"this run spent {dollars(usage.spend_usd)}, but had reserved only "
        f"{dollars(limits.shared_budget or 0)} of the shared budgets"
        + ("" if limits.hard_cap else "; a soft cap acts only between iterations"),
    )
