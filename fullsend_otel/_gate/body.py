"""Decodes, recognises and edits a request's body, and hides those edits' effects in its reply."""

from __future__ import annotations

import base64
import json
import re
import struct
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import msgspec

from fullsend_otel._apis.base import MAX_CHOICES, ModelApi, ModelRequest, split_frame, whole_frames
from fullsend_otel._apis.registry import OTHER, api_at, is_free, is_free_without_a_model, polled_id
from fullsend_otel._core.fields import (
    Json,
    KeyPath,
    MoreText,
    as_list,
    as_str,
    json_object,
    members,
    read_sparingly,
)

# --------------------------------------------------------------------------------------------------
# Decodes a copy of a compressed body.

# The encodings that have one meaning. Servers mean either of two formats by "deflate".
UNAMBIGUOUS = ("", "identity", "gzip", "br", "zstd")


def decoder(content_encoding: str, max_bytes: int) -> Callable[[bytes], bytes]:
    """Return a function that decodes a body's chunks, given in turn.

    That function raises `ValueError` if it cannot read a chunk, or if one decodes to more than
    `max_bytes`.
    """
    name = content_encoding.strip().lower()
    if name in ("", "identity"):
        return bytes
    decompress = _decompressor(name)

    def decode(chunk: bytes) -> bytes:
        if decompress is None:
            raise ValueError("its compression is not known")
        try:
            plain = decompress(chunk, max_bytes + 1)
        except Exception as error:  # each library has errors of its own
            raise ValueError("its compression is damaged") from error
        if len(plain) > max_bytes:
            raise ValueError(f"it is over {max_bytes >> 20} MiB")
        return plain

    return decode


def _decompressor(name: str) -> Callable[[bytes, int], bytes] | None:
    """Return a function of a chunk and the most bytes to give, or None for an unknown encoding."""
    if name == "br":
        import brotli

        stream = brotli.Decompressor()
        return lambda chunk, most: stream.process(chunk, output_buffer_limit=most)
    if name == "zstd":
        return _frame_by_frame(_zstd().ZstdDecompressor)
    if name in ("gzip", "deflate"):
        # With 32 added, zlib takes either header.
        return _frame_by_frame(partial(zlib.decompressobj, zlib.MAX_WBITS + 32))
    return None


def _zstd() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd


def _frame_by_frame(start: Callable[[], Any]) -> Callable[[bytes, int], bytes]:
    """Return a function that decompresses a stream, with a new decompressor for each frame.

    A stream may be a series of whole frames, and a decompressor reads only one.
    """
    frame = start()

    def decompress(chunk: bytes, most: int) -> bytes:
        nonlocal frame
        plain = bytearray()
        while chunk and len(plain) < most:
            if frame.eof:
                frame = start()
            plain += frame.decompress(chunk, most - len(plain))
            chunk = frame.unused_data if frame.eof else b""
        return bytes(plain)

    return decompress


# --------------------------------------------------------------------------------------------------
# Tells the requests that may cost money from the rest, and reads them.

MAX_REQUEST_BYTES = 64 * 2**20
_SIGNATURE_HEADER = re.compile(
    r"content-md5|(content-|repr-)?digest|signature|x-amz-(content-sha256|checksum-.*)"
)
_STREAM_PATH = re.compile(r"[:-]stream\w*$")
_PROMPT_KEYS = {"messages", "input", "prompt", "contents", "request", "previous_response_id"}
# Mistral's conversations run a model without naming it.
_AGENT_KEYS = {"agent_id", "inputs"}
_FORM_MODEL = re.compile(rb'name="model"\r\n(?:[ -~]+\r\n){0,3}\r\n([ -~]{1,200})\r\n')
_OTHER_MODEL_KEYS = {"conversation", "max_tokens", "max_output_tokens", "stream"}


def path_of(url: str) -> str:
    """Return a URL's path, unquoted and without a final slash."""
    return unquote(urlsplit(url).path).rstrip("/")


def wants_to_see(method: str, url: str) -> bool:
    """Return whether a request to a model host may cost money, or bring an earlier one's usage."""
    if method not in ("GET", "POST"):
        return False
    path = path_of(url)
    return bool(polled_id(path)) or (method == "POST" and not is_free(path))


