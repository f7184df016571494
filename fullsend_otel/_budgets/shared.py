"""A budgets file together with its store."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from fullsend_otel._budgets import ledger, migrations
from fullsend_otel._budgets.database import Database
from fullsend_otel._config.budgets import BudgetsFile, load_budgets
from fullsend_otel._core.shared_budget import Account, Balance, Grant


class SharedBudgets:
    """Making one checks the file and the store's address, but connects to nothing."""

    def __init__(self, path: Path) -> None:
        self.file: BudgetsFile = load_budgets(path)
        self.database = Database(self.file.store, self.file.store_origin, self.file.store_base)

    def balances(self, at: float) -> list[Balance]:
        """Every account of the windows that hold the time `at`."""
        now = time.time()
        return self.database.transact(
            lambda db: [
                balance
                for budget in self.file.budgets
                for balance in ledger.window_balances(db, budget, at, now)
            ]
        )

    def grant(self, account: Account, grant: Grant) -> Balance:
        grant_id = uuid.uuid4().hex
        return self.database.transact(lambda db: ledger.add_grant(db, grant_id, account, grant))

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """The store as it is now, for queries that may take long. Raises `StoreError`."""
        self.database.transact(migrations.migrate)
        with self.database.snapshot() as db:
            yield db
