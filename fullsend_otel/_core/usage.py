"""Tokens and dollars: the events in which they become known, their prices, and the calls that used
them.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import astuple, replace

# --------------------------------------------------------------------------------------------------
# Tokens and dollars, and the events in which they become known.

CostSource = Literal["reported", "estimated", "unknown"]

# The sources of usage. Each instrumentation that makes spans is a source too, under its own name.
OUTPUT = "output"
RECORD = "record"
PROXY = "proxy"
HTTP = "http"
INNER_RUN = "inner run"
# Tells only of model traffic that was seen to pass, and could not be read.
UNCOUNTED = "uncounted"
WIRE = (PROXY, HTTP)


class Tokens(Struct, frozen=True, gc=False, omit_defaults=True):
    """Counts of tokens, by kind.

    `input` is the uncached part of the prompt. `reasoning` is a part of `output`, and
    `cache_write_1h` a part of `cache_write`.
    """

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    reasoning: int = 0

    @classmethod
    def from_prompt(
        cls, prompt: int, output: int, cache_read: int = 0, cache_write: int = 0, reasoning: int = 0
    ) -> Tokens:
        """Make the counts from a source whose `prompt` count includes the cached tokens."""
        uncached = max(0, prompt - cache_read - cache_write)
        return cls(uncached, output, cache_read, cache_write, reasoning=reasoning)

    @property
    def prompt(self) -> int:
        """All input tokens, cached or not."""
        return self.input + self.cache_read + self.cache_write

    @property
    def total(self) -> int:
        """The prompt and the output together, which is what `max_tokens` limits."""
        return self.input + self.cache_read + self.cache_write + self.output

    def __add__(self, other: Tokens) -> Tokens:
        if other is NO_TOKENS:
            return self
        return Tokens(
            self.input + other.input,
            self.output + other.output,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
            self.cache_write_1h + other.cache_write_1h,
            self.reasoning + other.reasoning,
        )

    def __sub__(self, other: Tokens) -> Tokens:
        return Tokens(*map(operator.sub, astuple(self), astuple(other)))

    def beyond(self, other: Tokens) -> Tokens:
        """Return by how much each count is above `other`'s, or zero where it is not."""
        return Tokens(
            max(0, self.input - other.input),
            max(0, self.output - other.output),
            max(0, self.cache_read - other.cache_read),
            max(0, self.cache_write - other.cache_write),
            max(0, self.cache_write_1h - other.cache_write_1h),
            max(0, self.reasoning - other.reasoning),
        )

    def covers(self, other: Tokens) -> bool:
        """Return whether no count that makes up `total` is below `other`'s."""
        return other.beyond(self).total == 0


NO_TOKENS = Tokens()


