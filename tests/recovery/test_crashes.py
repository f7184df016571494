"""Runs that are killed, forked, or left without a disk."""

import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest

from support import (
    COMMAND,
    RECORDINGS,
    cli,
    costing,
    forked_command,
    metrics,
    python,
    run_dir,
    run_dirs,
    spans,
    wait_for,
)
from support.kill_runs import kill_runs

LIBRARY_RUN = """
    from fullsend_otel import Run
    with Run("doomed", max_cost_usd=9, max_iterations=3) as run:
        for iteration in run:
            iteration.record(cost_usd=1.25, model="gpt-5.5", input_tokens=200_000)
            if iteration.number == 2:
                {last}
                print("ready", flush=True)
                time.sleep(100)
"""


def started(argv):
    process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def test_a_killed_library_run_is_recovered_once_and_a_live_one_is_not(collector):
    with started(python(LIBRARY_RUN.format(last="pass"))) as process:
        process.send_signal(signal.SIGSTOP)  # silent, but alive
        assert "1 still running" in cli("send", env=collector.env).stderr
        assert not (run_dir() / "metrics.json").exists()
        process.kill()
    for _ in range(2):
        assert cli("send", env=collector.env).returncode == 0
    found = metrics()
    assert found["stop_reason"] == "killed"
    assert found["iterations"] == 2
    assert found["spend_usd"] == 2.5
    assert [s["name"] for s in collector.spans] == ["chat gpt-5.5", "agent"] * 2 + ["run"]
    assert collector.spans == spans()
    assert collector.named("agent")[1]["status"] == {"code": 2, "message": "killed"}


def test_a_killed_command_keeps_the_estimate_of_its_open_iteration():
    agent = ["sh", "-c", 'cat "$0"; sleep 100', RECORDINGS / "claude/sigkill_partial.jsonl"]
    with started([*COMMAND, "run", *agent]) as process:
        next(line for line in process.stdout if b"msg_mock_3" in line)
        process.kill()
    cli("send")
    assert metrics()["stop_reason"] == "killed"
    assert metrics()["cost_source"] == "estimated"
    assert metrics()["spend_usd"] == pytest.approx(0.048075 + 0.004725 - 0.000075)


def test_torn_last_lines_lose_only_themselves(collector):
    with started(python(LIBRARY_RUN.format(last="pass"))) as process:
        process.kill()
    for name in ("journal.jsonl", "run-telemetry.jsonl"):
        with (run_dir() / name).open("a") as file:
            file.write('{"state":{"usa')
    assert cli("send", env=collector.env).returncode == 0
    assert collector.named("run")[0]["attributes"]["total_cost_usd"] == 2.5
    assert len(collector.named("agent")) == 2
    assert metrics()["cost_source"] == "unknown"  # the torn line may have held a cost


def test_a_journal_with_only_its_header_is_not_recovered_as_free(collector):
    with started(python(LIBRARY_RUN.format(last="pass"))) as process:
        process.kill()
    journal = run_dir() / "journal.jsonl"
    journal.write_text(journal.read_text().splitlines(keepends=True)[0])
    done = cli("send", env=collector.env)
    assert done.stderr.count("warning") == done.stderr.count("spent an unknown amount") == 1
    assert collector.named("run")[0]["attributes"]["fullsend.cost_source"] == "unknown"


def test_a_forked_worker_does_not_keep_a_dead_run_alive():
    note_pid = "open('pid', 'w').write(str(os.getpid())), print(flush=True)"
    worker = f"os.fork() or ({note_pid}); time.sleep(100)"
    with started(python(LIBRARY_RUN.format(last=worker))) as process:
        process.kill()
    try:
        cli("send")
        assert metrics()["stop_reason"] == "killed"
    finally:
        os.kill(int(Path("pid").read_text()), signal.SIGKILL)


def test_forked_workers_add_their_costs_and_leave_the_files_alone():
    program = """
        import random
        from fullsend_otel import Run
        random.seed(1)
        with Run("parent", max_cost_usd=4, max_iterations=5) as run:
            for iteration in run:
                for _ in range(4):
                    if os.fork() == 0:
                        iteration.record(cost_usd=0.5)
                        with Run("worker", output_dir="workers"): pass
                        sys.exit(0)  # through the parent's `with` block
                for _ in range(4):
                    assert os.wait()[1] == 0
    """
    subprocess.run(python(program), check=True)
    assert metrics()["total_cost_usd"] == 4
    assert metrics()["over_budget"] is True
    assert [span["name"] for span in spans()] == ["agent", "agent", "run"]
    assert len({spans(worker)[0]["spanId"] for worker in run_dirs("workers")}) == 8


