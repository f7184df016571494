"""Finds and loads runs, whether finished, killed or still running."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from msgspec import Struct

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.state import IterationState, RunStart, RunState, snapshot
from fullsend_otel._log import log
from fullsend_otel._recovery import last_state, missing_spans, root_line
from fullsend_otel._stores.files import default_output_dir
from fullsend_otel._stores.run_directory import (
    JOURNAL,
    DamagedRun,
    RunDirectory,
    find_runs,
    live_directories,
    resumed_by,
)
from fullsend_otel._stores.run_record import RUNNING, RunRecord, checked, record_of
from fullsend_otel._telemetry.spans import Trace, read_trace

# --------------------------------------------------------------------------------------------------
# Loads a run directory as reports see it: finished, killed or still running.

# The trace has a line for each span, so a call can be passed over without parsing it.
_CALL = re.compile(rb'"name":"(?:chat|embeddings|execute_tool|invoke_agent)[ "]')
_Unfinished = tuple[RunStart, RunState, IterationState | None]


class LoadedRun(Struct, gc=False):
    """A run's figures and directory, and its journal's state if it has not been finished."""

    summary: RunRecord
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
        run = checked(record_of(start, state))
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


# --------------------------------------------------------------------------------------------------
# Finds one run among many, and reads as few of the others as it can.

_RUN_ID = re.compile(r"fs-[a-z0-9]{3}-[0-9a-f]{12}")
_TRACE_ID = re.compile("[0-9a-f]{32}")
# Some file systems keep times to two seconds only.
_CLOCK_SLACK_SECONDS = 2


def look_up_anywhere(name: str, folder: Path | None) -> LoadedRun:
    """Find a run as `look_up` does or, if `name` is a path, the latest run there."""
    if os.path.exists(name):
        return look_up(Path(name) if os.path.isdir(name) else Path(name).parent, "")
    return look_up(folder or default_output_dir(), name)


def outermost(run: LoadedRun) -> LoadedRun:
    """Return the outermost run that `run` is inside, or `run` itself if it is inside none.

    Raises `ConfigError` if an outer run is not in the same folder.
    """
    while run.summary.outer_run_id:
        run = look_up(run.directory.path.parent, run.summary.outer_run_id)
    return run


def last_of_job(run: LoadedRun) -> LoadedRun:
    """Return the last run in the chain that resumed `run`, or `run` itself if none did."""
    seen = set()
    while _RUN_ID.fullmatch(later := resumed_by(run.directory)) and later not in seen:
        seen.add(later)
        path = run.directory.path.with_name(later)
        if path.is_dir():
            run = load(RunDirectory(path)) or run
    return run


def look_up(folder: Path, name: str) -> LoadedRun:
    """Find one run in or below `folder`, or raise `ConfigError`.

    `name` is a run's id or the start of it, a trace's id, or empty for the latest run.
    """
    if not name or _TRACE_ID.fullmatch(name):
        run = _latest(folder, name)
    elif _RUN_ID.fullmatch(name) and os.path.isdir(folder / name):
        run = load(RunDirectory(folder / name))
    else:
        paths = list(_run_paths(folder, name))
        ids = sorted(set(map(os.path.basename, paths)))
        if len(ids) > 1:
            some = ", ".join(ids[:3])
            raise ConfigError(f"{name} is the start of {len(ids):,} runs' ids, such as {some}")
        copies = filter(None, (load(RunDirectory(Path(path))) for path in paths))
        run = max(copies, key=lambda copy: copy.rank, default=None)
    if run is None:
        named = f" named {name}" if name else ""
        raise ConfigError(f"no readable run{named} is in {folder}")
    return run


def _latest(folder: Path, trace_id: str) -> LoadedRun | None:
    """Return the run that started last, in the trace `trace_id` if one is given.

    A run started before its directory last changed, so older directories need no reading.
    """
    changes = []
    for path in _run_paths(folder, ""):
        with suppress(OSError):
            changes.append((os.stat(path).st_ctime, path))
    latest = None
    for changed, path in sorted(changes, reverse=True):
        if latest and changed + _CLOCK_SLACK_SECONDS < latest.summary.started_at.timestamp():
            break
        run = load(RunDirectory(Path(path)))
        if run and trace_id in ("", run.summary.trace_id):
            latest = max(latest or run, run, key=lambda each: (each.summary.started_at, each.rank))
    return latest


def _run_paths(folder: Path, prefix: str) -> Iterator[str]:
    """Yield the path of each run in or below `folder` whose name starts with `prefix`.

    A folder with a run's id for its name is taken for a run without a look inside.
    """
    names: list[str] = []
    with suppress(OSError):
        names = os.listdir(folder)
    named = set(filter(_RUN_ID.fullmatch, names))
    yield from (f"{folder}{os.sep}{name}" for name in named if name.startswith(prefix))
    others = (folder / name for name in names if name not in named and name[0] != ".")
    for run in find_runs(filter(os.path.isdir, others) if named else [folder]):
        if run.path.name.startswith(prefix):
            yield str(run.path)


def live_runs_here() -> list[tuple[RunRecord, Path]]:
    """Return the metrics and the directory of each run that is going on here."""
    runs = filter(None, map(load, live_directories()))
    return [(run.summary, run.directory.path) for run in runs if run.summary.outcome == RUNNING]


def all_live_runs(fleet: list[RunRecord]) -> list[RunRecord]:
    """Return the `fleet`'s live runs and this machine's, each once, the fastest spender first."""
    runs = {run.run_id: run for run in fleet}
    runs.update({run.run_id: run for run, _ in live_runs_here()})
    return sorted(runs.values(), key=lambda run: (-run.usd_per_minute, -run.spend_usd, run.run_id))
