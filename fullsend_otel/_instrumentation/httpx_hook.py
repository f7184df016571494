"""The hook in httpx and httpx2, which most model SDKs use."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakSet

from fullsend_otel._gate.drive import AsyncDriver, Driver
from fullsend_otel._gate.exchange import READ_ON_SECONDS
from fullsend_otel._gate.protocol import Answer, Count, Head, Send
from fullsend_otel._instrumentation.http_hook import (
    AbandonedConnection,
    AsyncClient,
    AsyncStream,
    Client,
    SyncStream,
    context_of,
    request_being_sent,
    through_gate,
    through_gate_async,
)
from fullsend_otel._instrumentation.unread import note_if_websocket
from fullsend_otel._run.context import RunContext

# The clients whose transport is known to say how far a request has come.
_tracing_clients: WeakSet[object] = WeakSet()


class Hook:
    """Wraps the client's last step, after its auth and before any transport, the user's own too."""

    def __init__(self, httpx: ModuleType) -> None:
        self.httpx = httpx
        self.sync_stream = type("MeteredStream", (SyncStream, httpx.SyncByteStream), {})
        self.async_stream = type("MeteredStream", (AsyncStream, httpx.AsyncByteStream), {})

    def send(self, original: Callable[[Any], Any], request: Any) -> Any:
        """Send a blocking client's request, through the gate if it may be a model's."""
        if not (inside := _context_of(request)):
            return original(request)
        client = _SyncRequest(self, original, request)
        return through_gate(inside, str(request.url), dict(request.headers), request.read(), client)

    async def send_async(self, original: Callable[[Any], Any], request: Any) -> Any:
        """Send an async client's request, through the gate if it may be a model's."""
        if not (inside := _context_of(request)):
            return await original(request)
        client = _AsyncRequest(self, original, request)
        url, headers, body = str(request.url), dict(request.headers), await request.aread()
        return await through_gate_async(inside, url, headers, body, client)


def receive_head(original: Any, *args: Any, **named: Any) -> Any:
    """Wrap an HTTP/1.1 connection's wait for a reply, to keep the socket if that is given up."""
    try:
        return original(*args, **named)
    except BaseException as error:
        _keep_connection(original.__self__, error)
        raise


async def receive_head_async(original: Any, *args: Any, **named: Any) -> Any:
    """Wrap an async connection's wait in the same way."""
    try:
        return await original(*args, **named)
    except BaseException as error:
        _keep_connection(original.__self__, error)
        raise


def _keep_connection(connection: Any, error: BaseException) -> None:
    """Take a connection's socket, so that its pool closes a stand-in and frees the place."""
    request = request_being_sent()
    was_given_up = type(error).__name__ == "ReadTimeout" or not isinstance(error, Exception)
    if not (isinstance(request, _Request) and request.awaits_whole_reply and was_given_up):
        return
    if request.abandoned_connection is None:  # A transport may try again by itself.
        stream, connection._network_stream = connection._network_stream, _NoStream()  # noqa: SLF001
        close = stream.aclose if isinstance(request, _AsyncRequest) else stream.close
        request.abandoned_connection = AbandonedConnection(
            partial(stream.read, 2**16, READ_ON_SECONDS), close
        )


class _NoStream:
    """Stands in for a socket that has been taken from its connection."""

    def close(self) -> None:
        """Do nothing."""

    async def aclose(self) -> None:
        """Do nothing."""

    def get_extra_info(self, name: str) -> None:
        """Return None, as this stand-in has no socket."""


class _Progress:
    """Learns how far one try of a request has come, from the `trace` extension of httpx.

    The client's pool holds this for as long as the connection, so it must not lead to the response:
    a response that its caller drops would then never be collected.
    """

    def __init__(self, client: object, request: Any) -> None:
        # The request itself has started to go out, and not only a proxy's CONNECT.
        self.has_left = False
        self._client = client
        self._callers_trace = request.extensions.get("trace")

    @property
    def is_queued(self) -> bool:
        """Whether the request is known not to have left the client."""
        return self._client in _tracing_clients and not self.has_left

    def trace(self, event: str, info: dict[str, Any]) -> Any:
        """Take in a step of the request."""
        _tracing_clients.add(self._client)
        self.has_left |= getattr(info.get("request"), "method", b"") == b"POST"
        return self._callers_trace(event, info) if self._callers_trace else None

    async def trace_async(self, event: str, info: dict[str, Any]) -> None:
        """Take in a step of an async client's request."""
        if callers := self.trace(event, info):
            await callers


