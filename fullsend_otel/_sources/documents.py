"""Finds the JSON in a program's output: on a line, behind other text, or over indented lines."""

from __future__ import annotations

import io
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from fullsend_otel._core.fields import LENIENT, Json, tables
from fullsend_otel._core.usage import Notice, Unseen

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
Found = Json | Inline | Torn | Notice | Unseen | str


class Documents:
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
    return [value] if type(value) is dict else [*tables(value)]


def _too_long(line: bytes) -> Found:
    return Unseen(_TOO_LONG) if line[:1] in (b"{", b"[") else Notice(_TOO_LONG)
