"""Reaches the run that the calling code is inside."""

from __future__ import annotations

from typing import NamedTuple

from opentelemetry.context import Context

from fullsend_otel._core.announcements import Announcement
from fullsend_otel._core.usage import UsageEvent
from fullsend_otel._log import log_announcement
from fullsend_otel._run.inbox import Inbox
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._telemetry import tracing

# The calls of `instrument_http()` that have not been undone.
http_hooks: set[object] = set()
# Every run that is going on in this process.
live_runs: set[LiveRun] = set()


class Place(NamedTuple):
    run: LiveRun
    # None between two iterations.
    iteration: LiveIteration | None

    def charge(self, source: str, *events: UsageEvent) -> None:
        if self.run.forked:
            Inbox(self.run.recorder.path).post(source, events)
        else:
            self.run.charge(self.iteration, events, source)


def here(within: Context | None = None) -> Place | None:
    run, iteration = tracing.current_run(within)
    return Place(run, iteration) if run else None


def enclosing_run() -> Place | None:
    """Without the HTTP hook, the caller decides what to record to which of two nested runs."""
    place = here() if http_hooks else None
    return place if place and not (place.run.ended.is_set() or place.run.forked) else None


def warn_of_lost_context(what: str) -> None:
    for run in [run for run in list(live_runs) if not run.ended.is_set()]:
        run.warnings.once(
            f"{what} outside any run is not counted; if it belongs to this one, start its thread "
            "with contextvars.copy_context().run or asyncio.to_thread",
            kind="context",
        )


def announce_here(announcement: Announcement) -> None:
    """Tell the run that the caller is inside or, outside any, the host's current span."""
    if place := here():
        place.run.announce(announcement)
    else:
        log_announcement(announcement)
        tracing.add_to_current_span(announcement.event(0))
