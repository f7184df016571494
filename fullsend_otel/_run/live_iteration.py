"""An iteration that is being counted, what to say of it at its end, and the spans of its calls."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from fullsend_otel._breakdown import CallReader, CostBreakdown, add_facts
from fullsend_otel._config.prices import list_advice, look_up, provider_of
from fullsend_otel._core import explain, run_events
from fullsend_otel._core.counter import UsageCounter
from fullsend_otel._core.limits import Limits
from fullsend_otel._core.run_events import RunEvent
from fullsend_otel._core.state import IterationState, RunStart, RunState
from fullsend_otel._core.text import dollars
from fullsend_otel._core.usage import OUTPUT, STANDARD, Call, PriceOf, UsageEvent
from fullsend_otel._log import Warnings
from fullsend_otel._run.options import Options
from fullsend_otel._sources import RUNTIMES
from fullsend_otel._sources.base import Invocation, Runtime
from fullsend_otel._sources.stream import Stream, runtime_of_command
from fullsend_otel._telemetry import spans

# --------------------------------------------------------------------------------------------------
# An iteration that is being counted: its state, its tally and the reader of its output.


class LiveIteration:
    """Counts one iteration's usage as it comes, and keeps its stored state up to date."""

    def __init__(
        self, state: IterationState, counter: UsageCounter, model: str, warn: Callable[[str], None]
    ) -> None:
        self.state = state
        state.model = model
        self.tally = counter.open(model, state.start_ns)
        self.stream: Stream | None = None
        # The agent never started, so its cost is known to be nothing.
        self.never_started = False
        # The caller has said how many tools a model call asked for, even if none.
        self.tools_reported = False
        # The id that the agent's first request gave its conversation.
        self.session_on_the_wire = ""
        # Why its cost is unknown, where that is worth a few words in the summary but no warning.
        self.cost_note = ""
        self.subagent_spans: dict[str, spans.Span] = {}
        self._counter = counter
        self._warn = warn
        self._runtime: Runtime | None = None
        self._started = time.monotonic_ns()

    @property
    def runtime(self) -> Runtime | None:
        """The agent CLI whose output is being read, if it is known."""
        return self.stream.runtime if self.stream else None

    @property
    def shows_no_spend(self) -> bool:
        """Whether no source has told of any usage, or of usage that it missed."""
        tally = self.tally
        has_signs = tally.missing_usage or tally.has_uncounted_traffic or tally.missed_by_proxy
        return not (has_signs or tally.usage.tokens.total or tally.usage.spend_usd)

    def open_stream(
        self, argv: Sequence[str], start: RunStart, options: Options, memory: dict[str, Any]
    ) -> Stream:
        """Return the reader of the agent's output, which is made on first use."""
        if self.stream is None:
            watched = start.limits.watch_dollars and not start.proxy  # The proxy needs no output.
            start_ns = self.state.start_ns
            invocation = Invocation(argv, os.environ, start_ns, memory, watched, start.proxy)
            self.stream = Stream(invocation, options.runtime, options.stops_loops)
        return self.stream

    def now_ns(self) -> int:
        """Return the wall time, in a way that does not jump when the clock is set."""
        return self.state.start_ns + time.monotonic_ns() - self._started

    def stop_clock(self) -> None:
        """Set the iteration's end to now, unless it has one."""
        self.state.end_ns = self.state.end_ns or self.now_ns()

    def is_late(self, limits: Limits) -> bool:
        """Return whether the iteration has run for `timeout_minutes`, if that is set."""
        elapsed_ns = (self.state.end_ns or self.now_ns()) - self.state.start_ns
        return 0 < limits.timeout_minutes * 60e9 <= elapsed_ns

    def add(self, events: Iterable[UsageEvent], source: str = OUTPUT) -> list[UsageEvent]:
        """Count usage events, and return them so that the caller can tell if there were any."""
        if listed := list(events):
            if (runtime := self.runtime) and runtime is not self._runtime:
                self.tally.model = self._default_model(runtime)
                self._runtime = runtime
            for warning in self._counter.add(self.tally, source, listed, self.now_ns()):
                self._warn(warning)
            for model in self.tally.cautiously_priced:
                self._warn(explain.cautious_rate(model) + list_advice())
            self.update_state()
        return listed

    def update_state(self) -> None:
        """Copy the usage, models and providers known so far into `state`."""
        state, tally, runtime = self.state, self.tally, self.runtime
        state.usage = tally.usage
        state.models = tally.models
        state.cost_source = tally.cost_source
        state.plan_windows = tally.plan_windows
        state.model = (runtime.model if runtime else "") or tally.last_model or tally.model
        if runtime:
            state.runtime = runtime.name
            state.provider = runtime.provider
        if state.usage.tokens.total:
            state.provider = state.provider or look_up(state.model).provider
            billing = tally.billing.get
            state.providers = {m: provider_of(m, billing(m, STANDARD)) for m in state.models}

    def close_stream(self) -> list[UsageEvent]:
        """Read what is left of the output, and return the usage events that it had."""
        if self.stream is None:
            return []
        events = self.add(self.stream.close())
        self.update_state()
        if self.stream.error:
            self.state.stream_error = True
            self.state.error = self.state.error or self.stream.error
        return events

    def _default_model(self, runtime: Runtime) -> str:
        """Return the model for usage that names none: the command line's, or else the run's."""
        given = self.tally.model
        from_command = runtime.invocation.model_argument(runtime.name)
        if not from_command:
            return given
        # Behind a script, an -m may be anybody's: a module's name, or a memory limit.
        is_doubtful = bool(given) and runtime.invocation.arguments_of(runtime.name) is None
        if is_doubtful and self._counter.price_of(from_command, STANDARD) is None:
            return given
        return from_command


