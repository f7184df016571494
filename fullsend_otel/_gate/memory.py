"""What the gate learns from a run's earlier requests: the size of their input, their conversations,
and what their hosts rejected.
"""

from __future__ import annotations

import math
import re
import string
import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from typing import NamedTuple

from fullsend_otel._apis.base import ModelRequest, Reply, ToolCalls, media_in
from fullsend_otel._core.fields import (
    Json,
    KeyPath,
    LongList,
    as_dict,
    as_dicts,
    as_str,
    drop_oldest,
    last_dicts,
    read_sparingly,
    to_json,
)
from fullsend_otel._core.stop import Stop
from fullsend_otel._core.usage import NO_TOKENS, NO_USAGE, Context, Request, Tokens, Usage
from fullsend_otel._sources.loops import LoopDetector, digest

# --------------------------------------------------------------------------------------------------
# Finds an upper bound on the tokens of a request's input, without a tokenizer.
#
# The parts that an earlier request had are at most what the provider counted for that request.
# Every other byte is taken for a whole token, unless `Bound.by_words` is asked.

# The allowance for a history that the server keeps, and that this run has not seen.
HISTORY_TOKENS = 80_000
# A provider puts tokens around a conversation, which a very short one's bytes would not cover.
_FRAMING_TOKENS = 100
_REMEMBERED_PROMPTS = 64
# An earlier prompt that cannot lower the bound by more than this is not worth comparing.
_NEGLIGIBLE_TOKENS = 100
_REMEMBERED_HISTORIES = 10_000
# Many bytes to a token, as the likely figure is a lower bound.
_LIKELY_BYTES_TO_A_TOKEN = 5
# The bytes of ordinary words in any script. Digits, capitals and punctuation are not among them,
# as data such as base64 is made of those and comes near a token for each byte.
_WORD_BYTES = f"{string.ascii_lowercase} ".encode() + bytes(range(128, 256))
_WORD_BYTES_TO_A_TOKEN = 2
# A short text is more often dense, so this many of them are still a token each.
_DENSE_WORD_BYTES = 2000
_ENCRYPTED_THINKING = re.compile(
    rb'"(?:signature|encrypted_content|thought_?[sS]ignature|redacted_thinking)"'
)
_TOOL_REFERENCE = re.compile(rb'"tool_name": ?"([^"]+)"')
_LONG_CACHE = re.compile(rb'"ttl":\s*"(1|12)h"')
_CONVERSATION_KEYS = ("messages", "input", "contents")
_SYSTEM_KEYS = ("system", "instructions", "systemInstruction", "system_instruction")
_TOOL_KEYS = ("tools", "toolConfig")
# A part takes some 400 bytes of memory. So only this many items of a list are a part each, and the
# rest are joined in groups of that many bytes.
_SINGLE_ITEMS = dict.fromkeys((*_CONVERSATION_KEYS, *_SYSTEM_KEYS, *_TOOL_KEYS), 2000)
_SINGLE_ITEMS_ELSEWHERE = 8
_GROUP_BYTES = 2048
_NOT_KEPT = object()
# A subagent's task is among its first few messages.
_SEARCHED_MESSAGES = 100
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
    """The most tokens that a request's input can be, and what else was learnt in finding that."""

    most_tokens: int
    # A low estimate, which is booked if the reply never gives its usage.
    likely: Tokens
    parts: frozenset[_PartKey]
    # The bytes of those parts.
    size: int
    # How much of `most_tokens` is history that the server keeps, and how much is audio.
    history_tokens: int
    sound_tokens: int
    # `most_tokens` includes an allowance for something whose size is not known.
    is_guess: bool
    # The longest that the request asks to be cached for, if that is an hour or more.
    cache_hours: int
    outline: Outline
    # The parts that no earlier count covers.
    new_parts: list[_Part]
    # The allowance for all the encrypted thinking in it, counted earlier or not.
    thinking_tokens: int
    last_message: _PartKey

    @property
    def earlier_tokens(self) -> int:
        """The tokens that an earlier request had too, and that may be in the cache."""
        return self.history_tokens or self.likely.cache_read

    def by_words(self, model: str) -> int:
        """Return a bound below `most_tokens` that counts words at two bytes to a token.

        Only very dense text has more tokens than this.
        """
        word_bytes = _measure(self.new_parts, model, _word_bytes).text_bytes
        discounted = max(0, word_bytes - _DENSE_WORD_BYTES)
        return self.most_tokens - discounted + math.ceil(discounted / _WORD_BYTES_TO_A_TOKEN)


