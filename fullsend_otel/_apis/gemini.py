"""Gemini's generateContent, Interactions, embeddings and caches, also on Vertex AI."""

from __future__ import annotations

import re
from typing import Any

from fullsend_otel._apis.base import (
    TOOL_PROMPT_TOKENS,
    Counting,
    ModelApi,
    ModelRequest,
    Reply,
    ServerTool,
    UnitCounts,
    extract,
    since_last_reply,
    tier_name,
)
from fullsend_otel._core.explain import NOTE
from fullsend_otel._core.fields import (
    Json,
    KeyPath,
    as_count,
    as_dict,
    as_dicts,
    as_str,
    last_dicts,
    value_at,
)

# --------------------------------------------------------------------------------------------------
# Gemini's generateContent, embeddings and caches, also on Vertex AI and with a Google login.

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
        request.answers = as_count(field("generationConfig", "candidateCount")) or 1
        request.tier = tier_name(field("serviceTier") or request.headers.get(_TIER_HEADER))
        # The limit of a continued answer is for all of its requests together.
        request.read_only |= bool(field("continuationToken"))
        request.history_id = as_str(field("cachedContent") or field("continuationToken"))
        tools = as_dicts(field("tools")) or [as_dict(field("tools"))]
        read_tools(request, {name for tool in tools for name in tool if tool[name] is not None})
        if field("toolConfig", "functionCallingConfig", "mode") == "NONE":
            request.offers_tools = False
        added = since_last_reply(field("contents"), lambda turn: turn.get("role") == "model")
        results = (
            _field(p, "functionResponse") for turn in added for p in last_dicts(turn.get("parts"))
        )
        request.tool_results = [
            (each.get("name"), each.get("response")) for each in as_dicts([*results])
        ]
        if added:
            request.add_note_to(key("contents"), {"role": "user", "parts": [{"text": NOTE}]})
        if not request.wrapper:
            path = f"{request.url.path.rpartition(':')[0]}:countTokens"
            request.counting = Counting(path, ("contents",), "totalTokens")

    def read_event(self, event: Json, reply: Reply) -> None:
        body = as_dict(event.get("response")) or event
        candidates = as_dicts(body.get("candidates"))
        reply.wrote(candidates)
        reply.model = as_str(_field(body, "modelVersion")) or reply.model
        reply.id = as_str(_field(body, "responseId")) or reply.id
        reply.stop(_field(as_dict(_field(body, "promptFeedback")), "blockReason"))
        for candidate in candidates:
            parts = as_dicts(as_dict(candidate.get("content")).get("parts"))
            for call in filter(None, (_field(part, "functionCall") for part in parts)):
                reply.tool_calls += 1
                reply.called(as_dict(call).get("args"), as_dict(call).get("name"))
            reply.stop(_field(candidate, "finishReason"))
            grounding = as_dict(_field(candidate, "groundingMetadata"))
            queries = _field(grounding, "webSearchQueries")
            if type(queries) is list:
                searches = len({query for query in map(as_str, queries) if query})
                # Before Gemini 3 the fee is for the request, and not for each search.
                once = re.search(r"gemini-[12]\b", reply.model)
                reply.fees["web_searches"] = min(1, searches) if once else searches
            if any(chunk.get("maps") for chunk in as_dicts(_field(grounding, "groundingChunks"))):
                reply.fees["map_searches"] = 1
        usage = _in_camel_case(as_dict(_field(body, "usageMetadata")))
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
        total = as_count(value_at(event, ("usageMetadata", "totalTokenCount")))
        reply.take({"id": event.get("name")}, {"promptTokenCount": total} if total else None)


def read_tools(request: ModelRequest, names: set[str]) -> None:
    """Fill in what the tools of these names add to a Gemini request, and what an image needs."""
    request.added_input = TOOL_PROMPT_TOKENS if names else 0
    request.offers_tools = any(_camel_case(name) in _CLIENT_TOOLS for name in names)
    for name in {_camel_case(name) for name in names}.difference(_CLIENT_TOOLS):
        has_fee = name.startswith(("google", "enterprise", "parallel", "exa"))
        request.add_server_tool(_SEARCH if has_fee else _ANY_SERVER_TOOL)
    if "image" in request.model:
        request.least_output = _IMAGE_OUTPUT_TOKENS
        request.output_kinds = ("output_image_tokens",)


