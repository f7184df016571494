"""The hook in urllib3, through which requests and boto3 send.

The caller gets urllib3's own response. Only the file under it, from which the body comes, is ours.
"""

from __future__ import annotations

import http.client
import io
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import urllib3
from urllib3._collections import HTTPHeaderDict
from urllib3.exceptions import HTTPError, MaxRetryError, ProtocolError, ReadTimeoutError, SSLError

from fullsend_otel._gate.drive import Driver
from fullsend_otel._gate.exchange import READ_ON_SECONDS
from fullsend_otel._gate.protocol import Answer, Count, Head, Send
from fullsend_otel._instrumentation.http_hook import (
    FRAMING_HEADERS,
    AbandonedConnection,
    Client,
    SyncStream,
    context_of,
    request_being_sent,
    response_head,
    through_gate,
)

_POSITIONAL = "retries", "redirect", "assert_same_host", "timeout", "pool_timeout", "release_conn"
_RAW = {"preload_content": False, "release_conn": False}
_READ_BYTES = 2**16


class _Again(Exception):
    """Ends a try when a pool calls itself, to retry or redirect. Each needs a hold of its own."""

    def __init__(self, method: str, url: str, headers: Any, retries: Any) -> None:
        self.method = method
        self.url = url
        self.headers = headers
        self.retries = retries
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
    sending = request_being_sent()
    if isinstance(sending, _Request) and sending.sending_pool is pool:
        raise _Again(method, url, headers, options["retries"])
    given = pool.headers if headers is None else headers
    lowered = {_text(name).lower(): _text(value) for name, value in given.items()}
    port = "" if pool.port in (None, 80, 443) else f":{pool.port}"
    host = f"[{pool.host}]" if ":" in pool.host else pool.host
    address = f"{pool.scheme}://{host}{port}{url}" if url.startswith("/") else url
    known = _as_bytes(body) if method != "PUT" and isinstance(body, str | bytes | None) else None
    size = lowered.get("content-length", "")
    inside = context_of(method, address, lowered, known, int(size) if size.isdecimal() else None)
    if not inside:
        return original(method, url, body, headers, *more, **named)

    content = _as_bytes(body) if known is None else known
    options.pop("body_pos", None)
    if known is None and "content-length" not in lowered:
        options["chunked"] = True  # as urllib3 sends a stream
    client = _Request(original, method, url, given, content, options)
    try:
        return through_gate(inside, address, lowered, content, client)
    except _Again as error:
        again = error
    # The pool may have taken headers out for a redirect. Ours may have had another length.
    kept = {_text(name).lower() for name in again.headers}
    headers = HTTPHeaderDict([pair for pair in given.items() if _text(pair[0]).lower() in kept])
    options["retries"] = again.retries
    if again.method != method:
        content, options["chunked"] = b"", False
    return urlopen(original, again.method, again.url, content or None, headers, **options)


def getresponse(original: Any) -> Any:
    """Wrap the wait for a reply in `http.client`, to keep the socket if that wait is given up."""
    request = request_being_sent()
    if not (isinstance(request, _Request) and request.sending_pool):
        return original()
    request.socket = sock = original.__self__.sock
    try:
        request.parsed = original()
    except (TimeoutError, KeyboardInterrupt):
        if not request.streams:
            # A socket that has a file stays open when its connection is closed.
            file = sock.makefile("rb")
            sock.settimeout(READ_ON_SECONDS)
            request.abandoned_connection = AbandonedConnection(file.read1, file.close)
        raise
    return request.parsed


