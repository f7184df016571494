"""The hook in urllib3, through which requests and boto3 send."""

from __future__ import annotations

import http.client
import io
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import urllib3
from urllib3.exceptions import HTTPError, MaxRetryError, ProtocolError, ReadTimeoutError

from fullsend_otel._gate.exchange import Exchange
from fullsend_otel._gate.steps import Answer
from fullsend_otel._instrumentation.http_hook import (
    FRAMING_HEADERS,
    Client,
    place_of,
    response_head,
    through_gate,
)
from fullsend_otel._instrumentation.http_streams import SyncStream

_POSITIONAL = "retries", "redirect", "assert_same_host", "timeout", "pool_timeout", "release_conn"
_RAW = {"preload_content": False, "decode_content": False, "release_conn": False, "chunked": False}
_sending_pool: ContextVar[object] = ContextVar("sending_pool", default=None)


class _Again(Exception):
    """A pool retries or follows a redirect by calling itself. Each try needs a hold of its own."""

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
    if not (place := place_of(method, address, known, None if size is None else int(size))):
        return original(method, url, body, headers, *more, **named)

    content = _as_bytes(body) if known is None else known
    options.pop("body_pos", None)
    request = _Request(original, method, url, given, options)
    client = Client(
        lambda: original(method, url, content or None, request.headers_for(content), **options),
        request.send,
        lambda response: response.read(decode_content=True),
        lambda count: request.post(*count),
        request.answer,
        (HTTPError,),
    )
    options["chunked"] = False
    try:
        return through_gate(place, address, lowered, content, client)
    except _Again as again:
        method, url, options["retries"] = again.method, again.url, again.retries
    return urlopen(original, method, url, content if method == "POST" else None, given, **options)


class _Request:
    def __init__(
        self, original: Any, method: str, url: str, headers: dict[Any, Any], options: dict[str, Any]
    ) -> None:
        self._original, self._method, self._url = original, method, url
        self._headers, self._options = headers, options

    def headers_for(self, body: bytes) -> dict[Any, Any]:
        kept = {k: v for k, v in self._headers.items() if _text(k).lower() not in FRAMING_HEADERS}
        return kept | ({"Content-Length": str(len(body))} if body else {})

    def post(self, target: str, body: bytes) -> Any:
        """To the request's host. An empty `target` stands for the request's own."""
        url = self._url
        if target:
            url = target if url.startswith("/") else "/".join(url.split("/")[:3]) + target
        options = self._options | _RAW
        return self._original(self._method, url, body or None, self.headers_for(body), **options)

    def send(self, exchange: Exchange, body: bytes) -> Any:
        token = _sending_pool.set(self._original.__self__)
        try:
            inner = self.post("", body)
        except BaseException as error:
            cause = error.reason if isinstance(error, MaxRetryError | _Again) else error
            lost = isinstance(cause, ReadTimeoutError | ProtocolError)
            exchange.close(sent=lost or not isinstance(error, Exception))
            raise
        finally:
            _sending_pool.reset(token)
        pairs = list(inner.headers.iteritems())
        stale = exchange.reply_started(inner.status, {k.lower(): v for k, v in pairs})
        if exchange.edit_was_rejected:
            return inner
        stream = SyncStream(_Chunks(inner), exchange, ProtocolError)
        fresh = [(name, value) for name, value in pairs if name.lower() not in stale]
        return self._response(inner.status, inner.reason, fresh, stream, stream.close)

    def answer(self, answer: Answer) -> Any:
        reason = http.client.responses[answer.status]
        return self._response(answer.status, reason, answer.headers, [answer.body], lambda: None)

    def _response(
        self,
        status: int,
        reason: str,
        headers: list[tuple[str, str]],
        chunks: Iterable[bytes],
        close: Callable[[], None],
    ) -> Any:
        """It is parsed from HTTP's own framing, so that it streams just as the real one would."""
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


class _Chunks:
    """A reply's body, each part as soon as it has come."""

    def __init__(self, response: Any) -> None:
        self._response = response

    def __iter__(self) -> Iterator[bytes]:
        # With no framing, a read waits until it has all that it asked for.
        is_framed = self._response.chunked or self._response.length_remaining is not None
        yield from self._response.stream(2**16 if is_framed else 256, decode_content=False)

    def close(self) -> None:
        self._response.close()
        self._response.release_conn()


class _Framed(io.RawIOBase):
    def __init__(self, head: bytes, chunks: Iterable[bytes], close: Callable[[], None]) -> None:
        self._unread, self._chunks, self._close = memoryview(head), iter(chunks), close

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            chunk = next(self._chunks, b"")  # An empty chunk is the last one.
            self._unread = memoryview(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def close(self) -> None:
        self._close()
        super().close()

    def __del__(self) -> None:
        """The stream sees to a reply that is dropped, and does so outside the collector."""


def _text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _as_bytes(body: Any) -> bytes:
    if isinstance(body, str):
        return body.encode()
    if isinstance(body, bytes | bytearray | memoryview | None):
        return bytes(body or b"")
    return _as_bytes(body.read()) if hasattr(body, "read") else b"".join(map(_as_bytes, body))
