"""Admission to a shared budget after 1,000 runs and after 100,000, and what idle runs cost."""

import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import psutil

from fullsend_otel._budgets.database import database_at, execute_many, insert_text
from fullsend_otel._budgets.ledger import Claim, Step, answer_claims
from fullsend_otel._core.shared_budget import NANO, Account, Budget, Share

from measure import interleaved, row
from support.postgres import Postgres

# All past runs are in the one account that is checked, which is the worst case.
ACCOUNT = Account.of(Budget("all", max_nanos=10**6 * NANO), {}, 0)
# Each process has one run, as a command has. Forking them spares the memory of 200 interpreters.
IDLE_RUNS = """
import os, sys, time
import psycopg
from fullsend_otel import Run, instrument_http
instrument_http()
Run(budgets=sys.argv[1])
for _ in range(200):
    if not os.fork():
        with Run(budgets=sys.argv[1], max_cost_usd=1, output_dir=False):
            print(flush=True)
            time.sleep(3600)
    time.sleep(0.15)
os.wait()
"""


def admission(store, past_runs):
    database = database_at(store)

    def claim(db, step, run_id):
        asked = Claim(step, run_id, run_id, [Share(ACCOUNT)], lease_seconds=60, ahead=NANO)
        return answer_claims(db, [asked], time.time())[0]

    def fill(db):
        claim(db, Step.SETTLE, "first")
        columns = "run_id", "account_id", "granted_nanos", "booked_nanos", "lease_until"
        rows = [
            dict(zip(columns, (f"{n}", ACCOUNT.id, NANO, 1, 0), strict=True))
            for n in range(past_runs)
        ]
        execute_many(db, insert_text("fullsend_holds", columns), rows)

    def admit():
        assert database.transact(lambda db: claim(db, Step.ADMIT, uuid.uuid4().hex)).shares

    database.transact(fill, busy_seconds=300)
    return admit


@contextmanager
def idle_runs(store, folder):
    budgets = Path(folder, "budgets.yaml")
    budgets.write_text(f"budgets: [{{name: all, max_cost_usd: {10**6}}}]")
    argv, env = [sys.executable, "-c", IDLE_RUNS, budgets], {"FULLSEND_OTEL_STORE": store}
    apart = {"stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(argv, env=os.environ | env, **apart) as process:
        try:
            assert all(process.stdout.readline() for _ in range(200))
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def share_of_a_core(server, seconds=60):
    """The time of a connection's process counts once that has ended."""
    process = psutil.Process(server.pid)
    before = sum(process.cpu_times()[:4])
    time.sleep(seconds)
    return (sum(process.cpu_times()[:4]) - before) / seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Postgres() as server:
        stores = {
            "SQLite": [f"sqlite:///{scratch}/{name}" for name in ("few", "many")],
            "PostgreSQL": [server.new_database(), server.new_database()],
        }
        for kind, (few, many) in stores.items():
            times = interleaved(100, few=admission(few, 1000), many=admission(many, 100_000))
            row(f"admission after 100,000 runs / 1,000, {kind}", times["many"], times["few"], 1.2)
        admit = admission(store := server.new_database(), 1000)
        alone = interleaved(100, admit=admit)["admit"]
        with idle_runs(store, scratch):
            share = share_of_a_core(server)
            beside = interleaved(100, admit=admit)["admit"]
        row("admission beside 200 idle runs / none, PostgreSQL", beside, alone)
        print(f"200 idle commands use {share:.0%} of a core of the PostgreSQL server; target 20%")
