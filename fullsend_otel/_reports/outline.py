"""The report as lines and tables of plain text, for the terminal and for Markdown."""

from __future__ import annotations

from dataclasses import dataclass

from fullsend_otel._core.text import plural
from fullsend_otel._reports import words
from fullsend_otel._reports.summary import Summary, concerns

_MOST_GROUPS, _MOST_COSTLIEST, _MOST_CONCERNS = 50, 5, 20
FIGURES = frozenset({"Runs", "Spend", "Reported", "Estimated", "Unknown", "Cap", "Time"})


@dataclass
class Section:
    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str = ""


def headlines(summary: Summary) -> list[str]:
    lines = [words.period(summary)]
    if summary.metrics:
        parts = words.parts(summary.total)
        lines.append(f"Spend: {words.total_spend(summary.total)}" + (parts and f" ({parts})"))
        outcomes = summary.groups("outcome").items()
        lines.append("Outcomes: " + ", ".join(f"{each.runs:,} {name}" for name, each in outcomes))
    return lines + [words.skipped(summary)] * bool(summary.skipped)


def sections(summary: Summary) -> list[Section]:
    groups = [_spend_by(summary, by) for by in summary.by or ["agent"]]
    return [each for each in (*groups, _costliest(summary), _attention(summary)) if each.rows]


def _spend_by(summary: Summary, by: str) -> Section:
    return Section(
        f"Spend by {words.grouping(by)}",
        ["Name", "Runs", "Spend", "Reported", "Estimated", "Unknown"],
        [
            [
                name,
                f"{total.runs:,}",
                words.total_spend(total),
                words.part(total.reported_usd),
                words.part(total.estimated_usd),
                plural(total.unknown_cost_runs, "run")
                if total.unknown_cost_runs
                else words.NOTHING,
            ]
            for name, total in summary.groups(by, _MOST_GROUPS).items()
        ],
    )


def _costliest(summary: Summary) -> Section:
    return Section(
        "Costliest runs",
        ["Run", "Agent", "Work item", "Outcome", "Spend"],
        [
            [
                run.run_id,
                run.agent,
                run.work_item_id,
                words.ending(run),
                words.spend(run.spend_usd, run.cost_source),
            ]
            for run in summary.costliest(_MOST_COSTLIEST)
        ],
    )


def _attention(summary: Summary) -> Section:
    runs = summary.needing_attention()
    more = len(runs) - _MOST_CONCERNS
    return Section(
        "Needs attention",
        ["Run", "Agent", "Spend", "Why"],
        [
            [
                run.run_id,
                run.agent,
                words.spend(run.spend_usd, run.cost_source),
                "; ".join(concerns(run).values()),
            ]
            for run in runs[:_MOST_CONCERNS]
        ],
        f"And {more:,} more; the html, json and csv formats have all." if more > 0 else "",
    )
