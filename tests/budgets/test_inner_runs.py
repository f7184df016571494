"""A run inside a run counts once toward the outer run's budgets, and is held to what is left."""

import contextvars
import json
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from fullsend_otel import Run

from support import cli, costing, forked_command, python, run_dirs, wait_for
from support.budgets import define, has, select, spend
from support.nesting import by_name

RETRYING = "--max-iterations", "9", "--validate", "false"


def inner(*arguments):
    return [*forked_command(), "run", "--name", "inner", *map(str, arguments)]


@pytest.mark.parametrize("place", ["agent", "quiet agent", "validation"])
def test_it_is_booked_and_reported_once(place):
    define("{name: all, max_cost_usd: 10}")
    arguments = {
        "agent": ["--", *inner(*costing(2))],
        "quiet agent": ["--", *inner("-q", *costing(2))],
        "validation": ["--validate", shlex.join(inner(*costing(2))), *costing(0)],
    }[place]
    assert cli("run", "--name", "outer", "--max-cost-usd", 5, *arguments).returncode == 0
    assert has(spent_usd=2, runs=1, unknown_cost_runs=0)
    assert by_name()["inner"]["outer_run_id"] == by_name()["outer"]["run_id"]
    assert json.loads(cli("report", "--format", "json").stdout)["totals"]["spend_usd"] == 2


def test_it_is_held_to_what_is_left_and_the_next_is_refused():
    define("{name: all, max_cost_usd: 3}")
    judge = shlex.join(inner("--max-cost-usd", 60, *RETRYING, *costing(1)))
    second = shlex.join([*forked_command(), "run", "--name", "second", "touch", "ran"])
    flags = "--name", "outer", "--max-cost-usd", 9, "--validate", f"{judge}; {second}"
    cli("run", *flags, *costing(1))
    runs = by_name()
    assert runs["inner"]["spend_usd"] == 2 and runs["inner"]["stop_reason"] == "shared_budget"
    assert "outer run" in runs["second"]["reason"] and not Path("ran").exists()
    assert has(spent_usd=3, runs=1)


def test_runs_that_follow_each_other_at_once_share_what_is_left():
    define("{name: all, max_cost_usd: 3}")
    agent = python("""
        from fullsend_otel import Run
        for _ in range(9):
            with Run("inner") as run:
                for iteration in run:
                    iteration.record(cost_usd=1)
    """)
    cli("run", "--max-cost-usd", 9, "--", *agent)
    assert has(spent_usd=3)


def test_runs_side_by_side_share_what_is_left():
    define("{name: all, max_cost_usd: 3}")
    agent = python("""
        from fullsend_otel import Run
        from contextvars import Context
        def quickly():
            with Run("quick") as quick, quick.iteration() as iteration:
                iteration.record(cost_usd=2)
        with Run("slow", max_iterations=9) as slow:
            Context().run(quickly)
            for iteration in slow:
                iteration.record(cost_usd=1)
    """)
    cli("run", "--max-cost-usd", 9, "--", *agent)
    assert by_name()["slow"]["spend_usd"] == 1 and has(spent_usd=3)


def test_a_run_in_the_same_process_is_held_to_what_is_left():
    define("{name: all, max_cost_usd: 3}")
    with Run(max_cost_usd=9, budgets="budgets.yaml") as outer, outer.iteration() as iteration:
        iteration.record(cost_usd=1)
        result = spend(1, budgets="budgets.yaml")
    assert result.spend_usd == 2 and result.stop_reason == "shared_budget"
    assert has(spent_usd=3, runs=1)


def test_usage_that_comes_after_the_inner_iteration_is_booked_once():
    define("{name: all, max_cost_usd: 10}")
    agent = python("""
        from fullsend_otel import Run
        with Run("inner") as run:
            with run.iteration() as iteration:
                iteration.record(cost_usd=1)
            iteration.record(cost_usd=2)
    """)
    cli("run", "--max-cost-usd", 9, "--", *agent)
    assert has(spent_usd=3, runs=1)


def test_a_budgets_file_of_its_own_counts_only_if_the_outer_run_has_none(monkeypatch):
    define("{name: all, max_cost_usd: 10}")
    Path("own.yaml").write_text("budgets: [{name: own, max_cost_usd: 10}]")
    agent = inner("--budgets", "own.yaml", "--max-cost-usd", 2, *costing(1))
    assert "own.yaml is not used" in cli("run", "--", *agent).stderr
    monkeypatch.delenv("FULLSEND_OTEL_BUDGETS")
    cli("run", "--", *agent)
    assert has("--budgets", "own.yaml", spent_usd=1, runs=1)


@contextmanager
def taken_over():
    """An inner run that spent $1 before its outer run ended and $2 after. Gives its folder."""
    define("{name: all, max_cost_usd: 10}")
    with Run("outer", max_cost_usd=5, budgets="budgets.yaml") as outer, outer.iteration():
        context = contextvars.copy_context()
        run = context.run(Run("inner", max_cost_usd=5).__enter__)
        with context.run(run.iteration) as iteration:
            iteration.record(cost_usd=1)
    try:
        with context.run(run.iteration) as iteration:
            iteration.record(cost_usd=2)
            wait_for(lambda: has(spent_usd=3, runs=2))
            (directory,) = (each for each in run_dirs() if (each / "booking.json").exists())
            yield directory
    finally:
        context.run(run.__exit__, None, None, None)


def test_a_run_that_took_over_is_stopped_through_the_store_by_its_own_id(store, monkeypatch):
    monkeypatch.setenv("FULLSEND_OTEL_STORE", store or f"sqlite:///{Path('b.sqlite').absolute()}")
    elsewhere = {"XDG_STATE_HOME": str(Path("other").absolute()), "FULLSEND_OTEL_DIR": "none"}
    with taken_over() as directory:
        assert cli("stop", directory.name, "--reason=it loops", env=elsewhere).returncode == 0
        wait_for(lambda: "it loops" in (directory / "journal.jsonl").read_text())
    assert by_name()["inner"]["stop_reason"] == "stopped"


def test_a_takeover_is_stored_as_earlier_releases_stored_it_and_is_booked_once(store):
    with taken_over() as directory:
        booking = json.loads((directory / "booking.json").read_text())
        shutil.copytree(directory, Path("copy", directory.name))
    assert (booking["run_id"], booking["took_over"]) == (f"{directory.name}+", True)
    assert {"run_id": booking["run_id"]} in select(store, "SELECT run_id FROM fullsend_holds")
    assert "booked 1" in cli("send", "copy").stderr
    assert has(spent_usd=3, reserved_usd=0, runs=2)
