"""A budgets file and its store as the commands see them, with each run's summary."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from fullsend_otel._budgets import ledger, migrations, schema
from fullsend_otel._budgets.database import Database
from fullsend_otel._budgets.ledger import add_stop_request, lift_freeze
from fullsend_otel._budgets.schema import RELEASED, run_summaries
from fullsend_otel._config.budgets import BudgetsFile, load_budgets
from fullsend_otel._core.shared_budget import Account, Balance, Budget, Grant
from fullsend_otel._core.stop import StopRequest
from fullsend_otel._stores.run_record import RUNNING, RunRecord, rows_of

# --------------------------------------------------------------------------------------------------
# Keeps each run's summary in the store, so that any machine can report on the whole fleet.


def save_summary(db: sa.Connection, run: RunRecord, lease_until: int) -> None:
    """Insert or replace the run's summary, unless the store has its final one."""
    row, models, labels = rows_of(run)
    values = _storable(row) | {"lease_until": lease_until}
    upsert = schema.insert(db, run_summaries).values(values)
    upsert = upsert.on_conflict_do_update(
        index_elements=["run_id"], set_=values, where=run_summaries.c.lease_until != RELEASED
    )
    if db.execute(upsert.execution_options(preserve_rowcount=True)).rowcount:
        for table, rows in ((schema.run_models, models), (schema.run_labels, labels)):
            db.execute(table.delete().where(table.c.run_id == run.run_id))
            if rows:
                db.execute(table.insert(), list(map(_storable, rows)))


def live_summaries(db: sa.Connection, now: float) -> list[RunRecord]:
    """Return the summaries of the runs that are still going and whose leases have not lapsed."""
    leased = run_summaries.c.lease_until > schema.milliseconds(now)
    query = sa.select(run_summaries.c.summary).where(leased, run_summaries.c.outcome == RUNNING)
    return [msgspec.json.decode(summary, type=RunRecord) for summary in db.scalars(query)]


def _storable(row: Any) -> dict[str, Any]:
    """Return the row's fields with each NUL replaced, as PostgreSQL refuses it in text."""
    return {
        name: value.replace("\0", "\ufffd") if isinstance(value, str) else value
        for name, value in row._asdict().items()
    }


# --------------------------------------------------------------------------------------------------
# A budgets file together with its store.

T = TypeVar("T")


class SharedBudgets:
    """A budgets file and its store, with what the commands do to them.

    Making one checks the file and the store's address, but connects to nothing.
    """

    def __init__(self, path: Path) -> None:
        self.file: BudgetsFile = load_budgets(path)
        self.database = Database(self.file.store, self.file.store_origin, self.file.store_base)

    def balances(self, at: float) -> list[Balance]:
        """Return the balance of every account in the windows that hold the time `at`."""
        now = time.time()
        return self.database.transact(
            lambda db: [
                balance
                for budget in self.file.budgets
                for balance in ledger.window_balances(db, budget, at, now)
            ]
        )

    def grant(self, account: Account, grant: Grant) -> Balance:
        """Raise one account's limits, and return its new balance."""
        grant_id = uuid.uuid4().hex
        return self.database.transact(lambda db: ledger.add_grant(db, grant_id, account, grant))

    def live_runs(self) -> list[RunRecord]:
        """Return the latest summary of each run that is still going, on any machine."""
        return self._migrated(lambda db: live_summaries(db, time.time()))

    def stop(self, run_ids: Sequence[str], stop_request: StopRequest) -> None:
        """Ask these runs to stop. Each finds the request when it next calls the store."""
        self._migrated(lambda db: add_stop_request(db, run_ids, {}, stop_request))

    def freeze(self, budget: Budget, scope: Mapping[str, str], stop_request: StopRequest) -> None:
        """Stop and refuse the runs of each account that matches `scope`. Empty matches all."""
        self._migrated(lambda db: add_stop_request(db, [budget.id], scope, stop_request))

    def lift(self, budget: Budget, scope: Mapping[str, str], stop_request: StopRequest) -> bool:
        """Lift the freeze that has exactly this scope, and return whether there was one."""
        return self._migrated(lambda db: lift_freeze(db, budget.id, scope, stop_request))

    def _migrated(self, work: Callable[[sa.Connection], T]) -> T:
        def migrate_first(db: sa.Connection) -> T:
            migrations.migrate(db)
            return work(db)

        return self.database.transact(migrate_first)

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Open an unchanging view of the store for long queries, or raise `StoreError`."""
        self.database.transact(migrations.migrate)
        with self.database.snapshot() as db:
            yield db
