"""A block, a forked worker and a process each count toward the run around them, once."""

import asyncio
import contextvars
import json
import multiprocessing
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from fullsend_otel import Run

from support import (
    RECORDINGS,
    cli,
    costing,
    forked_command,
    metrics,
    python,
    run_dirs,
    wait_for,
)
from support.budgets import define, has, spend
from support.faulty_api import PRICES
from support.nesting import by_name, program

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

FORK = multiprocessing.get_context("fork")
CLAUDE = RECORDINGS / "claude/success.jsonl"
CODEX = RECORDINGS / "codex/success.jsonl"
RESPONSE = {"id": "msg_1", "model": "m", "usage": {"input_tokens": 0, "output_tokens": 100_000}}


@pytest.fixture(params=["block", "process"])
def nested(request):
    """Does `body` in a run inside `outer`'s iteration."""

    def run(outer, body, arguments=""):
        argv = program(body, arguments)
        if request.param == "block":
            exec(argv[-1], {})
        else:
            subprocess.run(argv, env=os.environ | outer.env, check=True)

    return run


def reported():
    return json.loads(cli("report", "--format", "json").stdout)["totals"]


def test_all_that_an_inner_run_uses_counts(nested):
    body = "iteration.record(cost_usd=2, model='m', input_tokens=7, turns=3, tool_calls=4)"
    with Run("outer", output_dir=False) as outer, outer.iteration() as iteration:
        iteration.record(cost_usd=1, tool_calls=1)
        nested(iteration, body)
    spent = {"usd": 3, "tokens": 7, "turns": 4, "tool_calls": 5, "iterations": 1}
    assert outer.result.spent == spent and outer.result.cost_source == "reported"
    assert metrics()["outer_run_id"] == outer.result.run_id


@pytest.mark.parametrize("body", ["pass", "iteration.record(model='acme-1', input_tokens=9)"])
def test_a_lower_bound_inside_is_a_floor_outside(nested, body):
    with Run("outer") as outer, outer.iteration() as iteration:
        iteration.record(cost_usd=1)
        nested(iteration, body)
    assert outer.result.spend_usd == 1 and outer.result.cost_source == "unknown"


def test_tokens_with_no_price_end_the_outer_runs_retries(nested):
    with Run("outer", max_cost_usd=1, hard_cap=True, max_iterations=3) as outer:
        for iteration in outer:
            nested(iteration, "iteration.record(model='acme-1', input_tokens=9)")
    assert outer.result.iterations == 1 and "acme-1 has no known price" in outer.result.reason


@pytest.mark.parametrize("limit", ["max_cost_usd", "max_turns"])
def test_an_inner_run_is_held_to_the_outer_runs_hard_limits(nested, limit):
    body = "[(iteration.check(), iteration.record(cost_usd=1)) for _ in range(9)]"
    with Run("outer", hard_cap=True, **{limit: 3}) as outer, outer.iteration() as iteration:
        iteration.record(cost_usd=1)
        nested(iteration, body)
    inner = by_name()["inner"]
    assert inner["spend_usd"] == 2 and inner["stop_reason"] == limit
    assert "outer run" in inner["reason"] and f"outer run's {limit}" in inner["next_step"]


def test_a_response_that_both_runs_record_counts_once(nested):
    with Run("outer", prices=PRICES) as outer, outer.iteration() as iteration:
        iteration.record(RESPONSE)
        nested(iteration, f"iteration.record({RESPONSE})", f"prices={PRICES}")
        nested(iteration, f"iteration.record({RESPONSE | {'id': 'msg_2'}})", f"prices={PRICES}")
        iteration.record(RESPONSE | {"id": "msg_2"})
    assert outer.result.spend_usd == 2


def test_an_estimate_that_is_lowered_inside_is_lowered_outside():
    lines = CLAUDE.read_text().replace('"total_cost_usd":0.053925', '"total_cost_usd":0.01')
    with Run("outer") as outer, outer.iteration(), Run() as inner, inner.iteration() as iteration:
        iteration.feed(lines.splitlines()[:-1])
        assert outer.result.spend_usd > 0.04
        iteration.feed(lines.splitlines()[-1])
    assert outer.result.spend_usd == pytest.approx(0.01)


