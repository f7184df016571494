"""The report as lines and tables of text, and as Markdown."""

from __future__ import annotations

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from fullsend_otel._core.text import plural, spend_range
from fullsend_otel._reports import words
from fullsend_otel._reports.explanation import KINDS
from fullsend_otel._reports.savings import (
    HEADROOM,
    LEAST_COMPLETED_RUNS,
    SAVINGS,
    Advice,
    AgentCosts,
)
from fullsend_otel._reports.summary import COSTLIEST_FIRST, PERIODS, Summary
from fullsend_otel._reports.words import NOTHING, Money, lower_bound_if, visible

# --------------------------------------------------------------------------------------------------
# The report as lines and tables of plain text, for the terminal, Markdown and the page.

_MOST_GROUPS = 50
_MOST_PERIODS = 2000
_MOST_COSTLIEST = 5
_MOST_CONCERNS = 20
_MOST_SAVINGS = 10
SAVINGS_NOTE = (
    "Each amount is the most that the change could have saved. Amounts that overlap may count the "
    "same dollars, so do not add them up."
)
# These columns are aligned to the right.
FIGURES = frozenset(
    {"Runs", "Spend", "Reported", "Estimated", "Unknown", "Cap", "Time", "Input tokens"}
    | {"From cache", "Verified", "Median", "95th percentile"}
    | {"Per verified run", "Jobs not completed"}
    | {"Up to", "Share", "Current cap", "Suggested cap", "95th percentile completed"}
    | {"Would have saved", "Completed runs cut short", "Not checked"}
    | {"Cache misses", "Lost to misses", *(kind.capitalize() for kind in KINDS.values())}
    | {"Limit", "Spent", "Reserved", "Left", "Unconfirmed", "A minute"}
)


@dataclass
class Section:
    """One table of plain text, with a title above it and perhaps a note below."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str = ""


def headlines(summary: Summary) -> list[str]:
    """Return the report's opening lines: its period, spend, outcomes and what it left out."""
    lines = [words.period(summary)]
    total = summary.total
    money = Money.of_report(summary)
    if total.runs:
        spend = total_spend(summary)
        if parts := words.parts(total, money):
            spend += f" ({parts})"
        lines.append(f"Spend: {spend}")
        if total.plan_usd:
            lines.append(f"Plans: {words.plan_and_bill(total.plan_usd, total.spend_usd, money)}")
        lines += words.outlook(summary)
        outcomes = (f"{each.runs:,} {name}" for name, each in summary.outcomes.items())
        lines.append(f"Outcomes: {', '.join(outcomes)}")
    if stopped := total.stopped_by_budget_runs:
        spent = money(summary.stopped_by_budget_usd)
        lines.append(f"Stopped by a budget: {plural(stopped, 'run')}, after {spent}")
    return lines + words.left_out(summary)


def total_spend(summary: Summary) -> str:
    """Return the spend of all runs in words, as a range or a lower bound if it is not exact."""
    total = summary.total
    money = Money.of_report(summary)
    if total.unconfirmed_usd:
        return spend_range(money(total.spend_usd), money(total.unconfirmed_usd))
    return money(total.spend_usd, lower_bound_if(total.unknown_cost_runs))


def sections(summary: Summary) -> list[Section]:
    """Return the report's tables in order, without those that have no rows."""
    groups = [spend_by(summary, keys) for keys in summary.by or [("agent",)]]
    others = _cache(summary), _costliest(summary), resumed_jobs(summary), _attention(summary)
    advice = Advice(summary)
    every = *groups, savings(summary, advice), *agent_sections(summary, advice), *others
    return [each for each in every if each.rows]


def spend_by(summary: Summary, keys: Sequence[str]) -> Section:
    """Return the table of spend for one grouping, such as by month and agent."""
    most = _MOST_PERIODS if set(keys) & set(PERIODS) else _MOST_GROUPS
    titles = [words.grouping(key) for key in keys]
    money = Money.of_report(summary)
    columns = [title[0].upper() + title[1:] for title in titles] if len(keys) > 1 else ["Name"]
    columns += ["Runs", "Spend", "Reported", "Estimated", "Unknown"]
    if summary.total.unconfirmed_usd:
        columns.append("Unconfirmed")
    if summary.total.plan_usd:
        columns.append("On a plan")
    rows = []
    for names, total in summary.groups(keys, most):
        row = [
            *names,
            f"{total.runs:,}",
            money(total.spend_usd, lower_bound_if(total.unknown_cost_runs)),
            money.part(total.reported_usd),
            money.part(total.estimated_usd),
            plural(total.unknown_cost_runs, "run") if total.unknown_cost_runs else NOTHING,
        ]
        if summary.total.unconfirmed_usd:
            row.append(money.part(total.unconfirmed_usd))
        if summary.total.plan_usd:
            row.append(money.part(total.plan_usd))
        rows.append(row)
    return Section(f"Spend by {' and '.join(titles)}", columns, rows)