class _Part(NamedTuple):
    """One top-level value of a request's body, or one or a few items of a list there."""

    as_sent: object
    # Without its cache marks, decoded and as JSON.
    kept: object
    encoded: bytes
    # The body's top-level key that it is under.
    key: str
    cache_hours: int
    has_encrypted_thinking: bool
    items: int = 1

    @property
    def value(self) -> object:
        """The part without its cache marks. That of a group is a list."""
        return read_sparingly(self.encoded) if self.kept is _NOT_KEPT else self.kept


class _CountedPrompt(NamedTuple):
    """An earlier request's parts, with the tokens that the provider counted for it."""

    model: str = ""
    parts: frozenset[_PartKey] = frozenset()
    # Its bytes, plus the allowance for its encrypted thinking.
    size: int = 0
    tokens: Tokens = NO_TOKENS
    sound_tokens: int = 0
    reply_id: str = ""


_NO_PROMPT = _CountedPrompt()


class _NewInput(NamedTuple):
    """The size of the parts of a request that no earlier count covers."""

    text_bytes: int
    media_tokens: int
    # How many of `media_tokens` are audio.
    sound_tokens: int
    # The size of some of the media is not known.
    is_guess: bool


class InputBounds:
    """Bounds the input of a run's requests, using the provider's counts for earlier ones."""

    def __init__(self) -> None:
        self._prompts: deque[_CountedPrompt] = deque(maxlen=_REMEMBERED_PROMPTS)
        # The tokens of each history that the server keeps, by its id.
        self._histories: OrderedDict[str, int] = OrderedDict()
        # The most output of a reply, by the message that its request ended with.
        self._outputs: OrderedDict[_PartKey, int] = OrderedDict()
        self._last_parts: dict[str, list[_Part]] = {}

    def of(self, request: ModelRequest) -> Bound:
        """Return the bound on a request's input: what was counted earlier, plus what is new."""
        body = as_dict(request.json.get(request.wrapper, request.json))
        parts = _by_key(self._parts(body))
        keys = frozenset(parts)
        size = sum(len(part.encoded) for part in parts.values())
        messages = [key for key, part in parts.items() if part.key in _CONVERSATION_KEYS]
        thinking = self._thinking_in(messages, parts)

        if history_id := request.history_id:
            history_tokens = self._histories.get(history_id, HISTORY_TOKENS)
            history_is_guess = history_id not in self._histories
            earlier = self._answered_by(history_id)
            new_parts = _beyond_history(parts, earlier)
            counted_tokens = history_tokens
        else:
            history_tokens = 0
            history_is_guess = False
            earlier = self._closest(request.model, parts, size, thinking)
            new_keys = keys - earlier.parts
            new_parts = [parts[key] for key in new_keys]
            new_thinking = sum(thinking.get(key, 0) for key in new_keys)
            if any(part.has_encrypted_thinking for part in new_parts):
                # The client may have changed the message that this thinking followed.
                new_thinking = max(new_thinking, earlier.tokens.output)
            counted_tokens = earlier.tokens.prompt + new_thinking

        if earlier is _NO_PROMPT:
            framing_tokens = _FRAMING_TOKENS
        else:
            framing_tokens = 0  # The earlier count includes them.
            new_parts += _tools_loaded_by(new_parts, parts)

        new = _measure(new_parts, request.model)
        new_tokens = new.text_bytes + new.media_tokens  # Each byte is taken for a token.
        return Bound(
            most_tokens=counted_tokens + new_tokens + request.added_input + framing_tokens,
            likely=Tokens(
                input=new.text_bytes // _LIKELY_BYTES_TO_A_TOKEN, cache_read=earlier.tokens.prompt
            ),
            parts=keys,
            size=size,
            history_tokens=history_tokens,
            sound_tokens=earlier.sound_tokens + new.sound_tokens,
            is_guess=history_is_guess or new.is_guess,
            cache_hours=max((part.cache_hours for part in parts.values()), default=0),
            outline=_outline(list(parts.values())),
            new_parts=new_parts,
            thinking_tokens=sum(thinking.values()),
            last_message=messages[-1] if messages else 0,
        )

    def remember(self, request: ModelRequest, bound: Bound, answer: Request) -> None:
        """Keep the provider's count for a request, to tighten the bounds of later ones."""
        self._prompts.append(
            _CountedPrompt(
                model=request.model,
                parts=bound.parts,
                size=bound.size + bound.thinking_tokens,
                tokens=answer.tokens,
                sound_tokens=answer.details.get("input_audio_tokens", 0),
                reply_id=answer.id,
            )
        )
        for name in filter(None, (answer.id, request.kept_as)):
            self._histories[name] = answer.tokens.total
        drop_oldest(self._histories, _REMEMBERED_HISTORIES)
        longest = max(self._outputs.get(bound.last_message, 0), answer.tokens.output)
        self._outputs[bound.last_message] = longest
        drop_oldest(self._outputs, _REMEMBERED_HISTORIES)

    def _thinking_in(
        self, messages: list[_PartKey], parts: dict[_PartKey, _Part]
    ) -> dict[_PartKey, int]:
        """Return the allowance for each message's encrypted thinking: all the output of its reply.

        The server expands such thinking to its full length, however few bytes stand for it.
        """
        allowances = {}
        output = 0
        for key in messages:
            if output and parts[key].has_encrypted_thinking:
                allowances[key] = output
                output = 0
            output = self._outputs.get(key, output)
        return allowances

    def _answered_by(self, reply_id: str) -> _CountedPrompt:
        """Return the earlier prompt whose reply had this id, or `_NO_PROMPT`."""
        return next((each for each in list(self._prompts) if each.reply_id == reply_id), _NO_PROMPT)

    def _closest(
        self, model: str, parts: dict[_PartKey, _Part], size: int, thinking: dict[_PartKey, int]
    ) -> _CountedPrompt:
        """Return the earlier prompt that gives the lowest bound for `parts`, or `_NO_PROMPT`."""
        closest = _NO_PROMPT
        size += sum(thinking.values())
        lowest_bound = size
        for earlier in reversed(list(self._prompts)):
            at_best = earlier.tokens.prompt + max(0, size - earlier.size)
            if earlier.model != model or at_best >= lowest_bound - _NEGLIGIBLE_TOKENS:
                continue
            new_keys = parts.keys() - earlier.parts
            new_tokens = sum(len(parts[key].encoded) + thinking.get(key, 0) for key in new_keys)
            if earlier.tokens.prompt + new_tokens < lowest_bound:
                closest = earlier
                lowest_bound = earlier.tokens.prompt + new_tokens
        return closest

    def _parts(self, body: Json) -> Iterator[_Part]:
        """Split a body into its parts, reusing those that the last request had in the same place.

        A request mostly repeats the last one, and comparing is ten times faster than reading.
        """
        last = self._last_parts
        found = {}
        for key, value in body.items():
            items = iter(value if type(value) in (list, LongList) else [value])
            singles = islice(items, _SINGLE_ITEMS.get(key, _SINGLE_ITEMS_ELSEWHERE))
            if type(value) is LongList:
                found[key] = [_only_text(_read_part(key, item)) for item in singles]
            else:
                pairs = zip(singles, chain(last.get(key, []), repeat(None)), strict=False)
                found[key] = [
                    part if part and part.as_sent == item else _read_part(key, item)
                    for item, part in pairs
                ]
            found[key] += _groups(key, items)
        self._last_parts = found
        return chain.from_iterable(found.values())


