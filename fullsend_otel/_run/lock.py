"""Keeps a run safe among threads and forks: its lock, its queue of waiting requests, and the mark
on a forked copy.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from weakref import WeakSet

from fullsend_otel._log import log

# --------------------------------------------------------------------------------------------------
# The lock, and the queue of requests that wait for a change in the run.

# So many requests try again after each change. Each that gets its answer is a change in its turn.
_WOKEN_AT_ONCE = 8


class _ThisThread(threading.local):
    """How many run locks this thread holds, and what it has put off until it holds none."""

    def __init__(self) -> None:
        self.depth = 0
        self.deferred: list[Callable[[], object]] = []


_thread = _ThisThread()


class RunLock:
    """A re-entrant lock. Other people's code, which may block or call back, never runs under it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()
        _thread.depth += 1

    def __exit__(self, *error: object) -> None:
        _thread.depth -= 1
        self._lock.release()
        if _thread.deferred and not _thread.depth:
            actions, _thread.deferred = _thread.deferred, []
            for action in actions:
                action()


def once_unlocked(action: Callable[[], object]) -> None:
    """Do it now, or as soon as this thread lets go of the lock."""
    if _thread.depth:
        _thread.deferred.append(action)
    else:
        action()


def _log_once_unlocked(record: logging.LogRecord) -> bool:
    if _thread.depth:
        once_unlocked(partial(log.handle, record))
    return not _thread.depth


log.addFilter(_log_once_unlocked)


class WaitQueue:
    """The requests that wait for other requests' holds to end.

    They are woken a few at a time and in turn, so thousands cost no more than a few. What happens
    outside the run, as in a parent or the budget store, wakes nobody. For that, one timer also
    wakes a few every `recheck_seconds`, while any wait.
    """

    def __init__(self, recheck_seconds: float) -> None:
        # It counts the changes, so that a request can tell if it has just missed one.
        self.changes = 0
        self._recheck_seconds = recheck_seconds
        # In the order of their turns.
        self._waiting: dict[Callable[[], object], None] = {}
        self._has_timer = False
        self._lock = threading.RLock()

    def add(self, wake: Callable[[], object], changes_seen: int) -> Callable[[], object]:
        """Have `wake`, which must not block, called once. Return a function that cancels that."""
        with self._lock:
            self._waiting[wake] = None
            if changes_seen != self.changes:
                del self._waiting[wake]
                wake()
            elif not self._has_timer:
                threading.Thread(target=self._recheck, name="fullsend-wait", daemon=True).start()
                self._has_timer = True
        return partial(self._remove, wake)

    def changed(self, wake_all: bool = False) -> None:
        """Wake the requests whose turn it is, or all of them."""
        self.changes += 1
        if self._waiting:
            self._wake(None if wake_all else _WOKEN_AT_ONCE)

    def _wake(self, most: int | None) -> None:
        with self._lock:
            for wake in list(islice(self._waiting, most)):
                del self._waiting[wake]
                wake()

    def _remove(self, wake: Callable[[], object]) -> None:
        with self._lock:
            self._waiting.pop(wake, None)

    def _recheck(self) -> None:
        while True:
            time.sleep(self._recheck_seconds)
            with self._lock:
                if not self._waiting:
                    self._has_timer = False
                    return
                self._wake(_WOKEN_AT_ONCE)


# --------------------------------------------------------------------------------------------------
# Lets an object know that it is a forked worker's copy, with no system call.

_all: WeakSet[ForkAware] = WeakSet()


class ForkAware:
    """A base class whose `forked` turns true in a forked child's copy of the object."""

    def __init__(self) -> None:
        # A copy must not touch the lock and the files of the process that it was forked from.
        self.forked = False
        _all.add(self)


def _mark_forked() -> None:
    for each in _all:
        each.forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mark_forked)
