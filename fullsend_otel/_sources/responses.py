"""The usage in a whole response of a model API."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from fullsend_otel._core.usage import STANDARD, Billing, Request, Tokens
from fullsend_otel._sources.fields import Json, count, label, money, table, tables

_TAKES = (
    "record() takes a response of Anthropic, OpenAI, Gemini or Bedrock Converse, or a LangChain "
    "message"
)
_ONE_HOUR = "ephemeral_1h_input_tokens"
_CACHE_READS = ("cached_tokens", "cache_read_input_tokens", "prompt_cache_hit_tokens")
_CACHE_WRITES = (
    "cache_creation_input_tokens",
    "cache_creation_tokens",
    "cache_write_input_tokens",
    "cache_write_tokens",
    "caching_tokens",
)


def anthropic_tokens(usage: Json) -> Tokens:
    """Not by `extract_usage`, which is too slow for every line of Claude Code's output."""
    return Tokens(
        count(usage.get("input_tokens")),
        count(usage.get("output_tokens")),
        count(usage.get("cache_read_input_tokens")),
        count(usage.get("cache_creation_input_tokens")),
        count(table(usage.get("cache_creation")).get(_ONE_HOUR)),
        count(table(usage.get("output_tokens_details")).get("thinking_tokens")),
    )


def read_response(response: object) -> tuple[list[Request], int]:
    """What `record()` was given, as requests and the number of tool calls that they ask for."""
    if dump := getattr(response, "model_dump", None):
        response = dump(warnings=False, by_alias=True)
    if not isinstance(response, Mapping):
        raise TypeError(f"{_TAKES}, not {type(response).__name__}; give a cost as cost_usd=")
    if "total_cost_usd" in response:
        raise ValueError("this is an agent's event and no API response; pass it to feed()")
    if requests := requests_in(body := dict(response)):
        return requests, tool_calls_in(body)
    raise ValueError(
        f"the response has no usage that can be read. {_TAKES}. Of a stream, record the final "
        'message, or the last chunk under stream_options={"include_usage": True}'
    )


def requests_in(body: Json) -> list[Request]:
    """The request that `body` answers, then any that the server made for it; none without usage."""
    if "input_tokens" in table(body.get("usage_metadata")):
        return [_langchain_request(body)]
    if "usage_metadata" in body:  # google-genai's own spelling
        usage = {_camel_case(key): value for key, value in table(body["usage_metadata"]).items()}
        body = {_camel_case(key): value for key, value in body.items()} | {"usageMetadata": usage}
    usage = table(body.get("usage") or body.get("usageMetadata"))
    if (tokens := _tokens(usage)) is None:
        return []
    hosted = [label(item.get("type")) for item in tables(body.get("output"))]
    request = Request(
        label(body.get("model") or body.get("modelVersion")),
        tokens,
        _stated_cost(usage),
        label(body.get("id") or body.get("responseId")),
        billing=_billing(body, usage),
        web_searches=count(table(usage.get("server_tool_use")).get("web_search_requests"))
        + hosted.count("web_search_call"),
        file_searches=hosted.count("file_search_call"),
    )
    return [request, *_side_requests(request, usage)]


def tool_calls_in(body: Json) -> int:
    """In a whole response, or in one event of a stream."""
    parts = [*tables(body.get("content")), *tables(body.get("output")), table(body.get("start"))]
    parts += [table(body.get("content_block"))]
    parts += tables(table(table(body.get("output")).get("message")).get("content"))
    for candidate in tables(body.get("candidates")):
        parts += tables(table(candidate.get("content")).get("parts"))
    in_parts = sum(
        label(part.get("type")).endswith(("tool_use", "_call"))
        or any(map(part.get, ("toolUse", "functionCall", "function_call")))
        for part in parts
    )
    in_choices = 0
    for choice in tables(body.get("choices")):
        in_choices += len(tables(table(choice.get("message")).get("tool_calls")))
        started = tables(table(choice.get("delta")).get("tool_calls"))
        in_choices += sum(bool(call.get("id")) for call in started)
    return len(tables(body.get("tool_calls"))) or in_parts + in_choices


def _tokens(usage: Json) -> Tokens | None:
    if "prompt_tokens" in usage:
        return _openai_tokens(usage, "chat", "prompt_tokens", "completion_tokens")
    if "input_tokens_details" in usage:
        return _openai_tokens(usage, "responses", "input_tokens", "output_tokens")
    if "input_tokens" in usage:
        return anthropic_tokens(usage)
    if "inputTokens" in usage:
        return _extract({"usage": usage}, "aws")
    return _extract({"usageMetadata": usage}, "google") if "promptTokenCount" in usage else None


