"""A budgets file and its store, with what the commands do to them."""

from __future__ import annotations

import math
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from fullsend_otel._budgets import ledger, migrations
from fullsend_otel._budgets.database import (
    database_at,
)
from fullsend_otel._budgets.history import live_summaries
from fullsend_otel._budgets.orders import add_stop_request, lift_freeze
from fullsend_otel._config.budgets import BudgetsFile, load_budgets
from fullsend_otel._core.shared_budget import Account, Balance, Budget, Grant
from fullsend_otel._core.stop import StopRequest
from fullsend_otel._stores.run_record import RunRecord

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
