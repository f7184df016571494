"""Waits with a deadline. Once the command is cancelled they are short, as SIGKILL will follow."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")
SECONDS_ONCE_CANCELLED = 1.5
_cancelled = False


def cancel() -> None:
    """Make all waits short from now on. It takes no lock, so a signal handler may call it."""
    global _cancelled
    _cancelled = True


def wait(done_within: Callable[[float], bool], seconds: float) -> bool:
    """Call `done_within`, with short time-outs, until it is true or `seconds` have passed."""
    started = time.monotonic()
    while True:
        allowed = min(seconds, SECONDS_ONCE_CANCELLED) if _cancelled else seconds
        left = started + allowed - time.monotonic()
        if done_within(max(0.0, min(left, 0.1))):
            return True
        if left <= 0:
            return False


def in_asyncio() -> bool:
    """Return whether the caller runs on an event loop of asyncio."""
    import asyncio

    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:  # There is no event loop, or it is another framework's, such as trio's.
        return False


def event_loop_caller() -> Callable[[Callable[[], object]], None]:
    """Return a function by which any thread can have the caller's event loop make a call."""
    import asyncio

    if in_asyncio():
        schedule = asyncio.get_running_loop().call_soon_threadsafe
    else:
        schedule = sys.modules["trio"].lowlevel.current_trio_token().run_sync_soon

    def call_soon(function: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The event loop has ended.
            schedule(function)

    return call_soon


class BackgroundCall(Generic[T]):
    """Runs `work` in a thread, since no socket timeout bounds a name lookup or a slow reply."""

    def __init__(self, work: Callable[[], T], name: str) -> None:
        self._done = threading.Event()
        self._error: Exception | None = None
        threading.Thread(target=self._run, args=(work,), name=name, daemon=True).start()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except Exception as error:
            self._error = error
        self._done.set()

    def result(self, seconds: float) -> T:
        """Return or raise what `work` did. After a `TimeoutError`, the work is still going on."""
        if not wait(self._done.wait, seconds):
            raise TimeoutError
        if self._error:
            raise self._error
        return self._value
