"""Spend over time, in as many bars as a chart can hold."""

from __future__ import annotations

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from fullsend_otel._reports.runs import RunMetrics
from fullsend_otel._reports.summary import Total, total_of

_MOST_BARS = 92
_A_MONDAY = datetime(1970, 1, 5, tzinfo=UTC)
_PERIODS = {"hour": timedelta(hours=1), "day": timedelta(days=1), "week": timedelta(weeks=1)}


@dataclass
class Chart:
    period: str
    bars: list[tuple[str, Total]]
    # The axis's marks, from 0 to the top.
    marks: list[float]


def spend_over_time(runs: list[RunMetrics]) -> Chart | None:
    """`runs` are oldest first."""
    if not runs:
        return None
    first, last = runs[0].started_at, runs[-1].started_at
    period, length = _period(last - first)
    begin = first - (first - _A_MONDAY) % min(length, _PERIODS["week"])
    totals = [Total() for _ in range((last - begin) // length + 1)]
    for run in runs:
        totals[(run.started_at - begin) // length].add(total_of(run))
    form = "%b %d %H:00" if period == "hour" else "%b %d" if period == "day" else "%Y-%m-%d"
    return Chart(
        period,
        [(f"{begin + place * length:{form}}", total) for place, total in enumerate(totals)],
        _marks(max(total.spend_usd for total in totals)),
    )


def _period(span: timedelta) -> tuple[str, timedelta]:
    for name, length in _PERIODS.items():
        if span / length < (36 if name == "hour" else _MOST_BARS):
            return name, length
    weeks = math.ceil(span / _PERIODS["week"] / (_MOST_BARS - 1))
    return f"{weeks} weeks", timedelta(weeks=weeks)


def _marks(highest: float) -> list[float]:
    least_step = max(highest, 0.004) / 4
    size = 10.0 ** math.floor(math.log10(least_step))
    step = next(size * times for times in (1, 2, 5, 10, 20) if size * times >= least_step)
    return [step * place for place in range(max(1, math.ceil(highest / step)) + 1)]
