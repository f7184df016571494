"""A run's files and exports: what it writes to its directory and collector, and what others leave
for it there.

No fault in them reaches the run.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import msgspec

from fullsend_otel._core import run_events
from fullsend_otel._core.explain import NOTE
from fullsend_otel._core.run_events import RunEvent
from fullsend_otel._core.state import IterationState, RunStart, RunState
from fullsend_otel._core.stop import StopRequest
from fullsend_otel._log import Warnings, log
from fullsend_otel._run.lock import RunLock
from fullsend_otel._run.options import Options
from fullsend_otel._stores.files import BUDGET_WARNING, read_inbox, replace_file, write_all
from fullsend_otel._stores.run_directory import (
    BOOKING,
    Checkpoint,
    Marker,
    RunDirectory,
    list_as_live,
)
from fullsend_otel._telemetry.endpoint import (
    NO_ANSWER,
    EndpointError,
    NotAccepted,
    endpoint_from_environment,
)
from fullsend_otel._telemetry.instruments import Instruments, Measurement, RunMetrics, host_provider
from fullsend_otel._telemetry.spans import Attributes, Span, encode_spans, run_span
from fullsend_otel._telemetry.tracing import Tracing
from fullsend_otel._waiting import BackgroundCall

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

    from fullsend_otel._telemetry.exporter import Exporter
    from fullsend_otel._telemetry.metric_exporter import Pipeline

# --------------------------------------------------------------------------------------------------
# Takes a run's metrics to the host's meter provider, or else to the OTLP endpoint.


class MetricSink:
    """The destination of one run's OpenTelemetry metrics. Its failures become warnings."""

    def __init__(
        self, given: MeterProvider | None, resource: Attributes, warnings: Warnings
    ) -> None:
        self._warnings = warnings
        self._instruments: Instruments | None = None
        self._pipeline: Pipeline | None = None
        self._last_export: BackgroundCall[NotAccepted | None] | None = None
        try:
            provider = host_provider(given)
            if not provider and (endpoint := endpoint_from_environment("metrics")):
                from fullsend_otel._telemetry.metric_exporter import shared_pipeline

                self._pipeline = shared_pipeline(endpoint, resource)
                provider = self._pipeline.provider
            self._instruments = Instruments(provider) if provider else None
        except EndpointError as error:
            if _are_asked_for():  # Otherwise the trace has the same settings, and warns of them.
                log.warning(str(error))
        except Exception as error:
            self._failed(error)

    @property
    def is_on(self) -> bool:
        """Whether there is a meter provider or an endpoint to take the metrics."""
        return bool(self._instruments)

    def record(self, measurements: list[Measurement]) -> None:
        """Pass measurements to the meter provider, if there is one."""
        try:
            if self._instruments:
                self._instruments.record(measurements)
        except Exception as error:
            self._failed(error)

    def start_closing(self, seconds: float) -> None:
        """Start the run's last export, which is retried for `seconds`, and do not wait for it."""
        try:
            if self._pipeline:
                flush = partial(self._pipeline.flush, seconds)
                self._last_export = BackgroundCall(flush, "fullsend-export")
        except RuntimeError as error:  # No thread can start.
            self._failed(error)

    def wait(self, seconds: float) -> NotAccepted | None:
        """Wait for the last export, and return its failure if that deserves a warning."""
        if not (self._pipeline and self._last_export):
            return None
        try:
            failure = self._last_export.result(seconds)
        except TimeoutError:
            failure = self._pipeline.last_failure or NotAccepted(NO_ANSWER)
        except Exception as error:
            self._failed(error)
            return None
        if failure and failure.is_unsupported and not _are_asked_for():
            return None
        return failure

    def warn(self, failure: NotAccepted) -> None:
        """Warn that the last export has failed, unless an earlier run of the process has."""
        if pipeline := self._pipeline:
            why = ": ".join(filter(None, (failure.cause, pipeline.endpoint.redact(failure.reason))))
            message = f"the collector has not accepted all the metrics ({why})"
            pipeline.warnings.once(message, kind=failure.cause)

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


# --------------------------------------------------------------------------------------------------
# Takes a run's telemetry and state to the disk and the collector. No fault reaches the run.

P = ParamSpec("P")
T = TypeVar("T")


