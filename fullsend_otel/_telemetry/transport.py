"""One OTLP export request, and whether the collector really took it.

The SDK's exporters are not used: they take a redirect or a partial rejection for success, and
hide Retry-After. No error text of a library or a server is passed on, as it may quote a secret.
"""

from __future__ import annotations

import base64
import gzip
import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from fullsend_otel._core.text import plural
from fullsend_otel._core.version import VERSION
from fullsend_otel._telemetry import otlp
from fullsend_otel._telemetry.endpoint import Endpoint

Post = Callable[[Sequence[bytes], float], None]


class NotAccepted(Exception):
    """`retry_after` is None where sending the same again would change nothing."""

    def __init__(self, cause: str, retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


def connect(endpoint: Endpoint) -> Post:
    """A function that posts OTLP JSON lines within a timeout, or raises `NotAccepted`."""
    for path in (endpoint.certificate, endpoint.client_certificate, endpoint.client_key):
        if path and not Path(path).is_file():
            raise NotAccepted(f"the certificate or key {path} is not a file")
    return _grpc(endpoint) if endpoint.protocol == "grpc" else _http(endpoint)


def _protobuf(lines: Sequence[bytes]) -> ExportTraceServiceRequest:
    message = ExportTraceServiceRequest()
    for request in filter(None, map(otlp.decode, lines)):
        with suppress(ValueError, TypeError, json_format.ParseError):  # damaged, like a torn line
            for span in otlp.spans_in(request):
                for holder in (span, *span.get("links", ())):
                    # Protobuf's JSON parser reads ids as base64, but OTLP writes them in hex.
                    for key in {"traceId", "spanId", "parentSpanId"}.intersection(holder):
                        holder[key] = base64.urlsafe_b64encode(bytes.fromhex(holder[key])).decode()
            message.MergeFrom(json_format.ParseDict(request, ExportTraceServiceRequest(), True))
    return message


def _check(response: ExportTraceServiceResponse) -> None:
    if rejected := response.partial_success.rejected_spans:
        raise NotAccepted(f"it rejected {plural(rejected, 'span')}")


def _http(endpoint: Endpoint) -> Post:
    import requests

    as_json = endpoint.protocol == "http/json"
    session = requests.Session()
    headers = {
        "user-agent": f"fullsend-otel/{VERSION}",
        **endpoint.headers,
        "content-type": "application/json" if as_json else "application/x-protobuf",
        **({"content-encoding": "gzip"} if endpoint.gzip else {}),
    }
    client: Any = endpoint.client_certificate or None
    if client and endpoint.client_key:
        client = (client, endpoint.client_key)

    def post(lines: Sequence[bytes], timeout: float) -> None:
        if as_json:
            requests_ = filter(None, map(otlp.decode, lines))
            merged = [part for request in requests_ for part in request["resourceSpans"]]
            body = json.dumps({"resourceSpans": merged}).encode()
        else:
            body = _protobuf(lines).SerializeToString()
        try:
            reply = session.post(
                endpoint.url,
                data=gzip.compress(body) if endpoint.gzip else body,
                headers=headers,
                timeout=timeout,
                allow_redirects=False,
                verify=endpoint.certificate or True,
                cert=client,
            )
        except requests.exceptions.SSLError:
            raise NotAccepted("TLS failed; see OTEL_EXPORTER_OTLP_CERTIFICATE") from None
        except requests.Timeout:
            raise NotAccepted("it did not answer in time", 0) from None
        except requests.RequestException:
            raise NotAccepted("it cannot be reached", 0) from None
        if not 200 <= reply.status_code < 300:
            wait = _retry_after(reply.headers.get("retry-after", ""))
            retryable = reply.status_code in (429, 502, 503, 504)
            raise NotAccepted(f"it answered HTTP {reply.status_code}", wait if retryable else None)
        _check(_response(reply.content, reply.headers.get("content-type", "")))

    return post


def _response(body: bytes, content_type: str) -> ExportTraceServiceResponse:
    if body and "html" in content_type and body.lstrip().startswith(b"<"):
        raise NotAccepted("it answered with a web page, not as a collector")
    response = ExportTraceServiceResponse()
    with suppress(DecodeError, ValueError, json_format.ParseError):  # some backends answer "OK"
        if body.startswith(b"{"):
            json_format.Parse(body, response, ignore_unknown_fields=True)
        else:
            response.ParseFromString(body)
    return response


def _retry_after(header: str) -> float:
    try:
        return (
            int(header)
            if header.isdigit()
            else parsedate_to_datetime(header).timestamp() - time.time()
        )
    except ValueError:
        return 0


def _grpc(endpoint: Endpoint) -> Post:
    import grpc

    def read(path: str) -> bytes | None:
        return Path(path).read_bytes() if path else None

    def open_channel() -> grpc.Channel:
        if endpoint.url.lower().startswith("http://"):
            return grpc.insecure_channel(endpoint.address)
        files = endpoint.certificate, endpoint.client_key, endpoint.client_certificate
        return grpc.secure_channel(
            endpoint.address, grpc.ssl_channel_credentials(*map(read, files))
        )

    retryable = {
        "CANCELLED",
        "DEADLINE_EXCEEDED",
        "ABORTED",
        "OUT_OF_RANGE",
        "UNAVAILABLE",
        "DATA_LOSS",
    }

    def post(lines: Sequence[bytes], timeout: float) -> None:
        # A channel for each request: one that is kept backs off for minutes after an outage.
        with open_channel() as channel:
            export = channel.unary_unary(
                "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
                request_serializer=ExportTraceServiceRequest.SerializeToString,
                response_deserializer=ExportTraceServiceResponse.FromString,
            )
            try:
                response = export(
                    _protobuf(lines),
                    timeout=timeout,
                    metadata=tuple(endpoint.headers.items()),
                    compression=grpc.Compression.Gzip if endpoint.gzip else None,
                )
            except grpc.RpcError as error:
                code, wait = error.code().name, _retry_delay(error.trailing_metadata())
                if wait is None and code in retryable:
                    wait = 0
                raise NotAccepted(f"gRPC gave {code}", wait) from None
        _check(response)

    return post


def _retry_delay(metadata: Any) -> float | None:
    from google.rpc.error_details_pb2 import RetryInfo
    from google.rpc.status_pb2 import Status

    trailers, info = dict(metadata or ()), RetryInfo()
    info.ParseFromString(trailers.get("google.rpc.retryinfo-bin", b""))
    for detail in Status.FromString(trailers.get("grpc-status-details-bin", b"")).details:
        detail.Unpack(info)
    return info.retry_delay.ToNanoseconds() / 1e9 if info.HasField("retry_delay") else None
