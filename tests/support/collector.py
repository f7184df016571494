"""OTLP receivers on loopback that keep what they are sent, and misbehave on request."""

import base64
import gzip
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from google.protobuf.json_format import MessageToDict, MessageToJson
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as otlp_metrics
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as metrics_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from support import attributes, flatten

_GRPC_CODES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    404: "UNIMPLEMENTED",
    429: "UNAVAILABLE",
    500: "INTERNAL",
    503: "UNAVAILABLE",
}


class Collector:
    """`mode` is "ok", "hang", "slow", "503", "401", "400" or "partial".

    Over HTTP it can also be "redirect", "html" or "drop", which closes the next connection.
    Metrics are answered with `metrics_status`, whatever the mode, once `metrics_faults` is used up.
    Each is an HTTP status, "partial", or "lost", which keeps the points but answers 503.
    """

    def __init__(self):
        self.mode = "ok"
        self.retry_after = None
        self.reason = "too old"
        self.spans = []
        self.requests = []
        self.metrics_status = 200
        self.metrics_faults = []
        self.metrics_requests = 0
        self.points = []
        self.port = 0
        self._stopped = threading.Event()

    def named(self, name):
        return [span for span in self.spans if span["name"] == name]

    def series(self, name):
        """The points of a metric, by their sender and their attributes."""
        found = {}
        for point in (point for point in list(self.points) if point["name"] == name):
            key = json.dumps([point["resource"], point["attributes"]], sort_keys=True)
            found.setdefault(key, []).append(point)
        return found

    def sums(self, name, by=""):
        """As a backend adds them up: all of the deltas, or else each series' last point."""
        totals = {}
        for points in self.series(name).values():
            for point in points if points[0]["is_delta"] else points[-1:]:
                key = point["attributes"].get(by, "")
                value = point.get("asDouble", point.get("asInt", point.get("count")))
                totals[key] = totals.get(key, 0) + float(value)
        return totals

    def _take_metrics(self, request):
        """Return the HTTP status to answer with, and the reply if that is 200."""
        status = self.metrics_faults.pop(0) if self.metrics_faults else self.metrics_status
        reply = otlp_metrics.ExportMetricsServiceResponse()
        if status in (200, "lost"):
            self._keep_metrics(request)
        elif status == "partial":
            reply.partial_success.rejected_data_points = 2
            reply.partial_success.error_message = self.reason
        self.metrics_requests += 1
        return {"lost": 503, "partial": 200}.get(status, status), reply

    def _keep_metrics(self, request):
        for group in request["resourceMetrics"]:
            resource = attributes(group["resource"]["attributes"])
            for metric in (each for scope in group["scopeMetrics"] for each in scope["metrics"]):
                data = metric.get("sum") or metric.get("gauge") or metric["histogram"]
                shared = {"name": metric["name"], "resource": resource}
                shared["is_delta"] = data.get("aggregationTemporality") == 1
                shared["is_monotonic"] = data.get("isMonotonic", False)
                self.points += [
                    point | shared | {"attributes": attributes(point["attributes"])}
                    for point in data["dataPoints"]
                ]

    def _arrived(self, **request):
        self.requests.append({**request, "time": time.monotonic()})
        mode = self.mode
        self._stopped.wait({"hang": 120, "slow": 2}.get(mode, 0))
        return mode

    def _partial_success(self):
        rejection = {"rejected_spans": 1, "error_message": self.reason}
        return otlp.ExportTraceServiceResponse(partial_success=rejection)

    def _keep(self, message):
        spans = flatten(MessageToDict(message, use_integers_for_enums=True))
        for span in spans:
            span.pop("flags", None)  # the exporter adds these, and the trace file has none
            for key in {"traceId", "spanId", "parentSpanId"} & span.keys():
                span[key] = base64.b64decode(span[key]).hex()
        self.spans += spans

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self.stop()


