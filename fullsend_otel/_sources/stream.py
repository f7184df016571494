"""Turns a program's output into usage events: finds the JSON in it, and hands each event to the
runtime that printed it.
"""

from __future__ import annotations

import io
import json
import math
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from fullsend_otel._core.fields import LENIENT, Json, as_dicts, as_str, as_usd
from fullsend_otel._core.usage import (
    DedupKey,
    MissingUsage,
    Notice,
    Request,
    RunningTotal,
    UsageEvent,
)
from fullsend_otel._sources import RUNTIMES
from fullsend_otel._sources.base import Invocation, ProgressLine, Recent, Runtime, ToolPart
from fullsend_otel._sources.launchers import flag_value, launched, possible_subcommands
from fullsend_otel._sources.loops import LoopDetector, digest

# --------------------------------------------------------------------------------------------------
# Finds the JSON in a program's output: on a line, behind other text, or over indented lines.

MAX_LINE_BYTES = 64 * 2**20
# A program prints a quoted block at once. A fence that stays open for longer quotes nothing.
_QUOTE_SECONDS = 1.0
_QUOTE_OBJECTS = 50
# Each try at a damaged line may read all of it.
_TRIES_PER_LINE = 20
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[()]?[0-Z\\^-z])")
_FENCE = re.compile(r"(?:[^`{]*: )?(?:```+|~~~) ?(\w[^`{]*)?")
# An object that is not a value inside another.
_OBJECT = re.compile(r'\{(?<![\[,]\{)(?<!, \{)(?<!":\{)(?<!": \{) ?"')
# What may lead up to a quotation: words, a colon, a quote mark, or a mark of Markdown or a diff.
_PROSE_END = re.compile(r"(?:[A-Za-z]+ [A-Za-z]+,? |: ?|[`'\"]|^\s*(?:[>*+-]|\d+\.) ?)$")
_SIGN_OF_USAGE = re.compile(
    r'"(?:total_cost_usd|input_tokens|inputTokens|cacheRead|usage|tokens)": ?[\d{]'
    r'|"type": ?"(?:result|step_finish|turn\.completed)"|\{"total_c\w*"?:? ?$'
)
_TOO_LONG = f"a line of the agent's output is over {MAX_LINE_BYTES >> 20} MiB and was not read"
_decode = msgspec.json.Decoder().decode


class Inline(NamedTuple):
    """An object that shares its line with other text."""

    event: Json
    after_prose: bool
    ends_line: bool


class Torn(NamedTuple):
    """Text that is not whole JSON, but looks like a piece of an event with usage."""

    names_a_total: bool


# A `str` is a line of plain text.
Found = Json | Inline | Torn | Notice | MissingUsage | str


