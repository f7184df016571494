"""Works out why a run cost what it did: cache misses, large tool results, subagents and retries."""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from fullsend_otel._core.fields import drop_oldest
from fullsend_otel._core.state import Event
from fullsend_otel._core.text import dollars, plural
from fullsend_otel._core.usage import (
    NO_USAGE,
    STANDARD,
    Call,
    Context,
    Price,
    PriceOf,
    Request,
    Tokens,
    Usage,
    add_usage,
)
from fullsend_otel._telemetry.spans import (
    Span,
    number_attribute,
    stored_subagent_type,
    text_attribute,
)

# --------------------------------------------------------------------------------------------------
# Finds out, for each model call in turn, what made it cost what it did.

_REMEMBERED_CONVERSATIONS = 1000
# Providers cache nothing shorter, and cache in blocks, so a hit may leave a little out.
_LEAST_MISS_TOKENS = 1024
_LEAST_MISS_SHARE = 0.1
_CACHE_SECONDS = 300
_LONG_CACHE_SECONDS = 3600
# A prompt that shrinks below this share has been compacted, and has lost its tool results.
_COMPACTED_SHARE = 0.9
# Usual for code and logs.
_BYTES_TO_A_TOKEN = 3.5
_LEAST_RESULT_TOKENS = 500


class CacheMiss(Struct, gc=False):
    """Tokens of a prompt that should have been read from the provider's cache, and were not."""

    # What it cost beyond a hit.
    extra_usd: float
    tokens: int
    # "model", "tools", "system_prompt", "history", "pause" or "unknown".
    cause: str


class ToolResult(Struct, gc=False):
    """The size of a tool's result in a prompt. Its tokens are an estimate."""

    tool: str
    bytes: int
    tokens: int


class CallFacts(Struct, gc=False):
    """What explains one model call's cost: its kinds of token, cache miss and tool results."""

    tokens: Tokens
    spend_usd: float
    usd_by_kind: Mapping[str, float]
    failed: bool = False
    # The number of its conversation, from 1, or 0 if that is not known.
    conversation: int = 0
    # The name of the subagent that made it, if one did, such as "Explore 2", and its type.
    subagent: str = ""
    subagent_type: str = ""
    miss: CacheMiss | None = None
    # The large tool results that it is the first to carry.
    results: Sequence[ToolResult] = ()


class _Subagent(Struct, frozen=True):
    """A subagent's name, which is its type and its number, and its type alone."""

    name: str
    type: str


_MAIN_AGENT = _Subagent(name="", type="")


class _Conversation(Struct):
    """A conversation as of its last call, with which the next call is compared."""

    number: int
    subagent: _Subagent
    last: Call
    context: Context
    # How many tokens of its last request should be in the cache now, and for how long.
    cached: int
    cache_seconds: int


