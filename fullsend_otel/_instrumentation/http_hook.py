"""Takes this process's model requests to the gate, whichever HTTP client sends them."""

from __future__ import annotations

import asyncio
import threading
import weakref
from abc import abstractmethod
from collections.abc import Awaitable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

from fullsend_otel._apis.registry import OTHER, api_at, is_provider_host, polled_id
from fullsend_otel._core.usage import HTTP
from fullsend_otel._gate.body import MAX_REQUEST_BYTES, path_of, wants_to_see
from fullsend_otel._gate.commands import Answer
from fullsend_otel._gate.drive import AsyncDriver, AsyncTransport, Driver, Transport
from fullsend_otel._gate.exchange import Exchange
from fullsend_otel._run.context import RunContext, here, note_lost_context
from fullsend_otel._run.run_limiter import RunLimiter

FRAMING_HEADERS = "content-length", "transfer-encoding"
# The thread of the event loop that each async request is on.
_loop_threads: weakref.WeakKeyDictionary[Exchange, int] = weakref.WeakKeyDictionary()
# An event loop keeps only weak references to its tasks.
_tasks: set[asyncio.Future[None]] = set()
# One client may send through another, as LiteLLM's httpx does through aiohttp.
_at_the_gate = ContextVar("at_the_gate", default=False)


class Client(Transport):
    """One request of a blocking HTTP client: its I/O, and how to make that client's responses."""

    @abstractmethod
    def send_untouched(self) -> Any:
        """Send the request as its caller made it."""

    @abstractmethod
    def answer(self, answer: Answer) -> Any:
        """Make a response of our own answer."""

    @abstractmethod
    def respond(self, driver: Driver, stale_headers: tuple[str, ...]) -> Any:
        """Make a response of the host's reply, with a body that comes from the driver."""

    def read_on(self, driver: Driver) -> None:
        """Go on reading, in the background, after an error whose outcome was `ClientLeft`."""

    def wait(self, woken: threading.Event, seconds: float) -> bool:
        return not _blocks_a_request() and woken.wait(seconds)


class AsyncClient(AsyncTransport):
    """One request of an async HTTP client. Its methods are those of `Client`."""

    @abstractmethod
    async def send_untouched(self) -> Any:
        """Send the request as its caller made it."""

    @abstractmethod
    async def answer(self, answer: Answer) -> Any:
        """Make a response of our own answer."""

    @abstractmethod
    async def respond(self, driver: AsyncDriver, stale_headers: tuple[str, ...]) -> Any:
        """Make a response of the host's reply, with a body that comes from the driver."""

    def read_on(self, driver: AsyncDriver) -> None:
        """Go on reading, in the background, after an error whose outcome was `ClientLeft`."""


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


def context_of(method: str, url: str, body: bytes | None, size: int | None) -> RunContext | None:
    """Find the run whose gate must see this request, if any. `body` is None if it is a stream."""
    if _at_the_gate.get() or not wants_to_see(method, url):
        return None
    around = here()
    inside = around.in_this_process() if around else None
    path = path_of(url)
    api, match = api_at(path)
    # The body of any other service's request may be a long stream, and is left alone.
    names_a_model = "/model" in path or b'"model"' in (body or b"")
    if inside and not inside.run.ended.is_set():
        may_cost = names_a_model or inside.run.gate.is_model_host(url)
        is_short = size is not None and size <= MAX_REQUEST_BYTES
        is_known = match and (api is not OTHER or is_short)
        return inside if may_cost or is_known or polled_id(path) else None
    may_be_for_a_model = names_a_model or is_provider_host(urlsplit(url).hostname or "")
    if may_be_for_a_model and match:
        note_lost_context("a model request")
    return None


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
    token = _at_the_gate.set(True)
    try:
        first = driver.start()
        if isinstance(first, Answer):
            return client.answer(first)
        return client.respond(driver, first.stale_headers)
    except BaseException:
        client.read_on(driver)
        _close_unless_abandoned(exchange)
        raise
    finally:
        _at_the_gate.reset(token)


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
    token = _at_the_gate.set(True)
    try:
        first = await driver.start()
        if isinstance(first, Answer):
            return await client.answer(first)
        return await client.respond(driver, first.stale_headers)
    except BaseException:
        client.read_on(driver)
        _close_unless_abandoned(exchange)
        raise
    finally:
        _at_the_gate.reset(token)


def _open(
    inside: RunContext, url: str, headers: Mapping[str, str], body: bytes
) -> Exchange | Answer | None:
    limiter = RunLimiter(inside.run, inside.iteration, HTTP)
    return inside.run.gate.open_for_hook(limiter, url, headers, body)


def _close_unless_abandoned(exchange: Exchange) -> None:
    if not exchange.abandoned:
        exchange.close()


def _blocks_a_request() -> bool:
    """Return whether waiting in this thread would keep one of its async requests from ending."""
    requests = filter(None, (reference() for reference in _loop_threads.keyrefs()))
    return any(each.in_flight and _loop_threads[each] == threading.get_ident() for each in requests)
