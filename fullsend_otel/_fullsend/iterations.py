"""Settles what each iteration cost, from its output, its span and the run's totals.

The output is exact, a span is rounded to cents, and the totals say nothing of iterations. Each
adds only what the ones before it lack, so nothing counts twice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from fullsend_otel._config.prices import Prices
from fullsend_otel._core.limits import Limits
from fullsend_otel._core.meter import Meter
from fullsend_otel._core.price import split
from fullsend_otel._core.state import IterationState
from fullsend_otel._core.usage import NO_TOKENS, Counts, Request, RunningTotal, Tokens
from fullsend_otel._fullsend.upstream_trace import Recorded
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._sources.stream import Stream

HALF_A_CENT = 0.005


class ImportedIteration(LiveIteration):
    def __init__(
        self,
        state: IterationState,
        span: Recorded | None,
        prices: Prices,
        model: str,
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(state, Meter(prices.find, Limits()), (span and span.model) or model, warn)
        self.span = span
        self.span_cost = span.cost_usd if span else 0.0
        # Its output stops before the agent's result.
        self.cut_short = False

    @property
    def tokens(self) -> Tokens:
        return self.state.usage.tokens

    def may_have_reported(self, cost_usd: float) -> bool:
        """Whether that cost fits both its output and its span, which rounds to cents."""
        if self.span_cost or (self.stream and self.stream.recognised):
            return False
        return self.span is None or max(cost_usd, self.state.usage.spend_usd) < 2 * HALF_A_CENT

    def read(self, output: Iterable[bytes], runtime: str, stream: Stream) -> None:
        self.stream = stream
        for chunk in output:
            self.add(stream.feed(chunk))
        self.close_stream()
        self.cut_short = bool(stream.runtime and not stream.runtime.finished)
        state, span = self.state, self.span or Recorded()
        state.runtime = state.runtime or span.runtime or runtime
        state.provider = state.provider or span.provider
        if not state.usage.reported_usd:
            self.add_tokens(in_our_terms(span.tokens, state.runtime).beyond(self.tokens))
        self.add([Counts(tool_calls=max(0, span.tool_calls - state.usage.tool_calls))])

    def add_tokens(self, tokens: Tokens, model: str = "", cost_usd: float = 0.0) -> None:
        if tokens.total or cost_usd:
            model = model or self.state.model
            self.add([Request(model, tokens, cost_usd or None, turns=0, summed=True)])

    def add_reported(self, cost_usd: float) -> None:
        """The runtime's figure pays for all of the iteration's tokens."""
        if cost_usd:
            self.add([RunningTotal(self.state.usage.reported_usd + cost_usd, covers_all=True)])


def in_our_terms(tokens: Tokens, runtime: str) -> Tokens:
    """Upstream takes Codex's reasoning out of its output, though both are paid for."""
    return (
        replace(tokens, output=tokens.output + tokens.reasoning) if runtime == "codex" else tokens
    )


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
    holders = (
        [imported for imported in shares if not imported.tokens.total]
        or [imported for imported in unpaid if not imported.tokens.total]
        or unpaid
        or list(shares)
    )
    if holders:
        holders[-1].add_tokens(left_over)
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
    return dict(zip(weights, split(total, list(weights.values())), strict=True))