class CallReader:
    """Follows a run's calls through their conversations, and gives the facts of each."""

    def __init__(self, price_of: PriceOf) -> None:
        self._price_of = price_of
        # By their keys, and by the id of their last reply.
        self._conversations: dict[str, _Conversation] = {}
        # For a request whose history begins elsewhere than that of the one before it.
        self._by_last_message: dict[tuple[str, int], _Conversation] = {}
        self._numbered = 0
        self._subagents: dict[str, _Subagent] = {}
        self._of_type: Counter[str] = Counter()
        self._read: dict[str, Usage] = {}

    def read(self, call: Call) -> CallFacts:
        """Return the facts of the next call. Calls must come in the order that they were made."""
        request, usage = call.request, call.usage
        price = self._price_of(call.model, request.billing)
        priced = replace(request, tokens=usage.tokens, summed=call.remainder)
        by_kind = price.by_token_kind(priced, usage.spend_usd) if price else {}
        facts = CallFacts(usage.tokens, usage.spend_usd, by_kind, failed=bool(request.error))
        add_usage(self._read, call.model, usage)
        if request.context and usage.tokens.prompt and not call.remainder:
            self._follow(facts, call, request.context, price)
        return facts

    def unread_by_kind(self, models: Mapping[str, Usage]) -> Counter[str]:
        """Return the dollars, by kind of token, that `models` have beyond the calls read.

        An inner run's usage is one such case.
        """
        by_kind: Counter[str] = Counter()
        for model, usage in models.items():
            read = self._read.get(model, NO_USAGE)
            rest = Request(model, usage.tokens.beyond(read.tokens), turns=0, summed=True)
            if rest.tokens.total and (price := self._price_of(model, STANDARD)):
                by_kind.update(price.by_token_kind(rest, usage.spend_usd - read.spend_usd))
        return by_kind

    def _follow(self, facts: CallFacts, call: Call, context: Context, price: Price | None) -> None:
        """Fill in the facts that come from comparing a call with its conversation's last one."""
        tokens = call.usage.tokens
        known = self._conversations
        before = known.pop(context.follows or context.conversation, None)
        if before and not _continues(before, context, tokens):
            before = None
        earlier = before or self._by_last_message.get(
            (context.subagent_id, context.earlier_message)
        )
        if earlier and price:
            facts.miss = _miss(earlier, call, context, price, history_changed=not before)
        if before and tokens.prompt >= before.last.usage.tokens.prompt * _COMPACTED_SHARE:
            facts.conversation = before.number
            facts.results = _results(context, tokens, before.last.usage.tokens)
        else:
            self._numbered += 1
            facts.conversation = self._numbered
        subagent = earlier.subagent if earlier else self._subagent_of(context, facts.conversation)
        facts.subagent = subagent.name
        facts.subagent_type = subagent.type

        # Where a write to the cache costs extra, only what the client asks for is written.
        is_asked_for = price and price.base.cache_write > price.base.input
        cached = tokens.cache_read + tokens.cache_write if is_asked_for else tokens.prompt
        if before and not tokens.cache_write:
            seconds = before.cache_seconds
        elif tokens.cache_write_1h:
            seconds = _LONG_CACHE_SECONDS
        else:
            seconds = _CACHE_SECONDS
        now = _Conversation(
            number=facts.conversation,
            subagent=subagent,
            last=call,
            context=context,
            cached=cached,
            cache_seconds=seconds,
        )
        if context.conversation:
            known[context.conversation] = now
        if call.request.sent and call.request.id:
            known[call.request.id] = now
        if context.last_message:
            self._by_last_message[context.subagent_id, context.last_message] = now
        drop_oldest(known, _REMEMBERED_CONVERSATIONS)
        drop_oldest(self._by_last_message, _REMEMBERED_CONVERSATIONS)

    def _subagent_of(self, context: Context, conversation: int) -> _Subagent:
        """Return the subagent that made a request, numbering a new one, or `_MAIN_AGENT`."""
        if not (context.subagent_id or context.subagent_type):
            return _MAIN_AGENT
        key = context.subagent_id or f"{conversation}"
        kind = context.subagent_type or "subagent"
        if key not in self._subagents:
            self._of_type[kind] += 1
            self._subagents[key] = _Subagent(name=f"{kind} {self._of_type[kind]}", type=kind)
        return self._subagents[key]


def _continues(before: _Conversation, context: Context, tokens: Tokens) -> bool:
    """Return whether a request continues the conversation `before`, which has the same key.

    The key is not enough: a new try at the same task, or a batch of like requests, begins with the
    same words.
    """
    if context.messages:
        return bool(context.follows) or context.messages > before.context.messages
    return tokens.prompt >= before.last.usage.tokens.prompt


