"""OpenAI's Responses API."""

from __future__ import annotations

from collections.abc import Mapping

from fullsend_otel._apis.base import ModelApi, UnitCounts
from fullsend_otel._apis.listed_usage import openai_counts
from fullsend_otel._apis.openai_chat import lets_model_choose
from fullsend_otel._apis.openrouter import read_routing
from fullsend_otel._apis.reply import Reply
from fullsend_otel._apis.request import (
    TOOL_PROMPT_TOKENS,
    Counting,
    ModelRequest,
    ServerTool,
    since_last_reply,
)
from fullsend_otel._core.fields import Json, count, label, table, tables, value_at
from fullsend_otel._core.wrap_up import NOTE

_COUNT_KEYS = (
    *("model", "instructions", "input", "tools", "tool_choice", "text"),
    *("previous_response_id", "conversation"),
)
_TOOL_LIMIT = ("max_tool_calls",)
_HELD_USES = 8
# By the start of a tool's type: the input that one use adds, and the price list's name for its fee.
_SERVER_TOOLS = {
    "web_search": (10_000, "web_searches"),
    "x_search": (10_000, "social_searches"),
    "file_search": (10_000, "storage_searches"),
    "code_interpreter": (4000, "code_executions"),
    "image_generation": (3000, "image_generations"),
    "mcp": (5000, ""),
}
_SUBAGENTS = ServerTool(tokens=5000, uses=3, rereads=True, output=4096)
_PRO_MODE_TOKENS = 2000
# For a prompt that the server keeps.
_STORED_PROMPT_TOKENS = 10_000
_DEFAULT_COMPACTION_THRESHOLD = 100_000


def is_from_codex(headers: Mapping[str, str]) -> bool:
    """Return whether a request has the header that names Codex, or a client built on it."""
    return "originator" in headers


class Responses(ModelApi):
    """OpenAI's Responses API, whose replies may run in the background and be fetched later."""

    path = r"/responses$"
    poll_path = r"/responses/(?P<id>[^/]+)(/cancel)?$"
    refusal_status = 400  # Codex retries a 402

    def read_request(self, request: ModelRequest) -> None:
        body = request.json
        _read_input(request)
        # The backend of a ChatGPT login rejects both limits, and counts nothing.
        is_login = request.url.hostname == "chatgpt.com"
        request.sealed |= is_login
        request.read_limits(("max_output_tokens",))
        request.needs_whole_reply = is_from_codex(request.headers)
        path = f"{request.url.path.rstrip('/')}/input_tokens"
        request.counting = None if is_login else Counting(path, _COUNT_KEYS, covers_history=True)
        request.runs_on = bool(body.get("background"))
        for entry in tables(body.get("context_management")):
            threshold = count(entry.get("compact_threshold"))
            request.compacts_from = threshold or _DEFAULT_COMPACTION_THRESHOLD

        kinds = [label(tool.get("type")) for tool in tables(body.get("tools"))]
        hosted = [use for name, use in _SERVER_TOOLS.items() for k in kinds if k.startswith(name)]
        if hosted:  # one limit covers them all, so each use is held as the dearest
            tokens, fees = zip(*hosted, strict=True)
            uses = request.own_limit(_TOOL_LIMIT, _HELD_USES)
            request.tools.append(
                ServerTool(tokens=max(tokens), uses=uses, fees=fees, limit_key=_TOOL_LIMIT)
            )
        if value_at(body, ("multi_agent", "enabled")):
            request.tools.append(_SUBAGENTS)
        read_routing(request)
        _read_conversation(request, has_client_tools=len(kinds) > len(hosted))

    def read_event(self, event: Json, reply: Reply) -> None:
        kind, delta = label(event.get("type")), event.get("delta")
        if type(delta) is str:
            reply.written_bytes += len(delta.encode())
            return
        if kind == "response.output_item.added":
            item_type = label(table(event.get("item")).get("type"))
            if item_type.endswith("_call"):
                reply.tool_calls += 1
        body = table(event.get("response")) or event
        done = [event.get("item")] if kind == "response.output_item.done" else event.get("output")
        for item in (each for each in tables(done) if "call_id" in each):
            given = filter(None, map(item.get, ("arguments", "input", "action", "operation")))
            reply.called(next(given, None), item.get("name") or item.get("type"), item["call_id"])
        calls = [i for i in tables(body.get("output")) if label(i.get("type")).endswith("_call")]
        reply.tool_calls = max(reply.tool_calls, len(calls))
        if calls:
            reply.fees |= _fees(calls, body)
        if "output" in body or body is not event:
            reply.unfinished = body.get("status") in ("queued", "in_progress")
            ended = bool(body.get("usage")) and not reply.unfinished
            reply.stop(value_at(body, ("incomplete_details", "reason")) or ended)
        reply.take(body)

    def read_usage(self, usage: Json, base_url: str) -> UnitCounts | None:
        if "input_tokens_details" not in usage:
            return None
        return openai_counts(usage, base_url, "responses", "input_tokens", "output_tokens")


class Compaction(Responses):
    """The Responses endpoint that summarises a conversation. It is given no output limit."""

    path = r"/responses/compact$"
    poll_path = ""

    def read_request(self, request: ModelRequest) -> None:
        _read_input(request)
        request.added_input += TOOL_PROMPT_TOKENS


def _read_input(request: ModelRequest) -> None:
    body = request.json
    conversation = body.get("conversation")
    request.kept_as = label(table(conversation).get("id") or conversation)
    request.history_id = label(body.get("previous_response_id")) or request.kept_as
    request.added_input = 0
    if body.get("tools") or value_at(body, ("text", "format")):
        request.added_input += TOOL_PROMPT_TOKENS
    if value_at(body, ("reasoning", "mode")) == "pro":
        request.added_input += _PRO_MODE_TOKENS
    if body.get("prompt"):
        request.added_input += _STORED_PROMPT_TOKENS


def _read_conversation(request: ModelRequest, has_client_tools: bool) -> None:
    items = request.json.get("input")
    has_client_tools |= any(item.get("type") == "additional_tools" for item in tables(items))
    request.offers_tools = has_client_tools and lets_model_choose(request.json)
    added = since_last_reply(items, lambda item: label(item.get("type")).endswith("_call"))
    request.tool_results = [(i["call_id"], i.get("output")) for i in added if "call_id" in i]
    note = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": NOTE}]}
    request.add_note_to(("input",), note)
    if type(items) is str:
        request.note = {("input",): [{"role": "user", "content": items}, note]}


def _fees(calls: list[Json], body: Json) -> dict[str, int]:
    """Return how many of each fee a reply's calls of server tools cost."""
    fees = dict.fromkeys((fee for _, fee in _SERVER_TOOLS.values() if fee), 0)
    for call in calls:
        _, fee = _SERVER_TOOLS.get(call["type"].removesuffix("_call"), (0, ""))
        # Opening a page that a search has found is free.
        if fee and value_at(call, ("action", "type")) in (None, "search"):
            fees[fee] += 1
    fees["code_executions"] = min(1, fees["code_executions"])  # the fee is for the container
    if stated := count(value_at(body, ("tool_usage", "web_search", "num_requests"))):
        fees["web_searches"] = stated
    return fees