# --------------------------------------------------------------------------------------------------
# Reviews an ended iteration: how far its cost is known, and what the cap missed.

# A program's own prices may be this much above the list's, and its total may be rounded.
_PRICE_SPREAD = 1.25
_ROUNDING_USD = 0.01


def iteration_findings(
    iteration: LiveIteration, start: RunStart, warnings: Warnings
) -> Iterator[RunEvent]:
    """Yield the span events about an iteration's cost. Findings with no event go to `warnings`."""
    state, usage, limits = iteration.state, iteration.state.usage, start.limits
    tally = iteration.tally
    missed = _missed_by_proxy(iteration) if start.proxy else ""
    if missed and (tally.is_proxied or limits.dollar_cap or limits.max_tokens):
        warnings.once(missed)
    elif missed and state.cost_source == "unknown":
        iteration.cost_note = missed  # Nothing is at stake, and the program may well call no model.
    if limits.dollar_cap and not usage.reported_usd:
        event = zero_cost(iteration)
        failed = state.stream_error or tally.metered_by
        cost_nothing = failed and state.cost_source != "unknown" and not usage.tokens.total
        cause_was_said = (missed and not usage.unpriced_tokens) or tally.has_uncounted_traffic
        # Where the requests themselves are counted, no cost was expected of the agent.
        is_no_news = not event.is_warning and (
            tally.metered_by or not warnings.is_first("zero_cost")
        )
        if cost_nothing or cause_was_said or is_no_news:
            event = event._replace(message="")  # It goes on the span, and is not logged.
        yield event
    elif usage.unpriced_tokens and (limits.dollar_cap or tally.metered_by):
        warnings.once(explain.lower_bound(explain.unpriced(state.models) + list_advice()))
    elif tally.missing_usage:
        warnings.once(explain.lower_bound(tally.missing_usage))
    if tally.billed_above_own_price:
        yield run_events.billed_above_own_price(state, *tally.billed_above_own_price)
    elif mismatch := tally.mismatch():
        yield run_events.cost_mismatch(state, *mismatch, report_counts=not tally.is_proxied)
    if limits.max_plan_percent and not (tally.metered_by or tally.has_seen_a_reply):
        warnings.once("max_plan_percent cannot count an iteration whose requests were not seen")
    if limits.max_tokens or limits.max_turns or limits.max_tool_calls:
        for limit in _unreported_limits(iteration, limits):
            warnings.once(f"{limit} cannot count an iteration that does not report it")


