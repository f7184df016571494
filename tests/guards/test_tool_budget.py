"""`ToolBudget` and the hook hold tool calls to a total and a rate."""

import json
import os
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from fullsend_otel import ConfigError, Run, ToolBudget
from fullsend_otel._guards.tool_quota import ToolQuota, count_call, store_path

from support import COMMAND, cli, events, python, spans


def event(session="one", **more):
    call = {"tool_name": "Bash", "tool_input": {"c": "SECRET"}}
    return json.dumps({"session_id": session, **call, **more})


def test_the_total_denies_with_a_reason_and_an_event():
    budget = ToolBudget(2)
    with Run("test") as run, run.iteration():
        decisions = [budget.allow("search") for _ in range(3)]
    assert list(map(bool, decisions)) == [True, True, False]
    assert "Wrap up" in decisions[2].reason
    (denied,) = spans(name="agent")[0]["events"]
    assert denied["name"] == "fullsend.tool_denied"
    assert denied["attributes"] == {"fullsend.tool": "search", "fullsend.limit": "total"}


def test_allowed_calls_count_toward_the_runs_limit_once():
    budget = ToolBudget(9)
    with Run("test", max_tool_calls=4, max_iterations=9) as run:
        for iteration in run:
            iteration.record(tool_calls=1)
            assert budget.allow() and budget.allow()
    assert run.result.stop_reason == "max_tool_calls"
    assert run.result.iterations == 2
    assert run.result.spent["tool_calls"] == 4


def test_the_rate_window_slides_and_denials_use_nothing():
    times = iter([0, 5, 9.999, 10, 14, 15, 99])
    budget = ToolBudget(4, rate=(2, 10), clock=lambda: next(times))
    decisions = [budget.allow() for _ in range(7)]
    assert list(map(bool, decisions)) == [True, True, False, True, False, True, False]
    assert "Try again in 1 s" in decisions[4].reason


@pytest.mark.parametrize(
    "bad", [{"max_calls": -1}, {"rate": 5}, {"rate": (0, 1)}, {"rate": (1, 0)}]
)
def test_a_bad_budget_is_refused(bad):
    with pytest.raises(ConfigError, match=next(iter(bad))):
        ToolBudget(**bad)


def test_parallel_hooks_count_exactly_per_session():
    def call(session):
        return session, cli("hook", "--max-tool-calls", 7, input=event(session)).returncode

    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(call, ["one", "two"] * 12))
    assert sorted(results) == sorted([("one", 0), ("two", 0)] * 7 + [("one", 2), ("two", 2)] * 5)


def test_the_hook_has_a_rate():
    first, second = (cli("hook", "--rate", "1/600", input=event()) for _ in range(2))
    assert first.returncode == 0
    assert first.stdout == ""
    assert first.stderr == ""
    assert second.returncode == 2
    assert ("rate limit of 1 per 600 s" in second.stderr) is True


def test_two_hooks_on_one_call_do_not_share_a_count():
    quotas = ToolQuota(2), ToolQuota(100)
    denied = [[bool(count_call("one", quota, now=0)[0]) for quota in quotas] for _ in range(3)]
    assert denied == [[False, False], [False, False], [True, False]]


def test_idle_sessions_are_pruned():
    count_call("old", ToolQuota(1), now=0)
    count_call("new", ToolQuota(1), now=8 * 86400)
    with closing(sqlite3.connect(store_path())) as database:
        assert database.execute("SELECT seen_at FROM tool_sessions").fetchall() == [(8 * 86400,)]


@pytest.mark.parametrize(
    ("flags", "stdin", "cause"),
    [
        (["--max-tool-cals", 5], event(), "--max-tool-cals"),
        (["--rate", "5"], event(), "N/SECONDS"),
        ([], event(), "--max-tool-calls"),
        (["--max-tool-calls", 5], "", "not JSON"),
        (["--max-tool-calls", 5], "[" * 100_000, "not JSON"),
        (["--max-tool-calls", 5], "{}", "session_id"),
    ],
    ids=range(6),
)
def test_a_broken_hook_blocks_and_says_why(flags, stdin, cause):
    done = cli("hook", *flags, input=stdin)
    assert done.returncode == 2
    assert ("hook is broken" in done.stderr) is True
    assert (cause in done.stderr) is True


def test_a_broken_store_blocks_and_is_named():
    store_path().parent.mkdir(parents=True)
    store_path().write_text("not a database, but long enough to be taken for one" * 9)
    done = cli("hook", "--max-tool-calls", 5, input=event())
    assert done.returncode == 2
    assert (str(store_path()) in done.stderr) is True


def test_in_a_wrapped_run_the_hook_warns_once_and_its_denials_are_traced():
    agent = f"""
        def hook():
            argv = {[*COMMAND, "hook", "--max-tool-calls", "3"]}
            subprocess.run(argv, input={event()!r}, text=True)
        hook(); cost(0.9)
        while not os.path.exists(os.environ["FULLSEND_RUN_DIR"] + "/budget-warning.txt"):
            time.sleep(0.01)
        hook(); hook(); hook()
    """
    _, advice = cli("run", "--max-cost-usd", 1, *python(agent)).stdout.splitlines()
    assert "Wrap up" in json.loads(advice)["hookSpecificOutput"]["additionalContext"]
    assert events() == ["fullsend.budget_warning", "fullsend.tool_denied"]
    assert "SECRET" not in str(spans())


def test_a_subagent_does_not_use_up_the_main_agents_wrap_up_message(tmp_path):
    (tmp_path / "budget-warning.txt").write_text("spend is $0.90")

    def is_told(**agent):
        env = {"FULLSEND_RUN_DIR": str(tmp_path)}
        return "Wrap up" in cli("hook", "--rate", "9/1", input=event(**agent), env=env).stdout

    assert is_told(agent_id="a1")
    assert is_told()
    assert is_told(agent_id="a2")
    assert not is_told(agent_id="a1")
    assert not is_told()


def test_subagents_share_their_sessions_count():
    assert cli("hook", "--max-tool-calls", 1, input=event(agent_id="a1")).returncode == 0
    assert cli("hook", "--max-tool-calls", 1, input=event()).returncode == 2


def test_the_hook_loads_nothing_heavy():
    argv = [COMMAND[0], "-X", "importtime", *COMMAND[1:], "hook", "--max-tool-calls", "1"]
    done = subprocess.run(argv, input=event(), text=True, capture_output=True, env=os.environ)
    assert done.returncode == 0
    assert ("sqlite3" in done.stderr) is True
    assert not any(name in done.stderr for name in ("opentelemetry", "msgspec", "rich", "yaml"))
