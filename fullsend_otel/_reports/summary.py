"""Adds runs up in SQL, follows resumed jobs, and looks at the latest weeks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import cached_property
from itertools import islice, starmap
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fullsend_otel._breakdown import TOKEN_KINDS
from fullsend_otel._core.forecast import forecast
from fullsend_otel._core.usage import CostSource
from fullsend_otel._reports.explanation import with_the_rest
from fullsend_otel._stores.run_record import RUNNING, RunRecord, concerns, timestamp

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
    "outcome": "r.outcome",
}
# How each kind of period is named, from one of its days. The names sort in order of time.
PERIODS: dict[str, Callable[[date], str]] = {
    "day": date.isoformat,
    "week": lambda day: "{:04}-W{:02}".format(*day.isocalendar()),
    "month": lambda day: day.isoformat()[:7],
}
GROUPINGS = (*_COLUMNS, *PERIODS)
_WEEK = timedelta(weeks=1)
# What still needs attention in a run that another has gone on from.
_LASTING_CONCERNS = ("unknown_cost", "cost_mismatch")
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


class Brief(msgspec.Struct, gc=False):
    """The fields of `RunRecord` that advice needs, which are quick to decode."""

    run_id: str
    started_at: str
    outcome: str
    spend_usd: float
    agent: str = ""
    iterations: int = 0
    verified: bool = False
    max_cost_usd: float = 0.0
    resumes: str = ""
    job_spend_usd: float = 0.0
    job_spend_is_floor: bool = False
    retry_usd: float = 0.0
    cache_miss_usd: float = 0.0
    tool_result_usd: float = 0.0
    followed_usd: float = 0.0


_decode_brief = msgspec.json.Decoder(Brief).decode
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

    def has(self, run: RunRecord) -> bool:
        """Return whether the filters choose `run`."""
        if self.since and run.started_at < self.since:
            return False
        if self.until and run.started_at >= self.until:
            return False
        return run.stopped_by_budget or not self.stopped_by_budget


class Outlook(NamedTuple):
    """The last seven days beside the seven before, and the month with its forecast."""

    week: Total
    week_before: Total
    # Its name, such as 2026-03.
    month: str
    month_so_far: Total
    month_is_over: bool
    forecast_usd: float | None
    # Some run that the forecast comes from has an unknown cost.
    forecast_is_floor: bool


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
    zone: tzinfo = UTC
    now: datetime = field(default_factory=lambda: datetime.now(UTC))

    def __post_init__(self) -> None:
        self.outcomes: dict[str, Total] = {}
        self.costliest_run_usd = 0.0
        self.stopped_by_budget_usd = 0.0
        days: list[str] = []
        columns = "r.outcome, min(r.started_at), max(r.started_at), "
        columns += f"max({_SPEND}), "
        columns += f"sum(CASE WHEN r.stopped_by_budget = 1 THEN {_SPEND} ELSE 0 END), {_sums('r')}"
        rows = self._select(columns, f"GROUP BY 1 ORDER BY sum({_SPEND}) DESC, 1")
        for outcome, first, last, most_usd, stopped_usd, *sums in rows:
            self.outcomes[outcome] = _total(*sums)
            self.costliest_run_usd = max(self.costliest_run_usd, most_usd)
            self.stopped_by_budget_usd += stopped_usd
            days += (
                self.local(datetime.fromisoformat(at)).date().isoformat() for at in (first, last)
            )
        self.total = sum(self.outcomes.values(), Total())
        # The first and the last, or only one if they are the same.
        self.days = sorted({min(days), max(days)}) if days else []

    def local(self, moment: datetime) -> datetime:
        """Return a time in the report's zone, or as it is if that is beyond the calendar."""
        with suppress(OverflowError):
            return moment.astimezone(self.zone)
        return moment

    @property
    def as_of(self) -> datetime:
        """The time from which the outlook looks back and ahead: now, or the report's end."""
        return self.local(min(self.now, self.selection.until or self.now))

    @cached_property
    def outlook(self) -> Outlook | None:
        """The outlook, if there are runs. It reads those before `since` too, so as to be whole."""
        now, until = self.as_of, self.selection.until
        if not self.total.runs or now.year == date.min.year:
            return None
        month = (now - timedelta(microseconds=1)).date().replace(day=1)
        next_month = self._midnight((month + 5 * _WEEK).replace(day=1))
        recent = self.selection._replace(since=self._midnight(now.date() - 5 * _WEEK))
        by_day = {
            date.fromisoformat(day): total for (day,), total in self._groups(("day",), recent)
        }
        so_far = sum((total for day, total in by_day.items() if day >= month), Total())
        spend_by_day = {day: total.spend_usd for day, total in by_day.items()}
        is_over = now >= next_month
        ahead = None if is_over else forecast(spend_by_day, now, next_month, so_far.spend_usd)
        counted_from = min(month, now.date() - 4 * _WEEK)
        return Outlook(
            week=self._between(now - _WEEK, until),
            week_before=self._between(now - 2 * _WEEK, now - _WEEK),
            month=PERIODS["month"](month),
            month_so_far=so_far,
            month_is_over=is_over,
            forecast_usd=ahead.usd if ahead else None,
            forecast_is_floor=any(
                total.unknown_cost_runs for day, total in by_day.items() if day >= counted_from
            ),
        )

    def _between(self, since: datetime, until: datetime | None) -> Total:
        selection = self.selection._replace(since=since, until=until)
        (sums,) = self._select(_sums("r"), selection=selection)
        return _total(*sums) if sums[0] else Total()

    def _midnight(self, day: date) -> datetime:
        return datetime.combine(day, time(), self.zone)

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
        groups = self._groups(keys, self.selection)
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
        resuming = filter(self.selection.has, self.resumed_by.values())
        last = (run for run in resuming if run.run_id not in self.resumed_by)
        return sorted(last, key=lambda run: -run.job_spend_usd)

    @cached_property
    def resumed_by(self) -> dict[str, RunRecord]:
        """The run that went on from each resumed run, even if the filters leave it out.

        No column tells, so that field of each summary is read.
        """
        columns = "r.outcome, r.stop_reason, r.summary"
        rows = self._select(columns, selection=Selection(self.selection.since))
        resuming = (_record(*row)[0] for row in rows if _decode_link(row[-1]).resumes)
        # A run can be resumed again after a try that was refused. The latest counts.
        return {run.resumes: run for run in sorted(resuming, key=lambda run: run.started_at)}

    def last_of_job(self, run_id: str) -> RunRecord | None:
        """Return the last run in the chain that resumed a run, or None if none did."""
        last, seen = None, set()
        while run_id in self.resumed_by and run_id not in seen:
            seen.add(run_id)
            last = self.resumed_by[run_id]
            run_id = last.run_id
        return last

    def concerns(self, run: RunRecord) -> dict[str, str]:
        """Return what needs attention in a run, given what became of its job."""
        return open_concerns(run, is_resumed=run.run_id in self.resumed_by)

    def briefs(self) -> Iterator[Brief]:
        """Yield the figures of each run, in no order."""
        for packed in self._packed_briefs:
            yield from starmap(Brief, msgspec.msgpack.decode(packed))

    @cached_property
    def _packed_briefs(self) -> list[bytes]:
        """The briefs in batches. Packed, they are quick to read again and take little memory."""
        briefs = map(msgspec.structs.astuple, self._read_briefs())
        return list(map(msgspec.msgpack.encode, iter(lambda: list(islice(briefs, 1000)), [])))

    def _read_briefs(self) -> Iterator[Brief]:
        for outcome, verified, unknown_cost, summary in self._select(
            "r.outcome, r.verified, r.unknown_cost, r.summary"
        ):
            run = _decode_brief(summary)
            run.outcome, run.verified = outcome, bool(verified)
            if not run.resumes:
                run.job_spend_usd, run.job_spend_is_floor = run.spend_usd, bool(unknown_cost)
            yield run

    def needing_attention(self) -> Iterator[RunRecord]:
        """Yield the runs that need attention, the most urgent first."""
        flagged = self._listed(f"AND r.needs_attention = 1 ORDER BY {URGENT_FIRST}")
        return (run.summary for run in flagged if self.concerns(run.summary))

    def runs(self, order: str, most: int = 0) -> Iterator[ListedRun]:
        """Yield the runs in `order`, which is SQL such as `OLDEST_FIRST`.

        `most` limits their number, unless it is 0.
        """
        return self._listed(f"ORDER BY {order} LIMIT {most}" if most else f"ORDER BY {order}")

    def _listed(self, rest: str) -> Iterator[ListedRun]:
        path = "r.path" if self.has_directories else "NULL"
        for *row, directory in self._select(f"r.outcome, r.stop_reason, r.summary, {path}", rest):
            yield ListedRun(*_record(*row), Path(os.fsdecode(directory)) if directory else None)

    def _period_column(self, key: str, selection: Selection) -> str:
        """Return SQL that names a run's period by comparing times, as SQLite knows no zones."""
        rows = self._select("DISTINCT substr(r.started_at, 1, 10)", selection=selection)
        utc_days = [date.fromisoformat(day).toordinal() for (day,) in rows]
        # No zone is a whole day from UTC.
        near = {day + shift for day in utc_days for shift in (-1, 0, 1)}
        starts: dict[str, str] = {}
        for ordinal in sorted(near):
            with suppress(OverflowError, ValueError):  # The calendar ends there.
                day = date.fromordinal(ordinal)
                starts.setdefault(PERIODS[key](day), timestamp(self._midnight(day)))
        return _period_case(list(starts.items())) if starts else "r.started_at"

    def _groups(
        self, keys: Sequence[str], selection: Selection
    ) -> Iterator[tuple[Sequence[str], Total]]:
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
                names.append(f"coalesce({alias}.value, '')")
            else:
                names.append(_COLUMNS.get(key) or self._period_column(key, selection))
        places = [str(place + 1) for place in range(len(keys))]
        order = [place for place, key in zip(places, keys, strict=True) if key in PERIODS]
        order += [f"sum({summed}.reported_usd + {summed}.estimated_usd) DESC", *places]
        columns = ", ".join([*names, _sums(summed)])
        rest = f"GROUP BY {', '.join(places)} ORDER BY {', '.join(order)}"
        for row in self._select(columns, rest, joins, labels, selection=selection):
            yield [name or NONE for name in row[: len(keys)]], _total(*row[len(keys) :])

    def _select(
        self,
        columns: str,
        rest: str = "",
        joins: str = "",
        values: dict[str, str] | None = None,
        inner: bool = False,
        selection: Selection | None = None,
    ) -> Iterable[Sequence[Any]]:
        """Query the selected runs, as `r`. `rest` is the SQL that follows the conditions.

        Runs that count as part of an outer run are left out or, with `inner`, are the only ones.
        """
        values = dict(values or {})
        conditions = [_OUTER_RUN_IS_HERE if inner else f"NOT {_OUTER_RUN_IS_HERE}"]
        since, until, stopped_by_budget = selection or self.selection
        if stopped_by_budget:
            conditions.append("r.stopped_by_budget = 1")
        for name, sign, moment in (("since", ">=", since), ("until", "<", until)):
            if moment:
                values[name] = timestamp(moment)
                conditions.append(f"r.started_at {sign} :{name}")
        where = " AND ".join(conditions)
        sql = f"SELECT {columns} FROM fullsend_runs r{joins} WHERE {where} {rest}"
        return self.query(sql, values)


