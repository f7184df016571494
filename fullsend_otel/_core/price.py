"""A model's price, and what a request costs at it."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct

from fullsend_otel._core.usage import Billing, Request, Tokens, Usage


class Rates(Struct, frozen=True):
    """Dollars per million tokens."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h: float


class Price(Struct, frozen=True):
    base: Rates
    # The rates that apply instead once a prompt is longer than some size.
    tiers: tuple[tuple[int, Rates], ...] = ()
    # Fees, in dollars each.
    web_search: float = 0.0
    file_search: float = 0.0
    request: float = 0.0
    context_window: int = 0

    def rates(self, prompt_tokens: int) -> Rates:
        rates = self.base
        for start, tier in self.tiers:
            if prompt_tokens > start:
                rates = tier
        return rates

    def of_tokens(self, tokens: Tokens, *, summed: bool = False) -> float:
        # Many short prompts add up to a long one, but none of them paid the long-context rate.
        rates = self.base if summed or not self.tiers else self.rates(tokens.prompt)
        one_hour = min(tokens.cache_write_1h, tokens.cache_write)
        return (
            tokens.input * rates.input
            + tokens.output * rates.output
            + tokens.cache_read * rates.cache_read
            + (tokens.cache_write - one_hour) * rates.cache_write
            + one_hour * rates.cache_write_1h
        ) / 1e6

    def of(self, request: Request) -> float:
        return (
            self.of_tokens(request.tokens, summed=request.summed)
            + request.web_searches * self.web_search
            + request.file_searches * self.file_search
            + request.turns * self.request
        )


PriceOf = Callable[[str, Billing], Price | None]
# For a request on the wire whose model has no listed price.
CAUTIOUS = Price(Rates(10.0, 50.0, 1.0, 12.5, 20.0), web_search=0.01)


def usage_of(
    tokens: Tokens, reported: float | None, priced: float | None, requests: int, turns: int = 0
) -> Usage:
    """A stated cost outranks the price of the tokens."""
    if reported:
        return Usage(tokens, reported, 0.0, 0, requests, turns)
    # Tokens for $0 mean that the runtime has no price, not that they were free.
    if priced is None:
        return Usage(tokens, 0.0, 0.0, tokens.total, requests, turns)
    return Usage(tokens, 0.0, priced, 0, requests, turns)


def split(total: float, weights: list[float]) -> list[float]:
    """`total` in proportion to `weights`; all to the last if there is no weight."""
    weight = sum(weights)
    shares = [total * (each / weight) if weight else 0.0 for each in weights[:-1]]
    rest = total - sum(shares)
    return [*shares, rest if rest * total > 0 else 0.0]
