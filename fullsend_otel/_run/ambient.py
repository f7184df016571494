"""Reaches the run that the calling code is inside."""

from __future__ import annotations

from fullsend_otel._core.state import Event
from fullsend_otel._run.announce import Announcement
from fullsend_otel._run.books import Books
from fullsend_otel._run.inbox import Letter
from fullsend_otel._run.iteration import Iteration
from fullsend_otel._telemetry import tracing


def charge(owner: object, letter: Letter) -> None:
    """To an iteration, or to a run between two. Anything else is outside any run."""
    if isinstance(owner, Iteration):
        owner._engine.books.record(owner._attempt, letter)
    elif isinstance(owner, Books):
        owner.record(None, letter)


def announce_here(announcement: Announcement) -> None:
    """Tell the run that the caller is inside or, outside any, the host's current span."""
    owner = tracing.current_owner()
    books = owner._engine.books if isinstance(owner, Iteration) else owner
    if isinstance(books, Books):
        books.announce(announcement)
    else:
        events: list[Event] = []
        announcement.make(events, 0)
        tracing.add_to_current_span(events[0])
