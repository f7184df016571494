"""Finds a model's price: the user's own first, then the list that genai-prices ships."""

from __future__ import annotations

import functools
import os
import re
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import replace

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.limits import amount
from fullsend_otel._core.usage import STANDARD, Billing, Price, Rates
from fullsend_otel._log import Warnings, log

# --------------------------------------------------------------------------------------------------
# Looks a model up in the price list that genai-prices ships.

RATES = Rates.__struct_fields__
_STANDARD_TIERS = ("", "auto", "default", "standard", "standard_only", "on_demand")
_FREE = Price(Rates(input=0, output=0, cache_read=0, cache_write=0, cache_write_1h=0))
# Such as us.amazon.nova-pro-v1:0.
_BEDROCK_NAME = re.compile(r"[a-z-]+\.[a-z]")
# The list has one price for the Gemini API and Vertex AI. After this day the former sends these
# models' requests to cheaper ones, and the latter does not.
_REROUTED = datetime(2026, 11, 30, tzinfo=UTC).timestamp()
_REROUTED_MODELS = ("gemini-2.5-flash", "gemini-2.5-pro")


class Listed(NamedTuple):
    """What the price list has for a model: its price, if any, and the provider that bills it."""

    price: Price | None = None
    provider: str = ""
    # The list has a price for the tier and speed that were asked for.
    knows_tier: bool = False


def look_up(model: str, billing: Billing = STANDARD) -> Listed:
    """Return what the price list has for a model, at this time and with this billing."""
    half_hour = time.time() // 1800 * 1800  # some prices go by the time of day
    return _look_up(model.lower(), billing, half_hour) if model else Listed()


def provider_of(model: str, billing: Billing = STANDARD) -> str:
    """Return who bills for a model: by the list or, if it is not listed, as `billing` names it."""
    named = billing.provider
    return look_up(model, billing).provider or urlsplit(named).hostname or named


def preload_prices() -> None:
    """Load the list, which takes as long as several model requests, before it is needed."""
    look_up("gpt-4o")


def price_context(billing: Billing) -> dict[str, str]:
    """Return the request's tier and speed, in the list's terms, where they are not standard."""
    tier, speed = billing.service_tier.lower(), billing.speed.lower()
    context = {"processing" if tier == "batch" else "service_tier": tier, "speed": speed}
    return {key: value for key, value in context.items() if value not in _STANDARD_TIERS}


def complete(rates: Mapping[str, float]) -> Rates:
    """Return all five rates, given at least that of input.

    A missing cache rate is that of input, or for one-hour writes that of other writes. Missing
    output is free.
    """
    write = rates.get("cache_write", rates["input"])
    return Rates(
        input=rates["input"],
        output=rates.get("output", 0.0),
        cache_read=rates.get("cache_read", rates["input"]),
        cache_write=write,
        cache_write_1h=rates.get("cache_write_1h", write),
    )


@functools.lru_cache(maxsize=256)
def _look_up(model: str, billing: Billing, moment: float) -> Listed:
    from genai_prices import Usage, calc_price

    context = price_context(billing)
    for name, provider, exactly in _candidates(model, billing.provider):
        where: Any = {"provider_api_url" if "://" in provider else "provider_id": provider or None}
        try:
            found = calc_price(
                Usage(input_tokens=0),
                name,
                genai_request_timestamp=datetime.fromtimestamp(moment, UTC),
                price_context=context,
                **where,
            )
        except (LookupError, ValueError):
            continue
        if exactly and found.model.id != name:
            continue
        on_vertex = re.search("vertex|aiplatform", f"{provider} {billing.provider}")
        if on_vertex and moment > _REROUTED and found.model.id in _REROUTED_MODELS:
            return _look_up(model, billing, _REROUTED)
        # The list applies no variants to a model that one provider borrows from another.
        own = any(each is found.model for each in found.provider.models)
        variants = [dict(each.when) for each in found.model.price_variants or () if own]
        knows_tier = all({key: value} in variants for key, value in context.items())
        price = _price(found.model_price, found.model.id, found.provider.id)
        if price is None and name.endswith(":free"):
            price = _FREE
        if price is not None:
            price = replace(price, context_window=found.model.context_window or 0)
        return Listed(price, found.provider.id, knows_tier)
    return Listed()


def _candidates(model: str, provider: str) -> Iterator[tuple[str, str, bool]]:
    """Yield each name and provider that `model` may stand for, likeliest first.

    The third value asks for the list's very name: the list also matches by prefix, and would take
    OpenRouter's anthropic/claude-opus-4.6-fast for the model that costs a sixth as much.
    """
    prefix, _, rest = model.partition("/")
    bare = model.rpartition("/")[2]
    if provider:
        # Agents have longer names for some, such as azure-openai-responses.
        yield model, "azure" if provider.startswith("azure") else provider, False
    if rest:
        if prefix != "google":  # other gateways write gemini/ or vertex_ai/
            yield rest, prefix, True
        yield model, "openrouter", False
        yield model.partition(":")[0], "openrouter", False  # a route, such as :nitro
        yield rest, prefix, False
        yield bare, prefix, False
    if _BEDROCK_NAME.match(bare):
        yield bare, "aws", False
    elif "@" in bare:
        yield bare, "google", False
    yield model, "", False
    yield bare, "", False
    yield bare, "openai", False


