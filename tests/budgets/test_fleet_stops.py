"""`ps`, `stop` and `freeze` through the store, from a home that has none of the runs."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest

from support import COMMAND, cli, metrics, run_dirs, wait_for
from support.budgets import accounts, define, running, select, spend

WEB, API = {"team": "web"}, {"team": "api"}


@pytest.fixture
def elsewhere(store, monkeypatch):
    monkeypatch.setenv("FULLSEND_OTEL_STORE", store or f"sqlite:///{Path('b.sqlite').absolute()}")
    define("{name: monthly, per: [team], window: month, max_cost_usd: 100}")
    env = {"XDG_STATE_HOME": str(Path("other").absolute()), "GITHUB_ACTOR": "on-call"}

    def command(*arguments, status=0):
        done = cli(*arguments, env=env)
        assert done.returncode == status, done.stderr
        return done

    return command


def test_an_idle_run_is_seen_and_stopped(elsewhere):
    def listed():
        return json.loads(elsewhere("ps", "--format=json").stdout)

    flags = "--label=team=web", "--soft-cap", "--max-iterations=2"
    with running(*flags, before=2, env={"CI_JOB_URL": "https://ci.test/1"}) as process:
        (run,) = wait_for(lambda: [each for each in listed() if each["spend_usd"] == 2])
        assert (run["job_url"], run["max_cost_usd"]) == ("https://ci.test/1", 10)
        elsewhere("stop", run["run_id"], "--reason=it loops")
        assert process.wait() == 124
    assert metrics()["reason"] == "on-call stopped the run: it loops"
    assert listed() == []
    assert (accounts()[0]["spent_usd"], accounts()[0]["reserved_usd"]) == (2, 0)


def test_a_freeze_stops_one_account_and_refuses_it_until_it_is_lifted(elsewhere):
    with running("--label=team=web", before=2) as process:
        elsewhere("freeze", "monthly", "team=web", "--reason=a runaway")
        refused = spend(1, labels=WEB, max_cost_usd=1)
        assert spend(1, labels=API, max_cost_usd=1).iterations == 1
        assert process.wait() == 124
    why = "on-call froze shared budget monthly (team=web): a runaway"
    assert metrics(run_dirs()[0]).items() >= {"stop_reason": "stopped", "reason": why}.items()
    assert (refused.stop_reason, refused.iterations) == ("shared_budget", 0)
    assert refused.reason == f"not started, because {why}"
    assert "grant" not in refused.next_step
    table = elsewhere("budgets").stdout
    assert "monthly (team=web) is frozen by on-call" in table and table.count("frozen") == 2

    elsewhere("freeze", "monthly", "team=web", "--lift", "--reason=mended")
    assert spend(1, labels=WEB, max_cost_usd=1).iterations == 1
    assert [account["frozen"] for account in accounts()] == [None, None]
    kept = select(os.environ["FULLSEND_OTEL_STORE"], "SELECT * FROM fullsend_orders")
    assert [(row["lifted_by"], row["lifted_reason"]) for row in kept] == [("on-call", "mended")]


def test_a_whole_budget_is_frozen_for_accounts_that_are_new_too(elsewhere):
    elsewhere("freeze", "monthly", "--reason=audit")
    assert accounts()[0]["frozen"]["reason"] == "audit"
    assert spend(1, labels=API).iterations == 0
    lifting = elsewhere("freeze", "monthly", "team=api", "--lift", "--reason=x", status=2)
    assert "has no freeze of its own" in lifting.stderr
    inside = [*COMMAND, "freeze", "monthly", "--lift", "--reason=x", "--budgets=budgets.yaml"]
    done = cli("run", *inside, env={"FULLSEND_OTEL_BUDGETS": ""})
    assert "freeze is for a person" in done.stderr
    assert spend(1, labels=API).iterations == 0


def test_the_advised_grants_let_the_run_in_beside_a_live_one(elsewhere):
    def limit(usd, runs):
        define(f"{{name: a, max_cost_usd: {usd}}}", f"{{name: b, max_runs: {runs}}}")

    limit(500, 9)
    with running("--max-cost-usd=50", before=6):
        wait_for(lambda: accounts()[0]["spent_usd"] == 6)
        limit(1, 1)
        advice = spend(5, max_cost_usd=5).next_step
        for command in re.findall("fullsend-otel ([^&]*)", advice):
            elsewhere(*shlex.split(command))
        admitted = spend(5, max_cost_usd=5)
    assert (admitted.spend_usd, admitted.stop_reason) == (5, "max_cost_usd")


def test_a_run_that_never_started_is_not_told_to_resume(elsewhere):
    elsewhere("freeze", "monthly", "--reason=audit")
    done = elsewhere("run", "--label=team=web", "--max-cost-usd=1", "--", "true", status=124)
    assert "on-call froze" in done.stderr and "resume" not in done.stderr
