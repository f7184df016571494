"""Finds the JSON in a program's output: one value a line, or one spread over indented lines."""

from __future__ import annotations

import json
from collections.abc import Iterator

import msgspec

from fullsend_otel._sources.fields import Json, tables

MAX_LINE_BYTES = 64 * 2**20
_BOM = b"\xef\xbb\xbf"
_decode = msgspec.json.Decoder().decode


class Documents:
    def __init__(self) -> None:
        self.skipped_long_line = False
        self._partial = bytearray()
        self._skipping = False
        self._indented: bytearray | None = None

    def from_chunk(self, chunk: bytes) -> Iterator[Json]:
        """The objects that `chunk` completes. Only a line feed ends a line."""
        *lines, rest = chunk.split(b"\n")
        if lines and (self._partial or self._skipping):
            self._keep(lines[0])
            lines[0] = bytes(self._partial)
            self._partial, self._skipping = bytearray(), False
        for line in lines:
            if len(line) > MAX_LINE_BYTES:
                self.skipped_long_line = True
            elif type(value := self._value(line)) is dict:
                yield value
            elif value:
                yield from tables(value)
        self._keep(rest)

    def _keep(self, part: bytes) -> None:
        if len(self._partial) + len(part) > MAX_LINE_BYTES:
            self._partial = bytearray()
            self._skipping = self.skipped_long_line = True
        elif not self._skipping:
            self._partial += part

    def _value(self, line: bytes) -> object:
        if (document := self._indented) is not None:
            if line[:1] in b" \t\r":
                document += line
                if len(document) > MAX_LINE_BYTES:
                    self._indented, self.skipped_long_line = None, True
                return None
            self._indented = None
            if line[:1] in b"}]":
                return _parse(bytes(document + line))
        if not line.startswith(b'{"'):
            line = line.removeprefix(_BOM).strip()
            if line in (b"{", b"["):
                self._indented = bytearray(line)
                return None
            if not line.startswith((b"{", b"[")):
                return None
        return _parse(line)


def _parse(text: bytes) -> object:
    try:
        try:
            return _decode(text)
        except ValueError:
            # The fast decoder refuses NaN and half a surrogate pair, which JavaScript prints when
            # it cuts a string. The cost beside them still counts.
            return json.loads(text.decode(errors="replace"), strict=False)
    except (ValueError, RecursionError):
        return None
