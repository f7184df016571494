"""Gemini's generateContent, embeddings and caches, also on Vertex AI and with a Google login."""

from __future__ import annotations

import re
from typing import Any

from fullsend_otel._apis.base import ModelApi, UnitCounts
from fullsend_otel._apis.listed_usage import extract
from fullsend_otel._apis.reply import Reply
from fullsend_otel._apis.request import (
    TOOL_PROMPT_TOKENS,
    Counting,
    ModelRequest,
    ServerTool,
    since_last_reply,
)
from fullsend_otel._core.fields import Json, KeyPath, count, label, table, tables, value_at
from fullsend_otel._core.wrap_up import NOTE

# Room for one image and its caption.
_IMAGE_OUTPUT_TOKENS = 2500
_CLIENT_TOOLS = ("functionDeclarations", "computerUse", "function")
_SEARCH = ServerTool(tokens=2000, uses=5, fees=("web_searches",))
_ANY_SERVER_TOOL = ServerTool(tokens=8000, uses=3)
_TIER_HEADER = "x-vertex-ai-llm-shared-request-type"


class GenerateContent(ModelApi):
    """Gemini's generateContent, on the Gemini API and Vertex AI."""

    path = r"/(models|tunedModels|endpoints)/(?P<model>[^/]+):(streamG|g)enerateContent$"

    def read_request(self, request: ModelRequest) -> None:
        def key(*names: str) -> KeyPath:
            return _spelled(request.json, (request.wrapper, *names) if request.wrapper else names)

        def field(*names: str) -> Any:
            return value_at(request.json, key(*names))

        request.read_limits(key("generationConfig", "maxOutputTokens"))
        request.needs_whole_reply = "GeminiCLI" in request.headers.get("user-agent", "")
        request.answers = count(field("generationConfig", "candidateCount")) or 1
        request.tier = tier_name(field("serviceTier") or request.headers.get(_TIER_HEADER))
        # The limit of a continued answer is for all of its requests together.
        request.sealed |= bool(field("continuationToken"))
        request.history_id = label(field("cachedContent") or field("continuationToken"))
        tools = tables(field("tools")) or [table(field("tools"))]
        read_tools(request, [name for tool in tools for name in tool if tool[name] is not None])
        if field("toolConfig", "functionCallingConfig", "mode") == "NONE":
            request.offers_tools = False
        added = since_last_reply(field("contents"), lambda turn: turn.get("role") == "model")
        results = (
            _field(p, "functionResponse") for turn in added for p in tables(turn.get("parts"))
        )
        request.tool_results = [
            (each.get("name"), each.get("response")) for each in tables([*results])
        ]
        if added:
            request.add_note_to(key("contents"), {"role": "user", "parts": [{"text": NOTE}]})
        if not request.wrapper:
            path = f"{request.url.path.rpartition(':')[0]}:countTokens"
            request.counting = Counting(path, ("contents",), "totalTokens")

    def read_event(self, event: Json, reply: Reply) -> None:
        body = table(event.get("response")) or event
        candidates = tables(body.get("candidates"))
        reply.wrote(candidates)
        reply.model = label(_field(body, "modelVersion")) or reply.model
        reply.id = label(_field(body, "responseId")) or reply.id
        reply.stop(_field(table(_field(body, "promptFeedback")), "blockReason"))
        for candidate in candidates:
            parts = tables(table(candidate.get("content")).get("parts"))
            for call in filter(None, (_field(part, "functionCall") for part in parts)):
                reply.tool_calls += 1
                reply.called(table(call).get("args"), table(call).get("name"))
            reply.stop(_field(candidate, "finishReason"))
            grounding = table(_field(candidate, "groundingMetadata"))
            queries = _field(grounding, "webSearchQueries")
            if type(queries) is list:
                searches = len({query for query in map(label, queries) if query})
                # Before Gemini 3 the fee is for the request, and not for each search.
                once = re.search(r"gemini-[12]\b", reply.model)
                reply.fees["web_searches"] = min(1, searches) if once else searches
            if any(chunk.get("maps") for chunk in tables(_field(grounding, "groundingChunks"))):
                reply.fees["map_searches"] = 1
        usage = _in_camel_case(table(_field(body, "usageMetadata")))
        reply.tier = tier_name(usage.get("serviceTier") or usage.get("trafficType")) or reply.tier
        reply.take(body, usage)

    def read_usage(self, usage: Json, base_url: str) -> UnitCounts | None:
        return extract(usage, "google", "default") if "promptTokenCount" in usage else None


class CodeAssist(GenerateContent):
    """generateContent with a Google login, which wraps the request under the key `request`."""

    path = r"/v1internal:(streamG|g)enerateContent$"

    def read_request(self, request: ModelRequest) -> None:
        request.wrapper = "request"
        super().read_request(request)


class EmbedContent(GenerateContent):
    """Gemini's embeddings, which have no output tokens."""

    path = r"/models/(?P<model>[^/]+):(embedContent|batchEmbedContents)$"
    operation = "embeddings"

    def read_request(self, request: ModelRequest) -> None:
        request.default_limit = 0


class CachedContents(GenerateContent):
    """The making of a Gemini context cache, which costs its input and a fee for storage."""

    path = r"/cachedContents$"

    def read_request(self, request: ModelRequest) -> None:
        request.model = request.model.rpartition("/")[2]
        request.default_limit = 0
        request.fees = {"cache_storage": 1}

    def read_event(self, event: Json, reply: Reply) -> None:
        total = count(value_at(event, ("usageMetadata", "totalTokenCount")))
        reply.take({"id": event.get("name")}, {"promptTokenCount": total} if total else None)


def read_tools(request: ModelRequest, names: list[str]) -> None:
    """Fill in what the tools of these names add to a Gemini request, and what an image needs."""
    request.added_input = TOOL_PROMPT_TOKENS if names else 0
    request.offers_tools = any(_camel_case(name) in _CLIENT_TOOLS for name in names)
    for name in {_camel_case(name) for name in names}.difference(_CLIENT_TOOLS):
        has_fee = name.startswith(("google", "enterprise", "parallel", "exa"))
        request.tools.append(_SEARCH if has_fee else _ANY_SERVER_TOOL)
    if "image" in request.model:
        request.least_output = _IMAGE_OUTPUT_TOKENS
        request.output_kinds = ("output_image_tokens",)


def tier_name(tier: object) -> str:
    """Return a service tier's name in lower case, without Google's prefixes; "" if unspecified."""
    name = label(getattr(tier, "value", tier)).lower()
    name = name.removeprefix("service_tier_").removeprefix("on_demand_")
    return "" if "unspecified" in name else name


def _spelled(body: object, names: tuple[str, ...]) -> KeyPath:
    """Return a key path as this body spells it, given its names in camel case.

    The API takes each key in camel case or snake case, and clients mix them.
    """
    path = []
    for name in names:
        key = next((k for k in table(body) if _camel_case(k) == name), name)
        path.append(key)
        body = table(body).get(key)
    return tuple(path)


def _field(body: Json, name: str) -> Any:
    return body[name] if name in body else value_at(body, _spelled(body, (name,)))


def _in_camel_case(value: Any) -> Any:
    if type(value) is dict:
        return {_camel_case(key): _in_camel_case(item) for key, item in value.items()}
    return list(map(_in_camel_case, value)) if type(value) is list else value


def _camel_case(name: str) -> str:
    return re.sub(r"_(.)", lambda match: match[1].upper(), name) if "_" in name else name
