"""Takes this process's model requests to the gate, whichever HTTP client sends them."""

from __future__ import annotations

import asyncio
import sys
import threading
import weakref
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import closing, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import anyio
import h11

from fullsend_otel._apis.registry import OTHER, api_at, is_provider_host, polled_id
from fullsend_otel._core.usage import HTTP
from fullsend_otel._gate.body import MAX_REQUEST_BYTES, path_of, wants_to_see
from fullsend_otel._gate.commands import Answer, ClientLeft, Failed, Head
from fullsend_otel._gate.drive import AsyncDriver, AsyncTransport, Driver, Transport
from fullsend_otel._gate.exchange import READ_ON_SECONDS, Exchange
from fullsend_otel._run.context import RunContext, here, note_lost_context
from fullsend_otel._run.exceptions import note_request
from fullsend_otel._run.run_limiter import RunLimiter
from fullsend_otel._waiting import in_asyncio

FRAMING_HEADERS = "content-length", "transfer-encoding"
# A streamed body with no type, to a host that is not known, is taken for an upload above this size.
_MAX_UNTYPED_BYTES = 4 * 2**20
# The thread of the event loop that each async request is on.
_loop_threads: weakref.WeakKeyDictionary[Exchange, int] = weakref.WeakKeyDictionary()
# An event loop keeps only weak references to its tasks.
_tasks: set[asyncio.Future[None]] = set()
# One client may send through another, as LiteLLM's httpx does through aiohttp.
_at_the_gate = ContextVar("at_the_gate", default=False)
# The request that this thread or task is sending, for the hooks further down in its client.
_sending: ContextVar[Client | AsyncClient | None] = ContextVar("sending", default=None)


class AbandonedConnection(NamedTuple):
    """A connection on which a whole reply is due, and whose caller has given up.

    Its client would have closed it, so it is in no pool. Both functions are coroutines for an async
    client. `receive` gives the next bytes, and nothing at the end.
    """

    receive: Callable[[], Any]
    close: Callable[[], Any]


class Client(Transport):
    """One request of a blocking HTTP client: its I/O, and how to make that client's responses."""

    # The client's hook sets this when the wait for a whole reply ends in an error.
    abandoned_connection: AbandonedConnection | None = None

    @abstractmethod
    def send_untouched(self) -> Any:
        """Send the request as its caller made it."""

    @abstractmethod
    def answer(self, answer: Answer) -> Any:
        """Make a response of our own answer."""

    @abstractmethod
    def respond(self, driver: Driver, stale_headers: tuple[str, ...]) -> Any:
        """Make a response of the host's reply, with a body that comes from the driver."""

    @abstractmethod
    def was_sent(self, error: BaseException) -> bool:
        """Return whether the request may have reached its host before this error."""

    def outcome(self, error: BaseException) -> ClientLeft | Failed:
        return ClientLeft() if self.abandoned_connection else Failed(self.was_sent(error))

    def wait(self, woken: threading.Event, seconds: float) -> bool:
        return not _blocks_a_request() and woken.wait(seconds)


class AsyncClient(AsyncTransport):
    """One request of an async HTTP client. Its members are those of `Client`."""

    abandoned_connection: AbandonedConnection | None = None

    @abstractmethod
    async def send_untouched(self) -> Any:
        """Send the request as its caller made it."""

    @abstractmethod
    async def answer(self, answer: Answer) -> Any:
        """Make a response of our own answer."""

    @abstractmethod
    async def respond(self, driver: AsyncDriver, stale_headers: tuple[str, ...]) -> Any:
        """Make a response of the host's reply, with a body that comes from the driver."""

    @abstractmethod
    def was_sent(self, error: BaseException) -> bool:
        """Return whether the request may have reached its host before this error."""

    def outcome(self, error: BaseException) -> ClientLeft | Failed:
        return ClientLeft() if self.abandoned_connection else Failed(self.was_sent(error))


def request_being_sent() -> Client | AsyncClient | None:
    """Return the model request that the calling thread or task is sending, if any."""
    return _sending.get()


def response_head(status: int, reason: str, headers: Iterable[tuple[str, object]]) -> bytes:
    """Write a reply's head in HTTP's own bytes, for a client that can only parse a response."""
    lines = [f"HTTP/1.1 {status} {reason}", *(f"{name}: {value}" for name, value in headers)]
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


