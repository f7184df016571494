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
    summary: Metrics
    directory: RunDirectory
    unfinished: _Unfinished | None

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """Of several copies of one run, the one with the highest rank counts."""
        finished = not self.unfinished and self.summary.stop_reason != "killed"
        return finished, finished and not self.summary.imported, self.summary.spend_usd


def load(directory: RunDirectory) -> LoadedRun | None:
    """None, with a warning, if the run cannot be read."""
    try:
        return _load(directory)
    except (OSError, OverflowError, ValueError) as error:
        log.warning(f"{directory.path} is skipped: {getattr(error, 'strerror', error)}")
        return None


def trace_of(directory: RunDirectory, with_calls: bool = True) -> tuple[Trace, int]:
    """The run's trace, and how many calls were passed over."""
    unread = 0

    def wanted(line: bytes) -> bool:
        nonlocal unread
        passed_over = not with_calls and _CALL.search(line) is not None
        unread += passed_over
        return not passed_over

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
    run = checked(metrics_of(*unfinished[:2])) if unfinished else directory.read_metrics()
    return LoadedRun(run, directory, unfinished)


def _unfinished(directory: RunDirectory) -> _Unfinished | None:
    """What the run's journal holds, if it has one."""
    if not os.access(f"{directory.path}/{JOURNAL}", os.F_OK):
        return None
    if not directory.is_alive():
        return last_state(directory)
    if not (journal := directory.read_journal()):
        return None
    start, state, iteration = journal[0], journal[1].state, journal[1].iteration
    state.end_ns = state.end_ns or time.time_ns()
    if iteration:
        iteration.end_ns = iteration.end_ns or state.end_ns
    return start, snapshot(state, iteration, journal[1].held_usd, state.end_ns), iteration
