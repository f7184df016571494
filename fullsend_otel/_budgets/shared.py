"""A budgets file together with its store."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from fullsend_otel._budgets import ledger, migrations, orders, summaries
from fullsend_otel._budgets.database import Database
from fullsend_otel._config.budgets import BudgetsFile, load_budgets
from fullsend_otel._core.shared_budget import Account, Balance, Budget, Grant
from fullsend_otel._core.stop import Order
from fullsend_otel._stores.metrics import Metrics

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

    def live_runs(self) -> list[Metrics]:
        """Return the latest summary of each run that is still going, on any machine."""
        return self._migrated(lambda db: summaries.live(db, time.time()))

    def stop(self, run_ids: Sequence[str], order: Order) -> None:
        """Ask these runs to stop. Each finds the request when it next calls the store."""
        self._migrated(lambda db: orders.add(db, run_ids, {}, order))

    def freeze(self, budget: Budget, scope: Mapping[str, str], order: Order) -> None:
        """Stop and refuse the runs of each account that matches `scope`. Empty matches all."""
        self._migrated(lambda db: orders.add(db, [budget.id], scope, order))

    def lift(self, budget: Budget, scope: Mapping[str, str], order: Order) -> bool:
        """Lift the freeze that has exactly this scope, and return whether there was one."""
        return self._migrated(lambda db: orders.lift(db, budget.id, scope, order))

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
