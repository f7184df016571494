"""The hook in aiohttp, as the last of a session's middlewares."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import aiohttp

from fullsend_otel._core.errors import CUT
from fullsend_otel._gate.exchange import Exchange
from fullsend_otel._gate.steps import Answer, Count, Cut
from fullsend_otel._instrumentation.http_hook import (
    FRAMING_HEADERS,
    Client,
    place_of,
    response_head,
    start_task,
    through_gate_async,
)
from fullsend_otel._instrumentation.unread import note_if_websocket


async def request(original: Any, *args: Any, **named: Any) -> Any:
    session = original.__self__
    own, decodes = named.get("middlewares"), named.get("auto_decompress")
    gate = partial(_gate, session.auto_decompress if decodes is None else decodes)
    middlewares = (*(session._middlewares if own is None else own), gate)  # noqa: SLF001
    return await original(*args, **named | {"middlewares": middlewares})


async def _gate(decodes: bool, request: Any, handler: Any) -> Any:
    payload, url = request.body, str(request.url)
    note_if_websocket(url, request.headers)
    known = await payload.as_bytes() if isinstance(payload, aiohttp.BytesPayload) else None
    if not (place := place_of(request.method, url, known, payload.size if payload else 0)):
        return await handler(request)
    content = known or (await payload.as_bytes() if payload else b"")
    headers = {name.lower(): value for name, value in request.headers.items()}
    if request.compress:  # That happens only as it is sent.
        headers.pop("content-encoding", None)

    async def send(exchange: Exchange, body: bytes) -> Any:
        if body != content or request.body is not payload:
            await request.update_body(body)
        try:
            response = await handler(request)
        except BaseException as error:
            unsent = aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
            exchange.close(sent=not isinstance(error, unsent))
            raise
        return await _metered(exchange, response, decodes)

    async def count(count: Count) -> Any:
        return await request.session.post(
            f"{request.url.origin()}{count.target}",
            data=count.body,
            headers={name: value for name, value in headers.items() if name not in FRAMING_HEADERS},
            proxy=request.proxy,
            ssl=request.ssl,
        )

    errors = aiohttp.ClientError, TimeoutError
    read = aiohttp.ClientResponse.read
    client = Client(partial(handler, request), send, read, count, _response_of, errors)
    return await through_gate_async(place, url, headers, content, client)


async def _metered(exchange: Exchange, response: Any, decodes: bool) -> Any:
    headers = {name.lower(): value for name, value in response.headers.items()}
    exchange.reply_started(response.status, headers | ({"content-encoding": ""} if decodes else {}))
    if exchange.edit_was_rejected:
        return response
    source, response.content = response.content, _Relayed()
    relaying = _relay(exchange, response, source, response.content)
    if exchange.request.streams:
        task = start_task(relaying)
        task.add_done_callback(lambda _: exchange.close())  # if it is cancelled before it starts
        response.content.on_error = task.cancel
    else:  # A caller that looks only at the status would leave before the usage.
        await relaying
    return response


async def _relay(exchange: Exchange, response: Any, source: Any, target: Any) -> None:
    """Reads ahead of the caller, so no request waits for the hold of a stream that lies unread."""
    try:
        async for chunk in source.iter_any():
            target.feed_data(exchange.relay(chunk))
        target.feed_data(exchange.relay(b""))
        target.feed_eof()
    except Exception as error:
        is_cut = isinstance(error, Cut)
        target.set_exception(aiohttp.ClientPayloadError(CUT) if is_cut else error)
    finally:
        exchange.close()
        if not source.is_eof():
            response.close()


class _Relayed(aiohttp.StreamReader):
    """The body that the caller reads. aiohttp gives it an error when the caller leaves it."""

    def __init__(self) -> None:
        connection: Any = _NoFlowControl()
        super().__init__(connection, 2**16, loop=asyncio.get_running_loop())
        self.on_error: Callable[[], object] = lambda: None

    def set_exception(self, *error: Any, **named: Any) -> None:
        super().set_exception(*error, **named)
        self.on_error()


class _NoFlowControl:
    """A model's reply fits in memory, so its connection is never paused."""

    connected = True

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **named: None


async def _response_of(answer: Answer) -> Any:
    """aiohttp makes a response only from a connection, so ours is served once, on loopback."""
    fields = [*answer.headers, ("content-length", len(answer.body)), ("connection", "close")]
    head = response_head(answer.status, "Not sent", fields)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await reader.readuntil(b"\r\n\r\n")
        writer.write(head + answer.body)
        writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    async with server, aiohttp.ClientSession() as session:
        response = await session.get(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        await response.content.wait_eof()
        return response
