"""Finds a model's price: the user's own first, then the list that genai-prices ships."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import time
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import astuple, replace

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.limits import amount
from fullsend_otel._core.usage import (
    CAUTIOUS,
    FREE,
    STANDARD,
    Billing,
    OwnPrice,
    Price,
    Rates,
    bare_url,
)
from fullsend_otel._log import Warnings, log

# --------------------------------------------------------------------------------------------------
# Looks a model up in the price list that genai-prices ships.

RATES = Rates.__struct_fields__
_STANDARD_TIERS = ("", "auto", "default", "standard", "standard_only", "on_demand")
# Such as us.amazon.nova-pro-v1:0.
_BEDROCK_NAME = re.compile(r"[a-z-]+\.[a-z]")
# The list has one price for the Gemini API and Vertex AI. After this day the former sends these
# models' requests to cheaper ones, and the latter does not.
_REROUTED = datetime(2026, 11, 30, tzinfo=UTC).timestamp()
_REROUTED_MODELS = ("gemini-2.5-flash", "gemini-2.5-pro")
# Each has many hosts, so a model's name does not tell which was used.
_CLOUDS = ("aws", "azure", "google")


class Listed(NamedTuple):
    """What the price list has for a model: its price, if any, and the provider that bills it."""

    price: Price | None = None
    provider: str = ""
    # The list has a price for the tier and speed that were asked for.
    knows_tier: bool = False


def look_up(model: str, billing: Billing = STANDARD) -> Listed:
    """Return what the price list has for a model, at this time and with this billing."""
    if billing.address or billing.names:
        billing = Billing(billing.provider, billing.service_tier, billing.speed)
    return _look_up(model.lower(), billing, _half_hour()) if model else Listed()


def _half_hour() -> float:
    """Return the start of this half hour. Some prices go by the time of day."""
    return time.time() // 1800 * 1800


def provider_of(model: str, billing: Billing = STANDARD) -> str:
    """Return who bills for a model: by the list or, if it is not listed, as `billing` names it."""
    named = billing.provider
    return look_up(model, billing).provider or urlsplit(named).hostname or named


def preload_prices() -> None:
    """Load the list, which takes as long as several model requests, before it is needed."""
    look_up("gpt-4o")


def list_advice() -> str:
    """Return a clause that says to upgrade the list if it is over a month old, or else ""."""
    day = _day_of_list()
    if not day or day >= _day_at(time.time() - timedelta(days=31).total_seconds()):
        return ""
    return f". The price list is from {day} or before, so also upgrade genai-prices"


@functools.cache
def _day_of_list() -> str:
    """Return the last day that the list names, up to that of its install, or "" if none is found.

    The list has no date of its own, but it notes the day on which a price was checked or changed.
    """
    spec = importlib.util.find_spec("genai_prices.data")
    try:
        path = Path(spec.origin or "") if spec else Path()
        days = re.findall(r"20\d\d-\d\d-\d\d", path.read_text(errors="replace"))
        installed = _day_at(path.stat().st_mtime)
    except OSError:
        return ""
    return max((day for day in days if day <= installed), default="")


def _day_at(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).date().isoformat()


def provider_at(url: str) -> str:
    """Return the list's provider whose API is at this URL, or "" if none or a cloud's is."""
    from genai_prices.data import providers

    found = (each.id for each in providers if re.match(each.api_pattern, f"{url}/"))
    return next((provider for provider in found if provider not in _CLOUDS), "")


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
            price = Price(FREE.base)  # Its tools may still cost a fee.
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

PricesArgument = str | os.PathLike[str] | Mapping[str, Mapping[str, float | str]] | None
_SNAPSHOT_DATE = re.compile(r"[-@](\d{8}|\d{4}-\d\d-\d\d)$")
_MAX_REMEMBERED = 1024


class Prices:
    """The prices that a run uses: the user's own, from a file or a mapping, then the list's."""

    def __init__(self, own: Mapping[str, OwnPrice] = {}) -> None:
        # By key: a name or a pattern in lower case, or a URL.
        self.own = dict(own)
        hosts = [key for key in own if "://" in key]
        patterns = [key for key in own if "*" in key and key not in hosts]
        # The narrowest comes first.
        self.hosts = sorted(hosts, key=_narrowness, reverse=True)
        self._patterns = sorted(patterns, key=_narrowness, reverse=True)
        self._names = {key for key in own if key not in hosts and key not in patterns}
        # For agents that leave the provider out. Of several providers' prices, the dearest wins.
        self._without_provider: dict[str, list[str]] = {}
        for name in sorted(self._names):
            self._without_provider.setdefault(name.rpartition("/")[2], []).append(name)
        self._found: dict[tuple[str, Billing, float], Listed] = {}
        self._warnings = Warnings()

    def __reduce__(self) -> tuple[type[Prices], tuple[dict[str, OwnPrice]]]:
        return Prices, (self.own,)  # A price that was found cannot be pickled.

    def find(self, model: str, billing: Billing = STANDARD) -> Price | None:
        """Return a model's price, or None. Warn once if none is known for the tier or speed."""
        price, _, knows_tier = (self._remembered if self.own else look_up)(model, billing)
        if price and billing is not STANDARD and not (knows_tier or price.is_free):
            for tier in price_context(billing).values():
                self._warnings.once(
                    f"no price is known for {model} at the {tier} tier, so its standard price is "
                    "used; the bill may differ"
                )
        return price

    def share_of_list(self, model: str) -> float:
        """Return the most that a token of a model costs, as a share of its list price.

        It is 1 if the user gives no price, or if there is nothing to compare it with.
        """
        own = self.find(model) if self.own else None
        if own and not any(astuple(own.base)):
            return 0.0
        listed = look_up(model).price if own else None
        if not (own and listed and all(astuple(listed.base))):
            return 1.0
        each_kind = zip(astuple(own.base), astuple(listed.base), strict=True)
        return float(max(ours / theirs for ours, theirs in each_kind))

    def _remembered(self, model: str, billing: Billing) -> Listed:
        """Return a model's price under the user's entries, which is worked out only once."""
        key = model, billing, _half_hour()
        if (found := self._found.get(key)) is None:
            if len(self._found) >= _MAX_REMEMBERED:
                self._found.clear()
            found = self._found[key] = self._work_out(model.lower(), billing)
        return found

    def _work_out(self, model: str, billing: Billing) -> Listed:
        """Return a model's price under the entries that apply to it, or else the list's."""
        names = [name.lower() for name in billing.names]
        keys = list(self._keys_for([*names, model], billing))
        if not keys:
            return look_up(model, billing)
        # A server that is free is so for every model.
        host = next((key for key in keys if key in self.hosts), None)
        if host and self.own[host].multiplier == 0:
            keys = [host]
        return self._by_entries(keys, [model, *reversed(names)], billing)

    def _by_entries(self, keys: list[str], names: list[str], billing: Billing) -> Listed:
        """Return the price that these entries give to the first of `names` that is listed.

        The first multiplier, the first `like` and the first rates count. Rates are what is paid,
        so the entries after them are not looked at.
        """
        multiplier: float | None = None
        rates: Mapping[str, float] = {}
        is_renamed = False
        used = set()
        while keys and not rates:
            key, *keys = keys
            used.add(key)
            entry = self.own[key]
            rates = entry.rates
            if multiplier is None:
                multiplier = entry.multiplier
            # A wider entry does not rename the model that a narrower one has named.
            if entry.like and (key in self._names or not is_renamed):
                names, is_renamed = [entry.like], True
                # That model's entries take the place of those for the reply's name.
                wider = [each for each in keys if each not in self._names]
                keys = [*self._keys_for(names, billing), *wider]
                keys = sorted((each for each in keys if each not in used), key=self._rank)

        name = next((name for name in names if look_up(name, billing).price), names[0])
        price, provider, knows_tier = look_up(name, billing)
        if rates:
            standard = look_up(name, Billing(billing.provider)).price
            price = _in_proportion(rates, standard, price)
        if multiplier == 0:
            price = price or FREE
        if price and multiplier is not None:
            price = price.times(multiplier)
        return Listed(replace(price, is_own=True) if price else None, provider, knows_tier)

    def _keys_for(self, names: list[str], billing: Billing) -> Iterator[str]:
        """Yield the keys that apply to a model with these names: names, hosts, then patterns."""
        for name in dict.fromkeys(names):
            if key := self._key_of_name(name, billing):
                yield key
        if billing.address:
            yield from (key for key in self.hosts if _is_under(billing.address, key))
        elif self.hosts and (provider := look_up(names[-1], billing).provider):
            # As for list prices, the model's name tells the provider if nothing else does.
            yield from (key for key in self.hosts if provider_at(key) == provider)
        spellings = [spelling for name in names for spelling in _spellings(name)]
        for key in self._patterns:
            if any(_matches(spelling, key) for spelling in spellings):
                yield key

    def _key_of_name(self, model: str, billing: Billing) -> str:
        """Return the key of the entry that names this model, or ""."""
        spellings = _spellings(model)
        if key := next((name for name in spellings if name in self._names), ""):
            return key
        if "/" in model:
            return ""
        keys = next(filter(None, map(self._without_provider.get, spellings)), [])
        return max(keys, key=lambda key: self._price_rank(key, billing), default="")

    def _price_rank(self, key: str, billing: Billing) -> float:
        """Return what an entry charges for input and output, with no regard to other entries."""
        entry = self.own[key]
        listed = look_up(entry.like or key, billing).price or CAUTIOUS
        rates = complete(entry.rates) if entry.rates else listed.base
        return (rates.input + rates.output) * (1 if entry.multiplier is None else entry.multiplier)

    def _rank(self, key: str) -> int:
        """Return a key's place among all keys. The names share the first."""
        return -1 if key in self._names else [*self.hosts, *self._patterns].index(key)


