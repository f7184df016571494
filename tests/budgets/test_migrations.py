"""Stores of every release open whole, and a release refuses a store that is newer than itself."""

import json
import shutil
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from fullsend_otel import Run
from fullsend_otel._budgets import migrations
from fullsend_otel._budgets.database import Database, database_at

from support import RECORDINGS, ROOT, STORED, cli, costing, events
from support.budgets import accounts, define, has, select, spend
from support.postgres import PASSWORD

# 4c60aa5 booked $3 under PR 7 and $2 under PR 8. Then 99bf40a booked $1 under acme/api#7, granted
# it $5, kept $1.50 for a run that showed no cost, and was killed after $0.50 of $2.
FLEET = STORED.with_name("99bf40a")
# f4d09ce booked $3, kept $1.50 for a run that showed no cost, was killed after $0.50, granted $5
# to the web team, and froze the api team.
VERSION_5 = STORED.with_name("f4d09ce")
MONTH = "--at", "2026-12"


def restore(store, sample):
    own_dump = sample / "budgets-postgresql.sql"
    script = (own_dump if store and own_dump.exists() else sample / "budgets.sql").read_text()
    shutil.copy(sample / "budgets.yaml", ".")
    if store:
        script = script.replace("strftime('%s', 'now')", "date_part('epoch', now())")
        script = script.replace(" DOUBLE ", " DOUBLE PRECISION ").replace("%", "%%")
        database_at(store).transact(lambda db: db.exec_driver_sql(script))
        return
    path = Path(
        "budgets.sqlite"
        if sample in (FLEET, VERSION_5)
        else database_at("").name.removeprefix("sqlite:///")
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def by_account(*keys):
    return {
        next(iter(each["per"].values())): tuple(each[key] for key in keys)
        for each in accounts(*MONTH)
    }


def chargeback(*flags):
    return json.loads(cli("report", "--budgets", "budgets.yaml", "--format", "json", *flags).stdout)


def pull_request(repository, number, usd):
    job = {"PR_NUMBER": str(number), "GITHUB_REPOSITORY": repository}
    return cli("run", "--label", "team=other", "--max-cost-usd", 20, *costing(usd), env=job)


def test_a_store_of_version_1_opens_whole(store):
    restore(store, STORED)
    assert has(spent_usd=1.25, reserved_usd=0, runs=2)
    spend(1, max_cost_usd=1, labels={"repo": "api"})
    assert has(spent_usd=2.25, left_usd=7.75, runs=3)
    (group,) = chargeback("--by", "label:repo")["spend_by"]["label:repo"]
    assert group.items() >= {"name": "api", "runs": 3, "spend_usd": 2.25}.items()


def test_a_store_of_version_2_opens_whole(store):
    restore(store, STORED.with_name("budgets-revision-2"))
    assert has(spent_usd=8.5, max_cost_usd=15, runs=1)
    assert [grant["reason"] for grant in accounts()[0]["grants"]] == ["Release week"]
    assert select(store, "SELECT agent, spend_usd FROM fullsend_runs") == [
        {"agent": "review", "spend_usd": 8.5}
    ]
    later = spend(5, max_cost_usd=5, labels={"team": "web"})
    assert "fullsend.shared_budget_warning" not in events(later.run_dir), "it was given before"
    assert has(spent_usd=13.5, runs=2)


def test_a_store_that_both_releases_wrote_has_the_balances_that_the_last_showed(store):
    restore(store, FLEET)
    assert by_account("spent_usd", "carried_usd", "kept_usd", "left_usd", "runs") == {
        "acme/api#7": (4, 3, 0, 11, 2),
        "8": (2, 0, 0, 8, 1),
        "acme/api#9": (0, 0, 1.5, 8.5, 1),
        "acme/api#10": (0.5, 0, 1.5, 8, 1),
        "web": (6.5, 0, 3, 90.5, 5),
    }


def test_a_store_of_version_5_opens_whole(store, collector):
    restore(store, VERSION_5)
    if not store:
        shutil.copytree(VERSION_5 / "runs", "runs")
        assert "booked 1" in cli("send", env=collector.env).stderr
    web, api = accounts("--at", "2027-01")
    figures = [web[key] for key in ("max_cost_usd", "spent_usd", "kept_usd", "left_usd", "runs")]
    assert figures == [105, 3.5, 1.5, 100, 3] and api["frozen"]["reason"] == "A runaway job"
    assert chargeback()["totals"]["spend_usd"] == 3.5
    assert chargeback()["totals"]["plan_usd"] == 0
    assert spend(1, max_cost_usd=1, labels={"team": "web"}).spend_usd == 1


def test_a_command_finishes_a_migration_that_a_run_has_no_time_for(monkeypatch):
    def slow_step(db):
        time.sleep(3)
        ended.set()

    ended = threading.Event()
    define("{name: all, max_cost_usd: 10}")
    monkeypatch.setattr(migrations, "_STEPS", (*migrations._STEPS, slow_step))
    with monkeypatch.context() as patch:
        patch.setattr(Database.transact, "__defaults__", (3, 2.5))
        assert "did not answer in time" in spend(1, max_cost_usd=1).reason
        assert ended.wait(30) and has(runs=0)
    assert spend(1, max_cost_usd=1).spend_usd == 1


def test_runs_that_version_1_booked_are_in_the_chargeback(store):
    restore(store, FLEET)
    report = chargeback("--by", "month,label:team")
    (group,) = report["spend_by"]["month,label:team"]
    assert group.items() >= {"name": "2026-12, web", "runs": 5, "spend_usd": 6.5}.items()
    rebuilt = [run for run in report["runs"] if run["outcome"] == "unknown"]
    assert {run["work_item_id"]: run["spend_usd"] for run in rebuilt} == {"7": 3, "8": 2}


def test_what_a_bare_number_had_booked_counts_once_for_each_repository(store):
    restore(store, FLEET)
    assert "limited to $8.00" in pull_request("acme/api", 8, 1).stderr
    assert "limited to $7.00" in pull_request("acme/api", 8, 1).stderr
    assert "limited to $8.00" in pull_request("acme/web", 8, 1).stderr
    assert "limited to $11.00" in pull_request("acme/api", 7, 1).stderr
    found = by_account("spent_usd", "carried_usd", "runs")
    assert found["acme/api#8"] == (4, 2, 3) and "8" not in found


def test_a_bare_number_that_is_booked_after_the_migration_is_not_carried_over():
    define("{name: pr, per: [work_item], max_cost_usd: 5}")
    spend(1, max_cost_usd=1, work_item_id=7)
    spend(1, max_cost_usd=1, work_item_id="acme/api#7")
    assert [each["spent_usd"] for each in accounts()] == [1, 1]


def test_the_run_directories_of_the_last_release_are_reported_and_booked(collector):
    restore("", FLEET)
    shutil.copytree(FLEET / "runs", "runs")
    report = json.loads(cli("report", "--format", "json").stdout)
    assert report["totals"]["spend_usd"] == 1.5 and report["inner_runs"] == 1
    assert "delivered 4 runs, recovered 1, booked 1" in cli("send", env=collector.env).stderr
    assert by_account("spent_usd", "kept_usd", "runs")["web"] == (6.5, 3, 5)


def test_runs_that_start_together_migrate_once(store):
    restore(store, FLEET)
    with ThreadPoolExecutor(6) as pool:
        done = list(pool.map(lambda _: pull_request("acme/api", 7, 0.5), range(6)))
    assert not any("cannot be used" in each.stderr for each in done)
    admitted = sum(each.returncode == 0 for each in done)
    assert by_account("spent_usd", "carried_usd")["acme/api#7"] == (4 + admitted / 2, 3)


def test_a_migrated_store_has_the_columns_of_a_new_one(store, request):
    def columns(db):
        inspector = sa.inspect(db)
        names = inspector.get_table_names() + inspector.get_view_names()
        return {name: [each["name"] for each in inspector.get_columns(name)] for name in names}

    restore(store, STORED.with_name("budgets-revision-2"))
    new = request.getfixturevalue("postgres").new_database() if store else "sqlite:///new"
    assert accounts() and accounts(env={"FULLSEND_OTEL_STORE": new})
    assert database_at(store).transact(columns) == database_at(new).transact(columns)


def test_a_newer_store_is_refused(store):
    define("{name: all, max_cost_usd: 10}")
    assert has(runs=0)
    newer = "UPDATE fullsend_schema SET version = version + 1"
    database_at(store).transact(lambda db: db.exec_driver_sql(newer))
    assert "newer fullsend-otel" in spend(1).reason


@pytest.mark.parametrize("release", ["4c60aa5", "99bf40a", "f4d09ce"])
def test_an_older_runner_refuses_a_migrated_store(store, release):
    archive = ["git", "archive", release, "fullsend_otel"]
    if (packed := subprocess.run(archive, cwd=ROOT, capture_output=True)).returncode:
        pytest.skip(f"this copy lacks commit {release}; a full git clone has it")
    subprocess.run(["tar", "-x"], input=packed.stdout, check=True)
    restore(store, STORED)
    assert has(spent_usd=1.25)
    done = cli("run", "--label", "repo=api", "touch", "ran", env={"PYTHONPATH": "."})
    assert done.returncode == 124 and "written by a newer fullsend-otel" in done.stderr
    assert not Path("ran").exists() and has(spent_usd=1.25, runs=2)


@pytest.mark.postgres
def test_the_manuals_grant_lets_a_user_create_the_tables(postgres, monkeypatch):
    define("{name: all, max_cost_usd: 10}")
    owner = database_at(url := postgres.new_database())
    owner.transact(lambda db: db.exec_driver_sql(f"CREATE USER fullsend PASSWORD '{PASSWORD}'"))
    monkeypatch.setenv("FULLSEND_OTEL_STORE", url.replace("//test:", "//fullsend:"))
    assert "permission denied for schema public" in spend(1).reason
    manual = (ROOT / "docs/reference/shared-budgets.md").read_text().splitlines()
    (grant,) = (line for line in manual if line.startswith("GRANT "))
    owner.transact(lambda db: db.exec_driver_sql(grant))
    assert spend(1, max_cost_usd=1).spend_usd == 1


def test_earlier_runs_get_their_providers_tokens_and_flags(store):
    restore(store, STORED.with_name("budgets-revision-2"))
    used = {"output_tokens": 70, "cache_creation_input_tokens": 900, "cost_usd": 8.5}

    def give_the_run_a_model(db):
        summary = json.loads(db.scalar(sa.text("SELECT summary FROM fullsend_run_summaries")))
        summary |= {"per_model_usage": {"gpt-5.5": used}, "labels": {"team": "a\0b"}}
        update = "UPDATE fullsend_run_summaries SET summary = :summary, stop_reason = 'max_tokens'"
        db.execute(sa.text(update), {"summary": json.dumps(summary, separators=",:")})
        db.execute(sa.text("UPDATE fullsend_run_models SET model = 'gpt-5.5'"))

    database_at(store).transact(give_the_run_a_model)
    report = chargeback("--by", "provider")
    expected = {"name": "openai", "output_tokens": 70, "cache_write_tokens": 900}
    assert report["spend_by"]["provider"][0].items() >= expected.items()
    assert (report["totals"]["output_tokens"], report["totals"]["stopped_by_budget_runs"]) == (
        70,
        1,
    )
    assert (report["agents"][0]["verified_runs"], report["agents"][0]["unchecked_runs"]) == (0, 1)


def test_a_migrated_store_keeps_what_a_subscription_pays_for_apart(store):
    restore(store, VERSION_5)
    with Run(max_cost_usd=1, labels={"team": "web"}) as run, run.iteration() as iteration:
        first, *rest = (RECORDINGS / "claude/success.jsonl").read_text().splitlines()
        info = {"status": "allowed", "rateLimitType": "five_hour"}
        iteration.feed([first, {"type": "rate_limit_event", "rate_limit_info": info}, *rest])
    assert run.result.spend_usd > 0
    url = store or f"sqlite:///{Path('budgets.sqlite').absolute()}"
    for table in ("fullsend_runs", "fullsend_run_models"):
        (row,) = select(url, f"SELECT sum(plan_usd) AS usd FROM {table}")
        assert row["usd"] == pytest.approx(run.result.spend_usd)
