"""Exports a run's metrics through the SDK, from a thread of its own."""

from __future__ import annotations

import os
import threading
import uuid
from collections import deque
from typing import Any

# Not left to the thread: these import each other, and fail if two threads load them at once.
from opentelemetry.sdk.metrics import Counter, Histogram, MeterProvider, UpDownCounter
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
from opentelemetry.sdk.resources import Resource

from fullsend_otel._telemetry.endpoint import Endpoint
from fullsend_otel._telemetry.metrics import Instruments, Measurement
from fullsend_otel._telemetry.spans import Attributes
from fullsend_otel._waiting import BackgroundCall

_INTERVAL_SECONDS = 10.0
# Exports that wait for a collector to come back. The oldest give way.
_MAX_OWED = 360


class MetricExporter:
    def __init__(self, endpoint: Endpoint, resource: Attributes) -> None:
        self._endpoint = endpoint
        # Without an id of its own, a backend would take parallel runs for one faulty sender.
        self._resource = {"service.instance.id": str(uuid.uuid4()), **resource}
        self._waiting: deque[Measurement] = deque()
        self._closing, self._is_refused = threading.Event(), False
        self._delivery = BackgroundCall(self._deliver_all, "fullsend-export")

    def record(self, measurements: list[Measurement]) -> None:
        if not self._is_refused:
            self._waiting.extend(measurements)

    def start_closing(self) -> None:
        self._closing.set()

    def wait(self, seconds: float) -> str:
        """Returns why some metrics were not delivered, or nothing."""
        try:
            return self._delivery.result(seconds)
        except TimeoutError:
            return "it did not answer in time"
        except Exception as error:  # its words can quote a header
            return f"the exporter raised {type(error).__name__}"

    def _deliver_all(self) -> str:
        from fullsend_otel._telemetry.sdk_exporters import NotAccepted, Rejected, connect

        post, (instruments, reader) = connect(self._endpoint), _sdk(self._resource)
        owed: deque[Any] = deque(maxlen=_MAX_OWED)
        is_last, rejection, trouble = False, "", ""
        while not is_last:
            is_last = self._closing.wait(_interval_seconds())
            instruments.record([self._waiting.popleft() for _ in range(len(self._waiting))])
            if data := reader.get_metrics_data():
                owed.append(data)
            while owed:
                try:
                    post(owed[0])
                except Rejected as rejected:
                    rejection = self._endpoint.redact(rejected.reason) or "it rejected some"
                except NotAccepted as failure:
                    trouble, self._is_refused = str(failure), failure.retry_after is None
                    if self._is_refused:
                        return trouble
                    break
                owed.popleft()
        return trouble if owed else rejection


def _sdk(resource: Attributes) -> tuple[Instruments, Any]:
    # A backend finds what a cumulative sum adds from two points, and a short run has only one.
    wanted = os.getenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "").strip().lower()
    temporality = AggregationTemporality["CUMULATIVE" if wanted == "cumulative" else "DELTA"]
    reader = InMemoryMetricReader(dict.fromkeys((Counter, Histogram, UpDownCounter), temporality))
    return Instruments(MeterProvider([reader], Resource(resource), shutdown_on_exit=False)), reader


def _interval_seconds() -> float:
    given = os.getenv("OTEL_METRIC_EXPORT_INTERVAL", "").strip()
    return min(int(given) / 1000, 86400) if given.isdecimal() and int(given) else _INTERVAL_SECONDS