def _in_proportion(own: Mapping[str, float], standard: Price | None, listed: Price | None) -> Price:
    """Return a price made of the user's rates, which stand for the base rates of `standard`.

    The list still gives the fees, and how other rates compare: the cache's with that of input, and
    those of long prompts and of the service tier in `listed` with the standard ones.
    """
    if not (standard and listed and standard.base.input):
        return Price(complete(own), units=listed.units if listed else {})
    kinds = ["cache_read", "cache_write"]
    if "cache_write" not in own:
        kinds.append("cache_write_1h")
    scaled = standard.base.times(own["input"] / standard.base.input)
    base = complete({kind: getattr(scaled, kind) for kind in kinds} | dict(own))

    def convert(rates: Rates) -> Rates:
        each_kind = zip(astuple(base), astuple(rates), astuple(standard.base), strict=True)
        return Rates(*(ours * (rate / usual) if usual else ours for ours, rate, usual in each_kind))

    return Price(
        base=convert(listed.base),
        tiers=tuple((start, convert(rates)) for start, rates in listed.tiers),
        units=listed.units,
        context_window=listed.context_window,
    )


def _spellings(model: str) -> list[str]:
    """Return a name as it is, without its provider, and without its date too."""
    bare = model.rpartition("/")[2]
    return [model, bare, _SNAPSHOT_DATE.sub("", bare)]


