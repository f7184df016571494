"""What the command's own loop and a wrapped fullsend have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import closing

from fullsend_otel._core.stop import Rank, Stop
from fullsend_otel._run.exceptions import started
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.options import Options
from fullsend_otel._supervision.child import ChildContext, report_failed_start
from fullsend_otel._supervision.console import Console
from fullsend_otel._supervision.guard import Guard
from fullsend_otel._supervision.signals import Signals


class Runner(ABC):
    live_run: LiveRun

    def __init__(self, options: Options, console: Console) -> None:
        self._options = options
        self._context = ChildContext(console, Signals(), Guard())
        self._cannot_start = 0
        self._timed_out = False

    @property
    def session(self) -> str:
        """The conversation that a later run may go on with."""
        return ""

    def run(self) -> int:
        """Returns the command's exit status."""
        with closing(self._context.guard), started(self._options) as self.live_run:
            status = self._work()
        state, signal = self.live_run.state, self._context.signals.received
        self._timed_out = state.stop_reason == "timeout"
        if signal and state.stop_reason == "cancelled":
            return 128 + signal
        return 124 if state.outcome == "degraded" else self._cannot_start or status

    def flush(self) -> None:
        self._context.flush(timed_out=self._timed_out)

    @abstractmethod
    def _work(self) -> int:
        """Returns the exit status, for the case that neither a limit nor a signal ends the run."""

    def _failed_to_start(self, program: str, error: OSError) -> int:
        self._cannot_start = report_failed_start(program, error)
        detail = f"a command could not be started: {error.strerror}"
        self.live_run.stop(Stop("error", detail, rank=Rank.FINAL))
        return self._cannot_start