def _miss(
    before: _Conversation, call: Call, context: Context, price: Price, history_changed: bool
) -> CacheMiss | None:
    """Return the call's cache miss and its likely cause, if it had one that cost extra.

    With `history_changed`, the call has the last message of `before`, but begins otherwise.
    """
    tokens = call.usage.tokens
    expected = min(before.cached, tokens.prompt)
    lost = expected - tokens.cache_read
    if lost < max(_LEAST_MISS_TOKENS, expected * _LEAST_MISS_SHARE):
        return None
    written = max(0, tokens.cache_write - lost)
    plain = tokens.prompt - expected - written
    hit = replace(tokens, input=plain, cache_read=expected, cache_write=written)
    extra_usd = price.of_tokens(tokens) - price.of_tokens(hit)
    # An agent's output shows a request only once it has been answered.
    sent_ns = call.start_ns if call.request.sent else call.end_ns
    causes = {
        "model": call.model != before.last.model,
        "tools": context.tools != before.context.tools and not context.follows,
        "system_prompt": context.system != before.context.system and not context.follows,
        "history": history_changed,
        "pause": sent_ns - before.last.end_ns > before.cache_seconds * 1e9,
    }
    cause = next((cause for cause, holds in causes.items() if holds), "unknown")
    if extra_usd > 0:
        return CacheMiss(extra_usd=min(extra_usd, call.usage.spend_usd), tokens=lost, cause=cause)
    return None


def _results(context: Context, tokens: Tokens, before: Tokens) -> list[ToolResult]:
    """Return the large tool results that are new in a prompt, with their tokens estimated.

    The prompt has grown by the results and the last reply, some of which may not be kept.
    """
    size = sum(part for _, part in context.results)
    growth = tokens.prompt - before.prompt
    together = min(size, growth, max(growth - before.output, size / _BYTES_TO_A_TOKEN))
    results = (
        ToolResult(tool, bytes=part, tokens=round(together * part / size))
        for tool, part in context.results
        if part
    )
    return [result for result in results if result.tokens >= _LEAST_RESULT_TOKENS]


# --------------------------------------------------------------------------------------------------
# Puts the facts of a model call on its span, and reads them from there.

TOOL_RESULT = "tool_result"


def add_facts(span: Span, facts: CallFacts) -> None:
    """Put a call's cost breakdown, cache miss and large tool results on its span."""
    attributes = span.attributes
    for kind, usd in facts.usd_by_kind.items():
        attributes[f"fullsend.request.{kind}_usd"] = usd
    if facts.conversation:
        attributes["fullsend.conversation"] = facts.conversation
    if facts.subagent:
        attributes["fullsend.subagent"] = facts.subagent
    if miss := facts.miss:
        attributes["fullsend.cache_miss.extra_usd"] = miss.extra_usd
        attributes["fullsend.cache_miss.tokens"] = miss.tokens
        attributes["fullsend.cache_miss.cause"] = miss.cause
    span.events = [
        Event(TOOL_RESULT, span.start_ns, {"tool": r.tool, "bytes": r.bytes, "tokens": r.tokens})
        for r in facts.results
    ]


def facts_of(span: Span) -> CallFacts:
    """Read a model call's facts back from its span."""

    def count(key: str) -> int:
        return int(number_attribute(span.attributes, key))

    tokens = Tokens.from_prompt(
        prompt=count("gen_ai.usage.input_tokens"),
        output=count("gen_ai.usage.output_tokens"),
        cache_read=count("gen_ai.usage.cache_read.input_tokens"),
        cache_write=count("gen_ai.usage.cache_write.input_tokens"),
    )
    by_kind = {
        kind: number_attribute(span.attributes, f"fullsend.request.{kind}_usd")
        for kind in TOKEN_KINDS
    }
    facts = CallFacts(
        tokens=tokens,
        spend_usd=number_attribute(span.attributes, "fullsend.request.spend_usd"),
        usd_by_kind={kind: usd for kind, usd in by_kind.items() if usd},
        failed=bool(span.error),
        conversation=count("fullsend.conversation"),
        subagent=text_attribute(span.attributes, "fullsend.subagent"),
        subagent_type=stored_subagent_type(span),
    )
    if usd := number_attribute(span.attributes, "fullsend.cache_miss.extra_usd"):
        cause = text_attribute(span.attributes, "fullsend.cache_miss.cause")
        facts.miss = CacheMiss(usd, count("fullsend.cache_miss.tokens"), cause)
    results = (event.details for event in span.events if event.name == TOOL_RESULT)
    facts.results = [
        ToolResult(
            text_attribute(each, "tool"),
            int(number_attribute(each, "bytes")),
            int(number_attribute(each, "tokens")),
        )
        for each in results
    ]
    return facts


