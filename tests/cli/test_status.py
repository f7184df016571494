"""`status`, and a person's session under a budget, with a stand-in agent at a real terminal."""

import json
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fullsend_otel import Run

from support import COMMAND, cli, metrics, python
from support.agents import stand_in
from support.budgets import define, spend
from support.model_api import ASK, TEN_CENTS, model_api

ANN = "--budgets", "budgets.yaml", "--label", "user=ann"
DAILY = "{name: daily, per: [user], window: day, max_cost_usd: 20}"
GRANT = "grant daily user=ann --usd 5 --reason x --budgets budgets.yaml"


def status_inside(iteration, *flags):
    done = cli("status", *flags, env=iteration.env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_inside_a_run_it_has_the_cap_the_tightest_budget_and_a_grant_at_once():
    define("{name: all, max_cost_usd: 100}", DAILY)
    under = {"budgets": "budgets.yaml", "labels": {"user": "ann"}}
    spend(2, max_iterations=1, **under)
    with Run(max_cost_usd=5, **under) as run, run.iteration() as iteration:
        iteration.record(cost_usd=1)
        line = status_inside(iteration)
        assert line.startswith(
            "spent $1.00 | $4.00 left of a $5.00 cap | daily (user=ann): $17.00 left of $20.00, "
        )
        assert line.endswith(" 00:00 UTC\n")
        assert cli(*GRANT.split()).returncode == 0
        iteration.record(cost_usd=3.5)
        status = json.loads(status_inside(iteration, "--format=json"))
    assert (status["spend_usd"], status["remaining_usd"]) == (4.5, 0.5)
    assert (status["budget"], status["budget_left_usd"]) == ("daily", 18.5)
    assert status["resets_at"].endswith("T00:00:00Z")
    assert status["warning"] == "90% of the cap is used"


def test_a_run_that_has_ended_gives_no_figures():
    with Run(max_cost_usd=5) as run, run.iteration() as iteration:
        env = iteration.env
    done = cli("status", env=env)
    assert (done.returncode, done.stdout) == (1, "")
    assert "the run has ended" in done.stderr


def test_inside_a_run_it_loads_nothing_heavy():
    with Run() as run, run.iteration() as iteration:
        argv = [sys.executable, "-X", "importtime", *COMMAND[1:], "status"]
        done = subprocess.run(argv, env=os.environ | iteration.env, capture_output=True)
    assert done.stdout.startswith(b"spent ")
    assert not [name for name in (b"msgspec", b"sqlalchemy", b"logging") if name in done.stderr]


def test_outside_a_run_it_has_the_balances_of_the_labels():
    define(DAILY, "{name: pr, per: [work_item], max_cost_usd: 3, optional: true}")
    spend(2, max_iterations=1, budgets="budgets.yaml", labels={"user": "ann"})
    assert cli("status", *ANN).stdout.startswith("daily (user=ann): $18.00 left of $20.00, resets")
    status = json.loads(cli("status", *ANN, "--work-item-id=7", "--format=json").stdout)
    assert (status["budget"], status["remaining_usd"], status["resets_at"]) == ("pr", 3, None)
    assert [each["spent_usd"] for each in status["budgets"]] == [2, 0]
    assert cli("status", "--budgets=budgets.yaml").returncode == cli("status").returncode == 2


def at_a_terminal(flags, source):
    """Runs `source` as an interactive `claude` that can `ask()`. Returns its status and lines."""
    with model_api([TEN_CENTS]) as url:
        agent = python(f"""
            import urllib.request, urllib.error
            def ask():
                body = json.dumps({ASK!r}).encode()
                headers = {{"content-type": "application/json"}}
                try:
                    urllib.request.urlopen(urllib.request.Request("{url}/v1/messages", body, headers)).read()
                except urllib.error.HTTPError as error:
                    return json.load(error)["message"]
            while not (refusal := ask()):
                pass
            print(refusal, flush=True)
            {source}
        """)  # noqa: E501
        argv = [*COMMAND, "run", *flags, "--", stand_in("claude", shlex.join(agent))]
        ours, theirs = pty.openpty()
        env = os.environ | {"ANTHROPIC_BASE_URL": url}
        done = subprocess.run(argv, stdin=theirs, stdout=theirs, stderr=theirs, env=env, timeout=60)
        lines = os.read(ours, 2**16).decode().splitlines()
        os.close(ours)
        os.close(theirs)
    print(*lines, sep="\n")
    return done.returncode, lines[1:]


@pytest.mark.proxy
def test_a_session_goes_on_after_a_grant():
    define(DAILY.replace("20", "0.3"))
    grant = [*COMMAND, *GRANT.split()]
    outside = {
        name: value for name, value in os.environ.items() if name.startswith(("HOME", "XDG"))
    }
    source = f"subprocess.run({grant!r}, env={outside!r}); time.sleep(1); print(ask())"
    status, (refusal, _, answer, leaving) = at_a_terminal(ANN, source)
    assert "daily (user=ann) has too little left: $0.30 of $0.30 is spent. It resets" in refusal
    assert "fullsend-otel grant daily user=ann --usd " in refusal
    assert (status, answer, metrics()["outcome"]) == (0, "None", "complete")
    assert "left of $5.30, resets" in leaving


@pytest.mark.proxy
def test_leaving_a_session_that_its_cap_stopped_takes_two_lines():
    status, (refusal, verdict, advice) = at_a_terminal(["--max-cost-usd=0.3"], "")
    assert "of this run's $0.30 cap is spent" in refusal
    assert status == 124
    assert verdict.startswith("fullsend-otel: degraded: ")
    assert "to go on: fullsend-otel resume" in advice
    assert "--settings" in Path("argv").read_text()
