"""The SDK's pipeline for metrics, which all the runs of a process share."""

from __future__ import annotations

import dataclasses
import functools
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from typing import Any

# Not imported by the export thread: these import each other, and fail if two threads load them
# at once.
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, Counter, Histogram, MeterProvider
from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    MetricExporter,
    MetricExportResult,
    MetricsData,
    PeriodicExportingMetricReader,
)
from opentelemetry.sdk.resources import Resource

from fullsend_otel._log import Warnings
from fullsend_otel._telemetry.endpoint import NO_ANSWER, Endpoint, NotAccepted, Rejected
from fullsend_otel._telemetry.spans import Attributes
from fullsend_otel._waiting import BackgroundCall

_INTERVAL_MILLISECONDS = 10_000
_LONGEST_INTERVAL_MILLISECONDS = 86_400_000
# A server's own error may pass, but it is also how Prometheus refuses deltas.
_TRIES_AFTER_A_SERVER_ERROR = 4
_INSTANCE_ID = "service.instance.id"


class _Exporter(MetricExporter):
    """Hands each export to the OTLP exporter once, and remembers how that went."""

    def __init__(self, endpoint: Endpoint, sends_deltas: bool, warnings: Warnings) -> None:
        kinds: list[type] = [Counter, Histogram]
        deltas = dict.fromkeys(kinds, AggregationTemporality.DELTA)
        super().__init__(preferred_temporality=deltas if sends_deltas else None)
        self.failure: NotAccepted | None = None
        # By the monotonic clock: the end of the pause that the collector has asked for.
        self.resume_at = 0.0
        self.has_been_accepted = False
        # Deltas that were not accepted. A cumulative export needs no keeping: the next has it all.
        self.unsent: MetricsData | None = None
        self._endpoint = endpoint
        self._sends_deltas = sends_deltas
        self._warnings = warnings
        self._connecting = BackgroundCall(self._connect, "fullsend-export")

    def export(self, metrics_data: MetricsData, *_: Any, **__: Any) -> MetricExportResult:
        """Try to deliver the data. A rejection is warned of, and is not tried again."""
        self.failure = self._post(metrics_data)
        if self.failure is None:
            self.has_been_accepted = True
            self.unsent = None
            return MetricExportResult.SUCCESS
        self.resume_at = time.monotonic() + min(self.failure.retry_after or 0, 3600)
        self.unsent = metrics_data if self._sends_deltas else None
        return MetricExportResult.FAILURE

    def force_flush(self, *_: Any, **__: Any) -> bool:
        """Do nothing, as `export` returns only when it is done."""
        return True

    def shutdown(self, *_: Any, **__: Any) -> None:
        """Do nothing, as the connection closes when it is dropped."""

    def _connect(self) -> Callable[[MetricsData], None]:
        from fullsend_otel._telemetry.sdk_exporters import connect

        return connect(self._endpoint)

    def _post(self, data: MetricsData) -> NotAccepted | None:
        try:
            self._connecting.result(60)(data)
        except Rejected as rejection:
            reason = self._endpoint.redact(rejection.reason) or "it gave no reason"
            if rejection.what:
                message = f"the collector rejected {rejection.what} ({reason})"
                self._warnings.once(message, kind="rejection")
            else:
                message = f"the collector took the metrics, with a warning ({reason})"
                self._warnings.once(message, kind="advice")
        except NotAccepted as failure:
            return dataclasses.replace(failure)  # Its traceback would keep the pipeline alive.
        except Exception as error:  # its message can quote a header
            return NotAccepted(f"the exporter raised {type(error).__name__}")
        return None