def _price(listed: Any, model: str, provider: str) -> Price | None:
    """Convert a price of genai-prices to a `Price`, or return None if it has no rate for input."""
    from genai_prices import Usage
    from genai_prices.data_units import unit_data

    rates = {name: rate for name in RATES if (rate := getattr(listed, f"{name}_mtok")) is not None}
    if "input" not in rates:
        return None

    def above(size: int) -> Rates:
        return complete({name: float(_tier(rate, size)) for name, rate in rates.items()})

    priced = {
        unit: float(_tier(rate, -1)) / about["per"]
        for unit, about in unit_data.items()
        if (rate := getattr(listed, about.get("price_key", unit))) is not None
    }

    def calculate(counts: Mapping[str, int]) -> float:
        usage = Usage(**{unit: counts.get(unit, 0) for unit in priced if unit != "requests"})
        return float(listed.calc_price(usage)["total_price"])

    units = {unit: usd for unit, usd in priced.items() if unit.removesuffix("_tokens") not in RATES}
    # The list leaves out a rate that is the same as the plain one.
    if provider == "google":
        units.setdefault("input_audio_tokens", priced["input_tokens"])
    if "image" in model:
        units.setdefault("output_image_tokens", priced.get("output_tokens", 0.0))
    starts = sorted({tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ())})
    return Price(
        base=above(-1),
        tiers=tuple((start, above(start)) for start in starts),
        units=units,
        calculate=calculate,
    )


def _tier(rate: Any, size: int) -> Any:
    """Return the value of a rate, which may have tiers, for a prompt of more than `size` tokens."""
    reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= size]
    return reached[-1] if reached else getattr(rate, "base", rate)


# --------------------------------------------------------------------------------------------------
# Finds a model's price: the user's own first, then the list that genai-prices ships.

PricesArgument = str | os.PathLike[str] | Mapping[str, Mapping[str, float]] | None
_SNAPSHOT_DATE = re.compile(r"[-@](\d{8}|\d{4}-\d\d-\d\d)$")


class Prices:
    """The prices that a run uses: the user's own, from a file or a mapping, then the list's."""

    def __init__(self, own: PricesArgument = None) -> None:
        self._own = {} if own is None else _own_prices(own)
        self.has_own = own is not None
        # For agents that leave the provider out. Of several providers' prices, the dearest wins.
        ranked = sorted(self._own.items(), key=lambda item: item[1]["input"] + item[1]["output"])
        self._without_provider = {name.rpartition("/")[2]: price for name, price in ranked}
        self._warnings = Warnings()

    def find(self, model: str, billing: Billing = STANDARD) -> Price | None:
        """Return a model's price, or None. Warn once if none is known for the tier or speed."""
        own = self._find_own(model.lower()) if self._own else None
        price, _, knows_tier = look_up(model, billing)
        if own:
            price, knows_tier = _own_price(own, price), False
        if price and billing is not STANDARD and not knows_tier:
            for tier in price_context(billing).values():
                self._warnings.once(
                    f"no price is known for {model} at the {tier} tier, so its standard price is "
                    "used; the bill may differ"
                )
        return price

    def _find_own(self, model: str) -> dict[str, float] | None:
        bare = model.rpartition("/")[2]
        for prices in (self._own, {} if "/" in model else self._without_provider):
            for name in (model, bare, _SNAPSHOT_DATE.sub("", bare)):
                if name in prices:
                    return prices[name]
        return None


def _own_price(rates: dict[str, float], listed: Price | None) -> Price:
    """Return a price made of the user's rates.

    The list still gives the fees, and how the cache's rates compare with that of input.
    """
    if listed and listed.base.input:
        scale = rates["input"] / listed.base.input
        kinds = ["cache_read", "cache_write"]
        if "cache_write" not in rates:
            kinds.append("cache_write_1h")
        rates = {kind: getattr(listed.base, kind) * scale for kind in kinds} | rates
    return Price(complete(rates), units=listed.units if listed else {}, is_own=True)


def _own_prices(own: PricesArgument) -> dict[str, dict[str, float]]:
    """Read and check the user's prices, and return the rates by model name in lower case."""
    if isinstance(own, str | os.PathLike):
        from fullsend_otel._config import document

        source = str(own)
        models = {}
        for model, entry in document.load(Path(own)).entries().items():
            entry.only(RATES)
            models[model] = {name: rate.amount() for name, rate in entry.entries().items()}
        if not models:
            raise ConfigError(f"{own}: names no model")
        own = models
    elif isinstance(own, Mapping):
        source = "prices"
    else:
        raise ConfigError(f"prices must be a path or a mapping, not {type(own).__name__}")
    prices = {}
    for model, rates in own.items():
        if not isinstance(rates, Mapping) or not {"input", "output"} <= set(rates) <= set(RATES):
            raise ConfigError(
                f"{source}: {model} needs input and output, in dollars per million tokens, "
                f"and may have {', '.join(RATES[2:])}"
            )
        checked = {name: amount(f"{source}: {model}.{name}", rate) for name, rate in rates.items()}
        if 0 < max(checked.values()) < 0.001:
            log.warning(f"{source}: {model} looks priced per token; prices are per million tokens")
        prices[str(model).lower()] = checked
    return prices
