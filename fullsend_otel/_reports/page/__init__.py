"""The report as one HTML file that loads nothing. Only its run table needs JavaScript."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

import jinja2

from fullsend_otel._core.text import dollars, plural
from fullsend_otel._core.version import VERSION
from fullsend_otel._reports import tree, words
from fullsend_otel._reports.page.over_time import spend_over_time
from fullsend_otel._reports.page.waterfall import waterfall
from fullsend_otel._reports.runs import LoadedRun
from fullsend_otel._reports.summary import Summary, concerns

_BREAKDOWNS = ("agent", "model", "work-item", "outcome")
_MOST_GROUPS = 6
# The waterfalls share this many rows, so that the file stays small enough to send.
_STEP_ROWS = 100_000


def render(summary: Summary, runs: Iterable[LoadedRun]) -> str:
    """`runs` are the summary's. Reading their traces is the slow part, so the caller may watch."""
    template, style, script = (
        (files(__name__) / name).read_text("utf-8")
        for name in ("report.html", "report.css", "report.js")
    )
    most_steps = max(20, min(500, _STEP_ROWS // max(1, len(summary.runs))))
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(template).render(
        summary=summary,
        chart=spend_over_time(summary.metrics),
        breakdowns={
            words.grouping(by): summary.groups(by, _MOST_GROUPS)
            for by in (*summary.by, *_BREAKDOWNS)
            if by != "day"
        },
        outcomes=summary.groups("outcome"),
        attention=summary.needing_attention(),
        runs=[_row(run, most_steps) for run in runs],
        words=words,
        concerns=concerns,
        dollars=dollars,
        plural=plural,
        made=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC by fullsend-otel {VERSION}",
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _row(run: LoadedRun, most_steps: int) -> dict[str, Any]:
    metrics, root, visible = run.metrics, run.timeline(), words.visible
    unknown = metrics.cost_source == "unknown" and not metrics.spend_usd
    return {
        "id": metrics.run_id,
        "outcome": metrics.outcome,
        "attention": bool(concerns(metrics)),
        # For each column, its text and what it sorts by.
        "cells": [
            [words.started(metrics), metrics.started_at.timestamp()],
            [visible(metrics.agent)],
            [visible(metrics.work_item_id)],
            [visible(metrics.model)],
            [visible(words.ending(metrics))],
            [f"{metrics.iterations:,}", metrics.iterations],
            [words.duration(metrics.elapsed_seconds), metrics.elapsed_seconds],
            [
                words.spend(metrics.spend_usd, metrics.cost_source),
                -1 if unknown else metrics.spend_usd,
            ],
            [words.part(metrics.max_cost_usd), metrics.max_cost_usd],
        ],
        "facts": [(name, visible(value)) for name, value in tree.describe(metrics)],
        "waterfall": root and waterfall(root, metrics, most_steps),
    }
