"""Amazon Bedrock's Converse and InvokeModel."""

from __future__ import annotations

import re
from collections.abc import Mapping

from fullsend_otel._apis.anthropic import Messages, read_messages_request
from fullsend_otel._apis.base import (
    TOOL_PROMPT_TOKENS,
    ModelApi,
    ModelRequest,
    Reply,
    ServerTool,
    UnitCounts,
    extract,
    renumbered,
    since_last_reply,
)
from fullsend_otel._apis.openai import ChatCompletions
from fullsend_otel._core.explain import NOTE
from fullsend_otel._core.fields import (
    Json,
    as_count,
    as_dict,
    as_dicts,
    as_str,
    last_dicts,
    value_at,
)

_TIER_HEADER = "x-amzn-bedrock-service-tier"
_SYSTEM_TOOL = ServerTool(tokens=8000, uses=3)
# Under InvokeModel, each model has its own key for the output limit.
_LIMIT_KEYS = (
    *(("max_tokens",), ("max_completion_tokens",), ("max_gen_len",)),
    *(("inferenceConfig", "maxTokens"), ("inferenceConfig", "max_new_tokens")),
    ("textGenerationConfig", "maxTokenCount"),
)
# Other models, such as Llama and Mistral, take no text in a turn that has a tool's result.
_TAKES_TEXT_BESIDE_RESULTS = r"claude|nova"
_EMBEDDING_KEYS = {"texts", "normalize", "dimensions", "taskType"}
_COUNTS = {
    "inputTokens": ("inputTokenCount", "prompt_token_count", "inputTextTokenCount"),
    "outputTokens": ("outputTokenCount", "generation_token_count"),
    "cacheReadInputTokens": ("cacheReadInputTokenCount",),
    "cacheWriteInputTokens": ("cacheWriteInputTokenCount",),
}
_COUNT_HEADERS = {
    "inputTokens": "input",
    "outputTokens": "output",
    "cacheReadInputTokens": "cache-read-input",
    "cacheWriteInputTokens": "cache-write-input",
}


class Converse(ModelApi):
    """Bedrock's Converse API, which has one format for all models."""

    path = r"/model/(?P<model>.+)/converse(-stream)?$"
    priced_as_asked = True

    def read_request(self, request: ModelRequest) -> None:
        request.read_limits(("inferenceConfig", "maxTokens"))
        extra = "additionalModelRequestFields"
        request.read_thinking(
            *((extra, name, "budget_tokens") for name in ("thinking", "reasoning_config"))
        )
        _read_tools_and_tier(request)

    def read_event(self, event: Json, reply: Reply) -> None:
        blocks = as_dicts(value_at(event, ("output", "message", "content")))
        reply.tool_calls += sum("toolUse" in b for b in (*blocks, as_dict(event.get("start"))))
        for block in (*blocks, as_dict(event.get("start")), as_dict(event.get("delta"))):
            call = as_dict(block.get("toolUse"))
            reply.called(call.get("input"), call.get("name"), call.get("toolUseId"))
        if "type" not in event:
            reply.wrote(event.get("delta"))
        reply.tier = as_str(value_at(event, ("serviceTier", "type"))) or reply.tier
        routed_to = value_at(event, ("trace", "promptRouter", "invokedModelId"))
        reply.model = as_str(routed_to) or reply.model
        reply.stop(event.get("stopReason"))
        reply.take(event)

    def read_usage(self, usage: Json, base_url: str) -> UnitCounts | None:
        if "inputTokens" not in usage:
            return None
        return extract(_renamed(usage) | usage, "aws", "default")

    def without_thinking(self, event: Json, hidden: set[int]) -> Json | None:
        if message := as_dict(value_at(event, ("output", "message"))):
            shown = [b for b in as_dicts(message.get("content")) if "reasoningContent" not in b]
            return event | {"output": {"message": message | {"content": shown}}}
        is_thinking = "reasoningContent" in as_dict(event.get("delta"))
        return renumbered(event, "contentBlockIndex", is_thinking, hidden)


