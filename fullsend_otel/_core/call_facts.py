"""Finds out, for each model call in turn, what made it cost what it did."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from fullsend_otel._core.bounded import drop_oldest
from fullsend_otel._core.calls import Call
from fullsend_otel._core.price import Price, PriceOf
from fullsend_otel._core.usage import (
    NO_USAGE,
    STANDARD,
    Context,
    Request,
    Tokens,
    Usage,
    add_usage,
)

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
    # "model", "tools", "system_prompt", "pause" or "unknown".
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
        if before and price:
            facts.miss = _miss(before, call, context, price)
        if before and tokens.prompt >= before.last.usage.tokens.prompt * _COMPACTED_SHARE:
            facts.conversation = before.number
            facts.results = _results(context, tokens, before.last.usage.tokens)
        else:
            self._numbered += 1
            facts.conversation = self._numbered
        subagent = before.subagent if before else self._subagent_of(context, facts.conversation)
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
        drop_oldest(known, _REMEMBERED_CONVERSATIONS)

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


def _miss(before: _Conversation, call: Call, context: Context, price: Price) -> CacheMiss | None:
    """Return the call's cache miss and its likely cause, if it had one that cost extra."""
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
