"""Private files: where they go, safe writes, locks and a run's inbox.

The hook loads this on every tool call, so it imports little.
"""

from __future__ import annotations

import errno
import json
import os
import stat
import weakref
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

# --------------------------------------------------------------------------------------------------
# The default folders for this user's state and runs.


def state_dir() -> Path:
    """Return this user's state directory for fullsend-otel, which may not exist yet."""
    import platformdirs

    return platformdirs.user_state_path("fullsend-otel", appauthor=False)


def default_output_dir() -> Path:
    """Return the folder for run directories: `FULLSEND_OTEL_DIR`, or else the state's `runs`.

    It is not the current directory, as that is the repository which the agent is editing.
    """
    return Path(os.path.expanduser(os.environ.get("FULLSEND_OTEL_DIR") or state_dir() / "runs"))


# --------------------------------------------------------------------------------------------------
# Files that only their owner can read, written so that a crash leaves them usable.

# A forked worker that kept its parent's lock or socket open would hide that parent's death.
closed_in_forks: weakref.WeakSet[Any] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: [each.close() for each in list(closed_in_forks)])


def open_private(path: Path, mode: str) -> FileIO:
    """Open a file unbuffered. If it is new, only its owner can read it.

    Raises `OSError` for a pipe, which would hang us, and for reading a device, which may never end.
    """
    no_wait = getattr(os, "O_NONBLOCK", 0)
    file = FileIO(path, mode, opener=lambda name, flags: os.open(name, flags | no_wait, 0o600))
    kind = os.fstat(file.fileno()).st_mode
    if not (stat.S_ISREG(kind) or (stat.S_ISCHR(kind) and mode != "r")):
        file.close()
        raise OSError(errno.EINVAL, f"{path.name} is not a regular file")
    return file


def socket_folder() -> Path:
    """Make a private folder for a Unix socket, whose whole path may have only 104 bytes."""
    import tempfile

    short = len(tempfile.gettempdir()) < 70 or os.name != "posix"
    return Path(tempfile.mkdtemp(prefix="fullsend-otel-", dir=None if short else "/tmp"))


def write_all(file: FileIO, data: bytes) -> None:
    """Write all of `data`, of which one unbuffered write may take only a part."""
    view = memoryview(data)
    while view:
        view = view[file.write(view) :]


def append_lines(path: Path, lines: bytes) -> int:
    """Append on a fresh line, whatever a crash left before it. Returns the file's new size."""
    with open_private(path, "a+") as file:
        if file.seek(0, os.SEEK_END):
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                lines = b"\n" + lines
        write_all(file, lines)
        return file.tell()


def replace_file(path: Path, data: bytes, *, sync: bool = True) -> None:
    """Write a file atomically: readers see the old content or the new, never a part."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open_private(draft, "x") as file:
            write_all(file, data)
            if sync:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


# --------------------------------------------------------------------------------------------------
# Tells a live run from a dead one by a lock that the kernel drops when its holder dies.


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


# --------------------------------------------------------------------------------------------------
# The files through which the hook, `stop` and a live run leave each other messages.

INBOX = "inbox.jsonl"
# Holds a message for the agent, from the moment that the budget warning fires.
BUDGET_WARNING = "budget-warning.txt"


def post_to_inbox(run_dir: Path, message: dict[str, Any]) -> None:
    """Append a message to the run's inbox, as a line of JSON."""
    # One write to a file in append mode: the lines of parallel writers do not mix.
    with open_private(run_dir / INBOX, "a") as file:
        file.write(f"\n{json.dumps(message)}\n".encode())


def read_inbox(run_dir: Path, offset: int) -> tuple[list[bytes], int]:
    """Return the inbox's whole lines from byte `offset` on, and the offset to read from next."""
    path = run_dir / INBOX
    try:
        if path.stat().st_size <= offset:  # also keeps us from opening a pipe of that name
            return [], offset
        with path.open("rb") as file:
            file.seek(offset)
            lines, newline, _ = file.read(2**24).rpartition(b"\n")
    except OSError:
        return [], offset
    return [line for line in lines.split(b"\n") if line], offset + len(lines) + len(newline)
