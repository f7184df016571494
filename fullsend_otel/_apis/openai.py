"""OpenAI's Chat Completions, Responses and embeddings, and what OpenRouter and xAI add to them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from urllib.parse import parse_qs

from fullsend_otel._apis.base import (
    TOOL_PROMPT_TOKENS,
    Counting,
    ModelApi,
    ModelRequest,
    Reply,
    ServerTool,
    UnitCounts,
    openai_counts,
    since_last_reply,
)
from fullsend_otel._core.explain import NOTE
from fullsend_otel._core.fields import Json, as_count, as_dict, as_dicts, as_list, as_str, value_at

# --------------------------------------------------------------------------------------------------
# What OpenRouter, and xAI's models on any host, add to OpenAI's two APIs.

_OPENROUTER_SEARCH = ServerTool(tokens=5000, uses=5, fees=("web_searches",))
_ADVICE_TOKENS = 4096
# The output limit of Grok models covers only the text that is shown.
_GROK_REASONING_TOKENS = 4096


def read_routing(request: ModelRequest) -> None:
    """Fill in what OpenRouter's other models, tools and markup, or a Grok model, may cost."""
    body = request.json
    request.alternatives = [as_str(model) for model in as_list(body.get("models"))]
    if any("grok" in model for model in (request.model, *request.alternatives)):
        request.added_input += TOOL_PROMPT_TOKENS
        request.unlimited_output = _GROK_REASONING_TOKENS
    for number, tool in enumerate(as_dicts(body.get("tools"))):
        if as_str(tool.get("type")).startswith("openrouter:"):
            settings = as_dict(tool.get("parameters"))
            key = ("tools", number, "parameters")
            known = _OPENROUTER_SEARCH._replace(
                uses=as_count(settings.get("max_uses")) or _OPENROUTER_SEARCH.uses
            )
            if "advisor" in tool["type"]:
                known = ServerTool(
                    tokens=1000,
                    uses=known.uses,
                    rereads=True,
                    output=as_count(settings.get("max_completion_tokens")) or _ADVICE_TOKENS,
                    model=as_str(settings.get("model")) or "an advisor",
                )
            limit_key = (*key, "max_uses") if "web_search" in tool["type"] else ()
            request.add_server_tool(known._replace(limit_key=limit_key))
    plugins = (plugin.get("id") for plugin in as_dicts(body.get("plugins")))
    if "web" in plugins or request.model.endswith(":online"):
        request.tools.append(_OPENROUTER_SEARCH._replace(uses=1))
    if (request.url.hostname or "").endswith("openrouter.ai"):
        # An open model has many providers: some are dearer, and some finish a dropped stream.
        if not request.model.startswith(("anthropic/", "openai/gpt-5", "openai/gpt-6")):
            request.markup = 2.0
            request.runs_on = True
        request.usage_key = ()  # it always gives the usage


# --------------------------------------------------------------------------------------------------
# OpenAI's Chat Completions, Completions and embeddings, which many other hosts serve too.

_USAGE_KEY = ("stream_options", "include_usage")
# Azure takes that key, and max_completion_tokens, from this version on.
_NEWER_AZURE = "2024-09"
_SEARCH = ServerTool(tokens=10_000, uses=3, fees=("web_searches",))
# Models that search unasked: OpenAI's, Perplexity's and Groq's.
_SEARCHING_MODELS = r"search-(preview|api)|sonar|compound"
# Mistral's models, whose hosts take no user message after a tool's.
_STRICT_ROLES = r"mistral|mixtral|ministral|magistral|codestral|devstral|pixtral"
# Where OpenRouter and LiteLLM put Claude's signed thinking.
_THINKING_KEYS = ("reasoning_details", "thinking_blocks")


