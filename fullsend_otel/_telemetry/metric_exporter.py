"""Exports a run's metrics through the SDK, from a thread of its own."""

from __future__ import annotations

import os
import threading
import uuid
from collections import deque
from typing import Any

# Not imported by the export thread: these import each other, and fail if two threads load them
# at once.
from opentelemetry.sdk.metrics import Counter, Histogram, MeterProvider, UpDownCounter
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
from opentelemetry.sdk.resources import Resource

from fullsend_otel._telemetry.endpoint import Endpoint
from fullsend_otel._telemetry.instruments import Instruments, Measurement
from fullsend_otel._telemetry.spans import Attributes
from fullsend_otel._waiting import BackgroundCall

_INTERVAL_SECONDS = 10.0
# How many exports may wait for a collector to come back. Beyond that the oldest are dropped.
_MAX_UNSENT = 360


class MetricExporter:
    """Sends a run's measurements to a collector at intervals, and once more as it closes."""

    def __init__(self, endpoint: Endpoint, resource: Attributes) -> None:
        self._endpoint = endpoint
        # Without an id of its own, a backend would take parallel runs for one faulty sender.
        self._resource = {"service.instance.id": str(uuid.uuid4()), **resource}
        self._waiting: deque[Measurement] = deque()
        self._closing = threading.Event()
        self._is_refused = False
        self._delivery = BackgroundCall(self._deliver_all, "fullsend-export")

    def record(self, measurements: list[Measurement]) -> None:
        """Queue measurements for the next export, unless the collector refuses metrics."""
        if not self._is_refused:
            self._waiting.extend(measurements)

    def start_closing(self) -> None:
        """Start the last export, and do not wait for it."""
        self._closing.set()

    def wait(self, seconds: float) -> str:
        """Wait for the last export, and return why some metrics were not delivered, or ""."""
        try:
            return self._delivery.result(seconds)
        except TimeoutError:
            return "it did not answer in time"
        except Exception as error:  # its message can quote a header
            return f"the exporter raised {type(error).__name__}"

    def _deliver_all(self) -> str:
        from fullsend_otel._telemetry.sdk_exporters import NotAccepted, Rejected, connect

        post = connect(self._endpoint)
        instruments, reader = _sdk(self._resource)
        unsent: deque[Any] = deque(maxlen=_MAX_UNSENT)
        is_last = False
        rejection = cause = ""
        while not is_last:
            is_last = self._closing.wait(_interval_seconds())
            instruments.record([self._waiting.popleft() for _ in range(len(self._waiting))])
            if data := reader.get_metrics_data():
                unsent.append(data)
            while unsent:
                try:
                    post(unsent[0])
                except Rejected as rejected:
                    rejection = self._endpoint.redact(rejected.reason) or "it rejected some"
                except NotAccepted as failure:
                    cause = str(failure)
                    self._is_refused = failure.retry_after is None
                    if self._is_refused:
                        return cause
                    break
                unsent.popleft()
        return cause if unsent else rejection


def _sdk(resource: Attributes) -> tuple[Instruments, Any]:
    # A backend finds what a cumulative sum adds from two points, and a short run has only one.
    wanted = os.getenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "").strip().lower()
    temporality = AggregationTemporality["CUMULATIVE" if wanted == "cumulative" else "DELTA"]
    reader = InMemoryMetricReader(dict.fromkeys((Counter, Histogram, UpDownCounter), temporality))
    provider = MeterProvider([reader], Resource(resource), shutdown_on_exit=False)
    return Instruments(provider), reader


def _interval_seconds() -> float:
    given = os.getenv("OTEL_METRIC_EXPORT_INTERVAL", "").strip()
    return min(int(given) / 1000, 86400) if given.isdecimal() and int(given) else _INTERVAL_SECONDS
