"""How the things around a run follow it: its notifier, its booking, its parent and its gate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fullsend_otel._core.announcements import Announcement
from fullsend_otel._core.holds import Allowance, Claim, Refusal
from fullsend_otel._core.state import RunStart, RunState
from fullsend_otel._core.usage import NO_USAGE, Usage, UsageEvent


class Snapshot(NamedTuple):
    """A run at one moment. Nothing in it changes afterwards."""

    start: RunStart
    # As it would be found if the run died now.
    state: RunState
    # The open iteration's cost source, or empty if none is open.
    open_iteration: str = ""
    kept: Usage = NO_USAGE
    held: Usage = NO_USAGE
    tickets: Sequence[str] = ()
    # What has just happened, if it is one of these.
    source: str = ""
    events: Sequence[UsageEvent] = ()
    refusal: Refusal | None = None


class Observer:
    # Its `closed` may still add an event to the root span.
    delays_root_span = False
    # It wants `changed`, for which the run must copy its state.
    follows_changes = False

    # These are called with the run's lock held.

    def poll(self) -> None:
        """Tell the run what has happened outside it."""

    def changed(self, run: Snapshot) -> None: ...

    def announced(self, announcement: Announcement) -> None: ...

    def allow(self, claim: Claim, allowance: Allowance) -> Allowance | Refusal | None:
        """A second opinion on what the run's meter allows a request. None is to wait."""
        return allowance

    def finished(self) -> None: ...

    # These are called with the lock free, and may wait briefly.

    def environment(self) -> dict[str, str]:
        """Variables for the run's children."""
        return {}

    def before_begin(self) -> None: ...

    def before_end(self) -> None: ...

    def before_finish(self) -> None: ...

    def closed(self, run: Snapshot) -> None: ...