def _by_key(parts: Iterator[_Part]) -> dict[_PartKey, _Part]:
    """Key the parts by their content, so that a part that comes twice has two keys."""
    keyed: dict[_PartKey, _Part] = {}
    repeats: dict[int, int] = {}
    for part in parts:
        digest = hash(part.encoded)
        times = repeats[digest] = repeats.get(digest, 0) + 1
        keyed[digest + times] = part
    return keyed


def _beyond_history(parts: dict[_PartKey, _Part], earlier: _CountedPrompt) -> list[_Part]:
    """Return the parts that add to a history that the server keeps.

    Every message does. The instructions and tools that are sent again are in the history already.
    """
    return [
        part
        for key, part in parts.items()
        if part.key in _CONVERSATION_KEYS or key not in earlier.parts
    ]


def _tools_loaded_by(new_parts: list[_Part], parts: dict[_PartKey, _Part]) -> list[_Part]:
    """Return the definitions of the deferred tools that the new parts name.

    The provider does not count such a tool until a result names it, so an earlier count lacks it.
    """
    names = {name for part in new_parts for name in _TOOL_REFERENCE.findall(part.encoded)}
    if not names:
        return []
    return [part for part in parts.values() if not names.isdisjoint(_names_in(part))]


def _names_in(part: _Part) -> Iterator[bytes]:
    value = part.value
    return (as_str(each.get("name")).encode() for each in as_dicts(value) or [as_dict(value)])


