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
from fullsend_otel._gate.drive import AsyncDriver
from fullsend_otel._gate.protocol import Answer, Count, Cut, Head, Send
from fullsend_otel._instrumentation.http_hook import (
    AbandonedConnection,
    AsyncClient,
    context_of,
    request_being_sent,
    response_head,
    start_task,
    through_gate_async,
)
from fullsend_otel._instrumentation.unread import note_if_websocket

# A caller that looks only at the status would leave before the usage. So a whole reply is handed
# over once its body has come, or after this long.
_WHOLE_REPLY_SECONDS = 0.5


async def request(original: Any, *args: Any, **named: Any) -> Any:
    """Wrap a session's `_request`, and add our middleware to the caller's."""
    session = original.__self__
    own, decodes = named.get("middlewares"), named.get("auto_decompress")
    gate = partial(_gate, session.auto_decompress if decodes is None else decodes)
    middlewares = (*(session._middlewares if own is None else own), gate)  # noqa: SLF001
    return await original(*args, **named | {"middlewares": middlewares})


async def start(original: Any, connection: Any) -> Any:
    """Wrap a response's wait for its head, to keep the connection if that wait is given up."""
    try:
        return await original(connection)
    except (TimeoutError, asyncio.CancelledError):
        sending, protocol = request_being_sent(), connection.protocol
        if isinstance(sending, _Request) and sending.awaits_whole_reply and protocol.transport:
            # The pool closes a protocol with no transport, and frees the place.
            transport, protocol.transport = protocol.transport, None
            sending.abandoned_connection = _taken_over(transport)
        raise


def _taken_over(transport: asyncio.Transport) -> AbandonedConnection:
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    transport.set_protocol(protocol)
    protocol.connection_made(transport)

    async def close() -> None:
        transport.abort()

    return AbandonedConnection(partial(reader.read, 2**16), close)


async def _gate(decodes: bool, request: Any, handler: Any) -> Any:
    payload, url = request.body, str(request.url)
    note_if_websocket(url, request.headers)
    known = None
    if not payload or isinstance(payload, aiohttp.BytesPayload):
        known = await payload.as_bytes() if payload else b""
    size = payload.size if payload else 0
    if not (inside := context_of(request.method, url, request.headers, known, size)):
        return await handler(request)
    content = known or (await payload.as_bytes() if payload else b"")
    headers = {name.lower(): value for name, value in request.headers.items()}
    if request.compress:  # That happens only as it is sent.
        headers.pop("content-encoding", None)
    client = _Request(request, handler, content, decodes)
    return await through_gate_async(inside, url, headers, content, client)


class _Request(AsyncClient):
    """One request of a session. If that `decodes`, a reply's body comes decompressed."""

    # The host's last reply, and its own body.
    _response: Any
    _source: Any

    def __init__(self, request: Any, handler: Any, body: bytes, decodes: bool) -> None:
        # The request itself is on its way, and asks for no stream.
        self.awaits_whole_reply = False
        self._request = request
        self._handler = handler
        self._body = body
        self._decodes = decodes
        self._streams = self._chunk_has_ended = False

    async def send_untouched(self) -> Any:
        return await self._handler(self._request)

    async def count(self, command: Count) -> bytes:
        # The same request is sent, so that it has the same auth, proxy and certificates.
        request, url = self._request, self._request.url
        await self._set_body(command.body)
        request.url = type(url)(f"{url.origin()}{command.target}", encoded=True)
        try:
            with suppress(aiohttp.ClientError, TimeoutError):
                return bytes(await (await self._handler(request)).read())
        finally:
            request.url = url
        return b""

    async def send(self, command: Send) -> Head:
        await self._set_body(command.body)
        self._streams = command.streams
        self.awaits_whole_reply = not command.streams
        try:
            self._response = response = await self._handler(self._request)
        finally:
            self.awaits_whole_reply = False
        self._source = response.content
        headers = {name.lower(): value for name, value in response.headers.items()}
        if self._decodes:
            headers["content-encoding"] = ""
        return Head(response.status, headers)

    async def read(self, seconds: float) -> bytes:
        while not self._source.at_eof():  # aiohttp's one empty body gives empty chunks for ever.
            data, ends_a_chunk = await self._source.readchunk()
            if data or not ends_a_chunk:
                self._chunk_has_ended |= ends_a_chunk and bool(data)
                return bytes(data)
        return b""

    def was_sent(self, error: BaseException) -> bool:
        unsent = aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
        return not isinstance(error, unsent)

    async def answer(self, answer: Answer) -> Any:
        async with aiohttp.ClientSession(connector=_AnswerConnector(answer)) as session:
            return await session.get(self._request.url)

    async def respond(self, driver: AsyncDriver, stale_headers: tuple[str, ...]) -> Any:
        response = self._response
        if stale_headers:
            _drop_headers(response, stale_headers)
        if self._source is aiohttp.streams.EMPTY_PAYLOAD:
            await driver.read()
            return response
        response.content = body = _RelayedBody(limit=self._source.get_read_buffer_limits()[0])
        task = start_task(self._relay(driver, body))
        task.add_done_callback(lambda _: driver.exchange.close())  # It may never start.
        body.on_error = task.cancel
        if not self._streams and response.content_type == "application/json":
            await asyncio.wait([task], timeout=_WHOLE_REPLY_SECONDS)
        return response

    async def _set_body(self, body: bytes) -> None:
        if body != self._body:
            await self._request.update_body(body)
            self._body = body

    async def _relay(self, driver: AsyncDriver, body: _RelayedBody) -> None:
        """Read ahead of the caller, so that no request waits for the hold of an unread stream."""
        try:
            if self._response.headers.get("transfer-encoding", "").lower() == "chunked":
                body.begin_http_chunk_receiving()
            while data := await driver.read():
                body.feed_data(data)
                if self._chunk_has_ended:
                    self._chunk_has_ended = False
                    body.end_http_chunk_receiving()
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

    def __init__(self, limit: int) -> None:
        connection: Any = _NoConnection()
        super().__init__(connection, limit, loop=asyncio.get_running_loop())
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
