"""Reads the usage in a model span that somebody else's instrumentation made."""

from __future__ import annotations

from opentelemetry.sdk.trace import ReadableSpan

from fullsend_otel._core.text import valid_unicode
from fullsend_otel._core.usage import Request, Tokens
from fullsend_otel._telemetry.spans import SCOPE

# Spans of agents and workflows repeat the usage of the model calls inside them.
_MODEL_OPERATIONS = (None, "chat", "text_completion", "generate_content", "embeddings")


def is_tool_call(span: ReadableSpan) -> bool:
    operation = (span.attributes or {}).get("gen_ai.operation.name")
    return operation == "execute_tool" and not _is_ours(span)


def _is_ours(span: ReadableSpan) -> bool:
    return bool(span.instrumentation_scope and span.instrumentation_scope.name == SCOPE)


def request_of(span: ReadableSpan) -> Request | None:
    attributes = span.attributes or {}
    if attributes.get("gen_ai.operation.name") not in _MODEL_OPERATIONS or _is_ours(span):
        return None

    def count(*names: str) -> int:
        values = (attributes.get(f"gen_ai.usage.{name}") for name in names)
        return next((value for value in values if type(value) is int and value > 0), 0)

    def text(*names: str) -> str:
        values = (attributes.get(f"gen_ai.{name}") for name in names)
        return next((valid_unicode(v[:200]) for v in values if isinstance(v, str) and v), "")

    prompt = count("input_tokens", "prompt_tokens")
    read = count("cache_read.input_tokens", "cache_read_input_tokens", "details.cache_read_tokens")
    write = count(
        "cache_write.input_tokens",
        "cache_creation.input_tokens",
        "cache_creation_input_tokens",
        "details.cache_write_tokens",
    )
    if prompt < read + write:  # instrumentation that follows Anthropic in leaving the cache out
        prompt += read + write
    output = count("output_tokens", "completion_tokens")
    reasoning = count("reasoning.output_tokens", "reasoning_tokens", "details.reasoning_tokens")
    if not prompt + output:
        return None
    return Request(
        text("response.model", "request.model"),
        Tokens.from_prompt(prompt, output, read, write, reasoning),
        id=text("response.id"),
        traced=True,
    )
