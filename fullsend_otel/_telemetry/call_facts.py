"""Puts the facts of a model call on its span, and reads them from there."""

from __future__ import annotations

from fullsend_otel._core.call_facts import CacheMiss, CallFacts, ToolResult
from fullsend_otel._core.state import Event
from fullsend_otel._core.usage import Tokens
from fullsend_otel._core.why import TOKEN_KINDS
from fullsend_otel._telemetry.reading import number, text
from fullsend_otel._telemetry.spans import Span, stored_subagent_type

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
        return int(number(span.attributes, key))

    tokens = Tokens.from_prompt(
        prompt=count("gen_ai.usage.input_tokens"),
        output=count("gen_ai.usage.output_tokens"),
        cache_read=count("gen_ai.usage.cache_read.input_tokens"),
        cache_write=count("gen_ai.usage.cache_write.input_tokens"),
    )
    by_kind = {
        kind: number(span.attributes, f"fullsend.request.{kind}_usd") for kind in TOKEN_KINDS
    }
    facts = CallFacts(
        tokens=tokens,
        spend_usd=number(span.attributes, "fullsend.request.spend_usd"),
        usd_by_kind={kind: usd for kind, usd in by_kind.items() if usd},
        failed=bool(span.error),
        conversation=count("fullsend.conversation"),
        subagent=text(span.attributes, "fullsend.subagent"),
        subagent_type=stored_subagent_type(span),
    )
    if usd := number(span.attributes, "fullsend.cache_miss.extra_usd"):
        cause = text(span.attributes, "fullsend.cache_miss.cause")
        facts.miss = CacheMiss(usd, count("fullsend.cache_miss.tokens"), cause)
    results = (event.details for event in span.events if event.name == TOOL_RESULT)
    facts.results = [
        ToolResult(text(each, "tool"), int(number(each, "bytes")), int(number(each, "tokens")))
        for each in results
    ]
    return facts
