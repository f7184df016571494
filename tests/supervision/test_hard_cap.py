import asyncio
import subprocess
from pathlib import Path

import pytest

from fullsend_otel import Run

from support import COMMAND, RECORDINGS, cli, events, metrics, python, spans, wait_for
from support.agents import stand_in

HARD = ["run", "--no-proxy", "--max-cost-usd", 1]
SPENDER = """
    def leave(number, frame):
        open("signal", "w").write(signal.Signals(number).name)
        sys.exit(0)
    signal.signal(signal.SIGINT, leave)
    open("work", "w").close()
    cost(0.5); cost(1.0)
    time.sleep(100)
"""


@pytest.mark.parametrize(("iterations", "over_budget"), [(1, False), (2, True)])
def test_the_agent_is_interrupted_and_only_a_due_retry_is_over_budget(iterations, over_budget):
    done = cli(*HARD, "--max-iterations", iterations, *python(SPENDER))
    assert done.returncode == 124
    assert Path("signal").read_text() == "SIGINT"
    assert metrics()["stop_reason"] == "max_cost_usd"
    assert metrics()["iterations"] == 1
    assert metrics().get("over_budget", False) == over_budget
    assert ("fullsend.retry_suppressed" in events()) == over_budget


def test_work_that_was_finished_before_the_interruption_is_kept():
    done = cli(*HARD, "--max-iterations", 2, "--validate", "test -f work", *python(SPENDER))
    assert done.returncode == 0
    assert ("over_budget" in metrics()) is False
    assert Path("signal").exists() is True


def test_sigterm_and_sigkill_follow():
    agent = """
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: print(signal.Signals(number).name, flush=True))
        cost(1)
        while True: time.sleep(1)
    """
    assert cli(*HARD, *python(agent)).stdout.split()[2:] == ["SIGINT", "SIGTERM"]
    assert spans(name="agent")[0]["attributes"]["exit_code"] == 137


def test_a_last_word_that_reaches_the_cap_fails_nothing():
    agent = ["sh", "-c", 'cat "$0"; sleep 0.3', RECORDINGS / "claude/success.jsonl"]
    done = cli("run", "--hard-cap", "--max-cost-usd", 0.05, *agent)
    assert done.returncode == 0
    assert ("interrupting" in done.stderr) is False


@pytest.mark.parametrize(("seconds", "status"), [(0.4, 0), (100, 124)])
def test_a_script_that_is_slow_to_exit_gets_time_for_it_but_not_for_ever(seconds, status):
    agent = f"""
        cost(1.2)
        end = time.monotonic() + {seconds}
        while time.monotonic() < end: pass
    """
    done = cli(*HARD, *python(agent))
    assert (done.returncode, "interrupting" in done.stderr) == (status, bool(status))


@pytest.mark.parametrize(
    ("own", "given"),
    [
        ([], ["--max-budget-usd 1", "--max-budget-usd 0.6"]),
        (["--max-budget-usd", "0.8"], ["--max-budget-usd 0.8", "--max-budget-usd 0.6"]),
        (["--max-budget-usd=5"], ["--max-budget-usd 1", "--max-budget-usd 0.6"]),
        (["--", "task"], ["--max-budget-usd 1 -- task", "--max-budget-usd 0.6 -- task"]),
    ],
)
def test_claude_is_given_the_remainder(own, given):
    stand_in("claude", "echo '{\"total_cost_usd\": 0.4}'; false")
    cli(*HARD, "--max-iterations", 2, "./claude", *own)
    cli(*HARD, "--soft-cap", "./claude", *own)
    assert Path("argv").read_text().splitlines() == [*given, " ".join(own)]


