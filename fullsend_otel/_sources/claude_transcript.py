"""Claude Code's transcripts, which have each reply's output tokens long before its result does."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from fullsend_otel._core.fields import Json, json_object, table
from fullsend_otel._sources.own_files import Tail, claude_folder

_READ_SECONDS, _SEARCH_SECONDS = 0.04, 0.2


class Transcript:
    """Follows the transcript files of one Claude Code session."""

    def __init__(self, session: str, env: Mapping[str, str]) -> None:
        self.session = session
        self._projects = claude_folder(env) / "projects"
        self._path: Path | None = None
        self._tail = Tail()
        self._next_read = 0.0

    def new_replies(self, at_once: bool) -> Iterator[Json]:
        """Yield the messages with usage that the session and its subagents have added.

        The files are read only at intervals, unless `at_once` is true.
        """
        is_due = at_once or time.monotonic() >= self._next_read
        if not is_due or not re.fullmatch(r"[\w-]+", self.session):
            return
        self._next_read = time.monotonic() + (_READ_SECONDS if self._path else _SEARCH_SECONDS)
        with suppress(OSError):
            self._path = self._path or next(self._projects.glob(f"*/{self.session}.jsonl"), None)
            if main := self._path:
                paths = main, *main.with_suffix("").glob("subagents/*.jsonl")
                for path in filter(Path.is_file, paths):
                    lines = (line for line in self._tail.new_lines(path) if b'"usage"' in line)
                    yield from (table(json_object(line).get("message")) for line in lines)
