"""Settles what each iteration cost, from its output, its span and the run's totals.

The output is exact, a span is rounded to cents, and the totals say nothing of iterations. Each
adds only what the ones before it lack, so nothing counts twice. Following and importing both
read an iteration here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from fullsend_otel._config.prices import Prices
from fullsend_otel._core.limits import Limits
from fullsend_otel._core.meter import Meter
from fullsend_otel._core.price import split
from fullsend_otel._core.state import IterationState, RunState
from fullsend_otel._core.usage import (
    NO_TOKENS,
    Counts,
    Request,
    RunningTotal,
    Tokens,
    Usage,
    UsageEvent,
)
from fullsend_otel._fullsend.ending import stopped_by
from fullsend_otel._fullsend.upstream_trace import Recorded, recorded_in
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._sources.stream import Stream
from fullsend_otel._telemetry.spans import Span

HALF_A_CENT = 0.005


def complete(
    iteration: LiveIteration,
    span: Span | None,
    add: Callable[[list[UsageEvent]], object],
    rounding: float = 2 * HALF_A_CENT,
) -> None:
    """Add what an iteration's transcripts and span have beyond its output, which has been fed.

    `add` counts the events. A cost that is no more than `rounding` above the output's is ignored.
    """
    state = iteration.state
    recorded = recorded_in(span)
    add(iteration.stream.close() if iteration.stream else [])
    iteration.close_stream()
    state.runtime = state.runtime or recorded.runtime
    state.provider = state.provider or recorded.provider
    add(unshown(recorded, state.usage, state, rounding, reported_usd=state.usage.reported_usd))
    if span:
        state.exit_code = recorded.exit_code
        state.stream_error |= recorded.stream_error
        if span.error:
            state.error = stopped_by(span) or state.error or "failed"
        else:
            state.error = ""


def unshown(
    recorded: Recorded,
    counted: Usage,
    state: IterationState | RunState,
    rounding: float,
    reported_usd: float = 0.0,
) -> list[UsageEvent]:
    """Return events for what fullsend recorded beyond what is `counted`.

    `reported_usd` is the reported cost that the tally which gets them has already.
    """
    events: list[UsageEvent] = []
    tokens = in_our_terms(recorded.tokens, state.runtime).beyond(counted.tokens)
    if tokens.total and not counted.reported_usd:
        events.append(Request(state.model or recorded.model, tokens, turns=0, summed=True))
    if (cost_usd := recorded.cost_usd - counted.reported_usd) > rounding:
        events.append(RunningTotal(reported_usd + cost_usd, covers_all=True))
    if (tool_calls := recorded.tool_calls - counted.tool_calls) > 0:
        events.append(Counts(tool_calls=tool_calls))
    return events


class ImportedIteration(LiveIteration):
    """An iteration of a finished upstream run, which is counted from that run's files."""

    def __init__(
        self,
        state: IterationState,
        span: Span | None,
        prices: Prices,
        model: str,
        warn: Callable[[str], None],
    ) -> None:
        recorded = recorded_in(span)
        super().__init__(state, Meter(prices.find, Limits()), recorded.model or model, warn)
        self.span = span
        self.span_cost = recorded.cost_usd

    @property
    def tokens(self) -> Tokens:
        """The tokens that are counted for it so far."""
        return self.state.usage.tokens

    def may_have_reported(self, cost_usd: float) -> bool:
        """Return whether its agent may have reported `cost_usd`, though no file shows it.

        The cost must fit both its output and its span, which rounds to cents.
        """
        if self.span_cost or (self.stream and self.stream.recognised):
            return False
        return self.span is None or max(cost_usd, self.state.usage.spend_usd) < 2 * HALF_A_CENT

    def read(self, output: Iterable[bytes], stream: Stream) -> None:
        """Count the recorded `output` with `stream`, and then what its span has beyond that."""
        self.stream = stream
        for chunk in output:
            self.add(stream.feed(chunk))
        # The span's cost is left to `settle`, which knows the exact total.
        complete(self, self.span, self.add, rounding=math.inf)
        self.state.stopped_by = "timeout" if stopped_by(self.span) == "timeout" else ""

    def add_tokens(self, tokens: Tokens, model: str = "", cost_usd: float = 0.0) -> None:
        """Count tokens that are known only as a total, with their cost if that is known."""
        if tokens.total or cost_usd:
            model = model or self.state.model
            self.add([Request(model, tokens, cost_usd=cost_usd or None, turns=0, summed=True)])

    def add_reported(self, cost_usd: float) -> None:
        """Add a cost that the runtime reported, which pays for all of the iteration's tokens."""
        if cost_usd:
            self.add([RunningTotal(self.state.usage.reported_usd + cost_usd, covers_all=True)])


def in_our_terms(tokens: Tokens, runtime: str) -> Tokens:
    """Return upstream's token counts with reasoning as a part of the output.

    Upstream takes Codex's reasoning out of its output, though both are paid for.
    """
    if runtime == "codex":
        return replace(tokens, output=tokens.output + tokens.reasoning)
    return tokens


def settle(iterations: list[ImportedIteration], totals: Recorded, tolerance: float) -> None:
    """Book what the run's `totals` have beyond the iterations' own figures."""
    if len(iterations) == 1 and not iterations[0].tokens.total:
        for model, (tokens, cost) in totals.models.items():
            iterations[0].add_tokens(tokens, model, cost)

    unpaid = [imported for imported in iterations if not imported.state.usage.reported_usd]
    shares = _shares(iterations, unpaid, totals.cost_usd, tolerance)
    counted = sum((imported.tokens for imported in iterations), NO_TOKENS)
    left_over = in_our_terms(totals.tokens, iterations[-1].state.runtime).beyond(counted)
    # Tokens that a reported cost may have paid for must not be priced on top of it.
    candidates = (
        [imported for imported in shares if not imported.tokens.total]
        or [imported for imported in unpaid if not imported.tokens.total]
        or unpaid
        or list(shares)
    )
    if candidates:
        candidates[-1].add_tokens(left_over)
    for imported, cost in shares.items():
        imported.add_reported(cost)


def _shares(
    iterations: list[ImportedIteration],
    unpaid: list[ImportedIteration],
    total: float,
    tolerance: float,
) -> dict[ImportedIteration, float]:
    """Share out among the iterations the part of `total` that no output states."""
    rest = total - sum(imported.state.usage.reported_usd for imported in iterations)
    by_spans = {imported: imported.span_cost for imported in unpaid if imported.span_cost}
    if rest <= tolerance:
        return by_spans
    beyond_spans = rest - sum(by_spans.values())
    unseen = [imported for imported in unpaid if imported.may_have_reported(beyond_spans)]
    if by_spans and not (unseen and beyond_spans > HALF_A_CENT * len(by_spans)):
        return _split(rest, by_spans)
    # Subagents' cost is in the total, but not in the output of the iteration that ran them.
    payers = unseen or [each for each in iterations if each.state.usage.reported_usd] or iterations
    weights = {imported: imported.state.usage.spend_usd or HALF_A_CENT for imported in payers}
    return by_spans | _split(beyond_spans, weights)


def _split(total: float, weights: dict[ImportedIteration, float]) -> dict[ImportedIteration, float]:
    """Divide `total` among the iterations, in proportion to their weights."""
    return dict(zip(weights, split(total, list(weights.values())), strict=True))
