"""A run's lock. Other people's code, which may block or call back, never runs while it is held."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from functools import partial

from fullsend_otel._log import log


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.deferred: list[Callable[[], object]] = []


_thread = _ThisThread()


class RunLock:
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
