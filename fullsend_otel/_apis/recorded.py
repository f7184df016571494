"""Reads the usage in a whole response that a caller gives to `record()`."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from fullsend_otel._apis.registry import OTHER, billing_of, requests_of, stated_cost
from fullsend_otel._apis.reply import Reply
from fullsend_otel._core.fields import Json, count, label, table, tables
from fullsend_otel._core.usage import Request, Tokens

_TAKES = (
    "record() takes a response of Anthropic, OpenAI, Gemini or Bedrock Converse, or a LangChain "
    "message"
)
_ONE_HOUR = "ephemeral_1h_input_tokens"


def read_response(response: object) -> tuple[list[Request], int]:
    """Return the requests in what `record()` was given, and how many tool calls they ask for."""
    if dump := getattr(response, "model_dump", None):
        response = dump(warnings=False, by_alias=True)
    if not isinstance(response, Mapping):
        raise TypeError(f"{_TAKES}, not {type(response).__name__}; give a cost as cost_usd=")
    if "total_cost_usd" in response:
        raise ValueError("this is an agent's event and no API response; pass it to feed()")
    body = dict(response)
    reply = Reply()
    OTHER.read_event(body, reply)
    if "input_tokens" in table(body.get("usage_metadata")):
        return [_langchain_request(body)], len(tables(body.get("tool_calls"))) or reply.tool_calls
    if requests := requests_of(reply):
        return requests, reply.tool_calls
    raise ValueError(
        f"the response has no usage that can be read. {_TAKES}. Of a stream, record the final "
        'message, or the last chunk under stream_options={"include_usage": True}'
    )


def _langchain_request(message: Json) -> Request:
    usage, about = table(message.get("usage_metadata")), table(message.get("response_metadata"))
    read, written = (table(usage.get(f"{side}_token_details")) for side in ("input", "output"))

    def summed(details: Json, *endings: str) -> int:
        # A service tier's name can come first, as in priority_cache_read.
        return sum(count(value) for key, value in details.items() if key.endswith(endings))

    prompt = count(usage.get("input_tokens"))
    tokens = Tokens.from_prompt(
        prompt=prompt,
        output=max(count(usage.get("output_tokens")), count(usage.get("total_tokens")) - prompt),
        cache_read=summed(read, "cache_read"),
        cache_write=max(summed(read, "cache_creation"), summed(read, "5m_input_tokens", _ONE_HOUR)),
        reasoning=summed(written, "reasoning"),
    )
    raw = table(about.get("usage") or about.get("token_usage"))
    # LangChain keeps the provider's own usage, and the items of a Responses reply as its content.
    reply = Reply()
    OTHER.read_event({"usage": raw, "output": message.get("content")}, reply)
    requests = requests_of(reply)
    details = dict(requests[0].details) if requests else {}
    details |= reply.fees | {"input_audio_tokens": summed(read, "audio")}
    details |= {"output_audio_tokens": summed(written, "audio")}
    return Request(
        label(about.get("model_name") or about.get("model")),
        replace(tokens, cache_write_1h=summed(read, _ONE_HOUR)),
        cost_usd=stated_cost(raw),
        id=label(about.get("id") or message.get("id")),
        billing=billing_of(label(about.get("service_tier")), raw),
        details={unit: n for unit, n in details.items() if n},
    )