class Recorder:
    """Writes one run's journal, spans and metrics, and turns each fault into a warning."""

    def __init__(
        self, start: RunStart, options: Options, tracing: Tracing, warnings: Warnings
    ) -> None:
        self._tracing = tracing
        self._warnings = warnings
        self._exporter: Exporter | None = None
        self._telemetry_whole = True
        # Keeps the file and the exporter's queue in one order.
        self._emitting = RunLock()
        output_dir = options.output_dir
        self.directory = RunDirectory(output_dir / start.run_id) if output_dir else None
        if self.directory:
            try:
                self.directory.create()
            except OSError as error:
                self.disk_fault(error)
                self.directory = None
        self._metrics: RunMetrics | None = None
        self._sink: MetricSink | None = None
        if start.resource is not None:
            self._sink = sink = MetricSink(options.meter_provider, start.resource, warnings)
            self._metrics = RunMetrics(start, sink.record) if sink.is_on else None
            if not tracing.host_exports:  # Last, as its thread loads what the sink has loaded.
                self._start_exporter()

    @property
    def exports_spans(self) -> bool:
        """Whether spans go anywhere but to the run directory."""
        return bool(self._exporter or self._tracing.host_exports)

    @property
    def path(self) -> Path | None:
        """The run directory's path, if there is one."""
        return self.directory.path if self.directory else None

    @property
    def remedy(self) -> str:
        """What to tell the user about something that was not delivered."""
        if self.path is None:
            return "with no run directory, it cannot be sent later"
        return f"send it later with: fullsend-otel send {self.path}"

    def checkpoint(
        self,
        start: RunStart,
        state: RunState,
        iteration: IterationState | None,
        held_usd: float = 0,
    ) -> None:
        """Add the run's state to its journal."""
        if self.directory:
            checkpoint = Checkpoint(state, iteration, time.time_ns(), held_usd)
            self._on_disk(self.directory.write_checkpoint, start, checkpoint)

    def tick(self, so_far: RunState, provisional_usd: float) -> None:
        """Measure the spend so far, less what may yet be lowered, and sync the journal."""
        if metrics := self._metrics:
            metrics.measure_spend(so_far, provisional_usd)
        if self.directory:
            self._on_disk(self.directory.sync_journal)

    def emit(self, start: RunStart, spans: Sequence[Span]) -> None:
        """Give spans to the host's provider, the trace file and the exporter."""
        for span in spans:
            self._tracing.end(span)
        if metrics := self._metrics:
            metrics.measure_spans(spans)
        if not spans or start.resource is None or not (self.directory or self._exporter):
            return
        lines = encode_spans(start, spans)
        with self._emitting:
            size = self.directory and self._on_disk(self.directory.append_telemetry, lines)
            self._telemetry_whole &= size is not None
            if self._exporter:
                self._exporter.submit(lines, size or 0)

    def open_iteration_file(self, number: int, name: str) -> FileIO | None:
        """Open a file in an iteration's folder, if that can be done."""
        if self.directory is None:
            return None
        return self._on_disk(self.directory.open_iteration_file, number, name)

    def leave(self, name: str, message: str) -> None:
        """Leave a message in a file of the run directory, for the agent's hooks."""
        if self.path:
            self._on_disk(replace_file, self.path / name, message.encode(), sync=False)

    def save_booking(self, booking: str) -> None:
        """Leave the file from which `send` books the spend of a run that could not."""
        if self.path:
            self._on_disk(replace_file, self.path / BOOKING, booking.encode())

    def drop_booking(self) -> None:
        """Delete that file, as the spend is booked."""
        if self.directory:
            self._on_disk(self.directory.drop_booking)

    def finish(self, start: RunStart, state: RunState) -> None:
        """Write the last state, the root span and metrics.json."""
        # In this order, a kill between any two steps leaves what recovery needs for the rest.
        self.checkpoint(start, state, None)
        self.emit(start, [run_span(start, state)])
        if self.directory:
            try:
                self.directory.finish(start, state)
            except OSError as error:
                self.disk_fault(error)
        if self._metrics:
            self._metrics.measure_spend(state)

    def close(self, export_timeout: float) -> None:
        """Wait for the exports, for at most `export_timeout` seconds, and unlock the directory."""
        deadline = time.monotonic() + export_timeout
        try:
            if self._sink:
                self._sink.start_closing(export_timeout)
            cause = self._close_exporter(export_timeout)
            failure = self._sink and self._sink.wait(max(0.0, deadline - time.monotonic()))
            shares_cause = failure and failure.cause == cause
            if cause:
                more = "; the last metrics are lost" if shares_cause else ""
                log.warning(
                    f"the collector has not accepted the whole trace ({cause}); {self.remedy}{more}"
                )
            if self._sink and failure and not shares_cause:
                self._sink.warn(failure)
        finally:
            self._sink = self._metrics = None  # A run that is kept must not keep its pipeline.
            if self.directory:
                self._on_disk(self.directory.unlock)

    def disk_fault(self, error: OSError) -> None:
        """Warn, once, that the run directory cannot be written, and mark it as incomplete."""
        if self.directory:
            with suppress(OSError):
                self.directory.mark(Marker.BEHIND)
        self._warnings.once(
            f"cannot write the run directory {self.path}: {error.strerror}; "
            "the run and its limits go on, but its files will be incomplete",
            kind="disk",
        )

    def _start_exporter(self) -> None:
        try:
            endpoint = endpoint_from_environment()
        except EndpointError as error:
            log.warning(f"{error}; correct it, then deliver this run with fullsend-otel send")
            return
        if endpoint:
            from fullsend_otel._telemetry.exporter import Exporter

            self._exporter = Exporter(endpoint, self._accepted)

    def _close_exporter(self, seconds: float) -> str:
        """Wait for the trace's delivery, and return why it is not whole, or ""."""
        if self._exporter is None:
            return ""
        cause = self._exporter.close(seconds, root_is_last=True)
        if self.directory and cause and self._exporter.root_is_ahead:
            self._on_disk(self.directory.mark, Marker.ROOT_DELIVERED)
        elif self.directory and not cause and not self._telemetry_whole:
            self._on_disk(self.directory.mark, Marker.EXPORTED)
        return cause

    def _accepted(self, size: int) -> None:
        if self.directory and self._telemetry_whole:
            self._on_disk(self.directory.mark_delivered, size)

    def _on_disk(self, action: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            try:
                return action(*args, **kwargs)
            except FileNotFoundError:
                if self.directory is None or self.directory.path.exists():
                    raise
                self._telemetry_whole = False
                self.directory.create()
                log.warning(
                    f"{self.path} was deleted, and is made again without its earlier files; "
                    "keep the output directory out of the agent's working tree"
                )
                return action(*args, **kwargs)
        except OSError as error:
            self.disk_fault(error)
            return None


class Capture:
    """Saves a child's output in the run directory, for as long as the disk lets it."""

    def __init__(self, recorder: Recorder, number: int, name: str) -> None:
        self._recorder = recorder
        self._file = recorder.open_iteration_file(number, name)
        self.path = Path(str(self._file.name)) if self._file else None

    def write(self, data: bytes) -> None:
        """Add to the file. After a fault, nothing more is saved."""
        if self._file:
            try:
                write_all(self._file, data)
            except OSError as error:
                self._recorder.disk_fault(error)
                self.close()

    def close(self) -> None:
        """Close the file. Later calls do nothing."""
        if self._file:
            with suppress(OSError):
                self._file.close()
            self._file = None


# --------------------------------------------------------------------------------------------------
# The files in a run's directory through which it talks to the agent's hooks and to `stop`.

# The hook in `_sources/hooks` looks for the first file, and makes the second when it passes it on.
_NOTE_FILE = "wrap-up.txt"
_READ_MARK = "wrap-up.read"


class _Message(msgspec.Struct):
    """A line of the inbox: a tool call that the hook has denied, or a request to stop."""

    denied_tool: str | None = None
    denied_by: str = ""
    stop: StopRequest | None = None


class Mailbox:
    """Reads what others leave in the run's directory, and leaves notes there for the hooks."""

    def __init__(self, recorder: Recorder, run_dir: Path) -> None:
        """List the run where `ps` and `stop` look for it."""
        self._recorder = recorder
        self._run_dir = run_dir
        self._offset = 0
        self._note_is_left = self._note_is_read = False
        self._listing: Path | None = None
        with suppress(OSError, RuntimeError):  # With no home to write to, `ps` cannot find the run.
            self._listing = list_as_live(run_dir)

    def collect(self) -> Iterator[StopRequest | RunEvent]:
        """Yield what has come since the last call."""
        lines, self._offset = read_inbox(self._run_dir, self._offset)
        for line in lines:
            try:
                message = msgspec.json.decode(line, type=_Message)
            except (ValueError, RecursionError):
                continue
            if message.stop:
                yield message.stop
            elif message.denied_tool is not None:
                yield run_events.tool_denied(message.denied_tool[:200], message.denied_by[:20])

    def leave_budget_warning(self, event: RunEvent) -> None:
        """Listen for the budget warning, and leave it for `fullsend-otel hook` to pass on."""
        if event.name == "budget_warning":
            self._recorder.leave(BUDGET_WARNING, event.message)

    def leave_wrap_up_note(self) -> None:
        """Have Claude Code add the wrap-up note itself, where its requests cannot be edited."""
        if not self._note_is_left:
            self._note_is_left = True
            self._recorder.leave(_NOTE_FILE, NOTE)

    def take_back_note(self, may_come_again: bool) -> None:
        """Keep the agent's hook from passing the wrap-up note on any more."""
        if self._note_is_left:
            for name in (_NOTE_FILE, _READ_MARK):
                with suppress(OSError):
                    (self._run_dir / name).unlink()
        if may_come_again:
            self._note_is_left = self._note_is_read = False

    def note_was_just_read(self) -> bool:
        """Return True once, when the agent's hook has passed the wrap-up note on."""
        if self._note_is_read or not self._note_is_left:
            return False
        self._note_is_read = os.path.exists(self._run_dir / _READ_MARK)
        return self._note_is_read

    def close(self) -> None:
        """Take the run off the list of live runs."""
        if self._listing:
            with suppress(OSError):
                self._listing.unlink()
