"""The `max_cost_usd` contract, clause by clause, and against a model in exact fractions."""

import math
import random
from fractions import Fraction

import pytest

from fullsend_otel import BudgetExhausted, ConfigError, Run

from support import events, metrics, root_span, run_dirs


def spend(costs, **limits):
    with Run("test", **limits) as run:
        for iteration in run:
            iteration.record(cost_usd=costs[iteration.number - 1])
    return run.result


@pytest.mark.parametrize("cap", [None, 0, 0.0])
def test_an_absent_or_zero_cap_is_unlimited(cap):
    result = spend([1e6] * 3, max_cost_usd=cap, max_iterations=3)
    assert result.iterations == 3
    assert result.stop_reason == "max_iterations"
    assert "fullsend.max_cost_usd" not in root_span()["attributes"]


@pytest.mark.parametrize("cap", [-1, math.nan, math.inf, -math.inf, True, "5", 10**400])
def test_a_bad_cap_is_refused_before_anything_runs(cap):
    with pytest.raises(ConfigError, match="max_cost_usd"):
        Run("test", max_cost_usd=cap)
    assert run_dirs() == []


def test_a_budget_that_is_spent_exactly_is_spent():
    result = spend([0.1, 0.7, 1], max_cost_usd=0.8, max_iterations=3)
    assert result.total_cost_usd < 0.8
    assert result.iterations == 2
    assert result.over_budget is True
    assert result.outcome == "degraded"
    assert metrics()["over_budget"] is True
    assert (
        events().count("fullsend.retry_suppressed") == events().count("fullsend.cap_reached") == 1
    )


def test_the_tolerance_is_a_billionth():
    assert spend([1 - 2e-9, 1], max_cost_usd=1, max_iterations=2).iterations == 2


@pytest.mark.parametrize("iterations", [None, 1, 2])
def test_running_out_of_iterations_is_not_over_budget(iterations, caplog):
    result = spend([0.9, 9] if iterations == 2 else [9], max_cost_usd=1, max_iterations=iterations)
    assert result.over_budget is False
    assert result.stop_reason == "max_iterations"
    assert "over_budget" not in metrics()
    assert root_span()["attributes"]["fullsend.over_budget"] is False
    assert "has reached the $1.00 cap" in caplog.text
    assert "not started" not in caplog.text


def test_a_retry_that_never_reached_validation_counts():
    with Run("test", max_cost_usd=1, max_iterations=2) as run:
        for iteration in run:
            iteration.record(cost_usd=1)
            iteration.fail("the repository could not be read")
            continue
    assert run.result.over_budget


def test_a_crash_is_not_over_budget_and_still_writes_metrics():
    with pytest.raises(OSError, match="boom"), Run(max_cost_usd=1, max_iterations=2) as run:
        for iteration in run:
            iteration.record(cost_usd=5)
            raise OSError("boom")
    assert run.result.over_budget is False
    assert metrics()["stop_reason"] == "error"
    assert metrics()["total_cost_usd"] == 5


def test_the_sweep_completes_a_run_that_stays_marked():
    with Run("test", max_cost_usd=2, max_iterations=5) as run:
        tries = []
        for iteration in run:
            iteration.record(cost_usd=1)
            tries.append(iteration)
        assert run.result.outcome == "degraded"
        tries[0].succeed()
    assert run.result.outcome == "complete"
    assert run.result.over_budget is True


@pytest.mark.parametrize(
    ("cap", "cost", "warned"), [(1, None, 1), (1, 0, 1), (1, 0.1, 0), (0, 0, 0)]
)
def test_zero_cost_is_announced_only_under_a_cap(cap, cost, warned, caplog):
    spend([cost], max_cost_usd=cap)
    assert events().count("fullsend.zero_cost") == caplog.text.count("reported no cost") == warned


def model(cap, max_iterations, script):
    """(iterations, total, over_budget, stop_reason) by the contract's text."""
    total = Fraction(0)
    for number, (cost, ending) in enumerate(script, 1):
        total += cost
        if ending in ("verified", "error", "unverified"):
            return number, total, False, ending
        if number == max_iterations:
            return number, total, False, "max_iterations"
        if cap and total >= cap * (1 - Fraction(1, 10**9)):
            return number, total, True, "max_cost_usd"
    raise AssertionError("the script is too short")


def play(run, script, own_loop):
    def act(iteration):
        cost, ending = script[iteration.number - 1]
        iteration.record(cost_usd=float(cost))
        if ending == "error":
            raise ZeroDivisionError
        if ending == "verified":
            iteration.succeed()
        if ending == "fail":
            iteration.fail("no")
        return ending in ("verified", "unverified")

    if not own_loop:
        for iteration in run:
            if act(iteration):
                break
        return
    while True:
        with run.iteration() as iteration:
            if act(iteration):
                return


def test_random_runs_agree_with_a_model_in_exact_fractions():
    rng, seen = random.Random(97), set()
    endings = ["retry"] * 8 + ["fail"] * 4 + ["verified", "error", "unverified"]
    for _ in range(1500):
        unit = Fraction(1, rng.choice([1, 10, 100, 1000, 10**6]))
        count = rng.randint(1, 8)
        script = [(unit * rng.randint(0, 9), rng.choice(endings)) for _ in range(count)]
        on_the_boundary = sum(cost for cost, _ in script[: rng.randint(1, count)])
        cap = rng.choice([0, on_the_boundary, on_the_boundary, unit * rng.randint(1, 30)])
        run = Run(max_cost_usd=float(cap), max_iterations=count, output_dir=False)
        try:
            with run:
                play(run, script, own_loop=rng.random() < 0.5)
        except ZeroDivisionError:
            pass
        iterations, total, over_budget, stop_reason = model(cap, count, script)
        result = run.result
        assert result.iterations == iterations, (cap, script)
        assert result.over_budget == over_budget, (cap, script)
        assert result.stop_reason == stop_reason, (cap, script)
        assert result.total_cost_usd == pytest.approx(float(total), rel=1e-12)
        seen.add(stop_reason)
    assert len(seen) == 5


def test_a_refusal_that_the_caller_catches_is_announced_once():
    with Run("test", max_cost_usd=1) as run:
        with run.iteration() as iteration:
            iteration.record(cost_usd=1)
        for _ in range(2):
            with pytest.raises(BudgetExhausted, match=r"\$1.00 of \$1.00"):
                run.iteration()
    assert run.result.outcome == "degraded"
    assert events().count("fullsend.retry_suppressed") == 1
