"""Catches the signals that cancel a run, and wakes the loop that waits for a child."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from fullsend_otel import _waiting
from fullsend_otel._core.stop import Rank, Stop


class Signals:
    """Turns the signals that cancel a run, and a child's exit, into a readable descriptor."""

    def __init__(self) -> None:
        # The number of the first signal that cancelled the run, or 0.
        self.received = 0
        self.fd, write_end = os.pipe()
        os.set_blocking(self.fd, False)
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        signal.signal(signal.SIGINT, self._cancel)
        signal.signal(signal.SIGTERM, self._cancel)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(signal.SIGHUP, self._cancel)

    def cancellation(self) -> Stop:
        """Return the stop that names the signal received. Call it only once there is one."""
        detail = f"cancelled by {signal.Signals(self.received).name}"
        return Stop("cancelled", detail, rank=Rank.FINAL)

    @contextmanager
    def ignoring_interrupts(self) -> Iterator[None]:
        """Keep Ctrl-C from cancelling the run during the block."""
        signal.signal(signal.SIGINT, lambda number, frame: None)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, self._cancel)

    def drain(self) -> None:
        """Read the pending wake-ups from `fd`, so that the next wait on it blocks."""
        with suppress(BlockingIOError):
            os.read(self.fd, 4096)

    def _cancel(self, number: int, frame: FrameType | None) -> None:
        if not self.received:
            self.received = number
            _waiting.cancel()
