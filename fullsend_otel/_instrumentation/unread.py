"""Notices model traffic that the HTTP hook cannot read, and makes the run's cost a lower bound."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from fullsend_otel._apis.registry import api_at
from fullsend_otel._gate.body import path_of, wants_to_see
from fullsend_otel._run.context import here, note_lost_context
from fullsend_otel._run.live import live_runs

# The paths of OpenAI's and Gemini's websockets, on whatever host.
_MODEL_SOCKET = re.compile(r"/(responses|realtime)$|BidiGenerate")
# Paths that no other kind of service has.
_MODEL_PATH = re.compile(r"/chat/completions$|/v1/messages$|/models?/")


def http_client_request(
    original: Any, method: str, url: str, body: Any = None, *args: Any, **named: Any
) -> Any:
    """Wrap `http.client.HTTPConnection.request`, through which urllib sends."""
    sample = body.encode(errors="replace") if isinstance(body, str) else body
    if isinstance(sample, bytes) and b'"model"' in sample:
        _note_request(original.__self__, method, url, names_a_model=True)
    return original(method, url, body, *args, **named)


def http_client_putrequest(original: Any, method: str, url: str, *args: Any, **named: Any) -> Any:
    """Wrap the first step of every request of `http.client`, which knows no body yet."""
    _note_request(original.__self__, method, url, names_a_model=False)
    return original(method, url, *args, **named)


def _note_request(connection: Any, method: str, target: str, names_a_model: bool) -> None:
    # urllib3's connections are subclasses, and their requests have been through the hook.
    is_from_urllib3 = any(
        kind.__module__.startswith("urllib3") for kind in type(connection).__mro__
    )
    if method != "POST" or is_from_urllib3:
        return
    if wants_to_see(method, url := _address_of(connection, target)):
        path = path_of(url)
        looks_paid = api_at(path)[1] and (names_a_model or _MODEL_PATH.search(path))
        _note(url, bool(looks_paid), "a model request through http.client or urllib")


def note_if_websocket(url: object, headers: Mapping[str, str]) -> None:
    """Notice a request of an HTTP client that opens a websocket."""
    if headers.get("upgrade", "").lower() == "websocket":
        _note_websocket(str(url))


def _note_websocket(url: str) -> None:
    _note(url, bool(_MODEL_SOCKET.search(path_of(url))), "a websocket")


def websockets_handshake(original: Any, *args: Any, **named: Any) -> Any:
    """Wrap what makes the handshake's request in the websockets package."""
    protocol = original.__self__
    _note_websocket_at(getattr(protocol, "uri", None) or protocol.wsuri)
    return original(*args, **named)


def legacy_websockets_handshake(original: Any, uri: Any, *args: Any, **named: Any) -> Any:
    """Wrap the handshake of the websockets package's older client."""
    _note_websocket_at(uri)
    return original(uri, *args, **named)


def websocket_client_connect(original: Any, url: str, **named: Any) -> Any:
    """Wrap `connect` of the websocket-client package."""
    _note_websocket(url)
    return original(url, **named)


def _note_websocket_at(uri: Any) -> None:
    _note_websocket(_url(uri.host, uri.port, uri.resource_name))


def _address_of(connection: Any, target: str) -> str:
    if not target.startswith("/"):  # It is for a proxy.
        return target
    if tunnel_host := vars(connection).get("_tunnel_host"):
        return _url(tunnel_host, vars(connection).get("_tunnel_port"), target)
    return _url(connection.host, connection.port, target)


def _url(host: str, port: int | None, target: str) -> str:
    if ":" in host and "[" not in host:
        host = f"[{host}]"
    if port not in (None, 80, 443):
        host = f"{host}:{port}"
    return f"//{host}{target}"


def _note(url: str, looks_paid: bool, what: str) -> None:
    """Make the cost a lower bound if the request `looks_paid`, or is to a known model host."""
    around = here()
    inside = around.in_this_process() if around else None
    runs = [inside.run] if inside else [run for run in live_runs() if not run.forked]
    if not runs or not (looks_paid or runs[0].gate.is_model_host(url)):
        return
    if inside:
        cause = f"{what} to {urlsplit(url).hostname} is not counted or capped"
        inside.run.note_uncounted(inside.iteration, cause)
    else:
        note_lost_context("a model request")
