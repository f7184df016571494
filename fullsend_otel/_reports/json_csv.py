"""The report as JSON and CSV, for programs and spreadsheets, with amounts unrounded."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from fullsend_otel._breakdown import TOKEN_KINDS
from fullsend_otel._reports.savings import Advice, AgentCosts, Saving
from fullsend_otel._reports.summary import OLDEST_FIRST, Outlook, Summary, Total
from fullsend_otel._reports.words import visible
from fullsend_otel._stores.run_record import RunRecord, timestamp

_GROUP_COLUMNS = (
    *("by", "name", "runs", "spend_usd", "reported_usd", "estimated_usd", "cost_source"),
    *("unknown_cost_runs", "input_tokens", "cache_read_tokens", "cache_read_share"),
    *("unconfirmed_usd", "output_tokens", "cache_write_tokens", "stopped_by_budget_runs"),
    "plan_usd",
)
_SPEND_COLUMNS = ("spend_usd", "reported_usd", "estimated_usd")
# They come last, so that a program which counts columns finds the others where they were.
_CAP_COLUMNS = ("completed_p95_usd", "current_max_cost_usd")
_AGENT_COLUMNS = [
    *(
        field.name
        for field in fields(AgentCosts)
        if field.name not in ("agent", *_GROUP_COLUMNS, *_CAP_COLUMNS)
    ),
    *("cache_misses", "cache_miss_usd", *(f"{kind}_usd" for kind in TOKEN_KINDS)),
    *_CAP_COLUMNS,
]
_RUN_COLUMNS = (
    *("run_id", "started_at", "ended_at", "agent", "work_item_id", "model", "runtime", "outcome"),
    *("stop_reason", "spend_usd", "total_cost_usd", "estimated_usd", "cost_source", "max_cost_usd"),
    *("over_budget", "attention", "iterations", "duration_seconds", "tokens", "num_turns"),
    *("tool_calls", "trace_id", "labels", "cache_read_share", "unconfirmed_usd"),
    *("resumes", "job_spend_usd", "verified", "stopped_by_budget", "cache_miss_usd"),
    *("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens", "plan_usd"),
)
_FORMULA_STARTS = ("=", "+", "-", "@")
# Most names recur from run to run, so their cells are remembered.
_REPEATED_CELLS = 4096


def render_json(summary: Summary) -> Iterator[str]:
    """Yield the JSON report in pieces, with a line for each item of a list.

    It is in ASCII, which is safe for any terminal.
    """
    dumps = json.dumps
    yield f'{{\n"totals": {dumps(_figures(summary.total))},\n"spend_by": {{'
    for place, keys in enumerate(summary.by or [("agent",)]):
        yield ",\n" if place else "\n"
        yield from _json_list(",".join(keys), map(dumps, _groups(summary, keys)))
    yield f'}},\n"skipped": {summary.unreadable_folders},\n"inner_runs": {summary.inner_runs},\n'
    yield f'"timezone": {dumps(str(summary.zone))},\n'
    yield f'"outlook": {dumps(_outlook(summary.outlook) if summary.outlook else None)},\n'
    advice = Advice(summary)
    lists = {
        "savings": map(_saving, advice.savings),
        "agents": map(vars, advice.costs),
        "why": (
            each._asdict() | {"cache_misses_measured": each.agent in advice.measured}
            for each in summary.causes()
        ),
        "cache": (each for each in _groups(summary, ("agent", "model")) if each["input_tokens"]),
        "attention": (
            {"run_id": run.run_id, "reasons": list(summary.concerns(run))}
            for run in summary.needing_attention()
        ),
    }
    for name, items in lists.items():
        yield from _json_list(name, map(dumps, items))
        yield ",\n"
    runs = (run.metrics for run in summary.runs(OLDEST_FIRST))
    yield from _json_list(
        "runs", (run if run.isascii() else dumps(json.loads(run)) for run in runs)
    )
    yield "\n}\n"


def _outlook(outlook: Outlook) -> dict[str, Any]:
    return {
        "last_7_days": _figures(outlook.week),
        "previous_7_days": _figures(outlook.week_before),
        "month": {"name": outlook.month, **_figures(outlook.month_so_far)},
        "forecast_usd": outlook.forecast_usd,
        "forecast_is_floor": outlook.forecast_is_floor,
    }


def _saving(saving: Saving) -> dict[str, Any]:
    keys = "kind", "agent", "usd", "runs", "run_ids", "overlaps"
    return {key: getattr(saving, key) for key in keys}


def _json_list(name: str, items: Iterable[str]) -> Iterator[str]:
    yield f"{json.dumps(name)}: ["
    for place, item in enumerate(items):
        yield f",\n  {item}" if place else f"\n  {item}"
    yield "\n]"


def render_csv(summary: Summary) -> Iterator[str]:
    """Yield the CSV report: a line for each run or, if a grouping was asked for, each group."""
    rows: Iterable[Iterable[object]] = (
        _run_row(run.summary, summary.concerns(run.summary)) for run in summary.runs(OLDEST_FIRST)
    )
    columns: Sequence[str] = _RUN_COLUMNS
    if summary.by:
        agents = _agent_cells(summary) if ("agent",) in summary.by else {}
        each_key = dict.fromkeys(key for keys in summary.by if len(keys) > 1 for key in keys)
        columns = [*_GROUP_COLUMNS, *each_key, *(_AGENT_COLUMNS if agents else ())]
        rows = _group_rows(summary, columns, agents)
    # `writerow` returns what `write` returns, which here is the line itself.
    line = csv.writer(SimpleNamespace(write=str)).writerow
    yield line(map(_text, columns))
    yield from map(line, rows)


def _figures(total: Total) -> dict[str, Any]:
    """Return a total's figures by column. An amount of which nothing is known is None, not 0."""
    known = total.spend_usd or not total.unknown_cost_runs
    return {
        name: getattr(total, name) if known or name not in _SPEND_COLUMNS else None
        for name in _GROUP_COLUMNS[2:]
    }


