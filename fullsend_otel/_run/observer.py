"""How the things around a run follow it: its notifier, its booking, its parent and its gate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fullsend_otel._core.announcements import Announcement
from fullsend_otel._core.state import RunStart, RunState
from fullsend_otel._core.usage import UsageEvent


class Snapshot(NamedTuple):
    """A run at one moment. Nothing in it changes afterwards."""

    start: RunStart
    # It counts the open iteration.
    state: RunState
    # The usage that has just come in, if any, and where from.
    source: str = ""
    events: Sequence[UsageEvent] = ()


class Observer:
    # Its `closed` may still add an event to the root span.
    delays_root_span = False

    # These are called with the run's lock held.

    def poll(self) -> None:
        """Tell the run what has happened outside it."""

    def changed(self, run: Snapshot) -> None: ...

    def announced(self, announcement: Announcement) -> None: ...

    # These are called with the lock free, and may wait briefly.

    def environment(self) -> dict[str, str]:
        """Variables for the run's children."""
        return {}

    def before_begin(self) -> None: ...

    def before_end(self) -> None: ...

    def before_finish(self) -> None: ...

    def closed(self, run: Snapshot) -> None: ...
