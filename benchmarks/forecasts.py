"""Tries the forecast on made-up months, and the suggested cap on real runs.

python benchmarks/forecasts.py [RUNS.csv], where the file has the columns `solved` and `cost_usd`.
"""

import csv
import random
import statistics
import sys
from datetime import UTC, date, datetime, timedelta

from fullsend_otel._core.forecast import forecast
from fullsend_otel._reports.savings import suggested_cap

TRIALS = 1000
# How many runs a day has, on average.
MONTHS = {
    "steady": lambda day, chance: 20,
    "weekday-only": lambda day, chance: 20 if day.weekday() < 5 else 0,
    "bursty": lambda day, chance: 80 if chance.random() < 0.1 else 20,
    "very bursty": lambda day, chance: 200 if chance.random() < 0.1 else 20,
}


def forecast_error(runs_on, days_before, chance):
    """Return how far off a forecast at noon on the 10th is, as a share of the month's spend."""
    first = date(2026, chance.randint(1, 11), 1)
    end = first.replace(month=first.month + 1)
    now = datetime(2026, first.month, 10, 12, tzinfo=UTC)
    by_day, so_far, whole = {}, 0.0, 0.0
    for offset in range(-days_before, (end - first).days):
        day = first + timedelta(offset)
        rate, hour = runs_on(day, chance) / 24, 0.0
        while rate and (hour := hour + chance.expovariate(rate)) < 24:
            usd = chance.lognormvariate(-1, 0.8)
            is_past = (day, hour) < (now.date(), now.hour)
            if is_past:
                by_day[day] = by_day.get(day, 0.0) + usd
            if day >= first:
                whole += usd
                so_far += usd if is_past else 0.0
    ends_at = datetime(end.year, end.month, 1, tzinfo=UTC)
    return abs(forecast(by_day, now, ends_at, so_far).usd / whole - 1)


def try_cap(runs, learnt_from, chance):
    """Learn a cap from some solved runs. Return the share that it saves and cuts of the others."""
    runs = chance.sample(runs, len(runs))
    solved_at = [place for place, (solved, _) in enumerate(runs) if solved][:learnt_from]
    cap = suggested_cap([runs[place][1] for place in solved_at])
    rest = runs[solved_at[-1] + 1 :]
    saved = sum(max(0.0, usd - cap) for _, usd in rest) / sum(usd for _, usd in rest)
    return saved, statistics.mean(usd > cap for solved, usd in rest if solved)


def spread(shares):
    return (
        f"median {statistics.median(shares):.1%}, p90 {statistics.quantiles(shares, n=10)[-1]:.1%}"
    )


def main():
    chance = random.Random(1)
    for name, runs_on in MONTHS.items():
        for days_before in (0, 28):
            errors = [forecast_error(runs_on, days_before, chance) for _ in range(TRIALS)]
            print(f"{name}, with {days_before} days before the month: {spread(errors)}")
    for path in sys.argv[1:]:
        with open(path) as file:
            runs = [(row["solved"] == "1", float(row["cost_usd"])) for row in csv.DictReader(file)]
        for learnt_from in (10, 30, 100):
            saved, cut = zip(
                *(try_cap(runs, learnt_from, chance) for _ in range(TRIALS)), strict=True
            )
            often = statistics.mean(share > 0.1 for share in cut)
            print(
                f"a cap from {learnt_from} solved runs saves {spread(saved)}; cuts {spread(cut)}; "
                f"over a tenth in {often:.1%} of draws"
            )


if __name__ == "__main__":
    main()
