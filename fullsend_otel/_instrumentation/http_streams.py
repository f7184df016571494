"""The body of a model's reply, read by the gate on its way to the SDK."""

from __future__ import annotations

import asyncio
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import anyio

from fullsend_otel._core.errors import CUT
from fullsend_otel._gate.exchange import Exchange
from fullsend_otel._gate.steps import Cut
from fullsend_otel._waiting import in_asyncio

# A caller may open a stream, and send another request before it reads it. If that request has to
# wait for the stream's hold, the stream is read ahead, as nobody else would read it.
_IDLE_SECONDS = 0.5
# A caller that closes a reply which is about to end waits this long for its usage.
_CLOSING_SECONDS = 2


class _Stream:
    def __init__(self, inner: Any, exchange: Exchange, cut_error: type[Exception]) -> None:
        self._inner, self._exchange, self._cut_error = inner, exchange, cut_error
        self._ready: deque[bytes | Exception] = deque()
        self._ended = False
        self._last_used = time.monotonic()
        # A stream that is dropped unread must not keep its hold. The collector can run inside the
        # run's own lock, so the booking is left to a thread.
        self._on_drop = weakref.finalize(self, _close_in_thread, exchange)
        self._on_drop.atexit = False
        self._is_hurried = False
        exchange.on_wait(partial(_hurry, weakref.ref(self)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def hurry(self) -> None:
        if self._is_idle() and not self._is_hurried:
            self._is_hurried = True
            self._start_reading_ahead()

    def _start_reading_ahead(self) -> object:
        raise NotImplementedError

    def _is_idle(self) -> bool:
        return not self._ended and time.monotonic() - self._last_used > _IDLE_SECONDS

    def _take(self, chunk: bytes | Exception | None) -> None:
        """None is the end of the reply."""
        try:
            if isinstance(chunk, Exception):
                raise chunk
            if chunk != b"":
                self._ready.append(self._exchange.relay(chunk or b""))
        except Exception as error:
            cut = isinstance(error, Cut)
            self._ready.append(self._cut_error(CUT) if cut else error)
            chunk = None
        if chunk is None:
            self._end()

    def _next_ready(self) -> bytes:
        self._last_used = time.monotonic()
        if isinstance(chunk := self._ready.popleft(), Exception):
            raise chunk
        return chunk

    def _end(self) -> None:
        self._ended = True
        self._on_drop.detach()
        self._exchange.close()


class SyncStream(_Stream):
    def __init__(self, inner: Any, exchange: Exchange, cut_error: type[Exception]) -> None:
        self._chunks, self._reading = iter(inner), threading.Lock()
        super().__init__(inner, exchange, cut_error)

    def __iter__(self) -> Iterator[bytes]:
        while self._ready or not self._ended:
            if not self._ready:
                self.read_ahead()
            elif chunk := self._next_ready():
                yield chunk

    def read_ahead(self) -> None:
        with self._reading:
            if not self._ended:
                try:
                    self._take(next(self._chunks, None))
                except Exception as error:
                    self._take(error)

    def close(self) -> None:
        if self._exchange.abandon():
            self._start_reading_ahead().join(_CLOSING_SECONDS)
        self._end()
        self._inner.close()

    def _start_reading_ahead(self) -> threading.Thread:
        reader = threading.Thread(target=self._read_to_end, name="fullsend-http", daemon=True)
        reader.start()
        return reader

    def _read_to_end(self) -> None:
        while not self._ended:
            self.read_ahead()


class AsyncStream(_Stream):
    def __init__(self, inner: Any, exchange: Exchange, cut_error: type[Exception]) -> None:
        self._chunks, self._reading = aiter(inner), anyio.Lock()
        self._spawn = _spawner()
        super().__init__(inner, exchange, cut_error)

    def _start_reading_ahead(self) -> None:
        with suppress(RuntimeError):  # Its event loop has ended.
            self._spawn(self._read_to_end)

    async def _read_to_end(self) -> None:
        while not self._ended:
            await self.read_ahead()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._ready or not self._ended:
            if not self._ready:
                await self.read_ahead()
            elif chunk := self._next_ready():
                yield chunk

    async def read_ahead(self) -> None:
        async with self._reading:
            if not self._ended:
                try:
                    self._take(await anext(self._chunks, None))
                except Exception as error:
                    self._take(error)
                except BaseException:  # a cancellation ends the inner stream too
                    self._take(self._cut_error("the reading of this reply was cancelled"))
                    raise

    async def aclose(self) -> None:
        try:
            with anyio.move_on_after(_CLOSING_SECONDS):
                while not self._ended and self._exchange.abandon():
                    await self.read_ahead()
        finally:
            self._end()
            await self._inner.aclose()


def _spawner() -> Callable[[Callable[[], Any]], object]:
    """A function by which any thread can start a task on the caller's event loop."""
    if in_asyncio():
        loop = asyncio.get_running_loop()
        return lambda work: asyncio.run_coroutine_threadsafe(work(), loop)
    trio = sys.modules["trio"].lowlevel
    return partial(trio.current_trio_token().run_sync_soon, trio.spawn_system_task)


def _hurry(stream: weakref.ref[_Stream]) -> None:
    if alive := stream():
        alive.hurry()


def _close_in_thread(exchange: Exchange) -> None:
    threading.Thread(target=exchange.close, daemon=True).start()