class JsonScanner:
    """Finds the JSON objects in a stream of output, and drops those in a Markdown code fence."""

    def __init__(self) -> None:
        self.keep_text = self.has_text = False
        self._partial = bytearray()
        self._skipping = False
        self._indented: list[str] = []
        self._indented_size = 0
        # What has come since a Markdown fence opened. It is dropped when the fence closes.
        self._quoted: list[Found] | None = None
        self._quoted_since = 0.0

    def from_chunk(self, chunk: bytes) -> Iterator[Found]:
        """Yield what is found in the lines that `chunk` completes. Only a line feed ends a line."""
        lines = io.BytesIO(chunk).readlines()  # several times as fast as `split`
        rest = lines.pop() if lines and not chunk.endswith(b"\n") else b""
        if lines and (self._partial or self._skipping):
            yield from self._buffer(lines[0])
            lines[0] = bytes(self._partial)
            self._partial = bytearray()
            self._skipping = False
        for line in lines:
            if len(line) > MAX_LINE_BYTES:
                yield _too_long(line)
                continue
            if line[:2] == b'{"' and self._quoted is None and not self._indented:
                try:
                    yield _decode(line)
                    continue
                except (ValueError, RecursionError):
                    pass
            yield from self._other_line(line.removesuffix(b"\n").decode("utf-8-sig", "replace"))
        yield from self._buffer(rest)

    def overdue(self) -> list[Found]:
        """Return what an open fence has held back for too long to be a quotation."""
        return self._release() if time.monotonic() - self._quoted_since > _QUOTE_SECONDS else []

    def close(self) -> list[Found]:
        """Return all that is still buffered or held back, once the output has ended."""
        last = list(self.from_chunk(b"\n")) if self._partial else []
        return last + self._release() + self._abandon_indented()

    def _buffer(self, part: bytes) -> list[Found]:
        """Add to the unfinished line. If it grows too long, skip it and return a warning."""
        if self._skipping:
            return []
        self._partial += part
        if len(self._partial) <= MAX_LINE_BYTES:
            return []
        start = bytes(self._partial[:1])
        self._partial = bytearray()
        self._skipping = True
        return [_too_long(start)]

    def _other_line(self, line: str) -> list[Found]:
        """Return what is found in a line that is not one plain JSON object outside a fence."""
        if "\x1b" in line:
            line = _ESCAPE.sub("", line)
        if fence := _FENCE.fullmatch(line.strip()):
            found = self._abandon_indented()
            self._hold_back(found)
            if self._quoted is None or fence[1]:
                found += self._release()
                self._quoted = []
                self._quoted_since = time.monotonic()
            else:
                self._quoted = None
            return found + self._text(line)
        found = self._objects(line)
        self._hold_back(found)
        if self._quoted and len(self._quoted) > _QUOTE_OBJECTS:
            return found + self._release()
        return found

    def _hold_back(self, found: list[Found]) -> None:
        """Inside a fence, move all but plain text out of `found` until the fence's end is known."""
        if self._quoted is not None:
            self._quoted += [each for each in found if type(each) is not str]
            found[:] = [each for each in found if type(each) is str]

    def _release(self) -> list[Found]:
        """Treat the open fence as no quotation, and return what it has held back."""
        held, self._quoted = self._quoted or [], None
        return held

    def _objects(self, line: str) -> list[Found]:
        found: list[Found] = []
        if self._indented:
            if line[:1] in " \t\r}]":
                self._indented.append(line)
                self._indented_size += len(line) + 64  # with what Python needs for a string
                if line[:1] in ("}", "]") and (whole := _whole("\n".join(self._indented))):
                    self._indented = []
                    return whole
                if line[:1] in " \t\r" and self._indented_size < MAX_LINE_BYTES:
                    return []
                return self._abandon_indented()
            found = self._abandon_indented()
        stripped = line.strip()
        if stripped in ("{", "["):
            self._indented, self._indented_size = [stripped], 0
            return found
        if '"' not in stripped:
            return found + self._text(line)
        if stripped[0] in "{[" and (whole := _whole(stripped)):
            return found + whole
        return found + self._pieces(line)

    def _abandon_indented(self) -> list[Found]:
        lines, self._indented = self._indented, []
        return [each for line in lines for each in self._pieces(line)]

    def _pieces(self, line: str) -> list[Found]:
        """Return the whole objects in a line that holds something else as well, and its text."""
        found: list[Found] = []
        rest = ""  # the text outside the objects
        taken = position = 0
        tries = _TRIES_PER_LINE
        end = len(line.rstrip())
        while tries and (start := _OBJECT.search(line, position)):
            try:
                event, position = LENIENT.raw_decode(line, start.start())
            except (ValueError, RecursionError):
                position = start.end()
                tries -= 1
                continue
            before = line[taken : start.start()]
            taken = position
            after_prose = bool(_PROSE_END.search(before[-60:]))
            found.append(Inline(event, after_prose, ends_line=position == end))
            rest += before
        rest += line[taken:]
        if _SIGN_OF_USAGE.search(rest):
            found.append(Torn(names_a_total='"total_c' in rest))
        quotes = any(type(each) is Inline and each.after_prose for each in found)
        return self._text(line if quotes else rest) + found

    def _text(self, line: str) -> list[Found]:
        self.has_text = self.has_text or bool(line.strip())
        return [line] if self.keep_text else []