def _narrowness(key: str) -> int:
    return len(key.replace("*", ""))


def _matches(name: str, pattern: str) -> bool:
    """Return whether a name fits a pattern. Only `*` is special, as names may have brackets."""
    return fnmatchcase(name, re.sub(r"[?\[]", r"[\g<0>]", pattern))


def _host_port_and_path(url: str) -> tuple[str, int, str]:
    """Return a URL's host, port and path, spelled in one way. Raises `ValueError` if it is bad."""
    parts = urlsplit(url.lower())
    host = (parts.hostname or "").rstrip(".")
    if not host or parts.scheme not in ("http", "https"):
        raise ValueError("not the URL of a host")
    if host in ("127.0.0.1", "::1", "0.0.0.0"):
        host = "localhost"
    port = parts.port or (443 if parts.scheme == "https" else 80)
    # Clients differ in whether a base URL ends with the API's version.
    return host, port, parts.path.rstrip("/").removesuffix("/v1") + "/"


def _is_under(address: str, key: str) -> bool:
    """Return whether an address has the host and port of a key, and starts with its path."""
    try:
        host, port, path = _host_port_and_path(address)
    except ValueError:
        return False
    key_host, key_port, key_path = _host_port_and_path(key)
    return _matches(host, key_host) and port == key_port and path.startswith(key_path)


# --------------------------------------------------------------------------------------------------
# Reads and checks the user's own prices.

_KEYS = (*RATES, "like", "multiplier")
# What other tools' price lists call our keys. The first that is found in a wrong key counts.
_OTHER_WORDS = {
    r"1h|hour": "cache_write_1h",
    r"cach.*(writ|creat)|writ.*cach": "cache_write",
    r"cached|cache.?hit|cach.*read": "cache_read",
    r"input|prompt": "input",
    r"output|completion": "output",
    r"discount|markup|premium|factor": "multiplier",
    r"model|alias": "like",
}
_HOST_WITHOUT_SCHEME = re.compile(
    r"(localhost|\d+(\.\d+){3}|[\w*.-]+\.(com|net|org|io|ai|internal|local))(:\d+)?(/.*)?"
    r"|[\w.-]+:\d{4,5}/.*"
)


