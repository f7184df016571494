"""The most tokens that a request's input can be, without a tokenizer.

The parts that an earlier request had are at most what the provider counted for that request.
Every other byte is taken for a whole token.
"""

from __future__ import annotations

import re
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

import msgspec

from fullsend_otel._apis.media import media_in
from fullsend_otel._apis.request import ModelRequest
from fullsend_otel._core.fields import Json, label, table, tables
from fullsend_otel._core.usage import NO_TOKENS, Request, Tokens

# For a history that the server keeps, and that this run has not seen.
HISTORY_TOKENS = 80_000
# The marks that a provider puts around a conversation, which a very short one has no bytes for.
_FRAMING_TOKENS = 100
_REMEMBERED_PROMPTS = 64
# An earlier prompt that cannot lower the bound by more than this is not worth comparing.
_NEGLIGIBLE_TOKENS = 100
_REMEMBERED_HISTORIES = 10_000
_SEALED_THINKING = re.compile(
    rb'"(?:signature|encrypted_content|thought_?[sS]ignature|redacted_thinking)"'
)
_TOOL_REFERENCE = re.compile(rb'"tool_name":"([^"]+)"')
_LONG_CACHE = re.compile(rb'"ttl":"(1|12)h"')
_CONVERSATION_KEYS = ("messages", "input", "contents")
_SYSTEM_KEYS = ("system", "instructions", "systemInstruction", "system_instruction")
_TOOL_KEYS = ("tools", "toolConfig")
# Claude Code's first system block may change with each request, and the cache ignores it.
_UNCACHED = b"x-anthropic-billing-header"

# A part's hash, plus how many times it has come so far.
_PartKey = int


class Outline(NamedTuple):
    """Hashes of a request's parts, and how many messages it has."""

    # What the user said before the first reply, which names the conversation.
    opening: int
    messages: int
    system: int
    tools: int
    # The texts of its first messages, if it has no reply yet. One may be a subagent's task.
    first_texts: list[int]


class Bound(NamedTuple):
    most_tokens: int
    # For a request whose reply never gave its usage.
    likely: Tokens
    parts: frozenset[_PartKey]
    # The bytes of those parts.
    size: int
    # These are parts of `most_tokens`.
    history_tokens: int
    sound_tokens: int
    # It has an allowance for something whose size is not known.
    is_guess: bool
    # The longest that it asks to be cached for, if that is an hour or more.
    cache_hours: int
    outline: Outline

    @property
    def earlier_tokens(self) -> int:
        """The part that an earlier request had, and that may be in the cache."""
        return self.history_tokens or self.likely.cache_read


class _Part(NamedTuple):
    as_sent: object
    value: object
    encoded: bytes
    key: str
    cache_hours: int


class _Counted(NamedTuple):
    model: str = ""
    parts: frozenset[_PartKey] = frozenset()
    size: int = 0
    tokens: Tokens = NO_TOKENS
    sound_tokens: int = 0
    id: str = ""


_NOTHING = _Counted()