def test_three_levels_count_once_at_each():
    inner = [*forked_command(), "run", "--name", "inner", "cat", CLAUDE]
    cli("run", "--name", "outer", "--", *forked_command(), "run", "--name", "middle", "--", *inner)
    for run in by_name().values():
        assert run["spend_usd"] == pytest.approx(0.053925) and run["tool_calls"] == 3
    assert len(run_dirs()) == 3 and reported()["spend_usd"] == pytest.approx(0.053925)


@pytest.mark.parametrize("levels", [1, 2])
@pytest.mark.parametrize(
    ("script", "times"), [("{}", 1), ("{} > log; cat log", 1), ("x=$({}); cat other", 2)]
)
def test_an_inner_runs_output_counts_once_whether_or_not_it_is_passed_on(script, times, levels):
    Path("other").write_text(re.sub(r'(thread_id":")', r"\1other", CODEX.read_text()))
    inner = [*forked_command(), "run", "--name", "inner", "--model", "gpt-5", "cat", str(CODEX)]
    if levels == 2:  # The run in the middle does not read the output.
        middle = program(f"subprocess.run({inner}, env=os.environ | iteration.env)")
        inner = [part.replace('"inner", )', '"middle")') for part in middle]
    agent = "sh", "-c", script.format(shlex.join(inner))
    cli("run", "--name", "outer", "--model", "gpt-5", "--", *agent)
    runs = by_name()
    assert runs["outer"]["spend_usd"] == pytest.approx(times * runs["inner"]["spend_usd"]) != 0


def test_an_inner_block_has_the_outer_runs_prices():
    with Run(prices=PRICES) as outer, outer.iteration(), Run() as inner, inner.iteration() as each:
        each.record(RESPONSE)
    assert inner.result.spend_usd == outer.result.spend_usd == 1


def test_an_inner_run_reserves_the_budgets_that_the_outer_run_is_not_under():
    define("{name: pr, per: [work_item], max_cost_usd: 2, optional: true}")
    with Run("batch", budgets="budgets.yaml") as batch, batch.iteration():
        spend(1, budgets="budgets.yaml", work_item_id="acme/api#7", max_cost_usd=9)
    assert batch.result.spend_usd == 2 and has(spent_usd=2, runs=1)


def test_a_run_that_outlives_its_parent_counts_toward_the_run_around_that():
    with Run("top", max_cost_usd=3, hard_cap=True) as top, top.iteration():
        with Run("middle") as middle, middle.iteration():
            context = contextvars.copy_context()
            leaf = context.run(Run("leaf", max_iterations=9).__enter__)
            with context.run(leaf.iteration) as iteration:
                iteration.record(cost_usd=1)
        context.run(lambda: [iteration.record(cost_usd=1) for iteration in leaf])
        context.run(leaf.__exit__, None, None, None)
    assert [run.result.spend_usd for run in (top, middle, leaf)] == [3, 1, 3]
    assert reported()["spend_usd"] == 3


def test_a_task_gets_the_money_that_its_outer_run_releases_as_it_ends():
    async def task(go):
        async with Run("inner", max_cost_usd=3, max_iterations=9) as inner:
            async for iteration in inner:
                iteration.record(cost_usd=1)
                go.set()
                await asyncio.sleep(0.01)
        return inner.result

    async def main():
        async with Run("outer", max_cost_usd=5, budgets="budgets.yaml") as outer:
            with outer.iteration():
                later = asyncio.create_task(task(go := asyncio.Event()))
                await go.wait()
        return await later

    define("{name: all, max_cost_usd: 5}")
    assert asyncio.run(main()).stop_reason == "max_cost_usd" and has(spent_usd=3, reserved_usd=0)


@pytest.mark.parametrize(("printed", "total"), [(2, 2), (0.5, 2.5), (3, 3)])
def test_a_total_that_the_agent_prints_includes_its_inner_run_if_it_can(printed, total):
    done = cli(
        "run", "--name", "outer", "--", *program(f"iteration.record(cost_usd=2); cost({printed})")
    )
    assert by_name()["outer"]["spend_usd"] == total
    assert ("taken to include" in done.stderr) == (printed == 3)


