"""Limits other than dollars, and honest partial results."""

import pytest

from fullsend_otel import Run

from support import RECORDINGS, cli, events, metrics, root_span, spans

STEPS = ["parse", "plan", "edit", "test", "document"]


@pytest.mark.parametrize(
    "limit", [{"max_tokens": 200}, {"max_turns": 2}, {"max_tool_calls": 6}], ids=str
)
def test_any_meter_stops_the_run_when_exactly_spent(limit):
    with Run("test", max_cost_usd=100, max_iterations=9, **limit) as run:
        for iteration in run:
            tokens = {"input_tokens": 10, "cache_read_tokens": 50, "cache_write_tokens": 20}
            iteration.record(cost_usd=1, output_tokens=20, tool_calls=3, **tokens)
    result = run.result
    assert result.iterations == 2
    assert result.outcome == "degraded"
    assert result.over_budget is False
    assert [result.stop_reason] == result.limits_hit == list(limit)
    assert result.spent == {"usd": 2, "tokens": 200, "turns": 2, "tool_calls": 6, "iterations": 2}
    assert "fullsend.retry_suppressed" not in events()


def test_every_meter_that_was_hit_is_listed():
    with Run("test", max_cost_usd=1, max_tokens=5, max_turns=9, max_iterations=2) as run:
        for iteration in run:
            iteration.record(cost_usd=1, output_tokens=5)
    assert metrics()["limits_hit"] == ["max_cost_usd", "max_tokens"]
    assert run.result.over_budget is True


def test_a_meter_that_sees_nothing_says_so():
    done = cli(
        "run", "--max-tokens", 5, "--max-tool-calls", 5, "cat", RECORDINGS / "claude/json.json"
    )
    assert ("max_tool_calls cannot count" in done.stderr) is True
    assert ("max_tokens cannot" in done.stderr) is False


@pytest.mark.parametrize("flag", ["--max-tokens", "--max-turns", "--max-tool-calls"])
def test_a_hard_cap_holds_every_meter_in_flight(flag):
    agent = ["sh", "-c", 'cat "$0"; sleep 100', RECORDINGS / "pi/sigkill.jsonl"]
    done = cli("run", "--hard-cap", flag, 2, "--max-iterations", 2, *agent)
    assert done.returncode == 124
    assert metrics()["stop_reason"] == flag[2:].replace("-", "_")
    assert metrics()["iterations"] == 1
    assert ("over_budget" in metrics()) is False


def work_through(steps, **limits):
    with Run("test", steps=steps, **limits) as run:
        for iteration in run:
            iteration.record(cost_usd=0.5, input_tokens=400)
            iteration.succeed()
    return run.result


def test_a_limit_after_three_of_five_steps_leaves_two_for_a_new_run():
    result = work_through(STEPS, max_tokens=1000)
    assert str(result) == (
        "degraded: max_tokens reached (1,200 of 1,000)\n"
        "spent: $1.50, 3 iterations, 1,200 tokens, 3 turns\n"
        "done (3): parse, plan, edit\n"
        "remaining (2): test, document\n"
        "next: narrow the task or raise max_tokens, then run again "
        "(the new run needs only the 2 remaining steps)"
    )
    assert metrics()["done"] == STEPS[:3]
    assert metrics()["remaining"] == STEPS[3:]
    assert root_span()["attributes"]["fullsend.steps_remaining"] == 2
    assert "document" not in str(spans())
    resumed = work_through(result.remaining, max_tokens=1000)
    assert resumed.outcome == "complete"
    assert resumed.done == STEPS[3:]
    assert resumed.remaining == []


def test_a_step_that_raises_keeps_the_earlier_work():
    with (
        pytest.raises(ZeroDivisionError),
        Run("test", steps=[int, float, lambda: 1 / 0, str]) as run,
    ):
        for iteration in run:
            iteration.step()
            iteration.succeed()
    assert run.result.outcome == "failed"
    assert run.result.done == [int, float]
    assert metrics()["remaining"] == ["<lambda>", "str"]


def test_each_step_has_its_own_tries_and_only_verified_ones_are_done():
    tried = []
    with Run("test", steps=["a", "b", "c", "d"], max_iterations=2) as run:
        for iteration in run:
            tried.append(iteration.step)
            if iteration.step != "c" and tried.count(iteration.step) == 2:
                iteration.succeed()
    assert "".join(tried) == "aabbcc"
    assert run.result.done == ["a", "b"]
    assert run.result.stop_reason == "max_iterations"


def test_no_steps_is_complete():
    assert work_through([]).outcome == "complete"
    assert metrics()["iterations"] == 0
