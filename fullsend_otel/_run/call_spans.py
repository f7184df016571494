"""Makes the spans of a run's model and tool calls, and learns from them why it cost what it did."""

from __future__ import annotations

from collections.abc import Iterable

from fullsend_otel._config.price_list import look_up
from fullsend_otel._core.call_facts import CallReader
from fullsend_otel._core.calls import Call
from fullsend_otel._core.price import PriceOf
from fullsend_otel._core.state import RunStart, RunState
from fullsend_otel._core.why import Why
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._telemetry import spans
from fullsend_otel._telemetry.call_facts import add_facts


class CallSpans:
    """Turns one run's calls into spans, and adds up the breakdown of their cost."""

    def __init__(self, start: RunStart, price_of: PriceOf) -> None:
        self._start = start
        self._reader = CallReader(price_of)
        self._why = Why()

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
            self._why.add(facts)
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
        why = self._why
        state.usd_by_token_kind = dict(why.by_kind + self._reader.unread_by_kind(state.models))
        state.cache_misses = why.cache_misses
        state.cache_miss_usd = why.cache_miss_usd
        spend_usd = state.usage.spend_usd
        state.largest_cause = why.largest(state.usd_by_token_kind, state.retry_usd, spend_usd)


def _traces_itself(iteration: LiveIteration) -> bool:
    return bool(iteration.runtime and iteration.runtime.traces_itself())
