"""Files that only their owner can read, written so that a crash leaves them usable."""

from __future__ import annotations

import errno
import os
import stat
import weakref
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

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
