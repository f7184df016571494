"""Amounts per team, grants, waiting, and past windows."""

import getpass
import os
import shlex
import signal
import subprocess
import time
from contextlib import contextmanager
from contextvars import Context
from pathlib import Path

import pytest

from fullsend_otel import Run

from support import cli, costing, forked_command, metrics, run_dir, wait_for
from support.agents import stand_in
from support.budgets import accounts, define, has, running, spend, started

MONTHLY = "{name: monthly, per: [team], window: month, max_cost_usd: 2}"


def test_the_override_that_names_the_most_keys_applies(store):
    overrides = "{team: a, max_cost_usd: 3}, {team: a, repo: 7, max_cost_usd: 4}"
    define(f"{{name: b, per: [team, repo], max_cost_usd: 2, overrides: [{overrides}]}}")
    assert has(per={"team": "a", "repo": "7"}, left_usd=4)
    spent = {
        f"{team}/{repo}": spend(1, max_cost_usd=9, labels={"team": team, "repo": repo}).spend_usd
        for team, repo in [("a", 7), ("a", 8), ("b", 7)]
    }
    assert spent == {"a/7": 4, "a/8": 3, "b/7": 2}
    assert [each["max_cost_usd"] for each in accounts()] == [4, 3, 2]


def test_a_ci_job_that_starts_an_empty_store_says_that_it_may_limit_nothing(monkeypatch, caplog):
    define("{name: all, max_cost_usd: 5}")
    monkeypatch.setenv("CI_JOB_URL", "https://ci.test/jobs/1")
    for _ in range(2):
        spend(0.1, max_cost_usd=1)
    assert caplog.text.count("starts a new, empty budget store") == 1


def test_an_override_keeps_the_limits_that_it_does_not_name():
    overrides = "[{team: a, max_cost_usd: unlimited}]"
    define(f"{{name: b, per: [team], max_cost_usd: 2, max_runs: 1, overrides: {overrides}}}")
    assert spend(5, max_iterations=2, labels={"team": "a"}).spend_usd == 10
    assert spend(5, labels={"team": "a"}).iterations == 0


@pytest.mark.parametrize(("limit", "grant"), [("max_cost_usd", "--usd"), ("max_runs", "--runs")])
def test_a_limit_of_0_admits_no_run_until_a_grant(store, limit, grant):
    define(f"{{name: b, per: [team], {limit}: unlimited, overrides: [{{team: a, {limit}: 0}}]}}")
    assert spend(1, max_iterations=2, labels={"team": "b"}).spend_usd == 2
    refused = spend(1, labels={"team": "a"})
    assert (refused.stop_reason, refused.iterations) == ("shared_budget", 0)
    assert cli("grant", "b", "team=a", grant, 1, "--reason", "one more").returncode == 0
    assert spend(1, max_iterations=1, labels={"team": "a"}).spend_usd == 1
    assert spend(1, labels={"team": "a"}).iterations == 0


def test_a_run_that_lacks_the_key_passes_an_optional_budget_by(store):
    optional = "{name: pr, per: [work_item], max_cost_usd: 1, optional: TRUE}"
    define(optional)
    assert spend(1, max_iterations=3).spend_usd == 3
    define(optional, "{name: all, max_cost_usd: 50}")
    assert spend(1).spend_usd == 5, "a tenth of the smallest budget that it is under"
    assert spend(1, max_cost_usd=9, work_item_id=7).spend_usd == 1
    assert {each["name"]: each["spent_usd"] for each in accounts()} == {"pr": 1, "all": 6}


def test_a_grant_raises_one_account_and_is_shown(store):
    define(MONTHLY)
    for team in "ab":
        spend(1, max_cost_usd=2, labels={"team": team})
    done = cli("grant", "monthly", "team=a", "--usd", 3, "--reason", "launch\x1b[2J [red]")
    assert done.returncode == 0 and "$2.00 spent and $0.00 reserved of $5.00" in done.stdout

    assert spend(1, max_cost_usd=9, labels={"team": "a"}).spend_usd == 3
    assert spend(1, max_cost_usd=9, labels={"team": "b"}).iterations == 0
    raised, other = accounts()
    (grant,) = raised["grants"]
    assert grant["usd"] == 3 and grant["by"].startswith(f"{getpass.getuser()}@")
    assert grant["at"].startswith(time.strftime("%Y-%m", time.gmtime()))
    assert other["grants"] == [] and other["max_cost_usd"] == 2
    table = cli("budgets").stdout
    assert "granted $3.00 on " in table and "launch\\x1b[2J [red]" in table
    assert has("--at", "2026-01", spent_usd=0, grants=[], max_cost_usd=2)


