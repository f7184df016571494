"""Tries one export with OpenTelemetry's exporters, and finds out how it went.

Left alone, they take a redirect, a web page or a partial rejection for success, and retry on
their own schedule. So we check each reply on its way to them, and raise what is wrong with it.
"""

from __future__ import annotations

import gzip
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec
from google.protobuf import json_format
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry import trace as api
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from fullsend_otel._core import VERSION
from fullsend_otel._core.text import plural
from fullsend_otel._log import Warnings
from fullsend_otel._telemetry.endpoint import NO_ANSWER, Endpoint, NotAccepted, Rejected
from fullsend_otel._telemetry.spans import (
    CONSUMER,
    SCOPE,
    Trace,
    event_attributes,
    event_name,
    key_values,
    otlp_request,
)
from fullsend_otel._telemetry.tracing import api_kind

_RESPONSES = {"traces": ExportTraceServiceResponse, "metrics": ExportMetricsServiceResponse}
_GRPC_RETRYABLE = "CANCELLED DEADLINE_EXCEEDED ABORTED OUT_OF_RANGE UNAVAILABLE DATA_LOSS"
# A NAT may forget an idle connection and tell nobody. A request on it would hang until we exit.
_IDLE_SECONDS = 30

# Our own threads, and the one in which the SDK's reader calls us.
_EXPORT_THREADS = ("fullsend-export", "OtelPeriodicExportingMetricReader")

# The SDK logs a header that it cannot parse, secret and all. A host's own exports still log.
logging.getLogger("opentelemetry.util.re").addFilter(
    lambda record: record.threadName not in _EXPORT_THREADS
)


def connect(endpoint: Endpoint) -> Callable[[Any], None]:
    """Return a function that exports a `Trace` or `MetricsData` to the endpoint.

    That function raises `NotAccepted` or `Rejected`.
    """
    return _grpc(endpoint) if endpoint.protocol == "grpc" else _http(endpoint)


def _exporter_class(endpoint: Endpoint) -> Any:
    package = f"opentelemetry.exporter.otlp.proto.{endpoint.protocol.partition('/')[0]}"
    if endpoint.signal == "metrics":
        return import_module(f"{package}.metric_exporter").OTLPMetricExporter
    return import_module(f"{package}.trace_exporter").OTLPSpanExporter


def _export(exporter: Any, data: Any) -> None:
    if isinstance(data, Trace):
        data = _sdk_spans(data)
    if exporter.export(data).name != "SUCCESS":
        raise NotAccepted("the OTLP exporter failed")


def _as_json(data: Any) -> bytes:
    if isinstance(data, Trace):
        resource = key_values(data.resource)
        return msgspec.json.encode(otlp_request(data.trace_id, resource, data.spans.values()))
    from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics

    return json_format.MessageToJson(encode_metrics(data), use_integers_for_enums=True).encode()


def _sdk_spans(trace: Trace) -> list[ReadableSpan]:
    def context(span_id: str, remote: bool = False, trace_id: str = "") -> api.SpanContext:
        return api.SpanContext(int(trace_id or trace.trace_id, 16), int(span_id, 16), remote)

    resource = Resource(trace.resource)
    scope = InstrumentationScope(SCOPE, VERSION)
    return [
        ReadableSpan(
            name=span.name,
            context=context(span.span_id),
            parent=context(span.parent_id, span.kind == CONSUMER) if span.parent_id else None,
            resource=resource,
            attributes=span.attributes,
            events=[
                Event(event_name(each), event_attributes(each), each.time_ns)
                for each in span.events
            ],
            links=[
                api.Link(context(linked, remote=True, trace_id=trace_id))
                for trace_id, linked in span.links
            ],
            kind=api_kind(span),
            status=api.Status(api.StatusCode["ERROR" if span.error else "OK"], span.error or None),
            start_time=span.start_ns,
            end_time=span.end_ns,
            instrumentation_scope=scope,
        )
        for span in trace.spans.values()
    ]


def _check(response: Any) -> None:
    """Raise `Rejected` if a successful reply says that some of the data was rejected."""
    partly = response.partial_success
    if isinstance(response, ExportTraceServiceResponse):
        if partly.rejected_spans:
            raise Rejected(plural(partly.rejected_spans, "span"), partly.error_message)
    elif partly.rejected_data_points:
        raise Rejected(plural(partly.rejected_data_points, "metric point"), partly.error_message)
    elif partly.error_message:
        raise Rejected("", partly.error_message)


def _all_of(endpoint: Endpoint) -> str:
    return "spans" if endpoint.signal == "traces" else "metrics"


