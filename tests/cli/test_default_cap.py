"""What `--max-cost-usd` does with no other flag."""

import os
import pty
import subprocess
from pathlib import Path

import pytest

from fullsend_otel import Run

from support import COMMAND, cli, costing, metrics, python
from support.agents import stand_in

SHOW_PROXY = 'echo "proxy=${HTTPS_PROXY:+on}"'
CAP = "--max-cost-usd 1"
STREAM = "claude -p go --output-format stream-json --verbose"


@pytest.fixture(autouse=True)
def no_proxy_of_the_users(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("flags", "agent", "proxied"),
    [
        (CAP, STREAM, False),
        (CAP, "codex exec --json go", False),
        (CAP, "pi --mode json go", False),
        (CAP, "claude -p go", True),
        (CAP, "claude -p go --output-format json", True),
        (CAP, "codex exec --json --ephemeral go", True),
        (CAP, "gemini -o stream-json -p go", True),
        (CAP, "opencode run --format json go", True),
        (CAP, "unknown", True),
        (f"{CAP} --max-iterations 2 --retry-command other", STREAM, True),
        (f"{CAP} --soft-cap", "claude -p go", True),
        (f"{CAP} --proxy", STREAM, True),
        (f"{CAP} --no-proxy", "unknown", False),
        ("--max-tokens 1000", "unknown", True),
        ("--budgets dollars.yaml", "unknown", True),
        ("--budgets runs.yaml", "unknown", False),
        ("--max-cost-usd 0", "unknown", False),
        ("--max-iterations 1", "unknown", False),
        ("--proxy-host model.test", "unknown", True),
    ],
)
def test_the_proxy_starts_where_the_output_would_not_show_each_request(flags, agent, proxied):
    Path("dollars.yaml").write_text("budgets: [{name: all, max_cost_usd: 5}]")
    Path("runs.yaml").write_text("budgets: [{name: all, max_runs: 5}]")
    name, *arguments = agent.split()
    done = cli("run", *flags.split(), "--", stand_in(name, SHOW_PROXY), *arguments)
    assert done.stdout == f"proxy={'on' * proxied}\n"
    assert done.stderr.count("reading model traffic through a local proxy; --no-proxy") == proxied


def test_a_proxy_that_cannot_start_keeps_the_agent_from_starting():
    socks = {"ALL_PROXY": "socks5://me:SECRET@other.test"}
    done = cli("run", *CAP.split(), "touch", "ran", env=socks)
    assert done.returncode == 2
    assert "ALL_PROXY must be an http:// proxy" in done.stderr and "--no-proxy" in done.stderr
    assert "SECRET" not in done.stderr
    assert not Path("ran").exists()
    assert cli("run", *CAP.split(), "--no-proxy", "touch", "ran", env=socks).returncode == 0


def test_the_validation_gets_none_of_the_proxys_variables():
    check = 'test -z "$HTTPS_PROXY$http_proxy$NODE_USE_ENV_PROXY" -a -n "$FULLSEND_OTEL_PARENT"'
    assert cli("run", *CAP.split(), "--validate", check, *costing(0.1)).returncode == 0


def test_a_program_that_prints_its_own_cost_gets_no_warning():
    assert "warning" not in cli("run", *CAP.split(), *costing(0.1)).stderr


@pytest.mark.parametrize("iterations", [1, 3])
def test_a_stop_at_the_cap_exits_124_and_gives_its_reason_once(iterations):
    agent = python("cost(1.2); time.sleep(60)")
    done = cli("run", *CAP.split(), "--max-iterations", iterations, *agent)
    assert done.returncode == 124
    assert done.stderr.count("reached") == 1
    assert "degraded: max_cost_usd reached ($1.20 of $1.00)" in done.stderr


@pytest.mark.parametrize("flags", [[], ["--no-proxy"]])
def test_plain_claude_code_that_stops_itself_at_the_cap_has_not_failed(flags):
    agent = stand_in("claude", "printf 'Error: Exceeded USD budget (1)'; exit 1")
    done = cli("run", *CAP.split(), *flags, agent, "-p", "go")
    assert done.returncode == 124
    assert metrics()["stop_reason"] == "max_cost_usd"


def test_tokens_with_no_price_do_not_run_on_for_ever():
    usage = '"usage": {"input": 10, "output": 9000}'
    message = f'"role": "assistant", "model": "odd", {usage}, "timestamp": \'$n\''
    line = f'{{"type": "message_end", "message": {{{message}}}}}'
    agent = stand_in("pi", f"for n in 1 2 3; do echo '{line}'; done; exec sleep 60")
    done = cli("run", *CAP.split(), agent, "--mode", "json")
    assert done.returncode == 124
    assert "next: give the model's price" in done.stderr
    assert metrics()["cost_source"] == "unknown"


@pytest.mark.parametrize(
    ("flags", "hard"),
    [("", False), ("--max-cost-usd 2", True), ("--proxy", True), ("--hard-cap", True)],
)
def test_only_a_harnesss_own_cap_is_soft(flags, hard):
    Path("fix.yaml").write_text("max_cost_usd: 1")
    cli("run", "--harness", "fix.yaml", *flags.split(), "true")
    assert metrics()["hard_cap"] == hard


@pytest.mark.parametrize("hard_cap", [True, False])
def test_priced_tokens_count_under_either_cap(hard_cap):
    with Run(max_cost_usd=1, max_iterations=10, hard_cap=hard_cap) as run:
        for iteration in run:
            iteration.record(model="gpt-5.5", input_tokens=0, output_tokens=20_000)
    assert (run.result.iterations, run.result.over_budget) == (2, True)
    assert (run.result.spend_usd, run.result.total_cost_usd) == (pytest.approx(1.2), 0)


@pytest.mark.parametrize(("arguments", "has_it"), [([], True), (["exec", "go"], False)])
def test_only_an_interactive_agent_keeps_the_terminal(arguments, has_it):
    ours, theirs = pty.openpty()
    argv = [*COMMAND, "run", *CAP.split(), "--", stand_in("codex", "test -t 1"), *arguments]
    with open(ours), open(theirs) as terminal:
        done = subprocess.run(argv, stdin=terminal, stdout=terminal, stderr=subprocess.PIPE)
    assert (done.returncode == 0) == has_it
