"""Takes in what others leave in the run's directory: the hook's denials, and an order to stop."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import msgspec

from fullsend_otel._core import announcements
from fullsend_otel._core.order import Order
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.observer import Observer, Snapshot
from fullsend_otel._stores import inbox, live_runs


class _Message(msgspec.Struct):
    denied_tool: str | None = None
    denied_by: str = ""
    stop: Order | None = None


class Inbox(Observer):
    def __init__(self, run: LiveRun) -> None:
        self._run, self._offset = run, 0
        self._listing: Path | None = None
        with suppress(OSError, RuntimeError):  # With no home to write to, `ps` cannot find the run.
            self._listing = run.recorder.path and live_runs.add(run.recorder.path)

    def poll(self) -> None:
        if not (run_dir := self._run.recorder.path):
            return
        lines, self._offset = inbox.collect(run_dir, self._offset)
        for line in lines:
            with suppress(ValueError, RecursionError):
                message = msgspec.json.decode(line, type=_Message)
                if message.stop:
                    self._run.obey(message.stop)
                elif message.denied_tool is not None:
                    tool, limit = message.denied_tool[:200], message.denied_by[:20]
                    self._run.announce(announcements.tool_denied(tool, limit))

    def closed(self, run: Snapshot) -> None:
        if self._listing:
            with suppress(OSError):
                self._listing.unlink()
