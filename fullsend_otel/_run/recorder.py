"""Takes a run's telemetry and state to the disk and the collector. No fault reaches the run."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from fullsend_otel._core.state import IterationState, RunStart, RunState
from fullsend_otel._log import Warnings, log
from fullsend_otel._run.lock import RunLock
from fullsend_otel._run.metrics import MetricSink
from fullsend_otel._run.options import Options
from fullsend_otel._stores.files import replace_file, write_all
from fullsend_otel._stores.run_directory import BOOKING, Checkpoint, Marker, RunDirectory
from fullsend_otel._telemetry import otlp
from fullsend_otel._telemetry.endpoint import EndpointError, endpoint_from_environment
from fullsend_otel._telemetry.metrics import RunMetrics
from fullsend_otel._telemetry.spans import Span, run_span
from fullsend_otel._telemetry.tracing import Tracing

if TYPE_CHECKING:
    from fullsend_otel._telemetry.exporter import Exporter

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
            return "with no run directory, fullsend-otel send cannot make up for it"
        return f"make up for it with: fullsend-otel send {self.path}"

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

    def tick(self, so_far: RunState) -> None:
        """Measure the spend so far, and bring the journal to the disk."""
        if self._metrics:
            self._metrics.measure_spend(so_far)
        if self.directory:
            self._on_disk(self.directory.sync_journal)

    def emit(self, start: RunStart, spans: Sequence[Span]) -> None:
        """Give spans to the host's provider, the trace file and the exporter."""
        for span in spans:
            self._tracing.end(span)
        if self._metrics:
            self._metrics.measure_spans(spans)
        if not spans or start.resource is None or not (self.directory or self._exporter):
            return
        lines = otlp.encode(start, spans)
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

    def leave_booking(self, booking: str) -> None:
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
                self._sink.start_closing()
            exporter = self._exporter
            if exporter and (cause := exporter.close(export_timeout, root_is_last=True)):
                if exporter.root_is_ahead and self.directory:
                    self._on_disk(self.directory.mark, Marker.ROOT_DELIVERED)
                log.warning(
                    f"the collector has not accepted the whole trace ({cause}); {self.remedy}"
                )
            elif exporter and self.directory and not self._telemetry_whole:
                self._on_disk(self.directory.mark, Marker.EXPORTED)
            if self._sink:
                self._sink.close(max(0.0, deadline - time.monotonic()))
        finally:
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
