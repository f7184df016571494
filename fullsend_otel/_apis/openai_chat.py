"""OpenAI's Chat Completions, Completions and embeddings, which many other hosts serve too."""

from __future__ import annotations

import re
from urllib.parse import parse_qs

from fullsend_otel._apis.base import ModelApi, UnitCounts
from fullsend_otel._apis.listed_usage import openai_counts
from fullsend_otel._apis.openrouter import read_routing
from fullsend_otel._apis.reply import Reply
from fullsend_otel._apis.request import (
    TOOL_PROMPT_TOKENS,
    ModelRequest,
    ServerTool,
    since_last_reply,
)
from fullsend_otel._core.fields import Json, count, label, table, tables, value_at
from fullsend_otel._core.wrap_up import NOTE

_USAGE_KEY = ("stream_options", "include_usage")
# Azure takes that key, and max_completion_tokens, from this version on.
_NEWER_AZURE = "2024-09"
_SEARCH = ServerTool(tokens=10_000, uses=3, fees=("web_searches",))
# Models that search unasked: OpenAI's, Perplexity's and Groq's.
_SEARCHING_MODELS = r"search-(preview|api)|sonar|compound"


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
        prompts = body["prompt"] if type(body.get("prompt")) is list else []
        request.answers = max(count(body.get("n")), count(body.get("best_of")), 1)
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
            request.add_note_to(("messages",), {"role": "user", "content": NOTE})

    def read_event(self, event: Json, reply: Reply) -> None:
        choices = tables(event.get("choices"))
        reply.wrote(choices)
        for choice in choices:
            message, delta = table(choice.get("message")), table(choice.get("delta"))
            reply.tool_calls += len(tables(message.get("tool_calls")))
            reply.tool_calls += sum(bool(c.get("id")) for c in tables(delta.get("tool_calls")))
            for call in tables((message or delta).get("tool_calls")):
                function = table(call.get("function"))
                reply.called(function.get("arguments"), function.get("name"), call.get("id"))
            if (message or delta).get("executed_tools"):  # Groq's own
                reply.fees["hosted_tools"] = 1
            reply.stop(choice.get("finish_reason"))
        usage = event.get("usage") or value_at(event, ("x_groq", "usage"))
        reply.stop("prompt_tokens" in table(usage) and not choices)
        reply.take(event, usage)

    def read_usage(self, usage: Json, base_url: str) -> UnitCounts | None:
        if "prompt_tokens" not in usage:
            return None
        counts = openai_counts(usage, base_url, "chat", "prompt_tokens", "completion_tokens")
        if counts:
            counts["search_sources"] = count(usage.get("num_sources_used"))
        return counts


def lets_model_choose(body: Json) -> bool:
    """Return whether the request's `tool_choice` leaves it to the model which tool to call."""
    choice = body.get("tool_choice")
    return choice != "none" and table(choice).get("type", "allowed_tools") == "allowed_tools"


class Embeddings(ModelApi):
    """OpenAI's embeddings, which have no output tokens."""

    path = r"/embeddings$"
    operation = "embeddings"

    def read_request(self, request: ModelRequest) -> None:
        request.default_limit = 0

    def read_event(self, event: Json, reply: Reply) -> None:
        usage = table(event.get("usage"))
        if label(event.get("object")) == "list" and "total_tokens" in usage:
            usage = {"prompt_tokens": usage["total_tokens"]} | usage  # Voyage gives only the total
        reply.take(event, usage)