def _word_bytes(text: bytes) -> int:
    return len(text) - len(text.translate(None, _WORD_BYTES))


def _measure(parts: list[_Part], model: str, size_of: Callable[[bytes], int] = len) -> _NewInput:
    """Measure the parts: their text by `size_of`, and their images, audio and files in tokens."""
    text_bytes = sum(size_of(part.encoded) for part in parts)
    media_tokens = sound_tokens = 0
    is_guess = False
    for part in parts:
        for media in media_in(part.value, part.encoded, model):
            text_bytes -= size_of(to_json(media.block))
            media_tokens += media.tokens
            sound_tokens += int(media.tokens * media.sound_part)
            is_guess |= media.is_guess
    return _NewInput(text_bytes, media_tokens, sound_tokens, is_guess)


def _outline(parts: list[_Part]) -> Outline:
    """Sort a request's parts into its opening, system prompt and tools, and hash each."""
    messages = [part for part in parts if part.key in _CONVERSATION_KEYS]
    system = [p for p in parts if p.key in _SYSTEM_KEYS and _UNCACHED not in p.encoded[:100]]
    tools = [part for part in parts if part.key in _TOOL_KEYS]
    opening = []
    has_reply = False
    for part in messages:
        item = as_dict(part.value)
        role = item.get("role") or item.get("type")
        if role in (None, "user", "user_input"):
            opening.append(part)
        elif role in ("system", "developer"):
            system.append(part)
        elif role == "additional_tools":
            tools.append(part)
        else:
            has_reply = True
            break
    return Outline(
        opening=_hash_of(opening),
        messages=sum(part.items for part in messages),
        system=_hash_of(system),
        tools=_hash_of(tools),
        first_texts=[] if has_reply else _text_hashes(opening),
    )


def _hash_of(parts: list[_Part]) -> int:
    return hash(tuple(part.encoded for part in parts))


def _text_hashes(messages: list[_Part]) -> list[int]:
    """Hash each text in the messages, be it a whole message, its content or one of its blocks."""
    hashes = []
    for part in messages[:_SEARCHED_MESSAGES]:
        value = part.value
        content = as_dict(value).get("content") or as_dict(value).get("parts")
        texts = (value, content, *(block.get("text") for block in last_dicts(content)))
        hashes += [hash(text.strip()) for text in texts if type(text) is str]
    return hashes


def _groups(key: str, items: Iterable[object]) -> Iterator[_Part]:
    """Join a list's items in parts of `_GROUP_BYTES` or a little more."""
    group: list[object] = []
    size = 0
    for item in items:
        group.append(item)
        size += len(to_json(_without_cache_marks(item))) + 1
        if size >= _GROUP_BYTES:
            yield _only_text(_read_part(key, group), len(group))
            group, size = [], 0
    if group:
        yield _only_text(_read_part(key, group), len(group))


def _only_text(part: _Part, items: int = 1) -> _Part:
    """Return a part without its decoded values, which may take many times the memory."""
    return part._replace(as_sent=_NOT_KEPT, kept=_NOT_KEPT, items=items)


def _read_part(key: str, as_sent: object) -> _Part:
    value = _without_cache_marks(as_sent)
    encoded = to_json(value)
    with_marks = encoded if value == as_sent else to_json(as_sent)
    cache_hours = max(map(int, _LONG_CACHE.findall(with_marks)), default=0)
    may_be_a_reply = key in _CONVERSATION_KEYS and as_dict(value).get("role") != "user"
    has_thinking = may_be_a_reply and bool(_ENCRYPTED_THINKING.search(encoded))
    return _Part(as_sent, value, encoded, key, cache_hours, has_thinking)


def _without_cache_marks(part: object) -> object:
    """Return a part without its `cache_control` marks, so that it compares equal next time.

    Clients move these marks with every request, and write a marked text as a list.
    """
    if type(part) is list:
        return list(map(_without_cache_marks, part))
    if type(part) is not dict:
        return part
    if "cache_control" in part:
        part = {key: value for key, value in part.items() if key != "cache_control"}
    if type(content := part.get("content")) is list:
        content = list(map(_without_cache_marks, content))
        only = as_dict(content[0]) if len(content) == 1 else {}
        return part | {"content": only["text"] if only.keys() == {"type", "text"} else content}
    return part


# --------------------------------------------------------------------------------------------------
# Follows the conversations that pass the gate: which are at work, and what they have used.

