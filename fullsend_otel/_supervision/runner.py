"""The base class of the command's own loop and of the fullsend wrapper."""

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
    """Starts a run, has a subclass do its work, and turns the outcome into an exit status."""

    live_run: LiveRun

    def __init__(self, options: Options, console: Console) -> None:
        self._options = options
        self._context = ChildContext(console, Signals(), Guard())
        # The exit status for a command that is refused or cannot be started, or else 0.
        self._cannot_start = 0
        self._timed_out = False

    @property
    def session(self) -> str:
        """The conversation that a later run may go on with."""
        return ""

    def run(self) -> int:
        """Carry out the run, and return the command's exit status."""
        with closing(self._context.guard), started(self._options) as self.live_run:
            status = self._work()
        state = self.live_run.state
        signal = self._context.signals.received
        self._timed_out = state.stop_reason == "timeout"
        if signal and state.stop_reason == "cancelled":
            return 128 + signal
        if state.outcome == "degraded":
            return 124
        return self._cannot_start or status

    def flush(self) -> None:
        """Wait for our output to be written: briefly after a timeout, and not after a signal."""
        self._context.flush(timed_out=self._timed_out)

    @abstractmethod
    def _work(self) -> int:
        """Run the children, and return the exit status to use if no limit or signal ends them."""

    def _failed_to_start(self, program: str, error: OSError) -> int:
        """Stop the run as a program could not be started, and return a shell's status for that."""
        self._cannot_start = report_failed_start(program, error)
        detail = f"a command could not be started: {error.strerror}"
        self.live_run.stop(Stop("error", detail, rank=Rank.FINAL))
        return self._cannot_start
