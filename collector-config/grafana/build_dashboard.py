"""Writes dashboards/fullsend.json. Run it after a change here; a test compares the two."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

OUTPUT = Path(__file__).parent / "dashboards" / "fullsend.json"
RUN = "trace_id, run_id"
DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
# Pinned to the range's end, so that every step of a graph sees the runs that came late.
WINDOW = "[$__range] @ ${__to:date:seconds}"


def arrived(metric: str, selector: str = "") -> str:
    return f"last_over_time({metric}{selector and '{' + selector + '}'}{WINDOW})"


def first_of(*figures: str) -> str:
    return "(\n" + f"\nor on ({RUN})\n".join(figures) + "\n)"


def roots(metric: str, by: str) -> list[str]:
    return [
        f"max by ({RUN}, {by}) ({arrived(metric, selector)})"
        for selector in ('span="run", source="fullsend-otel"', 'span="run", source="upstream"')
    ]


def per_run(metric: str, by: str = "agent") -> str:
    """Each run's best figure, as agent:fullsend_spend_usd:24h in rules.yml chooses it."""
    ours = arrived(metric, 'span="agent", source="fullsend-otel"')
    warnings = arrived(metric, 'span="budget_warning"')
    upstream = arrived(metric, 'span="agent", source="upstream"')
    best = first_of(
        *roots(metric, by),
        f"max by ({RUN}, {by}) ({ours} or on ({RUN}, iteration) {warnings})",
        f"sum by ({RUN}, {by}) (max by ({RUN}, {by}, iteration) ({upstream}))",
    )
    return in_range(best)


def in_range(runs: str) -> str:
    return f"({runs}\nand on ({RUN}) {ENDED} >= ${{__from}} / 1000)"


def spend(by: str = "agent") -> str:
    return per_run("fullsend_spend_usd", by)


def finished(by: str = "agent") -> str:
    return in_range(first_of(*roots("fullsend_spend_usd", by)))


def named(vector: str, label: str, when_missing: str) -> str:
    return f'label_replace({vector}, "{label}", "{when_missing}", "{label}", "")'


ENDED = f"max by ({RUN}) ({arrived('fullsend_end_time_seconds')})"
OVER_BUDGET = f"{finished()} and on ({RUN}) {arrived('fullsend_over_budget_usd')}"
COST_UNKNOWN = arrived("fullsend_spend_usd", 'cost_source="unknown"')
SHARED_STOPS = f"max by ({RUN}, budget) ({arrived('fullsend_shared_budget_stop_usd')})"


def panel(kind: str, title: str, about: str, expr: str, unit: str, **target: Any) -> dict[str, Any]:
    defaults = {"unit": unit, "decimals": 0 if unit == "none" else 2, "min": 0}
    return {
        "type": kind,
        "title": title,
        "description": about,
        "datasource": DATASOURCE,
        "targets": [{"refId": "A", "expr": expr, "instant": True, "range": False, **target}],
        "fieldConfig": {
            "defaults": {**defaults, "color": {"mode": "palette-classic"}},
            "overrides": [],
        },
    }


def stat(title: str, about: str, expr: str, unit: str) -> dict[str, Any]:
    return panel("stat", title, about, expr, unit) | {
        "options": {"colorMode": "none", "graphMode": "none"}
    }


def bars(title: str, about: str, expr: str, label: str, unit: str) -> dict[str, Any]:
    expr = f"sort_desc(topk(20, {expr}))"
    return panel("bargauge", title, about, expr, unit, legendFormat="{{" + label + "}}") | {
        "options": {"orientation": "horizontal", "displayMode": "basic"}
    }


def spend_over_time() -> dict[str, Any]:
    in_bar = f"{ENDED} >= time() < time() + $__interval_ms / 1000"
    graph = panel(
        "timeseries",
        "Spend over time",
        "A run's whole spend stands where its latest span ended.",
        f"sum by (agent) ({spend()}\nand on ({RUN}) {in_bar})",
        "currencyUSD",
        instant=False,
        range=True,
        legendFormat="{{agent}}",
    )
    graph["fieldConfig"]["defaults"]["custom"] = {
        "drawStyle": "bars",
        "barAlignment": 1,
        "fillOpacity": 80,
        "showPoints": "never",
        "stacking": {"mode": "normal", "group": "A"},
    }
    return graph | {"maxDataPoints": 30, "interval": "1m"}


