"""Finds the runs that are going on, for `ps` and `stop`."""

from __future__ import annotations

from pathlib import Path

from fullsend_otel._reports.loading import load
from fullsend_otel._stores.run_directory import live_directories
from fullsend_otel._stores.run_record import RUNNING, RunRecord


def on_this_machine() -> list[tuple[RunRecord, Path]]:
    """Return the metrics and the directory of each run that is going on here."""
    runs = filter(None, map(load, live_directories()))
    return [(run.summary, run.directory.path) for run in runs if run.summary.outcome == RUNNING]


def with_those_here(fleet: list[RunRecord]) -> list[RunRecord]:
    """Return the `fleet`'s live runs and this machine's, each once, the fastest spender first."""
    runs = {run.run_id: run for run in fleet}
    runs.update({run.run_id: run for run, _ in on_this_machine()})
    return sorted(runs.values(), key=lambda run: (-run.usd_per_minute, -run.spend_usd, run.run_id))