def test_an_inner_process_that_dies_in_silence_makes_a_lower_bound():
    with Run("outer") as outer, outer.iteration() as iteration:
        iteration.record(cost_usd=1)
        subprocess.run(program("os._exit(1)"), env=os.environ | iteration.env)
    assert outer.result.cost_source == "unknown"


@pytest.mark.parametrize("ending", ["ends", "is killed"])
def test_what_no_parent_has_acknowledged_the_inner_run_books_and_reports(ending, collector):
    define("{name: all, max_cost_usd: 10}", settings="lease_seconds: 1")
    body = """
            iteration.record(cost_usd=1, model="m"); open("spent", "w")
            while not os.path.exists("go"): time.sleep(0.02)
            iteration.record(cost_usd=4, model="m")
    """
    outer = python(f"""
        from fullsend_otel import Run
        with Run("outer", max_cost_usd=2, budgets="budgets.yaml") as run, run.iteration() as each:
            each.record(cost_usd=0.5)
            subprocess.Popen({program(body.strip(), "max_cost_usd=6")!r}, env=os.environ | each.env)
            while not os.path.exists("spent"): time.sleep(0.02)
            {"os._exit(1)" if ending == "is killed" else "pass"}
    """)
    with subprocess.Popen(outer, stdout=subprocess.PIPE) as process:
        process.wait()
        Path("go").touch()
        process.stdout.read()  # The inner run has the same stdout.
    cli("send", env=collector.env)
    runs = by_name()
    assert runs["outer"]["spend_usd"] == 1.5 and runs["inner"]["spend_usd"] == 5
    assert runs["inner"]["after_outer_run"]["spend_usd"] == 4
    assert reported().items() >= {"runs": 2, "spend_usd": 5.5}.items()
    assert has(spent_usd=5.5, reserved_usd=0, runs=2)
    fleet = cli("report", "--budgets", "budgets.yaml", "--format", "json", "--by", "model").stdout
    assert json.loads(fleet)["spend_by"]["model"][0]["spend_usd"] == 5
    assert json.loads(fleet)["totals"]["spend_usd"] == 5.5


@pytest.mark.parametrize("starts", ["inside", "after"])
def test_a_task_that_outlives_its_run_is_its_own_run_under_the_same_budgets(starts):
    async def task(outer_ended):
        if starts == "after":
            await outer_ended.wait()
        async with Run("inner", max_cost_usd=50, max_iterations=50) as inner:
            await outer_ended.wait()
            async for iteration in inner:
                iteration.record(cost_usd=1)
        return inner.result

    async def main():
        ended = asyncio.Event()
        async with Run("outer", max_cost_usd=2, budgets="budgets.yaml") as outer:
            with outer.iteration() as iteration:
                iteration.record(cost_usd=1)
                later = asyncio.create_task(task(ended))
                await asyncio.to_thread(wait_for, lambda: len(run_dirs()) > (starts == "inside"))
        ended.set()
        return await later

    define("{name: all, max_cost_usd: 5}")
    result = asyncio.run(main())
    assert result.spend_usd == 4 and result.stop_reason == "shared_budget"
    assert has(spent_usd=5, runs=2) and reported()["spend_usd"] == 5


def test_a_process_that_starts_after_its_run_has_ended_is_under_the_same_budgets():
    define("{name: all, max_cost_usd: 5}")
    with Run(max_cost_usd=1, budgets="budgets.yaml") as outer, outer.iteration() as iteration:
        iteration.record(cost_usd=1)
        env = iteration.env
    cli("run", "--max-cost-usd", 2, *costing(2), env=env)
    assert has(spent_usd=3, runs=2) and reported()["spend_usd"] == 3


def test_a_parent_that_does_not_answer_does_not_hang_the_inner_run():
    waits_briefly = "from fullsend_otel._nesting import ipc; ipc.ANSWER_SECONDS = 0.2"
    pause, wake = (f"os.kill(os.getppid(), signal.{name})" for name in ("SIGSTOP", "SIGCONT"))
    body = f"""
            import psutil; {waits_briefly}; {pause}
            while psutil.Process().parent().status() != psutil.STATUS_STOPPED: pass
            for _ in range(1024): iteration.record(cost_usd=2 / 1024)
            {wake}
    """.strip()
    cli("run", "--name", "outer", "--", *program(body))
    assert by_name()["outer"]["spend_usd"] == reported()["spend_usd"] == 2
    assert "after_outer_run" not in by_name()["inner"]


