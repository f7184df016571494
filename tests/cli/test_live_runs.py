"""`ps` and `stop` on one machine, with no store."""

import json
import shlex
import socket
from pathlib import Path

import httpx
import psutil
import pytest

from fullsend_otel import BudgetExhausted, Run, instrument_http
from fullsend_otel._run import progress

from support import COMMAND, cli, costing, metrics, root_span, run_dir, run_dirs, spans, wait_for
from support.budgets import running, started
from support.model_api import ASK

ON_CALL = {"GITHUB_ACTOR": "on-call"}


def listed():
    return json.loads(cli("ps", "--format", "json").stdout)


def stop(*arguments):
    done = cli("stop", *arguments, "--reason", "it loops", env=ON_CALL)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_ps_lists_a_run_in_any_output_directory_until_it_dies():
    job = {"GITHUB_SERVER_URL": "https://git.test", "GITHUB_REPOSITORY": "a/b"}
    flags = "--name=fix", "--label=team=[b]web", "--max-cost-usd=5", "--output-dir=elsewhere"
    with running(*flags, before=2, env=job | {"GITHUB_RUN_ID": "9"}):
        (run,) = wait_for(lambda: [each for each in listed() if each["spend_usd"]])
        row = cli("ps").stdout.splitlines()[-1].split()
    url, host = "https://git.test/a/b/actions/runs/9", socket.gethostname()
    assert run["run_id"] == run_dir("elsewhere").name
    assert (run["spend_usd"], run["max_cost_usd"], run["usd_per_minute"]) == (2, 5, 2)
    assert (run["labels"], run["host"], run["job_url"]) == ({"team": "[b]web"}, host, url)
    assert row == [run["run_id"], "fix", "$2.00", "$5.00", "$2.00", "team=[b]web", host, url]
    assert listed() == []
    assert list(Path("state/fullsend-otel/live").iterdir()) == []


def test_the_rate_leaves_out_what_was_spent_over_a_minute_ago(monkeypatch):
    monkeypatch.setattr(progress, "_RATE_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_HEARTBEAT_SECONDS", 0)
    with Run() as run, run.iteration() as iteration:
        iteration.record(cost_usd=2)
        wait_for(
            lambda: [(each["spend_usd"], each["usd_per_minute"]) for each in listed()] == [(2, 0)]
        )


@pytest.mark.parametrize("cap", [(), ("--soft-cap", "--max-cost-usd=5"), ("--max-cost-usd=5",)])
def test_stop_ends_the_agent_and_the_run_says_who_and_why(cap):
    flags = "--max-iterations=3", "--validate=touch validated", "--label=team=web"
    with running(*cap, *flags, before=2) as process:
        children = psutil.Process(process.pid).children()
        assert stop("--label=team=web").startswith(f"stopped {run_dir().name}")
        assert process.wait() == 124
        said = process.stderr.read()
    assert not psutil.wait_procs(children, 30)[1]
    assert "degraded: on-call stopped the run: it loops" in said
    expected = {"stop_reason": "stopped", "stopped_by": "on-call", "iterations": 1, "spend_usd": 2}
    assert metrics().items() >= expected.items()
    assert root_span()["attributes"]["fullsend.over_budget"] is False
    assert spans(name="agent")[0]["events"][0]["attributes"]["fullsend.reason"] == "it loops"
    assert not Path("validated").exists()


def test_stop_ends_a_validation_and_leaves_other_runs_alone():
    flags = "--max-iterations=3", "--validate=touch validating; sleep 100", "--name=one"
    with running("--name=other") as other, started("run", *flags, *costing(1)) as process:
        wait_for(Path("validating").exists)
        stop("fs-one")
        assert process.wait() == 124
        assert [run["agent"] for run in listed()] == ["other"] and other.poll() is None
    assert metrics(run_dirs()[0])["iterations"] == 1


def test_a_library_run_has_its_request_its_check_and_its_iteration_refused():
    client = httpx.Client(transport=httpx.MockTransport(lambda _: pytest.fail("it was sent")))
    with instrument_http(), Run("fix", max_iterations=3, hard_cap=False) as run:
        for iteration in run:
            stop("--label", "agent=fix")
            assert client.post("https://model.test/v1/messages", json=ASK).status_code == 402
            with pytest.raises(BudgetExhausted, match="on-call stopped the run: it loops"):
                iteration.check()
    result = run.result
    assert (result.outcome, result.stop_reason, result.iterations) == ("degraded", "stopped", 1)


def test_a_run_inside_a_stopped_library_run_stops_too():
    inner = "run", "--name=inner", "--soft-cap", "sh", "-c", "touch started; sleep 100"
    with Run("outer") as run, run.iteration() as each, started(*inner, env=each.env) as process:
        wait_for(Path("started").exists)
        stop(run.result.run_id)
        assert process.wait() == 124
    assert [metrics(each)["stop_reason"] for each in run_dirs()] == ["stopped", "stopped"]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--reason=x"], 2, "give a run's id or --label"),
        (["", "--reason=x"], 2, "give a run's id or --label"),
        (["fs-", "--reason= "], 2, "--reason"),
        (["fs-zzz", "--reason=x"], 1, "no live runs have an id that starts with fs-zzz"),
        (["fs-", "--reason=x"], 1, "2 live runs have an id that starts with fs-"),
        (["--label=team=web", "--reason=x"], 1, "no live run has those labels"),
    ],
)
def test_stop_guesses_nothing(arguments, status, words):
    with Run(), Run() as run, run.iteration() as iteration:
        done = cli("stop", *arguments)
        iteration.check()
    assert done.returncode == status and words in done.stderr


def test_stop_refuses_inside_a_run():
    done = cli("run", "sh", "-c", shlex.join([*COMMAND, "stop", "fs-", "--reason=x"]))
    assert "stop is for a person" in done.stderr
    assert metrics()["outcome"] == "failed"
