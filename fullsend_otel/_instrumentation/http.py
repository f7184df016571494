"""Puts the hook into the HTTP clients that model SDKs use, and takes it out again."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import Context
from types import ModuleType
from typing import Any, Self

from wrapt import register_post_import_hook, wrap_function_wrapper

from fullsend_otel._log import log
from fullsend_otel._run.ambient import here

_GENAI = "google.genai._api_client"
_lock = threading.Lock()
# The calls of `instrument_http()` that have not been undone.
http_hooks: set[object] = set()
_registered: dict[str, Callable[[ModuleType], None]] = {}


class HttpInstrumentation:
    """What `instrument_http()` returns. A `with` block undoes that one call on leaving."""

    def uninstrument(self) -> None:
        # The wrappers stay in place, turned off, as others may have wrapped them since.
        http_hooks.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        http_hooks.discard(self)


def instrument_http() -> HttpInstrumentation:
    """Charge every model request that httpx or httpx2 sends inside a run to that run.

    Under a hard cap or a shared budget, a request that could pass the limit is not sent. Other
    requests pass untouched. Calling this twice is harmless.
    """
    with _lock:
        if not _registered:
            _registered.update({"httpx": _hook, "httpx2": _hook, _GENAI: _keep_on_httpx})
            for module, action in _registered.items():
                register_post_import_hook(action, module)
    http_hooks.add(instrumentation := HttpInstrumentation())
    return instrumentation


def _keep_on_httpx(genai: ModuleType) -> None:
    """google-genai's async client prefers aiohttp, where that is installed."""

    def use_aiohttp(original: Callable[[], bool]) -> bool:
        has_httpx = getattr(getattr(original, "__self__", None), "_async_httpx_client", None)
        return not (here() and has_httpx) and original()

    if hasattr(client := genai.BaseApiClient, "_use_aiohttp"):
        _wrap(client, "_use_aiohttp", use_aiohttp)
        # A client that is made inside a run must still be set up for aiohttp.
        _wrap(client, "__init__", lambda *args, **named: Context().run(*args, **named))


def _hook(httpx: ModuleType) -> None:
    from fullsend_otel._instrumentation.http_hook import Hook
    from fullsend_otel._instrumentation.sending import aclose_after_reading, close_after_reading

    hook = Hook(httpx)
    for name, async_name in (("close", "aclose"), ("__exit__", "__aexit__")):
        _wrap(httpx.Client, name, close_after_reading)
        _wrap(httpx.AsyncClient, async_name, aclose_after_reading)
    # Only this private method comes after the client's auth and before a transport of the user's.
    if hasattr(httpx.Client, last_step := "_send_single_request"):
        _wrap(httpx.Client, last_step, hook.send)
        _wrap(httpx.AsyncClient, last_step, hook.send_async)
    else:
        log.warning(f"this {httpx.__name__} is metered only where it uses its own transports")
        _wrap(httpx.HTTPTransport, "handle_request", hook.send)
        _wrap(httpx.AsyncHTTPTransport, "handle_async_request", hook.send_async)


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    def wrapper(original: Any, _: object, args: Any, named: Any) -> Any:
        return around(original, *args, **named) if http_hooks else original(*args, **named)

    wrap_function_wrapper(owner, name, wrapper)
