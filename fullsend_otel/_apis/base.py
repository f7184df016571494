"""What all model APIs share: a request and a reply in common terms, the `ModelApi` base class, and
the reader of a reply's bytes.
"""

from __future__ import annotations

import base64
import io
import logging
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import SplitResult

import msgspec

from fullsend_otel._core.explain import NOTE
from fullsend_otel._core.fields import (
    LENIENT,
    Json,
    KeyPath,
    LongList,
    MoreText,
    as_count,
    as_dict,
    as_dicts,
    as_list,
    as_str,
    as_usd,
    drop_oldest,
    last_dicts,
    read_json,
    value_at,
)
from fullsend_otel._core.usage import Request

# --------------------------------------------------------------------------------------------------
# What may be kept of a tool's call and its result: names and sizes.

_TYPE_KEYS = ("subagent_type", "agent_type", "agent_name", "agent")
_REMEMBERED_CALLS = 1000


def subagent_type(tool: str, arguments: object) -> str:
    """Return the type of the subagent that a tool call starts, or else the tool's name.

    A model writes the type, so anything like a sentence is left out.
    """
    names = (*(as_str(as_dict(arguments).get(key)) for key in _TYPE_KEYS), tool)
    return next((name for name in names if re.fullmatch(r"[\w.:-]{1,60}", name)), "")


def _text_bytes(content: object) -> int:
    """Return the UTF-8 size of all strings in a JSON value. Any other scalar counts as one byte."""
    size = 0
    values = [content]
    for value in values:  # The list grows as it is walked, so deep nesting needs no recursion.
        if type(value) is str:
            size += len(value if value.isascii() else value.encode(errors="replace"))
        elif type(value) is list:
            values += value
        elif type(value) is dict:
            values += value.values()
        elif type(value) is LongList:
            size += len(value.text)
        else:
            size += 1
    return size


class ToolCalls:
    """Matches tool results to their calls, and keeps each one's tool name and size."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._waiting: dict[str, list[tuple[str, int]]] = {}

    def called(self, call_id: object, name: object) -> None:
        """Remember the tool's name, for when the call's result comes."""
        self._names[as_str(call_id)] = as_str(name)
        drop_oldest(self._names, _REMEMBERED_CALLS)

    def sized(self, call_id: object, content: object) -> tuple[str, int]:
        """Return the tool's name and the bytes of a call's result."""
        return self._names.get(as_str(call_id)) or "a tool", _text_bytes(content)

    def returned(self, call_id: object, content: object, conversation: str = "") -> None:
        """Keep a result's tool name and size for the conversation's next request."""
        waiting = self._waiting.setdefault(conversation, [])
        if len(waiting) < _REMEMBERED_CALLS:
            waiting.append(self.sized(call_id, content))

    def take(self, conversation: str = "") -> tuple[tuple[str, int], ...]:
        """Return and forget the results that the conversation's next request is first to carry."""
        return tuple(self._waiting.pop(conversation, ()))


# --------------------------------------------------------------------------------------------------
# A request to any model API: what its cost depends on, and where it may be edited.

# The provider's own instructions on how to call tools or to keep to a schema.
TOOL_PROMPT_TOKENS = 1000
# A reply with less room than this is not worth its input.
_LEAST_OUTPUT = 256
LEAST_THINKING = 1024
# The most models, or tools on the server, that a request may name. Providers take far fewer.
MAX_CHOICES = 1000
# The most that a model writes. A higher limit would be an error.
_MAX_OUTPUT = {
    r"gpt-5.*-chat|gpt-4o(?!-2024-05)|chatgpt": 16_384,
    r"gpt-5-pro": 272_000,
    r"gpt-[5-9]": 128_000,
    r"gpt-4\.1|gemini.*image": 32_768,
    r"gpt-?[34]|claude-3-(haiku|opus|sonnet)": 4096,
    r"^o\d": 100_000,
    r"gemini-(1|2\.0)": 8192,
    r"gemini": 65_536,
    r"nova-(micro|lite|pro)": 10_000,
}
# For other models that varies by version and host. This is the highest limit that most accept.
_ACCEPTED_LIMIT = {
    r"claude-3[.-]5|command-?r|jamba|titan": 4096,
    r"claude.*[4-9]": 32_000,
    r"meta\.llama|llama-?4|qwen\.qwen3-32|gemma|command-a|nova-premier": 8000,
    r"": 16_384,
}


