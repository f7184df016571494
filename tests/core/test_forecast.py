"""The forecast of a window's spend."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from fullsend_otel._core.forecast import forecast

# June 2026 begins on a Monday, and has 22 weekdays.
NOW = datetime(2026, 6, 10, 12, tzinfo=UTC)
JULY = datetime(2026, 7, 1, tzinfo=UTC)


def days(count, usd=lambda day: 10, before=date(2026, 6, 10)):
    return {(day := before - timedelta(back + 1)): usd(day) for back in range(count)}


def test_steady_spend_goes_on_and_the_limit_is_met_within_a_day():
    assert forecast(days(9), NOW, JULY, 95) == (pytest.approx(300), None)
    assert forecast(days(9), NOW, JULY, 95, 300).runs_out_at is None
    assert forecast(days(9), NOW, JULY, 95, 202.5).runs_out_at == datetime(
        2026, 6, 21, 6, tzinfo=UTC
    )
    assert forecast(days(9), NOW, JULY, 95, 90).runs_out_at == NOW


@pytest.mark.parametrize(("weekend", "usd"), [((5, 6), 220), ((4, 5), 220), ((6,), 260)])
def test_the_quiet_days_of_a_week_stay_quiet(weekend, usd):
    spend = days(9, lambda day: 0 if day.weekday() in weekend else 10)
    assert forecast(spend, NOW, JULY, sum(spend.values()) + 5).usd == pytest.approx(usd)


def test_nothing_runs_out_on_a_quiet_day():
    spend = days(9, lambda day: 10 if day.weekday() < 5 else 0)
    assert forecast(spend, NOW, JULY, 75, 105).runs_out_at == datetime(2026, 6, 15, 12, tzinfo=UTC)


def test_only_the_four_weeks_before_today_count():
    spend = days(60, lambda day: 1000) | days(28) | {NOW.date(): 500}
    assert forecast(spend, NOW, JULY, 0).usd == pytest.approx(205)


@pytest.mark.parametrize(
    "spend", [{}, days(6), days(20, lambda day: 0), {date(2026, 6, 1): 9, date(2026, 6, 9): 9}]
)
def test_too_little_data_gives_none(spend):
    assert forecast(spend, NOW, JULY, 50, 10) is None


def test_a_day_on_which_the_clocks_change_is_one_day():
    berlin = ZoneInfo("Europe/Berlin")
    now, april = datetime(2026, 3, 28, tzinfo=berlin), datetime(2026, 4, 1, tzinfo=berlin)
    ahead = forecast(days(7, before=now.date()), now, april.astimezone(UTC), 0, 25)
    assert ahead == (pytest.approx(40), datetime(2026, 3, 30, 12, tzinfo=berlin))
