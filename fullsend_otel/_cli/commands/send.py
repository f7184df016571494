"""`fullsend-otel send`: recovers killed runs, and exports what no collector has accepted."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import click

from fullsend_otel._cli import flags
from fullsend_otel._cli.messages import log_to
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.text import plural
from fullsend_otel._log import log
from fullsend_otel._recovery import is_root, recover, restore_root
from fullsend_otel._stores.files import default_output_dir
from fullsend_otel._stores.run_directory import (
    BOOKING,
    JOURNAL,
    DamagedRun,
    Marker,
    RunDirectory,
    find_runs,
)
from fullsend_otel._telemetry.endpoint import (
    Endpoint,
    EndpointError,
    endpoint_from_environment,
    is_turned_off,
)
from fullsend_otel._telemetry.exporter import Exporter
from fullsend_otel._telemetry.spans import is_intact

_BATCH_LINES = 500


@dataclass
class Sender:
    """Recovers, books and delivers one run after another, and counts the runs by result."""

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
        """Finish the run if it was killed, book its spend, and export its unsent spans.

        A live run is left alone. A failure is logged and counted in `remaining`.
        """
        try:
            if not directory.is_ours():
                log.warning(f"{directory.path} is not a run of ours; see fullsend-otel import")
            elif self._lock(directory):
                try:
                    if recover(directory):
                        self.recovered += 1
                    booked = self._book(directory)
                    delivered = self._deliver(directory)
                    if not (delivered and booked):
                        self.remaining += 1
                finally:
                    directory.unlock()
        except (OSError, ValueError, OverflowError) as error:
            log.warning(f"{directory.path} cannot be sent: {getattr(error, 'strerror', error)}")
            self.remaining += 1

    def _lock(self, directory: RunDirectory) -> bool:
        """Lock the directory, or return False if its run is alive.

        It waits for another sender, for as long as that one is making progress.
        """
        position, deadline = -1, 0.0
        while not directory.lock():
            if (directory.path / JOURNAL).exists():
                self.running += 1
                return False
            if (delivered := directory.delivered()) != position:
                position = delivered
                deadline = time.monotonic() + self.patience + 1
            if time.monotonic() > deadline:
                raise DamagedRun("another process is still sending it")
            time.sleep(0.05)
        return True

    def _book(self, directory: RunDirectory) -> bool:
        """Book any spend that the shared budgets lack. Returns False if that fails."""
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
        """Export the spans that no collector has accepted. Returns False if some are left."""
        position = directory.delivered()
        all_sent = position > 0 and not any(directory.telemetry_lines(position))
        if directory.has(Marker.EXPORTED) or (all_sent and not directory.has(Marker.BEHIND)):
            return True
        restore_root(directory)
        lines = directory.telemetry_lines(position)
        sent = damaged = 0
        failure = rejected = ""
        while batch := list(islice(lines, _BATCH_LINES)):
            if self.endpoint is None or self.gave_up:
                return False
            whole = list(filter(is_intact, batch))
            sent += len(whole)
            damaged += sum(not line.isspace() for line in batch) - len(whole)
            position += sum(map(len, batch))
            if directory.has(Marker.ROOT_DELIVERED):
                whole = [line for line in whole if not is_root(line)]
            exporter = Exporter(self.endpoint, patient=True)
            exporter.submit(b"".join(whole), position)
            failure = exporter.close(self.patience) or failure
            rejected = exporter.rejection or rejected
            self.gave_up = failure if exporter.unreachable else ""
            if not failure:  # after a gap the rest is still sent, as the root span comes last
                directory.mark_delivered(position)
        if not failure:
            directory.unmark(Marker.ROOT_DELIVERED)
        if damaged:
            log.warning(f"the trace of {directory.path} has damaged lines ({damaged:,}), left out")
        if failure and not self.gave_up:
            log.warning(f"the collector did not accept {directory.path}: {failure}")
        if rejected:
            self.rejected += 1
        elif sent and not failure:
            self.delivered += 1
        return not failure


@click.command("send")
@click.argument("folders", metavar="[DIR]...", nargs=-1, type=flags.FOLDER)
@click.option(
    "--timeout",
    type=flags.POSITIVE,
    default=10,
    show_default=True,
    help="Seconds to keep trying a collector that accepts nothing.",
)
def command(folders: tuple[Path, ...], timeout: float) -> None:
    """Recover killed runs, and deliver all that no collector has accepted yet.

    DIR is a run directory or a folder of them, by default the default output directory.
    Spend that a shared budget's store has missed is booked. Exits 1 while anything remains.

    \b
    Example:
      OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4318 fullsend-otel send
    """
    log_to()
    endpoint = None
    no_endpoint = "set OTEL_EXPORTER_OTLP_ENDPOINT"
    if is_turned_off("traces"):
        no_endpoint = "export is turned off by OTEL_SDK_DISABLED or OTEL_TRACES_EXPORTER"
    try:
        endpoint = endpoint_from_environment()
    except EndpointError as error:
        no_endpoint = str(error)
    sender = Sender(endpoint, timeout)
    for directory in find_runs(folders or [default_output_dir()]):
        sender.send(directory)
    summary = f"delivered {plural(sender.delivered, 'run')}, recovered {sender.recovered}"
    if sender.rejected:
        summary += f", had spans of {sender.rejected} rejected"
    if sender.booked:
        summary += f", booked {sender.booked}"
    if sender.running:
        summary += f", left {sender.running} still running"
    log.info(summary)
    if sender.remaining:
        problem = f"{plural(sender.remaining, 'run')} not delivered"
        if not endpoint:
            problem += f"; {no_endpoint}"
        elif sender.gave_up:
            problem += f"; gave up on {endpoint.address}: {sender.gave_up}"
        log.error(problem)
    raise SystemExit(1 if sender.remaining or sender.rejected else 0)
