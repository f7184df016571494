"""Reads a reply as it passes, in memory that does not grow with its length."""

from __future__ import annotations

import base64
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress

from fullsend_otel._apis.base import ModelApi
from fullsend_otel._apis.reply import Reply
from fullsend_otel._core.fields import LENIENT, label, money, read_json, table, tables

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
        self.skipped_a_part = self._is_damaged = False
        self._api, self._headers = api, headers
        # Not every host names a stream's type, so its first byte tells: see `_framing_of`.
        self._framing = "lines" if "ndjson" in headers.get("content-type", "") else ""
        self._pending = bytearray()
        api.read_headers(headers, self.reply)

    @property
    def is_stream(self) -> bool | None:
        """Whether the body is a stream of events, or None until it has begun."""
        return self._framing != "whole" if self._framing else None

    def feed(self, chunk: bytes) -> None:
        """Read the events that this chunk of the decoded body completes."""
        self._framing = self._framing or _framing_of(chunk)
        if self._framing == "frames":
            self._pending += chunk
            for payload in self._frames():
                self._read(payload)
            return
        *lines, rest = chunk.split(b"\n") if self._framing == "lines" else [chunk]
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
        served = (label(self._headers.get(name)) for name in _SERVED_MODEL_HEADERS)
        reply.model = next(filter(None, served), reply.model)
        if not self.is_stream and (body_ended or not self._is_damaged):
            reply.complete = bool(reply.usage) and not reply.unfinished
            with suppress(ValueError):  # a stream's headers are sent before its cost is known
                reply.cost_usd = money(float(self._headers.get(_COST_HEADER, ""))) or None
        return reply

    def _read_pending(self) -> None:
        document = bytes(self._pending).removeprefix(b"data:")
        self._pending.clear()
        if b"{" in document:
            self._read(document)

    def _frames(self) -> Iterator[bytes]:
        """Yield the payloads of the whole frames that have come in an AWS event stream."""
        while len(self._pending) >= 16:
            size, header_size = struct.unpack_from(">II", self._pending)
            if not 16 <= size <= _MAX_DOCUMENT_BYTES:
                self._pending.clear()
            if len(self._pending) < max(size, 16):
                return
            yield bytes(self._pending[12 + header_size : size - 4])
            del self._pending[:size]

    def _read(self, document: bytes) -> None:
        """Give a document's events to the API. If it is damaged, look only for its last usage."""
        try:
            value = read_json(document)
            if self._framing == "frames" and "bytes" in table(value):  # InvokeModel's envelope
                value = read_json(base64.b64decode(table(value)["bytes"]))
            for event in tables(value) or [table(value)]:
                self._api.read_event(event, self.reply)
        except (ValueError, TypeError, RecursionError):
            self._is_damaged = True
            text = document[-_TAIL_BYTES:].decode(errors="replace")
            if matches := list(_USAGE_KEY.finditer(text)):
                with suppress(ValueError, RecursionError):
                    self.reply.stop(self.skipped_a_part and self.is_stream)
                    self.reply.unfinished = False
                    usage, _ = LENIENT.raw_decode(text, matches[-1].end())
                    self.reply.take({}, usage)


def _framing_of(start: bytes) -> str:
    """Return how a body is split into events, by its first byte, or "" if that is yet to come."""
    first = start.lstrip(b" \t\r\n\xef\xbb\xbf")[:1]
    return {b"": "", b"{": "whole", b"[": "whole", b"\0": "frames"}.get(first, "lines")
