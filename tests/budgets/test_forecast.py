"""An account's forecast, from its own days, and the warning that it will run out."""

import json
import time
from datetime import datetime

import pytest

from fullsend_otel._budgets import migrations
from fullsend_otel._budgets.database import database_at

from support import cli, events
from support.budgets import accounts, define, spend

WARNING = "fullsend.shared_budget_will_run_out"
MONTHLY = "{name: monthly, per: [team], window: month, max_cost_usd: 100}"


@pytest.fixture
def spend_at(monkeypatch):
    """Sets the clock, and makes a run of that cost."""
    clock = time.time

    def spend_at(moment, usd, team="web"):
        ahead = datetime.fromisoformat(moment).timestamp() - clock()
        monkeypatch.setattr(time, "time", lambda: clock() + ahead)
        monkeypatch.setattr(time, "time_ns", lambda: int(time.time() * 1e9))
        return spend(usd, max_cost_usd=50, max_iterations=1, labels={"team": team})

    return spend_at


def told(result):
    return WARNING in events(result.run_dir)


def test_it_is_told_once_in_each_window_and_only_after_a_week(store, spend_at, caplog):
    define(MONTHLY)
    assert not any(told(spend_at(f"2026-06-{day:02}T12:00Z", 5)) for day in range(1, 8))
    assert (accounts()[0]["forecast_usd"], accounts()[0]["runs_out_at"]) == (None, None)
    assert told(spend_at("2026-06-08T12:00Z", 5))
    assert "(team=web) is on course to run out at 2026-06-2" in caplog.text
    (account,) = accounts()
    assert account["forecast_usd"] == pytest.approx(40 + 22.5 * 5, abs=0.01)
    assert account["runs_out_at"].startswith("2026-06-20T12:00")
    assert not told(spend_at("2026-06-09T12:00Z", 5))
    assert not told(spend_at("2026-06-09T13:00Z", 5, team="api"))
    for day in range(10, 31, 2):
        assert not told(spend_at(f"2026-06-{day}T12:00Z", 5))
    define(MONTHLY.replace("100", "50"))
    assert told(spend_at("2026-07-01T12:00Z", 1))


def test_quiet_weekends_in_the_files_zone_keep_an_account_within_its_budget(spend_at):
    define(MONTHLY, settings="timezone: Pacific/Auckland")
    for day in (1, 2, 3, 4, 5, 8, 9, 10, 11, 12):
        assert not told(spend_at(f"2026-06-{day:02}T09:00+12:00", 4))
    spend_at("2026-06-14T09:00+12:00", 0)
    (account,) = accounts()
    assert (account["forecast_usd"], account["runs_out_at"]) == (pytest.approx(22 * 4), None)


def test_the_table_and_the_report_have_it_in_the_files_zone(spend_at):
    define(MONTHLY.replace("month,", "week,"), settings="timezone: Asia/Tokyo")
    now = time.time()
    for days_ago in range(9, 0, -1):
        spend_at(datetime.fromtimestamp(now - days_ago * 86400).isoformat(), 3)
    spend_at(datetime.fromtimestamp(now).isoformat(), 3)
    table = cli("budgets").stdout
    assert "Forecast" in table and "on course" not in table
    report = json.loads(cli("report", "--budgets=budgets.yaml", "--format=json").stdout)
    assert report["timezone"] == "Asia/Tokyo"


def test_a_migrated_store_has_a_forecast_from_its_earlier_runs(store, spend_at):
    define(MONTHLY)
    for day in range(1, 10):
        spend_at(f"2026-06-{day:02}T12:00Z", 2)

    def migrate_again(db):
        db.exec_driver_sql("DROP TABLE fullsend_daily_spend")
        db.exec_driver_sql("ALTER TABLE fullsend_accounts DROP COLUMN forecast_told_by")
        migrations._9_daily_spend(db)

    database_at(store).transact(migrate_again)
    assert accounts()[0]["forecast_usd"] == pytest.approx(61, abs=0.01)