class Usage(Struct, frozen=True, gc=False, omit_defaults=True):
    """What a request, a model, an iteration or a run has used."""

    tokens: Tokens = NO_TOKENS
    reported_usd: float = 0.0
    # The spend beyond what was reported. It is negative where a price overrules a higher cost.
    estimated_usd: float = 0.0
    unpriced_tokens: int = 0
    # Only those that used tokens.
    requests: int = 0
    turns: int = 0
    tool_calls: int = 0
    # The part of the spend that a subscription pays for, and that is on no bill.
    plan_usd: float = 0.0

    @property
    def spend_usd(self) -> float:
        """The cost in dollars: what was reported, plus what was estimated."""
        return self.reported_usd + self.estimated_usd

    @property
    def plan_part_usd(self) -> float:
        """`plan_usd` as it is shown: rounding leaves it neither below zero nor above the spend."""
        return max(0.0, min(self.plan_usd, self.spend_usd))

    @property
    def is_estimated(self) -> bool:
        """Whether any of the spend comes from a price, and not from a reported cost."""
        return abs(self.estimated_usd) > 1e-12  # less is what rounding leaves of a correction

    def best(self, other: Usage) -> Usage:
        """Merge two sources' figures for the same work, so that the result is below neither.

        Tokens that either source could price count as priced. Tool calls are left out.
        """
        merged = Usage(
            other.tokens if other.tokens.total >= self.tokens.total else self.tokens,
            estimated_usd=max(self.spend_usd, other.spend_usd),
            unpriced_tokens=min(self.unpriced_tokens, other.unpriced_tokens),
            requests=max(self.requests, other.requests),
            turns=max(self.turns, other.turns),
            plan_usd=max(self.plan_usd, other.plan_usd),
        )
        return merged.with_reported(max(self.reported_usd, other.reported_usd))

    def with_reported(self, reported_usd: float) -> Usage:
        """Return the same spend, with `reported_usd` reported and the rest estimated."""
        agrees = math.isclose(self.spend_usd, reported_usd, rel_tol=1e-6)
        rest = 0.0 if agrees else self.spend_usd - reported_usd
        return replace(self, reported_usd=reported_usd, estimated_usd=rest)

    def on_plan(self) -> Usage:
        """Return the same usage, with all of its spend paid for by a subscription."""
        return replace(self, plan_usd=self.spend_usd)

    def __sub__(self, other: Usage) -> Usage:
        if other is NO_USAGE:
            return self
        return Usage(*map(operator.sub, astuple(self), astuple(other)))

    def __add__(self, other: Usage) -> Usage:
        if self is NO_USAGE:
            return other
        if other is NO_USAGE:
            return self
        return Usage(
            self.tokens + other.tokens,
            self.reported_usd + other.reported_usd,
            self.estimated_usd + other.estimated_usd,
            self.unpriced_tokens + other.unpriced_tokens,
            self.requests + other.requests,
            self.turns + other.turns,
            self.tool_calls + other.tool_calls,
            self.plan_usd + other.plan_usd,
        )


NO_USAGE = Usage()
_Key = TypeVar("_Key")


def add_usage(totals: dict[_Key, Usage], key: _Key, usage: Usage) -> None:
    """Add `usage` to `totals[key]`, which starts at nothing."""
    totals[key] = totals.get(key, NO_USAGE) + usage


def add_models(totals: dict[str, Usage], models: Mapping[str, Usage]) -> None:
    """Add each model's usage to its entry in `totals`."""
    for model, usage in models.items():
        add_usage(totals, model, usage)


def bare_url(url: str) -> str:
    """Return a URL without its user, password, query and fragment, any of which may be a secret."""
    return re.sub(r"(?<=://)[^/]*@", "", re.split("[?#]", url, maxsplit=1)[0], count=1)


class Billing(Struct, frozen=True, gc=False):
    """What a price depends on, besides the model. Each is as the API or the agent names it."""

    # Such as "aws", "google", "azure" or "openrouter", or the API's URL.
    provider: str = ""
    service_tier: str = ""
    speed: str = ""
    # The rest matters only to the user's own prices: the URL that the request went to,
    address: str = ""
    # and the model's other names, with the one that was asked for first.
    names: tuple[str, ...] = ()


STANDARD = Billing()


class Sent(Struct, frozen=True, gc=False):
    """The details of a request that are known only if it was seen on the wire."""

    operation: str
    host: str
    port: int
    asked_model: str
    answering_model: str = ""


class Context(Struct, frozen=True, gc=False):
    """Where a request stands in its conversation. Beside names, it has only sizes and hashes."""

    conversation: str
    # The id and the type of the subagent that made it, as far as they are known.
    subagent_id: str = ""
    subagent_type: str = ""
    # The tool and the bytes of each result that it is the first to carry.
    results: tuple[tuple[str, int], ...] = ()
    # The rest is known only on the wire: the id of the reply that it goes on from,
    follows: str = ""
    # how many messages it has, and hashes of its system prompt and its tools.
    messages: int = 0
    system: int = 0
    tools: int = 0
    # Hashes of its last message, and of the latest earlier request's that it has too.
    last_message: int = 0
    earlier_message: int = 0


