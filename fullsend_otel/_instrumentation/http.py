"""Puts the hook into the HTTP clients that model SDKs use, and takes it out again."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any, Self

from wrapt import register_post_import_hook

from fullsend_otel._run.ambient import here

_SEND = "_send_single_request"
_GENAI = "google.genai._api_client"
_lock = threading.Lock()
_registered: dict[str, Callable[[ModuleType], None]] = {}
# Undoing turns the wrappers off and leaves them in place, as others may have wrapped them since.
_on = threading.Event()


class HttpInstrumentation:
    """What `instrument_http()` returns. A `with` block undoes it on leaving."""

    def uninstrument(self) -> None:
        _on.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.uninstrument()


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
        _on.set()
    return HttpInstrumentation()


def _keep_on_httpx(genai: ModuleType) -> None:
    """google-genai's async client prefers aiohttp, where that is installed."""
    if hasattr(client := genai.BaseApiClient, "_use_aiohttp"):
        _wrap(client, "_use_aiohttp", lambda original: not here() and original())


def _hook(httpx: ModuleType) -> None:
    from fullsend_otel._instrumentation.http_hook import Hook

    hook = Hook(httpx)
    _wrap(httpx.Client, _SEND, hook.send)
    _wrap(httpx.AsyncClient, _SEND, hook.send_async)


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(self: object, *args: Any) -> Any:
        return around(partial(original, self), *args) if _on.is_set() else original(self, *args)

    setattr(owner, name, wrapper)
