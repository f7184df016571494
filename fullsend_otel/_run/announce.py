"""The run's events. Each is one span event and one log line."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import NamedTuple

from fullsend_otel._core import explain
from fullsend_otel._core.budget import Limits, reached
from fullsend_otel._core.state import Event, IterationState, RunStart, RunState, Scalar
from fullsend_otel._core.text import dollars
from fullsend_otel._core.usage import Usage
from fullsend_otel._log import log
from fullsend_otel._run.attempt import Attempt
from fullsend_otel._sources import RUNTIMES
from fullsend_otel._sources.stream import runtime_of_command

MAX_EVENTS = 100
_UNSEEN = "a start of the agent ended before it gave its usage"
PRICES_FLAG = "--prices (prices= in Python)"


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
        f"with {PRICES_FLAG}",
        {"reported_usd": reported, "priced_usd": priced},
    )


def tool_denied(tool: str, limit: str) -> Announcement:
    message = f"a call to {tool or 'a tool'} was denied by the tool budget ({limit})"
    return Announcement("tool_denied", message, {"tool": tool, "limit": limit})


def action_replayed(action: str) -> Announcement:
    message = f"{action} has acted before, so its stored result is returned"
    return Announcement("action_replayed", message, {"action": action}, logging.INFO)


def interrupting(state: IterationState, limits: Limits, usage: Usage) -> None:
    message = f"interrupting iteration {state.number}: {explain.limits_reached(limits, usage)}"
    log.warning(message, extra={"fullsend_event": "interrupting"})


def stopped(start: RunStart, state: RunState) -> None:
    log.warning(
        f"the run stops: {explain.reason(start, state)}", extra={"fullsend_event": "stopped"}
    )


def overdrawn(limits: Limits, state: RunState) -> None:
    """Warn if the run has taken more from the shared budgets than they granted."""
    if limits.shared_budget and not reached(limits.shared_budget, state.usage.spend_usd):
        log.warning(
            f"this run spent {dollars(state.usage.spend_usd)}, but had reserved only "
            f"{dollars(limits.shared_budget)} of the shared budgets"
            + ("" if limits.hard_cap else "; --hard-cap holds it to that within an iteration")
        )


def blind_cap(number: int, models: Mapping[str, Usage]) -> str:
    return f"the cap cannot count iteration {number}: {_unpriced(models)}"


def _unpriced(models: Mapping[str, Usage]) -> str:
    names = [model for model, usage in models.items() if usage.unpriced_tokens]
    if not any(names):
        return f"the model is not known; name it with --model, or price it with {PRICES_FLAG}"
    return f"{', '.join(filter(None, names))} has no known price; give one with {PRICES_FLAG}"


def zero_cost(attempt: Attempt, limits: Limits) -> Announcement:
    state, usage = attempt.state, attempt.state.usage
    if usage.unpriced_tokens:
        cause = _unpriced(state.models)
        advice = f"The cap cannot count its {usage.unpriced_tokens:,} tokens: {cause}"
        advice += "" if limits.hard_cap else ", and add --hard-cap"
    elif not usage.tokens.total:
        advice = f"The cap cannot count it. {_how_to_report(attempt)}"
    elif state.cost_source == "unknown":
        advice = f"The cap cannot count all of it: {_UNSEEN}"
    elif limits.hard_cap or not limits.max_cost_usd:
        advice = f"Its tokens price at {dollars(usage.estimated_usd)}, which the cap counts"
    else:
        advice = (
            f"Its tokens price at {dollars(usage.estimated_usd)}, which the cap counts only with "
            "--hard-cap (hard_cap=True in Python)"
        )
    return Announcement(
        "zero_cost",
        f"iteration {state.number} reported no cost. {advice}",
        {"estimated_usd": usage.estimated_usd} if state.cost_source == "estimated" else {},
    )


def partly_counted(state: IterationState, limits: Limits) -> None:
    """Warn if the cap misses a part of an iteration that did report a cost."""
    if state.usage.unpriced_tokens:
        cause = _unpriced(state.models)
    elif state.cost_source == "unknown":
        cause = _UNSEEN
    elif state.usage.estimated_usd and limits.max_cost_usd and not limits.hard_cap:
        cause = (
            f"tokens that came with no cost price at {dollars(state.usage.estimated_usd)}, "
            "which it counts only with --hard-cap (hard_cap=True in Python)"
        )
    else:
        return
    log.warning(f"the cap counts only a part of iteration {state.number}: {cause}")


def blind_meters(attempt: Attempt, limits: Limits) -> list[str]:
    """The limits that are set, but of which the iteration said nothing."""
    if not (limits.max_tokens or limits.max_turns or limits.max_tool_calls):
        return []
    usage = attempt.state.usage
    # No tool calls is a true answer only from output that shows each request.
    saw_requests = usage.requests if attempt.stream else attempt.tools_reported
    seen = {
        "max_tokens": usage.tokens.total,
        "max_turns": usage.turns,
        "max_tool_calls": usage.tool_calls or saw_requests,
    }
    return [name for name, _, _ in limits.meters(usage) if not seen.get(name, True)]


def _how_to_report(attempt: Attempt) -> str:
    stream = attempt.stream
    if stream is None:
        return "Call iteration.record() with cost_usd=, a response or token counts"
    if stream.recognised:
        return "The agent's output ended before it gave any usage"
    if runtime := stream.runtime or runtime_of_command(stream.invocation.argv):
        return f"Run {runtime.name} with {runtime.output_flags}, so that it prints its usage"
    return (
        'Have the agent print a JSON line like {"total_cost_usd": 0.25}, or turn on its JSON '
        f"output (claude: {RUNTIMES['claude'].output_flags})"
    )