# --------------------------------------------------------------------------------------------------
# Breaks a run's cost down by cause: kinds of token, subagents, cache misses and tool results.

TOKEN_KINDS = {
    "input": "input",
    "cache_read": "cache reads",
    "cache_write": "cache writes",
    "output": "output",
    "reasoning": "reasoning",
    "fees": "fees",
}
MISS_CAUSES = {
    "model": "another model",
    "tools": "a changed tool list",
    "system_prompt": "a changed system prompt",
    "history": "the first messages changed, so earlier cache writes were never read",
    "pause": "a pause longer than the cache lives",
    "unknown": "cause not known",
}
_NEVER_READ = "never_read"
# The next run may read what one or two requests wrote. More are a habit.
_LEAST_UNREAD_WRITES = 3
# Anthropic's price of a five-minute write, for a call that has no plain input to compare with.
_USUAL_WRITE_FACTOR = 1.25
# Less is the residue of a subtraction.
_LEAST_USD = 1e-10
_LARGE_RESULT_TOKENS = 2000
_MOST_RESULTS = 20
_MOST_MISSES = 10_000
_OPEN_CONVERSATIONS = 1000
# With less of the spend than this, a cause says less than the largest kind of token does.
_TELLING_SHARE = 0.2


class Subagent(Struct):
    """What one subagent has spent."""

    name: str
    spend_usd: float = 0.0
    requests: int = 0


class Miss(Struct):
    """One cache miss of a run, and what it cost beyond a hit."""

    # The place of the request among the run's, from 1.
    request: int
    extra_usd: float
    tokens: int
    cause: str
    subagent: str


class CarriedResult(Struct):
    """A tool result, and what it has cost in all the prompts that carried it."""

    tool: str
    spend_usd: float
    bytes: int
    tokens: int
    # How many requests had it in their prompt.
    requests: int
    subagent: str


class _Carried:
    """One conversation's tool results. A request adds to the cost of all of them in one step."""

    def __init__(self, subagent: str) -> None:
        self._subagent = subagent
        self._requests = 0
        # Each result, with the number of requests before it.
        self._results: list[tuple[ToolResult, int]] = []
        # The place in the prompt, in tokens, where each result begins.
        self._starts: list[int] = []
        # By how much a token of each result has cost more than one of the result before it.
        self._steps = [0.0]

    def add(self, call: CallFacts) -> None:
        """Take in the conversation's next call: its new results, and what it paid for each."""
        tokens, usd = call.tokens, call.usd_by_kind
        start = tokens.prompt - sum(result.tokens for result in call.results)
        for result in call.results:
            self._results.append((result, self._requests))
            self._starts.append(start)
            self._steps.append(0.0)
            start += result.tokens
        self._requests += 1
        # What this call paid for one token from the cache, and for one that was not in it.
        read = usd.get("cache_read", 0.0) / max(1, tokens.cache_read)
        fresh = usd.get("input", 0.0) + usd.get("cache_write", 0.0)
        fresh /= max(1, tokens.prompt - tokens.cache_read)
        # The cache holds the start of a prompt.
        old = len(self._results) - len(call.results)
        first_uncached = bisect_right(self._starts, tokens.cache_read - 1, hi=old)
        self._steps[0] += read
        self._steps[first_uncached] += fresh - read
        self._steps[-1] -= fresh

    def large_usd(self) -> float:
        """Return what the large tool results have cost so far."""
        return sum(each.spend_usd for each in self.results() if each.tokens >= _LARGE_RESULT_TOKENS)

    def results(self) -> Iterator[CarriedResult]:
        """Yield each result with its cost so far."""
        for (result, earlier), usd in zip(self._results, accumulate(self._steps), strict=False):
            yield CarriedResult(
                tool=result.tool,
                spend_usd=usd * result.tokens,
                bytes=result.bytes,
                tokens=result.tokens,
                requests=self._requests - earlier,
                subagent=self._subagent,
            )