def read_prices(given: PricesArgument) -> Prices:
    """Read the user's prices from a file or a mapping. Raises `ConfigError` if they are wrong."""
    if given is None:
        return Prices()
    entries: Mapping[str, object]
    if isinstance(given, str | os.PathLike):
        source, entries = str(given), _read_file(Path(given))
    elif isinstance(given, Mapping):
        source, entries = "prices", given
    else:
        raise ConfigError(f"prices must be a path or a mapping, not {type(given).__name__}")
    own = {}
    for written, entry in entries.items():
        key = _checked_key(source, str(written))
        if key.lower() in own:
            raise ConfigError(f"{source}: {key} is given twice")
        own[key.lower()] = _checked_entry(f"{source}: {key}", entry)
    prices = Prices(own)
    for key, price in own.items():
        if price.like and not (price.rates or prices.find(price.like)):
            raise ConfigError(
                f"{source}: {key} is like {price.like}, which has no known price; check that name, "
                f"or give input and output{list_advice()}"
            )
    return prices


def _read_file(path: Path) -> dict[str, dict[str, float | str]]:
    """Return a price file's entries, with their numbers read."""
    from fullsend_otel._config import document

    content = document.read_bytes(path)
    if content.removeprefix(BOM_UTF8).lstrip().startswith(b"{"):
        content = content.replace(b"\t", b" ")  # JSON may be indented with tabs, and YAML may not.
    try:
        top = document.parse(content, str(path))
    except ConfigError as error:
        if re.search(rb"(?m)^\*", content):  # YAML takes it for an alias.
            raise ConfigError(f'{error}; put a key that starts with * in quotes: "*"') from None
        raise
    entries: dict[str, dict[str, float | str]] = {}
    for written, entry in top.entries().items():
        entry.name = _checked_key(str(path), written)
        _check_keys(f"{path}: {entry.name}", entry.entries())
        entries[written] = {
            key: value.text() if key == "like" else value.amount_quoted_or_not()
            for key, value in entry.entries().items()
        }
    if not entries:
        raise ConfigError(f"{path}: names no model")
    return entries


def _checked_key(source: str, written: str) -> str:
    """Return an entry's key. A URL loses what may be a secret."""
    # A word processor curls quotes, and YAML then takes them for a part of the key.
    key = written.strip().strip("\u2018\u2019\u201c\u201d")
    if "://" in key:
        key = bare_url(key).rstrip("/")
        try:
            _host_port_and_path(key)
        except ValueError:
            raise ConfigError(f"{source}: {key} is no URL like http://localhost:11434") from None
    elif _HOST_WITHOUT_SCHEME.fullmatch(key.lower()):
        raise ConfigError(f"{source}: {key} looks like a host; put http:// or https:// before it")
    return key


def _check_keys(name: str, keys: Iterable[object]) -> None:
    """Fail at the first key of an entry that is not known, and say which was probably meant."""
    for key in (str(key) for key in keys if key not in _KEYS):
        from fullsend_otel._config.document import key_hint

        meant = (ours for words, ours in _OTHER_WORDS.items() if re.search(words, key.lower()))
        hint = key_hint(next(meant, key), _KEYS)
        if key.isdecimal():  # In braces, 2,5 is the number 2 and then the key 5.
            hint = "write a number with a point and no comma, such as 2.5"
        elif ":" in key:
            hint = "put a space after the colon"
        raise ConfigError(f"{name}.{key} is not a known key; {hint}")


def _checked_entry(name: str, entry: object) -> OwnPrice:
    """Check one entry, which `name` stands for in messages."""
    given = dict(entry) if isinstance(entry, Mapping) else {}
    _check_keys(name, given)
    like = given.pop("like", None)
    if like is not None and not (isinstance(like, str) and like.strip()):
        raise ConfigError(f"{name}.like must be the name of a model")
    rates = {key: _number(f"{name}.{key}", value) for key, value in given.items()}
    multiplier = rates.pop("multiplier", None)
    needs_rates = bool(rates) or (like is None and multiplier is None)
    if needs_rates and not {"input", "output"} <= set(rates):
        raise ConfigError(
            f"{name} needs input and output, in dollars per million tokens, and may have "
            f"{', '.join(RATES[2:])}; with no rates it needs like or multiplier"
        )
    if 0 < max(rates.values(), default=0) < 0.001:
        log.warning(f"{name} looks priced per token; prices are per million tokens")
    return OwnPrice(rates, (like or "").strip().lower(), multiplier)


def _number(name: str, value: object) -> float:
    """Return an amount, which may be text, as from a variable of the environment."""
    if isinstance(value, str):
        from fullsend_otel._config.document import amount_of_text

        return amount_of_text(name, value)
    return amount(name, value)
