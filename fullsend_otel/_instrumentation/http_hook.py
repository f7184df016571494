"""Takes this process's model requests to the gate, whichever HTTP client sends them."""

from __future__ import annotations

import asyncio
import sys
import threading
import time
import weakref
from abc import abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import anyio
import h11

from fullsend_otel._apis.registry import OTHER, api_at, is_provider_host, polled_id
from fullsend_otel._core.errors import CUT
from fullsend_otel._core.usage import HTTP
from fullsend_otel._gate.body import MAX_REQUEST_BYTES, path_of, wants_to_see
from fullsend_otel._gate.drive import AsyncDriver, AsyncTransport, Driver, Transport
from fullsend_otel._gate.exchange import READ_ON_SECONDS, Exchange
from fullsend_otel._gate.protocol import Answer, ClientLeft, Cut, Failed, Head
from fullsend_otel._run.context import RunContext, here, note_lost_context
from fullsend_otel._run.exceptions import note_request
from fullsend_otel._run.lock import once_unlocked
from fullsend_otel._run.run_limiter import RunLimiter
from fullsend_otel._waiting import event_loop_caller, in_asyncio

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


# --------------------------------------------------------------------------------------------------
# The body of a model's reply, as an HTTP client's caller reads it.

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
