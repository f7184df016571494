"""`fullsend-otel ps`: lists the live runs of this machine, or of the whole fleet."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

from fullsend_otel._cli import budget_store
from fullsend_otel._cli.messages import log_to
from fullsend_otel._core.text import dollars
from fullsend_otel._log import log
from fullsend_otel._reports import words
from fullsend_otel._reports.loading import all_live_runs
from fullsend_otel._stores.run_record import RunRecord, timestamp

_COPIED_FIELDS = (
    "run_id",
    "agent",
    "labels",
    "work_item_id",
    "spend_usd",
    "unconfirmed_usd",
    "cost_source",
    "usd_per_minute",
    "iterations",
    "host",
    "job_url",
    "outer_run_id",
    "stopped_by",
)


@click.command("ps")
@budget_store.budgets_file(required=False)
@budget_store.table_or_json
def command(path: Path | None, form: str) -> None:
    """List the runs that are going on, the fastest spender first.

    \b
    Example:
      fullsend-otel ps
      fullsend-otel ps --budgets budgets.yaml --format json
    """
    log_to()
    fleet = []
    if path:
        with budget_store.open_budgets(path) as shared:
            fleet = shared.live_runs()
    runs = all_live_runs(fleet)
    if form == "json":
        click.echo(json.dumps(list(map(_fields, runs)), indent=2))
    elif runs:
        columns = ["Run", "Agent", "Spend", "Cap", "A minute", "Labels", "Host", "Job"]
        budget_store.print_table(columns, list(map(_cells, runs)))
    else:
        log.info("no run is going on" + ("" if path else " here; --budgets shows the whole fleet"))


def _cap(run: RunRecord) -> float | None:
    """Return the lower of the run's own cap and its reservation, or None if it has neither."""
    return min(filter(None, (run.max_cost_usd, run.reserved_usd)), default=None)


def _fields(run: RunRecord) -> dict[str, Any]:
    fields = {name: getattr(run, name) for name in _COPIED_FIELDS}
    return fields | {"max_cost_usd": _cap(run), "started_at": timestamp(run.started_at)}


def _cells(run: RunRecord) -> list[str]:
    agent = run.agent
    if run.outer_run_id:
        agent += f" (inside {run.outer_run_id})"
    if run.stopped_by:
        agent += " (stopping)"
    cap = _cap(run)
    return [
        run.run_id,
        agent,
        words.spend(run.spend_usd, run.cost_source, unconfirmed_usd=0),
        dollars(cap) if cap else "-",
        dollars(run.usd_per_minute),
        ", ".join(f"{key}={value}" for key, value in run.labels.items()) or "-",
        run.host or "-",
        run.job_url or "-",
    ]