def costliest_runs() -> dict[str, Any]:
    columns = ["run_id", "agent", "work_item", "outcome", "cost_source", "Value", "trace_id"]
    table = panel(
        "table",
        "Costliest runs",
        "Where the cost source is unknown, the run spent more than is shown.",
        f"sort_desc(topk(20, {spend('agent, work_item, outcome, cost_source')} > 0))",
        "currencyUSD",
        format="table",
    )
    link = {"title": "Open the trace", "url": "${trace_url:raw}${__value.raw}", "targetBlank": True}
    table["fieldConfig"]["overrides"] = [
        # As strings, or an id of digits alone would be shown as dollars.
        {
            "matcher": {"id": "byType", "options": "string"},
            "properties": [{"id": "unit", "value": "string"}],
        },
        {
            "matcher": {"id": "byName", "options": "trace_id"},
            "properties": [{"id": "links", "value": [link]}],
        },
    ]
    layout = {
        "excludeByName": {"Time": True},
        "indexByName": {name: index for index, name in enumerate(columns)},
        "renameByName": {"Value": "spend"},
    }
    return table | {"transformations": [{"id": "organize", "options": layout}]}


def budget_fullness() -> dict[str, Any]:
    reading = f"{RUN}, iteration, account_id"
    taken, resets, used = (
        arrived(f"fullsend_shared_budget_{name}")
        for name in ("read_time_seconds", "reset_time_seconds", "used_ratio")
    )
    latest = (
        f"max by (budget, per) ({used}\nand on ({reading}) topk by (account_id) (1, {taken})\n"
        f"unless on (account_id) (0 < {resets} <= ${{__to:date:seconds}}))"
    )
    gauge = bars(
        "How full each shared budget is",
        "The 20 fullest accounts of the current windows, as their latest runs in this range "
        "saw them.",
        f'label_join({latest}, "account", " ", "budget", "per")',
        "account",
        "percentunit",
    )
    gauge["fieldConfig"]["defaults"]["max"] = 1
    return gauge


def rows() -> list[tuple[int, list[dict[str, Any]]]]:
    """Each row's height and panels."""
    usd, share = "currencyUSD", "percentunit"
    unknown_runs = f"{finished('cost_source')} and on ({RUN}, cost_source) {COST_UNKNOWN}"
    totals = [
        stat("Known spend", "Reported plus estimated.", f"sum({spend()})", usd),
        stat(
            "Share estimated",
            "The part of the spend that was priced from tokens, not reported.",
            f"(sum({per_run('fullsend_estimated_usd')}) or vector(0))\n/ (sum({spend()}) > 0)",
            share,
        ),
        stat(
            "Runs of unknown cost",
            "Finished runs whose spend is missing from the totals, in whole or in part.",
            f"count({unknown_runs}) or vector(0)",
            "none",
        ),
        stat(
            "Over-budget rate",
            "The share of finished runs whose cap suppressed a retry.",
            f"(count({OVER_BUDGET}) or vector(0))\n/ count({finished()})",
            share,
        ),
    ]
    breakdowns = [
        bars(
            f"Spend by {title}",
            "The 20 largest.",
            named(f"sum by ({label}) ({spend(label)})", label, when_missing),
            label,
            usd,
        )
        for title, label, when_missing in (
            ("agent", "agent", "unknown"),
            ("label", "${label}", "(none)"),
            ("outcome", "outcome", "unfinished"),
        )
    ]
    stops = [
        bars(
            "Over-budget rate by agent",
            "Only agents that had a run over budget.",
            f"count by (agent) ({OVER_BUDGET})\n/ count by (agent) ({finished()})",
            "agent",
            share,
        ),
        bars(
            "Runs stopped by a shared budget",
            "Refused before they started, or stopped on the way.",
            named(f"count by (budget) {in_range(SHARED_STOPS)}", "budget", "(store unreachable)"),
            "budget",
            "none",
        ),
    ]
    return [
        (4, totals),
        (9, [spend_over_time()]),
        (8, breakdowns),
        (10, [costliest_runs()]),
        (7, stops),
        (8, [budget_fullness()]),
    ]


def dashboard() -> dict[str, Any]:
    panels: list[dict[str, Any]] = []
    y = 0
    for height, row in rows():
        width = 24 // len(row)
        for column, each in enumerate(row):
            place = {"x": column * width, "y": y, "w": width, "h": height}
            panels.append({"id": len(panels) + 1, **each, "gridPos": place})
        y += height
    variables = [
        {"name": "datasource", "label": "Data source", "type": "datasource", "query": "prometheus"},
        {
            "name": "label",
            "label": "Label",
            "type": "query",
            "datasource": DATASOURCE,
            "query": "label_names(fullsend_spend_usd)",
            "regex": "/^(fullsend_label_.*|work_item|source)$/",
            "refresh": 2,
            "sort": 1,
        },
        {
            "name": "trace_url",
            "label": "Trace URL, up to the id",
            "type": "textbox",
            "query": "http://localhost:16686/trace/",
        },
    ]
    return {
        "uid": "fullsend-spend",
        "title": "Agent spend",
        "schemaVersion": 39,
        "time": {"from": "now-7d", "to": "now"},
        "templating": {"list": variables},
        "panels": panels,
    }


def render() -> str:
    return json.dumps(dashboard(), indent=2) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(render())
