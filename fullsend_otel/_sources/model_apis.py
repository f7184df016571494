"""The model APIs that are read on the wire: their paths, and where each keeps its output limit."""

from __future__ import annotations

import re
from typing import NamedTuple

KeyPath = tuple[str, ...]


class ModelApi(NamedTuple):
    # It may have a group named `model`.
    path: re.Pattern[str]
    # The places for an output limit. The first is used where the request has none.
    limit_keys: tuple[KeyPath, ...] = ()
    # A thinking budget, which must stay under the output limit.
    thinking_key: KeyPath = ()
    # How many answers are asked for.
    answers_key: KeyPath = ()
    # What to add to the path to have a request's tokens counted, and the keys that this takes.
    count_suffix: str = ""
    count_keys: tuple[str, ...] = ()
    # The status that no client retries.
    refusal_status: int = 402


_THINKING = ("thinking", "budget_tokens")
_SHARED_KEYS = ("model", "tools", "tool_choice")

ANTHROPIC = ModelApi(
    re.compile(r"^(?!.*/threads/).*/messages$"),
    (("max_tokens",),),
    _THINKING,
    count_suffix="/count_tokens",
    count_keys=(*_SHARED_KEYS, "system", "messages", "thinking"),
)
VERTEX = ModelApi(
    re.compile(r"/models/(?!count-tokens)(?P<model>[^/]+):(streamR|r)awPredict$"),
    (("max_tokens",),),
    _THINKING,
)
BEDROCK = ModelApi(
    re.compile(r"/model/(?P<model>.+)/invoke(-with-response-stream)?$"),
    (("max_tokens",),),
    _THINKING,
)
CONVERSE = ModelApi(
    re.compile(r"/model/(?P<model>.+)/converse(-stream)?$"),
    (("inferenceConfig", "maxTokens"),),
    ("additionalModelRequestFields", *_THINKING),
)
RESPONSES = ModelApi(
    re.compile(r"/responses$"),
    (("max_output_tokens",),),
    count_suffix="/input_tokens",
    count_keys=(*_SHARED_KEYS, "instructions", "input", "previous_response_id", "conversation"),
    refusal_status=400,  # Codex retries a 402
)
COMPACTION = ModelApi(re.compile(r"/responses/compact$"), refusal_status=400)
CHAT = ModelApi(
    re.compile(r"/completions$"), (("max_tokens",), ("max_completion_tokens",)), answers_key=("n",)
)
GEMINI = ModelApi(
    re.compile(r"/(models|tunedModels|endpoints)/(?P<model>[^/]+):(streamG|g)enerateContent$"),
    (("generationConfig", "maxOutputTokens"), ("generation_config", "max_output_tokens")),
    answers_key=("generationConfig", "candidateCount"),
)
# Gemini CLI with a Google login wraps the request.
CODE_ASSIST = ModelApi(
    re.compile(r"/v1internal:(streamG|g)enerateContent$"),
    (("request", "generationConfig", "maxOutputTokens"),),
)
EMBEDDINGS = ModelApi(re.compile(r"/embeddings$"))

_APIS = (
    *(ANTHROPIC, VERTEX, BEDROCK, CONVERSE, RESPONSES, COMPACTION),
    *(CHAT, GEMINI, CODE_ASSIST, EMBEDDINGS),
)
# These cost money too, but their replies do not say how much in tokens that can be priced.
UNREAD = re.compile(
    r"/(v1(beta)?|openai)/(.*/)?(batches|images/\w+|audio/\w+|videos|runs|interactions|ocr|rerank)$"
    r"|:(predict\w*|batch\w+|embedContent)$"
)
# The most that a model writes when a request sets no limit. A higher limit would be an error.
_MAX_OUTPUT = {
    r"gpt-5.*-chat|gpt-4o": 16_384,
    r"gpt-[5-9]": 128_000,
    r"gpt-4\.1": 32_768,
    r"gpt-[34]": 4096,
    r"^o\d": 100_000,
    r"gemini-(1|2\.0)": 8192,
    r"gemini": 65_536,
}


def api_at(path: str) -> tuple[ModelApi, str] | None:
    """The API that a POST to `path` calls, and the model if the path names it."""
    for api in _APIS:
        if match := api.path.search(path):
            return api, match.groupdict().get("model") or ""
    return None


def max_output_tokens(model: str) -> int | None:
    name = model.lower().rpartition("/")[2]
    return next((most for known, most in _MAX_OUTPUT.items() if re.search(known, name)), None)