def _groups(summary: Summary, keys: Sequence[str]) -> Iterator[dict[str, Any]]:
    for names, total in summary.groups(keys):
        each_key = dict(zip(keys, names, strict=True)) if len(keys) > 1 else {}
        yield {"name": ", ".join(names), **each_key, **_figures(total)}


def _agent_cells(summary: Summary) -> dict[str, dict[str, Any]]:
    costs = {each.agent: vars(each) for each in Advice(summary).costs}
    return {
        each.agent: costs.get(each.agent, {})
        | each._asdict()
        | {f"{kind}_usd": usd for kind, usd in each.by_token_kind.items()}
        for each in summary.causes()
    }


def _group_rows(
    summary: Summary, columns: Sequence[str], agents: dict[str, dict[str, Any]]
) -> Iterator[list[object]]:
    for keys in summary.by:
        for group in _groups(summary, keys):
            costs = agents.get(group["name"], {}) if keys == ("agent",) else {}
            cells = map((costs | group | {"by": ",".join(keys)}).get, columns)
            yield [_text(cell) if isinstance(cell, str) else cell for cell in cells]


def _run_row(run: RunRecord, concerns: Iterable[str]) -> tuple[object, ...]:
    """Return a run's cells, in the order of `_RUN_COLUMNS`."""
    known = run.spend_usd or run.cost_source != "unknown"
    tokens = cached = written = output = 0.0
    for used in run.per_model_usage.values():
        tokens += used.prompt_tokens
        cached += used.cache_read_input_tokens
        written += used.cache_creation_input_tokens
        output += used.output_tokens
    return (
        _text(run.run_id),
        timestamp(run.started_at),
        timestamp(run.ended_at) if run.ended_at else None,
        *map(_text, (run.agent, run.work_item_id, run.model, run.runtime)),
        *map(_text, (run.outcome, run.stop_reason)),
        *((run.spend_usd, run.total_cost_usd, run.estimated_usd) if known else [None] * 3),
        run.cost_source,
        run.max_cost_usd or None,
        "true" if run.over_budget else "false",
        " ".join(concerns),
        run.iterations,
        run.duration_seconds or None,
        run.spent.tokens,
        run.num_turns,
        run.tool_calls,
        _text(run.trace_id),
        _labels(*run.labels.items()),
        cached / tokens if tokens else None,
        run.unconfirmed_usd,
        _text(run.resumes),
        run.job_spend_usd if known or run.job_spend_usd else None,
        "true" if run.verified else "false",
        "true" if run.stopped_by_budget else "false",
        run.cache_miss_usd,
        *map(int, (tokens, cached, written, output)),
        run.plan_usd,
    )


@lru_cache(_REPEATED_CELLS)
def _labels(*labels: tuple[str, str]) -> str:
    return _text(json.dumps(dict(labels), ensure_ascii=False)) if labels else ""


@lru_cache(_REPEATED_CELLS)
def _text(text: str) -> str:
    text = visible(text)
    # A spreadsheet would run it as a formula.
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
