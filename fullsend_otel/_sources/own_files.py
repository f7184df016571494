"""Reads the files in which an agent CLI keeps its conversations."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from fullsend_otel._core.fields import Json, json_object


def home(env: Mapping[str, str]) -> Path:
    return Path(env.get("HOME") or os.path.expanduser("~"))


def claude_folder(env: Mapping[str, str]) -> Path:
    return Path(env.get("CLAUDE_CONFIG_DIR") or home(env) / ".claude")


def codex_folder(env: Mapping[str, str]) -> Path:
    return Path(env.get("CODEX_HOME") or home(env) / ".codex")


def first_lines(folder: Path, pattern: str, since_ns: int) -> Iterator[Json]:
    """Of the files that have changed since then, by name."""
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
        with path.open("rb") as file:
            file.seek(self._offsets.setdefault(path, 0))
            for line in file:
                if line.endswith(b"\n"):
                    self._offsets[path] += len(line)
                    yield line
                else:
                    return
