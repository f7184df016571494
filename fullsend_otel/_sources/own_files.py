"""Reads the files in which an agent CLI keeps its conversations."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from fullsend_otel._core.fields import Json, json_object


def home(env: Mapping[str, str]) -> Path:
    """Return the home folder of a program that runs in this environment."""
    return Path(env.get("HOME") or os.path.expanduser("~"))


def claude_folder(env: Mapping[str, str]) -> Path:
    """Return the folder of Claude Code's settings and transcripts."""
    return Path(env.get("CLAUDE_CONFIG_DIR") or home(env) / ".claude")


def codex_folder(env: Mapping[str, str]) -> Path:
    """Return the folder of Codex's configuration and rollout files."""
    return Path(env.get("CODEX_HOME") or home(env) / ".codex")


def first_lines(folder: Path, pattern: str, since_ns: int) -> Iterator[Json]:
    """Yield the first line, as JSON, of each matching file changed since `since_ns`, by name."""
    for path in sorted(folder.glob(pattern)):
        with suppress(OSError):
            if path.is_file() and path.stat().st_mtime_ns >= since_ns:
                with path.open("rb") as file:
                    yield json_object(file.readline(2**20))


class Tail:
    """Follows files that only grow."""

    def __init__(self) -> None:
        self._offsets: dict[Path, int] = {}

    def new_lines(self, path: Path) -> Iterator[bytes]:
        """Yield the whole lines that the file has gained since it was last read."""
        with path.open("rb") as file:
            file.seek(self._offsets.setdefault(path, 0))
            for line in file:
                if line.endswith(b"\n"):
                    self._offsets[path] += len(line)
                    yield line
                else:
                    return