def test_tokens_with_no_price_are_not_retried():
    agent = [
        "--max-iterations",
        3,
        "--validate",
        "false",
        "cat",
        RECORDINGS / "pi/unpriced_model.jsonl",
    ]
    done = cli(*HARD, *agent)
    assert done.returncode == 124
    assert metrics()["iterations"] == 1
    assert "my-local-model has no known price; give one with --prices" in metrics()["reason"]
    assert "$0.00" not in done.stderr
    Path("prices.json").write_text('{"my-local-model": {"input": 1, "output": 1}}')
    assert cli(*HARD, "--prices", "prices.json", *agent).returncode == 1


def test_a_soft_cap_counts_estimates_too():
    flags = "--soft-cap --max-cost-usd 0.01 --max-iterations 3 --model gpt-5.5 --validate false"
    done = cli("run", *flags.split(), "cat", RECORDINGS / "codex/success.jsonl")
    assert done.returncode == 124
    found = metrics()
    assert (found["iterations"], found["total_cost_usd"], found["over_budget"]) == (1, 0, True)


def test_tokens_with_no_price_that_go_round_the_proxy_are_a_lower_bound_and_named():
    done = cli("run", "--max-cost-usd", 1, "cat", RECORDINGS / "pi/unpriced_model.jsonl")
    assert "my-local-model has no known price" in done.stderr
    assert metrics()["cost_source"] == "unknown"


def test_the_budget_warning_is_exported_while_the_iteration_runs(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"])
    with Run("test", max_cost_usd=1) as run, run.iteration() as iteration:
        iteration.record(cost_usd=0.8)
        (early,) = wait_for(lambda: list(collector.spans))
        iteration.record(cost_usd=0.1)
    assert early["name"] == "budget_warning"
    assert early["attributes"]["fullsend.spend_usd"] == 0.8
    assert events() == ["fullsend.budget_warning"]


@pytest.mark.parametrize(("iterations", "over_budget"), [(1, False), (2, True)])
def test_a_caller_reads_the_remainder_and_checks_in_flight(iterations, over_budget):
    left = []
    with Run("test", max_cost_usd=1, max_iterations=iterations, hard_cap=True) as run:
        for iteration in run:
            for _ in range(99):
                iteration.check()
                iteration.record(model="gpt-5.5", input_tokens=50_000)
                left.append(iteration.remaining_usd)
    assert left == [0.75, 0.5, 0.25, 0]
    assert run.result.outcome == "degraded"
    assert run.result.over_budget == over_budget


def test_a_refusal_inside_a_task_group_ends_the_run_quietly():
    async def work(iteration):
        iteration.record(cost_usd=1)
        iteration.check()

    async def main():
        with Run("test", max_cost_usd=1) as run, run.iteration() as iteration:
            async with asyncio.TaskGroup() as group:
                group.create_task(work(iteration))
        return run.result

    assert asyncio.run(main()).stop_reason == "max_cost_usd"


def test_a_small_reported_cost_does_not_hide_a_large_estimate():
    with Run("test", max_cost_usd=1, hard_cap=False) as run, run.iteration() as iteration:
        iteration.record(cost_usd=0.01)
        iteration.record(model="claude-sonnet-4-6", output_tokens=200_000)
        assert run.remaining_usd == 0


@pytest.mark.parametrize(("cost", "warns"), [(1.1, False), (5, True)])
def test_usage_that_came_too_late_to_stop_is_warned_of(cost, warns):
    assert ("past the hard cap" in cli(*HARD, *python(f"cost({cost})")).stderr) == warns


def test_a_reader_that_stalls_does_not_blind_the_cap_and_loses_nothing():
    agent = python(
        """
        for number in range(400): print(f"{number:05}" * 20_000)
        cost(1)
        time.sleep(100)
        """
    )
    with subprocess.Popen([*COMMAND, *map(str, HARD), *agent], stdout=subprocess.PIPE) as wrapper:
        wait_for(lambda: list(Path("runs").glob("*/metrics.json")))
        lines = wrapper.stdout.read().decode().splitlines()
    assert metrics()["stop_reason"] == "max_cost_usd"
    assert lines[:-1] == [f"{number:05}" * 20_000 for number in range(400)]
