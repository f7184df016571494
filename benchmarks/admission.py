"""Admission to a shared budget that has seen 1,000 runs, and one that has seen 100,000."""

import tempfile
import time
import uuid

from fullsend_otel._budgets import schema
from fullsend_otel._budgets.database import Database
from fullsend_otel._budgets.ledger import RunAccounts
from fullsend_otel._core.shared_budget import NANO, Account, Budget, Spend

from measure import interleaved, row
from support.postgres import Postgres

# All past runs are in the one account that is checked, which is the worst case.
ACCOUNT = Account.of(Budget("all", max_nanos=10**6 * NANO), {}, 0)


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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Postgres() as server:
        stores = {
            "SQLite": [f"sqlite:///{scratch}/{name}" for name in ("few", "many")],
            "PostgreSQL": [server.new_database(), server.new_database()],
        }
        for kind, (few, many) in stores.items():
            times = interleaved(100, few=admission(few, 1000), many=admission(many, 100_000))
            row(f"admission after 100,000 runs / 1,000, {kind}", times["many"], times["few"], 1.2)
