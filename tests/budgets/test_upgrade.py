"""Stores of every format open whole, and the first release works beside this one."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fullsend_otel._budgets.database import Database

from support import ROOT, STORED, cli, costing, events, wait_for
from support.budgets import accounts, define, has, running, select, spend

FIRST_RELEASE = "4c60aa5"


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The environment in which the command is the first release's."""
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy lacks commit {FIRST_RELEASE}; a full git clone has it")
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=source, check=True)
    install = "-m pip install --quiet --no-index --no-deps --no-build-isolation --target"
    subprocess.run([sys.executable, *install.split(), site, source], check=True)
    env = {"PYTHONPATH": str(site)}
    assert "No such command" in cli("grant", env=env, cwd=site).stderr
    return env


def restore(store, sample):
    def load(db):
        for statement in (sample / "budgets.sql").read_text().split(";\n")[1:-2]:
            if store:  # The sample is a dump of SQLite.
                statement = statement.replace("strftime('%s', 'now')", "date_part('epoch', now())")
                statement = statement.replace(" DOUBLE ", " DOUBLE PRECISION ")
            db.exec_driver_sql(statement.replace("%", "%%") if store else statement)

    Database(store).transact(load)
    shutil.copy(sample / "budgets.yaml", ".")


def test_a_store_of_the_first_release_opens_whole(store):
    restore(store, STORED)
    assert has(spent_usd=1.25, reserved_usd=0, runs=2)
    spend(1, max_cost_usd=1, labels={"repo": "api"})
    assert has(spent_usd=2.25, left_usd=7.75, runs=3)


def test_a_store_of_revision_2_opens_whole(store):
    restore(store, STORED.with_name("budgets-revision-2"))
    assert has(spent_usd=8.5, max_cost_usd=15, runs=1)
    assert [grant["reason"] for grant in accounts()[0]["grants"]] == ["Release week"]
    assert select(store, "SELECT agent, spend_usd FROM fullsend_runs") == [
        {"agent": "review", "spend_usd": 8.5}
    ]
    later = spend(5, max_cost_usd=5, labels={"team": "web"})
    assert "fullsend.shared_budget_warning" not in events(later.run_dir), "it was given before"
    assert has(spent_usd=13.5, runs=2)


def test_a_later_revision_is_accepted(store):
    define("{name: all, max_cost_usd: 10}")
    assert has(runs=0)
    Database(store).transact(
        lambda db: db.exec_driver_sql("UPDATE fullsend_revision SET revision = 3")
    )
    assert spend(1, max_cost_usd=1).spend_usd == 1


@pytest.mark.parametrize("first", ["released", "current"])
def test_both_releases_share_one_budget(store, released, first):
    define("{name: all, max_cost_usd: 5, max_runs: 9}")
    one, other = (released, {}) if first == "released" else ({}, released)
    assert cli("run", "--max-cost-usd", 2, *costing(1), env=one).returncode == 0
    assert cli("run", "--max-cost-usd", 2, *costing(1), env=other).returncode == 0
    with running("--max-cost-usd", 9, before=1, after=2, env=one) as process:
        wait_for(lambda: has(spent_usd=3, reserved_usd=2, env=other))
        assert cli("run", "true", env=other).returncode == 124
        Path("go").touch()
        assert process.wait() == 0
    assert cli("grant", "all", "--usd", 2, "--reason", "r").returncode == 0
    assert cli("run", "--max-cost-usd", 1, *costing(1), env=released).returncode == 0
    assert has(spent_usd=5, runs=4, left_usd=0, env=released)
    assert has(spent_usd=5, runs=4, left_usd=2)


@pytest.mark.parametrize("killed", ["released", "current"])
def test_each_release_books_a_killed_run_of_the_other(store, released, killed):
    define("{name: all, max_cost_usd: 5}")
    runner, sender = (released, {}) if killed == "released" else ({}, released)
    with running("--max-cost-usd", 4, before=1, env=runner):
        wait_for(lambda: has(spent_usd=1, reserved_usd=3))
    wait_for(lambda: "booked 1" in cli("send", env=sender).stderr)
    assert has(spent_usd=1, reserved_usd=0, runs=1)


def test_what_a_bare_number_had_booked_still_counts(store, released):
    define("{name: pr, per: [work_item], max_cost_usd: 5}")
    job = {"PR_NUMBER": "7", "GITHUB_REPOSITORY": "acme/api"}
    cli("run", "--max-cost-usd", 5, *costing(3), env=job | released)
    assert "held to $2.00" in cli("run", "--max-cost-usd", 5, *costing(1), env=job).stderr
    assert has(per={"work_item": "acme/api#7"}, spent_usd=4, carried_usd=3, runs=2)
    cli("run", "--max-cost-usd", 1, *costing(1), env=job | released)
    assert cli("run", "true", env=job).returncode == 124