class InvokeModel(ModelApi):
    """Bedrock's InvokeModel API, whose body is in each model's format. Bedrock adds the counts."""

    path = r"/model/(?P<model>.+)/invoke(-with-response-stream)?$"
    priced_as_asked = True
    _formats = Messages(), ChatCompletions(), Converse()

    def read_request(self, request: ModelRequest) -> None:
        if "anthropic_version" in request.json:
            read_messages_request(request)
        request.read_limits(*_LIMIT_KEYS, may_add=False)
        if "embed" in request.model or request.json.keys() & _EMBEDDING_KEYS:
            request.default_limit = 0
        _read_tools_and_tier(request)

    def read_headers(self, headers: Mapping[str, str], reply: Reply) -> None:
        for key, name in _COUNT_HEADERS.items():
            text = headers.get(f"x-amzn-bedrock-{name}-token-count", "")
            if text.isdecimal():
                reply.usage = {"outputTokens": 0} | reply.usage | {key: as_count(int(text[:15]))}
        reply.tier = as_str(headers.get(_TIER_HEADER))

    def read_event(self, event: Json, reply: Reply) -> None:
        # Nova wraps each of Converse's events in its name.
        for name in event.keys() & {"contentBlockStart", "contentBlockDelta", "messageStop"}:
            event = as_dict(event[name])
        for api in self._formats:
            api.read_event(event, reply)
        reply.written_bytes += len(as_str(event.get("generation") or event.get("outputText")))
        totals = as_dict(event.get("amazon-bedrock-invocationMetrics"))
        reply.stop(bool(totals))
        counts = _renamed(totals or event)
        if "inputTokens" in counts:
            written = sum(
                as_count(each.get("tokenCount")) for each in as_dicts(event.get("results"))
            )
            reply.take({}, {"outputTokens": written} | counts)

    def without_thinking(self, event: Json, hidden: set[int]) -> Json | None:
        return Messages().without_thinking(event, hidden)


def _read_tools_and_tier(request: ModelRequest) -> None:
    body = request.json
    tier = value_at(body, ("serviceTier", "type")) or request.headers.get(_TIER_HEADER)
    request.tier = as_str(tier) or request.tier
    if body.keys() & {"toolConfig", "outputConfig", "tools"}:
        request.added_input = max(request.added_input, TOOL_PROMPT_TOKENS)
    tools = as_dicts(value_at(body, ("toolConfig", "tools")))
    request.tools += [_SYSTEM_TOOL for tool in tools if "systemTool" in tool]
    added = since_last_reply(body.get("messages"), lambda each: each.get("role") == "assistant")
    if added and any("toolSpec" in tool for tool in tools):
        request.offers_tools = not value_at(body, ("toolConfig", "toolChoice", "tool"))
        results = (
            as_dict(block.get("toolResult")) for block in last_dicts(added[-1].get("content"))
        )
        request.tool_results = [(r.get("toolUseId"), r.get("content")) for r in results if r]
        _place_note(request)


def _place_note(request: ModelRequest) -> None:
    """Plan the note as a block of the last turn, or within its last result if that is rejected."""
    key = "messages", len(request.json["messages"]) - 1, "content"
    if not request.tool_results or re.search(_TAKES_TEXT_BESIDE_RESULTS, request.model):
        request.add_note_to(key, {"text": NOTE})
    blocks = enumerate(as_dicts(value_at(request.json, key)))
    if results := [number for number, block in blocks if "toolResult" in block]:
        request.add_note_within((*key, results[-1], "toolResult", "content"))


def _renamed(counts: Json) -> Json:
    """Return the token counts of an InvokeModel reply under Converse's names."""
    return {
        key: as_count(counts[name])
        for key, names in _COUNTS.items()
        for name in names
        if counts.get(name) is not None
    }