class ServerTool(NamedTuple):
    """A tool that the provider runs while it answers, and the allowance for each use of it."""

    # The input tokens that one use adds.
    tokens: int
    # How many uses are held where the money allows.
    uses: int
    # The price list's names for the fees of which a use may cost one.
    fees: tuple[str, ...] = ()
    # Where the API takes a limit on its uses.
    limit_key: KeyPath = ()
    # After each use the whole conversation is paid for again, with the results so far.
    rereads: bool = False
    # What is written for each use outside the output limit, and by which other model, if any.
    output: int = 0
    model: str = ""


class Counting(NamedTuple):
    """The provider's endpoint that counts a request's input."""

    path: str
    # The keys of the request that it takes, and the key of its answer.
    keys: tuple[str, ...]
    result_key: str = "input_tokens"
    covers_history: bool = False


class ModelRequest(msgspec.Struct):
    """A request to a model API, in terms that all APIs share.

    The gate makes it from what was sent, and the API's `read_request` fills in the rest.
    """

    url: SplitResult
    # With lower-case names.
    headers: Mapping[str, str]
    body: bytes
    json: Json
    model: str
    # The address up to the API's own path. The price list knows providers by it.
    base_url: str
    streams: bool = False
    # No byte may change, as in a request that is signed or compressed.
    read_only: bool = False
    # It is `read_only`, but for the wrap-up note.
    takes_a_note: bool = False

    # The input. Where the API wraps the request, `wrapper` is the key that holds it.
    wrapper: str = ""
    # Tokens that the provider adds, such as its own prompts.
    added_input: int = 0
    # The id of what the server keeps and puts before the input.
    history_id: str = ""
    # The id under which the server will keep the conversation, if the request names one.
    kept_as: str = ""
    counting: Counting | None = None

    # The output. Each limit that is set, and where one may be added if none is.
    limits: dict[KeyPath, int] = msgspec.field(default_factory=dict)
    new_limit_key: KeyPath = ()
    # The most that it writes with no limit, if that is not the model's own most.
    default_limit: int | None = None
    least_output: int = _LEAST_OUTPUT
    # Its client ends its work at a reply that is cut short, so a share of what is left will not do.
    needs_whole_reply: bool = False
    # Budgets for thinking, which must stay under the limit.
    thinking: dict[KeyPath, int] = msgspec.field(default_factory=dict)
    answers: int = 1
    # An allowance for output that the limit does not cover.
    unlimited_output: int = 0
    # The price list's names for dearer kinds of output that it asks for.
    output_kinds: tuple[str, ...] = ()

    # It offers tools that its client runs, and leaves the choice to the model.
    offers_tools: bool = False
    # What those tools have returned since the last reply, each after the id of its call.
    tool_results: list[tuple[object, object]] = msgspec.field(default_factory=list)
    # The edits that would each add the wrap-up note, the best first.
    notes: list[tuple[KeyPath, object]] = msgspec.field(default_factory=list)

    # The price.
    tier: str = ""
    speed: str = ""
    # Other models that may answer instead, and those that may be paid to answer after it.
    alternatives: list[str] = msgspec.field(default_factory=list)
    fallbacks: list[str] = msgspec.field(default_factory=list)
    # From this much input the server first has the model write a summary.
    compacts_from: int = 0
    tools: list[ServerTool] = msgspec.field(default_factory=list)
    # Fees that are due whatever the reply says, by the price list's names.
    fees: dict[str, int] = msgspec.field(default_factory=dict)
    # How far the host's price may be above the listed one.
    markup: float = 1.0

    # The reply. A stream gives its usage only if this key is set to true.
    usage_key: KeyPath = ()
    # The client may fail on the event that this adds.
    hides_usage: bool = True
    # The provider finishes a stream that nobody reads.
    runs_on: bool = False
    # Nothing is known of this endpoint.
    unknown: bool = False
    # Only its body is like a model request's: its host is not known to serve models.
    is_doubtful: bool = False

    def read_limits(self, *keys: KeyPath, may_add: bool = True) -> None:
        """Note the output limits that the body sets at these keys.

        If it sets none, a limit may be added at the first key, unless `may_add` is false.
        """
        values = {key: value_at(self.json, key) for key in keys}
        self.limits |= {key: as_count(value) for key, value in values.items() if as_count(value)}
        # Hosts differ on what 0 means, so it is left as it is.
        self.new_limit_key = keys[0] if may_add and 0 not in values.values() else ()

    def read_thinking(self, *keys: KeyPath) -> None:
        """Note the thinking budgets at these keys, which raise the least useful output limit."""
        self.thinking |= {key: n for key in keys if (n := as_count(value_at(self.json, key)))}
        self.least_output = _LEAST_OUTPUT
        if self.thinking:
            self.least_output += LEAST_THINKING

    def add_note_to(self, key: KeyPath, item: object) -> None:
        """Plan the wrap-up note as `item` at the end of the list at `key`, if there is a list."""
        items = value_at(self.json, key)
        if type(items) in (list, LongList):
            self.notes.append(((*key, len(as_list(items))), item))

    def add_note_within(self, key: KeyPath) -> None:
        """Plan the wrap-up note at the end of the text at `key`, or of the last block there."""
        if content := as_list(value_at(self.json, key)):
            key = (*key, len(content) - 1, "text")
        if type(value_at(self.json, key)) is str:
            self.notes.append((key, MoreText(f"\n\n{NOTE}")))

    def add_server_tool(self, tool: ServerTool) -> None:
        """Note one of any number of tools on the server. Raises `ValueError` for too many."""
        if len(self.tools) >= MAX_CHOICES:
            raise ValueError("it has too many tools on the server")
        self.tools.append(tool)

    def own_limit(self, key: KeyPath, otherwise: int) -> int:
        """Return the positive number that the body has at `key`, or else `otherwise`."""
        return as_count(value_at(self.json, key)) or otherwise

    @property
    def known_max_output(self) -> int | None:
        """The most output tokens, by the request's limit or else its API's or model's, if known."""
        if self.limits or self.default_limit is not None:
            return max(self.limits.values(), default=self.default_limit)
        return self._by_model(_MAX_OUTPUT)

    @property
    def highest_limit(self) -> int:
        """The highest output limit that may be written into the request."""
        known = self.known_max_output
        if known is not None:
            return known
        return self._by_model(_ACCEPTED_LIMIT) or 0

    def _by_model(self, sizes: Mapping[str, int]) -> int | None:
        name = self.model.lower().rpartition("/")[2]
        return next((size for known, size in sizes.items() if re.search(known, name)), None)


