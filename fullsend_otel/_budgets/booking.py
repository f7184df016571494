"""Books the spend of a run that no longer can: in `send`, or in an inner run that outlives it."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from fullsend_otel._budgets.database import (
    LAPSED,
    RELEASED,
    Database,
    StoreError,
    database_at,
    execute_in,
    select_in,
)
from fullsend_otel._budgets.history import save_summaries
from fullsend_otel._budgets.ledger import Hold, Holds
from fullsend_otel._budgets.shared import SharedBudgets
from fullsend_otel._config.budgets import BudgetsFile
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.shared_budget import Account, Spend, nanos
from fullsend_otel._stores.run_directory import BOOKING, DamagedRun, RunDirectory
from fullsend_otel._stores.run_record import RunRecord


class Booking(msgspec.Struct):
    """Where a run's spend is to be booked: its store and its accounts.

    It stays in the run directory, as booking.json, until the spend is booked in full. It holds no
    password.
    """

    # The key of the run's holds in the store. Despite its JSON name, it may not be the run's id.
    reservation_id: str = msgspec.field(name="run_id")
    store: str
    budgets_file: str
    accounts: list[Account]
    # The run has outlived an outer run, which has booked the first part of its spend.
    took_over: bool = False
    # Settings of the budgets file, for an inner run that outlives this one.
    run_if_unreachable: bool = False
    default_run_nanos: int = 0
    lease_seconds: float = 120
    reserves_cap: bool = False
    format_version: int = 1

    @classmethod
    def under(
        cls,
        file: BudgetsFile,
        database: Database,
        reservation_id: str,
        accounts: list[Account],
        took_over: bool,
    ) -> Booking:
        """Make the booking of a reservation, with the settings of its budgets file."""
        return cls(
            reservation_id=reservation_id,
            store=database.name,
            budgets_file=str(file.path),
            accounts=accounts,
            took_over=took_over,
            run_if_unreachable=file.run_if_unreachable,
            default_run_nanos=file.default_run_nanos,
            lease_seconds=file.lease_seconds,
            reserves_cap=file.reserves_cap,
        )

    def settings(self, wait_seconds: float) -> BudgetsFile:
        """Return the stored settings as a budgets file with no budgets and no store."""
        return BudgetsFile(
            path=Path(self.budgets_file),
            budgets=[],
            store="",
            store_origin="",
            store_base=Path(),
            run_if_unreachable=self.run_if_unreachable,
            default_run_nanos=self.default_run_nanos,
            lease_seconds=self.lease_seconds,
            wait_seconds=wait_seconds,
            reserves_cap=self.reserves_cap,
        )

    def part_of(self, run: RunRecord) -> RunRecord:
        """Return the part of the run that is booked here, and not by an outer run."""
        return run.own_part() if self.took_over else replace(run, after_outer_run=None)


def read_booking(text: str) -> Booking:
    """Parse the JSON of a booking, or raise `ValueError`."""
    return msgspec.json.decode(text, type=Booking)


def spend_of(run: RunRecord) -> Spend:
    """Return what the run has spent and left unconfirmed, in the ledger's nanodollars."""
    return Spend(
        nanos=nanos(run.spend_usd),
        unconfirmed=nanos(run.unconfirmed_usd),
        unknown_cost=run.cost_source == "unknown",
    )


def book_later(directory: RunDirectory, unreachable: dict[str, str]) -> None:
    """Book an ended run's spend from its directory, and then remove its booking.json.

    `unreachable` has the error of each store that has failed. Such a store is not tried again, and
    one that fails here is added.
    """
    try:
        booking = read_booking(directory.read(BOOKING))
        run = booking.part_of(directory.read_metrics())
    except ValueError:
        raise DamagedRun(f"{BOOKING} or the run's spend cannot be read") from None
    database = database_for(booking)
    if database.name in unreachable:
        raise StoreError(unreachable[database.name])
    try:
        database.transact(lambda db: _book_run(db, booking, run))
    except StoreError as error:
        unreachable[database.name] = str(error)
        raise
    directory.drop_booking()


