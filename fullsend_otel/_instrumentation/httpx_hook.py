"""The hook in httpx and httpx2, which most model SDKs use.

httpx closes the connection at a time-out or a cancellation, though the provider finishes a reply
that is not streamed. So such a request is sent from another thread or task, which gets more time
and reads on for the usage, and it is we who time the caller out.
"""

from __future__ import annotations

import asyncio
import contextvars
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from fullsend_otel._gate.commands import Answer, ClientLeft, Count, Failed, Head, Send
from fullsend_otel._gate.drive import AsyncDriver, Driver
from fullsend_otel._gate.exchange import READ_ON_SECONDS
from fullsend_otel._instrumentation.http_hook import (
    AsyncClient,
    Client,
    context_of,
    start_task,
    through_gate,
    through_gate_async,
)
from fullsend_otel._instrumentation.http_streams import AsyncStream, SyncStream
from fullsend_otel._instrumentation.unread import note_if_websocket
from fullsend_otel._run.context import RunContext
from fullsend_otel._waiting import in_asyncio

_CHECK_SECONDS = 0.05
# The clients whose transport is known to say how far a request has come.
_tracing_clients: WeakSet[object] = WeakSet()
# For each client, the threads or tasks that read replies which were given up on.
_readers: WeakKeyDictionary[object, list[Any]] = WeakKeyDictionary()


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


class _Progress:
    """Learns how far one try of a request has come, from the `trace` extension of httpx.

    The client's pool holds this for as long as the connection, so it must not lead to the response:
    a response that its caller drops would then never be collected.
    """

    def __init__(self, client: object, request: Any) -> None:
        self.timeouts = dict(request.extensions.get("timeout") or {})
        self.read_seconds = self.timeouts.get("read")
        # The wait for the reply is to go on after the caller's time-out.
        self.outlasts_caller = False
        # When that wait began, for as long as it lasts.
        self.waiting_since = 0.0
        self._has_left = False
        self._client = client
        self._callers_trace = request.extensions.get("trace")

    @property
    def is_queued(self) -> bool:
        """Whether the request is known not to have left the client."""
        return self._client in _tracing_clients and not self._has_left

    @property
    def is_overdue(self) -> bool:
        """Whether the caller's time-out for the reply has passed."""
        since = self.waiting_since
        return bool(self.read_seconds and since and time.monotonic() - since > self.read_seconds)

    def trace(self, event: str, info: dict[str, Any]) -> Any:
        """Take in a step of the request. A transport that never calls this keeps its time-out."""
        _tracing_clients.add(self._client)
        # A step of our request, and not of a proxy's CONNECT.
        method = getattr(info.get("request"), "method", b"")
        is_ours = event.endswith(".started") and method == b"POST"
        self._has_left |= is_ours
        if "receive_response_headers" in event and self.outlasts_caller:
            self.waiting_since = time.monotonic() if is_ours else 0.0
            if self.read_seconds:
                self.timeouts["read"] = self.read_seconds + (READ_ON_SECONDS if is_ours else 0)
        return self._callers_trace(event, info) if self._callers_trace else None

    async def trace_async(self, event: str, info: dict[str, Any]) -> None:
        """Take in a step of an async client's request."""
        if callers := self.trace(event, info):
            await callers