class InputBounds:
    def __init__(self) -> None:
        self._prompts: deque[_Counted] = deque(maxlen=_REMEMBERED_PROMPTS)
        self._histories: OrderedDict[str, int] = OrderedDict()
        self._last_parts: dict[str, list[_Part]] = {}

    def of(self, request: ModelRequest) -> Bound:
        parts: dict[_PartKey, _Part] = {}
        repeats: dict[int, int] = {}
        for part in self._parts(table(request.json.get(request.wrapper, request.json))):
            digest = hash(part.encoded)
            repeat = repeats[digest] = repeats.get(digest, 0) + 1
            parts[digest + repeat] = part
        keys, size = frozenset(parts), sum(len(part.encoded) for part in parts.values())

        history, is_guess = 0, False
        if history_id := request.history_id:
            history = self._histories.get(history_id, HISTORY_TOKENS)
            is_guess = history_id not in self._histories
            # The instructions and tools that are sent again are in that history already.
            known = next((each for each in list(self._prompts) if each.id == history_id), _NOTHING)
            new = [
                p
                for key, p in parts.items()
                if p.key in _CONVERSATION_KEYS or key not in known.parts
            ]
            most = history
        else:
            known = self._closest(request.model, parts, size)
            new = [parts[key] for key in keys - known.parts]
            most = known.tokens.prompt
            if known.tokens.output and any(_SEALED_THINKING.search(p.encoded) for p in new):
                most += known.tokens.output  # the server expands it

        if known is not _NOTHING:  # a deferred tool was not counted until a result named it
            loaded = {name for part in new for name in _TOOL_REFERENCE.findall(part.encoded)}
            tools = parts.values() if loaded else ()
            new += [p for p in tools if label(table(p.value).get("name")).encode() in loaded]

        text, sound = sum(len(part.encoded) for part in new), known.sound_tokens
        for part in new:
            for media in media_in(part.value, part.encoded, request.model):
                text -= len(msgspec.json.encode(media.block))
                most += media.tokens
                sound += int(media.tokens * media.sound_part)
                is_guess |= media.is_guess
        most += text + request.added_input + _FRAMING_TOKENS * (known is _NOTHING)
        likely = Tokens(text // 5, 0, known.tokens.prompt)
        cache_hours = max((part.cache_hours for part in parts.values()), default=0)
        outline = _outline(list(parts.values()))
        return Bound(most, likely, keys, size, history, sound, is_guess, cache_hours, outline)

    def remember(self, request: ModelRequest, bound: Bound, answer: Request) -> None:
        sound = answer.details.get("input_audio_tokens", 0)
        facts = bound.parts, bound.size, answer.tokens, sound, answer.id
        self._prompts.append(_Counted(request.model, *facts))
        for name in filter(None, (answer.id, request.kept_as)):
            self._histories[name] = answer.tokens.total
            if len(self._histories) > _REMEMBERED_HISTORIES:
                self._histories.popitem(last=False)

    def _closest(self, model: str, parts: dict[_PartKey, _Part], size: int) -> _Counted:
        known, least = _NOTHING, size
        for earlier in reversed(list(self._prompts)):
            at_best = earlier.tokens.prompt + max(0, size - earlier.size)
            if earlier.model != model or at_best >= least - _NEGLIGIBLE_TOKENS:
                continue
            new = sum(len(parts[key].encoded) for key in parts.keys() - earlier.parts)
            if earlier.tokens.prompt + new < least:
                known, least = earlier, earlier.tokens.prompt + new
        return known

    def _parts(self, body: Json) -> Iterator[_Part]:
        """A request mostly repeats the last one, and comparing is ten times faster than reading."""
        last, found = self._last_parts, {}
        for key, value in body.items():
            items = value if type(value) is list else [value]
            pairs = zip_longest(items, last.get(key, [])[: len(items)])
            found[key] = [
                part if part and part.as_sent == item else _read_part(key, item)
                for item, part in pairs
            ]
        self._last_parts = found
        return chain.from_iterable(found.values())


def _outline(parts: list[_Part]) -> Outline:
    messages = [part for part in parts if part.key in _CONVERSATION_KEYS]
    system = [p for p in parts if p.key in _SYSTEM_KEYS and _UNCACHED not in p.encoded[:100]]
    tools, said, texts = [part for part in parts if part.key in _TOOL_KEYS], [], []
    for part in messages:
        item = table(part.value)
        if (role := item.get("role") or item.get("type")) in (None, "user", "user_input"):
            said.append(part)
        elif role in ("system", "developer", "additional_tools"):
            (tools if role == "additional_tools" else system).append(part)
        else:
            break
    else:
        for part in said:
            content = table(part.value).get("content") or table(part.value).get("parts")
            texts += [part.value, content, *(block.get("text") for block in tables(content))]
    opening, *prefix = (hash(tuple(p.encoded for p in each)) for each in (said, system, tools))
    first_texts = [hash(text.strip()) for text in texts if type(text) is str]
    return Outline(opening, len(messages), prefix[0], prefix[1], first_texts)


def _read_part(key: str, as_sent: object) -> _Part:
    encoded = msgspec.json.encode(value := _without_cache_marks(as_sent))
    with_marks = encoded if value == as_sent else msgspec.json.encode(as_sent)
    cache_hours = max(map(int, _LONG_CACHE.findall(with_marks)), default=0)
    return _Part(as_sent, value, encoded, key, cache_hours)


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
