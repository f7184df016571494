from __future__ import annotations

from fullsend_otel._core.state import Event
from fullsend_otel._run.announce import Announcement
from fullsend_otel._run.books import Books
from fullsend_otel._run.iteration import Iteration
from fullsend_otel._telemetry import tracing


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
