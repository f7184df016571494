"""Anthropic's Messages API, also on Vertex AI."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from fullsend_otel._apis.base import (
    TOOL_PROMPT_TOKENS,
    Counting,
    ModelApi,
    ModelRequest,
    Reply,
    ServerTool,
    UnitCounts,
    extract,
    renumbered,
    since_last_reply,
)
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
from fullsend_otel._core.usage import Request, Tokens

_COUNT_KEYS = ("model", "system", "messages", "tools", "tool_choice", "thinking", "output_config")
_CLAUDE_CODE_CHECKSUM = r"x-anthropic-billing-header.{0,500}cch=(?!0+\b)\w"
_THINKING = ("thinking", "budget_tokens")
_THINKING_BLOCKS = ("thinking", "redacted_thinking")
_DEFAULT_COMPACTION_TRIGGER = 150_000
# The provider's own prompt for each tool of its own, whichever side runs it.
_BUILT_IN_TOOL_TOKENS = 2500
# By the start of a tool's type. The output limit starts anew after each use.
_SERVER_TOOLS = {
    "web_search": ServerTool(
        tokens=14_000,
        uses=10,
        fees=("web_searches",),
        limit_key=("max_uses",),
        rereads=True,
        output=300,
    ),
    "web_fetch": ServerTool(
        tokens=14_000, uses=5, limit_key=("max_uses",), rereads=True, output=300
    ),
    "advisor": ServerTool(tokens=2000, uses=3, limit_key=("max_uses",), rereads=True, output=4096),
    "code_execution": ServerTool(tokens=5000, uses=5, rereads=True, output=300),
    "tool_search": ServerTool(tokens=1000, uses=2, rereads=True, output=100),
}
_MCP_SERVER = ServerTool(tokens=5000, uses=5, rereads=True, output=300)


class Messages(ModelApi):
    """Anthropic's Messages API, on its own host or a gateway."""

    path = r"/messages$"

    def read_request(self, request: ModelRequest) -> None:
        read_messages_request(request)
        request.counting = Counting(f"{request.url.path.rstrip('/')}/count_tokens", _COUNT_KEYS)

    def read_event(self, event: Json, reply: Reply) -> None:
        kind, delta = event.get("type"), as_dict(event.get("delta"))
        if kind == "content_block_delta":
            reply.called(delta.get("partial_json"))
            reply.wrote(delta)
            return
        body = as_dict(event.get("message")) if kind == "message_start" else event
        for block in [*as_dicts(body.get("content")), as_dict(event.get("content_block"))]:
            if as_str(block.get("type")).endswith("tool_use"):
                reply.tool_calls += 1
            reply.called(block.get("input"), block.get("name"), block.get("id"))
        if value_at(event, ("content_block", "type")) == "fallback":
            reply.model = as_str(value_at(event, ("content_block", "to", "model")))
        reply.stop(body.get("stop_reason") or delta.get("stop_reason") or kind == "message_delta")
        reply.take(body)
        if attempts := as_dicts(reply.usage.get("iterations")):
            answered = [each for each in attempts if each.get("type") == "fallback_message"]
            if answered:
                reply.model = as_str(answered[-1].get("model")) or reply.model
            reply.side_requests = list(_side_requests(attempts, reply))

    def read_usage(self, usage: Json, base_url: str) -> UnitCounts | None:
        if "input_tokens" not in usage:
            return None
        return extract({"output_tokens": 0} | usage, "anthropic", "default")

    def without_thinking(self, event: Json, hidden: set[int]) -> Json | None:
        if blocks := as_dicts(event.get("content")):
            return event | {"content": [b for b in blocks if b.get("type") not in _THINKING_BLOCKS]}
        is_thinking = value_at(event, ("content_block", "type")) in _THINKING_BLOCKS
        return renumbered(event, "index", is_thinking, hidden)


class MessagesOnVertex(Messages):
    """The Messages API on Vertex AI, where the path names the model."""

    path = r"/models/(?P<model>[^/]+):(streamR|r)awPredict$"

    def read_request(self, request: ModelRequest) -> None:
        read_messages_request(request)


def binds_thinking(model: str) -> bool:
    """Return whether a model may tie its thinking to all that came before, as Claude 5 does."""
    name = model.lower()
    is_claude = re.search(r"claude|fable|mythos|opus|sonnet|haiku", name)
    return bool(is_claude) and not re.search(r"(claude|opus|sonnet|haiku)-[34]", name)


