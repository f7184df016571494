"""Reaches the run that the calling code is inside."""

from __future__ import annotations

import os
from typing import NamedTuple

from opentelemetry.context import Context

from fullsend_otel._core.run_events import RunEvent
from fullsend_otel._core.usage import UsageEvent
from fullsend_otel._log import log_announcement
from fullsend_otel._run.live import LiveRun, live_runs
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._run.start import start_worker, worker_options
from fullsend_otel._telemetry import tracing

# By process id, and by the run that the process was forked from.
_workers: dict[tuple[int, LiveRun], LiveRun] = {}


class RunContext(NamedTuple):
    """The run and the iteration that some code is inside."""

    run: LiveRun
    # None between two iterations.
    iteration: LiveIteration | None

    def in_this_process(self) -> RunContext:
        """Return this context or, in a forked process, that of the worker which stands for it."""
        if not self.run.forked:
            return self
        key = os.getpid(), self.run
        if key not in _workers:
            worker = start_worker(worker_options(self.run), self.run.info_for_children)
            _workers.setdefault(key, worker)
        return RunContext(_workers[key], None)

    def charge(self, source: str, *events: UsageEvent) -> None:
        """Count usage toward the run, from its own process or from a forked one."""
        run, iteration = self.in_this_process()
        run.charge(iteration, events, source)
        if run is not self.run and run.ended.is_set():
            raise RuntimeError("the run has ended, so this worker's usage is not counted")


def here(within: Context | None = None) -> RunContext | None:
    """Find the nearest live run around the caller, or around the code with that context."""
    run, iteration = tracing.current_run(within)
    while run and run.ended.is_set() and run.enclosing[0]:  # A task may outlive the nearest run.
        run, iteration = run.enclosing
    return RunContext(run, iteration) if run else None


def note_lost_context(what: str, unless_metered: bool = False) -> None:
    """Make the cost of every run in this process a lower bound, as the call may belong to any."""
    for run in live_runs():
        if not (run.forked or (unless_metered and run.state.metered)):
            run.note_uncounted(
                run.current,
                f"{what} outside any run is not counted; if it belongs to this one, start its "
                "thread with contextvars.copy_context().run or asyncio.to_thread",
            )


def announce_here(event: RunEvent) -> None:
    """Tell the run that the caller is inside or, outside any, the host's current span."""
    if inside := here():
        inside.run.announce(event)
    else:
        log_announcement(event)
        tracing.add_to_current_span(event.event(0))
