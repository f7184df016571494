"""The report for programs and spreadsheets, with amounts unrounded."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterable
from io import StringIO
from typing import Any

import msgspec

from fullsend_otel._reports.runs import LoadedRun
from fullsend_otel._reports.summary import Summary, Total, concerns, total_of
from fullsend_otel._reports.words import visible

_AMOUNTS = ("spend_usd", "reported_usd", "estimated_usd")
_GROUP_COLUMNS = ("by", "name", "runs", *_AMOUNTS, "cost_source", "unknown_cost_runs")
_RUN_COLUMNS = (
    *("run_id", "started_at", "ended_at", "agent", "work_item_id", "model", "runtime", "outcome"),
    *("stop_reason", "spend_usd", "total_cost_usd", "estimated_usd", "cost_source", "max_cost_usd"),
    *("over_budget", "attention", "iterations", "duration_seconds", "tokens", "num_turns"),
    *("tool_calls", "trace_id", "labels"),
)


def render_json(summary: Summary) -> str:
    report = {
        "totals": _figures(summary.total),
        "spend_by": {by: _groups(summary, by) for by in summary.by or ["agent"]},
        "attention": [
            {"run_id": run.run_id, "reasons": list(concerns(run))}
            for run in summary.needing_attention()
        ],
        "skipped": summary.skipped,
        "runs": [run.stored for run in summary.runs],
    }
    return msgspec.json.format(json.dumps(report)) + "\n"  # in ASCII, so safe for any terminal


def render_csv(summary: Summary) -> str:
    """A row for each run or, if a grouping was asked for, for each group."""
    rows: Iterable[dict[str, Any]] = map(_run_row, summary.runs)
    if summary.by:
        rows = ({"by": by, **group} for by in summary.by for group in _groups(summary, by))
    columns, sheet = _GROUP_COLUMNS if summary.by else _RUN_COLUMNS, StringIO()
    writer = csv.writer(sheet)
    writer.writerow(columns)
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return sheet.getvalue()


def _figures(total: Total) -> dict[str, Any]:
    """An amount of which nothing is known is null, not 0."""
    known = total.spend_usd or not total.unknown_cost_runs
    return {
        "runs": total.runs,
        **{name: getattr(total, name) if known else None for name in _AMOUNTS},
        "cost_source": total.cost_source,
        "unknown_cost_runs": total.unknown_cost_runs,
    }


def _groups(summary: Summary, by: str) -> list[dict[str, Any]]:
    return [{"name": name, **_figures(total)} for name, total in summary.groups(by).items()]


def _run_row(run: LoadedRun) -> dict[str, Any]:
    metrics, figures = run.metrics, _figures(total_of(run.metrics))
    return run.stored | {
        "spend_usd": figures["spend_usd"] and metrics.spend_usd,
        "total_cost_usd": figures["reported_usd"],
        "estimated_usd": figures["estimated_usd"],
        "over_budget": "true" if metrics.over_budget else "false",
        "attention": " ".join(concerns(metrics)),
        "tokens": metrics.spent.tokens,
        "labels": json.dumps(metrics.labels, ensure_ascii=False) if metrics.labels else "",
    }


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = visible(value)
    # A spreadsheet would run it as a formula.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