def zero_cost(iteration: LiveIteration) -> RunEvent:
    """Return the event for an iteration that reported no cost, with what the cap counts of it."""
    state, usage = iteration.state, iteration.state.usage
    is_warning = True
    if usage.unpriced_tokens:
        cause = explain.unpriced(state.models) + list_advice()
        advice = f"The cap cannot count its {usage.unpriced_tokens:,} tokens: {cause}"
    elif not usage.tokens.total and state.cost_source == "reported":
        advice = "Its cost was given as $0, so the cap counts nothing for it"
    elif not usage.tokens.total:
        advice = f"The cap cannot count it. {_how_to_report(iteration)}"
    elif state.cost_source == "unknown":
        advice = f"The cap cannot count all of it: {iteration.tally.missing_usage}"
    else:
        advice = f"Its tokens price at {dollars(usage.estimated_usd)}, which the cap counts"
        is_warning = False
    return RunEvent(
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
    return [name for name, _, _ in limits.usage_by_limit(usage) if not seen.get(name, True)]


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


# --------------------------------------------------------------------------------------------------
# Makes the spans of a run's model and tool calls, and learns from them why it cost what it did.


class CallSpans:
    """Turns one run's calls into spans, and adds up the breakdown of their cost."""

    def __init__(self, start: RunStart, price_of: PriceOf) -> None:
        self._start = start
        self._reader = CallReader(price_of)
        self._breakdown = CostBreakdown()

    def due(self, iteration: LiveIteration) -> list[spans.Span]:
        """Return the spans of the requests that the proxy has newly read, or that have failed."""
        calls = iteration.tally.due_calls
        iteration.tally.due_calls = []
        return self.of(iteration, calls)

    def at_end(self, iteration: LiveIteration) -> list[spans.Span]:
        """Return an ended iteration's remaining spans: model calls, tools and subagents."""
        state, tally = iteration.state, iteration.tally
        if not (state.usage.tokens.total or tally.tools):
            return []
        made = self.of(iteration, tally.untraced_calls(state.start_ns, state.end_ns))
        if not _traces_itself(iteration):
            made += [spans.tool_span(self._start, state, tool) for tool in tally.tools.values()]
        return [*made, *iteration.subagent_spans.values()]

    def of(self, iteration: LiveIteration, calls: Iterable[Call]) -> list[spans.Span]:
        """Add the calls to the cost breakdown, and return their spans.

        There are none if the agent makes its own.
        """
        made = []
        subagents = iteration.subagent_spans
        for call in calls:
            facts = self._reader.read(call)
            self._breakdown.add(facts)
            if _traces_itself(iteration):
                continue
            is_named = call.request.sent or not iteration.runtime
            provider = look_up(call.model, call.request.billing).provider if is_named else ""
            span = spans.call_span(self._start, iteration.state, call, provider)
            made.append(span)
            add_facts(span, facts)
            if name := facts.subagent:
                subagents[name] = spans.put_under_subagent(
                    self._start, span, subagents.get(name), facts.subagent_type
                )
        return made

    def explain(self, state: RunState) -> None:
        """Write the breakdown of the run's cost, and its largest cause, into `state`."""
        breakdown = self._breakdown
        state.usd_by_token_kind = dict(
            breakdown.by_kind + self._reader.unread_by_kind(state.models)
        )
        state.cache_misses, state.cache_miss_usd = breakdown.all_misses()
        state.tool_result_usd = breakdown.large_results_usd()
        state.followed_usd = breakdown.followed_usd
        spend_usd = state.usage.spend_usd
        state.largest_cause = breakdown.largest(state.usd_by_token_kind, state.retry_usd, spend_usd)


def _traces_itself(iteration: LiveIteration) -> bool:
    return bool(iteration.runtime and iteration.runtime.traces_itself())
