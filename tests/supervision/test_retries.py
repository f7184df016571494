"""When the command tries again, with what, and when it sees that another try is useless."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import RECORDINGS, cli, metrics, run_dir
from support.agents import stand_in

STREAM = ["-p", "task", "--output-format", "stream-json", "--verbose"]
FAILING = ["--max-iterations", 4, "--validate", "false"]
HARD = ["--no-proxy", "--max-cost-usd", 1]


def printing(*events):
    Path("output").write_text("".join(f"{json.dumps(event)}\n" for event in events))
    return ["cat", "output"]


@pytest.mark.parametrize(
    ("agent", "flags"),
    [
        ("claude", "--output-format stream-json --verbose"),
        ("codex", "exec --json"),
        ("pi", "--mode json"),
        ("opencode", "run --format json"),
        ("gemini", "--output-format stream-json"),
    ],
)
def test_an_agent_that_hides_its_usage_is_not_retried_under_a_hard_cap(agent, flags):
    done = cli("run", *HARD, *FAILING, "env", "A=1", stand_in(agent, "echo started >&2"), "task")
    before_start = done.stderr.partition("started")[0]
    assert f"with {flags}, or give fullsend-otel --proxy" in before_start
    assert done.returncode == 124
    assert metrics()["iterations"] == 1
    assert flags in metrics()["next_step"]


@pytest.mark.parametrize(
    ("limit", "iterations"),
    [("--budgets budgets.yaml", 1), ("--max-cost-usd 1", 1), ("--max-cost-usd 1 --soft-cap", 4)],
)
def test_nor_under_a_shared_budget_but_under_the_contracts_cap(limit, iterations):
    Path("budgets.yaml").write_text("budgets: [{name: all, max_cost_usd: 5}]")
    cli("run", *limit.split(), *FAILING, stand_in("claude", "echo Done."), "-p", "task")
    assert metrics()["iterations"] == iterations


def test_an_agent_that_is_set_up_right_gives_no_warning():
    agent = stand_in("claude", f"cat {RECORDINGS}/claude/success.jsonl")
    done = cli("run", *HARD, "--validate", "true", agent, *STREAM)
    assert "warning" not in done.stderr


@pytest.mark.parametrize(
    ("command", "budgeted"),
    [
        (["env", "-u", "HOME", "A=1", "./claude", "-p"], True),
        (["timeout", "-k", "5", "10m", "nice", "-n", "5", "./claude", "-p"], True),
        (["./npx", "-y", "@anthropic-ai/claude-code@latest", "-p"], True),
        (["./npx", "--package", "@anthropic-ai/claude-code", "--", "claude", "-p"], True),
        (["sh", "-c", 'A=1 ./claude -p "$(echo a; echo b)" 2>&1 </dev/null'], True),
        (["sh", "-c", "./claude -p; true"], False),
        (["timeout", "60", "./npx", "other", "claude", "-p"], False),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_claude_code_gets_the_remainder_behind_a_launcher(command, budgeted):
    for name in ("claude", "npx"):
        stand_in(name, "")
    cli("run", *HARD, "--", *command)
    assert Path("argv").read_text().endswith(" --max-budget-usd 1\n") == budgeted


def test_the_retry_command_is_used_from_the_second_iteration_and_is_capped_too():
    agent = stand_in("claude", "echo '{\"total_cost_usd\": 0.25}'")
    retry = './claude --continue -p "try $FULLSEND_ITERATION"'
    cli("run", *HARD, *FAILING, "--max-iterations", 3, "--retry-command", retry, agent, "-p", "go")
    assert Path("argv").read_text().splitlines() == [
        "-p go --max-budget-usd 1",
        "--continue -p try 2 --max-budget-usd 0.75",
        "--continue -p try 3 --max-budget-usd 0.5",
    ]


@pytest.mark.parametrize(
    ("script", "warnings"), [("true", 1), ("cat", 0), ('cat "$FULLSEND_FEEDBACK_FILE"', 0)]
)
def test_feedback_that_is_not_read_is_warned_of(script, warnings):
    done = cli("run", *FAILING, "--feedback", "sh", "-c", script)
    assert done.stderr.count("did not read the feedback") == warnings


@pytest.fixture
def repository():
    Path("tracked").write_text("0")
    Path(".gitignore").write_text("ignored\nstate\n")
    setup = "git init -q && git add . && git -c user.name=a -c user.email=a@b.test commit -qm a"
    subprocess.run(setup, shell=True, check=True)


@pytest.mark.parametrize(
    ("script", "iterations"),
    [
        ("true", 2),
        ("echo same > new", 3),
        ("date +%N > ignored; touch tracked", 2),
        ("test $FULLSEND_ITERATION != 2 || rm tracked", 4),
        ("echo $FULLSEND_ITERATION > tracked", 5),
        ("mkdir -p new; echo $FULLSEND_ITERATION > 'new/un tracked'", 5),
        ("git -c user.name=a -c user.email=a@b.test commit -qm a --allow-empty", 5),
    ],
)
def test_a_run_that_changes_nothing_is_stuck(repository, script, iterations):
    flags = ["--max-iterations", 5, "--stop-if-stuck", 2, "--validate", "date +%N > log; false"]
    done = cli("run", *flags, "sh", "-c", script)
    stuck = iterations < 5
    assert metrics()["iterations"] == iterations
    assert metrics()["stop_reason"] == ("stuck" if stuck else "max_iterations")
    assert metrics()["outcome"] == ("degraded" if stuck else "failed")
    assert done.returncode == (124 if stuck else 1)
    assert "over_budget" not in metrics()


def test_our_own_log_in_the_work_tree_is_no_progress(repository):
    with open("run.log", "w") as log:
        flags = [*FAILING, "--stop-if-stuck", 2]
        cli("run", *flags, "date", "+%N", stdout=log, stderr=log, capture_output=False)
    assert metrics()["stop_reason"] == "stuck"


def test_stop_if_stuck_needs_a_work_tree():
    done = cli("run", "--stop-if-stuck", 2, "touch", "ran")
    assert done.returncode == 2
    assert "--stop-if-stuck needs git" in done.stderr


def claude_error(text, status=None, resets_in=None):
    result = {"type": "result", "is_error": True, "result": text, "api_error_status": status}
    if resets_in is None:
        return [result]
    limit = {"status": "rejected", "resetsAt": int(time.time()) + resets_in}
    start = {"type": "system", "subtype": "init", "session_id": "s"}
    return [start, {"type": "rate_limit_event", "rate_limit_info": limit}, result]


def codex_error(text):
    return [{"type": "turn.failed", "error": {"message": text}}]


def opencode_error(status, wait):
    data = {"statusCode": status, "responseHeaders": {"retry-after": wait}}
    return [{"type": "error", "sessionID": "s", "error": {"name": "APIError", "data": data}}]


@pytest.mark.parametrize(
    ("events", "named"),
    [
        (claude_error("sk-secret is wrong", 401), "key or login was refused"),
        (claude_error("Credit balance is too low", 400), "no credit left"),
        (claude_error("Limit reached.", 429, 9000), "usage limit, which resets at 20"),
        (claude_error("You've hit your limit · resets 3pm (Europe/Paris)"), "3pm (Europe/Paris)"),
        (
            codex_error("You\u2019ve hit your usage limit. Try again at Jan 3rd, 2027 4:05 PM."),
            "resets at Jan 3rd, 2027 4:05 PM",
        ),
        (codex_error("Quota exceeded. Check your plan and billing details."), "no credit left"),
        (opencode_error(429, "7200"), "usage limit, which resets at 20"),
        (opencode_error(429, "20"), ""),
        (claude_error("Limit reached.", 429, 20), ""),
        (claude_error("Overloaded", 529), ""),
        (claude_error("prompt is too long: 401 tokens over", 400), ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_that_no_retry_can_mend_ends_the_run(events, named):
    done = cli("run", "-q", *FAILING, *printing(*events))
    assert metrics()["iterations"] == (1 if named else 4)
    assert metrics()["stop_reason"] == ("error" if named else "max_iterations")
    assert named in metrics()["reason"]
    assert "sk-secret" not in done.stderr + (run_dir() / "run-telemetry.jsonl").read_text()


@pytest.mark.parametrize(("status", "iterations"), [(1, 1), (0, 4)])
def test_such_a_failure_is_seen_in_plain_text_too(status, iterations):
    cli("run", *FAILING, stand_in("claude", f"echo 'Invalid API key'; exit {status}"), "-p", "go")
    assert metrics()["iterations"] == iterations


RESULT = {"type": "result", "is_error": False, "session_id": "s", "total_cost_usd": 0.3}
TASK = {"type": "system", "subtype": "task_started", "task_id": "t", "session_id": "s"}


@pytest.mark.parametrize(
    ("command", "events", "stop_reason"),
    [
        (["./claude", *STREAM], [RESULT], "verified"),
        (["./claude", *STREAM], [RESULT | {"is_error": True}], "max_iterations"),
        (["./claude", *STREAM], [TASK, RESULT], "timeout"),
        (["./claude", *STREAM, "--input-format", "stream-json"], [RESULT], "timeout"),
        (["sh", "claude"], [RESULT], "timeout"),
    ],
    ids=["good result", "bad result", "open task", "awaits input", "behind a script"],
)
def test_an_agent_that_hangs_after_its_result_is_stopped(command, events, stop_reason):
    printing(*events)
    late = json.dumps(RESULT | {"is_error": True, "subtype": "error_during_execution"})
    Path("late").write_text(late)
    stand_in("claude", "trap 'cat late; exit 130' INT; cat output; sleep 100")
    shorter = (
        "from fullsend_otel._supervision import agent; agent.IDLE_SECONDS = 0.3\n"
        "from fullsend_otel._cli import main; main()"
    )
    timeout = "0.05" if stop_reason == "timeout" else "1"
    argv = [sys.executable, "-c", shorter, "run", "--timeout-minutes", timeout, *command]
    subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=90)
    assert metrics()["stop_reason"] == stop_reason
    assert metrics()["total_cost_usd"] == 0.3


@pytest.mark.parametrize(
    ("flags", "warnings"), [(FAILING, 1), ([], 1), (["--validate", "true"], 0)]
)
def test_denied_tools_are_named_unless_the_work_passed_all_the_same(flags, warnings):
    denied = RESULT | {"permission_denials": [{"tool_name": "Write"}]}
    words = cli("run", *flags, *printing(denied)).stderr
    assert words.count("denied its tools (Write)") == words.count("--permission-mode") == warnings


def test_a_full_window_is_no_dead_end_while_extra_usage_pays():
    start, limit, result = claude_error("Too many turns", 0, 9000)
    limit["rate_limit_info"]["isUsingOverage"] = True
    Path("events").write_text("\n".join(map(json.dumps, (start, limit, result))))
    cli("run", "--max-iterations", 3, "cat", "events")
    assert metrics()["iterations"] == 3
