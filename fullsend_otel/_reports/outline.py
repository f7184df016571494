"""The report as lines and tables of plain text, for the terminal, Markdown and the page."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fullsend_otel._core.text import plural, spend_range
from fullsend_otel._reports import words
from fullsend_otel._reports.caps import HEADROOM, LEAST_COMPLETED_RUNS, agent_costs
from fullsend_otel._reports.explanation import KINDS
from fullsend_otel._reports.summary import COSTLIEST_FIRST, PERIODS, URGENT_FIRST, Summary
from fullsend_otel._reports.words import NOTHING, Money, floor_if
from fullsend_otel._stores.run_rows import concerns

_MOST_GROUPS, _MOST_PERIODS, _MOST_COSTLIEST, _MOST_CONCERNS = 50, 2000, 5, 20
# These columns are aligned to the right.
FIGURES = frozenset(
    {"Runs", "Spend", "Reported", "Estimated", "Unknown", "Cap", "Time", "Input tokens"}
    | {"From cache", "Verified", "Median", "95th percentile"}
    | {"Per verified run", "Jobs not completed"}
    | {"max_cost_usd", "Would have saved", "Completed runs cut short", "Not checked"}
    | {"Cache misses", "Lost to misses", *(kind.capitalize() for kind in KINDS.values())}
    | {"Limit", "Spent", "Reserved", "Left", "Unconfirmed", "A minute"}
)


@dataclass
class Section:
    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str = ""


def headlines(summary: Summary) -> list[str]:
    lines, total, money = [words.period(summary)], summary.total, Money.of_report(summary)
    if total.runs:
        parts, outcomes = words.parts(total, money), summary.outcomes.items()
        lines.append(f"Spend: {total_spend(summary)}" + (parts and f" ({parts})"))
        lines.append("Outcomes: " + ", ".join(f"{each.runs:,} {name}" for name, each in outcomes))
    if stopped := total.stopped_by_budget_runs:
        spent = money(summary.stopped_by_budget_usd)
        lines.append(f"Stopped by a budget: {plural(stopped, 'run')}, after {spent}")
    return lines + words.left_out(summary)


def total_spend(summary: Summary) -> str:
    total, money = summary.total, Money.of_report(summary)
    if total.unconfirmed_usd:
        return spend_range(money(total.spend_usd), money(total.unconfirmed_usd))
    return money(total.spend_usd, floor_if(total.unknown_cost_runs))


def sections(summary: Summary) -> list[Section]:
    groups = [spend_by(summary, keys) for keys in summary.by or [("agent",)]]
    others = _cache(summary), _costliest(summary), resumed_jobs(summary), _attention(summary)
    return [each for each in (*groups, *agent_sections(summary), *others) if each.rows]


def spend_by(summary: Summary, keys: Sequence[str]) -> Section:
    most = _MOST_PERIODS if set(keys) & set(PERIODS) else _MOST_GROUPS
    groups, titles = list(summary.groups(keys, most)), list(map(words.grouping, keys))
    money = Money.of_report(summary)
    columns = [title[0].upper() + title[1:] for title in titles] if keys[1:] else ["Name"]
    any_unconfirmed = bool(summary.total.unconfirmed_usd)
    return Section(
        f"Spend by {' and '.join(titles)}",
        [
            *columns,
            "Runs",
            "Spend",
            "Reported",
            "Estimated",
            "Unknown",
            *["Unconfirmed"] * any_unconfirmed,
        ],
        [
            [
                *names,
                f"{total.runs:,}",
                money(total.spend_usd, floor_if(total.unknown_cost_runs)),
                money.part(total.reported_usd),
                money.part(total.estimated_usd),
                plural(total.unknown_cost_runs, "run") if total.unknown_cost_runs else NOTHING,
                *[money.part(total.unconfirmed_usd)] * any_unconfirmed,
            ]
            for names, total in groups
        ],
    )


def agent_sections(summary: Summary) -> tuple[Section, ...]:
    every = agent_costs(summary)
    agents = every[:_MOST_GROUPS]
    money = Money.of_report(summary)
    any_unchecked = any(each.unchecked_runs for each in agents)
    costs = Section(
        "What a run costs",
        [
            *("Agent", "Verified", *["Not checked"] * any_unchecked),
            *("Median", "95th percentile", "Per verified run", "Jobs not completed"),
        ],
        [
            [
                each.agent,
                f"{each.verified_runs:,} of {each.ended_runs:,}",
                *[f"{each.unchecked_runs:,}"] * any_unchecked,
                money(each.median_usd),
                money(each.p95_usd),
                money(each.usd_per_verified_run, floor_if(each.unknown_cost_runs))
                if each.verified_runs
                else NOTHING,
                money(each.incomplete_usd, floor_if(each.incomplete_unknown_cost_runs)),
            ]
            for each in agents
        ],
        _more(len(every) - len(agents), "json and csv"),
    )
    caps = Section(
        "Suggested caps",
        ["Agent", "max_cost_usd", "Would have saved", "Completed runs cut short"],
        [
            [each.agent, each.no_suggestion_because, NOTHING, NOTHING]
            if each.no_suggestion_because
            else [
                each.agent,
                money(each.suggested_max_cost_usd),
                money(each.would_save_usd),
                f"{(each.would_cut_verified_runs or 0) + (each.would_cut_unchecked_runs or 0):,} "
                f"of {each.verified_runs + each.unchecked_runs:,}",
            ]
            for each in agents
        ],
        f"Each cap is {HEADROOM:.0%} above the agent's 95th-percentile completed run, and needs "
        f"{LEAST_COMPLETED_RUNS} completed runs of known cost. The savings assume a hard cap.",
    )
    return _causes(summary), costs, caps


def _causes(summary: Summary) -> Section:
    every, money = summary.causes(), Money.of_report(summary)
    agents, any_misses = every[:_MOST_GROUPS], any(each.cache_misses for each in every)
    kinds = [kind for kind in KINDS if any(each.by_token_kind.get(kind) for each in agents)]
    return Section(
        "Where the money went",
        [
            "Agent",
            *("Cache misses", "Lost to misses") * any_misses,
            *(KINDS[kind].capitalize() for kind in kinds),
        ],
        [
            [
                each.agent,
                *(f"{each.cache_misses:,}" if each.cache_misses else "-",) * any_misses,
                *(money.part(each.cache_miss_usd),) * any_misses,
                *(money.part(each.by_token_kind.get(kind, 0)) for kind in kinds),
            ]
            for each in agents
            if set(kinds) - {"unknown"}
        ],
        _more(len(every) - len(agents), "json and csv"),
    )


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
    runs = [run.summary for run in summary.runs(URGENT_FIRST, _MOST_CONCERNS, attention=True)]
    money = Money.of_report(summary)
    return Section(
        "Needs attention",
        ["Run", "Agent", "Spend", "Why"],
        [
            [
                run.run_id,
                run.agent,
                money(run.spend_usd, run.cost_source),
                "; ".join(concerns(run).values()),
            ]
            for run in runs
        ],
        _more(summary.needing_attention - len(runs), "html, json and csv"),
    )


def _more(count: int, formats: str) -> str:
    return f"And {count:,} more; the {formats} formats have all." if count > 0 else ""
