"""What a reply of any model API has told so far."""

from __future__ import annotations

import zlib
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from fullsend_otel._core.fields import Json, label, table
from fullsend_otel._core.tool_calls import subagent_type
from fullsend_otel._core.usage import Request

_AT_LIMIT = ("max_tokens", "max_output_tokens", "length", "MAX_TOKENS")
_LONGEST_TASK = 2**16
_WRITTEN = {"text", "thinking", "content", "reasoning", "reasoning_content"}
_WRITTEN |= {"partial_json", "arguments", "input"}


@dataclass
class Reply:
    """What has been read of one model reply, in terms that all APIs share."""

    id: str = ""
    model: str = ""
    tier: str = ""
    # As the API gives it. A stream's later figures replace its earlier ones.
    usage: Json = field(default_factory=dict)
    # What is billed beside the tokens and is not in the usage, by the price list's names.
    fees: dict[str, int] = field(default_factory=dict)
    # Further model calls that the server made, which the usage leaves out.
    side_requests: list[Request] = field(default_factory=list)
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
    tool_names: dict[str, str] = field(default_factory=dict)
    # Any text among those arguments may be a subagent's task. This has the type that such a
    # subagent would have, by a hash of the text.
    tasks: dict[int, str] = field(default_factory=dict)
    _tool: str = ""
    _arguments: str = ""
    # The size of the text, thinking and tool arguments so far.
    written_bytes: int = 0

    def take(self, body: Json, usage: object = None) -> None:
        """Read the id, model, tier, error and usage, under the keys that most APIs share.

        Call `stop` first, as usage is final only after a stop. `usage` stands in for the body's.
        """
        self.id = label(body.get("id")) or self.id
        self.model = label(body.get("model")) or self.model
        self.tier = label(body.get("service_tier")) or self.tier
        self.failed |= bool(body.get("error"))
        if usage := table(usage or body.get("usage")):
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
            self._tool = label(name)
            self._arguments = ""
            self.tool_names[label(call_id or name)] = self._tool
        if type(arguments) is str and len(self._arguments) < _LONGEST_TASK:
            self._arguments += arguments
            if arguments.rstrip().endswith("}"):  # they may be whole
                with suppress(ValueError, RecursionError):
                    arguments = msgspec.json.decode(self._arguments)
        if texts := [each for each in table(arguments).values() if type(each) is str]:
            kind = subagent_type(self._tool, arguments)
            self.tasks |= dict.fromkeys((hash(text.strip()) for text in texts), kind)

    def wrote(self, value: object) -> None:
        """Add the text, thinking and tool arguments in a part of the reply to `written_bytes`."""
        self.written_bytes += _written(value)


def _written(value: object) -> int:
    if type(value) is list:
        return sum(map(_written, value))
    size = 0
    for key, item in table(value).items():
        if type(item) is not str:
            size += _written(item)
        elif key in _WRITTEN:
            size += len(item.encode(errors="replace"))
    return size