def recognise(
    url: str, headers: Mapping[str, str], body: bytes, model_host: bool
) -> tuple[ModelApi, ModelRequest] | None:
    """Read a request to a model and return it with its API, or return None for any other request.

    Other services have paths such as /messages too. Where the host is not known to be a
    `model_host`, a request must name a model and have a prompt.

    `headers` has lower-case names. Raises `ValueError` for a model request that is unreadable.
    """
    address = urlsplit(url)
    path = path_of(url)
    api, match = api_at(path)
    model_in_path = match.groupdict().get("model") if match else ""
    # Other services have /model/NAME/invoke too, but the names of language models have a version.
    url_shows_a_model = model_host or bool(re.search(r"\d", model_in_path or ""))
    try:
        plain, document = _read(headers, body)
    except ValueError:
        is_object = "json" in headers.get("content-type", "json") and body.lstrip()[:1] != b"["
        if api is not OTHER and (url_shows_a_model or (is_object and b'"model"' in body)):
            raise
        field = _FORM_MODEL.search(body)
        plain = body
        document = {"model": field[1].decode()} if field else {}
    model = as_str(model_in_path or document.get("model"))
    if api is OTHER:
        if not (model or document.keys() & _AGENT_KEYS) and is_free_without_a_model(path):
            return None
        # With a usage of its own, it is the record of a call that is being saved somewhere.
        has_prompt = bool(document.keys() & _PROMPT_KEYS) and "usage" not in document
        calls_a_model = bool(model) and (match is not None or has_prompt)
        looks_like_a_call = calls_a_model or "/messages/batches" in path
    else:
        names_a_model = bool(document.get("model")) or "/deployments/" in path
        has_model_keys = bool(document.keys() & (_PROMPT_KEYS | _OTHER_MODEL_KEYS))
        looks_like_a_call = names_a_model and has_model_keys
    if not (url_shows_a_model or looks_like_a_call):
        return None

    if any(len(as_list(document.get(key))) > MAX_CHOICES for key in ("models", "fallbacks")):
        raise ValueError("it names too many models")

    prefix = path[: match.start()] if match else ""
    base_url = f"{address.scheme}://{address.hostname}{prefix}/"
    request = ModelRequest(
        url=address, headers=headers, body=plain, json=document, model=model, base_url=base_url
    )
    request.streams = document.get("stream") is True or bool(_STREAM_PATH.search(path))
    is_paid_path = (api is OTHER and match is not None) or "/messages/batches" in path
    request.is_doubtful = not (url_shows_a_model or is_paid_path)
    request.tier = as_str(document.get("service_tier"))
    api.read_request(request)
    if plain != body or _is_signed(address, headers):  # its headers would not fit another body
        request.read_only = True
        request.counting = None
        request.takes_a_note &= encoding_of(headers) == "zstd" and not _is_signed(address, headers)
    return api, request


def _read(headers: Mapping[str, str], body: bytes) -> tuple[bytes, Json]:
    """Return a body decompressed and as a JSON object, or raise `ValueError` with the reason."""
    if len(body) > MAX_REQUEST_BYTES:
        raise ValueError(f"it is over {MAX_REQUEST_BYTES >> 20} MiB")
    plain = decoder(headers.get("content-encoding", ""), MAX_REQUEST_BYTES)(body)
    try:
        document = read_sparingly(plain)
    except ValueError:
        document = None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if type(document) is not dict:
        raise ValueError("it is not a JSON object")
    return plain, document


def encoding_of(headers: Mapping[str, str]) -> str:
    """Return the name of a body's content encoding in lower case, or "" if it has none."""
    return headers.get("content-encoding", "").strip().lower()


def _is_signed(address: SplitResult, headers: Mapping[str, str]) -> bool:
    """Return whether the request has a signature or checksum that an edit would break."""
    return (
        headers.get("authorization", "").startswith("AWS4-")
        or "x-amz-signature=" in address.query.lower()
        or any(map(_SIGNATURE_HEADER.fullmatch, headers))
    )


# --------------------------------------------------------------------------------------------------
# Sets values in a JSON document, leaving every other byte as it is.


def edited(request: ModelRequest, values: Mapping[KeyPath, object]) -> bytes:
    """Return a request's body with the values set, and compressed again if Codex's zstd was."""
    body = with_values(request.body, values)
    return _zstd().compress(body) if encoding_of(request.headers) == "zstd" else body


def with_values(document: bytes, values: Mapping[KeyPath, object]) -> bytes:
    """Return the document with each value set at its path.

    `document` must be a valid object. A key that it repeats is set in each place. An index past the
    end of a list adds to it.
    """
    start = document.index(b"{")  # after any BOM
    return b"".join([document[:start], *_edited(document, start, len(document), values)])


def _edited(
    document: bytes, start: int, end: int, values: Mapping[KeyPath, object]
) -> Iterator[bytes | memoryview]:
    """Yield the text of the value between `start` and `end`, with `values` set within it."""
    text = memoryview(document)
    if () in values:
        value = values[()]
        if isinstance(value, MoreText):
            yield text[start : end - 1]
            yield json.dumps(value.text)[1:].encode()
        else:
            yield json.dumps(value).encode()
        return
    below: dict[str | int, dict[KeyPath, object]] = {}
    for path, value in values.items():
        below.setdefault(path[0], {})[path[1:]] = value
    empty = b"[]" if int in map(type, below) else b"{}"
    if not document.startswith(empty[:1], start):
        yield from _edited(empty, 0, 2, values)
        return

    missing = dict(below)
    copied = start  # The text before this has been yielded.
    last = start + 1  # Where the last member ends, or the opening bracket if there is none.
    for key, first, last in members(document, start, is_whole=end == len(document)):
        if key in below:
            yield text[copied:first]
            yield from _edited(document, first, last, below[key])
            copied = last
            missing.pop(key, None)
    yield text[copied:last]
    comma = b"," if last > start + 1 else b""
    for key, rest in missing.items():
        yield comma + (json.dumps(key).encode() + b":" if type(key) is str else b"")
        yield from _edited(b"", 0, 0, rest)
        comma = b","
    yield text[last:end]


# --------------------------------------------------------------------------------------------------
# Takes out of a reply what only our edits to its request have put there.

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
