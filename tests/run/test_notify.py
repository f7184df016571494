"""`--notify`, through the real Apprise to a webhook on loopback."""

import time
from pathlib import Path

import pytest

from fullsend_otel import ConfigError, Run

from support import cli, costing, python, run_dir, run_dirs

RETRYING = "--max-cost-usd", 1, "--max-iterations", 3, "--validate", "false"


def titles(webhook):
    return [message["title"] for message in webhook.messages]


def test_the_warning_arrives_while_the_agent_runs_and_then_the_stop(webhook):
    agent = python("""
        cost(0.85)
        while not os.path.exists("notified"):
            time.sleep(0.02)
        cost(1.1)
    """)
    about = "--name", "fix", "--work-item-id", "example/api#7"
    done = cli("run", "--notify", webhook.url, *about, *RETRYING, "--", *agent)
    assert done.returncode == 124 and "--notify" not in done.stderr
    assert titles(webhook) == [
        "fullsend-otel budget warning: fix on example/api#7",
        "fullsend-otel budget stop: fix on example/api#7",
    ]
    assert "$0.85" in webhook.messages[0]["message"]
    assert "$1.10 of $1.00" in webhook.messages[1]["message"]


def test_a_hard_cap_is_one_stop_and_a_name_mentions_nobody(webhook):
    agent = python("cost(2); time.sleep(60)")
    flags = "--hard-cap", "--name", "<!channel> @everyone", *RETRYING
    cli("run", "--notify", webhook.url, *flags, "--", *agent)
    (stop,) = (title for title in titles(webhook) if "stop" in title)
    assert stop.endswith("<\u2060!channel> @\u2060everyone")


def test_another_limit_is_a_stop_too(webhook):
    cli("run", "--notify", webhook.url, "--timeout-minutes", 0.002, "--", "sleep", 60)
    assert titles(webhook) == ["fullsend-otel budget stop: sleep"]


def test_a_stop_has_the_amounts_whatever_its_cause(webhook):
    limits = {"max_cost_usd": 5, "max_turns": 10, "timeout_minutes": 0.0001}
    with Run(notify=webhook.url, **limits) as run, run.iteration() as iteration:
        iteration.record(cost_usd=1.25, turns=2)
        time.sleep(0.02)
    (message,) = webhook.messages
    assert message["message"].endswith("\nspent so far: $1.25 of a $5.00 cap, 2 of 10 turns")


def test_a_shared_budgets_refusal_is_a_stop(webhook):
    Path("budgets.yaml").write_text("budgets: [{name: daily, window: day, max_cost_usd: 1}]")
    env = {"FULLSEND_OTEL_BUDGETS": "budgets.yaml"}
    cli("run", "--max-cost-usd", 1, "--", *costing(1), env=env)
    assert cli("run", "--notify", webhook.url, "--", "true", env=env).returncode == 124
    assert titles(webhook) == ["fullsend-otel budget stop: true"]
    assert "daily" in webhook.messages[0]["message"]


def test_a_shared_budgets_early_warning_names_the_team_and_the_amounts(webhook):
    Path("budgets.yaml").write_text("budgets: [{name: monthly, per: [team], max_cost_usd: 100}]")
    flags = "--budgets", "budgets.yaml", "--label", "team=web", "--max-cost-usd", 100
    cli("run", *flags, "--", *costing(70))
    for _ in range(2):
        cli("run", "--notify", webhook.url, *flags, "--", *costing(12))
    assert titles(webhook) == ["fullsend-otel shared budget warning: echo"]
    text = webhook.messages[0]["message"]
    assert "monthly (team=web) is 82% used: $82.00 spent" in text and "of $100.00" in text


def test_a_library_run_notifies_of_itself_alone_even_if_nothing_is_logged(webhook, caplog):
    caplog.set_level("CRITICAL", "fullsend_otel")
    with Run("told", max_cost_usd=1, max_iterations=3, notify=webhook.url) as told:
        with Run("other", max_cost_usd=1) as other, other.iteration() as iteration:
            iteration.record(cost_usd=5)
        for iteration in told:
            iteration.record(cost_usd=0.9)
    assert titles(webhook) == [
        "fullsend-otel budget warning: told",
        "fullsend-otel budget stop: told",
    ]
    with pytest.raises(ConfigError, match="a URL or a list"):
        Run(notify=print)


def test_a_run_within_its_budget_sends_nothing(webhook):
    done = cli("run", "--notify", webhook.url, "--max-cost-usd", 1, "--", *costing(0.1))
    assert done.returncode == 0 and webhook.messages == []


@pytest.mark.parametrize(("fault", "said"), [("hang", "had not yet"), ("fail", "did not accept")])
def test_a_dead_target_holds_up_neither_the_run_nor_other_targets(webhook, fault, said):
    """The webhook hangs until the test is over, and Apprise would wait for ten minutes."""
    env = {"FULLSEND_OTEL_NOTIFY": f"{webhook.url}/{fault}?rto=600 {webhook.url}"}
    done = cli("run", *RETRYING, "--", *python("cost(1); print(os.environ)"), env=env)
    assert done.returncode == 124 and len(webhook.messages) == 4
    assert f"notification URL 1 {said}" in done.stderr and "URL 2" not in done.stderr
    files = [path.read_text() for path in run_dir().rglob("*") if path.is_file()]
    assert "hunter2" not in done.stdout + done.stderr + "".join(files)


@pytest.mark.parametrize("url", ["nonsense://hunter2", "json://127.0.0.1/hunter2\udcff"], ids=ascii)
def test_a_bad_url_is_refused_without_being_quoted(url):
    done = cli("run", "--notify", url, "--", "true")
    assert done.returncode == 2 and "notification URL 1" in done.stderr
    assert "hunter2" not in done.stderr and not run_dirs()


def test_apprise_is_needed_only_with_a_url(webhook):
    Path("apprise.py").write_text("raise ImportError")
    env = {"PYTHONPATH": "."}
    assert cli("run", "--notify", "", "--", "true", env=env).returncode == 0
    done = cli("run", "--notify", webhook.url, "--", "true", env=env)
    assert done.returncode == 2 and "notify extra" in done.stderr
