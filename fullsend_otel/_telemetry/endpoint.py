"""Where and how to export, from the standard OTEL_* variables, and how an export can fail."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from fullsend_otel._telemetry.tracing import disabled

_PROTOCOLS = ("http/protobuf", "grpc", "http/json")
_DEFAULT_TIMEOUT_SECONDS = 10.0
_LONGEST_TIMEOUT_SECONDS = 3600
NO_ANSWER = "it did not answer in time"


class EndpointError(ValueError):
    """An OTEL_* variable is wrong. The message quotes no URL or header, as they may be secret."""


# Neither is an `Exception`, as the SDK's exporters catch those and tell only that they failed.
@dataclass(eq=False)
class NotAccepted(BaseException):
    """The collector did not take the data, which must be sent again."""

    cause: str
    # The seconds to wait, or None if OTLP does not count the fault as a passing one.
    retry_after: float | None = None
    # No connection could be made.
    down: bool = False
    # The collector's own words, which must be redacted.
    reason: str = field(default="", repr=False)
    # The backend has no endpoint for this signal.
    is_unsupported: bool = False
    # The backend blames itself, but does not ask for another try.
    is_server_error: bool = False


@dataclass(eq=False)
class Rejected(BaseException):
    """The collector found fault with the data, and OTLP forbids sending it again."""

    # Such as "3 spans". It is empty if the collector took everything, and only has a warning.
    what: str
    # The collector's own words, which must be redacted.
    reason: str = field(repr=False)


@dataclass(frozen=True)
class Endpoint:
    """A collector's address for one signal, and the settings for sending to it."""

    # "traces" or "metrics".
    signal: str
    url: str = field(repr=False)
    protocol: str
    headers: dict[str, str] = field(repr=False, hash=False)
    gzip: bool
    # In seconds.
    timeout: float
    # The paths of these three files, or empty.
    certificate: str
    client_key: str
    client_certificate: str

    @property
    def address(self) -> str:
        """The host and port, which is all of the URL that is safe to print."""
        return urlsplit(self.url).netloc.rpartition("@")[2]

    def redact(self, text: str) -> str:
        """Return a collector's message cut short, with header values and URL secrets masked."""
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
    """Return whether the environment turns off the export of "traces" or "metrics"."""
    return disabled() or os.getenv(f"OTEL_{signal.upper()}_EXPORTER", "").strip().lower() == "none"


def endpoint_from_environment(signal: str = "traces") -> Endpoint | None:
    """Return where to export the signal, or None if nowhere. Raises `EndpointError`."""

    def setting(name: str) -> str:
        return _variable(f"{signal.upper()}_{name}") or _variable(name)

    def file_setting(name: str) -> str:
        path = setting(name)
        if path and not os.path.isfile(path):
            raise EndpointError(f"the OTLP certificate or key {path} is not a file")
        return path

    url = setting("ENDPOINT")
    if not url or is_turned_off(signal):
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
    return Endpoint(
        signal=signal,
        url=url,
        protocol=protocol,
        certificate=file_setting("CERTIFICATE"),
        client_key=file_setting("CLIENT_KEY"),
        client_certificate=file_setting("CLIENT_CERTIFICATE"),
        headers=_headers(setting("HEADERS")),
        gzip=setting("COMPRESSION").lower() == "gzip",
        timeout=_timeout(setting("TIMEOUT")),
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
    """Parse a timeout into seconds, at most an hour. Zero, which is unlimited, gives the hour.

    The specification means milliseconds and the Python SDK seconds. The size tells which.
    """
    try:
        number = float(text)
    except ValueError:
        return _DEFAULT_TIMEOUT_SECONDS
    if number == 0:
        return _LONGEST_TIMEOUT_SECONDS
    if number > 0:
        seconds = number / 1000 if number >= 1000 else number
        return min(_LONGEST_TIMEOUT_SECONDS, seconds)
    return _DEFAULT_TIMEOUT_SECONDS  # It is negative, or NaN.
