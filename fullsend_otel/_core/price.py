from __future__ import annotations

from msgspec import Struct

from fullsend_otel._core.usage import Tokens


class Rates(Struct, frozen=True):
    """Dollars per million tokens."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h: float


class Price(Struct, frozen=True):
    """A model's rates, and those that apply instead once a prompt is longer than some size."""

    base: Rates
    tiers: tuple[tuple[int, Rates], ...] = ()

    def of(self, tokens: Tokens, *, summed: bool = False) -> float:
        rates = self.base
        # Many short prompts add up to a long one, but none of them paid the long-context rate.
        if not summed:
            for start, tier in self.tiers:
                if tokens.prompt > start:
                    rates = tier
        one_hour = min(tokens.cache_write_1h, tokens.cache_write)
        return (
            tokens.input * rates.input
            + tokens.output * rates.output
            + tokens.cache_read * rates.cache_read
            + (tokens.cache_write - one_hour) * rates.cache_write
            + one_hour * rates.cache_write_1h
        ) / 1e6