def read_messages_request(request: ModelRequest) -> None:
    """Fill in `request` from a body in the Messages format, whichever host it goes to."""
    body = request.json
    fallbacks = as_dicts(body.get("fallbacks"))
    places = [(), *(("fallbacks", number) for number in range(len(fallbacks)))]
    request.read_limits(*((*place, "max_tokens") for place in places))
    request.read_thinking(*((*place, *_THINKING) for place in places))
    if body.get("max_tokens") == 0:  # it only fills the cache
        request.default_limit = 0
    request.fallbacks = [as_str(each.get("model")) for each in fallbacks]
    if body.get("fallbacks") == "default":
        request.fallbacks = [request.model]
    request.speed = next(filter(None, (as_str(e.get("speed")) for e in (body, *fallbacks))), "")
    request.history_id = as_str(value_at(body, ("thread", "previous_message_id")))
    for edit in as_dicts(value_at(body, ("context_management", "edits"))):
        if as_str(edit.get("type")).startswith("compact"):
            trigger = as_count(value_at(edit, ("trigger", "value")))
            request.compacts_from = trigger or _DEFAULT_COMPACTION_TRIGGER

    first = value_at(body, ("system", 0, "text")) or body.get("system")
    if type(first) is str and re.match(_CLAUDE_CODE_CHECKSUM, first):
        request.read_only = True
    if body.keys() & {"tools", "mcp_servers", "output_config", "output_format", "compaction"}:
        request.added_input = TOOL_PROMPT_TOKENS
    for number, tool in enumerate(as_dicts(body.get("tools"))):
        kind = as_str(tool.get("type"))
        if kind in ("", "custom"):
            continue
        request.added_input += _BUILT_IN_TOOL_TOKENS
        for known in (each for name, each in _SERVER_TOOLS.items() if kind.startswith(name)):
            server_tool = known._replace(
                uses=as_count(tool.get("max_uses")) or known.uses,
                limit_key=("tools", number, *known.limit_key) if known.limit_key else (),
                output=as_count(tool.get("max_tokens")) or known.output,
                model=as_str(tool.get("model")),
            )
            request.add_server_tool(server_tool)
    if body.get("mcp_servers"):
        request.added_input += _BUILT_IN_TOOL_TOKENS
        request.tools.append(_MCP_SERVER)
    _read_conversation(request)


def _read_conversation(request: ModelRequest) -> None:
    """Note whether the model may call client tools, the new tool results, and the note's place."""
    body = request.json
    kinds = (as_str(tool.get("type")) for tool in as_dicts(body.get("tools")))
    chosen = value_at(body, ("tool_choice", "type")) in ("none", "tool")
    request.offers_tools = not chosen and not all(k.startswith((*_SERVER_TOOLS,)) for k in kinds)
    added = since_last_reply(body.get("messages"), lambda m: m.get("role") == "assistant")
    if not added:
        return
    blocks = (block for message in added for block in last_dicts(message.get("content")))
    for block in (each for each in blocks if each.get("type") == "tool_result"):
        # Clients write a text as a list when they mark it for the cache.
        content = [b.get("text", b) for b in last_dicts(block.get("content"))] or [
            block.get("content")
        ]
        request.tool_results.append((block.get("tool_use_id"), content))
    _place_note(request, [message.get("role") for message in added])


def _place_note(request: ModelRequest, roles: list[object]) -> None:
    """Put the note in the user's last message. `roles` are those since the last reply.

    Some hosts want the roles to alternate, and no user message may follow a system message. The
    result of a tool that code has called goes to that code, and may have no text beside it.
    """
    messages = request.json["messages"]
    last_reply = messages[-1 - len(roles)] if len(messages) > len(roles) else {}
    blocks = as_dicts(as_dict(last_reply).get("content"))
    calls = (block for block in blocks if block.get("type") == "tool_use")
    by_code = any(value_at(call, ("caller", "type")) not in (None, "direct") for call in calls)
    if by_code or "user" not in roles:
        return
    messages_after = roles[::-1].index("user")
    key = "messages", len(messages) - 1 - messages_after, "content"
    note = {"type": "text", "text": NOTE}
    request.add_note_to(key, note)
    text = value_at(request.json, key)
    if type(text) is str:
        request.notes.append((key, [{"type": "text", "text": text}, note]))


def anthropic_tokens(usage: Json) -> Tokens:
    """Return the tokens in one of Anthropic's usage objects.

    It does not use genai-prices, which is too slow for every line of Claude Code's output.
    """
    return Tokens(
        as_count(usage.get("input_tokens")),
        as_count(usage.get("output_tokens")),
        as_count(usage.get("cache_read_input_tokens")),
        as_count(usage.get("cache_creation_input_tokens")),
        as_count(as_dict(usage.get("cache_creation")).get("ephemeral_1h_input_tokens")),
        as_count(as_dict(usage.get("output_tokens_details")).get("thinking_tokens")),
    )


def _side_requests(attempts: Sequence[Json], reply: Reply) -> Iterator[Request]:
    """Yield the calls that the top-level counts omit: compaction, advisors and declined tries."""
    fell_back = any(each.get("type") == "fallback_message" for each in attempts)
    for number, part in enumerate(attempts):
        model = as_str(part.get("model")) or reply.model
        tokens = anthropic_tokens(part)
        declined = part.get("type") == "message" and (fell_back or model != reply.model)
        if (declined and tokens.output) or part.get("type") not in ("message", "fallback_message"):
            yield Request(model, tokens, id=f"{reply.id}/{number}" if reply.id else "", turns=0)
