"""Takes the model requests of one httpx-like package to the gate."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any

import anyio

from fullsend_otel._apis.registry import OTHER, api_at, polled_id
from fullsend_otel._gate.exchange import WAIT_SECONDS, Exchange
from fullsend_otel._gate.recognise import MAX_REQUEST_BYTES, path_of, wants_to_see
from fullsend_otel._gate.steps import Answer, Count, Send
from fullsend_otel._instrumentation.http_streams import AsyncStream, SyncStream
from fullsend_otel._instrumentation.sending import Sending
from fullsend_otel._run.ambient import Place, here, warn_of_lost_context
from fullsend_otel._run.wire import Wire

# The thread of the event loop that each async request is on.
_loop_threads: weakref.WeakKeyDictionary[Exchange, int] = weakref.WeakKeyDictionary()


class Hook:
    """Wraps the client's last step, after its auth and before any transport, the user's own too."""

    def __init__(self, httpx: ModuleType) -> None:
        self._httpx = httpx
        self._sync = type("MeteredStream", (SyncStream, httpx.SyncByteStream), {})
        self._async = type("MeteredStream", (AsyncStream, httpx.AsyncByteStream), {})

    def send(self, original: Callable[[Any], Any], request: Any) -> Any:
        if not (place := _place_of(request)):
            return original(request)
        exchange = _open(place, request, request.read())
        if not isinstance(exchange, Exchange):
            return self._answer(request, exchange) if exchange else original(request)
        metered = partial(self._metered, exchange, self._sync)
        with _releasing_on_error(exchange):
            for step in exchange.admit(_blocks_a_request):
                if isinstance(step, Send):
                    sending = Sending(self._httpx, original, exchange, metered)
                    response = sending.send(self._copy(request, "", step.body))
                    if not exchange.edit_was_rejected:
                        return response
                    exchange.try_unedited(response.read())
                elif isinstance(step, Count):
                    with suppress(self._httpx.HTTPError):
                        exchange.counted(original(self._copy(request, *step)).read())
                elif step is None:
                    time.sleep(WAIT_SECONDS)
        exchange.close()
        return self._answer(request, step)

    async def send_async(self, original: Callable[[Any], Any], request: Any) -> Any:
        if not (place := _place_of(request)):
            return await original(request)
        exchange = _open(place, request, await request.aread())
        if not isinstance(exchange, Exchange):
            return self._answer(request, exchange) if exchange else await original(request)
        _loop_threads[exchange] = threading.get_ident()
        metered = partial(self._metered, exchange, self._async)
        with _releasing_on_error(exchange):
            for step in exchange.admit():
                if isinstance(step, Send):
                    sending = Sending(self._httpx, original, exchange, metered)
                    response = await sending.send_async(self._copy(request, "", step.body))
                    if not exchange.edit_was_rejected:
                        return response
                    exchange.try_unedited(await response.aread())
                elif isinstance(step, Count):
                    with suppress(self._httpx.HTTPError):
                        exchange.counted(await (await original(self._copy(request, *step))).aread())
                elif step is None:
                    await anyio.sleep(WAIT_SECONDS)
        exchange.close()
        return self._answer(request, step)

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

    def _answer(self, request: Any, answer: Any) -> Any:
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


@contextmanager
def _releasing_on_error(exchange: Exchange) -> Iterator[None]:
    """`Sending` has closed a request that may have been sent, or is still reading its reply."""
    try:
        yield
    except BaseException:
        if not exchange.abandoned:
            exchange.close(sent=False)
        raise


def _place_of(request: Any) -> Place | None:
    if not wants_to_see(request.method, url := str(request.url)):
        return None
    place = (around := here()) and around.in_this_process()
    api, match = api_at(path := path_of(url))
    # The body of any other service's request may be a long stream, and is left alone.
    names_a_model = "/model" in request.url.path
    with suppress(RuntimeError):
        names_a_model |= b'"model"' in request.content
    if place and not place.run.ended.is_set():
        may_cost = names_a_model or place.run.observer(Wire).is_model_host(url)
        is_short = int(request.headers.get("content-length", 2**63)) <= MAX_REQUEST_BYTES
        is_known = match and (api is not OTHER or is_short)
        return place if may_cost or is_known or polled_id(path) else None
    if names_a_model and api is not OTHER:
        warn_of_lost_context("a model request")
    return None


def _blocks_a_request() -> bool:
    """A sync request that waits inside a coroutine keeps that loop's requests from ending."""
    requests = filter(None, (reference() for reference in _loop_threads.keyrefs()))
    return any(each.in_flight and _loop_threads[each] == threading.get_ident() for each in requests)


def _open(place: Place, request: Any, body: bytes) -> Exchange | Answer | None:
    url, headers = str(request.url), dict(request.headers)
    return place.run.observer(Wire).from_client(place.iteration, url, headers, body)