def start_task(work: Awaitable[None]) -> asyncio.Future[None]:
    """Start a task of asyncio that nobody awaits."""
    task = asyncio.ensure_future(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def spawn(work: Callable[[], Any]) -> None:
    """Start a task that nobody awaits, on asyncio or trio."""
    if in_asyncio():
        start_task(work())
    else:
        sys.modules["trio"].lowlevel.spawn_system_task(work)


def context_of(
    method: str, url: str, headers: Mapping[str, str], body: bytes | None, size: int | None
) -> RunContext | None:
    """Find the run whose gate must see this request, if any.

    `body` is None if it is a stream, whose `size` may be known. The caller then has to read it.
    """
    if _at_the_gate.get():
        return None
    around = here()
    if around:
        note_request(around.run, is_for_a_model=False)
    if not wants_to_see(method, url):
        return None
    inside = around.in_this_process() if around else None
    path = path_of(url)
    api, match = api_at(path)
    names_a_model = "/model" in path or b'"model"' in (body or b"")
    if not inside or inside.run.ended.is_set():
        if match and (names_a_model or is_provider_host(urlsplit(url).hostname or "")):
            note_lost_context("a model request")
        return None
    is_model_host = inside.run.gate.is_model_host(url)
    if polled_id(path):
        return inside
    if body is not None:
        return inside if names_a_model or is_model_host or match else None
    is_paid = is_model_host or bool(match and api is OTHER)
    if (is_paid or match) and _is_worth_reading(headers.get("content-type", ""), size, is_paid):
        return inside
    if is_model_host:
        cause = f"an upload to {urlsplit(url).hostname} is not counted or capped"
        inside.run.note_uncounted(inside.iteration, cause)
    return None


def _is_worth_reading(content_type: str, size: int | None, is_paid: bool) -> bool:
    """Return whether a streamed body may be a model request, and not an upload.

    `is_paid` says that its host or its path is known to cost money. Other services have paths such
    as /messages too.
    """
    if size is not None and size > MAX_REQUEST_BYTES:
        return False
    if content_type.lower().startswith("application/json"):
        return True
    if is_paid:
        return size is not None or not content_type
    return not content_type and (size or 0) <= _MAX_UNTYPED_BYTES


def through_gate(
    inside: RunContext, url: str, headers: Mapping[str, str], body: bytes, client: Client
) -> Any:
    """Send a request, and return the client's own kind of response.

    `headers` has lower-case names.
    """
    exchange = _open(inside, url, headers, body)
    if exchange is None:
        return client.send_untouched()
    if isinstance(exchange, Answer):
        return client.answer(exchange)
    driver = Driver(exchange, client)
    gate_token, sending_token = _at_the_gate.set(True), _sending.set(client)
    try:
        first = driver.start()
        if isinstance(first, Answer):
            return client.answer(first)
        return client.respond(driver, first.stale_headers)
    except BaseException:
        if not exchange.abandoned:
            exchange.close()
        raise
    finally:
        _sending.reset(sending_token)
        _at_the_gate.reset(gate_token)
        if connection := client.abandoned_connection:
            work = partial(_read_on, exchange, connection)
            threading.Thread(target=work, name="fullsend-http", daemon=True).start()


async def through_gate_async(
    inside: RunContext, url: str, headers: Mapping[str, str], body: bytes, client: AsyncClient
) -> Any:
    """Send a request as `through_gate` does, for an async client."""
    exchange = _open(inside, url, headers, body)
    if exchange is None:
        return await client.send_untouched()
    if isinstance(exchange, Answer):
        return await client.answer(exchange)
    _loop_threads[exchange] = threading.get_ident()
    driver = AsyncDriver(exchange, client)
    gate_token, sending_token = _at_the_gate.set(True), _sending.set(client)
    try:
        first = await driver.start()
        if isinstance(first, Answer):
            return await client.answer(first)
        return await client.respond(driver, first.stale_headers)
    except BaseException:
        if not exchange.abandoned:
            exchange.close()
        raise
    finally:
        _sending.reset(sending_token)
        _at_the_gate.reset(gate_token)
        if connection := client.abandoned_connection:
            spawn(partial(_read_on_async, exchange, connection))


def _open(
    inside: RunContext, url: str, headers: Mapping[str, str], body: bytes
) -> Exchange | Answer | None:
    limiter = RunLimiter(inside.run, inside.iteration, HTTP)
    opened = inside.run.gate.open_for_hook(limiter, url, headers, body)
    if opened:
        note_request(inside.run, is_for_a_model=True)
    return opened


def _blocks_a_request() -> bool:
    """Return whether waiting in this thread would keep one of its async requests from ending."""
    requests = filter(None, (reference() for reference in _loop_threads.keyrefs()))
    return any(each.in_flight and _loop_threads[each] == threading.get_ident() for each in requests)


# --------------------------------------------------------------------------------------------------
# Reads a reply whose caller has given up, as the provider finishes it and charges for it.


class _AbandonedReply:
    """Parses the bytes that come on an `AbandonedConnection`, and gives them to the exchange."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._http = h11.Connection(h11.CLIENT)
        # It takes a reply only once it has seen a request.
        self._http.send(h11.Request(method="POST", target="/", headers=[("host", "host")]))
        self._http.send(h11.EndOfMessage())

    def feed(self, data: bytes) -> None:
        """Take in more bytes, or none at the end. Raises if the reply is not whole."""
        self._http.receive_data(data)
        while self._exchange.abandoned and (event := self._http.next_event()) is not h11.NEED_DATA:
            if isinstance(event, h11.Response):
                headers = {name.decode(): text.decode("latin-1") for name, text in event.headers}
                self._exchange.advance(Head(event.status_code, headers))
            elif isinstance(event, h11.Data):
                self._exchange.advance(bytes(event.data))
            elif not isinstance(event, h11.InformationalResponse):
                self._exchange.advance(b"")


def _read_on(exchange: Exchange, connection: AbandonedConnection) -> None:
    reply, is_due = _AbandonedReply(exchange), exchange.abandoned
    with suppress(Exception), closing(connection):
        while exchange.abandoned:
            reply.feed(connection.receive())
    if is_due:
        exchange.close()


async def _read_on_async(exchange: Exchange, connection: AbandonedConnection) -> None:
    reply, is_due = _AbandonedReply(exchange), exchange.abandoned
    try:
        with suppress(Exception), anyio.move_on_after(READ_ON_SECONDS):
            while exchange.abandoned:
                reply.feed(await connection.receive())
    finally:
        if is_due:
            exchange.close()
        with suppress(Exception):
            await connection.close()