class PlanWindow(Struct, frozen=True, gc=False):
    """How much the whole account has used of what a subscription allows in one span of time."""

    # "claude" or "chatgpt".
    plan: str
    # Such as "5h" or "7d".
    name: str
    percent: float
    # In seconds since 1970, or 0 if it is not known.
    resets_at: int = 0


class PlanUse(Struct, frozen=True, gc=False):
    """What a provider has told of a subscription. As an event, it is about an agent's output."""

    # False for paid extra usage.
    pays: bool
    windows: tuple[PlanWindow, ...] = ()


def with_readings(
    known: tuple[PlanWindow, ...], readings: Iterable[PlanWindow]
) -> tuple[PlanWindow, ...]:
    """Return the `known` windows, brought up to date by newer `readings`."""
    windows = {(window.plan, window.name): window for window in known}
    for new in readings:
        old = windows.get((new.plan, new.name), new)
        # A slow reply brings an old figure, and a window does not empty before it resets.
        is_stale = 0 < new.resets_at == old.resets_at and new.percent < old.percent
        windows[new.plan, new.name] = old if is_stale else new
    return tuple(windows.values())


class Request(Struct, frozen=True, gc=False):
    """One call to a model or, if `summed`, several that cannot be told apart."""

    model: str = ""
    tokens: Tokens = NO_TOKENS
    cost_usd: float | None = None
    id: str = ""
    turns: int = 1
    summed: bool = False
    # A later Request with the same id replaces a provisional one, as does a Report.
    provisional: bool = False
    # The request has a span already.
    traced: bool = False
    # Says which Report will replace the request, as several agents may share one output.
    batch: str = ""
    billing: Billing = STANDARD
    # What else its price depends on, by the price list's names: kinds of token, which are part of
    # `tokens`, such as input_audio_tokens; and uses of tools that cost a fee, such as web_searches.
    details: Mapping[str, int] = {}
    # When it was sent, if that is known.
    start_ns: int = 0
    sent: Sent | None = None
    # An HTTP status or a word, and never the server's own text.
    error: str = ""
    context: Context | None = None
    plan: PlanUse | None = None
    # A reader of an agent's output made `id` up, so no response on the wire has it.
    id_is_made_up: bool = False
    # The server stated `cost_usd`. An agent or a caller only works its cost out from a price.
    cost_is_billed: bool = False

    @property
    def has_providers_id(self) -> bool:
        """Whether `id` came from the provider."""
        return bool(self.id) and not self.id_is_made_up


class Failure(Struct, frozen=True):
    """A request that ended with no usage."""

    request: Request


class SessionTotals(Struct, frozen=True):
    """An agent's own totals, which replace the provisional requests in `batches`.

    They also include any requests that its output did not show.
    """

    cost_usd: float | None = None
    models: Mapping[str, tuple[Tokens, float]] = {}
    turns: int | None = None
    batches: Collection[str] = ()
    # How to price the tokens that no provisional request showed.
    billing: Billing = STANDARD
    # The number of searches, by model.
    web_searches: Mapping[str, int] = {}
    # The models whose cost the runtime marks as a guess.
    guessed: Collection[str] = ()


class RunningTotal(Struct, frozen=True):
    """The cost so far that a program has printed, as `total_cost_usd`."""

    cost_usd: float
    # It is known to include the agents' own events before it.
    covers_all: bool = False


class DedupKey(Struct, frozen=True):
    """A session's id or a printed total, by which two runs know that they read the same output."""

    id: str
    is_total: bool = False


class InnerUsage(Struct, frozen=True):
    """New usage of a run inside this one, with what is needed to avoid counting it twice."""

    # An amount is negative where an estimate was lowered.
    models: dict[str, Usage] = {}
    # Which of the inner run's sources told of it, and of which request, if it is a single one.
    source: str = ""
    request: Request | None = None
    # Only an agent's output told of it, so our proxy may have read the same requests.
    from_output: bool = False
    # Our agent may print a total that includes it.
    may_be_in_a_total: bool = False
    # Names the agent's output that it belongs to, if any, and gives ids and marks from there.
    output_name: str = ""
    marks: list[str] = []
    # It has spans of its own.
    traced: bool = True