def _book_run(db: sa.Connection, booking: Booking, run: RunRecord) -> None:
    key, total = booking.reservation_id, spend_of(run)
    killed = run.stop_reason == "killed"
    holds = Holds(db, [key], booking.accounts, time.time())
    stored = {hold.account_id: hold for hold in holds.all_of(key)}
    rows = select_in(db, "SELECT id, budget FROM fullsend_accounts WHERE id IN :keys", stored)
    is_behind = False
    for account in booking.accounts:
        # What the run booked in the budget's other windows stays there.
        others = [stored[r.id] for r in rows if r.budget == account.budget.name]
        others = [hold for hold in others if hold.account_id != account.id]
        hold = holds.of(key, account, counts_a_run=not others)
        if account.id not in stored:
            hold.granted_nanos = nanos(run.reserved_usd) if run.max_cost_usd else 0
        spent = total.nanos - sum(other.booked_nanos for other in others)
        unconfirmed = total.unconfirmed - sum(other.unconfirmed_nanos for other in others)
        is_behind = is_behind or spent < hold.booked_nanos
        _settle(hold, Spend(spent, max(0, unconfirmed), total.unknown_cost), account, killed)
    holds.save()
    execute_in(db, "DELETE FROM fullsend_unstarted WHERE run_id IN :keys", [key])
    if not (killed and is_behind):
        save_summaries(db, [(run, LAPSED if killed else RELEASED)])


def _settle(hold: Hold, spend: Spend, account: Account, killed: bool) -> None:
    """End a hold with a directory's figures. That may be an old copy, so it lowers nothing."""
    if hold.has_ended:
        hold.booked_nanos = max(spend.nanos, hold.booked_nanos)
        return
    if killed and spend.nanos <= hold.booked_nanos:
        spend = replace(spend, unconfirmed=max(spend.unconfirmed, hold.unconfirmed_nanos))
    hold.book(replace(spend, nanos=max(spend.nanos, hold.booked_nanos)), account.budget)
    hold.end(spend)
    if killed:  # It may be a copy of a live run, which must be able to renew.
        hold.lease_until = LAPSED


def end_lease(database: Database, booking: Booking, seconds: float, taken_over: int) -> None:
    """Wait up to `seconds` for a run to release its reservation, and then end its lease.

    `taken_over` is the nanodollars of its unconfirmed spend that another run books from here on.
    They are released, so this is not safe to repeat.
    """
    deadline = time.monotonic() + seconds
    key = booking.reservation_id

    def has_ended(db: sa.Connection) -> bool:
        now = time.time()
        present = [Account.of(each.budget, each.scope, now) for each in booking.accounts]
        accounts = {account.id: account for account in (*booking.accounts, *present)}
        holds = Holds(db, [key], accounts.values(), now)
        locked = [hold for hold in holds.all_of(key) if hold.account_id in accounts]
        if any(hold.is_live for hold in locked) and time.monotonic() < deadline:
            return False
        for hold in locked:
            hold.lease_until = min(hold.lease_until, LAPSED)
            released = min(taken_over, hold.unconfirmed_nanos)
            hold.unconfirmed_nanos -= released
            hold.granted_nanos -= released
        holds.save()
        return True

    while not database.transact(has_ended):
        time.sleep(0.1)


def database_for(booking: Booking) -> Database:
    """Return the booking's store, with its password if that can be found.

    The password is not in the run directory, so it is looked for where a new run would find it.
    """
    with suppress(ConfigError):
        if (named := database_at(os.environ.get("FULLSEND_OTEL_STORE", ""))).name == booking.store:
            return named
    for path in filter(None, (booking.budgets_file, os.environ.get("FULLSEND_OTEL_BUDGETS"))):
        with suppress(ConfigError):
            if (named := SharedBudgets(Path(path)).database).name == booking.store:
                return named
    return database_at(booking.store)
