"""Goes on reading a reply that its caller has given up on, as the provider will finish it anyway.

httpx closes the connection at a time-out or a cancellation. So the request is sent from another
thread or task, which gets more time, and it is we who time the caller out.
"""

from __future__ import annotations

import asyncio
import contextvars
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from typing import Any

from fullsend_otel._gate.exchange import READ_ON_SECONDS, Exchange

_CHECK_SECONDS = 0.05
# An event loop keeps only weak references to its tasks.
_readers: set[asyncio.Task[None]] = set()


class Outlasting:
    """One request. It learns how far it has come from the `trace` extension of httpx."""

    def __init__(self, httpx: Any, request: Any, exchange: Exchange) -> None:
        self._httpx, self._request, self._exchange = httpx, request, exchange
        self._timeouts = dict(request.extensions.get("timeout") or {})
        self._callers_trace = request.extensions.get("trace")
        self.seconds = self._timeouts.get("read")
        # When the wait for the reply began, for as long as it lasts.
        self._since = 0.0

    def send(self, original: Callable[[Any], Any], metered: Callable[[Any], Any]) -> Any:
        request, reply = self._traced_request(self._trace), Future[Any]()

        def work() -> None:
            try:
                reply.set_result(original(request))
            except BaseException as error:
                reply.set_exception(error)

        def read_on(_: object) -> None:
            with closing(self._exchange), suppress(Exception):
                metered(reply.result()).read()

        context = contextvars.copy_context()
        threading.Thread(
            target=context.run, args=(work,), name="fullsend-http", daemon=True
        ).start()
        try:
            while not wait([reply], _CHECK_SECONDS).done:
                self._time_out_if_due()
        except BaseException:
            self._exchange.abandon()
            reply.add_done_callback(read_on)
            raise
        return metered(reply.result())

    async def send_async(
        self, original: Callable[[Any], Awaitable[Any]], metered: Callable[[Any], Any]
    ) -> Any:
        reply = asyncio.ensure_future(original(self._traced_request(self._trace_async)))

        async def read_on() -> None:
            with closing(self._exchange), suppress(Exception):
                async with asyncio.timeout(READ_ON_SECONDS):
                    await metered(await reply).aread()

        try:
            while not (await asyncio.wait([reply], timeout=_CHECK_SECONDS))[0]:
                self._time_out_if_due()
        except BaseException:
            if (self._since or reply.done()) and self._exchange.abandon():
                _readers.add(reader := asyncio.ensure_future(read_on()))
                reader.add_done_callback(_readers.discard)
            else:
                reply.cancel()
            raise
        return metered(reply.result())

    def _traced_request(self, trace: Callable[[str, Any], object]) -> Any:
        request = self._request
        extensions = {**request.extensions, "timeout": self._timeouts, "trace": trace}
        parts = {"headers": request.headers, "content": request.content, "extensions": extensions}
        return self._httpx.Request(request.method, request.url, **parts)

    def _trace(self, event: str, info: dict[str, Any]) -> Any:
        # A transport that tells of no events keeps its own time-out.
        if event.endswith("receive_response_headers.started"):
            if info["request"].method == b"POST":  # and not a proxy's CONNECT
                self._since = time.monotonic()
                self._timeouts["read"] = self.seconds and self.seconds + READ_ON_SECONDS
        elif "receive_response_headers" in event:
            self._since, self._timeouts["read"] = 0.0, self.seconds
        return self._callers_trace and self._callers_trace(event, info)

    async def _trace_async(self, event: str, info: dict[str, Any]) -> None:
        if callers := self._trace(event, info):
            await callers

    def _time_out_if_due(self) -> None:
        if self.seconds and (since := self._since) and time.monotonic() - since > self.seconds:
            raise self._httpx.ReadTimeout("timed out", request=self._request)
