"""Has Claude Code add the wrap-up note itself, where its requests cannot be edited.

The note is left in the run's directory, where the hook in `_sources/hooks` looks for it.
"""

from __future__ import annotations

import os

from fullsend_otel._core import explain
from fullsend_otel._core.holds import Refusal
from fullsend_otel._core.wrap_up import NOTE
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.observer import Observer

_NOTE_FILE = "wrap-up.txt"
# The hook makes this when it passes the note on.
_READ_MARK = "wrap-up.read"


class AgentNote(Observer):
    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._is_left = self._is_read = False

    def leave(self) -> None:
        if not self._is_left:
            self._is_left = True
            self._run.recorder.leave(_NOTE_FILE, NOTE)

    def poll(self) -> None:
        run, iteration = self._run, self._run.current
        if self._is_read or not (self._is_left and iteration and run.recorder.path):
            return
        if os.path.exists(run.recorder.path / _READ_MARK):
            self._is_read, limit = True, run.room().spend_limit
            levels_up = int(run.room() != run.meter.room())
            run.refuse(iteration, Refusal(limit, explain.wrapped_up(limit), levels_up, True))
