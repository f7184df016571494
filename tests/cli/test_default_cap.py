"""What `--max-cost-usd` does with no other flag."""

import os
import pty
import shlex
import subprocess
from pathlib import Path

import pytest

from fullsend_otel import Run

from support import COMMAND, cli, costing, events, metrics, python, run_dirs
from support.agents import stand_in
from support.model_api import billed, model_api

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
        (CAP, STREAM, True),
        (CAP, "codex exec --json go", True),
        (CAP, "pi --mode json go", True),
        (CAP, "claude -p go", True),
        (CAP, "unknown", True),
        ("--max-tokens 1000", STREAM, True),
        ("--budgets dollars.yaml", STREAM, True),
        ("--budgets runs.yaml", STREAM, False),
        ("", STREAM, False),
        ("", "claude -p go --output-format json", False),
        ("", "gemini -o stream-json -p go", False),
        (f"{CAP} --soft-cap", "opencode run --format json go", False),
        (f"{CAP} --soft-cap", "claude -p go", True),
        ("--max-iterations 2 --retry-command other", STREAM, True),
        ("--max-cost-usd 0", "unknown", True),
        ("--proxy", STREAM, True),
        ("--proxy-host model.test", STREAM, True),
        (f"{CAP} --no-proxy", "unknown", False),
    ],
)
def test_the_proxy_starts_under_a_hard_limit_or_if_no_usage_is_printed(flags, agent, proxied):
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


@pytest.mark.parametrize("fault", ["socks", "no temporary folder"])
@pytest.mark.parametrize(
    ("flags", "agent", "status"),
    [(CAP, STREAM, 0), ("", "claude -p go", 0), (CAP, "claude -p go", 2), ("--proxy", STREAM, 2)],
)
def test_a_run_that_can_do_without_a_proxy_that_fails_goes_on(fault, flags, agent, status):
    stand_in("claude", "echo '{\"total_cost_usd\": 0.1}'")
    arguments = ["run", *flags.split(), "--", *f"./{agent}".split()]
    if fault == "socks":
        done = cli(*arguments, env={"ALL_PROXY": "socks5://other.test"})
    else:
        main = python(f"""
            import tempfile, fullsend_otel._cli
            real = tempfile.mkdtemp
            tempfile.mkdtemp = lambda prefix, **more: real(dir=more.get("dir", "absent"))
            fullsend_otel._cli.main({arguments!r})
        """)
        done = subprocess.run(main, capture_output=True, text=True)
    assert (done.returncode, Path("argv").exists()) == (status, status == 0), done.stderr
    if status == 0:
        assert done.stderr.count("warning") == done.stderr.count("proxy cannot start") == 1
        assert ("--max-budget-usd 1" in Path("argv").read_text()) == (flags == CAP)


@pytest.mark.parametrize("launcher", ["env https_proxy=http://other.test", "env -i PATH=/bin"])
def test_a_launcher_that_takes_the_proxy_away_is_a_proxy_that_cannot_start(launcher):
    agent = [*launcher.split(), stand_in("claude", "true"), *STREAM.split()[1:]]
    assert "before fullsend-otel instead" in cli("run", *CAP.split(), *agent).stderr
    assert "--max-budget-usd 1" in Path("argv").read_text()
    assert cli("run", *CAP.split(), *agent[:-3]).returncode == 2


def test_an_inner_run_with_no_limit_of_its_own_has_a_proxy_under_the_outer_runs():
    inner = shlex.join([*COMMAND, "run", "--", stand_in("claude", SHOW_PROXY), *STREAM.split()[1:]])
    assert "proxy=on" in cli("run", *CAP.split(), "--validate", inner, "true").stderr
    assert "proxy=on" not in cli("run", "--validate", inner, "true").stderr