_RECENT_REPLIES = 8
_REMEMBERED = 32
_REMEMBERED_TASKS = 2000
# The header that marks a subagent's request, and the one that has its id.
_SUBAGENT_HEADERS = {
    "x-claude-code-agent-id": "x-claude-code-agent-id",
    "x-openai-subagent": "thread-id",
    "x-opencode-parent-session-id": "x-opencode-session-id",
}


@dataclass(eq=False)
class Conversation:
    """What is known of the main agent's or a subagent's conversation, as of its last reply."""

    # Its last reply called tools or was cut short, so another request is due.
    at_work: bool = False
    # What a last request would have to be allowed, and what it would likely use.
    last_most: Usage = NO_USAGE
    last_likely: Usage = NO_USAGE
    # What its last request would have used with nothing in the cache.
    step: Usage = NO_USAGE
    # It gets no further request.
    is_over: bool = False
    reply_id: str = ""
    # A checksum of the tool calls in its last reply, or 0 if there were none.
    calls_crc: int = 0
    # The history id and number of messages of the last request whose tool results were noted.
    # They tell a new request from one that is sent again.
    answered: tuple[str, int] = ("", 0)


class Conversations:
    """The conversations of one iteration, and how far their wrap-up has come."""

    def __init__(self) -> None:
        # Set once too little is left for more work.
        self.stop: Stop | None = None
        self.main_has_answered = False
        # The requests with no note past `max_plan_percent`: by conversation at work, or else None.
        self.past_the_plan: Counter[Conversation | None] = Counter()
        self.cache_is_missed = False
        self.loop_detector = LoopDetector()
        # For each recent reply: its output, and the tokens by which its input had grown.
        self.recent: deque[tuple[int, int]] = deque(maxlen=_RECENT_REPLIES)
        self._tool_calls = ToolCalls()
        # The type of subagent that each task was given to, by the hash of the task's text.
        self._tasks: dict[int, str] = {}
        # Oldest first.
        self._by_opening: dict[int, Conversation] = {}
        self._last_messages: deque[_PartKey] = deque(maxlen=_REMEMBERED)
        self._lock = threading.Lock()

    def of(self, request: ModelRequest, bound: Bound) -> Conversation:
        """Return the conversation that a request belongs to, starting one if need be."""
        with self._lock:
            known = self._by_opening
            if request.history_id:
                for each in known.values():
                    if each.reply_id == request.history_id:
                        return each
            if len(known) >= _REMEMBERED and bound.outline.opening not in known:
                # Forget the oldest idle one, or else the oldest after the main agent's.
                idle = (key for key, each in known.items() if not each.at_work)
                del known[next(idle, list(known)[1])]
            return known.setdefault(bound.outline.opening, Conversation())

    def go_on(self) -> None:
        """Forget the wrap-up, so that each conversation may work and be wrapped up again."""
        with self._lock:
            self.stop = None
            self.main_has_answered = False
            for conversation in self._by_opening.values():
                conversation.is_over = False

    def note_calls(self, reply: Reply) -> None:
        """Take the tool calls and subagent tasks that a reply has shown so far out of it.

        They are noted as they come, since a subagent may start before the reply that calls for it
        has ended.
        """
        with self._lock:
            for call in reply.tool_names.items():
                self._tool_calls.called(*call)
            self._tasks |= reply.tasks
            drop_oldest(self._tasks, _REMEMBERED_TASKS)
        reply.tool_names, reply.tasks = {}, {}

    def context_of(self, request: ModelRequest, bound: Bound) -> Context:
        """Return where a request stands in its conversation, and which subagent made it."""
        outline, headers = bound.outline, request.headers
        named = (headers.get(own) for sign, own in _SUBAGENT_HEADERS.items() if sign in headers)
        subagent_id = as_str(next(named, ""))
        task_types = filter(None, map(self._tasks.get, outline.first_texts))
        with self._lock:
            shared = (each for each in reversed(self._last_messages) if each in bound.parts)
            earlier_message = next((each for each in shared if each != bound.last_message), 0)
            self._last_messages.append(bound.last_message)
        return Context(
            conversation=request.kept_as or f"{subagent_id} {outline.opening}",
            subagent_id=subagent_id,
            subagent_type=next(task_types, ""),
            results=tuple(self._tool_calls.sized(*result) for result in request.tool_results),
            follows=request.history_id,
            messages=outline.messages,
            system=outline.system,
            tools=outline.tools,
            last_message=bound.last_message,
            earlier_message=earlier_message,
        )

    def at_work(self) -> list[Conversation]:
        """Return the conversations from which another request is due.

        The main agent's comes first, as it waits for its subagents.
        """
        with self._lock:
            return [each for each in self._by_opening.values() if each.at_work]

    def note_results(self, conversation: Conversation, request: ModelRequest, bound: Bound) -> None:
        """Give a request's tool results, with the calls that they answer, to the loop detector."""
        position = request.history_id, bound.outline.messages
        if request.tool_results and conversation.calls_crc and position != conversation.answered:
            conversation.answered = position
            self.loop_detector.add(
                conversation,
                conversation.calls_crc,
                _digest_of_results(request),
            )

    def note_reply(self, conversation: Conversation, request: ModelRequest, reply: Reply) -> None:
        """Note a reply's id and tool calls, and whether its conversation goes on."""
        conversation.at_work = bool(reply.calls_crc) or reply.stopped_at_limit
        conversation.reply_id = request.kept_as or reply.id
        conversation.calls_crc = reply.calls_crc

    def note_usage(self, bound: Bound, tokens: Tokens) -> None:
        """Note a reply's length, how much its input had grown, and whether it missed the cache."""
        earlier = bound.earlier_tokens
        growth = max(0, tokens.prompt - earlier) if earlier else 0
        self.recent.append((tokens.output, growth))
        if earlier:
            self.cache_is_missed = tokens.cache_read < earlier / 2


