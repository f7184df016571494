"""Processes that draw on one budget neither overdraw it nor strand money, whatever befalls them."""

import json
import random
import signal
import sqlite3
import subprocess
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from support import cli, faulty_api, metrics, python, run_dirs, wait_for
from support.budgets import accounts, define

LIMIT, GRANT, PROCESSES = 1.0, 0.2, 4
MOST_FOR_A_REQUEST = 0.021
# An hour ends at this time, by the clock of the workers.
BOUNDARY = datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp()
SHIFTED = """
real = time.time
time.time = lambda: real() + float(open("shift").read())
"""
WORKER = """
import httpx, logging, random
from fullsend_otel import Run, instrument_http
logging.disable()
instrument_http()
url, rng, client = sys.argv[1], random.Random(sys.argv[2]), httpx.Client()
while not os.path.exists("end"):
    prices = {"gpt-5": {"input": 1, "output": 10}}
    tried_at = time.time()
    with Run(max_cost_usd=rng.choice([None, 5]), prices=prices) as run:
        for iteration in run:
            for _ in range(rng.randint(1, 6)):
                plan = {"tokens": rng.randint(200, 2000), "delay": rng.random() / 10}
                plan["sent_at"] = tried_at = time.time()
                body = {"model": "gpt-5", "messages": [{"content": "Hi"}], "max_tokens": 2000}
                client.post(url, json=body, headers={"x-plan": json.dumps(plan)}, timeout=60)
            iteration.succeed()
    if run.result.stop_reason == "shared_budget":
        with open("refusals", "a") as log:
            print(json.dumps([tried_at, time.time(), run.result.reason]), file=log)
        time.sleep(0.2)
"""


def set_clock(moment):
    Path("next").write_text(str(moment - time.time()))
    Path("next").replace("shift")


def command(*arguments):
    program = python(SHIFTED + "from fullsend_otel._cli import main; main()")
    subprocess.run([*program, *arguments, "--reason=a test"], check=True, capture_output=True)


@pytest.mark.parametrize("seed", [1, 2])
def test_no_window_is_overdrawn_and_each_dollar_is_booked_once(store, request, seed):
    rng = random.Random(seed)
    settings = "lease_seconds: 2\nstore: sqlite:///store"
    define(f"{{name: all, window: hour, max_cost_usd: {LIMIT}}}", settings=settings)
    set_clock(BOUNDARY - 600)
    served_at = []
    with faulty_api.faulty_api() as api, ExitStack() as stack:

        def start():
            argv = [*python(SHIFTED + WORKER), api.url, str(rng.random())]
            process = stack.enter_context(subprocess.Popen(argv))
            stack.callback(process.kill)
            return process

        def kill():
            workers.pop(rng.randrange(PROCESSES)).kill()
            workers.append(start())

        def pause():
            (paused := rng.choice(workers)).send_signal(signal.SIGSTOP)
            time.sleep(2.5)
            paused.send_signal(signal.SIGCONT)

        def outage():
            if store:
                request.getfixturevalue("postgres").crash()
                request.getfixturevalue("postgres").start()
                return
            with closing(sqlite3.connect("store", timeout=60)) as other:
                other.execute("BEGIN EXCLUSIVE")
                time.sleep(1)

        def freeze():
            command("freeze", "all")
            command("freeze", "all", "--lift")

        def end_the_window():
            set_clock(BOUNDARY)
            served_at.append(len(api.log))

        def grant():
            command("grant", "all", "--usd", str(GRANT))

        workers = [start() for _ in range(PROCESSES)]
        wait_for(lambda: len(api.log) > 10, 60)
        for event in [*rng.sample([kill, grant, pause], 3), end_the_window]:
            event()
        wait_for(lambda: len(api.log) > served_at[0] + 5, 60)
        for event in rng.sample([kill, outage, freeze], 3):
            event()
        Path("refusals").touch()
        seen = len(Path("refusals").read_text().splitlines())
        wait_for(lambda: len(Path("refusals").read_text().splitlines()) > seen + 3 * PROCESSES, 90)
        Path("end").touch()
        assert [worker.wait() for worker in workers] == [0] * PROCESSES
    assert "not booked" not in cli("send").stderr

    first, second = (accounts("--at", f"2026-03-01T{hour}:00")[0] for hour in (11, 12))
    early = sum(each["usd"] for each in api.log[: served_at[0]])
    late = sum(each["usd"] for each in api.log if each["sent_at"] >= BOUNDARY)
    assert early <= LIMIT + GRANT and late <= LIMIT
    assert first["spent_usd"] <= LIMIT + GRANT and second["spent_usd"] <= LIMIT
    booked, kept = (first[key] + second[key] for key in ("spent_usd", "kept_usd"))
    # A process may be killed as it makes a run's directory, before any record or request.
    recorded = [metrics(each) for each in run_dirs() if (each / "metrics.json").exists()]
    assert booked == pytest.approx(sum(record["spend_usd"] for record in recorded))
    assert booked - 1e-6 <= api.served() <= booked + kept + 1e-6
    assert all(account["reserved_usd"] == account["kept_usd"] for account in (first, second))

    # Each process may have a request in flight. One that is killed or paused has drawn ahead, too.
    unseen = (PROCESSES + 3 * 2.25) * MOST_FOR_A_REQUEST
    assert kept <= unseen and second["spent_usd"] > LIMIT - unseen
    for tried_at, at, reason in map(json.loads, Path("refusals").read_text().splitlines()):
        if "froze" in reason or "cannot be used" in reason:
            continue
        before = [each for each in api.log if each["sent_at"] <= at]
        if tried_at > BOUNDARY + 1:
            before = [each for each in before if each["sent_at"] >= BOUNDARY]
        assert sum(each["usd"] for each in before) > LIMIT - unseen, (at - BOUNDARY, reason)