def since_last_reply(items: object, is_the_models: Callable[[Json], object]) -> list[Json]:
    """Return the items that the client has added to a conversation since the model's last one."""
    added = takewhile(lambda item: not is_the_models(item), reversed(last_dicts(items)))
    return list(added)[::-1]


# --------------------------------------------------------------------------------------------------
# The most tokens that the images, files and stored items in a request are taken to be.
#
# Their bytes say little. Each API spells them its own way and gateways mix the spellings, so a
# block is known by the words in its type or key.

IMAGE_TOKENS = 12_000
PAGE_TOKENS = 5000
# For a file that is only named, or whose pages cannot be counted.
FILE_TOKENS = 40_000
STORED_ITEM_TOKENS = 5000
# Sound is 32 tokens a second and video about 300, so this covers all but the lowest bit rates.
_RECORDING_BYTES_PER_TOKEN = 20
_LEAST_RECORDING_TOKENS = 4000
# This model charges for an image in many more of its cheap tokens.
_SMALL_MODEL = "gpt-4o-mini"
_SMALL_MODELS_IMAGE_TOKENS = 50_000

_KIND = re.compile(
    r"(input_|computer_)?(image|screenshot|document|file|audio|video)(_url)?|(inline|file)_?[dD]ata"
)
_WORDS = (b"image", b"screenshot", b'"document', b'file"', b"audio", b"video", b'ata":{')
# What a tool declares, is called with or returns as JSON is only text, whatever its keys are.
_TEXT_KEYS = {"input_schema", "inputSchema", "parameters", "parametersJsonSchema", "input", "args"}
_TEXT_KEYS |= {"json", "response"}
_SOURCE_KEYS = re.compile(r"data|bytes|ur[il]|\w+_(data|ur[il]|id)|file(Uri|Id)")
_FORMAT_KEYS = re.compile(r"format|(mime|media)_?[tT]ype")
_TEXT_FORMATS = re.compile(r"text/|json|\b(txt|md|csv|html)\b")


