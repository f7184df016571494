"""Finds a model's price: the user's own first, then the list that genai-prices ships."""

from __future__ import annotations

import functools
import os
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fullsend_otel._core.budget import amount
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.price import Price, Rates
from fullsend_otel._log import log

PricesArgument = str | os.PathLike[str] | Mapping[str, Mapping[str, float]] | None
_RATES = Rates.__struct_fields__
_SNAPSHOT_DATE = re.compile(r"[-@](\d{8}|\d{4}-\d\d-\d\d)$")


class Prices:
    def __init__(self, own: PricesArgument = None) -> None:
        self._own = {} if own is None else _own_prices(own)
        # For agents that leave the provider out. Of several providers' prices, the dearest wins.
        ranked = sorted(
            self._own.items(), key=lambda item: item[1].base.input + item[1].base.output
        )
        self._without_provider = {name.rpartition("/")[2]: price for name, price in ranked}

    def find(self, model: str) -> Price | None:
        if self._own:
            bare = model.lower().rpartition("/")[2]
            for prices in (self._own, {} if "/" in model else self._without_provider):
                for name in (model.lower(), bare, _SNAPSHOT_DATE.sub("", bare)):
                    if name in prices:
                        return prices[name]
        return _listed(model)[0] if model else None


def provider_of(model: str) -> str:
    return _listed(model)[1] if model else ""


def preload() -> None:
    """Load the list, which takes as long as several model requests, before it is needed."""
    _listed("gpt-4o")


def _listed(model: str) -> tuple[Price | None, str]:
    return _listed_at(model, time.time() // 1800 * 1800)  # some prices go by the time of day


@functools.lru_cache(maxsize=256)
def _listed_at(model: str, moment: float) -> tuple[Price | None, str]:
    from genai_prices import Usage, calc_price

    prefix, _, rest = model.partition("/")
    guesses: list[tuple[str, str | None]] = [(rest, prefix)] if rest else []
    guesses += [(model, None), (model.rpartition("/")[2], None)]
    # The list knows these names only if it is told the provider.
    guesses.append((model, "aws" if "anthropic." in model else "openai"))
    for name, provider in guesses:
        try:
            found = calc_price(
                Usage(input_tokens=0),
                name,
                provider_id=provider,
                genai_request_timestamp=datetime.fromtimestamp(moment, UTC),
            )
        except (LookupError, ValueError):
            continue
        return _from_list(found.model_price), found.provider.id
    return None, ""


def _from_list(listed: Any) -> Price | None:
    """The list's own arithmetic is too slow for every request, and cannot price a sum."""
    rates = {name: rate for name in _RATES if (rate := getattr(listed, f"{name}_mtok")) is not None}
    if "input" not in rates:
        return None

    def above(size: int) -> Rates:
        return _complete({name: float(_tier(rate, size)) for name, rate in rates.items()})

    starts = sorted({tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ())})
    return Price(above(-1), tuple((start, above(start)) for start in starts))


def _tier(rate: Any, size: int) -> Any:
    reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= size]
    return reached[-1] if reached else getattr(rate, "base", rate)


def _complete(rates: Mapping[str, float]) -> Rates:
    write = rates.get("cache_write", rates["input"])
    return Rates(
        rates["input"],
        rates.get("output", 0.0),
        rates.get("cache_read", rates["input"]),
        write,
        rates.get("cache_write_1h", write),
    )


def _own_prices(own: PricesArgument) -> dict[str, Price]:
    if isinstance(own, str | os.PathLike):
        from fullsend_otel._config import document

        source, models = str(own), {}
        for model, entry in document.load(Path(own)).entries().items():
            entry.only(_RATES)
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
        if not isinstance(rates, Mapping) or not {"input", "output"} <= set(rates) <= set(_RATES):
            raise ConfigError(
                f"{source}: {model} needs input and output, in dollars per million tokens, "
                f"and may have {', '.join(_RATES[2:])}"
            )
        checked = {name: amount(f"{source}: {model}.{name}", rate) for name, rate in rates.items()}
        if 0 < max(checked.values()) < 0.001:
            log.warning(f"{source}: {model} looks priced per token; prices are per million tokens")
        prices[str(model).lower()] = Price(_complete(checked))
    return prices