def _spelled(body: object, names: tuple[str, ...]) -> KeyPath:
    """Return a key path as this body spells it, given its names in camel case.

    The API takes each key in camel case or snake case, and clients mix them.
    """
    path = []
    for name in names:
        key = next((k for k in as_dict(body) if _camel_case(k) == name), name)
        path.append(key)
        body = as_dict(body).get(key)
    return tuple(path)


def _field(body: Json, name: str) -> Any:
    return body[name] if name in body else value_at(body, _spelled(body, (name,)))


def _in_camel_case(value: Any) -> Any:
    if type(value) is dict:
        return {_camel_case(key): _in_camel_case(item) for key, item in value.items()}
    return list(map(_in_camel_case, value)) if type(value) is list else value


def _camel_case(name: str) -> str:
    return re.sub(r"_(.)", lambda match: match[1].upper(), name) if "_" in name else name


# --------------------------------------------------------------------------------------------------
# Gemini's Interactions API.

_MODALITIES = ("audio", "image", "video")


class Interactions(ModelApi):
    """Gemini's Interactions API, whose replies may run in the background and be fetched later."""

    path = r"/interactions$"
    poll_path = r"/interactions/(?P<id>[^/]+)(/cancel)?$"

    def read_request(self, request: ModelRequest) -> None:
        body = request.json
        # An agent, such as the one for research, takes no limit.
        request.read_limits(("generation_config", "max_output_tokens"), may_add="agent" not in body)
        request.history_id = as_str(body.get("previous_interaction_id"))
        request.runs_on = bool(body.get("background"))
        read_tools(request, {as_str(tool.get("type")) for tool in as_dicts(body.get("tools"))})
        added = since_last_reply(body.get("input"), lambda s: s.get("type") == "function_call")
        request.tool_results = [(s.get("call_id"), s["result"]) for s in added if "result" in s]
        if added and added[-1].get("type") in ("function_result", "user_input"):
            note = {"type": "user_input", "content": [{"type": "text", "text": NOTE}]}
            request.add_note_to(("input",), note)

    def read_event(self, event: Json, reply: Reply) -> None:
        if "event_type" not in event and event.get("object") != "interaction":
            reply.take(event)
            return
        body = as_dict(event.get("interaction")) or event
        reply.wrote(event.get("delta"))
        reply.called(as_dict(event.get("delta")).get("arguments"))
        for step in (*as_dicts(body.get("steps")), as_dict(event.get("step"))):
            if as_str(step.get("type")).endswith("_call"):
                reply.tool_calls += 1
            reply.called(step.get("arguments"), step.get("name"), step.get("id"))
            if step.get("type") == "google_search_call":
                reply.fees["web_searches"] = reply.fees.get("web_searches", 0) + 1
        if status := as_str(body.get("status")):
            reply.unfinished = status in ("queued", "in_progress")
            reply.stop("max_tokens" if status == "incomplete" else not reply.unfinished)
        reply.take(body)

    def read_usage(self, usage: Json, base_url: str) -> UnitCounts | None:
        """Return the counts. genai-prices cannot read this API's thinking, cache and modalities."""
        if "total_input_tokens" not in usage:
            return None

        def total(*kinds: str) -> int:
            return sum(as_count(usage.get(f"total_{kind}_tokens")) for kind in kinds)

        by_modality = {
            f"{side}_{part['modality']}_tokens": as_count(part.get("tokens"))
            for side in ("input", "output")
            for part in as_dicts(usage.get(f"{side}_tokens_by_modality"))
            if part.get("modality") in _MODALITIES
        }
        return by_modality | {
            "input_tokens": total("input", "tool_use"),
            "cache_read_tokens": total("cached"),
            "output_tokens": total("output", "thought"),
            "output_reasoning_tokens": total("thought"),
        }