class Media(NamedTuple):
    """An image, file, recording or stored item in a request, and its allowance of tokens."""

    block: Json
    tokens: int
    # Nothing in the request shows its size.
    is_guess: bool = False
    # How much of it may be charged at the rate for sound.
    sound_part: float = 0.0


def media_in(part: object, encoded: bytes, model: str) -> Iterator[Media]:
    """Yield the media in one part of a request.

    `encoded` is that part as JSON. It shows quickly that most parts have none.
    """
    if b'"id"' in encoded:
        for item in as_dicts(part) or [as_dict(part)]:
            if item.keys() - {"type", "status"} == {"id"}:  # the server puts its own item there
                yield Media(item, STORED_ITEM_TOKENS, is_guess=True)
    if any(word in encoded for word in _WORDS):
        yield from _search(part, model)


def _search(value: object, model: str) -> Iterator[Media]:
    block = as_dict(value)
    kinds = [as_str(block.get("type")), *(key for key in block if type(block[key]) is dict)]
    kind = next(filter(_KIND.fullmatch, kinds), "")
    texts = dict(_texts(block)) if kind else {}
    if sources := [text for key, text in texts.items() if _SOURCE_KEYS.fullmatch(key)]:
        source = max(sources, key=len)
        named = [text for key, text in texts.items() if _FORMAT_KEYS.fullmatch(key)]
        header = source[:100].partition(",")[0] if source.startswith("data:") else ""
        is_inline = header or source in (texts.get("data"), texts.get("bytes"))
        data = source.removeprefix(f"{header},") if is_inline or len(source) > 2000 else ""
        yield _sized(block, " ".join([kind, header, *named]).lower(), data, model)
        return
    children = block.items() or enumerate(as_list(value))
    for key, item in children:
        if key not in _TEXT_KEYS and type(item) in (dict, list, LongList):
            yield from _search(item, model)


def _texts(block: Json) -> Iterator[tuple[str, str]]:
    for key, value in block.items():
        if type(value) is str:
            yield key, value
        else:
            yield from _texts(as_dict(value))