class _Request(Client):
    """One try of a request of urllib3."""

    # The host's last reply, as `http.client` and as urllib3 have it.
    parsed: Any
    socket: socket.socket
    _response: Any
    # A copy of `parsed` that reads the socket.
    _source: http.client.HTTPResponse

    def __init__(
        self,
        original: Any,
        method: str,
        url: str,
        headers: Mapping[Any, Any],
        body: bytes,
        options: dict[str, Any],
    ) -> None:
        # The pool, for as long as the request itself is on its way.
        self.sending_pool: object = None
        self.streams = False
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
        self.sending_pool, self.streams = self._original.__self__, command.streams
        try:
            self._response = self._open(self._url, command.body, self._options | _RAW)
        finally:
            self.sending_pool = None
        self._source = self.parsed
        headers = {name.lower(): text for name, text in self._response.headers.iteritems()}
        return Head(self._response.status, headers)

    def read(self, seconds: float) -> bytes:
        source = self._source
        parts = [source.read1(_READ_BYTES)]
        # The caller may ask for the chunks as the host wrote them.
        while source.chunked and source.chunk_left:
            parts.append(source.read1(source.chunk_left))
        if not parts[0] and source.length:
            raise http.client.IncompleteRead(b"", source.length)
        if not parts[0] and source is self.parsed:  # No caller will get this response.
            source.close()
            self._response.release_conn()
        return b"".join(parts)

    def was_sent(self, error: BaseException) -> bool:
        cause = error.reason if isinstance(error, MaxRetryError | _Again) else error
        is_lost = isinstance(cause, ReadTimeoutError | ProtocolError)
        return is_lost or not isinstance(error, Exception)

    def answer(self, answer: Answer) -> Any:
        reason = http.client.responses[answer.status]
        headers = [*answer.headers, ("content-length", str(len(answer.body)))]
        file = io.BytesIO(response_head(answer.status, reason, headers) + answer.body)
        connection: Any = SimpleNamespace(makefile=lambda mode: file)
        parsed = http.client.HTTPResponse(connection, method=self._method)
        parsed.begin()
        return urllib3.HTTPResponse(
            parsed,
            HTTPHeaderDict(headers),
            answer.status,
            version=parsed.version,
            reason=reason,
            preload_content=self._options.get("preload_content", True),
            original_response=parsed,
            request_method=self._method,
            request_url=self._url,
        )

    def respond(self, driver: Driver, stale_headers: tuple[str, ...]) -> Any:
        response, parsed = self._response, self.parsed
        if parsed.fp is None:  # It has no body.
            driver.read()
        else:
            self._source = source = http.client.HTTPResponse.__new__(type(parsed))
            vars(source).update(vars(parsed))
            body = SyncStream(self, driver, ProtocolError)
            for name in stale_headers:
                response.headers.discard(name)
            if stale_headers:
                parsed.length = response.length_remaining = None
            file = _Body(_framed(body, parsed.chunked), body.close, source.fileno)
            parsed.fp = io.BufferedReader(file)
        # The body leads to this object, and must not lead on to a response that its caller drops.
        self._response = self.parsed = None
        if self._options.get("preload_content", True):
            self._preload(response)
        return response

    def _preload(self, response: Any) -> None:
        """Read the whole body, and try again after an error, as the pool would have done."""
        try:
            response.read(cache_content=True)
        except (ProtocolError, ReadTimeoutError, SSLError) as error:
            pool = self._original.__self__
            retries = response.retries.increment(self._method, self._url, error=error, _pool=pool)
            retries.sleep()
            raise _Again(self._method, self._url, self._headers, retries) from None

    def close(self) -> None:
        """Close the reply. A thread that still reads it would hold that up, and is woken."""
        if not self._source.isclosed() and self._source.length != 0:
            with suppress(OSError, TypeError):  # A socket of pyOpenSSL takes no argument.
                self.socket.shutdown(socket.SHUT_RDWR)
        self._source.close()

    def _open(self, url: str, body: bytes, options: dict[str, Any]) -> Any:
        headers = self._headers
        if body != self._body or url != self._url:
            pairs = headers.items()
            unframed = [pair for pair in pairs if _text(pair[0]).lower() not in FRAMING_HEADERS]
            headers = HTTPHeaderDict([*unframed, ("Content-Length", str(len(body)))])
            options = options | {"chunked": False}
        return self._original(self._method, url, body or None, headers, **options)


def _framed(body: Iterable[bytes], is_chunked: bool) -> Iterator[bytes]:
    """Yield a body as it came over the socket. One that breaks off does so here too."""
    with suppress(http.client.IncompleteRead):
        for part in body:
            yield b"%x\r\n%b\r\n" % (len(part), part) if is_chunked else part
        if is_chunked:
            yield b"0\r\n\r\n"


class _Body(io.RawIOBase):
    """The file from which a response reads its body, in place of the socket."""

    def __init__(
        self, parts: Iterator[bytes], close: Callable[[], None], fileno: Callable[[], int]
    ) -> None:
        self._parts = parts
        self._close = close
        self._fileno = fileno
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        """Tell `io` that it can be read."""
        return True

    def fileno(self) -> int:
        """Return the socket's descriptor."""
        return self._fileno()

    def readinto(self, buffer: Any) -> int:
        """Fill the buffer from at most one part, so that each goes on as soon as it has come."""
        if not self._unread:
            self._unread = memoryview(next(self._parts, b""))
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