class _FirstWrites:
    """The cache writes of requests that began a conversation which never went on."""

    def __init__(self) -> None:
        self._conversations = 0
        # By conversation: the place of the request among the run's, and its facts.
        self._writes: dict[int, tuple[int, CallFacts]] = {}
        # Each read that no later one has matched, as its place and its tokens. So they get smaller.
        self._reads: list[tuple[int, int]] = []

    def add(self, place: int, call: CallFacts) -> None:
        """Take in the run's next call."""
        if call.conversation <= self._conversations:
            self._writes.pop(call.conversation, None)
        elif call.tokens.cache_write and not call.miss and len(self._writes) < _MOST_MISSES:
            self._writes[call.conversation] = place, call
        self._conversations = max(self._conversations, call.conversation)
        while self._reads and self._reads[-1][1] <= call.tokens.cache_read:
            self._reads.pop()
        self._reads.append((place, call.tokens.cache_read))

    def unread(self) -> list[Miss]:
        """Return the writes that reach further into a prompt than any later request has read."""
        found = []
        for place, call in self._writes.values():
            later = bisect_right(self._reads, place, key=lambda read: read[0])
            read = self._reads[later][1] if later < len(self._reads) else 0
            written = call.tokens.cache_write
            tokens = min(written, call.tokens.cache_read + written - read)
            extra_usd = tokens * _extra_for_a_write(call)
            if tokens >= _LEAST_MISS_TOKENS and extra_usd > _LEAST_USD:
                found.append(Miss(place, extra_usd, tokens, _NEVER_READ, call.subagent))
        return found if len(found) >= _LEAST_UNREAD_WRITES else []


def _extra_for_a_write(call: CallFacts) -> float:
    """Return what a call paid for a token that it wrote to the cache, beyond a plain one."""
    tokens, usd = call.tokens, call.usd_by_kind
    written = usd.get("cache_write", 0.0) / tokens.cache_write
    if not tokens.input:
        return written - written / _USUAL_WRITE_FACTOR
    return written - usd.get("input", 0.0) / tokens.input