def open_concerns(run: RunRecord, is_resumed: bool) -> dict[str, str]:
    """Return what needs attention in a run. Once it is resumed, its stop has been seen to."""
    found = concerns(run)
    if is_resumed:
        return {kind: found[kind] for kind in _LASTING_CONCERNS if kind in found}
    return found


def _record(outcome: str, stop_reason: str, metrics: str) -> tuple[RunRecord, str]:
    """Return a run's record and its JSON, from those three columns."""
    run = _decode(metrics)
    if run.outcome == RUNNING and outcome != RUNNING:
        # Only the store's view knows that it has died.
        run.outcome, run.stop_reason = outcome, stop_reason
        metrics = msgspec.json.encode(run).decode()
    run.outcome = outcome
    return run, metrics


def _period_case(periods: list[tuple[str, str]]) -> str:
    """Return SQL that finds a run's period by halves, from each one's name and start in order."""
    if len(periods) == 1:
        return f"'{periods[0][0]}'"
    middle = len(periods) // 2
    earlier, later = _period_case(periods[:middle]), _period_case(periods[middle:])
    return f"CASE WHEN r.started_at < '{periods[middle][1]}' THEN {earlier} ELSE {later} END"


def _sums(table: str) -> str:
    """Return the SQL of the columns that `_total` reads."""
    summed = *(f"{table}.{column}" for column in _SUMMED), "r.stopped_by_budget"
    return ", ".join(["count(*)", *(f"sum({column})" for column in summed)])


def _total(
    runs: int, reported: float, estimated: float, unconfirmed: float, plan: float, *counts: float
) -> Total:
    """Return a total from the columns of `_sums`."""
    return Total(runs, reported, estimated, unconfirmed, plan, *map(int, counts))
