"""Where and how to export, from the standard OTEL_* variables."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from fullsend_otel._telemetry.tracing import disabled

_PROTOCOLS = ("http/protobuf", "grpc", "http/json")


class EndpointError(ValueError):
    """A variable is wrong. The message quotes no URL or header, as they may hold a secret."""


@dataclass(frozen=True)
class Endpoint:
    # "traces" or "metrics".
    signal: str
    url: str = field(repr=False)
    protocol: str
    headers: dict[str, str] = field(repr=False)
    gzip: bool
    timeout: float
    certificate: str
    client_key: str
    client_certificate: str

    @property
    def address(self) -> str:
        """The host and port, which is all of the URL that is safe to print."""
        return urlsplit(self.url).netloc.rpartition("@")[2]

    def redact(self, text: str) -> str:
        """A collector's words, cut short, and without any header value or secret of the URL."""
        url = urlsplit(self.url)
        secrets = [*self.headers.values(), *dict(parse_qsl(url.query)).values(), url.password or ""]
        for word in sorted(" ".join(secrets).split(), key=len, reverse=True):
            # A value as short as an experiment's id is hidden only where it stands alone.
            pattern = re.escape(word) if len(word) > 3 else rf"\b{re.escape(word)}\b"
            text = re.sub(pattern, "***", text)
        return text.strip()[:300]


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "").strip()


def is_turned_off(signal: str) -> bool:
    return disabled() or os.getenv(f"OTEL_{signal.upper()}_EXPORTER", "").strip().lower() == "none"


def endpoint_from_environment(signal: str = "traces") -> Endpoint | None:
    def setting(name: str) -> str:
        return _variable(f"{signal.upper()}_{name}") or _variable(name)

    if not (url := setting("ENDPOINT")) or is_turned_off(signal):
        return None
    protocol = setting("PROTOCOL").lower() or "http/protobuf"
    if protocol not in _PROTOCOLS:
        raise EndpointError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be one of {', '.join(_PROTOCOLS)}")
    if protocol == "grpc" and "://" not in url:
        url = ("http://" if setting("INSECURE").lower() == "true" else "https://") + url
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or "@" in parts.path + parts.query + parts.fragment:
        raise EndpointError("OTEL_EXPORTER_OTLP_ENDPOINT is not a URL like http://localhost:4318")
    if protocol != "grpc" and not _variable(f"{signal.upper()}_ENDPOINT"):
        url = parts._replace(path=parts.path.rstrip("/") + f"/v1/{signal}").geturl()
    files = [setting(name) for name in ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE")]
    for path in files:
        if path and not os.path.isfile(path):
            raise EndpointError(f"the OTLP certificate or key {path} is not a file")
    headers, gzip = _headers(setting("HEADERS")), setting("COMPRESSION").lower() == "gzip"
    return Endpoint(signal, url, protocol, headers, gzip, _timeout(setting("TIMEOUT")), *files)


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
    """The specification means milliseconds and the Python SDK seconds. The size tells which."""
    try:
        number = float(text)
    except ValueError:
        return 10.0
    return min(3600, number / 1000 if number >= 1000 else number or 3600) if number >= 0 else 10.0