def _http(endpoint: Endpoint) -> Callable[[Any], None]:
    import requests
    from opentelemetry.exporter.otlp.proto.http import Compression
    from urllib3.exceptions import ProtocolError

    # Given with each request, or REQUESTS_CA_BUNDLE and ~/.netrc would outrank the settings.
    fixed: dict[str, Any] = {"verify": endpoint.certificate or True, "allow_redirects": False}
    if endpoint.client_certificate:
        fixed["cert"] = endpoint.client_certificate, endpoint.client_key or None
    if "authorization" in endpoint.headers:
        fixed["auth"] = lambda request: request

    class Session(requests.Session):
        """A session that checks each reply, and does not reuse a connection that was idle."""

        last_used = 0.0

        def request(self, *args: Any, **options: Any) -> Any:
            if time.monotonic() - self.last_used > _IDLE_SECONDS:
                self.close()
            self.last_used = time.monotonic()
            try:
                return _checked(super().request(*args, **options | fixed), endpoint)
            except requests.exceptions.SSLError:
                raise NotAccepted("TLS failed; see OTEL_EXPORTER_OTLP_CERTIFICATE") from None
            except requests.Timeout:
                raise NotAccepted(NO_ANSWER, retry_after=0) from None
            except requests.RequestException as error:  # its message can quote the URL
                if isinstance(error.__context__, ProtocolError):
                    raise NotAccepted("it dropped the connection", retry_after=0) from None
                raise NotAccepted("it cannot be reached", retry_after=0, down=True) from None

    session = Session()

    def post_json(data: Any) -> None:
        body = _as_json(data)
        headers = endpoint.headers | {"content-type": "application/json"}
        if endpoint.gzip:
            body = gzip.compress(body)
            headers["content-encoding"] = "gzip"
        session.post(endpoint.url, data=body, headers=headers, timeout=endpoint.timeout)

    if endpoint.protocol == "http/json":  # the exporter speaks protobuf only
        return post_json
    exporter = _exporter_class(endpoint)(
        endpoint.url,
        headers=endpoint.headers,
        timeout=endpoint.timeout,
        compression=Compression.Gzip if endpoint.gzip else Compression.NoCompression,
        session=session,
    )
    return partial(_export, exporter)


def _checked(reply: Any, endpoint: Endpoint) -> Any:
    """Return an HTTP reply that means success, or raise `NotAccepted` or `Rejected`."""
    body = reply.content
    web_page = "html" in reply.headers.get("content-type", "") and body.lstrip().startswith(b"<")
    if not 200 <= reply.status_code < 300:
        raise _http_failure(reply, endpoint, web_page)
    if web_page:
        raise NotAccepted("it answered with a web page, not as a collector", is_unsupported=True)
    _check(_parse(body, _RESPONSES[endpoint.signal]))
    return reply


def _http_failure(reply: Any, endpoint: Endpoint, web_page: bool) -> BaseException:
    from urllib3 import Retry

    status, body = reply.status_code, reply.content
    reason = "" if web_page else _parse(body, Status).message or body.decode(errors="replace")
    if status == 400 and not web_page:
        return Rejected(f"{_all_of(endpoint)} with HTTP 400", reason)
    failure = NotAccepted(f"it answered HTTP {status}", reason=reason)
    if status in (429, 502, 503, 504):
        failure.retry_after = 0.0
        with suppress(Exception):
            failure.retry_after = Retry().parse_retry_after(reply.headers["retry-after"])
    elif status in (404, 405, 501):
        failure.is_unsupported = True
    else:
        failure.is_server_error = status >= 500
    return failure


def _parse(body: bytes, kind: Any) -> Any:
    with suppress(Exception):  # some backends answer just "OK"
        if body.lstrip(b" ").startswith(b"{"):
            return json_format.Parse(body, kind(), ignore_unknown_fields=True)
        return kind.FromString(body)
    return kind()


def _grpc(endpoint: Endpoint) -> Callable[[Any], None]:
    import grpc

    warnings = Warnings()

    class Checking(_exporter_class(endpoint)):  # type: ignore[misc]
        """The SDK's gRPC exporter, for one export, with a check of the collector's reply."""

        _client: Any

        def export(self, data: Any) -> Any:
            """Export the data through a client that checks the reply, and then shut down."""
            # The exporter drops the reply, and has no hook for it but its client.
            if client := getattr(self, "_client", None):
                self._client = SimpleNamespace(Export=partial(call, client.Export))
            else:
                warnings.once("with this OTLP exporter, spans that gRPC rejects are not noticed")
            try:
                return super().export(data)
            finally:
                self.shutdown()

    def call(export: Any, **request: Any) -> None:
        try:
            _check(export(**request))
        except grpc.RpcError as error:
            raise _grpc_failure(error, endpoint) from None

    def read(path: str) -> bytes | None:
        return Path(path).read_bytes() if path else None

    options: dict[str, Any] = {
        "insecure": endpoint.url.lower().startswith("http://"),
        "credentials": grpc.ssl_channel_credentials(
            root_certificates=read(endpoint.certificate),
            private_key=read(endpoint.client_key),
            certificate_chain=read(endpoint.client_certificate),
        ),
        "headers": endpoint.headers,
        "timeout": endpoint.timeout,
        "compression": grpc.Compression.Gzip if endpoint.gzip else grpc.Compression.NoCompression,
    }
    # An exporter for each request: a channel that is kept backs off for minutes after an outage.
    return lambda data: _export(Checking(f"//{endpoint.address}", **options), data)


def _grpc_failure(error: Any, endpoint: Endpoint) -> BaseException:
    code = error.code().name
    trailers = dict(error.trailing_metadata() or ())
    if code == "INVALID_ARGUMENT":
        return Rejected(f"{_all_of(endpoint)} with {code}", error.details())
    info = _parse(trailers.get("google.rpc.retryinfo-bin", b""), RetryInfo)
    for detail in _parse(trailers.get("grpc-status-details-bin", b""), Status).details:
        detail.Unpack(info)
    retry = code in _GRPC_RETRYABLE.split() or info.HasField("retry_delay")
    delay = info.retry_delay.ToNanoseconds() / 1e9 if retry else None
    down = "failed to connect" in str(error.details())
    return NotAccepted(
        f"gRPC gave {code}",
        retry_after=delay,
        down=down,
        reason="" if down else error.details() or "",
        is_unsupported=code == "UNIMPLEMENTED",
        is_server_error=code in ("INTERNAL", "UNKNOWN") and not retry,
    )
