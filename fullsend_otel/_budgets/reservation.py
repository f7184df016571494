"""A run's share of the shared budgets: reserved before it starts, and booked as it goes."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from fullsend_otel._budgets import ledger
from fullsend_otel._budgets.database import Database, StoreError
from fullsend_otel._config.budgets import BudgetsFile, load_budgets
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.shared_budget import NANO, Account, Balance, nanos
from fullsend_otel._core.text import dollars
from fullsend_otel._log import Warnings, log
from fullsend_otel._stores.run_directory import BOOKING, DamagedRun, RunDirectory

_BOOKING_INTERVAL_SECONDS = 0.25


class Booking(msgspec.Struct):
    """Left in the run directory until the run's spend is booked in full. It holds no password."""

    run_id: str
    store: str
    budgets_file: str
    accounts: list[Account]
    format_version: int = 1


class SharedBudgets:
    """A budgets file and its store. Making one checks both, but connects to nothing."""

    def __init__(self, path: Path) -> None:
        self.file: BudgetsFile = load_budgets(path)
        self.database = Database(self.file.store, self.file.store_origin, self.file.store_base)
        # Those of the run that is to reserve.
        self.scopes: list[dict[str, str]] = []

    def reserve(self, run_id: str, cap_usd: float) -> Reservation:
        now, pairs = time.time(), zip(self.file.budgets, self.scopes, strict=True)
        return Reservation(self, run_id, [Account.of(*pair, now) for pair in pairs], cap_usd)

    def balances(self) -> list[Balance]:
        return self.database.transact(
            lambda db: ledger.balances(db, self.file.budgets, time.time())
        )


class Reservation:
    def __init__(
        self,
        shared: SharedBudgets,
        run_id: str,
        accounts: list[Account],
        cap_usd: float,
    ) -> None:
        file = shared.file
        self._database = shared.database
        self._lease = file.lease_seconds
        self._booking = Booking(run_id, self._database.name, str(file.path), accounts)
        # Why the run may not start, or nothing if it may.
        self.refusal = ""
        self._tightest: Balance | None = None
        self._spent = 0
        self._ended = threading.Event()
        self._warnings = Warnings()

        limits_dollars = any(budget.max_nanos for budget in file.budgets)
        wanted = (max(1, nanos(cap_usd)) if cap_usd else file.default_run_nanos) * limits_dollars
        self._granted = wanted
        try:
            grant = self._database.transact(
                lambda db: ledger.reserve(db, run_id, accounts, wanted, time.time(), self._lease)
            )
        except StoreError as error:
            if file.run_if_unreachable:
                self._warnings.once(f"{error}; running without a reservation", kind="store")
            else:
                self.refusal = f"not started, because {error}"
        else:
            self._granted, self._tightest = grant.nanos, grant.tightest
            if not grant.admitted:
                self.refusal = (
                    f"shared budget {grant.tightest.account} has nothing left: {grant.tightest}"
                )
        whole_cap = cap_usd and self._granted == wanted > 0
        self.granted_usd = 0.0 if self.refusal else cap_usd if whole_cap else self._granted / NANO
        if self.refusal:
            return
        if self._tightest and self._granted < wanted:
            log.warning(
                f"this run is held to {dollars(self.granted_usd)}, all that is left of shared "
                f"budget {self._tightest.account}: {self._tightest}"
            )
        elif self._granted and not cap_usd:
            log.warning(
                f"with no max_cost_usd, this run is held to {dollars(self.granted_usd)} of the "
                f"shared budgets; see default_run_usd in {file.path}"
            )
        threading.Thread(target=self._keep_booking, name="fullsend-booking", daemon=True).start()

    @property
    def budget_name(self) -> str:
        return self._tightest.account.budget.name if self._tightest else ""

    def booking(self) -> bytes:
        return msgspec.json.encode(self._booking)

    def spent(self, usd: float) -> None:
        self._spent = nanos(usd)

    def close(self, unknown_cost: bool, hurried: bool) -> str:
        """Book the total and release the rest. Returns why that failed, or nothing."""
        self._ended.set()
        try:
            self._book(self._spent, 0, unknown_cost, *((0.5, 0.5) if hurried else ()))
        except StoreError as error:
            return str(error)
        return ""

    def _keep_booking(self) -> None:
        booked, renewed = 0, time.monotonic()
        while not self._ended.wait(min(_BOOKING_INTERVAL_SECONDS, self._lease / 8)):
            spent = self._spent
            if spent != booked or time.monotonic() - renewed > self._lease / 4:
                try:
                    self._book(spent, time.time() + self._lease, False)
                    booked, renewed = spent, time.monotonic()
                except StoreError as error:
                    if not self._ended.is_set():
                        self._warnings.once(f"{error}; the run goes on", kind="store")

    def _book(self, spent: int, until: float, unknown_cost: bool, *seconds: float) -> None:
        run_id, accounts = self._booking.run_id, self._booking.accounts
        self._database.transact(
            lambda db: ledger.book(db, run_id, accounts, self._granted, spent, until, unknown_cost),
            *seconds,
        )


def book_later(directory: RunDirectory, unreachable: dict[str, str]) -> None:
    """Book an ended run's spend. `unreachable` holds the stores that are not tried again."""
    try:
        booking = msgspec.json.decode((directory.path / BOOKING).read_bytes(), type=Booking)
        metrics = directory.read_metrics()
        spent, unknown = nanos(float(metrics["spend_usd"])), metrics["cost_source"] == "unknown"
    except (ValueError, KeyError, TypeError):
        raise DamagedRun(f"{BOOKING} or the run's spend cannot be read") from None
    database = _database_for(booking)
    if database.name in unreachable:
        raise StoreError(unreachable[database.name])
    try:
        database.transact(
            lambda db: ledger.book(db, booking.run_id, booking.accounts, 0, spent, 0, unknown)
        )
    except StoreError as error:
        unreachable[database.name] = str(error)
        raise
    directory.drop_booking()


def _database_for(booking: Booking) -> Database:
    """The password is not in the run directory, so it comes from where a new run would find it."""
    with suppress(ConfigError):
        if (named := Database(os.environ.get("FULLSEND_OTEL_STORE", ""))).name == booking.store:
            return named
    for path in filter(None, (booking.budgets_file, os.environ.get("FULLSEND_OTEL_BUDGETS"))):
        with suppress(ConfigError):
            if (named := SharedBudgets(Path(path)).database).name == booking.store:
                return named
    return Database(booking.store)