def test_a_refusal_prints_a_grant_that_lets_the_run_in():
    define("{name: b, per: [team], max_cost_usd: 2, max_runs: 1}")
    flags = "--label", "team=it's $(touch mine)", "--max-cost-usd", 1.5
    cli("run", *flags, *costing(3))
    refused = cli("run", *flags, "--output-dir", "refused", "true")
    command = metrics(run_dir("refused"))["next_step"].partition(": fullsend-otel ")[2]
    assert command in refused.stderr and "--usd 2.50 --runs 1" in command
    subprocess.run(f"{shlex.join(forked_command())} {command}", shell=True, check=True)
    assert has(left_usd=1.5, max_runs=2) and not Path("mine").exists()
    assert cli("run", *flags, *costing(1)).returncode == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("weekly team=a --usd 1 --reason r", "has no budget weekly; it has monthly"),
        ("monthly --usd 1 --reason r", "takes team=VALUE"),
        ("monthly team=a team=b --usd 1 --reason r", "takes team=VALUE"),
        ("monthly team=a --reason r", "give --usd"),
        ("monthly team=a --usd -1 --reason r", "--usd"),
        ("monthly team=a --usd 1e30 --reason r", "--usd must be from"),
        ("monthly team=a --runs 1 --reason r", "no max_runs to raise"),
        ("monthly team=a --usd 1 --reason ' '", "'--reason': it is empty"),
    ],
)
def test_a_bad_grant_is_refused(words, cause):
    define(MONTHLY)
    done = cli("grant", *shlex.split(words))
    assert done.returncode == 2 and cause in done.stderr


def test_a_grant_to_an_account_that_no_run_has_used_is_warned_of():
    define(MONTHLY)
    done = cli("grant", "monthly", "team=typo", "--usd", 1, "--reason", "r")
    assert done.returncode == 0 and "check its spelling" in done.stderr


def test_a_name_that_the_terminal_cannot_show_is_escaped():
    define(MONTHLY)
    latin = {"PYTHONIOENCODING": "latin-1"}
    done = cli("grant", "monthly", "team=名", "--usd", 1, "--reason", "r", env=latin)
    assert done.returncode == 0 and "team=\\u540d" in done.stdout
    assert "team=\\u540d" in cli("budgets", env=latin).stdout


@pytest.mark.parametrize("child", ["agent", "fullsend", "git", "library"])
def test_no_child_is_given_the_store_even_with_no_budgets_file(child, monkeypatch):
    monkeypatch.delenv("FULLSEND_OTEL_BUDGETS")
    monkeypatch.setenv("FULLSEND_OTEL_STORE", "sqlite:////hunter2")
    monkeypatch.setenv("PATH", f"{Path().absolute()}:{os.defpath}")
    stand_in(child, "env >>seen; pwd")
    if child == "library":
        with Run() as run, run.iteration() as iteration:
            subprocess.run([child], env=os.environ | iteration.env, check=True)
    else:
        words = {"fullsend": [child, "run", "fix"], "git": ["--stop-if-stuck", 1, "true"]}
        cli("run", *words.get(child, [child]))
    seen = Path("seen").read_text()
    assert "hunter2" not in seen and ("FULLSEND_RUN_DIR=" in seen) == (child != "git")


def test_an_inner_run_with_a_budgets_file_of_its_own_uses_the_store_that_was_withheld(monkeypatch):
    define("{name: all, max_cost_usd: 2}")
    monkeypatch.delenv("FULLSEND_OTEL_BUDGETS")
    env = {"FULLSEND_OTEL_STORE": f"sqlite:///{Path('fleet').absolute()}"}
    inner = *forked_command(), "run", "--budgets", "budgets.yaml", "--max-cost-usd", 1, *costing(1)
    cli("run", "--", *inner, env=env)
    assert has("--budgets", "budgets.yaml", env=env, spent_usd=1)


