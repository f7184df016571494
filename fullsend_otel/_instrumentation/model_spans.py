"""Reads the usage in a model span that somebody else's instrumentation made."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping

from msgspec.structs import replace
from opentelemetry.sdk.trace import ReadableSpan

from fullsend_otel._apis.registry import requests_of
from fullsend_otel._apis.reply import Reply
from fullsend_otel._core.fields import count, label, table
from fullsend_otel._core.usage import Billing, Request, Tokens
from fullsend_otel._telemetry.spans import SCOPE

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
        return next(filter(None, (label(attributes.get(name)) for name in names)), "")

    def tokens(kind: str) -> int:
        keys = (prefix + name for prefix in _PREFIXES for name in _NAMES[kind])
        return next(filter(None, (count(attributes.get(key)) for key in keys)), 0)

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
    one_hour = count(attributes.get("anthropic.usage.cache_creation.ephemeral_1h_input_tokens"))
    used = Tokens.from_prompt(
        prompt, output, cache_read=read, cache_write=write, reasoning=reasoning
    )
    tier = text(*(f"{at}.response.service_tier" for at in ("openai", "gen_ai.openai", "anthropic")))
    cloud = provider if re.search("bedrock|vertex|azure", provider) else ""
    return Request(
        model=model,
        tokens=_litellm_tokens(attributes) or replace(used, cache_write_1h=one_hour),
        id=text("gen_ai.response.id"),
        traced=True,
        billing=Billing(provider=cloud, service_tier=tier),
    )


def _litellm_tokens(attributes: Mapping[str, object]) -> Tokens | None:
    """Return the tokens in LiteLLM's `repr` of its usage, the only place with its cache counts."""
    if not isinstance(usage := attributes.get("metadata.usage_object"), str):
        return None
    try:
        return requests_of(Reply(usage=table(ast.literal_eval(usage))))[0].tokens
    except (ValueError, SyntaxError, IndexError):  # such as one that a length limit has cut
        return None