def _sized(block: Json, about: str, data: str, model: str) -> Media:
    """Return a block with its allowance of tokens.

    `about` has the words that tell its kind and format. `data` is its content, if that is inline.
    """
    is_recording = "audio" in about or "video" in about
    if "audio" in about:
        sound = 1.0
    elif "video" in about and "gemini" in model:
        sound = 0.125  # Only Gemini hears a video's sound, which is a small part of its tokens.
    else:
        sound = 0.0
    if "image" in about or "screenshot" in about:
        return Media(block, _SMALL_MODELS_IMAGE_TOKENS if _SMALL_MODEL in model else IMAGE_TOKENS)
    if data and is_recording:
        tokens = _LEAST_RECORDING_TOKENS + len(data) // _RECORDING_BYTES_PER_TOKEN
        return Media(block, tokens, sound_part=sound)
    if data and _TEXT_FORMATS.search(about):
        return Media(block, len(data.encode()) + PAGE_TOKENS // 5)
    if data.startswith("JVBER") and (pages := _pages(data)):
        return Media(block, pages * PAGE_TOKENS)
    return Media(block, FILE_TOKENS, is_guess=True, sound_part=sound)


def _pages(pdf_in_base64: str) -> int:
    """Return the number of pages in a PDF, or 0 if it cannot be read."""
    from pypdf import PdfReader

    # Otherwise its remarks on a damaged file, which can quote it, go to stderr.
    logger = logging.getLogger("pypdf")
    if not logger.handlers:
        logger.addHandler(logging.NullHandler())
    try:
        return len(PdfReader(io.BytesIO(base64.b64decode(pdf_in_base64))).pages)
    except Exception:  # it has many kinds of error for a damaged or locked file
        return 0


# --------------------------------------------------------------------------------------------------
# What a reply of any model API has told so far.

_AT_LIMIT = ("max_tokens", "max_output_tokens", "length", "MAX_TOKENS")
_LONGEST_TASK = 2**16
_WRITTEN = {"text", "thinking", "content", "reasoning", "reasoning_content"}
_WRITTEN |= {"partial_json", "arguments", "input"}


class Reply(msgspec.Struct):
    """What has been read of one model reply, in terms that all APIs share."""

    id: str = ""
    model: str = ""
    tier: str = ""
    # As the API gives it. A stream's later figures replace its earlier ones.
    usage: Json = msgspec.field(default_factory=dict)
    # What is billed beside the tokens and is not in the usage, by the price list's names.
    fees: dict[str, int] = msgspec.field(default_factory=dict)
    # Further model calls that the server made, which the usage leaves out.
    side_requests: list[Request] = msgspec.field(default_factory=list)
    cost_usd: float | None = None
    # The final usage has come.
    complete: bool = False
    failed: bool = False
    # The model has stopped writing, so little more is to come.
    has_stopped: bool = False
    stopped_at_limit: bool = False
    # The server is still at work on it, and will give the usage when it is polled.
    unfinished: bool = False
    tool_calls: int = 0
    # A hash of the names and arguments of those calls.
    calls_crc: int = 0
    # The tool of each call, by the call's id.
    tool_names: dict[str, str] = msgspec.field(default_factory=dict)
    # Any text among those arguments may be a subagent's task. This has the type that such a
    # subagent would have, by a hash of the text.
    tasks: dict[int, str] = msgspec.field(default_factory=dict)
    _tool: str = ""
    _arguments: str = ""
    # The size of the text, thinking and tool arguments so far.
    written_bytes: int = 0

    @property
    def is_from_a_model(self) -> bool:
        """Whether the reply has shown usage, or anything else that only a model's reply has."""
        has_written = self.written_bytes or self.tool_calls or self.has_stopped
        return bool(self.usage or self.cost_usd or self.unfinished or has_written)

    def take(self, body: Json, usage: object = None) -> None:
        """Read the id, model, tier, error and usage, under the keys that most APIs share.

        Call `stop` first, as usage is final only after a stop. `usage` stands in for the body's.
        """
        self.id = as_str(body.get("id")) or self.id
        self.model = as_str(body.get("model")) or self.model
        self.tier = as_str(body.get("service_tier")) or self.tier
        self.failed |= bool(body.get("error"))
        if usage := as_dict(usage or body.get("usage")):
            self.usage = usage | self.usage | {key: n for key, n in usage.items() if n}
            # Many streams give a running count, so only one from the end is final.
            self.complete |= self.has_stopped

    def stop(self, reason: object) -> None:
        """Note that the model has stopped, if there is a `reason`, and whether at its limit."""
        self.has_stopped |= bool(reason)
        self.stopped_at_limit |= reason in _AT_LIMIT

    def called(self, arguments: object, name: object = None, call_id: object = None) -> None:
        """Note a tool call, or the next piece of its arguments in a stream."""
        for piece in filter(None, (name, arguments)):
            text = piece if type(piece) is str else repr(piece)
            self.calls_crc = zlib.crc32(text.encode(errors="replace"), self.calls_crc)
        if name:
            self._tool = as_str(name)
            self._arguments = ""
            self.tool_names[as_str(call_id or name)] = self._tool
        if type(arguments) is str and len(self._arguments) < _LONGEST_TASK:
            self._arguments += arguments
            if arguments.rstrip().endswith("}"):  # they may be whole
                with suppress(ValueError, RecursionError):
                    arguments = msgspec.json.decode(self._arguments)
        if texts := [each for each in as_dict(arguments).values() if type(each) is str]:
            kind = subagent_type(self._tool, arguments)
            self.tasks |= dict.fromkeys((hash(text.strip()) for text in texts), kind)

    def wrote(self, value: object) -> None:
        """Add the text, thinking and tool arguments in a part of the reply to `written_bytes`."""
        self.written_bytes += _written(value)


def _written(value: object) -> int:
    if type(value) is list:
        return sum(map(_written, value))
    size = 0
    for key, item in as_dict(value).items():
        if type(item) is not str:
            size += _written(item)
        elif key in _WRITTEN:
            size += len(item.encode(errors="replace"))
    return size


def tier_name(tier: object) -> str:
    """Return a service tier's name in lower case, without Google's prefixes; "" if unspecified."""
    name = as_str(getattr(tier, "value", tier)).lower()
    name = name.removeprefix("service_tier_").removeprefix("on_demand_")
    return "" if "unspecified" in name else name


# --------------------------------------------------------------------------------------------------
# `ModelApi`, the base class that each model API implements.

# A reply's usage under the names of genai-prices, where `input_tokens` includes the cache.
UnitCounts = dict[str, int]


class ModelApi:
    """One model API: the paths that call it, and how to read its requests and replies."""

    # A pattern for the path of a POST. It may have a group named `model`.
    path = ""
    # A pattern, with a group named `id`, for the path where a reply can be fetched later.
    poll_path = ""
    # Its name in OpenTelemetry's conventions.
    operation = "chat"
    # The status that its clients do not retry.
    refusal_status = 402
    # Only the request's name for the model has all that the price depends on, such as the region.
    priced_as_asked = False

    def read_request(self, request: ModelRequest) -> None:
        """Fill in what the request's cost depends on, and where it may be edited."""

    def read_headers(self, headers: Mapping[str, str], reply: Reply) -> None:
        """Update `reply` from the response's headers."""

    def read_event(self, event: Json, reply: Reply) -> None:
        """Update `reply` from one event of a stream, or from a whole body.

        The event may be in another API's format.
        """

    def read_usage(self, usage: Json, base_url: str) -> UnitCounts | None:
        """Return the counts in a reply's usage, or None if it does not have this API's shape."""
        return None

    def without_thinking(self, event: Json, hidden: set[int]) -> Json | None:
        """Return an event or a whole body without Claude's thinking, or None if that is all it has.

        `hidden` is kept for the stream. It has the numbers of the blocks that were taken out.
        """
        return event


def renumbered(event: Json, key: str, is_thinking: bool, hidden: set[int]) -> Json | None:
    """Return a stream's event with its block's number at `key` lowered past the `hidden` blocks.

    It is None if that block is hidden itself, as it is from the first event that `is_thinking`.
    """
    number = event.get(key)
    if type(number) is not int:
        return event
    if is_thinking:
        hidden.add(number)
    if number in hidden:
        return None
    return event | {key: number - len([each for each in hidden if each < number])}


# --------------------------------------------------------------------------------------------------
# Reads a reply's usage with the readers that genai-prices ships.

_CACHE_READS = ("cached_tokens", "cache_read_input_tokens", "prompt_cache_hit_tokens")
_CACHE_WRITES = (
    *("cache_creation_input_tokens", "cache_creation_tokens", "cache_write_input_tokens"),
    *("cache_write_tokens", "caching_tokens"),
)


def extract(usage: Json, provider: str, *flavors: str) -> UnitCounts:
    """Return a usage's counts, by the first of the provider's readers that takes it, or none.

    `provider` is an id or an address, and each flavor names one of its readers in genai-prices.
    """
    from genai_prices import extract_usage

    body = dict.fromkeys(("usage", "usageMetadata", "meta"), usage) | {"response": {"usage": usage}}
    for flavor in flavors:
        with suppress(LookupError, ValueError, TypeError, AttributeError):
            if "://" in provider:
                found = extract_usage(body, provider_api_url=provider, api_flavor=flavor)
            else:
                found = extract_usage(body, provider_id=provider, api_flavor=flavor)
            return {unit: as_count(amount) for unit, amount in vars(found.usage).items()}
    return {}


def openai_counts(usage: Json, base_url: str, flavor: str, prompt: str, output: str) -> UnitCounts:
    """Return the counts of a usage in one of OpenAI's two shapes.

    Many providers and gateways use these shapes, each with additions of its own. `prompt` and
    `output` are the shape's keys for the input and output tokens.
    """
    whole, written, total = (as_count(usage.get(key)) for key in (prompt, output, "total_tokens"))
    counts = extract(usage | {output: written}, "openai", flavor)
    if not counts:
        return counts
    named = usage | {key: n for key, n in as_dict(usage.get(f"{prompt}_details")).items() if n}
    lifetimes = as_dict(named.get("cache_creation_token_details") or named.get("cache_creation"))
    by_gateways = {
        "cache_read_tokens": max(as_count(named.get(name)) for name in _CACHE_READS),
        "cache_write_tokens": max(as_count(named.get(name)) for name in _CACHE_WRITES),
        "cache_write_1h_tokens": as_count(lifetimes.get("ephemeral_1h_input_tokens")),
        "cache_write_12h_tokens": as_count(
            as_dict(named.get("cache_write_tokens_details")).get("ttl_12h_tokens")
        ),
    }
    by_provider = extract(usage, base_url, flavor, "default") if base_url else {}
    for unit, amount in (*by_gateways.items(), *by_provider.items()):
        counts[unit] = max(counts.get(unit, 0), amount)
    read, write = counts["cache_read_tokens"], counts["cache_write_tokens"]
    # A gateway may leave the cache out of the input, as Anthropic does.
    if total == whole + written + read + write or whole < read:
        whole += read + write
    elif whole < read + write:
        whole += write
    # xAI and Google count reasoning in the total only.
    if total and not counts.get("output_citation_tokens"):
        counts["output_tokens"] = max(written, total - whole)
    return counts | {"input_tokens": whole}


# --------------------------------------------------------------------------------------------------
# Reads a reply as it passes, in memory that does not grow with its length.

# Of a longer event or body only the end is read, which is where the APIs put the usage.
_MAX_DOCUMENT_BYTES = 8 * 2**20
_TAIL_BYTES = 256 * 2**10
_USAGE_KEY = re.compile(r'"(usage|usageMetadata)"\s*:\s*(?=\{)')
_COST_HEADER = "x-litellm-response-cost"
# These name the model that answered, where the body has a deployment's name or the one asked for.
_SERVED_MODEL_HEADERS = ("x-ms-served-model", "openai-model")


class ReplyReader:
    """Gives the events of a stream to their API. A whole body is a stream of one event."""

    def __init__(self, api: ModelApi, headers: Mapping[str, str]) -> None:
        self.reply = Reply()
        self.skipped_a_part = self.is_damaged = False
        self._api, self._headers = api, headers
        # Not every host names a stream's type, so its first byte tells: see `_framing_of`.
        self.framing = "lines" if "ndjson" in headers.get("content-type", "") else ""
        self._pending = bytearray()
        api.read_headers(headers, self.reply)

    @property
    def is_stream(self) -> bool | None:
        """Whether the body is a stream of events, or None until it has begun."""
        return self.framing != "whole" if self.framing else None

    def feed(self, chunk: bytes) -> None:
        """Read the events that this chunk of the decoded body completes."""
        self.framing = self.framing or _framing_of(chunk)
        if self.framing == "frames":
            self._pending += chunk
            for frame in whole_frames(self._pending):
                _, payload = split_frame(frame)
                self._read(payload)
            return
        *lines, rest = chunk.split(b"\n") if self.framing == "lines" else [chunk]
        for line in lines:
            self._pending += line
            self._read_pending()
        self._pending += rest
        if len(self._pending) > _MAX_DOCUMENT_BYTES:
            del self._pending[:-_TAIL_BYTES]
            self.skipped_a_part = True

    def close(self, body_ended: bool) -> Reply:
        """Read what is left, and return the reply. `body_ended` is false if it was cut off."""
        self._read_pending()
        reply = self.reply
        served = (as_str(self._headers.get(name)) for name in _SERVED_MODEL_HEADERS)
        reply.model = next(filter(None, served), reply.model)
        if not self.is_stream and (body_ended or not self.is_damaged):
            reply.complete = bool(reply.usage) and not reply.unfinished
            with suppress(ValueError):  # a stream's headers are sent before its cost is known
                reply.cost_usd = as_usd(float(self._headers.get(_COST_HEADER, ""))) or None
        return reply

    def _read_pending(self) -> None:
        document = bytes(self._pending).removeprefix(b"data:")
        self._pending.clear()
        if b"{" in document:
            self._read(document)

    def _read(self, document: bytes) -> None:
        """Give a document's events to the API. If it is damaged, look only for its last usage."""
        try:
            value = read_json(document)
            if self.framing == "frames" and "bytes" in as_dict(value):  # InvokeModel's envelope
                value = read_json(base64.b64decode(as_dict(value)["bytes"]))
            for event in as_dicts(value) or [as_dict(value)]:
                self._api.read_event(event, self.reply)
        except (ValueError, TypeError, RecursionError):
            self.is_damaged = True
            text = document[-_TAIL_BYTES:].decode(errors="replace")
            if matches := list(_USAGE_KEY.finditer(text)):
                with suppress(ValueError, RecursionError):
                    self.reply.stop(self.skipped_a_part and self.is_stream)
                    self.reply.unfinished = False
                    usage, _ = LENIENT.raw_decode(text, matches[-1].end())
                    self.reply.take({}, usage)


def whole_frames(pending: bytearray) -> Iterator[bytes]:
    """Yield the whole frames that have come in an AWS event stream, and take them out of it."""
    while len(pending) >= 16:
        size = int.from_bytes(pending[:4])
        if not 16 <= size <= _MAX_DOCUMENT_BYTES:
            pending.clear()
        if len(pending) < max(size, 16):
            return
        yield bytes(pending[:size])
        del pending[:size]


def split_frame(frame: bytes) -> tuple[bytes, bytes]:
    """Return the headers and the payload of a frame, without its sizes and checksums."""
    headers_end = 12 + int.from_bytes(frame[4:8])
    return frame[12:headers_end], frame[headers_end:-4]


def _framing_of(start: bytes) -> str:
    """Return how a body is split into events, by its first byte, or "" if that is yet to come."""
    first = start.lstrip(b" \t\r\n\xef\xbb\xbf")[:1]
    return {b"": "", b"{": "whole", b"[": "whole", b"\0": "frames"}.get(first, "lines")