def test_the_agent_is_not_given_the_store_and_cannot_grant():
    define("{name: all, max_cost_usd: 2}")
    grant = shlex.join([*forked_command(), "grant", "all", "--usd", "9", "--reason", "r"])
    script = f"env; {grant} --budgets budgets.yaml"
    env = {"FULLSEND_OTEL_STORE": f"sqlite:///{Path('hidden').absolute()}"}
    done = cli("run", "--validate", "env >seen", "--", "sh", "-c", script, env=env)
    assert "does not work inside a run" in done.stderr
    assert "FULLSEND_OTEL_STORE" not in done.stdout + Path("seen").read_text()
    assert has(env=env, max_cost_usd=2)


def test_a_past_window_can_be_shown(store, monkeypatch):
    define(MONTHLY)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1773446400.0)  # 2026-03-14
        spend(1, max_cost_usd=1, labels={"team": "a"})
    assert has("--at", "2026-03", spent_usd=1, resets_at="2026-04-01T00:00:00Z")
    assert has(spent_usd=0)
    assert cli("budgets", "--at", "9999-12").returncode == 2


def test_a_refusal_for_reservations_says_so_and_advises_no_grant():
    define("{name: all, max_cost_usd: 2}")
    with Run("holder", max_cost_usd=2):
        result = Context().run(spend, 1)  # beside the holder, and not inside it
    assert "as other runs have reserved it" in result.reason
    assert "wait_seconds" in result.next_step
    assert "grant" not in result.next_step and "raise" not in result.next_step


@contextmanager
def start_waiting():
    with started("run", "--no-proxy", "--max-cost-usd", 2, *costing(0.5)) as process:
        assert "waiting up to 600 s" in process.stderr.readline()
        yield process


@pytest.mark.parametrize(("holder_spends", "status", "booked"), [(1, 0, 1.5), (2, 124, 2)])
def test_a_run_waits_for_reservations_but_not_for_spend(store, holder_spends, status, booked):
    define("{name: all, max_cost_usd: 2}", settings="wait_seconds: 600")
    with running("--max-cost-usd", 2, after=holder_spends), start_waiting() as waiter:
        Path("go").touch()
        assert waiter.wait() == status
    assert has(spent_usd=booked)


def test_a_wait_ends_at_its_time_or_at_a_signal():
    define("{name: all, max_cost_usd: 2}", settings="wait_seconds: 600")
    with Run("holder", max_cost_usd=2, hard_cap=False):
        with start_waiting() as waiter:
            waiter.terminate()
            assert waiter.wait() == 128 + signal.SIGTERM
        define("{name: all, max_cost_usd: 2}", settings="wait_seconds: 0.5")
        assert spend(1).stop_reason == "shared_budget"
    assert has(runs=1, reserved_usd=0)


def test_a_file_may_keep_the_reservation_of_a_run_whose_cost_is_unknown(store):
    settings = "if_cost_unknown: keep\nwait_seconds: 600"
    define("{name: all, max_cost_usd: 2}", settings=settings)
    cli("run", "--max-cost-usd", 1, *costing(0.5))
    statuses = [cli("run", "--no-proxy", "--max-cost-usd", 1, "true").returncode for _ in range(3)]
    assert statuses == [0, 0, 124]
    assert has(spent_usd=0.5, kept_usd=1.5, reserved_usd=1.5, left_usd=0)
    assert "$1.50 stays reserved for runs of unknown cost" in cli("budgets").stdout


def test_the_reservation_of_a_killed_run_is_kept_too():
    define("{name: all, max_cost_usd: 9}", settings="if_cost_unknown: keep\nlease_seconds: 1")
    with running("--max-cost-usd", 2):
        pass
    wait_for(lambda: has(kept_usd=2, left_usd=7))


def test_a_resumed_run_is_under_the_same_budgets_whatever_the_environment(store):
    define("{name: all, max_cost_usd: 1.5}")
    flags = "--max-cost-usd", 1, "--soft-cap", "--max-iterations", 9, "--validate", "false"
    assert cli("run", *flags, *costing(0.5)).returncode == 124
    other = {"FULLSEND_OTEL_STORE": "sqlite:///other.sqlite"}
    assert "was under the budget store" in cli("resume", "--usd", 5, env=other).stderr
    resumed = cli("resume", "--usd", 5, env={"FULLSEND_OTEL_BUDGETS": ""})
    assert resumed.returncode == 124 and "shared budget all" in resumed.stderr
    assert has(spent_usd=1.5)
    report = cli("report", "--budgets", os.environ["FULLSEND_OTEL_BUDGETS"])
    assert "$1.50" in report.stdout.partition("Resumed jobs")[2]
