"""Any other endpoint: its request is never edited, and its reply is searched for usage."""

from __future__ import annotations

from collections.abc import Sequence

from fullsend_otel._apis.base import ModelApi, UnitCounts
from fullsend_otel._apis.listed_usage import extract
from fullsend_otel._apis.reply import Reply
from fullsend_otel._apis.request import TOOL_PROMPT_TOKENS, ModelRequest
from fullsend_otel._core.fields import Json, count, table


class OtherEndpoint(ModelApi):
    """The fallback for any endpoint that no other API knows. It tries each format on the reply."""

    # The paths that are known to cost money, on whatever host.
    path = (
        r"/(v\d\w*|openai)/(.*/)?(messages/batches|images/\w+|audio/\w+|videos|ocr|rerank|embed)$"
        r"|/(publishers/\w+|v1beta)/models/(?P<model>[^/]+):(predict\w*|batch\w+)$"
    )

    def __init__(self, formats: Sequence[ModelApi]) -> None:
        self._formats = formats

    def read_request(self, request: ModelRequest) -> None:
        request.unknown = request.sealed = True
        request.read_limits(("max_tokens",), ("max_output_tokens",), may_add=False)
        request.added_input = TOOL_PROMPT_TOKENS if request.json.get("tools") else 0

    def read_event(self, event: Json, reply: Reply) -> None:
        for api in self._formats:
            api.read_event(event, reply)
        delta = table(event.get("delta"))
        reply.stop(delta.get("finish_reason") or event.get("done"))
        usage = table(event.get("meta") or delta.get("usage"))
        if "billed_units" in usage:  # Cohere
            reply.take(event, usage)
        elif "eval_count" in event:  # Ollama
            prompt, output = count(event.get("prompt_eval_count")), count(event["eval_count"])
            reply.take(event, {"prompt_tokens": prompt, "completion_tokens": output})

    def read_usage(self, usage: Json, base_url: str) -> UnitCounts | None:
        if "billed_units" in usage:
            return extract(usage, "cohere", "default", "embeddings")
        if "input_token_details" in usage:  # OpenAI's audio
            return extract(usage, "openai", "realtime")
        details = table(usage.get("input_tokens_details"))
        if "image_tokens" in details and "cached_tokens" not in details:
            return extract(usage, "openai", "images") or None
        return None