class HttpCollector(Collector):
    def __init__(self, tls=None, keep_alive=False):
        super().__init__()
        self.keep_alive = keep_alive
        self._tls = tls
        self._server = None

    @property
    def env(self):
        scheme = "https" if self._tls else "http"
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": f"{scheme}://127.0.0.1:{self.port}"}

    def start(self):
        collector = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1" if collector.keep_alive else "HTTP/1.0"

            def log_message(self, *_):
                pass

            def do_POST(self):
                length = int(self.headers["content-length"])
                body = self.rfile.read(length)
                if len(body) == length:
                    with suppress(OSError):
                        collector._answer(self, body)

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def _answer(self, handler, body):
        headers = {name.lower(): value for name, value in handler.headers.items()}
        if handler.path.endswith("/metrics"):
            return self._answer_metrics(handler, headers, body)
        mode = self._arrived(path=handler.path, headers=headers, client=handler.client_address)
        if mode == "drop":
            self.mode, handler.close_connection = "ok", True
            return None
        status, extra, reply = 200, {"content-type": "application/x-protobuf"}, b""
        if mode in ("503", "hang"):
            status, extra = 503, {"retry-after": self.retry_after} if self.retry_after else {}
        elif mode == "redirect":
            status, extra = 302, {"location": "/login"}
        elif mode == "html":
            extra, reply = {"content-type": "text/html"}, b"<p>Please sign in</p>"
        elif mode == "partial":
            reply = self._partial_success().SerializeToString()
        elif mode in ("400", "401"):
            status, reply = int(mode), Status(message=self.reason).SerializeToString()
        else:
            body = gzip.decompress(body) if "content-encoding" in headers else body
            if headers["content-type"] == "application/json":
                self.spans += flatten(json.loads(body))
            else:
                self._keep(otlp.ExportTraceServiceRequest.FromString(body))
        handler.send_response(status)
        for name, value in {**extra, "content-length": len(reply)}.items():
            handler.send_header(name, str(value))
        handler.end_headers()
        return handler.wfile.write(reply)

    def _answer_metrics(self, handler, headers, body):
        body = gzip.decompress(body) if "content-encoding" in headers else body
        is_json = headers["content-type"] == "application/json"
        if is_json:
            request = json.loads(body)
        else:
            message = otlp_metrics.ExportMetricsServiceRequest.FromString(body)
            request = MessageToDict(message, use_integers_for_enums=True)
        status, message = self._take_metrics(request)
        if status != 200:
            message = Status(message=self.reason)
        reply = MessageToJson(message).encode() if is_json else message.SerializeToString()
        handler.send_response(status)
        handler.send_header("content-length", str(len(reply)))
        handler.end_headers()
        handler.wfile.write(reply)


class GrpcCollector(Collector, otlp_grpc.TraceServiceServicer):
    def __init__(self, credentials=None):
        super().__init__()
        self._credentials = credentials

    @property
    def env(self):
        scheme = "https" if self._credentials else "http"
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"{scheme}://127.0.0.1:{self.port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        }

    def start(self):
        self._server = grpc.server(ThreadPoolExecutor(4))
        otlp_grpc.add_TraceServiceServicer_to_server(self, self._server)
        metrics = SimpleNamespace(Export=self._export_metrics)
        metrics_grpc.add_MetricsServiceServicer_to_server(metrics, self._server)
        address = f"127.0.0.1:{self.port}"
        if self._credentials:
            self.port = self._server.add_secure_port(address, self._credentials)
        else:
            self.port = self._server.add_insecure_port(address)
        self._server.start()

    def stop(self):
        self._server.stop(0).wait()

    def _export_metrics(self, request, context):
        status, reply = self._take_metrics(MessageToDict(request, use_integers_for_enums=True))
        if status != 200:
            context.abort(grpc.StatusCode[_GRPC_CODES[status]], self.reason)
        return reply

    def Export(self, request, context):
        mode = self._arrived(headers=dict(context.invocation_metadata()))
        if mode in ("503", "hang"):
            if self.retry_after:
                info = RetryInfo(retry_delay={"seconds": self.retry_after}).SerializeToString()
                context.set_trailing_metadata([("google.rpc.retryinfo-bin", info)])
            context.abort(grpc.StatusCode.UNAVAILABLE, "not now")
        if mode == "partial":
            return self._partial_success()
        if mode in ("400", "401"):
            code = "INVALID_ARGUMENT" if mode == "400" else "UNAUTHENTICATED"
            context.abort(grpc.StatusCode[code], self.reason)
        self._keep(request)
        return otlp.ExportTraceServiceResponse()