def savings(summary: Summary, advice: Advice) -> Section:
    """Return the table of what could be changed, with the largest saving first."""
    money = Money.of_report(summary)
    rows = []
    for each in advice.savings[:_MOST_SAVINGS]:
        overlap = NOTHING
        if each.overlaps:
            usd, kind = max((round(usd, 9), kind) for kind, usd in each.overlaps.items())
            overlap = f"{SAVINGS[kind][0]} {money(usd)}"
        rows.append(
            [
                each.agent,
                SAVINGS[each.kind][0],
                money(each.usd),
                f"{each.usd / max(each.usd, summary.total.spend_usd):.0%}",
                f"{each.runs:,}",
                each.run_ids[0],
                overlap,
            ]
        )
    return Section(
        "Largest savings",
        ["Agent", "From", "Up to", "Share", "Runs", "Largest in", "Overlaps most"],
        rows,
        f"{SAVINGS_NOTE} {_more(len(advice.savings) - len(rows), 'html and json')}".rstrip(),
    )


def agent_sections(summary: Summary, advice: Advice) -> tuple[Section, ...]:
    """Return the tables by agent: where the money went, what a run costs, and suggested caps."""
    every = advice.costs
    agents = every[:_MOST_GROUPS]
    money = Money.of_report(summary)
    note = _more(len(every) - len(agents), "json and csv")
    causes = _causes(summary, advice.measured)
    return causes, _run_costs(agents, money, note), _suggested_caps(agents, money)


def _run_costs(agents: list[AgentCosts], money: Money, note: str) -> Section:
    any_unchecked = any(each.unchecked_runs for each in agents)
    columns = ["Agent", "Verified"]
    if any_unchecked:
        columns.append("Not checked")
    columns += ["Median", "95th percentile", "Per verified run", "Jobs not completed"]
    rows = []
    for each in agents:
        row = [each.agent, f"{each.verified_runs:,} of {each.ended_runs:,}"]
        if any_unchecked:
            row.append(f"{each.unchecked_runs:,}")
        row += [money(each.median_usd), money(each.p95_usd)]
        if each.verified_runs:
            row.append(money(each.usd_per_verified_run, lower_bound_if(each.unknown_cost_runs)))
        else:
            row.append(NOTHING)
        row.append(money(each.incomplete_usd, lower_bound_if(each.incomplete_unknown_cost_runs)))
        rows.append(row)
    return Section("What a run costs", columns, rows, note)


def _suggested_caps(agents: list[AgentCosts], money: Money) -> Section:
    rows = []
    for each in agents:
        if each.no_suggestion_because:
            continue
        cut = (each.would_cut_verified_runs or 0) + (each.would_cut_unchecked_runs or 0)
        rows.append(
            [
                each.agent,
                money(each.current_max_cost_usd) if each.current_max_cost_usd else "none",
                money(each.suggested_max_cost_usd),
                money(each.completed_p95_usd),
                money(each.would_save_usd) if each.lower_cap_usd else "nothing: not lower",
                f"{cut:,} of {each.verified_runs + each.unchecked_runs:,}",
            ]
        )
    columns = ["Agent", "Current cap", "Suggested cap", "95th percentile completed"]
    return Section(
        "Suggested caps",
        [*columns, "Would have saved", "Completed runs cut short"],
        rows,
        f"Each cap is {HEADROOM:.0%} above the agent's 95th-percentile completed run, rounded up, "
        f"and needs {LEAST_COMPLETED_RUNS} completed runs of known cost. "
        "The savings assume a hard cap.",
    )


