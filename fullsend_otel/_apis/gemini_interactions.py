"""Gemini's Interactions API."""

from __future__ import annotations

from fullsend_otel._apis.base import ModelApi, UnitCounts
from fullsend_otel._apis.gemini import read_tools
from fullsend_otel._apis.reply import Reply
from fullsend_otel._apis.request import ModelRequest, since_last_reply
from fullsend_otel._core.fields import Json, count, label, table, tables
from fullsend_otel._core.wrap_up import NOTE

_MODALITIES = ("audio", "image", "video")


class Interactions(ModelApi):
    """Gemini's Interactions API, whose replies may run in the background and be fetched later."""

    path = r"/interactions$"
    poll_path = r"/interactions/(?P<id>[^/]+)(/cancel)?$"

    def read_request(self, request: ModelRequest) -> None:
        body = request.json
        # An agent, such as the one for research, takes no limit.
        request.read_limits(("generation_config", "max_output_tokens"), may_add="agent" not in body)
        request.history_id = label(body.get("previous_interaction_id"))
        request.runs_on = bool(body.get("background"))
        read_tools(request, [label(tool.get("type")) for tool in tables(body.get("tools"))])
        added = since_last_reply(body.get("input"), lambda s: s.get("type") == "function_call")
        request.tool_results = [(s.get("call_id"), s["result"]) for s in added if "result" in s]
        if added and added[-1].get("type") in ("function_result", "user_input"):
            note = {"type": "user_input", "content": [{"type": "text", "text": NOTE}]}
            request.add_note_to(("input",), note)

    def read_event(self, event: Json, reply: Reply) -> None:
        if "event_type" not in event and event.get("object") != "interaction":
            reply.take(event)
            return
        body = table(event.get("interaction")) or event
        reply.wrote(event.get("delta"))
        reply.called(table(event.get("delta")).get("arguments"))
        for step in (*tables(body.get("steps")), table(event.get("step"))):
            if label(step.get("type")).endswith("_call"):
                reply.tool_calls += 1
            reply.called(step.get("arguments"), step.get("name"), step.get("id"))
            if step.get("type") == "google_search_call":
                reply.fees["web_searches"] = reply.fees.get("web_searches", 0) + 1
        if status := label(body.get("status")):
            reply.unfinished = status in ("queued", "in_progress")
            reply.stop("max_tokens" if status == "incomplete" else not reply.unfinished)
        reply.take(body)

    def read_usage(self, usage: Json, base_url: str) -> UnitCounts | None:
        """Return the counts. genai-prices cannot read this API's thinking, cache and modalities."""
        if "total_input_tokens" not in usage:
            return None

        def total(*kinds: str) -> int:
            return sum(count(usage.get(f"total_{kind}_tokens")) for kind in kinds)

        by_modality = {
            f"{side}_{part['modality']}_tokens": count(part.get("tokens"))
            for side in ("input", "output")
            for part in tables(usage.get(f"{side}_tokens_by_modality"))
            if part.get("modality") in _MODALITIES
        }
        return by_modality | {
            "input_tokens": total("input", "tool_use"),
            "cache_read_tokens": total("cached"),
            "output_tokens": total("output", "thought"),
            "output_reasoning_tokens": total("thought"),
        }
