"""The hook in httpx and httpx2, which most model SDKs use."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from fullsend_otel._gate.exchange import Exchange
from fullsend_otel._gate.steps import Answer
from fullsend_otel._instrumentation.http_hook import (
    Client,
    place_of,
    through_gate,
    through_gate_async,
)
from fullsend_otel._instrumentation.http_streams import AsyncStream, SyncStream
from fullsend_otel._instrumentation.httpx_sending import Sending
from fullsend_otel._instrumentation.unread import note_if_websocket
from fullsend_otel._run.ambient import Place


class Hook:
    """Wraps the client's last step, after its auth and before any transport, the user's own too."""

    def __init__(self, httpx: ModuleType) -> None:
        self._httpx = httpx
        self._sync = type("MeteredStream", (SyncStream, httpx.SyncByteStream), {})
        self._async = type("MeteredStream", (AsyncStream, httpx.AsyncByteStream), {})

    def send(self, original: Callable[[Any], Any], request: Any) -> Any:
        if not (place := _place_of(request)):
            return original(request)

        def send(exchange: Exchange, body: bytes) -> Any:
            return self._sending(original, exchange, self._sync).send(self._copy(request, "", body))

        client = Client(
            partial(original, request),
            send,
            self._httpx.Response.read,
            lambda count: original(self._copy(request, *count)),
            partial(self._answer, request),
            (self._httpx.HTTPError,),
        )
        return through_gate(place, str(request.url), dict(request.headers), request.read(), client)

    async def send_async(self, original: Callable[[Any], Any], request: Any) -> Any:
        if not (place := _place_of(request)):
            return await original(request)

        async def send(exchange: Exchange, body: bytes) -> Any:
            sending = self._sending(original, exchange, self._async)
            return await sending.send_async(self._copy(request, "", body))

        async def answer(answer: Answer) -> Any:
            return self._answer(request, answer)

        client = Client(
            partial(original, request),
            send,
            self._httpx.Response.aread,
            lambda count: original(self._copy(request, *count)),
            answer,
            (self._httpx.HTTPError,),
        )
        url, headers, body = str(request.url), dict(request.headers), await request.aread()
        return await through_gate_async(place, url, headers, body, client)

    def _sending(self, original: Any, exchange: Exchange, stream_type: type) -> Sending:
        metered = partial(self._metered, exchange, stream_type)
        return Sending(self._httpx, original, exchange, metered)

    def _copy(self, request: Any, target: str, body: bytes) -> Any:
        if not target and body == request.content:
            return request
        headers = request.headers.copy()
        headers.pop("transfer-encoding", None)
        headers["content-length"] = str(len(body))
        url = request.url.copy_with(raw_path=target.encode()) if target else request.url
        return self._httpx.Request(
            request.method, url, headers=headers, content=body, extensions=request.extensions
        )

    def _answer(self, request: Any, answer: Answer) -> Any:
        status, headers = answer.status, answer.headers
        return self._httpx.Response(status, headers=headers, content=answer.body, request=request)

    def _metered(self, exchange: Exchange, stream_type: type, response: Any) -> Any:
        # Some transports read and decode the whole body themselves.
        is_read = response.is_stream_consumed
        headers = dict(response.headers) | ({"content-encoding": ""} if is_read else {})
        stale = exchange.reply_started(response.status_code, headers)
        if exchange.edit_was_rejected:
            return response
        if is_read:
            exchange.relay(response.content)
            exchange.relay(b"")
            exchange.close()
        else:
            for name in stale:
                response.headers.pop(name, None)
            response.stream = stream_type(response.stream, exchange, self._httpx.ReadError)
        return response


def _place_of(request: Any) -> Place | None:
    note_if_websocket(request.url, request.headers)
    body, size = None, request.headers.get("content-length")
    with suppress(RuntimeError):
        body = request.content
    return place_of(request.method, str(request.url), body, size and int(size))
