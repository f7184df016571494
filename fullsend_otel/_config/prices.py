"""Finds a model's price: the user's own first, then the list that genai-prices ships."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from fullsend_otel._config.price_list import RATES, complete, look_up, price_context
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.limits import amount
from fullsend_otel._core.price import Price
from fullsend_otel._core.usage import STANDARD, Billing
from fullsend_otel._log import Warnings, log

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
