"""Tokens and dollars, and the events in which they become known."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Mapping
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import astuple, replace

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
    requests: int = 0
    turns: int = 0
    tool_calls: int = 0

    @property
    def spend_usd(self) -> float:
        """The cost in dollars: what was reported, plus what was estimated."""
        return self.reported_usd + self.estimated_usd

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
        )
        return merged.with_reported(max(self.reported_usd, other.reported_usd))

    def with_reported(self, reported_usd: float) -> Usage:
        """Return the same spend, with `reported_usd` reported and the rest estimated."""
        agrees = math.isclose(self.spend_usd, reported_usd, rel_tol=1e-6)
        rest = 0.0 if agrees else self.spend_usd - reported_usd
        return replace(self, reported_usd=reported_usd, estimated_usd=rest)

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


class Billing(Struct, frozen=True, gc=False):
    """What a price depends on, besides the model. Each is as the API or the agent names it."""

    # Such as "aws", "google", "azure" or "openrouter", or the API's URL.
    provider: str = ""
    service_tier: str = ""
    speed: str = ""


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
    # A reader of an agent's output made `id` up, so no response on the wire has it.
    id_is_made_up: bool = False

    @property
    def has_providers_id(self) -> bool:
        """Whether `id` came from the provider."""
        return bool(self.id) and not self.id_is_made_up


class Failure(Struct, frozen=True):
    """A request that ended with no usage."""

    request: Request


class Report(Struct, frozen=True):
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


class Mark(Struct, frozen=True):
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


class Unseen(Struct, frozen=True):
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


UsageEvent = (Request | Failure | Report | RunningTotal | InnerUsage | Metered | Mark) | (
    ToolStart | ToolEnd | Counts | Unseen | Notice | DoubtfulTotal
)
