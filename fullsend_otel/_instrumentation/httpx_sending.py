"""Sends an admitted request, and goes on reading a reply that its caller has given up on.

httpx closes the connection at a time-out or a cancellation, though the provider finishes a reply
that is not streamed. So such a request is sent from another thread or task, which gets more time,
and it is we who time the caller out.
"""

from __future__ import annotations

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from fullsend_otel._gate.exchange import READ_ON_SECONDS, Exchange
from fullsend_otel._instrumentation.http_hook import start_task
from fullsend_otel._waiting import in_asyncio

_CHECK_SECONDS = 0.05
# The clients whose transport is known to say how far a request has come.
_tracing_clients: WeakSet[object] = WeakSet()
# For each client, the threads or tasks that read replies which were given up on.
_readers: WeakKeyDictionary[object, list[Any]] = WeakKeyDictionary()


class Sending:
    """One request. It learns how far it has come from the `trace` extension of httpx."""

    def __init__(
        self, httpx: Any, original: Any, exchange: Exchange, metered: Callable[[Any], Any]
    ) -> None:
        self._httpx, self._original, self._client = httpx, original, original.__self__
        self._exchange, self._metered = exchange, metered
        self._has_left = self._outlasts = False
        # When the wait for the reply began, for as long as it lasts.
        self._since = 0.0

    def send(self, request: Any) -> Any:
        request = self._traced(request, self._trace)
        with self._closing_on_error():
            if self._exchange.request.streams or not self._seconds:
                return self._metered(self._original(request))
            reply, self._outlasts = Future[Any](), True

            def work() -> None:
                try:
                    reply.set_result(self._original(request))
                except BaseException as error:
                    reply.set_exception(error)

            def read_on() -> None:
                with closing(self._exchange), suppress(Exception):
                    self._metered(reply.result()).read()

            _start_thread(work)
            try:
                while not wait([reply], _CHECK_SECONDS).done:
                    self._time_out_if_due(request)
            except BaseException:
                self._exchange.abandon()
                self._note_reader(_start_thread(read_on))
                raise
            return self._metered(reply.result())

    async def send_async(self, request: Any) -> Any:
        request = self._traced(request, self._trace_async)
        with self._closing_on_error():
            if self._exchange.request.streams or not in_asyncio():
                return self._metered(await self._original(request))
            reply, self._outlasts = asyncio.ensure_future(self._original(request)), True

            async def read_on() -> None:
                with closing(self._exchange), suppress(Exception):
                    async with asyncio.timeout(READ_ON_SECONDS):
                        await self._metered(await reply).aread()

            try:
                while not (await asyncio.wait([reply], timeout=_CHECK_SECONDS))[0]:
                    self._time_out_if_due(request)
            except BaseException:
                if (self._since or reply.done()) and self._exchange.abandon():
                    self._note_reader(start_task(read_on()))
                else:
                    reply.cancel()
                raise
            return self._metered(reply.result())

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            httpx = self._httpx
            in_reading = httpx.ReadTimeout | httpx.ReadError | httpx.RemoteProtocolError
            maybe = isinstance(error, in_reading) or not isinstance(error, Exception)
            queued = self._client in _tracing_clients and not self._has_left
            if not self._exchange.abandoned:
                self._exchange.close(sent=maybe and not queued)
            raise

    def _traced(self, request: Any, trace: Callable[[str, Any], object]) -> Any:
        self._callers_trace = request.extensions.get("trace")
        self._timeouts = dict(request.extensions.get("timeout") or {})
        self._seconds = self._timeouts.get("read")
        extensions = {**request.extensions, "timeout": self._timeouts, "trace": trace}
        parts = {"headers": request.headers, "content": request.content, "extensions": extensions}
        return self._httpx.Request(request.method, request.url, **parts)

    def _trace(self, event: str, info: dict[str, Any]) -> Any:
        """A transport that never calls this keeps its own time-out."""
        _tracing_clients.add(self._client)
        # A step of our request, and not of a proxy's CONNECT.
        is_ours = (
            event.endswith(".started") and getattr(info.get("request"), "method", 0) == b"POST"
        )
        self._has_left |= is_ours
        if "receive_response_headers" in event and self._outlasts:
            self._since = time.monotonic() if is_ours else 0.0
            self._timeouts["read"] = self._seconds and self._seconds + READ_ON_SECONDS * is_ours
        return self._callers_trace and self._callers_trace(event, info)

    async def _trace_async(self, event: str, info: dict[str, Any]) -> None:
        if callers := self._trace(event, info):
            await callers

    def _time_out_if_due(self, request: Any) -> None:
        if self._seconds and (since := self._since) and time.monotonic() - since > self._seconds:
            raise self._httpx.ReadTimeout("timed out", request=request)

    def _note_reader(self, reader: object) -> None:
        _readers[self._client] = [*_busy_readers(self._client), reader]


def close_after_reading(close: Any, *args: Any, **named: Any) -> Any:
    """Closing a client would end the reading of its replies, so it is put off until they end."""
    if not (readers := _busy_readers(close.__self__)):
        return close(*args, **named)
    _start_thread(lambda: ([reader.join() for reader in readers], close(*args, **named)))
    return None


async def aclose_after_reading(close: Any, *args: Any, **named: Any) -> Any:
    async def later() -> None:
        try:
            await asyncio.wait(readers)
        finally:
            await close(*args, **named)

    if not (readers := _busy_readers(close.__self__)):
        return await close(*args, **named)
    start_task(later())
    return None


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