class Metered(Struct, frozen=True):
    """A sign that a request has reached the gate, so that no usage means no cost."""


class ToolStart(Struct, frozen=True, gc=False):
    """The start of a tool call."""

    id: str
    name: str


class ToolEnd(Struct, frozen=True, gc=False):
    """The end of the tool call with the same `id`."""

    id: str
    failed: bool = False


class Counts(Struct, frozen=True):
    """Turns and tool calls of which only the number is known."""

    turns: int = 0
    tool_calls: int = 0


class MissingUsage(Struct, frozen=True):
    """A sign that some spend was missed. It makes the cost a lower bound, and gives a warning."""

    cause: str = "a start of the agent ended before it gave its usage"
    # No running total that came earlier can include it.
    after_totals: bool = False


class Notice(Struct, frozen=True):
    """Something that the user must know about how far the figures can be trusted."""

    text: str


class DoubtfulTotal(Struct, frozen=True):
    """A sign that the output's totals may include a conversation from before this iteration."""

    # What to tell the user if there is no proxy, so that only the output is counted.
    warning: str


UsageEvent = (
    Request | Failure | SessionTotals | RunningTotal | InnerUsage | Metered | DedupKey
) | (ToolStart | ToolEnd | Counts | MissingUsage | Notice | DoubtfulTotal | PlanUse)


# --------------------------------------------------------------------------------------------------
# A model's price, and what a request costs at it.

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
# Two costs of the same work cannot both be right if one is over this many times the other.
MISMATCH_FACTOR = 3


class Rates(Struct, frozen=True):
    """The price of each kind of token, in dollars per million."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h: float

    def times(self, factor: float) -> Rates:
        """Return these rates, each multiplied by `factor`."""
        return Rates(*(rate * factor for rate in astuple(self)))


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
    # Nothing is charged, not even for the units that it has no price for.
    is_free: bool = False

    def times(self, factor: float) -> Price:
        """Return this price with every rate and fee multiplied by `factor`."""
        if not factor:
            return replace(FREE, context_window=self.context_window)
        whole = self.calculate
        return replace(
            self,
            base=self.base.times(factor),
            tiers=tuple((start, rates.times(factor)) for start, rates in self.tiers),
            units={unit: usd * factor for unit, usd in self.units.items()},
            calculate=(lambda counts: whole(counts) * factor) if whole else None,
        )

    def overrules(self, request: Request, usd: float) -> bool:
        """Return whether `usd`, the request's cost at this price, counts in place of a stated one.

        The user's own price does, unless the server has billed far more.
        """
        billed_usd = request.cost_usd if request.cost_is_billed else None
        return self.is_own and (billed_usd or 0.0) <= MISMATCH_FACTOR * usd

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
        if self.is_free:
            return []
        return [
            unit
            for unit in request.details
            if unit not in self.units and (unit in _ASSUMED_USD or not unit.endswith("_tokens"))
        ]

    def allowed_for(self, unit: str) -> float:
        """Return what one of a unit adds to the price of plain text, assumed if it is not known."""
        if not unit or self.is_free:
            return 0.0
        usd = self.units.get(unit, _ASSUMED_USD.get(unit, _ASSUMED_FEE_USD))
        return self._surcharge(unit, usd)

    def _surcharge(self, unit: str, usd: float) -> float:
        """Return what one of a unit priced at `usd` adds: all of a fee, or a token's excess."""
        if not (usd and unit.endswith("_tokens")):
            return usd
        plain = self.base.output if unit.startswith("output") else self.base.input
        return max(0.0, usd - plain / 1e6)


class OwnPrice(Struct, frozen=True):
    """One entry of the user's prices, for a name, a pattern or a host."""

    # By the fields of `Rates`. It has at least input and output, or nothing.
    rates: dict[str, float] = {}
    # The model that it is.
    like: str = ""
    multiplier: float | None = None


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
FREE = Price(Rates(input=0, output=0, cache_read=0, cache_write=0, cache_write_1h=0), is_free=True)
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


