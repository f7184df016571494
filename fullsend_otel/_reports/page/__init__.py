"""The report as one HTML file that loads nothing. Its script adds up the runs that match."""

from __future__ import annotations

import base64
import hashlib
import heapq
import math
from collections.abc import Iterable, Iterator
from importlib.resources import files

import jinja2
import msgspec

from fullsend_otel._breakdown import CallFacts
from fullsend_otel._config.prices import provider_of
from fullsend_otel._core import VERSION, forecast
from fullsend_otel._reports import outline, words
from fullsend_otel._reports.explanation import Explanation, Step, kinds, steps_of
from fullsend_otel._reports.loading import trace_of
from fullsend_otel._reports.savings import NOT_COMPLETED, SAVINGS, Advice
from fullsend_otel._reports.summary import ListedRun, Summary, Total
from fullsend_otel._stores.run_directory import RunDirectory
from fullsend_otel._stores.run_record import RUNNING, RunRecord, model_rows
from fullsend_otel._telemetry.spans import Trace

_MOST_STEPS, _MOST_CONTEXT_BARS = 500, 200
# Reading traces is the slow part. Runs get their calls until the page has about 100,000 steps, or
# as few as 10,000 if there are many runs. Later runs get their iterations, up to this many more.
_FURTHER_STEPS = 25_000
_SCRIPTS = "format.js", "figures.js", "outlook.js", "runs.js", "detail.js", "report.js"


def render(summary: Summary, runs: Iterable[ListedRun]) -> Iterator[str]:
    """Yield the HTML report in pieces.

    `runs` are the summary's, beginning with those whose calls are most worth showing.
    """
    template, style, *scripts = (
        (files(__name__) / name).read_text("utf-8")
        for name in ("report.html", "report.css", *_SCRIPTS)
    )
    script = "\n".join(scripts)
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    advice = Advice(summary)
    return environment.from_string(template).generate(
        summary=summary,
        advice=advice,
        settings=_settings(summary),
        runs=_runs_as_json(summary, advice, runs),
        outline=outline,
        words=words,
        money=words.Money.of_report(summary),
        made=f"{words.moment(summary, summary.now)} by fullsend-otel {VERSION}",
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _settings(summary: Summary) -> dict[str, object]:
    """Return what the page's script needs beside the runs. Its times are the zone's own."""
    since = summary.selection.since
    settings: dict[str, object] = {
        "by": summary.by,
        "savings": list(SAVINGS.items()),
        "savingsNote": outline.SAVINGS_NOTE,
        "since": summary.local(since).isoformat() if since else None,
        "asOf": summary.as_of.isoformat(),
        "endsEarly": summary.as_of < summary.now,
        "method": (forecast.HISTORY_DAYS, forecast.LEAST_DAYS, forecast.LEAST_DAYS_WITH_SPEND),
    }
    if ahead := summary.outlook:
        settings["outlook"] = {
            "week": _total(ahead.week),
            "before": _total(ahead.week_before),
            "month": _total(ahead.month_so_far),
            "forecast": ahead.forecast_usd,
            "isFloor": ahead.forecast_is_floor,
        }
    return settings


def _total(total: Total) -> dict[str, float]:
    return {"spend": total.spend_usd, "unknown": total.unknown_cost_runs}


def _runs_as_json(summary: Summary, advice: Advice, runs: Iterable[ListedRun]) -> Iterator[str]:
    steps_with_calls = max(10_000, 100_000 - 10 * summary.total.runs)
    drawn, separator = 0, ""
    for run, _, path in runs:
        trace, unread = Trace(), 0
        if path and drawn < steps_with_calls + _FURTHER_STEPS:
            trace, unread = trace_of(RunDirectory(path), with_calls=drawn < steps_with_calls)
        steps = steps_of(trace) if trace.spans else []
        drawn += len(steps)
        why = _why(run, trace, is_whole=not unread)
        figures = _row(summary, run, _shown(steps), len(steps) + unread)
        row = msgspec.json.encode((*figures, why, _job(summary, run), advice.savings_of(run)))
        # With no `<` in it, no text can end the element that holds it.
        yield separator + row.decode().replace("<", "\\u003c")
        separator = ",\n"


def _row(summary: Summary, run: RunRecord, steps: list[Step], all_steps: int) -> tuple[object, ...]:
    """Return a run's data for the page, in the order in which `readRun` in runs.js names it."""
    ended = run.ended_at
    if not ended and run.outcome == RUNNING:
        ended = summary.now
    start_ns = steps[0].start_ns if steps else 0
    started = summary.local(run.started_at)
    next_step = "" if run.run_id in summary.resumed_by else run.next_step
    return (
        (run.run_id, run.trace_id, started, run.agent, words.work_item(run), run.labels),
        (
            run.outcome,
            words.ending(run),
            run.reason,
            next_step,
            summary.concerns(run),
            run.verified,
        ),
        run.stopped_by_budget,
        (run.iterations, (ended - run.started_at).total_seconds() if ended else None),
        (run.reported_usd, run.estimated_usd, run.cost_source, run.max_cost_usd),
        run.unconfirmed_usd,
        [
            (*row[1:7], row.provider or provider_of(row.model), row.plan_usd)
            for row in model_rows(run)
        ],
        [
            (
                (step.depth, step.kind, step.title, step.failed, step.notes),
                ((step.start_ns - start_ns) // 1000, (step.end_ns - start_ns) // 1000),
                (step.spend_usd, step.cost_source),
            )
            for step in steps
        ],
        all_steps - len(steps),
    )


def _job(summary: Summary, run: RunRecord) -> tuple[object, ...]:
    """Return whether a run's job did not complete, the runs before and after it, and its total."""
    later = summary.resumed_by.get(run.run_id)
    last = summary.last_of_job(run.run_id) or run
    total = words.job(last) if last.resumes else ""
    return last.outcome in NOT_COMPLETED, run.resumes, later.run_id if later else "", total


def _why(run: RunRecord, trace: Trace, is_whole: bool) -> tuple[object, ...]:
    """Return a run's causes, its kinds of token, what was not shown, and its context's bars."""
    if not trace.spans:
        return (), kinds(run.usd_by_token_kind, run.spend_usd), (), ()
    why = Explanation(run, trace)
    causes, gaps = (why.causes(), why.gaps()) if is_whole else ([], [])
    return causes, why.kinds(), gaps, _context(why.calls)


def _context(calls: list[CallFacts]) -> list[tuple[int, int, int, str]]:
    """Return the bars of the chart of prompt sizes, one for each request, with its number.

    If there are too many requests, a bar stands for several, and shows a cache miss among them or
    else the largest.
    """
    followed = [(number, call) for number, call in enumerate(calls, 1) if call.conversation]
    size = math.ceil(len(followed) / _MOST_CONTEXT_BARS) or 1
    shown = (
        max(
            followed[place : place + size],
            key=lambda each: (bool(each[1].miss), each[1].tokens.prompt),
        )
        for place in range(0, len(followed), size)
    )
    return [
        (number, call.tokens.prompt, call.tokens.cache_read, "miss" if call.miss else call.subagent)
        for number, call in shown
    ]


def _shown(steps: list[Step]) -> list[Step]:
    """Return the steps that fit a waterfall: iterations before calls, and costly before cheap."""
    if len(steps) <= _MOST_STEPS:
        return steps
    kept = heapq.nsmallest(
        _MOST_STEPS, range(len(steps)), lambda place: (steps[place].depth, -steps[place].spend_usd)
    )
    return [steps[place] for place in sorted(kept)]
