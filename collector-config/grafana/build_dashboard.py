"""Writes dashboards/fullsend.json. Run it after a change here; a test compares the two."""

from __future__ import annotations

from itertools import count
from pathlib import Path
from typing import TypeVar

from grafana_foundation_sdk.builders import bargauge, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.builders.common import StackingConfig, VizLegendOptions
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Panel = TypeVar("Panel", stat.Panel, bargauge.Panel, timeseries.Panel, table.Panel)
AnyPanel = stat.Panel | bargauge.Panel | timeseries.Panel | table.Panel
USD, SHARE, COUNT = "currencyUSD", "percentunit", "none"
OUTPUT = Path(__file__).parent / "dashboards" / "fullsend.json"
RUN = "trace_id, run_id"
DATASOURCE = common.DataSourceRef("prometheus", "${datasource}")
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
    running = arrived(metric, 'span=~"progress|budget_warning"')
    upstream = arrived(metric, 'span="agent", source="upstream"')
    best = first_of(
        *roots(metric, by),
        f"max by ({RUN}, {by}) ({ours} or on ({RUN}, iteration) {running})",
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


def copied(vector: str, label: str) -> str:
    """Copy a label to `name`, as a bar's display name cannot depend on a dashboard's variable."""
    return f'label_join({vector}, "name", "", "{label}")'


ENDED = f"max by ({RUN}) ({arrived('fullsend_end_time_seconds')})"
OVER_BUDGET = f"{finished()} and on ({RUN}) {arrived('fullsend_over_budget_usd')}"
COST_UNKNOWN = arrived("fullsend_spend_usd", 'cost_source="unknown"')
SHARED_STOPS = f"max by ({RUN}, budget) ({arrived('fullsend_shared_budget_stop_usd')})"
# A live run sends a `progress` span at least once a minute.
LIVE = (
    f"max by ({RUN}, agent, work_item) "
    '(last_over_time(fullsend_spend_usd{span="progress"}[3m]))\n'
    f'unless on ({RUN}) last_over_time(fullsend_end_time_seconds{{span="run"}}[10m])\n'
    f"and on ({RUN}) last_over_time(fullsend_end_time_seconds[3m]) > time() - 180"
)


def query(expr: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id("A").expr(expr).instant()


def panel(kind: Panel, title: str, about: str, target: prometheus.Dataquery, unit: str) -> Panel:
    colors = dashboard.FieldColor().mode(models.FieldColorModeId.PALETTE_CLASSIC)
    kind.title(title).description(about).datasource(DATASOURCE).with_target(target)
    if unit != USD:  # For dollars Grafana chooses the decimals, so a small amount is not $0.00.
        kind.decimals(0 if unit == COUNT else 1)
    return kind.unit(unit).min(0).color_scheme(colors)


def figure(title: str, about: str, expr: str, unit: str) -> stat.Panel:
    plain = stat.Panel().color_mode(common.BigValueColorMode.NONE)
    return panel(plain.graph_mode(common.BigValueGraphMode.NONE), title, about, query(expr), unit)


def bars(title: str, about: str, expr: str, label: str, unit: str) -> bargauge.Panel:
    target = query(f"sort_desc(topk(20, {expr}))").legend_format("{{" + label + "}}")
    gauge = bargauge.Panel().orientation(common.VizOrientation.HORIZONTAL)
    # Without a display name, Grafana leaves a lone bar unnamed.
    gauge.display_mode(common.BarGaugeDisplayMode.BASIC).display_name(
        f"${{__field.labels.{label}}}"
    )
    return panel(gauge, title, about, target, unit)


def colored(kind: Panel, steps: dict[float, str]) -> Panel:
    """Make the panel green, and give it each step's color from that value up."""
    levels = [models.Threshold(None, "green")]
    levels += [models.Threshold(value, color) for value, color in steps.items()]
    thresholds = dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(levels)
    colors = dashboard.FieldColor().mode(models.FieldColorModeId.THRESHOLDS)
    return kind.thresholds(thresholds).color_scheme(colors)


def spend_over_time() -> timeseries.Panel:
    in_bar = f"{ENDED} >= time() < time() + $__interval_ms / 1000"
    target = query(f"sum by (agent) ({spend()}\nand on ({RUN}) {in_bar})").range()
    graph = (
        timeseries.Panel()
        .draw_style(common.GraphDrawStyle.BARS)
        .bar_alignment(common.BarAlignment.AFTER)
        .fill_opacity(80)
        .show_points(common.VisibilityMode.NEVER)
        .stacking(StackingConfig().mode(common.StackingMode.NORMAL))
        .legend(VizLegendOptions().show_legend(True))
        .max_data_points(30)
        .interval("1m")
    )
    about = "A run's whole spend stands where its latest span ended."
    return panel(graph, "Spend over time", about, target.legend_format("{{agent}}"), USD)


def runs_table(title: str, about: str, runs: str, *columns: str) -> table.Panel:
    link = models.DashboardLink(
        "Open the trace", url="${trace_url:raw}${__value.raw}", target_blank=True
    )
    order = "run_id", "agent", "work_item", *columns, "Value", "trace_id"
    layout = {
        "excludeByName": {"Time": True},
        "indexByName": {name: index for index, name in enumerate(order)},
        "renameByName": {"Value": "spend"},
    }
    rows = (
        table.Panel()
        # As strings, or an id of digits alone would be shown as dollars.
        .override_by_field_type("string", [models.DynamicConfigValue("unit", "string")])
        .override_by_name("trace_id", [models.DynamicConfigValue("links", [link])])
        .with_transformation(models.DataTransformerConfig("organize", options=layout))
    )
    target = query(f"sort_desc(topk(20, {runs}))").format(PromQueryFormat.TABLE)
    return panel(rows, title, about, target, USD)


def budget_fullness() -> bargauge.Panel:
    reading = f"{RUN}, iteration, account_id"
    taken, resets, used = (
        arrived(f"fullsend_shared_budget_{name}")
        for name in ("read_time_seconds", "reset_time_seconds", "used_ratio")
    )
    latest = (
        f"max by (budget, per) ({used}\nand on ({reading}) topk by (account_id) (1, {taken})\n"
        f"unless on (account_id) (0 < {resets} <= ${{__to:date:seconds}}))"
    )
    fullness = bars(
        "How full each shared budget is",
        "The 20 fullest accounts of the current windows, as their latest runs in this range "
        "saw them.",
        f'label_join({latest}, "account", " ", "budget", "per")',
        "account",
        SHARE,
    )
    return colored(fullness.max(1), {0.8: "orange", 1: "red"})


def needs_action() -> list[AnyPanel]:
    alerts = bars(
        "Alerts firing",
        "The runbook says what to do about each.",
        'count by (alertname) (ALERTS{alertstate="firing", alertname=~"Fullsend.+"})',
        "alertname",
        COUNT,
    )
    stopped = bars(
        "Runs stopped by a shared budget",
        "Refused before they started, or stopped on the way.",
        named(f"count by (budget) {in_range(SHARED_STOPS)}", "budget", "(store unreachable)"),
        "budget",
        COUNT,
    )
    return [
        colored(alerts.no_value("None"), {1: "red"}),
        budget_fullness(),
        colored(stopped.no_value("None"), {1: "orange"}),
    ]


def rows() -> list[tuple[int, list[AnyPanel]]]:
    """Each row's height and panels."""
    unknown_runs = f"{finished('cost_source')} and on ({RUN}, cost_source) {COST_UNKNOWN}"
    now: list[AnyPanel] = [
        bars("Spend now", "In the last 5 minutes.", "agent:fullsend_spend_usd:5m", "agent", USD),
        runs_table("Live runs", "To end one, see fullsend-otel stop.", LIVE),
    ]
    totals: list[AnyPanel] = [
        figure("Known spend", "Reported plus estimated.", f"sum({spend()})", USD),
        figure(
            "Share estimated",
            "The part of the spend that was priced from tokens, not reported.",
            f"(sum({per_run('fullsend_estimated_usd')}) or vector(0))\n/ (sum({spend()}) > 0)",
            SHARE,
        ),
        figure(
            "Runs of unknown cost",
            "Finished runs whose spend is missing from the totals, in whole or in part.",
            f"count({unknown_runs}) or vector(0)",
            COUNT,
        ),
        figure(
            "Over-budget rate",
            "The share of finished runs whose cap suppressed a retry.",
            f"(count({OVER_BUDGET}) or vector(0))\n/ count({finished()})",
            SHARE,
        ),
    ]
    breakdowns: list[AnyPanel] = [
        bars(
            f"Spend by {title}",
            "The 20 largest.",
            named(copied(f"sum by ({label}) ({spend(label)})", label), "name", when_missing),
            "name",
            USD,
        )
        for title, label, when_missing in (
            ("agent", "agent", "unknown"),
            ("label", "${label}", "(none)"),
            ("outcome", "outcome", "unfinished"),
        )
    ]
    costliest = runs_table(
        "Costliest runs",
        "Where the cost source is unknown, the run spent more than is shown.",
        f"{spend('agent, work_item, outcome, cost_source')} > 0",
        *("outcome", "cost_source"),
    )
    over_budget = bars(
        "Over-budget rate by agent",
        "Only agents that had a run over budget.",
        f"count by (agent) ({OVER_BUDGET})\n/ count by (agent) ({finished()})",
        "agent",
        SHARE,
    )
    return [
        (8, needs_action()),
        (7, now),
        (4, totals),
        (9, [spend_over_time()]),
        (8, breakdowns),
        (10, [costliest]),
        (7, [over_budget]),
    ]


def render() -> str:
    label = (
        dashboard.QueryVariable("label")
        .label("Label")
        .datasource(DATASOURCE)
        .query("label_names(fullsend_spend_usd)")
        .regex("/^(fullsend_label_.*|work_item|source)$/")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
    )
    source = dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
    trace_url = dashboard.TextBoxVariable("trace_url").label("Trace URL, up to the id")
    trace_url.default_value("http://localhost:16686/trace/")
    board = dashboard.Dashboard("Agent spend").uid("fullsend-spend").time("now-7d", "now")
    board.refresh("1m").variables([source, label, trace_url])
    ids = count(1)
    for height, row in rows():
        for each in row:
            board.with_panel(each.id(next(ids)).height(height).span(24 // len(row)))
    return JSONEncoder(indent=2).encode(board.build()) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(render())