@pytest.mark.parametrize(
    "mishap",
    [
        "os.kill(os.getppid(), signal.SIGSTOP)",
        "[each.shutdown(socket.SHUT_RDWR) for each in sockets()]",
    ],
    ids=["the outer run is paused", "the connection is lost"],
)
def test_an_inner_run_keeps_to_the_outer_cap_after_a_mishap(mishap):
    agent = python(f"""
        from fullsend_otel import Run
        from fullsend_otel._nesting import ipc
        import psutil, socket
        ipc.ANSWER_SECONDS = 0.5
        def sockets():
            found = psutil.Process().net_connections("unix")
            return [socket.socket(fileno=os.dup(each.fd)) for each in found]
        with Run("inner", max_iterations=50, output_dir=False) as run:
            for iteration in run:
                if iteration.number == 2: {mishap}
                iteration.record(cost_usd=1)
        os.kill(os.getppid(), signal.SIGCONT)
        print(run.result.spend_usd)
    """)
    done = cli("run", "--max-cost-usd", 4, "--", *agent)
    assert (done.stdout, metrics()["spend_usd"]) == ("4.0\n", 4)


def test_an_inner_run_keeps_to_what_was_left_when_its_outer_run_ended():
    with Run("outer", max_cost_usd=3) as outer, outer.iteration() as iteration:
        iteration.record(cost_usd=1)
        context = contextvars.copy_context()
        inner = context.run(Run("inner", max_iterations=9).__enter__)
    context.run(lambda: [iteration.record(cost_usd=1) for iteration in inner])
    context.run(inner.__exit__, None, None, None)
    assert (inner.result.spend_usd, inner.result.stop_reason) == (2, "max_cost_usd")


def test_a_signal_handler_that_raises_does_not_free_the_inner_run():
    agent = python("""
        from fullsend_otel import Run
        def too_slow(*_): raise TimeoutError
        signal.signal(signal.SIGALRM, too_slow)
        with Run("inner", max_iterations=50, output_dir=False) as run:
            os.kill(os.getppid(), signal.SIGSTOP)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            try:
                while True: run.remaining_usd
            except TimeoutError:
                os.kill(os.getppid(), signal.SIGCONT)
            for iteration in run:
                iteration.record(cost_usd=1)
        print(run.result.spend_usd)
    """)
    done = cli("run", "--max-cost-usd", 4, "--", *agent)
    assert (done.stdout, metrics()["spend_usd"]) == ("4.0\n", 4)


def test_nobody_can_win_back_what_others_spent():
    agent = python("""
        from fullsend_otel._core.usage import Usage
        from fullsend_otel._nesting.ipc import inherited_info
        from fullsend_otel._nesting.protocol import InnerTotal
        from fullsend_otel._nesting.ipc import RemoteParent
        cost(1)
        RemoteParent(inherited_info().address).report(InnerTotal({"m": Usage(reported_usd=-1.0)}))
    """)
    assert "ParentGone" in cli("run", "--", *agent).stderr
    assert metrics()["spend_usd"] == 1


def test_forked_workers_count_without_a_run_directory_and_a_run_inside_one_does_too():
    def work():
        iteration.record(RESPONSE)
        with Run("inner", output_dir=False) as inner, inner.iteration() as own:
            own.record(cost_usd=2)

    with Run(output_dir=False, prices=PRICES) as run, run.iteration() as iteration:
        (worker := FORK.Process(target=work)).start()
        worker.join()
        iteration.record(RESPONSE)  # as if the worker had returned it
    assert worker.exitcode == 0 and run.result.spend_usd == 3


def test_a_worker_that_outlives_its_run_is_told_so():
    def work():
        wait_for(Path("ended").exists)
        with pytest.raises(RuntimeError, match="has ended"):
            iteration.record(cost_usd=1)

    with Run() as run, run.iteration() as iteration:
        (worker := FORK.Process(target=work)).start()
    Path("ended").touch()
    worker.join()
    assert worker.exitcode == 0
