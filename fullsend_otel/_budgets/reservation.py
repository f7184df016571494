"""A run's share of the shared budgets: reserved before it starts, and booked as it goes or later by
`send`.
"""

from __future__ import annotations

import os
import shlex
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from fullsend_otel._budgets.database import Database, StoreError, UncertainCommit
from fullsend_otel._budgets.ledger import RunAccounts, stop_request_for_run
from fullsend_otel._budgets.schema import LAPSED, RELEASED, milliseconds
from fullsend_otel._budgets.shared import SharedBudgets, save_summary
from fullsend_otel._config import ci
from fullsend_otel._config.budgets import BudgetsFile
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.run_events import RunEvent
from fullsend_otel._core.shared_budget import (
    NANO,
    Account,
    Balance,
    Budget,
    Decision,
    Spend,
    least_left,
    nanos,
)
from fullsend_otel._core.state import Scalar
from fullsend_otel._core.stop import StopRequest
from fullsend_otel._core.text import dollars
from fullsend_otel._log import Warnings, log
from fullsend_otel._stores.run_directory import BOOKING, DamagedRun, RunDirectory
from fullsend_otel._stores.run_record import RunRecord, checked
from fullsend_otel._waiting import BackgroundCall, in_asyncio, wait

# --------------------------------------------------------------------------------------------------
# What a run says of its shared budgets, to people and on spans.

NEW_STORE_IN_CI = (
    "this CI job starts a new, empty budget store. If its runner is thrown away afterwards, the "
    "shared budgets limit only this job; set FULLSEND_OTEL_STORE to a PostgreSQL database"
)


def refusal_text(balance: Balance) -> str:
    """Return the message that says why this account refuses a run."""
    if balance.frozen:
        return f"not started, because {balance.frozen}"
    cause = " while other runs hold their reservations" if balance.only_reserved else ""
    return f"shared budget {balance.account} has nothing left{cause}: {balance}"


def budget_advice(balances: Sequence[Balance], wanted: int, path: Path) -> str:
    """Return what to do about a run that these accounts refused, or gave less than it `wanted`."""
    first = balances[0]
    if first.frozen:
        return f"ask {first.frozen.person} whether the freeze can be lifted"
    if first.reserved and not replace(first, reserved=0).exhausted:
        retry = "run again when the other runs have ended"
        if first.exhausted:
            return f"{retry}, or let runs wait longer with wait_seconds in {path}"
        return retry
    flag = f"--budgets {shlex.quote(str(path))}"
    commands = " && ".join(f"{balance.grant_command(wanted)} {flag}" for balance in balances)
    resets = all(balance.account.resets_at for balance in balances)
    waiting = "wait for the budget to reset, or " if resets else ""
    return f"{waiting}have the budget's owner raise it: {commands}"


def account_attributes(balance: Balance, reservation_id: str) -> dict[str, Scalar]:
    """Return how full the account is, as attributes for a span or an event."""
    account = balance.account
    figures: dict[str, Scalar] = {
        "account_id": account.id,
        "per": ", ".join(account.pairs),
        "spent_usd": balance.spent / NANO,
        "max_cost_usd": (balance.max_nanos or 0) / NANO,
        "runs": balance.runs,
        "max_runs": balance.max_runs or 0,
        "used_share": balance.used_share,
        "resets_at": int(account.resets_at.timestamp()) if account.resets_at else 0,
        "warning": balance.warned_by == reservation_id,
    }
    named = {f"shared_budget.{key}": value for key, value in figures.items()}
    return {"shared_budget": account.budget.name, **named}


# --------------------------------------------------------------------------------------------------
# Books the spend of a run that ended before its store had all of it.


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
    spend = spend_of(run)
    killed = run.stop_reason == "killed"

    def book(db: sa.Connection) -> None:
        held = RunAccounts(db, booking.reservation_id, booking.accounts, time.time())
        # The directory may be an old copy, so it can only add to what the store has.
        if not killed or spend.nanos >= held.booked:
            save_summary(db, run, LAPSED if killed else RELEASED)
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


# --------------------------------------------------------------------------------------------------
# A run's share of the shared budgets: reserved before it starts, and booked as it goes.

