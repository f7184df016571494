"""The hook in urllib3, through which requests and boto3 send."""

from __future__ import annotations

import http.client
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import urllib3
from urllib3.exceptions import HTTPError, MaxRetryError, ProtocolError, ReadTimeoutError

from fullsend_otel._gate.commands import Answer, Count, Failed, Head, Send
from fullsend_otel._gate.drive import Driver
from fullsend_otel._instrumentation.http_hook import (
    FRAMING_HEADERS,
    Client,
    context_of,
    response_head,
    through_gate,
)
from fullsend_otel._instrumentation.http_streams import SyncStream

_POSITIONAL = "retries", "redirect", "assert_same_host", "timeout", "pool_timeout", "release_conn"
_RAW = {"preload_content": False, "decode_content": False, "release_conn": False, "chunked": False}
_sending_pool: ContextVar[object] = ContextVar("sending_pool", default=None)


class _Again(Exception):
    """Ends a try when a pool calls itself, to retry or redirect. Each needs a hold of its own."""

    def __init__(self, method: str, url: str, retries: Any) -> None:
        self.method, self.url, self.retries = method, url, retries
        self.reason = retries.history[-1].error


def urlopen(
    original: Any,
    method: str,
    url: str,
    body: Any = None,
    headers: Any = None,
    *more: Any,
    **named: Any,
) -> Any:
    """Wrap a pool's `urlopen`, and send a request through the gate if it may be a model's."""
    pool, options = original.__self__, named | dict(zip(_POSITIONAL, more, strict=False))
    if _sending_pool.get() is pool:
        raise _Again(method, url, options["retries"])
    given = dict(pool.headers if headers is None else headers)
    lowered = {_text(name).lower(): _text(value) for name, value in given.items()}
    port = "" if pool.port in (None, 80, 443) else f":{pool.port}"
    host = f"[{pool.host}]" if ":" in pool.host else pool.host
    address = f"{pool.scheme}://{host}{port}{url}" if url.startswith("/") else url
    known = _as_bytes(body) if isinstance(body, str | bytes | bytearray | None) else None
    size = lowered.get("content-length") if known is None else len(known)
    if not (inside := context_of(method, address, known, None if size is None else int(size))):
        return original(method, url, body, headers, *more, **named)

    content = _as_bytes(body) if known is None else known
    options.pop("body_pos", None)
    options["chunked"] = False
    client = _Request(original, method, url, given, content, options)
    try:
        return through_gate(inside, address, lowered, content, client)
    except _Again as again:
        method, url, options["retries"] = again.method, again.url, again.retries
    return urlopen(original, method, url, content if method == "POST" else None, given, **options)