def _digest_of_results(request: ModelRequest) -> int:
    results = [result for _, result in request.tool_results]
    try:
        return digest(results)
    except TypeError:  # Some of it was left as text.
        return hash(to_json(results))


# --------------------------------------------------------------------------------------------------
# What the gate has learnt from a run's earlier requests.


_REMEMBERED_ENDPOINTS = 1000
# A part of a path that has a digit and is no version.
_ID_IN_PATH = re.compile(r"/(?!v\d)[^/\d]*\d[^/]*")
_PROVIDERS_PATH = re.compile(
    r"/(chat/completions|v1/(messages|responses|completions|embeddings))/?$"
)


class Endpoints:
    """Learns from their replies which endpoints of unknown hosts serve a model."""

    def __init__(self) -> None:
        self._serves_a_model: dict[tuple[str, str], bool] = {}
        self._lock = threading.Lock()

    def has_no_model(self, request: ModelRequest) -> bool:
        """Return whether the request's endpoint has answered, and never as a model does."""
        return request.is_doubtful and self._serves_a_model.get(_endpoint(request)) is False

    def needs_no_hold(self, request: ModelRequest) -> bool:
        """Return whether the request may go unheld, as one to a provider's path never may."""
        return self.has_no_model(request) and not _has_providers_path(request)

    def note_reply(self, request: ModelRequest, status: int, reply: Reply) -> None:
        """Learn from a reply whether its endpoint serves a model. A yes is final."""
        # On a provider's own path, a model API whose usage is missing is the likelier cause.
        is_from_a_model = reply.is_from_a_model or (status == 200 and _has_providers_path(request))
        with self._lock:
            earlier = self._serves_a_model.pop(_endpoint(request), False)
            self._serves_a_model[_endpoint(request)] = earlier or is_from_a_model
            drop_oldest(self._serves_a_model, _REMEMBERED_ENDPOINTS)


def _has_providers_path(request: ModelRequest) -> bool:
    return bool(_PROVIDERS_PATH.search(request.url.path))


def _endpoint(request: ModelRequest) -> tuple[str, str]:
    return request.url.netloc, _ID_IN_PATH.sub("/*", request.url.path)


@dataclass
class Memory:
    """The sizes, prices and rejections seen so far, which all of a run's requests share."""

    bounds: InputBounds = field(default_factory=InputBounds)
    conversations: Conversations = field(default_factory=Conversations)
    endpoints: Endpoints = field(default_factory=Endpoints)
    # In output tokens.
    longest_reply: int = 0
    # The most dollars and tokens that were left at any request. They stand for the cap, whether
    # that is the run's own, an outer run's or a shared budget's.
    cap_usd: float = 0.0
    cap_tokens: float = 0.0
    # By the name that was asked for: the model that last answered, and how far above the listed
    # price its stated cost has been.
    answered_by: dict[str, str] = field(default_factory=dict)
    markups: dict[str, float] = field(default_factory=dict)
    # The names that were billed so far above the user's own price that it says nothing of them.
    mispriced: set[str] = field(default_factory=set)
    # The edits that were rejected: by which host, for which model or for any, and at which key.
    rejected: set[tuple[str, str, KeyPath]] = field(default_factory=set)
