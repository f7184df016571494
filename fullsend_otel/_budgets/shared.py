"""A budgets file and its store as the commands see them, with each run's summary."""

from __future__ import annotations

import math
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from fullsend_otel._budgets import ledger, migrations, schema
from fullsend_otel._budgets.database import Database, database_at
from fullsend_otel._budgets.orders import add_stop_request, lift_freeze
from fullsend_otel._budgets.schema import (
    RELEASED,
    execute_in,
    execute_many,
    insert_text,
    run_summaries,
    select_in,
)
from fullsend_otel._config.budgets import BudgetsFile, load_budgets
from fullsend_otel._core.shared_budget import Account, Balance, Budget, Grant
from fullsend_otel._core.stop import StopRequest
from fullsend_otel._stores.run_record import RUNNING, LabelRow, ModelRow, RunRecord, RunRow, rows_of

# --------------------------------------------------------------------------------------------------
# Keeps each run's summary in the store, so that any machine can report on the whole fleet.


_SAVE_RUN = insert_text("fullsend_run_summaries", ("lease_until", *RunRow._fields), "run_id")
_ADD_MODEL = insert_text("fullsend_run_models", ModelRow._fields)
_ADD_LABEL = insert_text("fullsend_run_labels", LabelRow._fields)
_LEASES = "SELECT run_id, lease_until FROM fullsend_run_summaries WHERE run_id IN :keys"


def save_summaries(db: sa.Connection, runs: Sequence[tuple[RunRecord, int]]) -> None:
    """Insert or replace each run's summary, with its lease, unless the store has its final one."""
    stored = select_in(db, _LEASES, [run.run_id for run, _ in runs])
    leases = {row.run_id: row.lease_until for row in stored}
    summaries, models, labels = [], [], []
    # A run that takes over from an outer run may have two reservations at once.
    for run, lease_until in {each[0].run_id: each for each in runs}.values():
        if leases.get(run.run_id) == RELEASED:
            continue
        row, its_models, its_labels = rows_of(run)
        summaries.append(_storable(row) | {"lease_until": lease_until})
        models += [_storable(each) for each in its_models]
        labels += [_storable(each) for each in its_labels]
    replaced = [run_id for run_id, lease_until in leases.items() if lease_until != RELEASED]
    execute_many(db, _SAVE_RUN, summaries)
    execute_in(db, "DELETE FROM fullsend_run_models WHERE run_id IN :keys", replaced)
    execute_in(db, "DELETE FROM fullsend_run_labels WHERE run_id IN :keys", replaced)
    execute_many(db, _ADD_MODEL, models)
    execute_many(db, _ADD_LABEL, labels)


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
        self.database = database_at(self.file.store, self.file.store_origin, self.file.store_base)

    def balances(self, at: float) -> list[Balance]:
        """Return the balance of every account in the windows that hold the time `at`."""
        now = time.time()
        return self._migrated(
            lambda db: [
                balance
                for budget in self.file.budgets
                for balance in ledger.window_balances(db, budget, at, now)
            ]
        )

    def grant(self, account: Account, grant: Grant) -> Balance:
        """Raise one account's limits, and return its new balance."""
        grant_id = uuid.uuid4().hex
        return self._migrated(lambda db: ledger.add_grant(db, grant_id, account, grant))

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
        self._migrate()
        return self.database.transact(work)

    def _migrate(self) -> None:
        """Bring the store up to date, however long that takes."""
        if not self.database.transact(migrations.is_up_to_date):
            self.database.transact(migrations.migrate, busy_seconds=math.inf)

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Open an unchanging view of the store for long queries, or raise `StoreError`."""
        self._migrate()
        with self.database.snapshot() as db:
            yield db


# --------------------------------------------------------------------------------------------------
# Lets one run, of all machines, resume a packed one.

_CLAIM = "INSERT INTO fullsend_resumes VALUES (:stopped_id, :run_id) ON CONFLICT DO NOTHING"
_CLAIMED_BY = "SELECT run_id FROM fullsend_resumes WHERE stopped_id = :stopped_id"
_RELEASE = "DELETE FROM fullsend_resumes WHERE stopped_id = :stopped_id AND run_id = :run_id"


def claim_resume(database: Database, stopped_id: str, run_id: str) -> str:
    """Claim a stopped run for `run_id`, and return who has it. An empty `run_id` only asks."""

    def claim(db: sa.Connection) -> str:
        migrations.migrate(db)
        if run_id:
            db.execute(schema.text(_CLAIM), {"stopped_id": stopped_id, "run_id": run_id})
        return db.scalar(schema.text(_CLAIMED_BY), {"stopped_id": stopped_id}) or ""

    return database.transact(claim)


def release_resume(database: Database, stopped_id: str, run_id: str) -> None:
    """Give up the claim of `run_id` to a stopped run, if it has it."""
    claim = {"stopped_id": stopped_id, "run_id": run_id}
    database.transact(lambda db: db.execute(schema.text(_RELEASE), claim))
