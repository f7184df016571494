"""A request's body: decodes it, tells whether it is a model's, and sets values in it."""

from __future__ import annotations

import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from fullsend_otel._apis.base import ModelApi, ModelRequest
from fullsend_otel._apis.registry import OTHER, api_at, is_free, is_free_without_a_model, polled_id
from fullsend_otel._core.fields import LENIENT, Json, KeyPath, MoreText, as_str, read_json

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
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        return _frame_by_frame(zstd.ZstdDecompressor)
    if name in ("gzip", "deflate"):
        # With 32 added, zlib takes either header.
        return _frame_by_frame(partial(zlib.decompressobj, zlib.MAX_WBITS + 32))
    return None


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
    return api, request


def _read(headers: Mapping[str, str], body: bytes) -> tuple[bytes, Json]:
    """Return a body decompressed and as a JSON object, or raise `ValueError` with the reason."""
    if len(body) > MAX_REQUEST_BYTES:
        raise ValueError(f"it is over {MAX_REQUEST_BYTES >> 20} MiB")
    plain = decoder(headers.get("content-encoding", ""), MAX_REQUEST_BYTES)(body)
    try:
        document = read_json(plain)
    except ValueError:
        document = None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if type(document) is not dict:
        raise ValueError("it is not a JSON object")
    return plain, document


def _is_signed(address: SplitResult, headers: Mapping[str, str]) -> bool:
    """Return whether the request has a signature or checksum that an edit would break."""
    return (
        headers.get("authorization", "").startswith("AWS4-")
        or "x-amz-signature=" in address.query.lower()
        or any(map(_SIGNATURE_HEADER.fullmatch, headers))
    )


# --------------------------------------------------------------------------------------------------
# Sets values in a JSON document, leaving every other byte as it is.

_SPACE = re.compile(r"[\s,:]*", re.ASCII)


def with_values(document: bytes, values: Mapping[KeyPath, object]) -> bytes:
    """Return the document with each value set at its path.

    `document` must be a valid object. A key that it repeats is set in each place. An index past the
    end of a list adds to it.
    """
    start = document.index(b"{")  # after any BOM
    # In Latin-1 each byte is one character, and comes back as it was.
    return document[:start] + _edited(document[start:].decode("latin-1"), values).encode("latin-1")


def _edited(text: str, values: Mapping[KeyPath, object]) -> str:
    """Return the text of one JSON value, with `values` set at their paths within it."""
    if () in values:
        value = values[()]
        if isinstance(value, MoreText):
            return text[:-1] + json.dumps(value.text)[1:]
        return json.dumps(value)
    below: dict[str | int, dict[KeyPath, object]] = {}
    for path, value in values.items():
        below.setdefault(path[0], {})[path[1:]] = value
    opening = "[" if int in map(type, below) else "{"
    if not text.startswith(opening):
        text = "{}"

    pieces = []
    missing = dict(below)
    copied = 0  # The text before this is in `pieces`.
    end = 1  # Where the last member ends, or the opening bracket if there is none.
    for key, start, end in _members(text):
        if key in below:
            pieces += [text[copied:start], _edited(text[start:end], below[key])]
            copied = end
            missing.pop(key, None)
    added = ",".join(_new_member(key, rest) for key, rest in missing.items())
    if added and end > 1:
        added = "," + added
    return "".join([*pieces, text[copied:end], added, text[end:]])


def _new_member(key: str | int, values: Mapping[KeyPath, object]) -> str:
    """Return the text of a member to add: a key and its value, or an item of a list."""
    value = _edited("", values)
    return f"{json.dumps(key)}:{value}" if type(key) is str else value


def _members(text: str) -> Iterator[tuple[str | int, int, int]]:
    """Yield each key or index of an object or list, and where its value starts and ends."""
    position = _skip(text, 1)
    index = 0
    while text[position] not in "]}":
        key: str | int = index
        if text[0] == "{":
            key, position = LENIENT.raw_decode(text, position)
        start = _skip(text, position)
        end = LENIENT.raw_decode(text, start)[1]
        yield key, start, end
        position = _skip(text, end)
        index += 1


def _skip(text: str, position: int) -> int:
    """Return the first position from here on that is not white space, a comma or a colon."""
    match = _SPACE.match(text, position)
    return match.end() if match else position
