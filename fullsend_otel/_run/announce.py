"""The run's events. Each is one span event and one log line."""

from __future__ import annotations

import logging
from typing import NamedTuple

from fullsend_otel._core import explain
from fullsend_otel._core.budget import Limits, reached
from fullsend_otel._core.state import Event, IterationState, RunStart, RunState, Scalar
from fullsend_otel._core.text import dollars
from fullsend_otel._core.usage import Usage
from fullsend_otel._log import log

MAX_EVENTS = 100


class Announcement(NamedTuple):
    name: str
    message: str
    details: dict[str, Scalar]
    level: int = logging.WARNING

    def event(self, time_ns: int) -> Event:
        return Event(self.name, time_ns, self.details)

    def make(self, events: list[Event], now_ns: int) -> None:
        # Only the kinds that can repeat are bounded, so that they never crowd out the others.
        if len(events) < MAX_EVENTS or self.name not in ("tool_denied", "action_replayed"):
            events.append(self.event(now_ns))
        if self.message:
            log.log(self.level, self.message, extra={"fullsend_event": self.name})


def budget_warning(limits: Limits, usage: Usage) -> Announcement:
    cap = limits.dollar_cap
    return Announcement(
        "budget_warning",
        f"spend is {dollars(usage.spend_usd)}, past {limits.warn_at:.0%} of the {dollars(cap)} cap",
        {"spend_usd": usage.spend_usd, "max_cost_usd": cap},
    )


def cap_reached(limits: Limits, usage: Usage) -> Announcement:
    counted = limits.counted_usd(usage)
    return Announcement(
        "cap_reached",
        f"{dollars(counted)} has reached the {dollars(limits.max_cost_usd)} cap; "
        "remaining retries, if any, are skipped",
        {"spend_usd": counted, "max_cost_usd": limits.max_cost_usd},
    )


def retry_suppressed(number: int, cause: str) -> Announcement:
    return Announcement(
        "retry_suppressed",
        f"over budget: iteration {number} was due and is not started: {cause}",
        {"suppressed_iteration": number},
    )


def cost_mismatch(state: IterationState, reported: float, priced: float) -> Announcement:
    return Announcement(
        "cost_mismatch",
        f"iteration {state.number} reported {dollars(reported)}, but its tokens price at "
        f"{dollars(priced)}; the reported figure counts. Check the bill, or give your rates "
        f"with {explain.PRICES_FLAG}",
        {"reported_usd": reported, "priced_usd": priced},
    )


def tool_denied(tool: str, limit: str) -> Announcement:
    message = f"a call to {tool or 'a tool'} was denied by the tool budget ({limit})"
    return Announcement("tool_denied", message, {"tool": tool, "limit": limit})


def action_replayed(action: str) -> Announcement:
    message = f"{action} has acted before, so its stored result is returned"
    return Announcement("action_replayed", message, {"action": action}, logging.INFO)


def interrupting(state: IterationState, limits: Limits, usage: Usage) -> str:
    message = f"interrupting iteration {state.number}: {explain.limits_reached(limits, usage)}"
    log.warning(message, extra={"fullsend_event": "interrupting"})
    return message


def refused(detail: str) -> str:
    log.warning(detail, extra={"fullsend_event": "interrupting"})
    return detail


def stopped(start: RunStart, state: RunState) -> str:
    message = f"the run stops: {explain.reason(start, state)}"
    log.warning(message, extra={"fullsend_event": "stopped"})
    return message


def overdrawn(limits: Limits, state: RunState) -> None:
    """Warn if the run has taken more from the shared budgets than they granted."""
    if limits.shared_budget and not reached(limits.shared_budget, state.usage.spend_usd):
        log.warning(
            f"this run spent {dollars(state.usage.spend_usd)}, but had reserved only "
            f"{dollars(limits.shared_budget)} of the shared budgets"
            + ("" if limits.hard_cap else "; --hard-cap holds it to that within an iteration")
        )
