"""What to say of an ended iteration: how far its cost is known, and what the cap missed."""

from __future__ import annotations

from collections.abc import Iterator

from fullsend_otel._core import announcements, explain
from fullsend_otel._core.announcements import Announcement
from fullsend_otel._core.limits import Limits
from fullsend_otel._core.state import RunStart
from fullsend_otel._core.text import dollars
from fullsend_otel._core.usage import PROXY
from fullsend_otel._log import Warnings
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._sources import RUNTIMES
from fullsend_otel._sources.stream import runtime_of_command


def findings(
    iteration: LiveIteration, start: RunStart, warnings: Warnings
) -> Iterator[Announcement]:
    """The iteration's span events. Findings that have no event go to `warnings`."""
    state, usage, limits = iteration.state, iteration.state.usage, start.limits
    bypassed = start.proxy and _bypassed_proxy(iteration)
    if bypassed:
        warnings.once(bypassed)
        for model in iteration.models_at_cautious_rate():
            warnings.once(explain.cautious_rate(model))
    if limits.dollar_cap and not usage.reported_usd:
        event = zero_cost(iteration)
        failed = state.stream_error or iteration.tally.metered_by
        if bypassed or (failed and state.cost_source != "unknown" and not usage.tokens.total):
            event = event._replace(message="")  # Its cause has been said, or it cost nothing.
        said_before = not (event.is_warning or warnings.is_first("zero_cost"))
        yield event._replace(message="") if said_before else event
    elif usage.unpriced_tokens and limits.dollar_cap:
        warnings.once(explain.floor(explain.unpriced(state.models)))
    elif iteration.tally.unseen:
        warnings.once(explain.floor(iteration.tally.unseen))
    if mismatch := iteration.tally.mismatch():
        yield announcements.cost_mismatch(state, *mismatch)
    if limits.max_tokens or limits.max_turns or limits.max_tool_calls:
        for meter in _blind_meters(iteration, limits):
            warnings.once(f"{meter} cannot count an iteration that does not report it")


def zero_cost(iteration: LiveIteration) -> Announcement:
    state, usage, is_warning = iteration.state, iteration.state.usage, True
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


def _bypassed_proxy(iteration: LiveIteration) -> str:
    tally, usage = iteration.tally, iteration.state.usage
    if tally.cost_source == "reported" and not usage.tokens.total:
        return ""  # A program that states its own cost may well call no model.
    if PROXY in tally.metered_by and tally.bypassed:
        finding = "the agent's output shows more usage than came through the proxy"
    elif not (PROXY in tally.metered_by or iteration.state.refused):
        finding = "no model request came through the proxy"
    else:
        return ""
    return (
        f"{finding}. If the agent bypassed it, only the usage that it prints is counted; name the "
        "model's host with --proxy-host, and check the agent's own proxy settings"
    )


def _blind_meters(iteration: LiveIteration, limits: Limits) -> list[str]:
    """The limits that are set, but of which the iteration said nothing."""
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