def _whole(text: str) -> list[Found]:
    """Return the objects in a text that is one JSON object or array, or else nothing."""
    try:
        value = LENIENT.decode(text)
    except (ValueError, RecursionError):
        return []
    return [value] if type(value) is dict else [*as_dicts(value)]


def _too_long(line: bytes) -> Found:
    return MissingUsage(_TOO_LONG) if line[:1] in (b"{", b"[") else Notice(_TOO_LONG)


# --------------------------------------------------------------------------------------------------
# Hands each event of an agent's output to the runtime that printed it.

_TOTAL = "total_cost_usd"
# Beside an agent's output, a total with any other field is taken for data that an answer quotes.
_FIELDS_OF_A_TOTAL = frozenset(
    {_TOTAL, "type", "model", "usage", "num_turns", "session_id", "duration_ms", "timestamp"}
    | {"subtype", "is_error", "result", "modelUsage"}
)
_TORN = MissingUsage(
    "a line of the agent's output that held usage is torn, and could not be read", after_totals=True
)
_QUOTED = Notice(
    "the output has a total_cost_usd that looks like quoted data, and it is not counted; to report "
    'a cost, print {"total_cost_usd": N} alone on a line'
)
_NOT_AN_AMOUNT = Notice("the agent printed a total_cost_usd that is not an amount; it is ignored")
_RESTARTED = Notice(
    "the agent's total_cost_usd went down; it should be a running total, so the earlier figure "
    "is counted as well"
)
# An error with one of these words may have come after the provider had begun to answer.
_BROKEN_OFF = re.compile(r"stream|time[d ]*out|terminat|abort|cancel|reset|closed", re.IGNORECASE)


def runtime_of_command(argv: Sequence[str]) -> type[Runtime] | None:
    """Return the runtime of the agent that a command line runs, unless it is behind a script."""
    return RUNTIMES.get(launched(argv)[0])


def hiding_usage(argv: Sequence[str]) -> type[Runtime] | None:
    """Return the command's runtime if the flags that make it print its usage are missing."""
    runtime = runtime_of_command(argv)
    return runtime if runtime and not runtime.prints_usage(launched(argv)[1]) else None


def shows_usage(argv: Sequence[str]) -> bool:
    """Return whether a command starts a known agent with the flags that make it print its usage."""
    return bool(runtime_of_command(argv) and not hiding_usage(argv))


def asks_no_model(argv: Sequence[str]) -> bool:
    """Return whether a command only shows a known agent's help or version, or manages it."""
    runtime = runtime_of_command(argv)
    arguments = launched(argv)[1]
    if not (runtime and arguments):
        return False
    *subcommands, last = arguments
    if last in ("-h", "--help", "-v", "-V", "--version") and not subcommands:
        return True
    if last in ("-h", "--help") and all(re.fullmatch(r"\w[\w-]*", word) for word in subcommands):
        return True
    # A release that lacks the subcommand would take the word for a prompt.
    flags = (word for word in runtime.unattended_words if word.startswith("-"))
    has_a_prompt = flag_value(arguments, *flags) is not None
    # A prompt is one argument, whatever its first word is.
    words = " ".join(word.replace(" ", "_") for word in arguments)
    is_free = runtime.free_subcommands and re.match(f"({runtime.free_subcommands})( |$)", words)
    return bool(is_free) and not has_a_prompt


def background_mode(argv: Sequence[str]) -> str:
    """Return the words, if any, by which a known agent hands its work to a service out of sight."""
    runtime = runtime_of_command(argv)
    arguments = launched(argv)[1]
    if not runtime:
        return ""
    for word in possible_subcommands(arguments):
        if word in runtime.background_subcommands:
            return f"{runtime.name} {word}"
    for flag in runtime.background_flags:
        if flag_value(arguments, flag) is not None:
            return f"{runtime.name} {flag}"
    return ""


