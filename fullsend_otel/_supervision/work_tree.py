"""Tells whether an agent has changed anything in its git work tree."""

from __future__ import annotations

import hashlib
import os
import stat
import subprocess
from contextlib import suppress
from pathlib import Path

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._run.environment import child_environment


class WorkTree:
    """The git work tree that holds the current directory. Nothing is written to its repository."""

    def __init__(self) -> None:
        if not (root := tree_root()):
            raise ConfigError("--stop-if-stuck needs git, and a current directory in a work tree")
        self._root = root

    def fingerprint(self, left_out: Path | None) -> object:
        """Return a value that changes with the commit, the index and each file not ignored.

        `left_out` is our run directory. Our own log is left out too, as it may be in the tree.
        """
        return _fingerprint(self._root, left_out.resolve() if left_out else None)


def _fingerprint(root: Path, left_out: Path | None) -> object:
    status = git_output(
        root, "status", "--porcelain", "-z", "--untracked-files=all", "--no-renames"
    )
    if status is None:
        return object()  # equal to no other, so that a fault of git's never ends a run
    changes = {entry: root / os.fsdecode(entry[3:]) for entry in status.split(b"\0") if entry}
    commit = git_output(root, "rev-parse", "HEAD")
    contents = {
        entry: _content(path, left_out)
        for entry, path in changes.items()
        if not (left_out and path.is_relative_to(left_out))
    }
    return commit, contents


def _content(path: Path, left_out: Path | None) -> object:
    """Return a value that stands for a changed path: a link, a nested repository or a file."""
    with suppress(OSError):
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            return path.readlink()
        if (path / ".git").exists():
            return _fingerprint(path, left_out)
        is_our_log = any(os.path.samestat(status, os.fstat(fd)) for fd in (1, 2))
        if stat.S_ISREG(status.st_mode) and not is_our_log:
            with path.open("rb") as file:
                return status.st_mode, hashlib.file_digest(file, "sha256").digest()
    return None


def tree_root() -> Path | None:
    """Return the root of the work tree that holds the current directory, if there is one."""
    root = git_output(Path(), "rev-parse", "--show-toplevel")
    return Path(os.fsdecode(root.removesuffix(b"\n"))) if root else None


def current_commit() -> str:
    """Return the commit of the checkout that holds the current directory, or "" if it has none."""
    return (git_output(Path(), "rev-parse", "--verify", "HEAD") or b"").decode().strip()


def git_output(folder: Path, *arguments: str) -> bytes | None:
    """Run git in a folder, and return its output, or None if it fails."""
    with suppress(OSError, subprocess.SubprocessError):
        argv = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        env = child_environment()  # git runs programs that the repository's settings name.
        return subprocess.check_output(
            argv, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=120, env=env
        )
    return None