def _causes(summary: Summary, measured: set[str]) -> Section:
    every = summary.causes()
    agents = every[:_MOST_GROUPS]
    money = Money.of_report(summary)
    kinds = [kind for kind in KINDS if any(each.by_token_kind.get(kind) for each in agents)]
    columns = ["Agent", "Cache misses", "Lost to misses"]
    columns += [KINDS[kind].capitalize() for kind in kinds]
    rows = []
    if any(kind != "unknown" for kind in kinds):
        for each in agents:
            misses = f"{each.cache_misses:,}" if each.agent in measured else "not measured"
            row = [each.agent, misses, money.part(each.cache_miss_usd)]
            row += [money.part(each.by_token_kind.get(kind, 0)) for kind in kinds]
            rows.append(row)
    note = _more(len(every) - len(agents), "json and csv")
    return Section("Where the money went", columns, rows, note)


def _cache(summary: Summary) -> Section:
    return Section(
        "Input read from the cache",
        ["Agent", "Model", "Input tokens", "From cache"],
        [
            [*names, f"{total.input_tokens:,}", f"{total.cache_read_share:.0%}"]
            for names, total in summary.groups(("agent", "model"), _MOST_GROUPS)
            if total.input_tokens
        ],
    )


def _costliest(summary: Summary) -> Section:
    runs = [run.summary for run in summary.runs(COSTLIEST_FIRST, _MOST_COSTLIEST)]
    money = Money.of_report(summary)
    return Section(
        "Costliest runs",
        ["Run", "Agent", "Work item", "Outcome", "Spend"],
        [
            [
                run.run_id,
                run.agent,
                words.work_item(run),
                words.ending(run),
                money(run.spend_usd, run.cost_source),
            ]
            for run in runs
            if run.spend_usd
        ],
    )


def resumed_jobs(summary: Summary) -> Section:
    """Return the table of jobs that took several runs, each under its last run."""
    jobs = summary.resumed_jobs
    return Section(
        "Resumed jobs, each with all of its runs",
        ["Run", "Agent", "Work item", "Outcome", "Spend"],
        [
            [run.run_id, run.agent, words.work_item(run), words.ending(run), words.job_spend(run)]
            for run in jobs[:_MOST_CONCERNS]
        ],
        _more(len(jobs) - _MOST_CONCERNS, "json and csv"),
    )


def _attention(summary: Summary) -> Section:
    flagged = summary.needing_attention()
    runs = list(islice(flagged, _MOST_CONCERNS))
    money = Money.of_report(summary)
    return Section(
        "Needs attention",
        ["Run", "Agent", "Spend", "Why"],
        [
            [
                run.run_id,
                run.agent,
                money(run.spend_usd, run.cost_source),
                "; ".join(summary.concerns(run).values()),
            ]
            for run in runs
        ],
        _more(sum(1 for _ in flagged), "html, json and csv"),
    )


def _more(count: int, formats: str) -> str:
    """Return a note on the `count` rows that a table leaves out, if it leaves any out."""
    return f"And {count:,} more; the {formats} formats have all." if count > 0 else ""


# --------------------------------------------------------------------------------------------------
# GitHub-flavoured Markdown in which a name can be neither markup, a link nor a mention.

# An underscore inside a word is no emphasis, and `max_cost_usd` should stay easy to search for.
_MARKUP = re.compile(r"[\\`*\[\]~$|]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)


def escape(text: str) -> str:
    """Return `text` as one line that GitHub shows literally."""
    text = _MARKUP.sub(r"\\\g<0>", html.escape(visible(text), quote=False))
    return text.replace("@", "@&#8288;")  # a word joiner, which is not seen


def markdown_table(section: Section) -> str:
    """Return a section as a heading, a table and its note."""
    rule = ["--:" if name in FIGURES else "---" for name in section.columns]
    rows = [[escape(cell) for cell in row] for row in (section.columns, *section.rows)]
    rows.insert(1, rule)
    body = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    note = f"\n{section.note}\n" if section.note else ""
    return f"### {escape(section.title)}\n\n{body}{note}"


def markdown_bullets(lines: list[str]) -> str:
    """Return the lines, escaped, as a bulleted list."""
    return "".join(f"- {escape(line)}\n" for line in lines)


def render_markdown(summary: Summary) -> str:
    """Return the whole report as Markdown."""
    parts = [
        "## Agent spend\n",
        markdown_bullets(headlines(summary)),
        *map(markdown_table, sections(summary)),
    ]
    return "\n".join(parts)