class _Request:
    """What a blocking and an async request share."""

    abandoned_connection: AbandonedConnection | None

    def __init__(self, hook: Hook, original: Any, request: Any) -> None:
        self._hook = hook
        self._httpx = hook.httpx
        self._original = original
        self._request = request
        self._is_sending_unstreamed = False
        self._progress = _Progress(original.__self__, request)
        # The host's last response, until the caller has it.
        self._response: Any = None

    @property
    def awaits_whole_reply(self) -> bool:
        """Whether the request has left, and its reply will come whether or not anybody waits."""
        return self._is_sending_unstreamed and self._progress.has_left

    def was_sent(self, error: BaseException) -> bool:
        """Return whether the request may have reached its host before this error."""
        httpx = self._httpx
        in_reading = httpx.ReadTimeout | httpx.ReadError | httpx.RemoteProtocolError
        may_be_sent = isinstance(error, in_reading) or not isinstance(error, Exception)
        return may_be_sent and not self._progress.is_queued

    def _with_body(self, body: bytes, target: str = "", **extensions: Any) -> Any:
        """Copy the request, with another body and perhaps another path and query."""
        request = self._request
        headers = request.headers.copy()
        if target or body != request.content:
            headers.pop("transfer-encoding", None)
            headers["content-length"] = str(len(body))
        url = request.url.copy_with(raw_path=target.encode()) if target else request.url
        extensions = {**request.extensions, **extensions}
        # Given as a stream, the body adds no header of its own.
        stream = self._httpx.ByteStream(body)
        copy = self._httpx.Request(
            request.method, url, headers=headers, stream=stream, extensions=extensions
        )
        copy.read()
        return copy

    @contextmanager
    def _copy_to_send(self, command: Send, is_async: bool) -> Iterator[Any]:
        """Yield a copy of the request to send. An error in the block names the original."""
        self._progress = progress = _Progress(self._original.__self__, self._request)
        self._is_sending_unstreamed = not command.streams
        try:
            yield self._with_body(
                command.body, trace=progress.trace_async if is_async else progress.trace
            )
        except self._httpx.RequestError as error:
            error.request = self._request
            raise
        finally:
            self._is_sending_unstreamed = False

    def _head(self, response: Any) -> Head:
        self._response = response
        response.request = self._request
        headers = dict(response.headers)
        if response.is_stream_consumed:  # Some transports read and decode the body themselves.
            headers["content-encoding"] = ""
        return Head(response.status_code, headers)

    def _body_of(self, response: Any) -> Any:
        is_read = response.is_stream_consumed
        return self._httpx.ByteStream(response.content) if is_read else response.stream

    def _own_response(self, answer: Answer) -> Any:
        return self._httpx.Response(
            answer.status, headers=answer.headers, content=answer.body, request=self._request
        )

    def _with_content(self, content: bytes, stale_headers: tuple[str, ...]) -> Any:
        """Return a response that its transport has read, with the gate's edits if it made any."""
        response = self._response
        if not stale_headers:
            return response
        fresh = [pair for pair in response.headers.multi_items() if pair[0] not in stale_headers]
        return self._httpx.Response(
            response.status_code,
            headers=fresh,
            content=content,
            request=self._request,
            extensions=response.extensions,
        )

    def _with_stream(self, kind: type, driver: object, stale_headers: tuple[str, ...]) -> Any:
        response, self._response = self._response, None
        for name in stale_headers:
            response.headers.pop(name, None)
        response.stream = kind(response.stream, driver, self._httpx.ReadError)
        return response


class _SyncRequest(_Request, Client):
    """One request of `httpx.Client`."""

    _chunks: Iterator[bytes]

    def send_untouched(self) -> Any:
        return self._original(self._request)

    def count(self, command: Count) -> bytes:
        with suppress(self._httpx.HTTPError):
            return bytes(self._original(self._with_body(command.body, command.target)).read())
        return b""

    def send(self, command: Send) -> Head:
        with self._copy_to_send(command, is_async=False) as request:
            response = self._original(request)
        self._chunks = filter(None, self._body_of(response))
        return self._head(response)

    def read(self, seconds: float) -> bytes:
        chunk = next(self._chunks, b"")
        if not chunk and self._response:  # No caller has this response, so none closes it.
            self._response.close()
        return chunk

    def answer(self, answer: Answer) -> Any:
        return self._own_response(answer)

    def respond(self, driver: Driver, stale_headers: tuple[str, ...]) -> Any:
        if not self._response.is_stream_consumed:
            return self._with_stream(self._hook.sync_stream, driver, stale_headers)
        return self._with_content(b"".join(iter(driver.read, b"")), stale_headers)


class _AsyncRequest(_Request, AsyncClient):
    """One request of `httpx.AsyncClient`."""

    _chunks: AsyncIterator[bytes]

    async def send_untouched(self) -> Any:
        return await self._original(self._request)

    async def count(self, command: Count) -> bytes:
        with suppress(self._httpx.HTTPError):
            response = await self._original(self._with_body(command.body, command.target))
            return bytes(await response.aread())
        return b""

    async def send(self, command: Send) -> Head:
        with self._copy_to_send(command, is_async=True) as request:
            response = await self._original(request)
        self._chunks = aiter(self._body_of(response))
        return self._head(response)

    async def read(self, seconds: float) -> bytes:
        async for chunk in self._chunks:
            if chunk:
                return chunk
        if self._response:  # No caller has this response, so none closes it.
            await self._response.aclose()
        return b""

    async def answer(self, answer: Answer) -> Any:
        return self._own_response(answer)

    async def respond(self, driver: AsyncDriver, stale_headers: tuple[str, ...]) -> Any:
        if not self._response.is_stream_consumed:
            return self._with_stream(self._hook.async_stream, driver, stale_headers)
        chunks = []
        while chunk := await driver.read():
            chunks.append(chunk)
        return self._with_content(b"".join(chunks), stale_headers)


def _context_of(request: Any) -> RunContext | None:
    headers = request.headers
    note_if_websocket(request.url, headers)
    body, size = None, headers.get("content-length")
    with suppress(RuntimeError):
        body = request.content
    return context_of(request.method, str(request.url), headers, body, int(size) if size else None)