class _Request(Client):
    """One try of a request of urllib3."""

    # The host's last reply, and its body.
    _reply: Any
    _chunks: Iterator[bytes]

    def __init__(
        self,
        original: Any,
        method: str,
        url: str,
        headers: dict[Any, Any],
        body: bytes,
        options: dict[str, Any],
    ) -> None:
        self._original = original
        self._method = method
        self._url = url
        self._headers = headers
        self._body = body
        self._options = options

    def send_untouched(self) -> Any:
        return self._open(self._url, self._body, self._options)

    def count(self, command: Count) -> bytes:
        # A request to a proxy names its scheme and host too.
        origin = "" if self._url.startswith("/") else "/".join(self._url.split("/")[:3])
        with suppress(HTTPError):
            reply = self._open(origin + command.target, command.body, self._options | _RAW)
            return bytes(reply.read(decode_content=True))
        return b""

    def send(self, command: Send) -> Head:
        token = _sending_pool.set(self._original.__self__)
        try:
            self._reply = reply = self._open(self._url, command.body, self._options | _RAW)
        finally:
            _sending_pool.reset(token)
        # With no framing, a read waits until it has all that it asked for.
        is_framed = reply.chunked or reply.length_remaining is not None
        self._chunks = filter(None, reply.stream(2**16 if is_framed else 256, decode_content=False))
        return Head(reply.status, {name.lower(): text for name, text in reply.headers.iteritems()})

    def read(self, seconds: float) -> bytes:
        return next(self._chunks, b"")

    def outcome(self, error: BaseException) -> Failed:
        cause = error.reason if isinstance(error, MaxRetryError | _Again) else error
        is_lost = isinstance(cause, ReadTimeoutError | ProtocolError)
        return Failed(sent=is_lost or not isinstance(error, Exception))

    def answer(self, answer: Answer) -> Any:
        reason = http.client.responses[answer.status]
        return self._response(answer.status, reason, answer.headers, [answer.body], lambda: None)

    def respond(self, driver: Driver, stale_headers: tuple[str, ...]) -> Any:
        reply, stream = self._reply, SyncStream(self, driver, ProtocolError)
        fresh = [pair for pair in reply.headers.iteritems() if pair[0].lower() not in stale_headers]
        return self._response(reply.status, reply.reason, fresh, stream, stream.close)

    def close(self) -> None:
        """Close the host's reply, and give its connection back to the pool."""
        self._reply.close()
        self._reply.release_conn()

    def _open(self, url: str, body: bytes, options: dict[str, Any]) -> Any:
        headers = {
            name: value
            for name, value in self._headers.items()
            if _text(name).lower() not in FRAMING_HEADERS
        }
        if body:
            headers["Content-Length"] = str(len(body))
        return self._original(self._method, url, body or None, headers, **options)

    def _response(
        self,
        status: int,
        reason: str,
        headers: list[tuple[str, str]],
        chunks: Iterable[bytes],
        close: Callable[[], None],
    ) -> Any:
        """Make a response by parsing HTTP's own framing, so that it streams as a real one does."""
        chunked = ("Transfer-Encoding", "chunked")
        fields = [*(pair for pair in headers if pair[0].lower() not in FRAMING_HEADERS), chunked]
        head = response_head(status, reason, fields)
        file = io.BufferedReader(_Framed(head, chunks, close))
        connection: Any = SimpleNamespace(makefile=lambda mode: file)
        parsed = http.client.HTTPResponse(connection, method=self._method)
        parsed.begin()
        has_length = any(name.lower() == "content-length" for name, _ in headers)
        return urllib3.HTTPResponse(
            parsed,
            urllib3.response.HTTPHeaderDict(headers if has_length else fields),  # type: ignore[attr-defined]
            status,
            version=parsed.version,
            reason=reason,
            preload_content=self._options.get("preload_content", True),
            decode_content=self._options.get("decode_content", True),
            original_response=parsed,
            request_method=self._method,
            request_url=self._url,
        )


class _Framed(io.RawIOBase):
    """A file that holds a reply as HTTP sends it: its head, and then its body in chunks."""

    def __init__(self, head: bytes, chunks: Iterable[bytes], close: Callable[[], None]) -> None:
        self._unread, self._chunks, self._close = memoryview(head), iter(chunks), close

    def readable(self) -> bool:
        """Tell `io` that it can be read."""
        return True

    def readinto(self, buffer: Any) -> int:
        """Fill the buffer with at most one chunk, so that each goes on as soon as it has come."""
        if not self._unread:
            chunk = next(self._chunks, b"")  # An empty chunk is the last one.
            self._unread = memoryview(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def close(self) -> None:
        """Close the body too."""
        self._close()
        super().close()

    def __del__(self) -> None:
        """Do nothing: the stream sees to a reply that is dropped, outside the collector."""


def _text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _as_bytes(body: Any) -> bytes:
    if isinstance(body, str):
        return body.encode()
    if isinstance(body, bytes | bytearray | memoryview | None):
        return bytes(body or b"")
    return _as_bytes(body.read()) if hasattr(body, "read") else b"".join(map(_as_bytes, body))
