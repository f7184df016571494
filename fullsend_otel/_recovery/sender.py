"""Delivers what run directories hold and no collector has accepted yet."""

from __future__ import annotations

from dataclasses import dataclass, field

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._log import log
from fullsend_otel._recovery.killed_runs import recover
from fullsend_otel._stores.run_directory import BOOKING, JOURNAL, DamagedRun, RunDirectory
from fullsend_otel._telemetry import otlp
from fullsend_otel._telemetry.endpoint import Endpoint
from fullsend_otel._telemetry.exporter import Exporter

_PORTION_BYTES = 2**20


@dataclass
class Sender:
    endpoint: Endpoint | None
    # How long to keep trying while the collector accepts nothing.
    patience: float
    recovered: int = 0
    delivered: int = 0
    running: int = 0
    remaining: int = 0
    # Why the collector is not being tried any more.
    gave_up: str = ""
    booked: int = 0
    _unreachable_stores: dict[str, str] = field(default_factory=dict)

    def send(self, directory: RunDirectory) -> None:
        try:
            if not directory.is_ours():
                log.warning(f"{directory.path} is not a run of ours; see fullsend-otel import")
            elif not directory.lock():
                if (directory.path / JOURNAL).exists():
                    self.running += 1
                else:
                    log.warning(f"{directory.path} is being sent by another process")
                    self.remaining += 1
            else:
                try:
                    self.recovered += recover(directory)
                    booked = self._book(directory)
                    self.remaining += not (self._deliver(directory) and booked)
                finally:
                    directory.unlock()
        except (OSError, DamagedRun) as error:
            log.warning(f"{directory.path} cannot be sent: {getattr(error, 'strerror', error)}")
            self.remaining += 1

    def _book(self, directory: RunDirectory) -> bool:
        if not (directory.path / BOOKING).exists():
            return True
        from fullsend_otel._budgets.database import StoreError
        from fullsend_otel._budgets.reservation import book_later

        try:
            book_later(directory, self._unreachable_stores)
        except (StoreError, ConfigError, DamagedRun) as error:
            log.warning(f"the spend of {directory.path} is not booked: {error}")
            return False
        self.booked += 1
        return True

    def _deliver(self, directory: RunDirectory) -> bool:
        if directory.is_exported():
            return True
        position, portion, sent, refusal = directory.delivered(), bytearray(), False, ""
        for line in directory.telemetry_lines(position):
            position += len(line)
            if not otlp.decode(line):
                continue
            if self.endpoint is None or self.gave_up:
                return False
            portion += line.rstrip(b"\n") + b"\n"
            if len(portion) >= _PORTION_BYTES:
                refusal = self._post(directory, portion, position, refusal)
                portion, sent = bytearray(), True
        if portion:
            refusal, sent = self._post(directory, portion, position, refusal), True
        if refusal and not self.gave_up:
            log.warning(f"the collector did not accept {directory.path}: {refusal}")
        self.delivered += sent and not refusal
        return not refusal

    def _post(self, directory: RunDirectory, portion: bytearray, end: int, refusal: str) -> str:
        """After a `refusal` the rest is still sent, as the root span comes last, but not marked."""
        assert self.endpoint
        exporter = Exporter(self.endpoint, lambda position: None)
        exporter.submit(bytes(portion), end)
        cause = exporter.close(self.patience)
        if exporter.unreachable:
            self.gave_up = cause
        if not (cause or refusal):
            directory.mark_delivered(end)
        return refusal or cause
