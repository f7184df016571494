"""Books the spend of a run that ended before its store had all of it."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from fullsend_otel._budgets import summaries
from fullsend_otel._budgets.database import Database, StoreError
from fullsend_otel._budgets.ledger import RunAccounts
from fullsend_otel._budgets.schema import LAPSED, RELEASED
from fullsend_otel._budgets.shared import SharedBudgets
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.shared_budget import Account, Spend, nanos
from fullsend_otel._stores.metrics import Metrics
from fullsend_otel._stores.run_directory import BOOKING, DamagedRun, RunDirectory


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
    format_version: int = 1

    def part_of(self, run: Metrics) -> Metrics:
        """Return the part of the run that is booked here, and not by an outer run."""
        return run.own_part() if self.took_over else replace(run, after_outer_run=None)


def read_booking(text: str) -> Booking:
    """Parse the JSON of a booking, or raise `ValueError`."""
    return msgspec.json.decode(text, type=Booking)


def spend_of(run: Metrics) -> Spend:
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
    spend = spend_of(run)
    killed = run.stop_reason == "killed"

    def book(db: sa.Connection) -> None:
        held = RunAccounts(db, booking.reservation_id, booking.accounts, time.time())
        # The directory may be an old copy, so it can only add to what the store has.
        if not killed or spend.nanos >= held.booked:
            summaries.save(db, run, LAPSED if killed else RELEASED)
        total = replace(spend, nanos=max(spend.nanos, held.booked))
        held.settle(nanos(run.reserved_usd), spend if killed else total, killed=killed)

    database = database_for(booking)
    if database.name in unreachable:
        raise StoreError(unreachable[database.name])
    try:
        database.transact(book)
    except StoreError as error:
        unreachable[database.name] = str(error)
        raise
    directory.drop_booking()


def end_lease(database: Database, booking: Booking, seconds: float, taken_over: int) -> None:
    """Wait up to `seconds` for a run to release its reservation, and then end its lease.

    `taken_over` is the nanodollars of its unconfirmed spend that another run books from here on.
    They are released.
    """
    deadline = time.monotonic() + seconds

    def has_ended(db: sa.Connection) -> bool:
        held = RunAccounts(db, booking.reservation_id, booking.accounts, time.time())
        if time.monotonic() > deadline:
            held.lapse()
        if taken_over and not held.is_live:
            held.release_unconfirmed(taken_over)
        return not held.is_live

    while not database.transact(has_ended):
        time.sleep(0.1)


def database_for(booking: Booking) -> Database:
    """Return the booking's store, with its password if that can be found.

    The password is not in the run directory, so it is looked for where a new run would find it.
    """
    with suppress(ConfigError):
        if (named := Database(os.environ.get("FULLSEND_OTEL_STORE", ""))).name == booking.store:
            return named
    for path in filter(None, (booking.budgets_file, os.environ.get("FULLSEND_OTEL_BUDGETS"))):
        with suppress(ConfigError):
            if (named := SharedBudgets(Path(path)).database).name == booking.store:
                return named
    return Database(booking.store)
