"""Loads a run directory as reports see it: finished, killed or still running."""

from __future__ import annotations

import os
import re
import time
from itertools import chain

from msgspec import Struct

from fullsend_otel._core.state import IterationState, RunStart, RunState, snapshot
from fullsend_otel._log import log
from fullsend_otel._recovery.killed_runs import last_state, missing_spans
from fullsend_otel._recovery.lost_root import root_line
from fullsend_otel._stores.metrics import Metrics, checked, metrics_of
from fullsend_otel._stores.run_directory import JOURNAL, DamagedRun, RunDirectory
from fullsend_otel._telemetry.reading import Trace, read_trace

# The trace has a line for each span, so a call can be passed over without parsing it.
_CALL = re.compile(rb'"name":"(?:chat|embeddings|execute_tool|invoke_agent)[ "]')
_Unfinished = tuple[RunStart, RunState, IterationState | None]


class LoadedRun(Struct, gc=False):
    """A run's figures and directory, and its journal's state if it has not been finished."""

    summary: Metrics
    directory: RunDirectory
    unfinished: _Unfinished | None

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """A sort key for copies of one run, of which the highest counts.

        A finished copy is best, then one that was not imported, and then the one with most spend.
        """
        finished = not self.unfinished and self.summary.stop_reason != "killed"
        return finished, finished and not self.summary.imported, self.summary.spend_usd


def load(directory: RunDirectory) -> LoadedRun | None:
    """Read a run's figures. Logs a warning and returns None if they cannot be read."""
    try:
        return _load(directory)
    except (OSError, OverflowError, ValueError) as error:
        log.warning(f"{directory.path} is skipped: {getattr(error, 'strerror', error)}")
        return None


def trace_of(directory: RunDirectory, with_calls: bool = True) -> tuple[Trace, int]:
    """Return the run's trace, and how many calls were skipped because `with_calls` is false.

    The spans that a live or killed run has not written are made up from its journal.
    """
    unread = 0

    def wanted(line: bytes) -> bool:
        nonlocal unread
        if with_calls or not _CALL.search(line):
            return True
        unread += 1
        return False

    try:
        unfinished = _unfinished(directory)
        missing = missing_spans(directory, *unfinished) if unfinished else b""
        trace = read_trace(filter(wanted, chain(directory.telemetry_lines(), missing.splitlines())))
        if trace.damaged_lines and not unfinished:  # a kill can tear the last line
            damaged = trace.damaged_lines
            log.warning(f"the trace of {directory.path} has damaged lines ({damaged:,})")
        if trace.spans and not trace.named("run"):
            trace.spans |= read_trace([root_line(directory, trace)]).spans
    except (OSError, DamagedRun) as error:
        cause = getattr(error, "strerror", error)
        log.warning(f"the trace of {directory.path} cannot be read: {cause}")
        return Trace(), 0
    return trace, unread


def _load(directory: RunDirectory) -> LoadedRun:
    unfinished = _unfinished(directory)
    if unfinished:
        start, state, _ = unfinished
        run = checked(metrics_of(start, state))
    else:
        run = directory.read_metrics()
    return LoadedRun(run, directory, unfinished)


def _unfinished(directory: RunDirectory) -> _Unfinished | None:
    """Return the start, state and last iteration of a live or killed run, or else None."""
    if not os.access(f"{directory.path}/{JOURNAL}", os.F_OK):
        return None
    if not directory.is_alive():
        return last_state(directory)
    if not (journal := directory.read_journal()):
        return None
    start, checkpoint = journal
    state, iteration = checkpoint.state, checkpoint.iteration
    state.end_ns = state.end_ns or time.time_ns()
    if iteration:
        iteration.end_ns = iteration.end_ns or state.end_ns
    return start, snapshot(state, iteration, checkpoint.held_usd, state.end_ns), iteration