_BOOKING_INTERVAL_SECONDS = 0.25
_FIRST_BOOKING_SECONDS = 1
# How often an idle run asks if it has been stopped. Ending its agent may take 4 s more.
_ORDER_SECONDS = 5
_LONGEST_PAUSE_SECONDS = 5
# How long an outer run that has just ended gets to release its reservation.
_HANDOVER_SECONDS = 3
# The time to connect, and again to finish, for a booking that must not hold the run up.
_HURRIED_SECONDS = 0.5


class Reservation:
    """The part of the shared budgets that is set aside for one run, under a renewed lease.

    Call `reserve`, then `start_booking` once the run exists, and `close` when it has ended.
    """

    def __init__(
        self, file: BudgetsFile, database: Database, scopes: list[tuple[Budget, dict[str, str]]]
    ) -> None:
        self.path = file.path
        # The run has outlived its outer run, and this reservation is for the rest of its spend.
        self.took_over = False
        # The outer run, until its reservation is out of the way.
        self._outer: Booking | None = None
        # The nanodollars that the outer run holds for this run's requests in flight.
        self._held_outside = 0
        self._handing_over = threading.Lock()
        # Why the run may not start, or nothing if it may.
        self.refusal = ""
        # What to do if the run is refused, or uses up a reservation that was less than it wanted.
        self.advice = ""
        # The budget that refused the run, or that has the least left for it.
        self.budget_name = ""
        # A request to stop the run, or a freeze of one of its accounts, once the store has one.
        self.stop_request: StopRequest | None = None
        self._file = file
        self._database = database
        self._scopes = scopes
        self._accounts: list[Account] = []
        self._balances: list[Balance] = []
        self._wanted = self._granted = 0  # in nanodollars
        # What was last booked: the spend, and who had stopped the run.
        self._booked = Spend(), ""
        self._renewed_at = self._tried_at = self._asked_for_orders_at = 0.0
        # Since when the store has failed, and how.
        self._failure: tuple[float, str] | None = None
        # An admission may have been committed, though the store's answer did not come.
        self._uncertain = False
        # Events for the run to announce, by a key that keeps each from being given twice.
        self._events: dict[str, RunEvent] = {}
        self._announced: set[str] = set()
        self._tried = threading.Event()
        self._ended = threading.Event()
        self._wait_cancelled = threading.Event()
        self._warnings = Warnings()

    @classmethod
    def from_file(
        cls, path: Path, name: str, work_item: str, labels: Mapping[str, str]
    ) -> Reservation:
        """Make one under the budgets of a file that apply to the run, but connect to nothing."""
        budgets = SharedBudgets(path)
        return cls(budgets.file, budgets.database, budgets.file.scopes(name, work_item, labels))

    @classmethod
    def inherited(cls, booking: str) -> Reservation:
        """Make one under the budgets in the `booking` of an outer run that has ended."""
        outer = read_booking(booking)
        file = BudgetsFile(
            path=Path(outer.budgets_file),
            budgets=[],
            store="",
            store_origin="",
            store_base=Path(),
            run_if_unreachable=outer.run_if_unreachable,
            default_run_nanos=outer.default_run_nanos,
            lease_seconds=outer.lease_seconds,
            wait_seconds=_HANDOVER_SECONDS,
        )
        scopes = [(account.budget, account.scope) for account in outer.accounts]
        return cls(file, database_for(outer), scopes)

    def beyond(self, booking: str) -> Reservation | None:
        """Drop the budgets that the outer run's `booking` covers. Return None if none is left.

        None is left, too, if the outer run has another budgets file.
        """
        outer = read_booking(booking)
        if os.path.realpath(outer.budgets_file) != os.path.realpath(self.path):
            log.warning(f"{self.path} is not used: the outer run's budgets apply")
            return None
        names = {account.budget.name for account in outer.accounts}
        self._scopes = [
            (budget, scope) for budget, scope in self._scopes if budget.name not in names
        ]
        return self if self._scopes else None

    @property
    def store_name(self) -> str:
        """The store's URL, with no password."""
        return self._database.name

    def use_store(self, name: str) -> None:
        """Use the store at this URL in place of the one that the budgets file gave."""
        self._database = Database(name)

    def take_over(self, run_id: str, cap_usd: float, outer: str, held_usd: float) -> None:
        """Reserve for a run that is going already. Its first renewal gets what is left.

        The outer run keeps `held_usd` for this run's requests in flight, which this one now books.
        """
        self._want(run_id, cap_usd)
        self._outer = read_booking(outer)
        self._held_outside = nanos(held_usd)
        self.took_over = True
        self._accounts = self._current_accounts()
        self.budget_name = self._accounts[0].budget.name if self._accounts else ""

    def reserve(self, run_id: str, cap_usd: float) -> None:
        """Ask the store to admit the run, and set `refusal` if it may not start.

        If other runs have reserved all that is left, this waits for up to `wait_seconds`.
        """
        self._want(run_id, cap_usd)
        if (ci.job_url() or os.getenv("CI")) and self._database.is_a_new_file:
            log.warning(NEW_STORE_IN_CI)
        try:
            if self._scopes:
                self._accept(self._wait_for_other_runs(self._ask_for_admission()))
        except StoreError as error:
            if self._file.run_if_unreachable:
                self._warnings.once(f"{error}; running without a reservation", kind="store")
            else:
                self.refusal = f"not started, because {error}"
        if self.refusal and self._uncertain:
            BackgroundCall(self.withdraw, "fullsend-withdrawal")
        elif self._granted == self._wanted > 0 and not (cap_usd or self.refusal):
            log.warning(
                f"with no max_cost_usd, this run is held to {dollars(self._granted / NANO)} of the "
                f"shared budgets; see default_run_usd in {self._file.path}"
            )

    def stop_waiting(self) -> None:
        """Make `reserve` return soon. Any thread may call this."""
        self._wait_cancelled.set()

    def withdraw(self) -> None:
        """Undo `reserve` for a run that will not start. If this fails, the lease's end does it."""
        with suppress(StoreError):
            self._database.transact(lambda db: self._held(db).withdraw())

    @property
    def limits_dollars(self) -> bool:
        """Whether any of the run's budgets has a dollar limit."""
        return bool(self._dollar_limits())

    @property
    def granted_usd(self) -> float | None:
        """What the run may spend in all, if dollars are limited. A lost lease can shrink it."""
        if self.refusal or not self._wanted:
            return None
        if self._cap_usd and self._granted == self._wanted:
            return max(self._cap_usd, 1 / NANO)
        return self._granted / NANO

    @property
    def lapsed(self) -> bool:
        """Whether the lease is over, so others may have the money. The next renewal finds out."""
        asked_at = self._tried_at if self._file.run_if_unreachable else self._renewed_at
        return self.granted_usd is not None and time.time() - asked_at > self._file.lease_seconds

    @property
    def lost(self) -> str:
        """Why a lapsed reservation cannot be renewed, once that has failed for a whole lease."""
        since, cause = self._failure or (time.time(), "")
        return cause if self.lapsed and time.time() - since > self._file.lease_seconds else ""

    def booking(self) -> str:
        """Return the JSON for booking.json, which says where the run's spend is to be booked."""
        return msgspec.json.encode(self._booking()).decode()

    def booking_for_children(self, inherited: str) -> str:
        """Return the JSON that tells inner runs all their accounts, or "" if there are none.

        `inherited` is what the run around this one gave it, if anything.
        """
        outer_accounts = read_booking(inherited).accounts if inherited else []
        accounts = outer_accounts + self._accounts
        booking = replace(self._booking(), accounts=accounts)
        return msgspec.json.encode(booking).decode() if accounts else ""

    def start_booking(self, metrics: Callable[[], RunRecord]) -> None:
        """Start the thread that books the run's spend and renews its lease, unless it was refused.

        `metrics` gives the run's metrics.json as it stands, and is called from any thread.
        """
        booking = self._booking()
        self._metrics: Callable[[], RunRecord] = lambda: booking.part_of(metrics())
        self._tried_at = 0 if self.took_over else time.time()
        if self.refusal:
            return
        threading.Thread(target=self._keep_booking, name="fullsend-booking", daemon=True).start()
        if not in_asyncio():  # With no event loop to hold up, the store hears before work starts.
            self._tried.wait(_FIRST_BOOKING_SECONDS)

    def renew_if_lapsed(self) -> None:
        """After a pause longer than the lease, ask the store what the run may still spend."""
        if not self.refusal and time.time() - self._tried_at > self._file.lease_seconds:
            self._try_to_renew()

    def take_events(self) -> list[RunEvent]:
        """Return the events that the run has yet to announce, each only once."""
        events = self._events.copy()  # The booking thread may be adding to them.
        fresh = {key: event for key, event in events.items() if key not in self._announced}
        self._announced.update(fresh)
        return list(fresh.values())

    def readings(self) -> list[dict[str, Scalar]]:
        """Return how full each of the run's accounts was when the store last answered."""
        return [account_attributes(balance, self._id) for balance in self._balances]

    def close(self, hurried: bool, summarise: bool = True) -> str:
        """Book the total and release the rest. Return why that failed, or ""."""
        self._ended.set()
        if self.refusal and not self._balances:  # The store never answered.
            return ""
        spend, summary = self._figures()

        def settle(db: sa.Connection) -> list[Balance]:
            balances = self._balances
            if not self.refusal:
                held = self._held(db)
                held.settle(self._granted, spend)
                balances = held.claim_warnings()
            if summary and summarise:
                save_summary(db, summary, RELEASED)
            return balances

        try:
            if self._outer and not hurried:
                self._end_outer_lease()
            if hurried:
                balances = self._database.transact(
                    settle, connect_seconds=_HURRIED_SECONDS, busy_seconds=_HURRIED_SECONDS
                )
            else:
                balances = self._database.transact(settle)
            self._note_balances(balances)
        except StoreError as error:
            return "" if self.refusal else str(error)
        return ""

    @property
    def _id(self) -> str:
        """The key of this reservation's holds in the store.

        A run that takes over may have settled an earlier reservation under its own id, so this one
        needs another key. The suffix only keeps the two apart, and nothing parses it.
        """
        return f"{self._run_id}+" if self.took_over else self._run_id

    def _want(self, run_id: str, cap_usd: float) -> None:
        """Decide how much to reserve: the run's cap, or else a default share."""
        self._run_id = run_id
        self._cap_usd = cap_usd
        # A limit of 0 says nothing of how much a grant has added to it.
        smallest = min(filter(None, self._dollar_limits()), default=10 * NANO)
        a_tenth = (smallest + 9) // 10  # rounded up
        default = self._file.default_run_nanos or a_tenth
        wanted = max(1, nanos(cap_usd)) if cap_usd else default
        self._granted = self._wanted = wanted if self.limits_dollars else 0

    def _dollar_limits(self) -> list[int]:
        limits = (budget.for_scope(scope).max_nanos for budget, scope in self._scopes)
        return [limit for limit in limits if limit is not None]

    def _current_accounts(self) -> list[Account]:
        return [Account.of(budget, scope, time.time()) for budget, scope in self._scopes]

    def _booking(self) -> Booking:
        return Booking(
            reservation_id=self._id,
            store=self._database.name,
            budgets_file=str(self._file.path),
            accounts=self._accounts,
            took_over=self.took_over,
            run_if_unreachable=self._file.run_if_unreachable,
            default_run_nanos=self._file.default_run_nanos,
            lease_seconds=self._file.lease_seconds,
        )

    def _ask_for_admission(self) -> Decision:
        self._accounts = self._current_accounts()
        self._renewed_at = time.time()
        lease = self._file.lease_seconds
        try:
            return self._database.transact(lambda db: self._held(db).reserve(self._wanted, lease))
        except UncertainCommit:
            self._uncertain = True
            raise

    def _wait_for_other_runs(self, decision: Decision) -> Decision:
        """Ask again, ever less often, while only other runs' reservations are in the way."""
        started = asked = time.monotonic()

        def is_decided(seconds: float) -> bool:
            nonlocal decision, asked
            if self._wait_cancelled.wait(seconds):
                return True
            pause = min(0.2 + (asked - started) / 10, _LONGEST_PAUSE_SECONDS)
            if time.monotonic() - asked > pause:
                with suppress(StoreError):
                    decision = self._ask_for_admission()
                asked = time.monotonic()
            return decision.admitted or not decision.tightest.only_reserved

        if self._file.wait_seconds and not is_decided(0):
            log.warning(
                f"waiting up to {self._file.wait_seconds:g} s for other runs, which have reserved "
                f"what is left of shared budget {decision.tightest.account}"
            )
            wait(is_decided, self._file.wait_seconds)
        return decision

    def _accept(self, decision: Decision) -> None:
        tightest = decision.tightest
        self._granted = decision.nanos
        self._balances = [tightest]
        self._advise(tightest, *decision.also_refusing)
        if not decision.admitted:
            self.refusal = refusal_text(tightest)
        elif self._granted < self._wanted:
            log.warning(
                f"this run is held to {dollars(self._granted / NANO)}, all that is left of shared "
                f"budget {tightest.account}: {tightest}"
            )

    def _advise(self, tightest: Balance, *others: Balance) -> None:
        self.budget_name = tightest.account.budget.name
        if self._granted < self._wanted or tightest.exhausted:
            self.advice = budget_advice([tightest, *others], self._wanted, self._file.path)

    def _keep_booking(self) -> None:
        lease = self._file.lease_seconds
        self._try_to_renew()
        while not self._ended.wait(min(_BOOKING_INTERVAL_SECONDS, lease / 8)):
            # This goes by the wall clock, as the monotonic one stops while a machine sleeps.
            due = abs(time.time() - self._renewed_at) > lease / 4
            if due or self._has_changed():
                self._try_to_renew()
            elif time.monotonic() - self._asked_for_orders_at > _ORDER_SECONDS:
                self._asked_for_orders_at = time.monotonic()
                with suppress(StoreError):  # The next renewal will warn.
                    self._database.read(self._ask_for_orders)

    def _has_changed(self) -> bool:
        """Return whether the spend, or who stopped the run, differs from what was last booked."""
        run = self._metrics()
        return (spend_of(run), run.stopped_by) != self._booked

    def _ask_for_orders(self, db: sa.Connection) -> None:
        self._asked_for_orders_at = time.monotonic()
        self.stop_request = self.stop_request or stop_request_for_run(
            db, self._run_id, self._accounts
        )

    def _try_to_renew(self) -> None:
        started = time.time()
        try:
            if self._outer:
                self._end_outer_lease()
                started = time.time()
            self._renew()
            self._renewed_at = started
            self._failure = None
        except StoreError as error:
            since = self._failure[0] if self._failure else started
            self._failure = since, str(error)
            if not self._ended.is_set():
                self._warnings.once(f"{error}; the run goes on", kind="store")
        # Set last, or a run that wakes from a pause could go on while the store is being asked.
        self._tried_at = started
        self._tried.set()

    def _end_outer_lease(self) -> None:
        """Get the reservation of the outer run, which has ended, out of this one's way."""
        with self._handing_over:
            if outer := self._outer:
                # At most once, as the answer to a commit can be lost.
                held, self._held_outside = self._held_outside, 0
                end_lease(self._database, outer, _HANDOVER_SECONDS, held)
                self._outer = None

    def _renew(self) -> None:
        spend, summary = self._figures()
        lease = self._file.lease_seconds

        def renew(db: sa.Connection) -> tuple[int, list[Balance]]:
            held = self._held(db)
            granted = held.renew(self._granted, spend, lease)
            if summary:
                save_summary(db, summary, milliseconds(time.time() + lease))
            self._ask_for_orders(db)
            return granted, held.claim_warnings()

        granted, balances = self._database.transact(renew)
        stopped_by = summary.stopped_by if summary else ""
        self._booked = spend, stopped_by
        if granted < self._granted:
            self._granted = granted
            tightest = least_left(balances)
            self._advise(tightest)
            self._events[f"{granted}"] = RunEvent(
                "shared_budget_reduced",
                f"this run's reservation had lapsed, so it is now held to "
                f"{dollars(granted / NANO)} by shared budget {tightest.account}: {tightest}",
                {"shared_budget": self.budget_name, "reserved_usd": granted / NANO},
            )
        if not self._ended.is_set():
            self._note_balances(balances)

    def _note_balances(self, balances: list[Balance]) -> None:
        """Keep the store's latest balances, and queue the warnings that are this run's to give."""
        self._balances = balances
        for balance in balances:
            if balance.warned_by == self._id and not self.refusal:
                self._events[balance.account.id] = RunEvent(
                    "shared_budget_warning",
                    f"shared budget {balance.account} is {balance.used_share:.0%} used: {balance}",
                    account_attributes(balance, self._id),
                )

    def _figures(self) -> tuple[Spend, RunRecord | None]:
        run = self._metrics()
        try:
            return spend_of(run), checked(run)
        except msgspec.ValidationError as error:  # The spend must be booked all the same.
            self._warnings.once(f"the store cannot keep this run's summary: {error}")
            return spend_of(run), None

    def _held(self, db: sa.Connection) -> RunAccounts:
        return RunAccounts(db, self._id, self._accounts, time.time())
