"""Admission to a shared budget after 1,000 runs and after 100,000, and what idle runs cost."""

import os
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import psutil

from fullsend_otel._budgets import schema
from fullsend_otel._budgets.database import Database
from fullsend_otel._budgets.ledger import RunAccounts
from fullsend_otel._core.shared_budget import NANO, Account, Budget, Spend

from measure import interleaved, row
from support.postgres import Postgres

# All past runs are in the one account that is checked, which is the worst case.
ACCOUNT = Account.of(Budget("all", max_nanos=10**6 * NANO), {}, 0)
IDLE_RUNS = """
import contextlib, contextvars, sys, time
from fullsend_otel import Run
with contextlib.ExitStack() as runs:
    for _ in range(200):
        run = Run(budgets=sys.argv[1], max_cost_usd=1, output_dir=False)
        contextvars.Context().run(runs.enter_context, run)
    print(flush=True)
    time.sleep(3600)
"""


def admission(store, past_runs):
    database = Database(store)

    def fill(db):
        RunAccounts(db, "first", [ACCOUNT], time.time()).settle(NANO, Spend(NANO))
        ended = {
            "account_id": ACCOUNT.id,
            "granted_nanos": NANO,
            "booked_nanos": 1,
            "lease_until": 0,
        }
        db.execute(schema.holds.insert(), [{"run_id": f"{n}", **ended} for n in range(past_runs)])

    def admit():
        run_id = uuid.uuid4().hex
        admission = database.transact(
            lambda db: RunAccounts(db, run_id, [ACCOUNT], time.time()).reserve(NANO, 60)
        )
        assert admission.admitted

    database.transact(fill, busy_seconds=300)
    return admit


@contextmanager
def idle_runs(store, folder):
    budgets = Path(folder, "budgets.yaml")
    budgets.write_text(f"budgets: [{{name: all, max_cost_usd: {10**6}}}]")
    argv, env = [sys.executable, "-c", IDLE_RUNS, budgets], {"FULLSEND_OTEL_STORE": store}
    with subprocess.Popen(argv, env=os.environ | env, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()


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
        print(f"200 idle runs use {share:.0%} of a core of the PostgreSQL server")
