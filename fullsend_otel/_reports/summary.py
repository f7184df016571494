"""Adds runs up in SQL, and suggests a cap for each agent."""

from __future__ import annotations

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from decimal import ROUND_CEILING, Context
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fullsend_otel._breakdown import TOKEN_KINDS
from fullsend_otel._core.usage import CostSource
from fullsend_otel._reports.explanation import with_the_rest
from fullsend_otel._stores.run_record import RUNNING, SKIPPED, RunRecord, timestamp

# --------------------------------------------------------------------------------------------------
# Adds runs up, in SQL that both SQLite and PostgreSQL take.

# Runs a statement that has `:name` parameters, and gives its rows.
Query = Callable[[str, dict[str, Any]], Iterable[Sequence[Any]]]

NONE = "(none)"
LABEL = "label:"
_COLUMNS = {
    "agent": "r.agent",
    "model": "m.model",
    "provider": "m.provider",
    "work-item": "CASE r.work_item_id WHEN 'unknown' THEN '' ELSE r.work_item_id END",
    "day": "substr(r.started_at, 1, 10)",
    "month": "substr(r.started_at, 1, 7)",
    "outcome": "r.outcome",
}
GROUPINGS = tuple(_COLUMNS)
PERIODS = ("day", "month")
_SUMMED = (
    *("reported_usd", "estimated_usd", "unconfirmed_usd", "plan_usd"),
    *("unknown_cost", "input_tokens", "cache_read_tokens", "output_tokens", "cache_write_tokens"),
)
# So that a run with several of a provider's models counts once.
_BY_PROVIDER = "(SELECT run_id, provider, {} FROM fullsend_run_models GROUP BY 1, 2)".format(
    ", ".join(f"{'max' if each == 'unknown_cost' else 'sum'}({each}) AS {each}" for each in _SUMMED)
)
_OUTER_RUN_IS_HERE = (
    "EXISTS (SELECT 1 FROM fullsend_runs o "
    "WHERE r.outer_run_id <> '' AND o.run_id = r.outer_run_id)"
)
_SPEND = "r.reported_usd + r.estimated_usd"
OLDEST_FIRST = "r.started_at, r.run_id"
COSTLIEST_FIRST = f"{_SPEND} DESC, r.started_at"
URGENT_FIRST = f"r.over_budget DESC, r.needs_attention DESC, {COSTLIEST_FIRST}"


class _ResumeLink(msgspec.Struct, gc=False):
    """The one field of `RunRecord` that names the resumed run. It alone is quick to decode."""

    resumes: str = ""


_decode = msgspec.json.Decoder(RunRecord).decode
_decode_link = msgspec.json.Decoder(_ResumeLink).decode


@dataclass(slots=True)
class Total:
    """The sums of spend and tokens over some runs."""

    runs: int = 0
    reported_usd: float = 0.0
    estimated_usd: float = 0.0
    unconfirmed_usd: float = 0.0
    # The part of the spend that subscriptions have paid for.
    plan_usd: float = 0.0
    # These may have spent more than was reported or estimated.
    unknown_cost_runs: int = 0
    input_tokens: int = 0
    cache_read_tokens: int = 0
    output_tokens: int = 0
    cache_write_tokens: int = 0
    stopped_by_budget_runs: int = 0

    @classmethod
    def of(cls, run: RunRecord) -> Total:
        """Return one run's spend as a total, without its tokens."""
        return cls(
            runs=1,
            reported_usd=run.reported_usd,
            estimated_usd=run.estimated_usd,
            unconfirmed_usd=run.unconfirmed_usd,
            plan_usd=run.plan_usd,
            unknown_cost_runs=int(run.cost_source == "unknown"),
        )

    @property
    def spend_usd(self) -> float:
        """The reported and the estimated spend together."""
        return self.reported_usd + self.estimated_usd

    @property
    def cost_source(self) -> CostSource:
        """How well the spend is known, which is as well as its least certain part."""
        if self.unknown_cost_runs:
            return "unknown"
        return "estimated" if self.estimated_usd else "reported"

    @property
    def cache_read_share(self) -> float | None:
        """The fraction of the input that was read from the cache, or None with no input."""
        return self.cache_read_tokens / self.input_tokens if self.input_tokens else None

    def __add__(self, other: Total) -> Total:
        return Total(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))


class ListedRun(NamedTuple):
    """One run as a report lists it."""

    summary: RunRecord
    # The JSON that `summary` was read from, which can have more keys.
    metrics: str
    # Its directory, or None if the run came from the budget store.
    path: Path | None


class Selection(NamedTuple):
    """The filters that choose which runs a report covers."""

    since: datetime | None = None
    until: datetime | None = None
    stopped_by_budget: bool = False


