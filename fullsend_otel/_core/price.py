"""A model's price, and what a request costs at it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec import Struct

from fullsend_otel._core.usage import Billing, Request, Tokens, Usage

# What is held for one of a unit that has no known price. These kinds of token are dearer than text.
_ASSUMED_USD = {
    "input_audio_tokens": 40e-6,
    "output_audio_tokens": 80e-6,
    "output_image_tokens": 120e-6,
    "output_video_tokens": 120e-6,
    "cache_write_12h_tokens": 12.5e-6,
    "image_generations": 0.25,
}
_ASSUMED_FEE_USD = 0.03


class Rates(Struct, frozen=True):
    """The price of each kind of token, in dollars per million."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h: float


class Price(Struct, frozen=True):
    """What one model costs: its token rates, and its prices for other units."""

    base: Rates
    # The rates that apply instead once a prompt is longer than some size.
    tiers: tuple[tuple[int, Rates], ...] = ()
    # Dollars for one of each other unit that has a price, such as web_searches.
    units: Mapping[str, float] = {}
    context_window: int = 0
    # The price list's own arithmetic, over a whole usage. It may raise `ValueError`.
    calculate: Callable[[Mapping[str, int]], float] | None = None
    # The user gave it, so it outranks a reported cost.
    is_own: bool = False

    def rates(self, prompt_tokens: int) -> Rates:
        """Return the rates that apply to a prompt of that length."""
        rates = self.base
        for start, tier in self.tiers:
            if prompt_tokens > start:
                rates = tier
        return rates

    def of_tokens(self, tokens: Tokens, *, summed: bool = False) -> float:
        """Return the cost of `tokens` as plain text. `summed` ones are of several requests.

        This avoids `calculate`, which is too slow for every line of an agent's output.
        """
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
        """Return the cost of a request in dollars, with its special tokens and fees."""
        tokens = request.tokens
        if not (request.details or self.units):
            return self.of_tokens(tokens, summed=request.summed)
        if self.calculate and request.details and request.turns and not request.summed:
            with suppress(ValueError):  # counts that contradict each other
                return self.calculate(_listed_counts(tokens) | dict(request.details))
        usd = self.of_tokens(tokens, summed=request.summed)
        for unit, number in (*request.details.items(), ("requests", request.turns)):
            usd += number * self._surcharge(unit, self.units.get(unit, 0.0))
        return usd

    def by_token_kind(self, request: Request, usd: float) -> dict[str, float]:
        """Split `usd` by kind of token, in the proportions that the request has at this price."""
        tokens = request.tokens
        thinking = min(tokens.reasoning, tokens.output)
        rates = self.base if request.summed else self.rates(tokens.prompt)
        one_hour = min(tokens.cache_write_1h, tokens.cache_write)
        parts = {
            "input": tokens.input * rates.input,
            "cache_read": tokens.cache_read * rates.cache_read,
            "cache_write": (tokens.cache_write - one_hour) * rates.cache_write
            + one_hour * rates.cache_write_1h,
            "output": (tokens.output - thinking) * rates.output,
            "reasoning": thinking * rates.output,
            "fees": 0.0,
        }
        for unit, number in (*request.details.items(), ("requests", request.turns)):
            side = "output" if unit.startswith("output") else "input"
            surcharge = self._surcharge(unit, self.units.get(unit, 0.0))
            parts[side if unit.endswith("_tokens") else "fees"] += number * surcharge * 1e6
        whole = sum(parts.values())
        return {kind: usd * part / whole for kind, part in parts.items() if part and usd > 0}

    def lacks(self, request: Request) -> list[str]:
        """Return the units in the request that cost extra, but have no known price."""
        return [
            unit
            for unit in request.details
            if unit not in self.units and (unit in _ASSUMED_USD or not unit.endswith("_tokens"))
        ]

    def allowed_for(self, unit: str) -> float:
        """Return what one of a unit adds to the price of plain text, assumed if it is not known."""
        if not unit:
            return 0.0
        usd = self.units.get(unit, _ASSUMED_USD.get(unit, _ASSUMED_FEE_USD))
        return self._surcharge(unit, usd)

    def _surcharge(self, unit: str, usd: float) -> float:
        """Return what one of a unit priced at `usd` adds: all of a fee, or a token's excess."""
        if not (usd and unit.endswith("_tokens")):
            return usd
        plain = self.base.output if unit.startswith("output") else self.base.input
        return max(0.0, usd - plain / 1e6)


def _listed_counts(tokens: Tokens) -> dict[str, int]:
    """Return the counts by the price list's names, whose input includes the cached tokens."""
    return {
        "input_tokens": tokens.prompt,
        "output_tokens": tokens.output,
        "cache_read_tokens": tokens.cache_read,
        "cache_write_tokens": tokens.cache_write,
        "cache_write_1h_tokens": tokens.cache_write_1h,
        "output_reasoning_tokens": tokens.reasoning,
    }


PriceOf = Callable[[str, Billing], Price | None]
# For a request on the wire whose model has no listed price.
CAUTIOUS = Price(
    Rates(input=10.0, output=50.0, cache_read=1.0, cache_write=12.5, cache_write_1h=20.0),
    units={"web_searches": 0.01},
)


def usage_of(
    tokens: Tokens,
    reported: float | None,
    priced: float | None,
    overrules: bool,
    requests: int = 0,
    turns: int = 0,
) -> Usage:
    """Make a `Usage` from a `reported` cost and the cost that the tokens are `priced` at.

    The reported cost is the spend, unless there is none or the price `overrules` it.
    """
    if reported:
        correction = priced - reported if overrules and priced is not None else 0.0
        return Usage(
            tokens, reported_usd=reported, estimated_usd=correction, requests=requests, turns=turns
        )
    # Tokens for $0 mean that the runtime has no price, not that they were free.
    if priced is None:
        return Usage(tokens, unpriced_tokens=tokens.total, requests=requests, turns=turns)
    return Usage(tokens, estimated_usd=priced, requests=requests, turns=turns)


def split(total: float, weights: list[float]) -> list[float]:
    """Split `total` in proportion to `weights`. If they are all zero, the last gets it all."""
    weight = sum(weights)
    shares = [total * (each / weight) if weight else 0.0 for each in weights[:-1]]
    rest = total - sum(shares)
    return [*shares, rest if rest * total > 0 else 0.0]
