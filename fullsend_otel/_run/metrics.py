"""Takes a run's metrics to the host's meter provider, or else to the OTLP endpoint."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from fullsend_otel._log import Warnings, log
from fullsend_otel._telemetry.endpoint import EndpointError, endpoint_from_environment
from fullsend_otel._telemetry.metrics import Instruments, Measurement, host_provider
from fullsend_otel._telemetry.spans import Attributes

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

    from fullsend_otel._telemetry.metric_exporter import MetricExporter

# How much longer than its trace a run waits for metrics that nobody has asked for.
_UNASKED_SECONDS = 2.0


class MetricSink:
    """The destination of one run's OpenTelemetry metrics. Its failures become warnings."""

    def __init__(
        self, given: MeterProvider | None, resource: Attributes, warnings: Warnings
    ) -> None:
        self._warnings = warnings
        self._host: Instruments | None = None
        self._exporter: MetricExporter | None = None
        try:
            if provider := host_provider(given):
                self._host = Instruments(provider)
            elif endpoint := endpoint_from_environment("metrics"):
                from fullsend_otel._telemetry.metric_exporter import MetricExporter

                self._exporter = MetricExporter(endpoint, resource)
        except EndpointError as error:
            _warn(str(error))
        except Exception as error:
            self._failed(error)

    @property
    def is_on(self) -> bool:
        """Whether there is a meter provider or an endpoint to take the metrics."""
        return bool(self._host or self._exporter)

    def record(self, measurements: list[Measurement]) -> None:
        """Pass measurements to the meter provider or the exporter, if there is one."""
        try:
            if target := self._host or self._exporter:
                target.record(measurements)
        except Exception as error:
            self._failed(error)

    def start_closing(self) -> None:
        """Start the last export, without waiting for it."""
        if self._exporter:
            self._exporter.start_closing()

    def close(self, seconds: float) -> None:
        """Wait up to `seconds` for the last export. Warn of a failure if metrics were asked for."""
        if not _are_asked_for():
            seconds = min(seconds, _UNASKED_SECONDS)
        if self._exporter and (cause := self._exporter.wait(seconds)):
            _warn(f"the collector has not accepted all the metrics ({cause})")

    def _failed(self, error: Exception) -> None:
        self._warnings.once(
            f"the meter provider raised {type(error).__name__}; it may lack metrics of this run",
            kind="meter provider",
        )


def _are_asked_for() -> bool:
    """Return whether the environment has an OTLP setting that is for metrics in particular.

    If it has none, the endpoint may well be one for traces alone.
    """
    names = (name for name, value in os.environ.copy().items() if value)
    return any(name.startswith("OTEL_EXPORTER_OTLP_METRICS_") for name in names)


def _warn(message: str) -> None:
    if _are_asked_for():
        log.warning(message)
