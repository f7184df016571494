"""The files in a run's directory through which it talks to the agent's hooks and to `stop`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from fullsend_otel._core import announcements
from fullsend_otel._core.announcements import Announcement
from fullsend_otel._core.stop import Order
from fullsend_otel._core.wrap_up import NOTE
from fullsend_otel._run.recorder import Recorder
from fullsend_otel._stores import inbox, live_runs

# The hook in `_sources/hooks` looks for the first file, and makes the second when it passes it on.
_NOTE_FILE = "wrap-up.txt"
_READ_MARK = "wrap-up.read"


class _Message(msgspec.Struct):
    """A line of the inbox: a tool call that the hook has denied, or a request to stop."""

    denied_tool: str | None = None
    denied_by: str = ""
    stop: Order | None = None


class Mailbox:
    """Reads what others leave in the run's directory, and leaves notes there for the hooks."""

    def __init__(self, recorder: Recorder, run_dir: Path) -> None:
        """List the run where `ps` and `stop` look for it."""
        self._recorder = recorder
        self._run_dir = run_dir
        self._offset = 0
        self._note_is_left = self._note_is_read = False
        self._listing: Path | None = None
        with suppress(OSError, RuntimeError):  # With no home to write to, `ps` cannot find the run.
            self._listing = live_runs.add(run_dir)

    def collect(self) -> Iterator[Order | Announcement]:
        """Yield what has come since the last call."""
        lines, self._offset = inbox.collect(self._run_dir, self._offset)
        for line in lines:
            try:
                message = msgspec.json.decode(line, type=_Message)
            except (ValueError, RecursionError):
                continue
            if message.stop:
                yield message.stop
            elif message.denied_tool is not None:
                yield announcements.tool_denied(message.denied_tool[:200], message.denied_by[:20])

    def leave_budget_warning(self, event: Announcement) -> None:
        """Listen for the budget warning, and leave it for `fullsend-otel hook` to pass on."""
        if event.name == "budget_warning":
            self._recorder.leave(inbox.BUDGET_WARNING, event.message)

    def leave_wrap_up_note(self) -> None:
        """Have Claude Code add the wrap-up note itself, where its requests cannot be edited."""
        if not self._note_is_left:
            self._note_is_left = True
            self._recorder.leave(_NOTE_FILE, NOTE)

    def note_was_just_read(self) -> bool:
        """Return True once, when the agent's hook has passed the wrap-up note on."""
        if self._note_is_read or not self._note_is_left:
            return False
        self._note_is_read = os.path.exists(self._run_dir / _READ_MARK)
        return self._note_is_read

    def close(self) -> None:
        """Take the run off the list of live runs."""
        if self._listing:
            with suppress(OSError):
                self._listing.unlink()
