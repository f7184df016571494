"""Delivers what run directories hold and no collector has accepted yet."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from itertools import islice

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._log import log
from fullsend_otel._recovery.killed_runs import recover
from fullsend_otel._recovery.lost_root import is_root, restore_root
from fullsend_otel._stores.run_directory import BOOKING, JOURNAL, DamagedRun, Marker, RunDirectory
from fullsend_otel._telemetry.endpoint import Endpoint
from fullsend_otel._telemetry.exporter import Exporter
from fullsend_otel._telemetry.reading import is_intact

_PORTION_LINES = 500


@dataclass
class Sender:
    endpoint: Endpoint | None
    # How long to keep trying while the collector accepts nothing.
    patience: float
    recovered: int = 0
    delivered: int = 0
    running: int = 0
    remaining: int = 0
    rejected: int = 0
    # Why the collector is not being tried any more.
    gave_up: str = ""
    booked: int = 0
    _unreachable_stores: dict[str, str] = field(default_factory=dict)

    def send(self, directory: RunDirectory) -> None:
        try:
            if not directory.is_ours():
                log.warning(f"{directory.path} is not a run of ours; see fullsend-otel import")
            elif self._lock(directory):
                try:
                    self.recovered += recover(directory)
                    booked = self._book(directory)
                    self.remaining += not (self._deliver(directory) and booked)
                finally:
                    directory.unlock()
        except (OSError, ValueError, OverflowError) as error:
            log.warning(f"{directory.path} cannot be sent: {getattr(error, 'strerror', error)}")
            self.remaining += 1

    def _lock(self, directory: RunDirectory) -> bool:
        """Waits for another sender, for as long as that one is making progress."""
        position, deadline = -1, 0.0
        while not directory.lock():
            if (directory.path / JOURNAL).exists():
                self.running += 1
                return False
            if (delivered := directory.delivered()) != position:
                position, deadline = delivered, time.monotonic() + self.patience + 1
            if time.monotonic() > deadline:
                raise DamagedRun("another process is still sending it")
            time.sleep(0.05)
        return True

    def _book(self, directory: RunDirectory) -> bool:
        if not (directory.path / BOOKING).exists():
            return True
        from fullsend_otel._budgets.booking import book_later
        from fullsend_otel._budgets.database import StoreError

        try:
            book_later(directory, self._unreachable_stores)
        except (StoreError, ConfigError, DamagedRun) as error:
            log.warning(f"the spend of {directory.path} is not booked: {error}")
            return False
        self.booked += 1
        return True

    def _deliver(self, directory: RunDirectory) -> bool:
        """Returns False if some of the run's spans are still owed."""
        position = directory.delivered()
        settled = position and not any(directory.telemetry_lines(position))
        if directory.has(Marker.EXPORTED) or (settled and not directory.has(Marker.BEHIND)):
            return True
        restore_root(directory)
        lines = directory.telemetry_lines(position)
        sent = damaged = 0
        owed = rejected = ""
        while portion := list(islice(lines, _PORTION_LINES)):
            if self.endpoint is None or self.gave_up:
                return False
            whole = list(filter(is_intact, portion))
            sent += len(whole)
            damaged += sum(not line.isspace() for line in portion) - len(whole)
            position += sum(map(len, portion))
            if directory.has(Marker.ROOT_DELIVERED):
                whole = [line for line in whole if not is_root(line)]
            exporter = Exporter(self.endpoint, patient=True)
            exporter.submit(b"".join(whole), position)
            owed, rejected = exporter.close(self.patience) or owed, exporter.rejection or rejected
            self.gave_up = owed if exporter.unreachable else ""
            if not owed:  # after a gap the rest is still sent, as the root span comes last
                directory.mark_delivered(position)
        if not owed:
            directory.unmark(Marker.ROOT_DELIVERED)
        if damaged:
            log.warning(f"the trace of {directory.path} has damaged lines ({damaged:,}), left out")
        if owed and not self.gave_up:
            log.warning(f"the collector did not accept {directory.path}: {owed}")
        self.delivered += bool(sent and not (owed or rejected))
        self.rejected += bool(rejected)
        return not owed
