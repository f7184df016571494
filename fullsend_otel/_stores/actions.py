"""Remembers which idempotent actions have started, and the results of those that finished."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fullsend_otel._stores.files import try_lock, unlock
from fullsend_otel._stores.sqlite import transaction

Release = Callable[[], None]
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS actions (key TEXT PRIMARY KEY, result TEXT, expires_at REAL)",
    "CREATE INDEX IF NOT EXISTS actions_by_expiry ON actions (expires_at)",
)


class Earlier(NamedTuple):
    """The record of an action that has already started under some key."""

    # JSON, or None if the action started and never finished. That state does not expire.
    result: str | None = None
    expires_at: float = math.inf


class MemoryActions:
    """Remembers actions in this process's memory, for all of its threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: set[str] = set()
        self._actions: dict[str, Earlier] = {}
        self._prune_at = 64

    def try_hold(self, key: str) -> Release | None:
        """Lock `key` and return a function that unlocks it, or None if another caller has it."""
        with self._lock:
            if key in self._held:
                return None
            self._held.add(key)
        return lambda: self._held.discard(key)

    def begin(self, key: str, now: float) -> Earlier | None:
        """Record that the action starts, or return its earlier record if that has not expired."""
        with self._lock:
            if len(self._actions) > self._prune_at:
                self._actions = {k: a for k, a in self._actions.items() if now < a.expires_at}
                self._prune_at = 2 * len(self._actions) + 64
            if (earlier := self._actions.get(key)) and now < earlier.expires_at:
                return earlier
            self._actions[key] = Earlier()
        return None

    def finish(self, key: str, result: str, expires_at: float) -> None:
        """Store the action's result, as JSON, until `expires_at`."""
        with self._lock:
            self._actions[key] = Earlier(result, expires_at)

    def forget(self, key: str) -> None:
        """Drop an action that did not finish, so that it can be tried again."""
        with self._lock:
            if self._actions.get(key) == Earlier():
                del self._actions[key]


class SqliteActions:
    """Remembers actions in a SQLite file, across processes and restarts."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def try_hold(self, key: str) -> Release | None:
        """Lock `key` and return a function that unlocks it, or None if another caller has it."""
        # The kernel drops the lock with its holder, which tells a slow action from a dead one.
        path = self._path.with_name(f"{self._path.name}.locks") / key
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = try_lock(path)
        if lock is None:
            return None
        if os.fstat(lock.fileno()).st_nlink == 0:  # its last holder removed it as we opened it
            lock.close()
            return None

        def release() -> None:
            with suppress(OSError):
                path.unlink()
            unlock(lock)

        return release

    def begin(self, key: str, now: float) -> Earlier | None:
        """Record that the action starts, or return its earlier record if that has not expired."""
        with transaction(self._path, _SCHEMA) as database:
            database.execute("DELETE FROM actions WHERE expires_at <= ?", [now])
            row = database.execute("SELECT result FROM actions WHERE key = ?", [key]).fetchone()
            if row is None:
                database.execute("INSERT INTO actions (key) VALUES (?)", [key])
        return Earlier(row[0]) if row else None

    def finish(self, key: str, result: str, expires_at: float) -> None:
        """Store the action's result, as JSON, until `expires_at`."""
        with transaction(self._path, _SCHEMA) as database:
            database.execute("REPLACE INTO actions VALUES (?, ?, ?)", [key, result, expires_at])

    def forget(self, key: str) -> None:
        """Drop an action that did not finish, so that it can be tried again."""
        with transaction(self._path, _SCHEMA) as database:
            database.execute("DELETE FROM actions WHERE key = ? AND result IS NULL", [key])