class _Reader(PeriodicExportingMetricReader):
    """The SDK's reader, with one export at a time, as backends refuse points out of order."""

    def __init__(self, exporter: _Exporter, interval_milliseconds: int) -> None:
        self._sender = exporter
        self._pid = os.getpid()
        self._turn = threading.Lock()
        self._last_began_at = 0.0
        super().__init__(exporter, interval_milliseconds, export_timeout_millis=30_000)

    def collect(self, timeout_millis: float = 10_000) -> None:  # type: ignore[misc]
        """Make the export of one interval."""
        # The SDK ticks on in a forked child, which would send its parent's sums a second time.
        if os.getpid() == self._pid:
            self.export_now(timeout_millis / 1000)

    def export_now(self, seconds: float) -> NotAccepted | None:
        """Export all that is measured, after at most `seconds` of waiting. Return any failure."""
        sender, asked_at = self._sender, time.monotonic()
        if not self._turn.acquire(timeout=seconds):
            return NotAccepted(NO_ANSWER)
        try:
            # Runs that end together share one export.
            if self._last_began_at <= asked_at and time.monotonic() >= sender.resume_at:
                self._last_began_at = time.monotonic()
                if sender.unsent:
                    sender.export(sender.unsent)
                if not sender.unsent:  # Until then, the SDK goes on adding to the next deltas.
                    super().collect()
            return sender.failure
        finally:
            self._turn.release()


class Pipeline:
    """A meter provider that exports at intervals, for as long as anything refers to it."""

    def __init__(
        self, endpoint: Endpoint, resource: Attributes, sends_deltas: bool, interval: int
    ) -> None:
        self.endpoint = endpoint
        self.warnings = Warnings()
        self._exporter = _Exporter(endpoint, sends_deltas, self.warnings)
        self._reader = _Reader(self._exporter, interval)
        self.provider = MeterProvider(
            [self._reader],
            Resource({**resource, _INSTANCE_ID: _instance_id(resource, sends_deltas)}),
            exemplar_filter=AlwaysOffExemplarFilter(),
            shutdown_on_exit=False,
        )
        weakref.finalize(self, self._reader.shutdown, 0).atexit = False

    @property
    def last_failure(self) -> NotAccepted | None:
        """How the last export that has ended failed, if it did."""
        return self._exporter.failure

    def flush(self, seconds: float) -> NotAccepted | None:
        """Export now, and retry for up to `seconds`. Return the last failure, unless it passed."""
        deadline = time.monotonic() + seconds
        tries = 1
        while failure := self._reader.export_now(max(0.0, deadline - time.monotonic())):
            pause = max(min(0.1 * 2**tries, 2), self._exporter.resume_at - time.monotonic())
            if time.monotonic() + pause >= deadline or not self._may_pass(failure, tries):
                self._exporter.has_been_accepted = False
                return failure
            time.sleep(pause)
            tries += 1
        return None

    def _may_pass(self, failure: NotAccepted, tries: int) -> bool:
        if failure.down:  # One that was there may be restarting. For any other, no run waits.
            return self._exporter.has_been_accepted
        if failure.is_server_error:
            return tries < _TRIES_AFTER_A_SERVER_ERROR
        return failure.retry_after is not None


def _instance_id(resource: Attributes, sends_deltas: bool) -> str:
    """Return an id for this sender. Two with one id would overwrite each other's totals."""
    given = str(resource.get(_INSTANCE_ID, ""))
    if given and sends_deltas:
        return given
    return f"{given}-{uuid.uuid4()}" if given else str(uuid.uuid4())


# --------------------------------------------------------------------------------------------------
# Gives the runs of a process one pipeline, so that a service makes no series for each request.

_choosing = threading.Lock()


def shared_pipeline(endpoint: Endpoint, resource: Attributes) -> Pipeline:
    """Return this process's pipeline for the endpoint, the resource and the present settings."""
    wanted = os.getenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "").strip().lower()
    sends_deltas = wanted in ("delta", "lowmemory")
    with _choosing:
        return _pipeline(
            os.getpid(), endpoint, frozenset(resource.items()), sends_deltas, _interval()
        )


@functools.lru_cache(maxsize=16)
def _pipeline(
    _pid: int,
    endpoint: Endpoint,
    resource: frozenset[tuple[str, Any]],
    sends_deltas: bool,
    interval: int,
) -> Pipeline:
    return Pipeline(endpoint, dict(resource), sends_deltas, interval)


def _interval() -> int:
    """Return the milliseconds between two exports."""
    given = os.getenv("OTEL_METRIC_EXPORT_INTERVAL", "").strip()
    if given.isdecimal() and int(given):
        return min(int(given), _LONGEST_INTERVAL_MILLISECONDS)
    return _INTERVAL_MILLISECONDS


def _free_the_lock() -> None:
    """Replace the lock in a forked child, which lacks the thread that may hold it."""
    global _choosing
    _choosing = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_the_lock)
