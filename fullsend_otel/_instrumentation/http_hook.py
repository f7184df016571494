"""Takes this process's model requests to the gate, whichever HTTP client sends them."""

from __future__ import annotations

import asyncio
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import anyio

from fullsend_otel._apis.hosts import is_a_providers
from fullsend_otel._apis.registry import OTHER, api_at, polled_id
from fullsend_otel._gate.exchange import WAIT_SECONDS, Exchange
from fullsend_otel._gate.recognise import MAX_REQUEST_BYTES, path_of, wants_to_see
from fullsend_otel._gate.steps import Answer, Count, Send
from fullsend_otel._run.ambient import Place, here, note_lost_context
from fullsend_otel._run.wire import Wire

FRAMING_HEADERS = "content-length", "transfer-encoding"
# The thread of the event loop that each async request is on.
_loop_threads: weakref.WeakKeyDictionary[Exchange, int] = weakref.WeakKeyDictionary()
# An event loop keeps only weak references to its tasks.
_tasks: set[asyncio.Future[None]] = set()
# One client may send through another, as LiteLLM's httpx does through aiohttp.
_at_the_gate = ContextVar("at_the_gate", default=False)


class Client(NamedTuple):
    """How one HTTP client takes the gate's steps. An async client's functions are coroutines."""

    # The request as its caller made it.
    send_untouched: Callable[[], Any]
    # Gives a response that the exchange reads, unless the host has rejected our edit.
    send: Callable[[Exchange, bytes], Any]
    read: Callable[[Any], Any]
    count: Callable[[Count], Any]
    answer: Callable[[Answer], Any]
    errors: tuple[type[Exception], ...]


def response_head(status: int, reason: str, headers: Iterable[tuple[str, object]]) -> bytes:
    """For a client that makes a response only from HTTP's own bytes."""
    lines = [f"HTTP/1.1 {status} {reason}", *(f"{name}: {value}" for name, value in headers)]
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


def start_task(work: Awaitable[None]) -> asyncio.Future[None]:
    _tasks.add(task := asyncio.ensure_future(work))
    task.add_done_callback(_tasks.discard)
    return task


def place_of(method: str, url: str, body: bytes | None, size: int | None) -> Place | None:
    """The run whose gate must see this request, if any. `body` is None if it is a stream."""
    if _at_the_gate.get() or not wants_to_see(method, url):
        return None
    place = (around := here()) and around.in_this_process()
    api, match = api_at(path := path_of(url))
    # The body of any other service's request may be a long stream, and is left alone.
    names_a_model = "/model" in path or b'"model"' in (body or b"")
    if place and not place.run.ended.is_set():
        may_cost = names_a_model or place.run.observer(Wire).is_model_host(url)
        is_short = size is not None and size <= MAX_REQUEST_BYTES
        is_known = match and (api is not OTHER or is_short)
        return place if may_cost or is_known or polled_id(path) else None
    may_be_for_a_model = names_a_model or is_a_providers(urlsplit(url).hostname or "")
    if may_be_for_a_model and match:
        note_lost_context("a model request")
    return None


def through_gate(
    place: Place, url: str, headers: Mapping[str, str], body: bytes, client: Client
) -> Any:
    """Returns the client's own kind of response. `headers` has lower-case names."""
    exchange = place.run.observer(Wire).from_client(place.iteration, url, headers, body)
    if not isinstance(exchange, Exchange):
        return client.answer(exchange) if exchange else client.send_untouched()
    with _admitting(exchange):
        for step in exchange.admit(_blocks_a_request):
            if isinstance(step, Send):
                response = client.send(exchange, step.body)
                if not exchange.edit_was_rejected:
                    return response
                exchange.try_again(client.read(response))
            elif isinstance(step, Count):
                with suppress(*client.errors):
                    exchange.counted(client.read(client.count(step)))
            elif step is None:
                time.sleep(WAIT_SECONDS)
            else:
                exchange.close()
                return client.answer(step)
    return None


async def through_gate_async(
    place: Place, url: str, headers: Mapping[str, str], body: bytes, client: Client
) -> Any:
    exchange = place.run.observer(Wire).from_client(place.iteration, url, headers, body)
    if not isinstance(exchange, Exchange):
        return await (client.answer(exchange) if exchange else client.send_untouched())
    _loop_threads[exchange] = threading.get_ident()
    with _admitting(exchange):
        for step in exchange.admit():
            if isinstance(step, Send):
                response = await client.send(exchange, step.body)
                if not exchange.edit_was_rejected:
                    return response
                exchange.try_again(await client.read(response))
            elif isinstance(step, Count):
                with suppress(*client.errors):
                    exchange.counted(await client.read(await client.count(step)))
            elif step is None:
                await anyio.sleep(WAIT_SECONDS)
            else:
                exchange.close()
                return await client.answer(step)
    return None


@contextmanager
def _admitting(exchange: Exchange) -> Iterator[None]:
    """`Client.send` has closed a request that may have been sent, or still reads its reply."""
    token = _at_the_gate.set(True)
    try:
        yield
    except BaseException:
        if not exchange.abandoned:
            exchange.close(sent=False)
        raise
    finally:
        _at_the_gate.reset(token)


def _blocks_a_request() -> bool:
    """A sync request that waits inside a coroutine keeps that loop's requests from ending."""
    requests = filter(None, (reference() for reference in _loop_threads.keyrefs()))
    return any(each.in_flight and _loop_threads[each] == threading.get_ident() for each in requests)
