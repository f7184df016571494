"""The hook in aiohttp, as the last of a session's middlewares."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler

from fullsend_otel._core.errors import CUT
from fullsend_otel._gate.commands import Answer, Count, Cut, Failed, Head, Send
from fullsend_otel._gate.drive import AsyncDriver
from fullsend_otel._instrumentation.http_hook import (
    FRAMING_HEADERS,
    AsyncClient,
    context_of,
    response_head,
    start_task,
    through_gate_async,
)
from fullsend_otel._instrumentation.unread import note_if_websocket


async def request(original: Any, *args: Any, **named: Any) -> Any:
    """Wrap a session's `_request`, and add our middleware to the caller's."""
    session = original.__self__
    own, decodes = named.get("middlewares"), named.get("auto_decompress")
    gate = partial(_gate, session.auto_decompress if decodes is None else decodes)
    middlewares = (*(session._middlewares if own is None else own), gate)  # noqa: SLF001
    return await original(*args, **named | {"middlewares": middlewares})


async def _gate(decodes: bool, request: Any, handler: Any) -> Any:
    payload, url = request.body, str(request.url)
    note_if_websocket(url, request.headers)
    known = await payload.as_bytes() if isinstance(payload, aiohttp.BytesPayload) else None
    if not (inside := context_of(request.method, url, known, payload.size if payload else 0)):
        return await handler(request)
    content = known or (await payload.as_bytes() if payload else b"")
    headers = {name.lower(): value for name, value in request.headers.items()}
    if request.compress:  # That happens only as it is sent.
        headers.pop("content-encoding", None)
    client = _Request(request, handler, headers, content, decodes)
    return await through_gate_async(inside, url, headers, content, client)


class _Request(AsyncClient):
    """One request of a session. If that `decodes`, a reply's body comes decompressed."""

    # The host's last reply, its own body, and whether the request asked for a stream.
    _response: Any
    _source: Any
    _streams: bool

    def __init__(
        self, request: Any, handler: Any, headers: dict[str, str], body: bytes, decodes: bool
    ) -> None:
        self._request = request
        self._handler = handler
        self._headers = headers
        self._body = body
        self._decodes = decodes

    async def send_untouched(self) -> Any:
        return await self._handler(self._request)

    async def count(self, command: Count) -> bytes:
        request = self._request
        headers = {
            name: text for name, text in self._headers.items() if name not in FRAMING_HEADERS
        }
        with suppress(aiohttp.ClientError, TimeoutError):
            response = await request.session.post(
                f"{request.url.origin()}{command.target}",
                data=command.body,
                headers=headers,
                proxy=request.proxy,
                ssl=request.ssl,
            )
            return bytes(await response.read())
        return b""

    async def send(self, command: Send) -> Head:
        if command.body != self._body:
            await self._request.update_body(command.body)
            self._body = command.body
        self._response = response = await self._handler(self._request)
        self._source = response.content
        self._streams = command.streams
        headers = {name.lower(): value for name, value in response.headers.items()}
        if self._decodes:
            headers["content-encoding"] = ""
        return Head(response.status, headers)

    async def read(self, seconds: float) -> bytes:
        return bytes(await self._source.readany())

    def outcome(self, error: BaseException) -> Failed:
        unsent = aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
        return Failed(sent=not isinstance(error, unsent))

    async def answer(self, answer: Answer) -> Any:
        async with aiohttp.ClientSession(connector=_AnswerConnector(answer)) as session:
            return await session.get(self._request.url)

    async def respond(self, driver: AsyncDriver, stale_headers: tuple[str, ...]) -> Any:
        response = self._response
        if stale_headers:
            _drop_headers(response, stale_headers)
        response.content = body = _RelayedBody()
        relaying = self._relay(driver, body)
        if self._streams:
            task = start_task(relaying)
            # It may be cancelled before it starts.
            task.add_done_callback(lambda _: driver.exchange.close())
            body.on_error = task.cancel
        else:  # A caller that looks only at the status would leave before the usage.
            await relaying
        return response

    async def _relay(self, driver: AsyncDriver, body: _RelayedBody) -> None:
        """Read ahead of the caller, so that no request waits for the hold of an unread stream."""
        try:
            while data := await driver.read():
                body.feed_data(data)
            body.feed_eof()
        except Cut:
            body.set_exception(aiohttp.ClientPayloadError(CUT))
        except Exception as error:
            body.set_exception(error)
        finally:
            if not self._source.is_eof():
                self._response.close()


def _drop_headers(response: Any, names: tuple[str, ...]) -> None:
    """Take headers out of a response, which has no public way to do so."""
    headers = response.headers.copy()
    for name in names:
        headers.popall(name, None)
    response._headers = response._cache["headers"] = type(response.headers)(headers)  # noqa: SLF001


class _RelayedBody(aiohttp.StreamReader):
    """The body that the caller reads. aiohttp gives it an error when the caller leaves it."""

    def __init__(self) -> None:
        connection: Any = _NoConnection()
        super().__init__(connection, 2**16, loop=asyncio.get_running_loop())
        self.on_error: Callable[[], object] = lambda: None

    def set_exception(self, *error: Any, **named: Any) -> None:
        """Fail the caller's reads, and stop the relay."""
        super().set_exception(*error, **named)
        self.on_error()


class _AnswerConnector(aiohttp.BaseConnector):
    """Gives a connection on which our answer has come, as aiohttp can only parse a response."""

    def __init__(self, answer: Answer) -> None:
        super().__init__()
        fields = [*answer.headers, ("content-length", len(answer.body)), ("connection", "close")]
        self._reply = response_head(answer.status, "Not sent", fields) + answer.body

    async def _create_connection(self, *args: Any, **named: Any) -> ResponseHandler:
        connection: Any = _NoConnection()
        protocol = ResponseHandler(asyncio.get_running_loop())
        protocol.connection_made(connection)
        protocol.data_received(self._reply)
        return protocol


class _NoConnection:
    """Stands in for a connection: it drops what is written, and is never paused."""

    connected = True

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **named: None
