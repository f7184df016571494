"""Loads runs as reports see them: finished, killed or still running."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from fullsend_otel._core.state import IterationState, RunStart, RunState
from fullsend_otel._core.usage import CostSource
from fullsend_otel._log import log
from fullsend_otel._recovery.killed_runs import last_state, missing_spans
from fullsend_otel._reports.timeline import Step, read_timeline
from fullsend_otel._stores.metrics import metrics_of
from fullsend_otel._stores.run_directory import JOURNAL, METRICS, DamagedRun, RunDirectory

RUNNING = "running"
_Amount = Annotated[float, Meta(ge=0, le=1e300)]
_Count = Annotated[int, Meta(ge=0)]
_Moment = Annotated[datetime, Meta(tz=True)]
_Unfinished = tuple[RunStart, RunState, IterationState | None]


class ModelShare(Struct, gc=False):
    cost_usd: _Amount = 0.0
    spend_usd: _Amount = 0.0
    unpriced_tokens: _Count = 0


class Spent(Struct, frozen=True, gc=False):
    tokens: _Count = 0


class RunMetrics(Struct, gc=False):
    """The keys of metrics.json that reports use, checked."""

    run_id: str
    started_at: _Moment
    outcome: str
    total_cost_usd: _Amount
    spend_usd: _Amount
    cost_source: CostSource
    ended_at: _Moment | None = None
    trace_id: str = ""
    agent: str = ""
    work_item_id: str = "unknown"
    labels: dict[str, str] = {}
    stop_reason: str = ""
    reason: str = ""
    next_step: str = ""
    over_budget: bool = False
    max_cost_usd: _Amount = 0.0
    reserved_usd: _Amount = 0.0
    iterations: _Count = 0
    unknown_cost_iterations: _Count = 0
    mismatch_iterations: _Count = 0
    num_turns: _Count = 0
    tool_calls: _Count = 0
    duration_seconds: _Amount = 0.0
    spent: Spent = Spent()
    model: str = ""
    runtime: str = ""
    per_model_usage: dict[str, ModelShare] = {}

    @property
    def estimated_usd(self) -> float:
        return max(0.0, self.spend_usd - self.total_cost_usd)

    @property
    def elapsed_seconds(self) -> float:
        return ((self.ended_at or datetime.now(UTC)) - self.started_at).total_seconds()


class LoadedRun(Struct, gc=False):
    metrics: RunMetrics
    stored: dict[str, Any]
    directory: RunDirectory
    unfinished: _Unfinished | None

    def timeline(self) -> Step | None:
        """None if the run has no trace."""
        directory = self.directory
        try:
            missing = missing_spans(directory, *self.unfinished) if self.unfinished else b""
            root, damaged = read_timeline(chain(directory.telemetry_lines(), missing.splitlines()))
        except OSError as error:
            log.warning(f"the trace of {directory.path} cannot be read: {error.strerror}")
            return None
        if damaged and not self.unfinished:  # a kill can tear the last line
            log.warning(f"the trace of {directory.path} has damaged lines ({damaged:,})")
        return root


def load_runs(directories: Iterable[RunDirectory]) -> tuple[list[LoadedRun], int]:
    """The runs, oldest first and each once, and how many directories were skipped."""
    runs: dict[str, LoadedRun] = {}
    skipped = 0
    for directory in directories:
        try:
            run = _load(directory)
        except (OSError, OverflowError, ValueError) as error:
            log.warning(f"{directory.path} is skipped: {getattr(error, 'strerror', error)}")
            skipped += 1
            continue
        copy = runs.get(run.metrics.run_id)
        if copy is None or (copy.unfinished and run.metrics.spend_usd >= copy.metrics.spend_usd):
            runs[run.metrics.run_id] = run
    return sorted(runs.values(), key=lambda run: run.metrics.started_at), skipped


def _load(directory: RunDirectory) -> LoadedRun:
    unfinished, alive = None, False
    with suppress(FileNotFoundError):  # it has no journal, or has finished just now
        (directory.path / JOURNAL).stat()
        alive = directory.is_alive()
        unfinished = _so_far(directory) if alive else last_state(directory)
    if unfinished:
        start, state, _ = unfinished
        stored = metrics_of(start, state)
        if alive and not state.stop_reason:
            stored |= {"outcome": RUNNING, "ended_at": None, "reason": "", "next_step": ""}
    elif "format_version" not in (stored := directory.read_metrics()):
        raise DamagedRun("it is not a run of ours; see fullsend-otel import")
    try:
        metrics = msgspec.convert(stored, RunMetrics)
    except msgspec.ValidationError as error:
        raise DamagedRun(f"{METRICS} is damaged: {error}") from None
    metrics.started_at = metrics.started_at.astimezone(UTC)
    return LoadedRun(metrics, stored, directory, unfinished)


def _so_far(directory: RunDirectory) -> _Unfinished | None:
    if not (journal := directory.read_journal()):
        return None
    start, state, iteration = journal[0], journal[1].state, journal[1].iteration
    state.end_ns = state.end_ns or time.time_ns()
    if iteration and iteration.number > state.iterations:
        iteration.end_ns = state.end_ns
        state.add(iteration)
    return start, state, iteration