class CostBreakdown:
    """A run's cost by cause, added up from the facts of its calls."""

    def __init__(self) -> None:
        self.by_kind: Counter[str] = Counter()
        self.requests = 0
        self.failed_requests = 0
        self.failed_usd = 0.0
        self._miss_count = 0
        self._miss_usd = 0.0
        self._first_writes = _FirstWrites()
        # The spend of the calls whose conversation is known.
        self.followed_usd = 0.0
        self._subagents: dict[str, Subagent] = {}
        self._misses: list[Miss] = []
        self._carried: dict[int, _Carried] = {}
        self._closed_results: list[CarriedResult] = []
        self._closed_large_usd = 0.0

    def add(self, call: CallFacts) -> None:
        """Count the run's next call."""
        self.requests += 1
        self.by_kind.update(call.usd_by_kind)
        if call.failed:
            self.failed_requests += 1
            self.failed_usd += call.spend_usd
        if name := call.subagent:
            subagent = self._subagents.setdefault(name, Subagent(name))
            subagent.spend_usd += call.spend_usd
            subagent.requests += 1
        if miss := call.miss:
            self._miss_count += 1
            self._miss_usd += miss.extra_usd
            if len(self._misses) < _MOST_MISSES:
                self._misses.append(
                    Miss(
                        request=self.requests,
                        extra_usd=miss.extra_usd,
                        tokens=miss.tokens,
                        cause=miss.cause,
                        subagent=name,
                    )
                )
        self._first_writes.add(self.requests, call)
        if call.conversation:
            self.followed_usd += call.spend_usd
            self._carry(call)

    def subagents(self) -> list[Subagent]:
        """Return the subagents, the costliest first."""
        return sorted(self._subagents.values(), key=lambda each: -each.spend_usd)

    def misses(self) -> list[Miss]:
        """Return the cache misses and the writes that were never read, the costliest first."""
        misses = self._misses + self._first_writes.unread()
        return sorted(misses, key=lambda each: -each.extra_usd)

    def all_misses(self) -> tuple[int, float]:
        """Return the number and the extra cost of those, with any that were too many to list."""
        unread = self._first_writes.unread()
        usd = self._miss_usd + sum(each.extra_usd for each in unread)
        return self._miss_count + len(unread), usd

    def large_results_usd(self) -> float:
        """Return what it has cost to carry all the large tool results."""
        return self._closed_large_usd + sum(each.large_usd() for each in self._carried.values())

    def tool_results(self) -> list[CarriedResult]:
        """Return the twenty costliest tool results, in that order."""
        carried = (result for each in self._carried.values() for result in each.results())
        return _costliest([*self._closed_results, *carried])

    def causes(self, retry_usd: float) -> list[tuple[float, str]]:
        """Return the dollars and a description of each cause, the costliest first.

        They overlap, as a subagent may have had a cache miss.
        """
        found = [
            (each.spend_usd, f"subagent {each.name}, {plural(each.requests, 'request')}")
            for each in self.subagents()
        ]
        by_cause: dict[str, list[Miss]] = {}
        for miss in self._misses:
            by_cause.setdefault(miss.cause, []).append(miss)
        for cause, misses in by_cause.items():
            if len(misses) > 1:
                what = f"{len(misses):,} cache misses"
            else:
                what = f"cache miss at request {misses[0].request:,}"
            usd = sum(miss.extra_usd for miss in misses)
            found.append((usd, f"{what}, beyond a hit: {MISS_CAUSES.get(cause, cause)}"))
        if unread := self._first_writes.unread():
            what = f"{len(unread):,} cache writes that were never read, beyond plain input"
            found.append((sum(each.extra_usd for each in unread), what))
        for result in self.tool_results():
            what = f"a {result.bytes / 1000:,.0f} kB result of {result.tool}"
            found.append((result.spend_usd, f"{what}, in {plural(result.requests, 'request')}"))
        if retry_usd:
            found.append((retry_usd, "retries after a failed iteration"))
        if self.failed_requests:
            found.append(
                (self.failed_usd, f"retries: {plural(self.failed_requests, 'failed request')}")
            )
        return sorted(found, key=lambda cause: -cause[0])

    def largest(self, by_kind: Mapping[str, float], retry_usd: float, spend_usd: float) -> str:
        """Describe the largest cause or, if none stands out, the costliest kind of token."""
        causes = [each for each in self.causes(retry_usd) if each[0] >= spend_usd * _TELLING_SHARE]
        causes = causes or [(usd, TOKEN_KINDS[kind]) for kind, usd in by_kind.items()]
        usd, what = max(causes, default=(0.0, ""))
        return f"{dollars(usd)} for {what}" if usd else ""

    def _carry(self, call: CallFacts) -> None:
        """Charge a call to the tool results that its conversation carries."""
        carried = self._carried.pop(call.conversation, None)
        if carried or call.results:
            carried = carried or _Carried(call.subagent)
            self._carried[call.conversation] = carried
            carried.add(call)
        if len(self._carried) > _OPEN_CONVERSATIONS:
            oldest = self._carried.pop(next(iter(self._carried)))
            self._closed_large_usd += oldest.large_usd()
            self._closed_results = _costliest([*self._closed_results, *oldest.results()])


def _costliest(results: list[CarriedResult]) -> list[CarriedResult]:
    return heapq.nlargest(_MOST_RESULTS, results, key=lambda result: result.spend_usd)
