"""Reviews an ended iteration: how far its cost is known, and what the cap missed."""

from __future__ import annotations

from collections.abc import Iterator

from fullsend_otel._core import announcements, explain
from fullsend_otel._core.announcements import Announcement
from fullsend_otel._core.limits import Limits
from fullsend_otel._core.state import RunStart
from fullsend_otel._core.text import dollars
from fullsend_otel._log import Warnings, log
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._sources import RUNTIMES
from fullsend_otel._sources.stream import runtime_of_command

# A program's own prices may be this much above the list's, and its total may be rounded.
_PRICE_SPREAD = 1.25
_ROUNDING_USD = 0.01


def findings(
    iteration: LiveIteration, start: RunStart, warnings: Warnings
) -> Iterator[Announcement]:
    """Yield the span events about an iteration's cost. Findings with no event go to `warnings`."""
    state, usage, limits = iteration.state, iteration.state.usage, start.limits
    tally = iteration.tally
    missed = _missed_by_proxy(iteration) if start.proxy else ""
    if missed and (tally.is_proxied or limits.dollar_cap or limits.max_tokens):
        warnings.once(missed)
    elif missed and state.cost_source == "unknown" and warnings.is_first(missed):
        log.info(missed)  # Nothing is at stake, and the program may well call no model.
    if limits.dollar_cap and not usage.reported_usd:
        event = zero_cost(iteration)
        failed = state.stream_error or tally.metered_by
        cost_nothing = failed and state.cost_source != "unknown" and not usage.tokens.total
        cause_was_said = (missed and not usage.unpriced_tokens) or tally.has_uncounted_traffic
        said_before = not (event.is_warning or warnings.is_first("zero_cost"))
        if cost_nothing or cause_was_said or said_before:
            event = event._replace(message="")  # It goes on the span, and is not logged.
        yield event
    elif usage.unpriced_tokens and (limits.dollar_cap or tally.metered_by):
        warnings.once(explain.floor(explain.unpriced(state.models)))
    elif tally.unseen:
        warnings.once(explain.floor(tally.unseen))
    if mismatch := tally.mismatch():
        yield announcements.cost_mismatch(state, *mismatch, report_counts=not tally.is_proxied)
    if limits.max_tokens or limits.max_turns or limits.max_tool_calls:
        for limit in _unreported_limits(iteration, limits):
            warnings.once(f"{limit} cannot count an iteration that does not report it")


def zero_cost(iteration: LiveIteration) -> Announcement:
    """Return the event for an iteration that reported no cost, with what the cap counts of it."""
    state, usage = iteration.state, iteration.state.usage
    is_warning = True
    if usage.unpriced_tokens:
        cause = explain.unpriced(state.models)
        advice = f"The cap cannot count its {usage.unpriced_tokens:,} tokens: {cause}"
    elif not usage.tokens.total:
        advice = f"The cap cannot count it. {_how_to_report(iteration)}"
    elif state.cost_source == "unknown":
        advice = f"The cap cannot count all of it: {iteration.tally.unseen}"
    else:
        advice = f"Its tokens price at {dollars(usage.estimated_usd)}, which the cap counts"
        is_warning = False
    return Announcement(
        "zero_cost",
        f"iteration {state.number} reported no cost. {advice}",
        {"estimated_usd": usage.estimated_usd} if state.cost_source == "estimated" else {},
        is_warning,
    )


def _missed_by_proxy(iteration: LiveIteration) -> str:
    """Return a warning if the agent may have used a host that the proxy does not read, or ""."""
    tally, usage = iteration.tally, iteration.state.usage
    if tally.has_uncounted_traffic or (tally.cost_source == "reported" and not usage.tokens.total):
        return ""  # The cause has been said, or the program states its cost and may call no model.
    if tally.missed_by_proxy:
        finding = (
            "the agent's output shows usage that did not come through the proxy, and it counts"
        )
    elif not (tally.is_proxied or iteration.state.refused):
        finding = "no model request came through the proxy, so only printed usage counts"
    elif tally.printed_usd > usage.spend_usd * _PRICE_SPREAD + _ROUNDING_USD:
        finding = (
            f"the program printed a cost of {dollars(tally.printed_usd)}, but what counts is the "
            f"{dollars(usage.spend_usd)} of its requests through the proxy"
        )
    else:
        return ""
    return f"{finding}. If it uses another model host, name that with --proxy-host"


def _unreported_limits(iteration: LiveIteration, limits: Limits) -> list[str]:
    """Return the names of the limits that are set, but of which the iteration said nothing."""
    usage = iteration.state.usage
    # No tool calls is a true answer only from output that shows each request.
    saw_requests = iteration.tools_reported or (iteration.stream and usage.requests)
    seen = {
        "max_tokens": usage.tokens.total,
        "max_turns": usage.turns,
        "max_tool_calls": usage.tool_calls or saw_requests,
    }
    return [name for name, _, _ in limits.meters(usage) if not seen.get(name, True)]


def _how_to_report(iteration: LiveIteration) -> str:
    """Return advice on how to make an iteration that showed no usage report it."""
    stream = iteration.stream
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