class ChatCompletions(ModelApi):
    """OpenAI's Chat Completions and the older Completions, on any host that serves them."""

    path = r"/completions$"

    def read_request(self, request: ModelRequest) -> None:
        body = request.json
        host = request.url.hostname or ""
        on_azure = "/openai/deployments/" in request.url.path
        version = parse_qs(request.url.query).get("api-version", [_NEWER_AZURE])[0]
        is_old_azure = version < _NEWER_AZURE or "data_sources" in body
        is_chat = "prompt" not in body

        # OpenAI's own models want the newer name, whatever Azure's deployment is called.
        newer = on_azure or re.match(r"(\w+/)?(gpt-[4-9]|o\d)", request.model)
        if newer and is_chat and not is_old_azure:
            request.read_limits(("max_completion_tokens",), ("max_tokens",))
        else:
            request.read_limits(("max_tokens",), ("max_completion_tokens",))
        if not is_chat and (on_azure or host.endswith("api.openai.com")):
            request.default_limit = 16
            request.new_limit_key = ()
        request.read_thinking(("thinking", "budget_tokens"), ("reasoning", "max_tokens"))
        prompts = as_list(body.get("prompt"))
        request.answers = max(as_count(body.get("n")), as_count(body.get("best_of")), 1)
        request.answers *= sum(type(each) is not int for each in prompts) or 1

        # Mistral rejects the key, and gives the usage unasked. So may Hugging Face's providers.
        takes_key = not (is_old_azure or host.endswith("mistral.ai"))
        if request.streams and takes_key and not value_at(body, _USAGE_KEY):
            request.usage_key = _USAGE_KEY
            request.hides_usage = "huggingface" not in host
        if body.keys() & {"tools", "functions", "response_format"}:
            request.added_input = TOOL_PROMPT_TOKENS
        if "audio" in body:
            request.output_kinds = ("output_audio_tokens",)
        searches = body.keys() & {"web_search_options", "search_parameters", "data_sources"}
        if searches or re.search(_SEARCHING_MODELS, request.model):
            request.tools.append(_SEARCH)
        if "-search-" in request.model:  # the reply does not show the search that it charges for
            request.fees["web_searches"] = 1
        read_routing(request)
        request.offers_tools = bool(body.get("tools")) and lets_model_choose(body)
        added = since_last_reply(body.get("messages"), lambda m: m.get("role") == "assistant")
        request.tool_results = [
            (m.get("tool_call_id"), m.get("content")) for m in added if m.get("role") == "tool"
        ]
        if added:
            _place_note(request, added)

    def read_event(self, event: Json, reply: Reply) -> None:
        choices = as_dicts(event.get("choices"))
        reply.wrote(choices)
        for choice in choices:
            message, delta = as_dict(choice.get("message")), as_dict(choice.get("delta"))
            reply.tool_calls += len(as_dicts(message.get("tool_calls")))
            reply.tool_calls += sum(bool(c.get("id")) for c in as_dicts(delta.get("tool_calls")))
            for call in as_dicts((message or delta).get("tool_calls")):
                function = as_dict(call.get("function"))
                reply.called(function.get("arguments"), function.get("name"), call.get("id"))
            if (message or delta).get("executed_tools"):  # Groq's own
                reply.fees["hosted_tools"] = 1
            reply.stop(choice.get("finish_reason"))
        usage = event.get("usage") or value_at(event, ("x_groq", "usage"))
        reply.stop("prompt_tokens" in as_dict(usage) and not choices)
        reply.take(event, usage)

    def read_usage(self, usage: Json, base_url: str) -> UnitCounts | None:
        if "prompt_tokens" not in usage:
            return None
        counts = openai_counts(usage, base_url, "chat", "prompt_tokens", "completion_tokens")
        if counts:
            counts["search_sources"] = as_count(usage.get("num_sources_used"))
        return counts

    def without_thinking(self, event: Json, hidden: set[int]) -> Json | None:
        return as_dict(_without_thinking_keys(event))


def _without_thinking_keys(value: object) -> object:
    if type(value) is list:
        return list(map(_without_thinking_keys, value))
    if type(value) is dict:
        kept = (key for key in value if key not in _THINKING_KEYS)
        return {key: _without_thinking_keys(value[key]) for key in kept}
    return value


def _place_note(request: ModelRequest, added: list[Json]) -> None:
    """Plan the note as a user message, or within the last message for a host that rejects that."""
    if not re.search(_STRICT_ROLES, f"{request.url.hostname} {request.model}".lower()):
        request.add_note_to(("messages",), {"role": "user", "content": NOTE})
    roles = [message.get("role") for message in reversed(added)]
    if after := [number for number, role in enumerate(roles) if role in ("user", "tool")]:
        last = len(request.json["messages"]) - 1 - after[0]
        request.add_note_within(("messages", last, "content"))


