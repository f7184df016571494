"""Waits for the network, cut short once the command is cancelled: SIGKILL will follow."""

import time
from collections.abc import Callable

SECONDS_ONCE_CANCELLED = 1.5
_cancelled = False


def cancel() -> None:
    """Takes no lock, so a signal handler may call it."""
    global _cancelled
    _cancelled = True


def wait(done_within: Callable[[float], bool], seconds: float) -> bool:
    started = time.monotonic()
    while True:
        allowed = min(seconds, SECONDS_ONCE_CANCELLED) if _cancelled else seconds
        left = started + allowed - time.monotonic()
        if done_within(max(0.0, min(left, 0.1))):
            return True
        if left <= 0:
            return False