class AgentCauses(NamedTuple):
    """One agent's cache misses, and its spend by kind of token."""

    agent: str
    cache_misses: int
    cache_miss_usd: float
    by_token_kind: dict[str, float]


@dataclass
class Summary:
    """The totals of the selected runs, and the queries that a report makes about them."""

    query: Query
    selection: Selection
    # Each grouping that the user asked for, as its keys.
    by: Sequence[tuple[str, ...]]
    has_directories: bool = True
    unreadable_folders: int = 0

    def __post_init__(self) -> None:
        self.outcomes: dict[str, Total] = {}
        self.needing_attention = 0
        self.costliest_run_usd = 0.0
        self.stopped_by_budget_usd = 0.0
        days: list[str] = []
        columns = "r.outcome, min(r.started_at), max(r.started_at), sum(r.needs_attention), "
        columns += f"max({_SPEND}), "
        columns += f"sum(CASE WHEN r.stopped_by_budget = 1 THEN {_SPEND} ELSE 0 END), {_sums('r')}"
        rows = self._select(columns, f"GROUP BY 1 ORDER BY sum({_SPEND}) DESC, 1")
        for outcome, first, last, attention, most_usd, stopped_usd, *sums in rows:
            self.outcomes[outcome] = _total(*sums)
            self.needing_attention += int(attention)
            self.costliest_run_usd = max(self.costliest_run_usd, most_usd)
            self.stopped_by_budget_usd += stopped_usd
            days += first[:10], last[:10]
        self.total = sum(self.outcomes.values(), Total())
        # The first and the last, or only one if they are the same.
        self.days = sorted({min(days), max(days)}) if days else []

    @cached_property
    def inner_runs(self) -> int:
        """How many runs are left out because the spend of another run includes theirs."""
        ((count,),) = self._select("count(*)", inner=True)
        return int(count)

    def missing_labels(self) -> list[str]:
        """Return the labels to group by that no run has, which are likely to be misspelt."""
        wanted = {key[len(LABEL) :] for keys in self.by for key in keys if key.startswith(LABEL)}
        sql = "SELECT 1 FROM fullsend_run_labels WHERE label = :label LIMIT 1"
        return [label for label in sorted(wanted) if not list(self.query(sql, {"label": label}))]

    def groups(self, keys: Sequence[str], most: int = 0) -> Iterator[tuple[Sequence[str], Total]]:
        """Yield each group's names, one for each key, and its total.

        They come in order of time, if that is a key, and then costliest first. If there are more
        than `most`, the last one stands for all the rest.
        """
        groups = self._groups(keys)
        yield from islice(groups, most - 1 if most else None)
        if last := next(groups, None):
            names, total = last
            count = 1
            for _, other in groups:
                count += 1
                total += other
            if count > 1:
                names = [f"({count:,} others)", *("" for _ in keys[1:])]
            yield names, total

    def causes(self) -> list[AgentCauses]:
        """Return where each agent's money went, by most lost to cache misses and then by spend."""
        summed = "r.cache_misses", "r.cache_miss_usd", _SPEND, *(f"r.{k}_usd" for k in TOKEN_KINDS)
        columns = ", ".join(["r.agent", *(f"sum({each})" for each in summed)])
        rows = self._select(columns, "GROUP BY 1 ORDER BY 3 DESC, 4 DESC, 1")
        return [
            AgentCauses(agent or NONE, int(misses), miss_usd, with_the_rest(amounts, spend_usd))
            for agent, misses, miss_usd, spend_usd, *amounts in rows
        ]

    @cached_property
    def resumed_jobs(self) -> list[RunRecord]:
        """The last run of each job that took several, costliest first."""
        superseded = {run.resumes for run in self._resuming}
        last = (run for run in self._resuming if run.run_id not in superseded)
        return sorted(last, key=lambda run: -run.job_spend_usd)

    def spends(self) -> Iterator[Sequence[Any]]:
        """Yield a row for each job that did some work and has ended.

        A row is its agent, outcome, verified flag, spend and unknown-cost flag. A run and those
        that resume it are one job.
        """
        ended = f"AND r.iterations > 0 AND r.outcome NOT IN ('{RUNNING}', '{SKIPPED}')"
        parts = {run_id for run in self._resuming for run_id in (run.run_id, run.resumes)}
        for run in self.resumed_jobs:
            if run.outcome != RUNNING:
                yield (
                    run.agent,
                    run.outcome,
                    run.verified,
                    run.job_spend_usd,
                    run.job_spend_is_floor,
                )
        columns = f"r.run_id, r.agent, r.outcome, r.verified, {_SPEND}, r.unknown_cost"
        yield from (row[1:] for row in self._select(columns, ended) if row[0] not in parts)

    @cached_property
    def _resuming(self) -> list[RunRecord]:
        """The runs that resume another. No column tells, so that field of each summary is read."""
        rows = self._select("r.summary")
        return [_decode(summary) for (summary,) in rows if _decode_link(summary).resumes]

    def runs(self, order: str, most: int = 0, attention: bool = False) -> Iterator[ListedRun]:
        """Yield the runs in `order`, which is SQL such as `OLDEST_FIRST`.

        `most` limits their number, unless it is 0. `attention` picks only those that need it.
        """
        path = "r.path" if self.has_directories else "NULL"
        rest = f"ORDER BY {order}"
        if attention:
            rest = f"AND r.needs_attention = 1 {rest}"
        if most:
            rest += f" LIMIT {most}"
        rows = self._select(f"r.outcome, r.stop_reason, r.summary, {path}", rest)
        for outcome, stop_reason, metrics, directory in rows:
            run = _decode(metrics)
            if run.outcome == RUNNING and outcome != RUNNING:
                # Only the store's view knows that it has died.
                run.outcome, run.stop_reason = outcome, stop_reason
                metrics = msgspec.json.encode(run).decode()
            run.outcome = outcome
            yield ListedRun(run, metrics, Path(os.fsdecode(directory)) if directory else None)

    def _groups(self, keys: Sequence[str]) -> Iterator[tuple[Sequence[str], Total]]:
        # A run that used several models is in the group of each, with that model's share.
        summed = "m" if {"model", "provider"} & set(keys) else "r"
        shares = "fullsend_run_models" if "model" in keys else _BY_PROVIDER
        joins = f" JOIN {shares} m ON m.run_id = r.run_id" if summed == "m" else ""
        names, labels = [], {}
        for place, key in enumerate(keys):
            if key.startswith(LABEL):
                alias = f"l{place}"
                labels[alias] = key.removeprefix(LABEL)
                joins += f" LEFT JOIN fullsend_run_labels {alias}"
                joins += f" ON {alias}.run_id = r.run_id AND {alias}.label = :{alias}"
            names.append(_COLUMNS.get(key) or f"coalesce(l{place}.value, '')")
        places = [str(place + 1) for place in range(len(keys))]
        order = [place for place, key in zip(places, keys, strict=True) if key in PERIODS]
        order += [f"sum({summed}.reported_usd + {summed}.estimated_usd) DESC", *places]
        columns = ", ".join([*names, _sums(summed)])
        rest = f"GROUP BY {', '.join(places)} ORDER BY {', '.join(order)}"
        for row in self._select(columns, rest, joins, labels):
            yield [name or NONE for name in row[: len(keys)]], _total(*row[len(keys) :])

    def _select(
        self,
        columns: str,
        rest: str = "",
        joins: str = "",
        values: dict[str, str] | None = None,
        inner: bool = False,
    ) -> Iterable[Sequence[Any]]:
        """Query the selected runs, as `r`. `rest` is the SQL that follows the conditions.

        Runs that count as part of an outer run are left out or, with `inner`, are the only ones.
        """
        values = dict(values or {})
        conditions = [_OUTER_RUN_IS_HERE if inner else f"NOT {_OUTER_RUN_IS_HERE}"]
        since, until, stopped_by_budget = self.selection
        if stopped_by_budget:
            conditions.append("r.stopped_by_budget = 1")
        for name, sign, moment in (("since", ">=", since), ("until", "<", until)):
            if moment:
                values[name] = timestamp(moment)
                conditions.append(f"r.started_at {sign} :{name}")
        where = " AND ".join(conditions)
        sql = f"SELECT {columns} FROM fullsend_runs r{joins} WHERE {where} {rest}"
        return self.query(sql, values)