@pytest.mark.parametrize(
    "agent",
    [
        *("claude mcp list", "claude --version", "claude auth status", "claude agents --json"),
        *("codex login", "codex exec --help", "pi list", "opencode models", "gemini mcp list"),
    ],
)
def test_a_subcommand_that_asks_no_model_is_passed_through(agent):
    name, *arguments = agent.split()
    Path("budgets.yaml").write_text("budgets: [{name: all, max_cost_usd: 0}]")
    program = stand_in(name, f"{SHOW_PROXY}; exit 3")
    done = cli("run", *CAP.split(), "--budgets", "budgets.yaml", "--", program, *arguments)
    assert (done.returncode, done.stdout, done.stderr) == (3, "proxy=\n", "")
    assert Path("argv").read_text().split() == arguments
    assert not run_dirs()


@pytest.mark.parametrize(
    "arguments",
    [
        ["mcp", "serve"],
        ["plugin", "eval"],
        ["update the docs"],
        ["import", "-p"],
        ["--name", "attach"],
        ["-p", "-v"],
    ],
)
def test_what_may_ask_a_model_is_not_passed_through(arguments):
    done = cli("run", *CAP.split(), "--", stand_in("claude", SHOW_PROXY), *arguments)
    assert done.stdout == "proxy=on\n"


@pytest.mark.parametrize(
    "agent",
    [
        "claude go --bg",
        "claude attach a",
        "codex exec --cloud go",
        "opencode run --attach=u",
        "codex -c a=b queue go",
        "opencode --pure attach u",
    ],
)
def test_work_for_a_background_service_is_refused_under_a_cap_and_a_lower_bound_without(agent):
    name, *arguments = agent.split()
    argv = "--", stand_in(name, SHOW_PROXY), *arguments
    refused = cli("run", *CAP.split(), *argv)
    assert refused.returncode == 2 and "where no limit can hold" in refused.stderr
    assert not Path("argv").exists()
    watched = cli("run", *argv)
    assert (watched.returncode, watched.stdout) == (0, "proxy=\n")
    assert watched.stderr.count("warning") == watched.stderr.count("to a service") == 1
    assert metrics()["cost_source"] == "unknown"


def test_the_validation_gets_none_of_the_proxys_variables():
    check = 'test -z "$HTTPS_PROXY$http_proxy$NODE_USE_ENV_PROXY" -a -n "$FULLSEND_OTEL_PARENT"'
    assert cli("run", *CAP.split(), "--validate", check, *costing(0.1)).returncode == 0


ASKS_A_MODEL = python("""
    import urllib.request
    ask = {"model": "claude-sonnet-4-6", "max_tokens": 100, "messages": []}
    url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
    headers = {"content-type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(url, json.dumps(ask).encode(), headers)).read()
""")


@pytest.mark.proxy
@pytest.mark.parametrize("flags", ["", CAP, f"{CAP} --validate true"])
def test_a_run_that_went_well_prints_three_lines(flags):
    with model_api([{"text": "Done."}]) as url:
        done = cli("run", *flags.split(), "--", *ASKS_A_MODEL, env={"ANTHROPIC_BASE_URL": url})
    proxy, outcome, trace = done.stderr.splitlines()
    assert "proxy" in proxy and "trace: " in trace
    assert "complete: " in outcome and f"; spent: ${billed():.4f} (estimated)" in outcome
    assert ("fullsend.zero_cost" in events()) == bool(flags)


def test_a_program_that_shows_no_cost_gets_its_advice_within_those_lines():
    _, outcome, _ = cli("run", "true").stderr.splitlines()
    assert "an unknown amount" in outcome and "--proxy-host" in outcome


def test_a_program_that_prints_its_own_cost_gets_no_warning():
    assert "warning" not in cli("run", *CAP.split(), *costing(0.1)).stderr


@pytest.mark.parametrize("iterations", [1, 3])
def test_a_stop_at_the_cap_exits_124_and_gives_its_reason_once(iterations):
    agent = python("cost(1.2); time.sleep(60)")
    done = cli("run", *CAP.split(), "--max-iterations", iterations, *agent)
    assert done.returncode == 124
    assert done.stderr.count("reached") == 1
    assert "degraded: max_cost_usd reached ($1.20 of $1.00)" in done.stderr


def test_plain_claude_code_that_stops_itself_at_the_cap_has_not_failed():
    agent = stand_in("claude", "printf 'Error: Exceeded USD budget (1)'; exit 1")
    done = cli("run", *CAP.split(), "--no-proxy", agent, "-p", "go")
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