def lets_model_choose(body: Json) -> bool:
    """Return whether the request's `tool_choice` leaves it to the model which tool to call."""
    choice = body.get("tool_choice")
    return choice != "none" and as_dict(choice).get("type", "allowed_tools") == "allowed_tools"


class Embeddings(ModelApi):
    """OpenAI's embeddings, which have no output tokens."""

    path = r"/embeddings$"
    operation = "embeddings"

    def read_request(self, request: ModelRequest) -> None:
        request.default_limit = 0

    def read_event(self, event: Json, reply: Reply) -> None:
        usage = as_dict(event.get("usage"))
        if as_str(event.get("object")) == "list" and "total_tokens" in usage:
            usage = {"prompt_tokens": usage["total_tokens"]} | usage  # Voyage gives only the total
        reply.take(event, usage)


# --------------------------------------------------------------------------------------------------
# OpenAI's Responses API.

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
        request.read_only |= is_login
        request.takes_a_note = is_login or is_from_codex(request.headers)
        request.read_limits(("max_output_tokens",))
        request.needs_whole_reply = is_from_codex(request.headers)
        path = f"{request.url.path.rstrip('/')}/input_tokens"
        request.counting = None if is_login else Counting(path, _COUNT_KEYS, covers_history=True)
        request.runs_on = bool(body.get("background"))
        for entry in as_dicts(body.get("context_management")):
            threshold = as_count(entry.get("compact_threshold"))
            request.compacts_from = threshold or _DEFAULT_COMPACTION_THRESHOLD

        kinds = [as_str(tool.get("type")) for tool in as_dicts(body.get("tools"))]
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
        kind, delta = as_str(event.get("type")), event.get("delta")
        if type(delta) is str:
            reply.written_bytes += len(delta.encode())
            return
        if kind == "response.output_item.added":
            item_type = as_str(as_dict(event.get("item")).get("type"))
            if item_type.endswith("_call"):
                reply.tool_calls += 1
        body = as_dict(event.get("response")) or event
        done = [event.get("item")] if kind == "response.output_item.done" else event.get("output")
        for item in (each for each in as_dicts(done) if "call_id" in each):
            given = filter(None, map(item.get, ("arguments", "input", "action", "operation")))
            reply.called(next(given, None), item.get("name") or item.get("type"), item["call_id"])
        calls = [i for i in as_dicts(body.get("output")) if as_str(i.get("type")).endswith("_call")]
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
    request.kept_as = as_str(as_dict(conversation).get("id") or conversation)
    request.history_id = as_str(body.get("previous_response_id")) or request.kept_as
    request.added_input = 0
    if body.get("tools") or value_at(body, ("text", "format")):
        request.added_input += TOOL_PROMPT_TOKENS
    if value_at(body, ("reasoning", "mode")) == "pro":
        request.added_input += _PRO_MODE_TOKENS
    if body.get("prompt"):
        request.added_input += _STORED_PROMPT_TOKENS


def _read_conversation(request: ModelRequest, has_client_tools: bool) -> None:
    items = request.json.get("input")
    has_client_tools |= any(item.get("type") == "additional_tools" for item in as_dicts(items))
    request.offers_tools = has_client_tools and lets_model_choose(request.json)
    added = since_last_reply(items, lambda item: as_str(item.get("type")).endswith("_call"))
    request.tool_results = [(i["call_id"], i.get("output")) for i in added if "call_id" in i]
    if any(item.get("type") == "compaction_trigger" for item in added[-1:]):
        request.offers_tools = False  # It asks for a summary, and nothing may follow it.
        return
    note = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": NOTE}]}
    request.add_note_to(("input",), note)
    if type(items) is str:
        request.notes.append((("input",), [{"role": "user", "content": items}, note]))


def _fees(calls: list[Json], body: Json) -> dict[str, int]:
    """Return how many of each fee a reply's calls of server tools cost."""
    fees = dict.fromkeys((fee for _, fee in _SERVER_TOOLS.values() if fee), 0)
    for call in calls:
        _, fee = _SERVER_TOOLS.get(call["type"].removesuffix("_call"), (0, ""))
        # Opening a page that a search has found is free.
        if fee and value_at(call, ("action", "type")) in (None, "search"):
            fees[fee] += 1
    fees["code_executions"] = min(1, fees["code_executions"])  # the fee is for the container
    if stated := as_count(value_at(body, ("tool_usage", "web_search", "num_requests"))):
        fees["web_searches"] = stated
    return fees
