"""What `report` says of weeks, zones, the month's end and savings."""

import json
from datetime import UTC, date, datetime, timedelta

import pytest

from fullsend_otel import Run

from support import cli, python
from support.conversation import Conversation
from support.fleet import Fleet, resumed_job

MARCH = "2026-03-02T10:00:00Z"


def as_json(*args):
    done = cli("report", "--format=json", *args)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def as_lines(*args):
    return [" ".join(line.split()) for line in cli("report", *args).stdout.splitlines()]


def spend_by(period, *args):
    return {g["name"]: g["spend_usd"] for g in as_json("--by", period, *args)["spend_by"][period]}


def test_periods_and_dates_are_those_of_the_zone():
    fleet = Fleet()
    # In New York, the last second of a Sunday and the first of a Monday, in summer time.
    fleet.add("2026-03-09T03:59:59.999999Z", 1)
    fleet.add("2026-03-09T04:00:00Z", 2)
    fleet.add("2026-03-01T04:30:00Z", 4)
    fleet.add("2025-12-30T12:00:00Z", 8)
    zone = "--timezone=America/New_York"
    assert spend_by("week") == {"2026-W01": 8, "2026-W09": 4, "2026-W11": 3}
    assert spend_by("week", zone) == {"2026-W01": 8, "2026-W09": 4, "2026-W10": 1, "2026-W11": 2}
    assert spend_by("month", zone) == {"2025-12": 8, "2026-02": 4, "2026-03": 3}
    dates = "--since=2026-03-01", "--until=2026-03-09"
    assert spend_by("day", zone, *dates) == {"2026-03-08": 1}
    assert as_lines(zone, *dates)[0] == "1 run, 2026-03-08 (America/New_York)"
    assert spend_by("day", zone, "--since=2026-03-09T04:00Z") == {"2026-03-09": 2}


def test_it_opens_with_the_week_and_the_month_whatever_since_leaves_out():
    fleet = Fleet()
    for day in (date(2026, 5, 13) + timedelta(number) for number in range(49)):
        if day.weekday() < 5:
            fleet.add(f"{day}T09:00:00Z", 14 if day >= date(2026, 6, 3) else 10)
    # Of the 15 weekdays that are left, each costs the mean of 10, 10, 10 and 14.
    expected = [
        "7 days before 2026-06-10: $70.00, against $50.00 in the 7 before (up 40%)",
        "Month so far (2026-06): $90.00; forecast $255.00 by its end",
    ]
    assert as_lines("--until=2026-06-10")[2:4] == expected
    assert as_lines("--until=2026-06-10", "--since=2026-06-08")[2:4] == expected
    assert as_json("--until=2026-06-10")["outlook"]["forecast_usd"] == pytest.approx(255)
    assert as_lines("--until=2026-06-01")[3] == "Month 2026-05: $130.00"
    assert as_lines("--until=2026-05-16")[3].endswith("$30.00; too little data for a forecast")


def test_an_unknown_cost_makes_the_outlook_a_lower_bound():
    fleet = Fleet()
    for days in range(14):
        started = datetime.now(UTC) - timedelta(days, minutes=1)
        fleet.add(started, 1, cost_source="unknown" if days == 3 else "reported")
    week, month = as_lines()[2:4]
    assert week == "Last 7 days: at least $7.00, against $7.00 in the 7 before"
    assert "forecast at least $" in month


def test_savings_are_ranked_with_their_runs_and_overlaps():
    fleet = Fleet()
    small = fleet.add(MARCH, 4, retry_usd=3)
    failed = fleet.add(MARCH, 8, retry_usd=6, outcome="failed")
    missed = fleet.add(MARCH, 8, agent="chat", cache_miss_usd=2)
    savings = as_json()["savings"]
    assert [list(each.values()) for each in savings] == [
        ["retries", "code", 9, 2, [failed, small], {"not_completed": 6}],
        ["not_completed", "code", 8, 1, [failed], {"retries": 6}],
        ["cache_misses", "chat", 2, 1, [missed], {}],
    ]
    assert f"code retries $9.00 45% 2 {failed} runs that never completed $6.00" in as_lines()
    assert "Suggested caps" not in as_lines()


def test_large_tool_results_are_a_saving_and_misses_are_told_from_no_measure():
    with Run("reader") as run, run.iteration() as iteration:
        conversation = Conversation()
        conversation.ask(0, 5000, "a" * 35_000)
        conversation.ask(5000, 10_010, "b" * 3500)
        conversation.ask(15_010, 1010)
        iteration.succeed()
    cli("run", "--name=total", "--", *python("cost(2)"))
    report = as_json()
    (saving,) = report["savings"]
    assert (saving["kind"], saving["usd"]) == ("tool_results", pytest.approx(0.0375 + 0.003))
    measured = {each["agent"]: each["cache_misses_measured"] for each in report["why"]}
    assert measured == {"reader": True, "total": False}
    assert any(line.startswith("total not measured") for line in as_lines())
    assert any(line.startswith("reader 0 - $") for line in as_lines())


@pytest.mark.parametrize(
    ("cap", "saved", "row"),
    [
        (0, 7.6, "code none $2.40 $2.00 $7.60 0 of 30"),
        (12, 7.6, "code $12.00 $2.40 $2.00 $7.60 0 of 30"),
        (2.2, 0, "code $2.20 $2.40 $2.00 nothing: not lower 0 of 30"),
    ],
)
def test_only_a_lower_cap_is_a_saving(cap, saved, row):
    fleet = Fleet()
    for _ in range(30):
        fleet.add(MARCH, 2, max_cost_usd=50)
    fleet.add("2026-03-03T10:00:00Z", 10, outcome="failed", max_cost_usd=cap)
    report = as_json()
    assert report["agents"][0]["would_save_usd"] == pytest.approx(saved)
    from_cap = [each["usd"] for each in report["savings"] if each["kind"] == "lower_cap"]
    assert from_cap == pytest.approx([saved] if saved else [])
    assert row in as_lines()


def test_a_stop_that_was_resumed_needs_no_attention_and_is_no_loss():
    first, second = resumed_job()
    for flags in ([], ["--stopped-by-budget"]):
        report = as_json(*flags)
        assert report["attention"] == []
        assert "not_completed" not in [each["kind"] for each in report["savings"]]
    assert "Needs attention" not in as_lines()
    shown = cli("show", first).stdout
    assert f"$1.00 in all, up to {second}: verified" in shown and "Attention" not in shown


def test_a_job_that_stopped_again_is_one_loss_and_its_last_run_needs_attention():
    fleet = Fleet()
    stopped = {"outcome": "degraded", "over_budget": True}
    first = fleet.add(MARCH, 1, **stopped)
    fleet.add("2026-03-03T10:00:00Z", 0, outcome="failed", iterations=0, resumes=first)
    last = fleet.add("2026-03-04T10:00:00Z", 2, resumes=first, job_spend_usd=3, **stopped)
    report = as_json()
    assert [each["run_id"] for each in report["attention"]] == [last]
    assert report["savings"][0]["usd"] == report["agents"][0]["incomplete_usd"] == 3
    assert report["agents"][0]["ended_runs"] == 1