def _extract(body: Json, provider: str, flavor: str = "default") -> Tokens | None:
    from genai_prices import extract_usage

    try:
        usage = extract_usage(body, provider_id=provider, api_flavor=flavor).usage
    except (ValueError, TypeError):
        return None
    names = ("input", "output", "cache_read", "cache_write", "output_reasoning", "cache_write_1h")
    *counts, one_hour = (count(getattr(usage, f"{name}_tokens")) for name in names)
    return replace(Tokens.from_prompt(*counts), cache_write_1h=one_hour)


def _openai_tokens(usage: Json, flavor: str, prompt: str, output: str) -> Tokens | None:
    whole = count(usage.get(prompt))
    # xAI and Google count reasoning in the total only.
    written = max(count(usage.get(output)), count(usage.get("total_tokens")) - whole)
    if not (tokens := _extract({"usage": usage | {output: written}}, "openai", flavor)):
        return None
    # Gateways have names of their own for the cache, which the price list does not read.
    named = usage | {key: n for key, n in table(usage.get(f"{prompt}_details")).items() if n}
    read = max(tokens.cache_read, *(count(named.get(name)) for name in _CACHE_READS))
    write = max(tokens.cache_write, *(count(named.get(name)) for name in _CACHE_WRITES))
    by_lifetime = table(named.get("cache_creation_token_details") or named.get("cache_creation"))
    if whole < read + write:  # the gateway has left them out, as Anthropic does
        whole += write if whole >= read else read + write
    tokens = Tokens.from_prompt(whole, written, read, write, tokens.reasoning)
    return replace(tokens, cache_write_1h=count(by_lifetime.get(_ONE_HOUR)))


def _stated_cost(usage: Json) -> float | None:
    """Gateways such as OpenRouter add it. With the user's own key, it is only their fee."""
    cost = money(usage.get("cost"))
    if not usage.get("is_byok"):
        return cost
    upstream = money(table(usage.get("cost_details")).get("upstream_inference_cost"))
    return upstream + (cost or 0.0) if upstream else None


def _billing(body: Json, usage: Json) -> Billing:
    tier = body.get("service_tier") or usage.get("service_tier") or usage.get("serviceTier")
    tier = tier or table(body.get("serviceTier")).get("type") or usage.get("trafficType")
    name = label(getattr(tier, "value", tier)).lower().removeprefix("on_demand_")
    billing = Billing("", "" if "unspecified" in name else name, label(usage.get("speed")))
    return STANDARD if billing == STANDARD else billing


def _side_requests(request: Request, usage: Json) -> Iterator[Request]:
    """Anthropic's top-level counts leave out compaction, advisors and a model that declined."""
    for number, part in enumerate(tables(usage.get("iterations"))):
        model, tokens = label(part.get("model")) or request.model, anthropic_tokens(part)
        declined = part.get("type") == "message" and model != request.model and tokens.output
        if declined or part.get("type") not in ("message", "fallback_message"):
            key = request.id and f"{request.id}/{number}"
            yield Request(model, tokens, id=key, turns=0, billing=request.billing)


def _langchain_request(message: Json) -> Request:
    usage, about = table(message.get("usage_metadata")), table(message.get("response_metadata"))
    details = table(usage.get("input_token_details"))

    def summed(details: Json, *endings: str) -> int:
        # A service tier's name can come first, as in priority_cache_read.
        return sum(count(value) for key, value in details.items() if key.endswith(endings))

    prompt = count(usage.get("input_tokens"))
    tokens = Tokens.from_prompt(
        prompt,
        max(count(usage.get("output_tokens")), count(usage.get("total_tokens")) - prompt),
        summed(details, "cache_read"),
        max(summed(details, "cache_creation"), summed(details, "5m_input_tokens", _ONE_HOUR)),
        summed(table(usage.get("output_token_details")), "reasoning"),
    )
    raw = table(about.get("usage") or about.get("token_usage"))
    return Request(
        label(about.get("model_name") or about.get("model")),
        replace(tokens, cache_write_1h=summed(details, _ONE_HOUR)),
        _stated_cost(raw),
        label(about.get("id") or message.get("id")),
        billing=_billing(about, raw),
    )


def _camel_case(name: str) -> str:
    return re.sub(r"_(.)", lambda match: match[1].upper(), name)