def _sums(table: str) -> str:
    """Return the SQL of the columns that `_total` reads."""
    summed = *(f"{table}.{column}" for column in _SUMMED), "r.stopped_by_budget"
    return ", ".join(["count(*)", *(f"sum({column})" for column in summed)])


def _total(
    runs: int, reported: float, estimated: float, unconfirmed: float, plan: float, *counts: float
) -> Total:
    """Return a total from the columns of `_sums`."""
    return Total(runs, reported, estimated, unconfirmed, plan, *map(int, counts))


# --------------------------------------------------------------------------------------------------
# What a run of each agent usually costs, and the cap that follows from it.

LEAST_COMPLETED_RUNS = 10
HEADROOM = 0.2


@dataclass
class AgentCosts:
    """What one agent's runs cost, and the cap that is suggested for it.

    Its fields are keys of the JSON report. An amount that cannot be told is None.
    """

    agent: str
    ended_runs: int
    verified_runs: int
    # They are complete, but nothing checked their work.
    unchecked_runs: int
    # Each of these two amounts is a lower bound if the count before it is not 0.
    unknown_cost_runs: int
    usd_per_verified_run: float | None
    incomplete_unknown_cost_runs: int
    incomplete_usd: float | None
    # The rest comes from the runs whose cost is known.
    median_usd: float | None = None
    p95_usd: float | None = None
    suggested_max_cost_usd: float | None = None
    would_save_usd: float | None = None
    would_cut_verified_runs: int | None = None
    would_cut_unchecked_runs: int | None = None
    no_suggestion_because: str | None = None