# --------------------------------------------------------------------------------------------------
# An iteration's model calls and tool calls, one by one, as its spans show them.

# How many of an iteration's calls are kept for spans of their own.
MAX_CALLS = 10_000
MAX_TOOLS = 1024


class Call(Struct, gc=False):
    """A priced model call with its times, from which a span is made."""

    model: str
    usage: Usage
    start_ns: int
    end_ns: int
    # It carries tokens that the runtime reported only as a total.
    remainder: bool = False
    # It has a span already.
    traced: bool = False
    request: Request = Request()
    # The user's own price set its cost.
    has_own_price: bool = False

    def merged(self, other: Call) -> Call:
        """Return this call, completed with what another source knows of it."""
        model = other.model if self.usage.unpriced_tokens else self.model
        usage = self.usage.best(other.usage)
        wire = other if other.request.sent else self
        # Only the wire knows the host and the name asked for, on which an own price may depend.
        if wire.request.sent and wire.has_own_price and not wire.request.error:
            usage = replace(usage, estimated_usd=wire.usage.spend_usd - usage.reported_usd)
        if self.usage.plan_usd or other.usage.plan_usd:
            usage = usage.on_plan()
        return replace(
            self,
            model=model,
            usage=usage,
            traced=self.traced or other.traced,
            request=wire.request,
            has_own_price=wire.has_own_price,
        )


class Tool(Struct, gc=False):
    """A tool call with its times, from which a span is made. `end_ns` is 0 until it ends."""

    name: str
    start_ns: int
    end_ns: int = 0
    failed: bool = False


def reconcile(
    calls: Sequence[Call],
    models: Mapping[str, Usage],
    traced: Mapping[str, Usage],
    start_ns: int,
    end_ns: int,
) -> list[Call]:
    """Return calls that add up to the totals in `models`, less the usage that is `traced` already.

    They are copies of `calls` with their costs scaled to fit, and for each model one more call for
    the tokens that those leave out.
    """
    by_model: dict[str, list[Call]] = {}
    for call in calls[: max(0, MAX_CALLS - len(models))]:
        by_model.setdefault(call.model, []).append(replace(call))
    listed: list[Call] = []
    for model, total in models.items():
        elsewhere = traced.get(model, NO_USAGE)
        tokens = total.tokens.beyond(elsewhere.tokens)
        if not tokens.total:
            continue
        own = by_model.get(model, [])
        seen = sum((call.usage for call in own), NO_USAGE)
        if not tokens.covers(seen.tokens):
            own, seen = [], NO_USAGE
        spend = max(0.0, total.spend_usd - elsewhere.spend_usd)
        rest = Usage(tokens.beyond(seen.tokens), estimated_usd=max(0.0, spend - seen.spend_usd))
        if len(own) == 1 and not rest.tokens.prompt:
            own[0].usage += rest  # output counts that came late, and can only be this call's
        elif rest.tokens.total:
            rest_start_ns = own[-1].end_ns if own else start_ns
            own.append(Call(model, rest, rest_start_ns, end_ns, remainder=True))
        weights = [
            call.usage.spend_usd if seen.spend_usd else call.usage.tokens.total for call in own
        ]
        plan_usd = max(0.0, total.plan_usd - elsewhere.plan_usd)
        plan_weights = [call.usage.plan_usd for call in own] if seen.plan_usd else weights
        shares = zip(own, split(spend, weights), split(plan_usd, plan_weights), strict=True)
        for call, cost, of_plan in shares:
            call.usage = Usage(
                call.usage.tokens,
                reported_usd=cost,
                unpriced_tokens=total.unpriced_tokens,
                plan_usd=min(of_plan, cost),
            )
        listed += own
    if len(listed) > MAX_CALLS:
        rest = sum((call.usage for call in listed[MAX_CALLS - 1 :]), NO_USAGE)
        listed[MAX_CALLS - 1 :] = [Call("", rest, start_ns, end_ns, remainder=True)]
    return sorted(listed, key=lambda call: call.start_ns)
