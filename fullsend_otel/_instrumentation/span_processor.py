"""Charges the model spans of somebody else's instrumentation to the run that they are in."""

from __future__ import annotations

import ast
import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from fullsend_otel._apis.base import Reply
from fullsend_otel._apis.registry import requests_of
from fullsend_otel._core.fields import as_count, as_dict, as_str
from fullsend_otel._core.usage import Billing, Counts, Request, Tokens, UsageEvent, bare_url
from fullsend_otel._log import log
from fullsend_otel._run.context import RunContext, here, note_lost_context
from fullsend_otel._telemetry.spans import SCOPE

# --------------------------------------------------------------------------------------------------
# Reads the usage in a model span that somebody else's instrumentation made.

# Spans of agents and workflows repeat the usage of the model calls inside them.
_MODEL_OPERATIONS = re.compile(
    r"|chat|a?(text_)?completion|a?responses|a?generate_content|a?embeddings?|anthropic_messages"
)
_MODEL_KINDS = (None, "LLM", "EMBEDDING")
# Each count's names after `gen_ai.usage.`, and then OpenInference's after `llm.token_count.`.
_NAMES = {
    "input": ("input_tokens", "prompt_tokens", "prompt"),
    "output": ("output_tokens", "completion_tokens", "completion"),
    "total": ("total_tokens", "total"),
    "read": (
        "cache_read.input_tokens",
        "cache_read_input_tokens",
        "details.cache_read_tokens",
        "prompt_tokens_details.cached_tokens",
        "prompt_details.cache_read",
    ),
    "write": (
        "cache_write.input_tokens",
        "cache_creation.input_tokens",
        "cache_creation_input_tokens",
        "cache_write_input_tokens",
        "details.cache_write_tokens",
        "prompt_details.cache_write",
    ),
    "reasoning": (
        "reasoning.output_tokens",
        "reasoning_tokens",
        "details.reasoning_tokens",
        "completion_tokens_details.reasoning_tokens",
        "completion_details.reasoning",
    ),
}
_PREFIXES = ("gen_ai.usage.", "llm.token_count.", "llm.usage.")
# Anthropic and Bedrock leave the cache out of their input count. These instrumentations, by their
# source, put it back in; others pass on the provider's count or are not known.
_ADDS_THE_CACHE = re.compile(
    r"openinference\.|litellm|pydantic-ai|com\.anthropic\.sdk"
    r"|opentelemetry\.instrumentation\.(anthropic|langchain|openai)|openlit\.instrumentation\.litellm"
)
_LEAVES_OUT_THE_CACHE = re.compile(r"anthropic|claude|bedrock|aws|amazon")
_TOTAL_LACKS_THE_CACHE = re.compile(
    r"opentelemetry\.instrumentation\.bedrock|openlit\.instrumentation\.(anthropic|bedrock)"
)
# OpenLIT gives Gemini's thinking beside its output, and no total.
_THINKING_APART = re.compile(r"openlit\.instrumentation\.(google|vertex)")


def scope_of(span: ReadableSpan) -> str:
    """Return the name of the instrumentation that made a span, or "" if it has none."""
    return span.instrumentation_scope.name if span.instrumentation_scope else ""


def is_tool_call(span: ReadableSpan) -> bool:
    """Return whether a span is a tool call that another instrumentation recorded."""
    attributes = span.attributes or {}
    operation = attributes.get("gen_ai.operation.name")
    kind = attributes.get("openinference.span.kind")
    return (operation == "execute_tool" or kind == "TOOL") and scope_of(span) != SCOPE


