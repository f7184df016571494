"""The usage in a response of the Anthropic or OpenAI API."""

from __future__ import annotations

from collections.abc import Mapping

from fullsend_otel._core.usage import Request, Tokens
from fullsend_otel._sources.fields import Json, count, label, money, table, tables


def anthropic_tokens(usage: Json) -> Tokens:
    return Tokens(
        count(usage.get("input_tokens")),
        count(usage.get("output_tokens")),
        count(usage.get("cache_read_input_tokens")),
        count(usage.get("cache_creation_input_tokens")),
        count(table(usage.get("cache_creation")).get("ephemeral_1h_input_tokens")),
        count(table(usage.get("output_tokens_details")).get("thinking_tokens")),
    )


def _openai_tokens(usage: Json, prompt: str, output: str) -> Tokens:
    details = table(usage.get(f"{prompt}_details"))
    return Tokens.from_prompt(
        count(usage.get(prompt)),
        # xAI and Google count reasoning in the total only.
        max(count(usage.get(output)), count(usage.get("total_tokens")) - count(usage.get(prompt))),
        count(details.get("cached_tokens")),
        count(details.get("cache_write_tokens")),
        count(table(usage.get(f"{output}_details")).get("reasoning_tokens")),
    )


def read_response(response: object) -> tuple[Request, int]:
    """An SDK response, or its dict, as a request and the number of tool calls that it asks for."""
    if dump := getattr(response, "model_dump", None):
        response = dump(warnings=False)
    if not isinstance(response, Mapping):
        raise TypeError(
            f"record() takes an OpenAI or Anthropic response, not {type(response).__name__}; "
            "give a cost as cost_usd="
        )
    if "total_cost_usd" in response:
        raise ValueError("this is an agent's event and no API response; pass it to feed()")
    usage = table(response.get("usage"))
    if "prompt_tokens" in usage:
        tokens = _openai_tokens(usage, "prompt_tokens", "completion_tokens")
    elif "input_tokens_details" in usage:
        tokens = _openai_tokens(usage, "input_tokens", "output_tokens")
    elif "input_tokens" in usage:
        tokens = anthropic_tokens(usage)
    else:
        raise ValueError(
            "the response has no usage; of a stream, record the final message, or the last chunk "
            'under stream_options={"include_usage": True}'
        )
    tool_calls = sum(
        label(part.get("type")).endswith(("tool_use", "_call"))
        for part in tables(response.get("content")) + tables(response.get("output"))
    ) + sum(
        len(tables(table(choice.get("message")).get("tool_calls")))
        for choice in tables(response.get("choices"))
    )
    cost = money(usage.get("cost"))  # gateways such as OpenRouter add it
    return Request(
        label(response.get("model")), tokens, cost, label(response.get("id"))
    ), tool_calls
