"""Puts the hook into HTTP clients, threads and pools, and takes it out again."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from types import MethodType, ModuleType
from typing import Any, Self

from wrapt import PartialCallableObjectProxy, register_post_import_hook, wrap_function_wrapper

from fullsend_otel._instrumentation import unread, workers
from fullsend_otel._log import log
from fullsend_otel._run.options import http_hooks

_POOL_METHODS = "apply_async map map_async starmap starmap_async imap imap_unordered"
_lock = threading.Lock()
_registered: dict[str, Callable[[ModuleType], None]] = {}


class HttpInstrumentation:
    """What `instrument_http()` returns. A `with` block undoes that one call on leaving."""

    def uninstrument(self) -> None:
        """Undo every call of `instrument_http()`."""
        _undo(*http_hooks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        _undo(self)


def instrument_http() -> HttpInstrumentation:
    """Charge every model request that is sent inside a run to that run.

    It covers httpx, httpx2, urllib3 (so requests and boto3) and aiohttp, and the threads and pools
    that a run gives work to. A request that could pass a hard cap or a shared budget is not sent.
    A model request through http.client or a websocket is not read, so the cost is a lower bound.
    Other requests pass untouched. Calling this twice is harmless.
    """
    with _lock:
        if not _registered:
            _registered.update(
                {
                    "httpx": _hook_httpx,
                    "httpx2": _hook_httpx,
                    "httpcore": _hook_httpcore,
                    "httpcore2": _hook_httpcore,
                    "urllib3": _hook_urllib3,
                    "aiohttp": _hook_aiohttp,
                    "http.client": _hook_http_client,
                    "websockets.client": _hook_websockets,
                    "websockets.legacy.client": _hook_legacy_websockets,
                    "websocket": _hook_websocket_client,
                    "concurrent.futures.thread": _hook_thread_pool,
                    "threading": _hook_thread,
                    "concurrent.futures.process": _hook_process_pool,
                    "multiprocessing.pool": _hook_pool,
                    "multiprocessing.process": _hook_process,
                }
            )
            for module, action in _registered.items():
                register_post_import_hook(action, module)
        http_hooks.add(instrumentation := HttpInstrumentation())
    return instrumentation


def _undo(*hooks: object) -> None:
    # Our wrappers stay in place, turned off, as others may have wrapped them since.
    with _lock:
        http_hooks.difference_update(hooks)


def _hook_httpx(httpx: ModuleType) -> None:
    # Only this private method comes after the client's auth and before a transport of the user's.
    last_step = "_send_single_request"
    if not hasattr(httpx.Client, last_step):
        log.warning(
            f"requests that this release of {httpx.__name__} sends are not counted or capped"
        )
        return
    from fullsend_otel._instrumentation.httpx_hook import Hook

    hook = Hook(httpx)
    _wrap(httpx.Client, last_step, hook.send)
    _wrap(httpx.AsyncClient, last_step, hook.send_async)


def _hook_httpcore(httpcore: ModuleType) -> None:
    from fullsend_otel._instrumentation.httpx_hook import receive_head, receive_head_async

    # Without this method, a reply that is given up on stays unconfirmed.
    if hasattr(httpcore.HTTP11Connection, wait := "_receive_response_headers"):
        _wrap(httpcore.HTTP11Connection, wait, receive_head)
        _wrap(httpcore.AsyncHTTP11Connection, wait, receive_head_async)


def _hook_urllib3(urllib3: ModuleType) -> None:
    from http.client import HTTPConnection

    from fullsend_otel._instrumentation.urllib3_hook import getresponse, urlopen

    _wrap(urllib3.HTTPConnectionPool, "urlopen", urlopen)
    _wrap(HTTPConnection, "getresponse", getresponse)


def _hook_aiohttp(aiohttp: ModuleType) -> None:
    if not hasattr(aiohttp.ClientRequest, "update_body"):
        log.warning("requests that aiohttp sends are not counted or capped; upgrade it to 3.12.1")
        return
    from fullsend_otel._instrumentation.aiohttp_hook import request, start

    _wrap(aiohttp.ClientSession, "_request", request)
    _wrap(aiohttp.ClientResponse, "start", start)


def _hook_http_client(module: ModuleType) -> None:
    _wrap(module.HTTPConnection, "request", unread.http_client_request)
    _wrap(module.HTTPConnection, "putrequest", unread.http_client_putrequest)


def _hook_websockets(module: ModuleType) -> None:
    if protocol := vars(module).get("ClientProtocol"):
        _wrap(protocol, "connect", unread.websockets_handshake)


def _hook_legacy_websockets(module: ModuleType) -> None:
    _wrap(module.WebSocketClientProtocol, "handshake", unread.legacy_websockets_handshake)


def _hook_websocket_client(module: ModuleType) -> None:
    if hasattr(module, "WebSocket"):  # The user's own module may have this name.
        _wrap(module.WebSocket, "connect", unread.websocket_client_connect)


# Not OpenTelemetry's threading instrumentation: its exact pins keep pip from installing logfire.
def _hook_thread(module: ModuleType) -> None:
    _wrap(module.Thread, "start", workers.start_thread)


def _hook_thread_pool(module: ModuleType) -> None:
    _wrap(module.ThreadPoolExecutor, "submit", workers.submit_to_thread)


def _hook_process_pool(module: ModuleType) -> None:
    _wrap(module.ProcessPoolExecutor, "submit", partial(workers.submit, instrument_http))


def _hook_pool(module: ModuleType) -> None:
    for name in _POOL_METHODS.split():
        _wrap(module.Pool, name, partial(workers.submit, instrument_http))


def _hook_process(module: ModuleType) -> None:
    _wrap(module.BaseProcess, "start", partial(workers.start, instrument_http))


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    def wrapper(original: Any, instance: object, args: Any, named: Any) -> Any:
        if isinstance(original, PartialCallableObjectProxy):  # called as `Class.method(instance)`
            original = MethodType(original.__wrapped__, instance)
        return around(original, *args, **named) if http_hooks else original(*args, **named)

    wrap_function_wrapper(owner, name, wrapper)
