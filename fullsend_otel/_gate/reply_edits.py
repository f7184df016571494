"""Takes out of a reply what only our edits to its request have put there."""

from __future__ import annotations

import base64
import re
import struct
import zlib

import msgspec

from fullsend_otel._apis.base import ModelApi, split_frame, whole_frames
from fullsend_otel._core.fields import as_str, json_object

# A longer line or body goes to the client as it is.
_MAX_PENDING_BYTES = 8 * 2**20
_USAGE_CHUNK = re.compile(
    rb'^data:(?=.*"choices"\s*:\s*\[\s*\])(?=.*"usage"\s*:\s*\{).*\n(\r?\n)?', re.M
)
_EVENT = re.compile(rb"^(?P<start>(event:.*\n)?data: ?)(?P<json>[^\r\n]*)(?P<end>\r?\n)", re.M)


class ReplyEditor:
    """Edits a decoded reply on its way to the client.

    It `hides_usage` that only we asked for, as a client may fail on that event's empty `choices`.
    It `hides_thinking` that is tied to the wrap-up note. The client's history lacks the note, so
    the provider would reject any later request that had this thinking.
    """

    def __init__(self, api: ModelApi, hides_usage: bool, hides_thinking: bool) -> None:
        self._api = api
        self._hides_usage = hides_usage
        self._hides_thinking = hides_thinking
        self._pending = bytearray()
        self._hidden_blocks: set[int] = set()

    def edit(self, plain: bytes, framing: str, is_end: bool) -> bytes:
        """Take a part of the body, and return what the client is to get now."""
        self._pending += plain
        if framing == "frames":
            edited = b"".join(map(self._frame, whole_frames(self._pending)))
            return edited + self._take(len(self._pending) if is_end else 0)
        is_due = is_end or len(self._pending) > _MAX_PENDING_BYTES
        if framing == "whole":
            return self._document(self._take(len(self._pending))) if is_due else b""
        lines = self._take(len(self._pending) if is_due else self._end_of_events())
        if self._hides_usage:
            lines = _USAGE_CHUNK.sub(b"", lines)
        return _EVENT.sub(self._event, lines) if self._hides_thinking else lines

    def _take(self, size: int) -> bytes:
        taken = bytes(self._pending[:size])
        del self._pending[:size]
        return taken

    def _end_of_events(self) -> int:
        """Return where the whole lines end. An event's name waits for its data."""
        end = self._pending.rfind(b"\n") + 1
        last_line = self._pending.rfind(b"\n", 0, max(0, end - 1)) + 1
        return last_line if self._pending.startswith(b"event:", last_line) else end

    def _event(self, event: re.Match[bytes]) -> bytes:
        edited = self._document(event["json"])
        return event["start"] + edited + event["end"] if edited else b""

    def _frame(self, frame: bytes) -> bytes:
        """Return a frame of an AWS event stream without its thinking, or nothing if that is all."""
        headers, payload = split_frame(frame)
        envelope = json_object(payload)
        if as_str(envelope.get("bytes")):
            event = self._document(base64.b64decode(envelope["bytes"]))
            payload = event and msgspec.json.encode(envelope | {"bytes": event})
        else:
            payload = self._document(payload)
        if not payload:
            return b""
        sizes = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
        checked = sizes + zlib.crc32(sizes).to_bytes(4) + headers + payload
        return checked + zlib.crc32(checked).to_bytes(4)

    def _document(self, document: bytes) -> bytes:
        """Return one event or a whole body without its thinking, or nothing if that is all."""
        if not (self._hides_thinking and (event := json_object(document))):
            return document
        edited = self._api.without_thinking(event, self._hidden_blocks)
        if edited is None:
            return b""
        return document if edited == event else msgspec.json.encode(edited)