class _Request:
    """What a blocking and an async request share."""

    def __init__(self, hook: Hook, original: Any, request: Any) -> None:
        self._hook = hook
        self._httpx = hook.httpx
        self._original = original
        self._client = original.__self__
        self._request = request
        self._progress = _Progress(self._client, request)
        # The host's last response, until the caller has it.
        self._response: Any = None
        # The future of a response that another thread or task is waiting for.
        self._pending: Any = None

    def _with_body(self, body: bytes, target: str = "", **extensions: Any) -> Any:
        """Copy the request, with another body and perhaps another path and query."""
        request = self._request
        headers = request.headers.copy()
        if target or body != request.content:
            headers.pop("transfer-encoding", None)
            headers["content-length"] = str(len(body))
        url = request.url.copy_with(raw_path=target.encode()) if target else request.url
        extensions = {**request.extensions, **extensions}
        return self._httpx.Request(
            request.method, url, headers=headers, content=body, extensions=extensions
        )

    def _traced(self, body: bytes, is_async: bool) -> Any:
        self._progress = progress = _Progress(self._client, self._request)
        trace = progress.trace_async if is_async else progress.trace
        return self._with_body(body, timeout=progress.timeouts, trace=trace)

    def _time_out_if_due(self, request: Any) -> None:
        if self._progress.is_overdue:
            raise self._httpx.ReadTimeout("timed out", request=request)

    def _head(self, response: Any) -> Head:
        self._response = response
        headers = dict(response.headers)
        if response.is_stream_consumed:  # Some transports read and decode the body themselves.
            headers["content-encoding"] = ""
        return Head(response.status_code, headers)

    def _failure(self, error: BaseException) -> Failed:
        httpx = self._httpx
        in_reading = httpx.ReadTimeout | httpx.ReadError | httpx.RemoteProtocolError
        may_be_sent = isinstance(error, in_reading) or not isinstance(error, Exception)
        return Failed(sent=may_be_sent and not self._progress.is_queued)

    def _own_response(self, answer: Answer) -> Any:
        return self._httpx.Response(
            answer.status, headers=answer.headers, content=answer.body, request=self._request
        )

    def _with_stream(self, kind: type, driver: object, stale_headers: tuple[str, ...]) -> Any:
        response = self._response
        for name in stale_headers:
            response.headers.pop(name, None)
        response.stream = kind(response.stream, driver, self._httpx.ReadError)
        self._response = None
        return response

    def _note_reader(self, reader: object) -> None:
        _readers[self._client] = [*_busy_readers(self._client), reader]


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
        request = self._traced(command.body, is_async=False)
        if command.streams or not self._progress.read_seconds:
            return self._start_reading(self._original(request))
        self._progress.outlasts_caller = True
        self._pending = pending = Future[Any]()

        def work() -> None:
            try:
                pending.set_result(self._original(request))
            except BaseException as error:
                pending.set_exception(error)

        _start_thread(work)
        while not wait([pending], _CHECK_SECONDS).done:
            self._time_out_if_due(request)
        return self._take_pending()

    def read(self, seconds: float) -> bytes | Head:
        if self._pending:
            return self._take_pending()
        chunk = next(self._chunks, b"")
        if not chunk and self._response:  # No caller has this response, so none closes it.
            self._response.close()
        return chunk

    def outcome(self, error: BaseException) -> ClientLeft | Failed:
        return ClientLeft() if self._pending else self._failure(error)

    def answer(self, answer: Answer) -> Any:
        return self._own_response(answer)

    def respond(self, driver: Driver, stale_headers: tuple[str, ...]) -> Any:
        if not self._response.is_stream_consumed:
            return self._with_stream(self._hook.sync_stream, driver, stale_headers)
        while driver.read():
            pass
        return self._response

    def read_on(self, driver: Driver) -> None:
        def work() -> None:
            with closing(driver.exchange), suppress(Exception):
                driver.read()
            with suppress(Exception):
                pending.result().close()

        if pending := self._pending:
            self._note_reader(_start_thread(work))

    def _take_pending(self) -> Head:
        pending, self._pending = self._pending, None
        return self._start_reading(pending.result())

    def _start_reading(self, response: Any) -> Head:
        parts = [response.content] if response.is_stream_consumed else response.stream
        self._chunks = filter(None, parts)
        return self._head(response)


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
        request = self._traced(command.body, is_async=True)
        if command.streams or not in_asyncio():
            return self._start_reading(await self._original(request))
        self._progress.outlasts_caller = True
        self._pending = pending = asyncio.ensure_future(self._original(request))
        while not (await asyncio.wait([pending], timeout=_CHECK_SECONDS))[0]:
            self._time_out_if_due(request)
        return await self._take_pending()

    async def read(self, seconds: float) -> bytes | Head:
        if self._pending:
            return await self._take_pending()
        async for chunk in self._chunks:
            if chunk:
                return chunk
        if self._response:  # No caller has this response, so none closes it.
            await self._response.aclose()
        return b""

    def outcome(self, error: BaseException) -> ClientLeft | Failed:
        if self._pending and (self._progress.waiting_since or self._pending.done()):
            return ClientLeft()
        return self._failure(error)

    async def answer(self, answer: Answer) -> Any:
        return self._own_response(answer)

    async def respond(self, driver: AsyncDriver, stale_headers: tuple[str, ...]) -> Any:
        if not self._response.is_stream_consumed:
            return self._with_stream(self._hook.async_stream, driver, stale_headers)
        while await driver.read():
            pass
        return self._response

    def read_on(self, driver: AsyncDriver) -> None:
        async def work() -> None:
            with closing(driver.exchange), suppress(Exception):
                async with asyncio.timeout(READ_ON_SECONDS):
                    await driver.read()
            if self._response:
                await self._response.aclose()

        if driver.exchange.abandoned:
            self._note_reader(start_task(work()))
        elif self._pending:
            self._pending.cancel()

    async def _take_pending(self) -> Head:
        pending, self._pending = self._pending, None
        return self._start_reading(await pending)

    def _start_reading(self, response: Any) -> Head:
        is_read = response.is_stream_consumed
        self._chunks = aiter(
            self._httpx.ByteStream(response.content) if is_read else response.stream
        )
        return self._head(response)


def close_after_reading(close: Any, *args: Any, **named: Any) -> Any:
    """Wrap a client's `close`, and put it off until the replies that are read on have ended."""

    def later() -> None:
        for reader in readers:
            reader.join()
        close(*args, **named)

    if not (readers := _busy_readers(close.__self__)):
        return close(*args, **named)
    _start_thread(later)
    return None


async def aclose_after_reading(close: Any, *args: Any, **named: Any) -> Any:
    """Wrap an async client's `aclose` in the same way."""

    async def later() -> None:
        try:
            await asyncio.wait(readers)
        finally:
            await close(*args, **named)

    if not (readers := _busy_readers(close.__self__)):
        return await close(*args, **named)
    start_task(later())
    return None


def _context_of(request: Any) -> RunContext | None:
    note_if_websocket(request.url, request.headers)
    body, size = None, request.headers.get("content-length")
    with suppress(RuntimeError):
        body = request.content
    return context_of(request.method, str(request.url), body, int(size) if size else None)


def _busy_readers(client: object) -> list[Any]:
    return [
        reader
        for reader in _readers.get(client, ())
        if (reader.is_alive() if isinstance(reader, threading.Thread) else not reader.done())
    ]


def _start_thread(work: Callable[[], object]) -> threading.Thread:
    run = contextvars.copy_context().run
    thread = threading.Thread(target=run, args=(work,), name="fullsend-http", daemon=True)
    thread.start()
    return thread
