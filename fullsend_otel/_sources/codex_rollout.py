"""Codex's rollout files: one for each thread, with a line for all that happens in it."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from fullsend_otel._core.fields import Json, json_object, label, table
from fullsend_otel._sources.own_files import Tail, codex_folder

# There can be many sessions to search through.
_SEARCH_SECONDS = 0.2
_WANTED = re.compile(
    rb'"(session_meta|turn_context|thread_settings_applied|task_started|task_complete|token_count'
    rb'|token_usage_record|model_reroute|\w+_call(_output)?|receiver_thread_ids|agent_thread_id)"'
)
# Stands for a line that held usage and is not JSON.
TORN: Json = {"type": "torn"}


class Rollout:
    """Finds and follows one thread's rollout file.

    With no `env`, the output was recorded elsewhere, and there is no file to find.
    """

    def __init__(self, thread_id: str, env: Mapping[str, str] | None) -> None:
        self.path: Path | None = None
        self._id = thread_id
        self._sessions: Path | None = None
        self._tail = Tail()
        self._next_search = 0.0
        self._examined: set[str] = set()
        if env is not None and re.fullmatch(r"[\w-]+", thread_id):
            self._sessions = codex_folder(env) / "sessions"

    def may_search(self, now: bool) -> bool:
        """Return whether a search for files is due, as it always is with `now`.

        If it is, the wait for the next one starts.
        """
        if not now and time.monotonic() < self._next_search:
            return False
        self._next_search = time.monotonic() + _SEARCH_SECONDS
        return True

    def new_entries(self, search: bool) -> Iterator[Json]:
        """Yield the new entries that matter. With `search`, look for the file if it is unknown."""
        try:
            if self.path is None and self._sessions and search:
                self.path = next(self._sessions.glob(f"**/rollout-*-{self._id}.jsonl"), None)
            if self.path is None or not self.path.is_file():
                self.path = None
                return
            for line in self._tail.new_lines(self.path):
                if wanted := _WANTED.search(line):
                    yield json_object(line) or (TORN if wanted[1].startswith(b"token") else {})
        except OSError:
            self.path = None

    def new_subagents(self, since_ns: int) -> Iterator[str]:
        """Yield the ids of new threads whose files name this one as their parent.

        No event tells of the subagent that a review starts.
        """
        if not (self.path and self._sessions):
            return
        for folder in {self.path.parent, self._sessions / time.strftime("%Y/%m/%d")}:
            with suppress(OSError):
                for name in set(os.listdir(folder)) - self._examined:
                    path = folder / name
                    header = b"{}\n"
                    if path.is_file() and path.stat().st_mtime_ns > since_ns - 10**9:
                        with path.open("rb") as file:
                            header = file.readline()
                    if header.endswith(b"\n"):
                        self._examined.add(name)
                        meta = table(json_object(header).get("payload"))
                        if meta.get("parent_thread_id") == self._id:
                            yield label(meta.get("id"))


def written_before(entry: Json, time_ns: int) -> bool:
    """Return whether an entry's timestamp is before `time_ns`. With none, it is not."""
    try:
        written = datetime.fromisoformat(label(entry.get("timestamp"))).timestamp()
    except ValueError:
        return False
    return written + 0.001 < time_ns / 1e9
