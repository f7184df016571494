"""Settles what each iteration cost, from its output, its span and the run's totals.

The output is exact, a span is rounded to cents, and the totals say nothing of iterations. Each
adds only what the ones before it lack, so nothing counts twice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from fullsend_otel._config.prices import Prices
from fullsend_otel._core.state import IterationState
from fullsend_otel._core.tally import split
from fullsend_otel._core.usage import NO_TOKENS, Counts, Request, RunningTotal, Tokens
from fullsend_otel._run.attempt import Attempt
from fullsend_otel._runtimes.base import Invocation
from fullsend_otel._runtimes.stream import Stream
from fullsend_otel._telemetry.upstream import Recorded

HALF_A_CENT = 0.005


class Account(Attempt):
    def __init__(
        self,
        state: IterationState,
        span: Recorded | None,
        prices: Prices,
        model: str,
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(state, prices, (span and span.model) or model, warn)
        self.span = span
        self.span_cost = span.cost_usd if span else 0.0
        # Its output stops before the agent's last word.
        self.cut_short = False

    def read(self, output: Iterable[bytes], runtime: str) -> None:
        self.stream = stream = Stream(Invocation(env=None))
        for chunk in output:
            self.add(stream.feed(chunk))
        self.close_stream()
        self.cut_short = bool(stream.runtime and not stream.runtime.finished)
        state, span = self.state, self.span or Recorded()
        state.runtime = state.runtime or span.runtime or runtime
        state.provider = state.provider or span.provider
        if not state.usage.reported_usd:
            self.add_tokens(in_our_terms(span.tokens, state.runtime).beyond(state.usage.tokens))
        self.add([Counts(tool_calls=max(0, span.tool_calls - state.usage.tool_calls))])

    def add_tokens(self, tokens: Tokens, model: str = "", cost_usd: float = 0.0) -> None:
        if tokens.total or cost_usd:
            model = model or self.state.model
            self.add([Request(model, tokens, cost_usd or None, turns=0, summed=True)])

    def add_reported(self, cost_usd: float) -> None:
        """The runtime's figure pays for all of the iteration's tokens."""
        if cost_usd:
            self.add([RunningTotal(self.state.usage.reported_usd + cost_usd)])


def in_our_terms(tokens: Tokens, runtime: str) -> Tokens:
    """Upstream takes Codex's reasoning out of its output, though both are paid for."""
    return (
        replace(tokens, output=tokens.output + tokens.reasoning) if runtime == "codex" else tokens
    )


def settle(accounts: list[Account], totals: Recorded, tolerance: float) -> None:
    """Book what the run's `totals` have beyond the iterations' own figures."""
    last = accounts[-1]
    if not any(account.state.usage.tokens.total for account in accounts):
        for model, (tokens, cost) in totals.models.items():
            last.add_tokens(tokens, model, 0.0 if len(accounts) > 1 else cost)

    unpaid = [account for account in accounts if not account.state.usage.reported_usd]
    shares = _shares(accounts, unpaid, totals.cost_usd, tolerance)
    counted = sum((account.state.usage.tokens for account in accounts), NO_TOKENS)
    left_over = in_our_terms(totals.tokens, last.state.runtime).beyond(counted)
    blank = [account for account in unpaid if not account.state.usage.tokens.total]
    if holders := blank or unpaid or [account for account, _ in shares]:
        holders[-1].add_tokens(left_over)
    for account, cost in shares:
        account.add_reported(cost)


def _shares(
    accounts: list[Account], unpaid: list[Account], total: float, tolerance: float
) -> list[tuple[Account, float]]:
    """Who pays the part of the `total` that no output states."""
    rest = total - sum(account.state.usage.reported_usd for account in accounts)
    rounded = [account for account in unpaid if account.span_cost]
    by_spans = [(account, account.span_cost) for account in rounded]
    if rest <= tolerance:
        return by_spans
    beyond_spans = rest - sum(account.span_cost for account in rounded)
    # A span that says $0 rules its iteration out, unless the amount would round to that.
    silent = [each for each in unpaid if each.span is None or rest < HALF_A_CENT]
    if rounded and not (silent and beyond_spans > HALF_A_CENT * len(rounded)):
        weights = [account.span_cost for account in rounded]
        return list(zip(rounded, split(rest, weights), strict=True))
    payers = (
        [account for account in silent if not account.state.usage.tokens.total]
        or silent
        or [account for account in accounts if account.state.usage.reported_usd]
        or accounts
    )
    weights = [account.state.usage.spend_usd or HALF_A_CENT for account in payers]
    return by_spans + list(zip(payers, split(beyond_spans, weights), strict=True))