def request_of(span: ReadableSpan) -> Request | None:
    """Return the request in a model call's span, or None if it is no such span or has no tokens.

    Our own spans give None too, as their usage is counted already.
    """
    attributes = span.attributes or {}
    scope = scope_of(span)

    def text(*names: str) -> str:
        return next(filter(None, (as_str(attributes.get(name)) for name in names)), "")

    def tokens(kind: str) -> int:
        keys = (prefix + name for prefix in _PREFIXES for name in _NAMES[kind])
        return next(filter(None, (as_count(attributes.get(key)) for key in keys)), 0)

    is_model_call = _MODEL_OPERATIONS.fullmatch(text("gen_ai.operation.name"))
    if not is_model_call or attributes.get("openinference.span.kind") not in _MODEL_KINDS:
        return None
    prompt = tokens("input")
    output = tokens("output")
    total = tokens("total")
    read = tokens("read")
    write = tokens("write")
    reasoning = tokens("reasoning")
    if scope == SCOPE or not prompt + output + read + write:
        return None
    model = text(
        "gen_ai.response.model", "gen_ai.request.model", "llm.model_name", "embedding.model_name"
    )
    provider = text("gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system").lower()

    # A total tells whether the input count includes the cache. In doubt, it is taken not to.
    if _TOTAL_LACKS_THE_CACHE.match(scope):
        lacks_the_cache = True
    elif total in (prompt + output, prompt + output + read + write):
        lacks_the_cache = total > prompt + output
    else:
        by_provider = _LEAVES_OUT_THE_CACHE.search(f"{provider} {model}")
        lacks_the_cache = bool(by_provider and not _ADDS_THE_CACHE.match(scope))
    if lacks_the_cache or prompt < read + write:
        prompt += read + write
    if _THINKING_APART.match(scope) or reasoning > output:
        output += reasoning
    output = max(output, total - prompt)  # Gemini's thinking is often in the total only
    one_hour = as_count(attributes.get("anthropic.usage.cache_creation.ephemeral_1h_input_tokens"))
    used = Tokens.from_prompt(
        prompt, output, cache_read=read, cache_write=write, reasoning=reasoning
    )
    tier = text(*(f"{at}.response.service_tier" for at in ("openai", "gen_ai.openai", "anthropic")))
    cloud = provider if re.search("bedrock|vertex|azure", provider) else ""
    address = text("gen_ai.openai.api_base", "server.address")
    if address and "://" not in address:
        host = f"[{address}]" if address.count(":") > 1 else address
        port = as_count(attributes.get("server.port"))
        address = f"https://{host}:{port}" if port else f"https://{host}"
    asked = text("gen_ai.request.model")
    return Request(
        model=model,
        tokens=_litellm_tokens(attributes) or replace(used, cache_write_1h=one_hour),
        id=text("gen_ai.response.id"),
        traced=True,
        billing=Billing(cloud, tier, address=bare_url(address), names=(asked,) if asked else ()),
    )


def _litellm_tokens(attributes: Mapping[str, object]) -> Tokens | None:
    """Return the tokens in LiteLLM's `repr` of its usage, the only place with its cache counts."""
    if not isinstance(usage := attributes.get("metadata.usage_object"), str):
        return None
    try:
        return requests_of(Reply(usage=as_dict(ast.literal_eval(usage))))[0].tokens
    except (ValueError, SyntaxError, IndexError):  # such as one that a length limit has cut
        return None


# --------------------------------------------------------------------------------------------------
# An OpenTelemetry span processor that counts other instrumentations' spans toward a run.


@dataclass
class _OpenSpan:
    """A span that has started inside a run and has not ended yet."""

    span: Span
    inside: RunContext
    parent: _OpenSpan | None
    # A span inside it was charged, so its own usage would be the same tokens again.
    covered: bool = False


# Shared by all processors, so that adding two charges nothing twice.
_open: dict[tuple[int, int], _OpenSpan] = {}
_lock = threading.Lock()


class UsageSpanProcessor(SpanProcessor):
    """Charges each model span that has token counts to the iteration that it ran in, once.

    Add it to the tracer provider that your instrumented client or framework uses.
    """

    def __init__(self) -> None:
        # Without this variable LiteLLM makes no span of its own, and writes its usage and prompts
        # on ours.
        os.environ.setdefault("USE_OTEL_LITELLM_REQUEST_SPAN", "true")

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        """Remember the run and the iteration that a span starts in, or else its parent span's."""
        ids = span.get_span_context()
        inside = here(parent_context)
        with _lock:
            parent = _open.get((ids.trace_id, span.parent.span_id)) if span.parent else None
            if not inside and parent:
                inside = parent.inside
            if inside:
                _open[ids.trace_id, ids.span_id] = _OpenSpan(span, inside, parent)

    def on_end(self, span: ReadableSpan) -> None:
        """Charge a span's tokens, unless a span inside it was charged, or count its tool call."""
        request = request_of(span)
        with _lock:
            ended = _open.pop((span.context.trace_id, span.context.span_id), None)
            # What a tool spends is not part of the model call that asked for it.
            ancestor = ended.parent if ended and request else None
            while ancestor and not is_tool_call(ancestor.span):
                ancestor.covered = True
                ancestor = ancestor.parent
        if ended is None:
            if request:
                # Where requests are read, the span may be a late record of one that was counted.
                note_lost_context("a model span", unless_metered=True)
        elif request and not ended.covered:
            _charge(ended.inside, span, request)
        elif is_tool_call(span):
            _charge(ended.inside, span, Counts(tool_calls=1))


def _charge(inside: RunContext, span: ReadableSpan, event: UsageEvent) -> None:
    try:
        inside.charge(f"spans of {scope_of(span)}", event)
    except (RuntimeError, OSError) as error:
        log.warning(f"the usage in a span is not counted: {error}")