@dataclass
class _Spends:
    """The spend of each of some runs, with exact amounts apart from lower bounds."""

    known: list[float] = field(default_factory=list)
    lower_bounds: list[float] = field(default_factory=list)

    @property
    def amounts(self) -> list[float]:
        """The spend of every run, exact or not."""
        return self.known + self.lower_bounds

    def __add__(self, other: _Spends) -> _Spends:
        return _Spends(self.known + other.known, self.lower_bounds + other.lower_bounds)


def agent_costs(summary: Summary) -> list[AgentCosts]:
    """Return each agent's costs and suggested cap, with the costliest agent first."""
    verified: dict[str, _Spends] = defaultdict(_Spends)
    unchecked: dict[str, _Spends] = defaultdict(_Spends)
    incomplete: dict[str, _Spends] = defaultdict(_Spends)
    for agent, outcome, is_verified, usd, unknown_cost in summary.spends():
        if is_verified:
            spends = verified[agent]
        elif outcome == "complete":
            spends = unchecked[agent]
        else:
            spends = incomplete[agent]
        if unknown_cost:
            spends.lower_bounds.append(usd)
        else:
            spends.known.append(usd)
    spend = {
        agent: math.fsum((verified[agent] + unchecked[agent] + incomplete[agent]).amounts)
        for agent in {*verified, *unchecked, *incomplete}
    }
    return [
        _costs(agent or NONE, verified[agent], unchecked[agent], incomplete[agent])
        for agent in sorted(spend, key=lambda agent: (-spend[agent], agent))
    ]


def _costs(agent: str, verified: _Spends, unchecked: _Spends, incomplete: _Spends) -> AgentCosts:
    completed = verified + unchecked
    every = completed + incomplete
    tries = verified + incomplete
    tries_usd = math.fsum(tries.amounts)
    incomplete_usd = math.fsum(incomplete.amounts)
    # A lower bound of $0 tells nothing, so such an amount is None.
    usd_per_verified_run = None
    if verified.amounts and (tries_usd or not tries.lower_bounds):
        usd_per_verified_run = tries_usd / len(verified.amounts)
    costs = AgentCosts(
        agent=agent,
        ended_runs=len(every.amounts),
        verified_runs=len(verified.amounts),
        unchecked_runs=len(unchecked.amounts),
        unknown_cost_runs=len(every.lower_bounds),
        usd_per_verified_run=usd_per_verified_run,
        incomplete_unknown_cost_runs=len(incomplete.lower_bounds),
        incomplete_usd=incomplete_usd if incomplete_usd or not incomplete.lower_bounds else None,
    )
    if every.known:
        costs.median_usd = statistics.median(every.known)
        costs.p95_usd = _p95(every.known)
    if len(completed.known) < LEAST_COMPLETED_RUNS:
        costs.no_suggestion_because = "too few runs"
    elif not (usual := _p95(completed.known)):
        costs.no_suggestion_because = "no spend"  # and a cap of 0 would mean no cap
    else:
        cap = costs.suggested_max_cost_usd = _round_up(usual * (1 + HEADROOM))
        costs.would_save_usd = math.fsum(each - cap for each in every.amounts if each > cap)
        costs.would_cut_verified_runs = sum(each > cap for each in verified.amounts)
        costs.would_cut_unchecked_runs = sum(each > cap for each in unchecked.amounts)
    return costs


def _p95(amounts: list[float]) -> float:
    """Return the 95th percentile by nearest rank, so that it is what a real run cost."""
    return sorted(amounts)[math.ceil(len(amounts) * 95 / 100) - 1]


def _round_up(usd: float) -> float:
    """Round up to two digits and to whole cents, as a person would write a cap."""
    cents = max(1, math.ceil(round(usd * 100, 6)))
    return float(Context(2, ROUND_CEILING).create_decimal(cents)) / 100
