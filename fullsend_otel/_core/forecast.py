"""Forecasts spend: each day that is left costs what that day of the week has cost lately."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from typing import NamedTuple

# The report's page has the same method, in outlook.js.
HISTORY_DAYS = 28
LEAST_DAYS = 7
LEAST_DAYS_WITH_SPEND = 3
_DAY = timedelta(days=1)


class Forecast(NamedTuple):
    """What a window will have cost at its end, and when its limit is reached, if before that."""

    usd: float
    runs_out_at: datetime | None


def forecast(
    spend_by_day: Mapping[date, float],
    now: datetime,
    ends_at: datetime,
    spent_usd: float,
    limit_usd: float | None = None,
) -> Forecast | None:
    """Return the forecast for a window that has cost `spent_usd` so far and ends at `ends_at`.

    The days are those of the zone of `now`. `spend_by_day` should reach `HISTORY_DAYS` back, also
    beyond the window's start; a day that it lacks cost nothing. Too little data gives no
    forecast. A limit that is reached already runs out `now`.
    """
    usual = _usual_by_weekday(spend_by_day, now.date())
    if usual is None:
        return None
    usd = spent_usd
    runs_out_at = now if limit_usd is not None and usd >= limit_usd else None
    # In seconds, as a day on which the clocks change is not 24 hours long.
    day, start, end = now.date(), now.timestamp(), ends_at.timestamp()
    while start < end:
        day_start = datetime.combine(day, time(), now.tzinfo).timestamp()
        day_end = datetime.combine(day + _DAY, time(), now.tzinfo).timestamp()
        usd_a_second = usual[day.weekday()] / max(1.0, day_end - day_start)
        more = usd_a_second * (min(day_end, end) - start)
        if limit_usd is not None and not runs_out_at and _passes(usd + more, limit_usd):
            seconds = max(0.0, limit_usd - usd) / usd_a_second
            runs_out_at = datetime.fromtimestamp(round(start + seconds), now.tzinfo)
        usd += more
        day, start = day + _DAY, day_end
    return Forecast(usd, runs_out_at)


def _passes(usd: float, limit_usd: float) -> bool:
    """Return whether `usd` is above the limit by more than the error of adding floats."""
    return usd > limit_usd * (1 + 1e-9)


def _usual_by_weekday(spend_by_day: Mapping[date, float], today: date) -> list[float] | None:
    """Return the mean spend of each day of the week, Monday first, or None from too little data.

    Today is not over, and the days before the first spend say nothing, so neither counts.
    """
    days = [today - back * _DAY for back in range(HISTORY_DAYS, 0, -1)]
    with_spend = [day for day in days if spend_by_day.get(day, 0.0) > 0]
    if len(with_spend) < LEAST_DAYS_WITH_SPEND or (today - with_spend[0]).days < LEAST_DAYS:
        return None
    amounts: list[list[float]] = [[] for _ in range(7)]
    for day in days:
        if day >= with_spend[0]:
            amounts[day.weekday()].append(spend_by_day.get(day, 0.0))
    return [sum(each) / len(each) for each in amounts]
