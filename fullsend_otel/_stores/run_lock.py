"""Tells a live run from a dead one by a lock that the kernel drops when its holder dies."""

from __future__ import annotations

import os
from io import FileIO
from pathlib import Path

from fullsend_otel._stores.files import closed_in_forks, open_private


def try_lock(path: Path, *, shared: bool = False) -> FileIO | None:
    """Lock `path` without waiting. Return the file that holds the lock, or None if it is taken.

    The lock lasts until the file is closed. A `shared` lock changes nothing on disk, and keeps out
    only those who would write.
    """
    file = open_private(path, "r" if shared else "a+")
    closed_in_forks.add(file)
    try:
        import fcntl

        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except (ImportError, OSError):
        return _lock_by_pid(file, shared)
    return file


def _lock_by_pid(file: FileIO, shared: bool) -> FileIO | None:
    """Lock by writing our process id into the file, where there is no flock.

    A reused id errs on the safe side: the run still looks alive.
    """
    file.seek(0)
    if (owner := file.read(20)).isdigit():
        import psutil

        if psutil.pid_exists(int(owner)):
            file.close()
            return None
    if not shared:
        file.truncate(0)
        file.write(str(os.getpid()).encode())
    return file


def unlock(file: FileIO) -> None:
    """Release a lock from `try_lock`, and erase the process id that its file may hold."""
    if not file.closed and file.writable():
        file.truncate(0)
    file.close()
