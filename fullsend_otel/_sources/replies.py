"""Reads a model API's reply as it passes, in memory that does not grow with its length."""

from __future__ import annotations

import base64
import re
import struct
from collections.abc import Iterator
from contextlib import suppress

from fullsend_otel._core.usage import Request
from fullsend_otel._sources.fields import LENIENT, Json, read_json, table, tables
from fullsend_otel._sources.responses import requests_in, tool_calls_in

# Of a longer event or body only the end is read, which is where the APIs put the usage.
_MAX_DOCUMENT_BYTES = 4 * 2**20
_TAIL_BYTES = 256 * 2**10
_USAGE_KEY = re.compile(r'"(usage|usageMetadata)"\s*:\s*(?=\{)')
_KEPT = ("id", "responseId", "model", "modelVersion", "service_tier", "serviceTier")
_AT_LIMIT = ("max_tokens", "max_output_tokens", "length", "MAX_TOKENS")
_WRITTEN = {"text", "thinking", "content", "reasoning", "reasoning_content"}
_WRITTEN |= {"partial_json", "arguments", "input"}


class Reply:
    """Folds the events of a stream into one response. A whole body is a stream of one event."""

    def __init__(self, content_type: str) -> None:
        # The final usage has come.
        self.complete = False
        self.failed = False
        # The model has stopped writing, so little more is to come.
        self.has_stopped = False
        self.stopped_at_limit = False
        self.tool_calls = 0
        # Of text, thinking and tool arguments.
        self.written_bytes = 0
        self.is_stream = "stream" in content_type
        self._content_type = content_type
        self._response: Json = {"usage": {}}
        self._pending = bytearray()

    def feed(self, chunk: bytes) -> None:
        if "amazon.eventstream" in self._content_type:
            self._pending += chunk
            for payload in self._frames():
                self._read(payload)
            return
        *lines, rest = chunk.split(b"\n") if "event-stream" in self._content_type else [chunk]
        for line in lines:
            self._pending += line
            self._read_pending()
        self._pending += rest
        if len(self._pending) > _MAX_DOCUMENT_BYTES:
            del self._pending[:-_TAIL_BYTES]

    def close(self) -> list[Request]:
        """What the reply has told of its usage."""
        self._read_pending()
        return requests_in(self._response)

    def _read_pending(self) -> None:
        document = bytes(self._pending).removeprefix(b"data:")
        self._pending.clear()
        if b"{" in document:
            self._read(document)

    def _frames(self) -> Iterator[bytes]:
        """The payloads of an AWS event stream."""
        while len(self._pending) >= 16:
            size, header_size = struct.unpack_from(">II", self._pending)
            if not 16 <= size <= _MAX_DOCUMENT_BYTES:
                self._pending.clear()
            if len(self._pending) < max(size, 16):
                return
            yield bytes(self._pending[12 + header_size : size - 4])
            del self._pending[:size]

    def _read(self, document: bytes) -> None:
        try:
            value = read_json(document)
            if "bytes" in table(value):  # Bedrock's envelope
                value = read_json(base64.b64decode(table(value)["bytes"]))
            for event in tables(value) or [table(value)]:
                self._fold(event)
        except (ValueError, TypeError, RecursionError):
            text = document[-_TAIL_BYTES:].decode(errors="replace")
            for match in list(_USAGE_KEY.finditer(text))[-1:]:
                with suppress(ValueError, RecursionError):
                    self._fold({"usage": LENIENT.raw_decode(text, match.end())[0]})

    def _fold(self, event: Json) -> None:
        kind, delta = event.get("type"), event.get("delta")
        body = table(event.get("message" if kind == "message_start" else "response")) or event
        self._response |= {key: body[key] for key in _KEPT if body.get(key)}
        self.failed |= bool(body.get("error"))
        self.tool_calls += tool_calls_in(body)

        answers = [*tables(body.get("choices")), *tables(body.get("candidates"))]
        self.written_bytes += len(delta) if type(delta) is str else _written([delta, *answers])
        reasons = [
            part.get(key)
            for part in (body, table(delta), table(body.get("incomplete_details")), *answers)
            for key in ("stop_reason", "stopReason", "reason", "finish_reason", "finishReason")
        ]
        self.has_stopped |= any(reasons)
        self.stopped_at_limit |= any(reason in _AT_LIMIT for reason in reasons)

        if usage := table(body.get("usage") or body.get("usageMetadata")):
            self._response["usage"] |= {key: n for key, n in usage.items() if n}
            for key in usage.keys() - self._response["usage"].keys():
                self._response["usage"][key] = usage[key]
            self._response["output"] = [{"type": i.get("type")} for i in tables(body.get("output"))]
            # Anthropic's first event has usage too, and so has every chunk of some other streams.
            self.complete |= kind != "message_start" and (not answers or any(reasons))


def _written(value: object) -> int:
    if type(value) is list:
        return sum(map(_written, value))
    return sum(
        len(item.encode(errors="replace")) * (key in _WRITTEN)
        if type(item) is str
        else _written(item)
        for key, item in table(value).items()
    )
