"""The most tokens that a request's input can be, without a tokenizer.

The parts that an earlier request had are at most what the provider counted for that request.
Every other byte is taken for a whole token.
"""

from __future__ import annotations

import re
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from fullsend_otel._core.usage import NO_TOKENS, Tokens
from fullsend_otel._sources.fields import Json, label, table

IMAGE_TOKENS = 12_000
# The provider's own instructions on how to call tools.
_TOOL_PREAMBLE_TOKENS = 1000
# The marks that a provider puts around a conversation, which a very short one has no bytes for.
_FRAMING_TOKENS = 32
_REMEMBERED_PROMPTS = 64
# An earlier prompt that cannot lower the bound by more than this is not worth comparing.
_NEGLIGIBLE_TOKENS = 100
_REMEMBERED_RESPONSES = 10_000
_MAY_HOLD_MEDIA = re.compile(
    rb'"(?:\w*image\w*|\w*[fF]ile\w*|document|input_audio|inline_?[dD]ata)"'
)
_SEALED_THINKING = re.compile(
    rb'"(?:signature|encrypted_content|thoughtSignature|redacted_thinking)"'
)
_FILES = frozenset(("input_file", "file", "input_audio", "fileData", "file_data", "video"))
_IMAGES = frozenset(("image", "input_image", "image_url"))
# The server adds a history of its own to a request that has one of these.
_HISTORY_KEYS = ("conversation", "thread", "cachedContent")

# A part's hash, plus how many times it has come so far.
_PartKey = int


class Bound(NamedTuple):
    most_tokens: int
    # For a request whose reply never gave its usage.
    likely: Tokens
    parts: frozenset[_PartKey]
    # The bytes of those parts.
    size: int


class _Counted(NamedTuple):
    model: str
    parts: frozenset[_PartKey]
    size: int
    tokens: Tokens


_NOTHING = _Counted("", frozenset(), 0, NO_TOKENS)


class InputBounds:
    def __init__(self) -> None:
        self._prompts: deque[_Counted] = deque(maxlen=_REMEMBERED_PROMPTS)
        self._responses: OrderedDict[str, int] = OrderedDict()
        # The model that last answered for each name that was asked for.
        self.answered_by: dict[str, str] = {}
        self.longest_reply = 0

    def of(self, model: str, request: Json, context_window: int) -> Bound:
        parts: dict[_PartKey, tuple[object, bytes]] = {}
        repeats: dict[int, int] = {}
        for part in _parts(request):
            digest = hash(encoded := msgspec.json.encode(part))
            repeat = repeats[digest] = repeats.get(digest, 0) + 1
            parts[digest + repeat] = part, encoded
        keys, size = frozenset(parts), sum(len(encoded) for _, encoded in parts.values())

        known, least = _NOTHING, size
        for earlier in reversed(list(self._prompts)):
            at_best = earlier.tokens.prompt + max(0, size - earlier.size)
            if earlier.model != model or at_best >= least - _NEGLIGIBLE_TOKENS:
                continue
            bound = earlier.tokens.prompt + sum(len(parts[key][1]) for key in keys - earlier.parts)
            if bound < least:
                known, least = earlier, bound
        new = [parts[key] for key in keys - known.parts]
        most = known.tokens.prompt + sum(_most_tokens(*part, context_window) for part in new)
        most += _FRAMING_TOKENS if known is _NOTHING else 0
        likely = Tokens(sum(_most_tokens(*part, 0) for part in new) // 5, 0, known.tokens.prompt)
        if any(_SEALED_THINKING.search(encoded) for _, encoded in new):
            most += known.tokens.output  # the server expands it
        if request.get("tools") and known is _NOTHING:
            most += _TOOL_PREAMBLE_TOKENS
        if previous := label(request.get("previous_response_id")):
            most += self._responses.get(previous, context_window)
        if any(map(request.get, _HISTORY_KEYS)):
            most = context_window
        return Bound(min(most, context_window), likely, keys, size)

    def remember(self, model: str, bound: Bound, response_id: str, tokens: Tokens) -> None:
        self._prompts.append(_Counted(model, bound.parts, bound.size, tokens))
        self.longest_reply = max(self.longest_reply, tokens.output)
        self._responses[response_id] = tokens.total
        if len(self._responses) > _REMEMBERED_RESPONSES:
            self._responses.popitem(last=False)


def _parts(request: Json) -> Iterator[object]:
    for key, value in request.items():
        if key == "request":
            yield from _parts(table(value))
        else:
            yield from map(_without_cache_marks, value) if type(value) is list else [value]


def _without_cache_marks(part: object) -> object:
    """Clients move these marks with every request, and write a marked text as a list."""
    if type(part) is not dict:
        return part
    if "cache_control" in part:
        part = {key: value for key, value in part.items() if key != "cache_control"}
    if type(content := part.get("content")) is list:
        content = list(map(_without_cache_marks, content))
        only = table(content[0]) if len(content) == 1 else {}
        return part | {"content": only["text"] if only.keys() == {"type", "text"} else content}
    return part


def _most_tokens(part: object, encoded: bytes, for_a_file: int) -> int:
    """Images are priced by their pixels and files by their pages, so their bytes say nothing."""
    tokens = len(encoded)
    if _MAY_HOLD_MEDIA.search(encoded):
        for block, is_image in _media(part):
            tokens += (IMAGE_TOKENS if is_image else for_a_file) - len(msgspec.json.encode(block))
    return tokens


def _media(value: object) -> Iterator[tuple[Json, bool]]:
    block = table(value)
    kind = label(block.get("type")) or next(iter(block), "")
    inline = table(block.get("inlineData") or block.get("inline_data"))
    source = table(block.get("source") or table(block.get(kind)).get("source"))
    # A tool's schema or arguments may use these names too, but have no such payload.
    payload = source or block.get("file_id") or block.get("file_url") or block.get("file_data")
    payload = payload or block.get("image_url") or ("type" in block and block.get(kind))
    payload = payload or table(block.get("fileData")).get("fileUri")
    if inline:
        yield block, label(inline.get("mimeType") or inline.get("mime_type")).startswith("image/")
    elif payload and kind in _IMAGES:
        yield block, True
    elif payload and (kind in _FILES or (kind == "document" and source.get("type") != "text")):
        yield block, False
    else:
        for key, item in enumerate(value) if type(value) is list else block.items():
            if key not in ("input_schema", "parameters", "input", "args"):
                yield from _media(item)
