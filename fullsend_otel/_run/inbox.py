"""Puts the hook's denials, which it leaves in the run's directory, into the run's trace."""

from __future__ import annotations

from contextlib import suppress

import msgspec

from fullsend_otel._core import announcements
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.observer import Observer
from fullsend_otel._stores import inbox


class _Denial(msgspec.Struct):
    denied_tool: str
    denied_by: str


class Inbox(Observer):
    def __init__(self, run: LiveRun) -> None:
        self._run, self._offset = run, 0

    def poll(self) -> None:
        if not (run_dir := self._run.recorder.path):
            return
        lines, self._offset = inbox.collect(run_dir, self._offset)
        for line in lines:
            with suppress(ValueError, RecursionError):
                denial = msgspec.json.decode(line, type=_Denial)
                tool, limit = denial.denied_tool[:200], denial.denied_by[:20]
                self._run.announce(announcements.tool_denied(tool, limit))
