"""The body of a model's reply, as an HTTP client's caller reads it."""

from __future__ import annotations

import threading
import time
import weakref
from collections import deque
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any

import anyio

from fullsend_otel._core.errors import CUT
from fullsend_otel._gate.commands import Cut
from fullsend_otel._gate.drive import AsyncDriver, Driver
from fullsend_otel._gate.exchange import Exchange
from fullsend_otel._instrumentation.http_hook import spawn
from fullsend_otel._run.lock import once_unlocked
from fullsend_otel._waiting import event_loop_caller

# A caller may open a stream, and send another request before it reads it. If that request has to
# wait for the stream's hold, the stream is read ahead, as nobody else would read it.
_IDLE_SECONDS = 0.5
# A caller that closes a reply which is about to end waits this long for its usage.
_CLOSING_SECONDS = 2


class _Body:
    """Keeps what a driver has read until the caller takes it. It stands in for `inner`."""

    def __init__(self, inner: Any, exchange: Exchange, cut_error: type[Exception]) -> None:
        self._inner = inner
        self._exchange = exchange
        self._cut_error = cut_error
        self._ready: deque[bytes | Exception] = deque()
        self._ended = self._is_hurried = False
        self._last_used = time.monotonic()
        # A stream that is dropped unread must not keep its hold. Garbage collection can happen
        # inside the run's own lock, so the booking is left to a thread.
        self._on_drop = weakref.finalize(self, _close_in_thread, exchange)
        self._on_drop.atexit = False
        exchange.on_wait(partial(_hurry, weakref.ref(self)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def hurry(self) -> None:
        """Start to read ahead of a caller that has left the stream idle."""
        is_idle = not self._ended and time.monotonic() - self._last_used > _IDLE_SECONDS
        if is_idle and not self._is_hurried:
            self._is_hurried = True
            self._start_reading_ahead()

    def _start_reading_ahead(self) -> object:
        raise NotImplementedError

    def _keep(self, part: bytes | Exception) -> None:
        self._ready.append(self._cut_error(CUT) if isinstance(part, Cut) else part)
        if self._exchange.is_over:
            self._end()

    def _next_ready(self) -> bytes:
        self._last_used = time.monotonic()
        if isinstance(part := self._ready.popleft(), Exception):
            raise part
        return part

    def _end(self) -> None:
        self._ended = True
        self._on_drop.detach()
        self._exchange.close()


class SyncStream(_Body):
    """A reply's body, for a blocking client."""

    def __init__(self, inner: Any, driver: Driver, cut_error: type[Exception]) -> None:
        self._driver = driver
        self._reading = threading.Lock()
        super().__init__(inner, driver.exchange, cut_error)

    def __iter__(self) -> Iterator[bytes]:
        while self._ready or not self._ended:
            if not self._ready:
                self._read()
            elif chunk := self._next_ready():
                yield chunk

    def close(self) -> None:
        """Close the connection, once the usage of a reply that is about to end has come."""
        # Garbage collection may call this under the run's lock, which the exchange may wait for.
        once_unlocked(self._close)

    def _close(self) -> None:
        if self._exchange.client_left():
            self._start_reading_ahead().join(_CLOSING_SECONDS)
        self._end()
        self._inner.close()

    def _read(self) -> None:
        with self._reading:
            if not self._ended:
                try:
                    self._keep(self._driver.read())
                except Exception as error:
                    self._keep(error)

    def _start_reading_ahead(self) -> threading.Thread:
        reader = threading.Thread(target=self._read_to_end, name="fullsend-http", daemon=True)
        reader.start()
        return reader

    def _read_to_end(self) -> None:
        while not self._ended:
            self._read()


class AsyncStream(_Body):
    """A reply's body, for an async client."""

    def __init__(self, inner: Any, driver: AsyncDriver, cut_error: type[Exception]) -> None:
        self._driver = driver
        self._reading = anyio.Lock()
        self._call_soon = event_loop_caller()
        super().__init__(inner, driver.exchange, cut_error)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._ready or not self._ended:
            if not self._ready:
                await self._read()
            elif chunk := self._next_ready():
                yield chunk

    async def aclose(self) -> None:
        """Close the connection, once the usage of a reply that is about to end has come."""
        try:
            if self._exchange.client_left():
                with anyio.move_on_after(_CLOSING_SECONDS):
                    await self._read_to_end()
        finally:
            self._end()
            await self._inner.aclose()

    async def _read(self) -> None:
        async with self._reading:
            if not self._ended:
                try:
                    self._keep(await self._driver.read())
                except Exception as error:
                    self._keep(error)
                except BaseException:  # a cancellation ends the inner stream too
                    self._keep(self._cut_error("the reading of this reply was cancelled"))
                    raise

    def _start_reading_ahead(self) -> None:
        self._call_soon(partial(spawn, self._read_to_end))

    async def _read_to_end(self) -> None:
        while not self._ended:
            await self._read()


def _hurry(stream: weakref.ref[_Body]) -> None:
    if alive := stream():
        alive.hurry()


def _close_in_thread(exchange: Exchange) -> None:
    threading.Thread(target=exchange.close, daemon=True).start()
