"""Where and how to export, from the standard OTEL_* variables."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from fullsend_otel._telemetry.tracing import disabled

_PROTOCOLS = ("http/protobuf", "grpc", "http/json")


class EndpointError(ValueError):
    """A variable is wrong. The message never quotes it: it may hold a secret."""


@dataclass(frozen=True)
class Endpoint:
    url: str = field(repr=False)
    protocol: str
    headers: dict[str, str] = field(repr=False)
    certificate: str
    client_certificate: str
    client_key: str
    gzip: bool
    timeout: float

    @property
    def address(self) -> str:
        """The host and port, which is all of the URL that is safe to print."""
        return urlsplit(self.url).netloc.rpartition("@")[2]


def _setting(name: str) -> str:
    return _variable(f"TRACES_{name}") or _variable(name)


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "").strip()


def endpoint_from_environment() -> Endpoint | None:
    url = _setting("ENDPOINT")
    if not url or disabled() or os.environ.get("OTEL_TRACES_EXPORTER", "").strip() == "none":
        return None
    protocol = _setting("PROTOCOL") or "http/protobuf"
    if protocol not in _PROTOCOLS:
        raise EndpointError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be one of {', '.join(_PROTOCOLS)}")
    if protocol == "grpc" and "://" not in url:
        url = ("http://" if _setting("INSECURE").lower() == "true" else "https://") + url
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or "@" in parts.path + parts.query + parts.fragment:
        raise EndpointError("OTEL_EXPORTER_OTLP_ENDPOINT is not a URL like http://localhost:4318")
    if protocol != "grpc" and not _variable("TRACES_ENDPOINT"):
        url = parts._replace(path=parts.path.rstrip("/") + "/v1/traces").geturl()
    return Endpoint(
        url,
        protocol,
        _headers(_setting("HEADERS")),
        _setting("CERTIFICATE"),
        _setting("CLIENT_CERTIFICATE"),
        _setting("CLIENT_KEY"),
        _setting("COMPRESSION").lower() == "gzip",
        _timeout(_setting("TIMEOUT")),
    )


def _headers(text: str) -> dict[str, str]:
    # Not the SDK's parser, which logs an entry that it cannot read, secret and all.
    headers = {}
    for entry in filter(str.strip, text.split(",")):
        name, equals, value = (unquote(part).strip() for part in entry.partition("="))
        if not (equals and re.fullmatch(r"[\w.-]+", name, re.ASCII) and value.isprintable()):
            raise EndpointError(
                "OTEL_EXPORTER_OTLP_HEADERS is not a list like name=value,name=value"
            )
        headers[name.lower()] = value
    return headers


def _timeout(text: str) -> float:
    """The specification says milliseconds and the Python SDK reads seconds, so both are met."""
    try:
        number = float(text or 10)
    except ValueError:
        return 10.0
    seconds = number / 1000 if number >= 100 else number
    return seconds if 0 < seconds < 3600 else 10.0