def test_many_runs_share_an_output_directory():
    processes = [
        subprocess.Popen([*forked_command(), "run", "-q", *costing(cost)], stdin=subprocess.DEVNULL)
        for cost in range(1, 9)
    ]
    assert [process.wait() for process in processes] == [0] * 8
    assert sorted(metrics(each)["total_cost_usd"] for each in run_dirs()) == list(range(1, 9))


OVER_BUDGET = ["--max-cost-usd", 2, "--warn-at", 1, "--max-iterations", 9, "--validate", "false"]


def check_only_one_fault_was_reported(done, collector, text):
    assert done.returncode == 124
    assert done.stderr.count(text) == 1
    assert "Traceback" not in done.stderr
    assert [span["name"] for span in collector.spans] == ["agent", "validation"] * 2 + ["run"]


def test_an_unwritable_directory_leaves_the_cap_and_the_export(collector):
    Path("file").write_text("")
    flags = [*OVER_BUDGET, "--output-dir", "file/runs", "--export-timeout", 30]
    done = cli("run", *flags, *costing(1), env=collector.env)
    check_only_one_fault_was_reported(done, collector, "cannot write")


def test_a_full_disk_leaves_the_cap_and_the_export(collector):
    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))

    # Neither Python nor coverage may write a file of its own.
    env = collector.env | {"PYTHONDONTWRITEBYTECODE": "1", "COVERAGE_PROCESS_CONFIG": ""}
    done = cli("run", *OVER_BUDGET, *costing(1), env=env, preexec_fn=fill_disk)
    assert done.returncode == 2 and "cannot be read: File too large" in done.stderr
    collector.requests.clear()
    collector.spans.clear()
    done = cli("run", *OVER_BUDGET, "--no-proxy", *costing(1), env=env, preexec_fn=fill_disk)
    check_only_one_fault_was_reported(done, collector, "cannot write")


def test_a_run_directory_that_the_agent_deletes_is_made_again(collector):
    # Not `rm -r`, which fails if the exporter notes a delivery in the directory at that moment.
    agent = ["sh", "-c", '[ "$FULLSEND_ITERATION" = 1 ] || mv runs gone; "$@"', "sh", *costing(1)]
    done = cli("run", *OVER_BUDGET, "--export-timeout", 30, *agent, env=collector.env)
    assert cli("send", env=collector.env).returncode == 0
    check_only_one_fault_was_reported(done, collector, "was deleted")
    assert metrics()["total_cost_usd"] == 2


def test_a_run_whose_files_fell_behind_is_not_recovered_as_cheap():
    fill_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))"
    with started(
        python(LIBRARY_RUN.format(last=f"{fill_disk}; iteration.record(cost_usd=5)"))
    ) as process:
        wait_for((run_dir() / "incomplete").exists)
        process.kill()
    cli("send")
    assert metrics()["spend_usd"] == 2.5
    assert metrics()["cost_source"] == "unknown"


def test_another_programs_metrics_json_hides_no_run(collector):
    cli("run", *costing(1))
    Path("runs/metrics.json").write_text('{"accuracy": 0.9}')
    cli("send", env=collector.env)
    assert len(collector.named("run")) == 1


def test_a_name_that_is_not_unicode_loses_no_span(collector):
    flags = [*OVER_BUDGET, "--name", os.fsdecode(b"caf\xe9"), "--export-timeout", 30]
    done = cli("run", *flags, *costing(1), env=collector.env)
    check_only_one_fault_was_reported(done, collector, "not valid Unicode")
    assert metrics()["agent"] == "caf?"


def test_no_dollar_is_lost_when_runs_are_killed_at_random(tmp_path):
    outcome = kill_runs(count=12, seed=4, folder=tmp_path)
    assert outcome["faults"] == []
    assert outcome["killed"] > 0
    assert outcome["usd_due"] > 0