def wants_terminal(argv: Sequence[str]) -> bool:
    """Return whether a command starts a known agent's interactive session, given a terminal."""
    words = {word.partition("=")[0] for word in launched(argv)[1]}
    runtime = hiding_usage(argv)
    return bool(runtime and words.isdisjoint(runtime.unattended_words))


class Stream:
    """Turns the bytes of one iteration's output into usage events.

    It recognises the runtime by its events, unless `forced` names one. It also reads the
    `total_cost_usd` that any program may print.
    """

    def __init__(
        self, invocation: Invocation, forced: str | None = None, seeks_loops: bool = False
    ) -> None:
        self.loop_detector = LoopDetector() if seeks_loops else None
        # The id of the last conversation that the output has named.
        self.session = ""
        self._calls: dict[str, int] = {}
        self.invocation = invocation
        self.runtime = RUNTIMES[forced](invocation) if forced else None
        self.recognised = False
        self._candidates = [] if forced else list(RUNTIMES.values())
        # A script may run several agents in turn.
        self._readers = {self.runtime.name: self.runtime} if self.runtime else {}
        self._documents = JsonScanner()
        self._seen = Recent()
        self._said: list[ProgressLine] | None = None
        self._model_answered = False
        self._session: object = None
        self._earlier_totals = self._running_total = 0.0

    @property
    def error(self) -> str:
        """The error of the recognised agent, in words that are safe for a span, or ""."""
        return self.runtime.error if self.runtime and self.recognised else ""

    def narrate(self) -> list[ProgressLine]:
        """Start to collect what the output says, and return the list for the caller to empty."""
        self._said = []
        self._documents.keep_text = True
        return self._said

    def feed(self, chunk: bytes) -> list[UsageEvent]:
        """Return the usage events in the lines that `chunk` completes."""
        return self._read(self._documents.from_chunk(chunk))

    def poll(self) -> list[UsageEvent]:
        """Return the usage events that need no new output: held-back lines, and agents' files."""
        events = self._read(self._documents.overdue())
        return events + [event for runtime in self._readers.values() for event in runtime.poll()]

    def close(self) -> list[UsageEvent]:
        """Return the last usage events, once the output has ended."""
        events = self._read(self._documents.close())
        # Only the errors of agents that gave up by themselves count, so they are read before
        # `close` adds its own. An agent that was stopped may have had a request open.
        errors = [runtime.error_text if runtime.error else "" for runtime in self._readers.values()]
        if self.recognised:
            for runtime in self._readers.values():
                events += runtime.close()
        only_errors = errors and all(text and not _BROKEN_OFF.search(text) for text in errors)
        if only_errors and not (self._model_answered or any(map(_has_tokens, events))):
            known = [event for event in events if not isinstance(event, MissingUsage)]
            return [*known, Request(cost_usd=0.0, turns=0)]  # An error costs nothing.
        return events

    def _read(self, found: Iterable[Found]) -> list[UsageEvent]:
        events: list[UsageEvent] = []
        for each in found:
            if isinstance(each, dict):
                events += self._event(each)
            elif isinstance(each, Inline):
                events += self._event(each.event, each)
            elif isinstance(each, Torn):
                if self.runtime or each.names_a_total:
                    events.append(_TORN)
            elif not isinstance(each, str):
                events.append(each)
            elif self._said is not None:
                self._said.append(ProgressLine("text", each))
        return events

    def _event(self, event: Json, inline: Inline | None = None) -> Iterable[UsageEvent]:
        kind = event.get("type")
        if type(kind) is not str:
            kind = ""
        if (inline or _TOTAL in event) and self._is_quoted(kind, event, inline):
            return [_QUOTED] if _TOTAL in event else []
        # Only Claude Code's `result` means something else by this key.
        if _TOTAL in event and kind != "result":
            return self._plain_total(as_usd(event[_TOTAL]))
        runtime = self.runtime
        known = runtime is not None and runtime.recognises(kind, event)
        if not known and (other := self._reader_of(kind, event)):
            runtime, known = other, True
        if not known and _TOTAL in event:
            return self._plain_total(as_usd(event[_TOTAL]))
        if runtime is None:
            if self._said is not None:
                self._said.append(ProgressLine("text", json.dumps(event)))
            return ()
        identity = runtime.identity(kind, event)
        if identity is not None and self._seen.count(identity) > 1:
            return ()
        if known and not (self.recognised and runtime is self.runtime):
            self.runtime = self._readers[runtime.name] = runtime
            self.recognised = True
        if self._said is not None:
            self._said += runtime.narrate(kind, event)
        if self.loop_detector:
            self._seek_loop(self.loop_detector, runtime.tool_parts(kind, event))
        if kind == "session":  # pi's header
            self.session = as_str(event.get("id"))
        session = event.get("session_id") or event.get("thread_id") or event.get("sessionID")
        is_new = session and session != self._session
        if self._model_answered and not is_new:
            return runtime.read(kind, event)
        spoke = any(runtime.narrate(kind, event))
        events = list(runtime.read(kind, event))
        self._model_answered |= spoke or any(map(_has_tokens, events))
        self._session = session or self._session
        self.session = as_str(session) or self.session
        return [DedupKey(as_str(session)), *events] if is_new else events

    def _seek_loop(self, loop_detector: LoopDetector, parts: Iterable[ToolPart]) -> None:
        for part in parts:
            if not part.is_result:
                self._calls[as_str(part.call_id)] = digest(part.content)
            elif (call := self._calls.pop(as_str(part.call_id), None)) is not None:
                loop_detector.add(part.agent, call, digest(part.content))

    def _is_quoted(self, kind: str, event: Json, inline: Inline | None) -> bool:
        """Return whether an object is data quoted in an answer, and not an event to count.

        An agent that is still at work prints no bare answer.
        """
        answered = bool(self.runtime and self.runtime.finished) or (
            self._documents.has_text and bool(hiding_usage(self.invocation.argv))
        )
        after_prose = inline is not None and inline.after_prose
        in_sentence = inline is not None and inline.after_prose and not inline.ends_line
        if _TOTAL not in event or (kind == "result" and ("session_id" in event or not answered)):
            return answered and in_sentence
        if in_sentence or (answered and not self.recognised):
            return True
        if self.runtime or runtime_of_command(self.invocation.argv):
            return after_prose or not _FIELDS_OF_A_TOTAL.issuperset(event)
        return inline is not None and not _FIELDS_OF_A_TOTAL.issuperset(event)

    def _reader_of(self, kind: str, event: Json) -> Runtime | None:
        for candidate in self._candidates:
            if candidate.recognises(kind, event):
                return self._readers.get(candidate.name) or candidate(self.invocation)
        return None

    def _plain_total(self, total: float | None) -> list[UsageEvent]:
        """Return the events for a printed running total. One that went down has started again."""
        if total is None:
            return [_NOT_AN_AMOUNT]
        before = self._running_total
        notices = []
        if total < before and _is_rounding(before, total):
            total = before
        elif total < before:
            self._earlier_totals += before
            notices.append(_RESTARTED)
        self._running_total = total
        mark = DedupKey(repr(total), is_total=True)
        return [*notices, mark, RunningTotal(self._earlier_totals + total)]


def _has_tokens(event: UsageEvent) -> bool:
    return isinstance(event, Request) and bool(event.tokens.total)


def _is_rounding(before: float, after: float) -> bool:
    """Return whether `after` is `before` summed in another order, or cut to cents or finer."""
    return math.isclose(before, after, rel_tol=1e-4) or (
        after > 0.9 * before
        and any(
            after == round(after, places) and before - after < 10**-places for places in range(2, 7)
        )
    )
