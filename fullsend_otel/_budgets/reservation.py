"""Reserves a live run's part of the shared budgets, and books its spend as it goes.

A run whose requests are gated draws a little ahead of them, and gives back what it does not use.
Any other run draws its whole cap at once.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fullsend_otel._budgets.booking import Booking, database_for, end_lease, read_booking
from fullsend_otel._budgets.database import (
    BUSY_SECONDS,
    CONNECT_SECONDS,
    Database,
    StoreError,
    UncertainCommit,
    database_at,
)
from fullsend_otel._budgets.ledger import Answer, Claim, Step
from fullsend_otel._budgets.messages import (
    NEW_STORE_IN_CI,
    account_attributes,
    budget_advice,
    grant_command,
    refusal_text,
    warnings_of,
)
from fullsend_otel._budgets.shared import SharedBudgets
from fullsend_otel._budgets.worker import Submission, worker_for
from fullsend_otel._config import ci
from fullsend_otel._config.budgets import BudgetsFile
from fullsend_otel._core.run_events import RunEvent
from fullsend_otel._core.shared_budget import (
    MAX_USD,
    NANO,
    Account,
    Balance,
    Budget,
    Draws,
    Share,
    least_left,
    nanos,
)
from fullsend_otel._core.state import Scalar
from fullsend_otel._core.stop import StopRequest
from fullsend_otel._core.text import dollars
from fullsend_otel._log import Warnings, log
from fullsend_otel._stores.run_record import RunRecord, checked
from fullsend_otel._waiting import BackgroundCall, in_asyncio, wait

_BOOKING_INTERVAL_SECONDS = 0.25
_FIRST_BOOKING_SECONDS = 1
# How often a run asks if it has been stopped. Ending its agent may take 4 s more.
_ORDER_SECONDS = 5
# With nothing drawn it cannot spend without asking the store, so it asks less often.
_IDLE_ORDER_SECONDS = 9
# Of the default lease, this is just under three of those, so a renewal spares the third question.
_PART_OF_LEASE = 0.22
_LONGEST_PAUSE_SECONDS = 5
# The worker may be busy with other runs' claims first.
_ANSWER_SECONDS = 2 * (CONNECT_SECONDS + BUSY_SECONDS)
# How long an outer run that has just ended gets to release its reservation.
_HANDOVER_SECONDS = 3
# For this long, a process that lives on tries again to book a run that has ended.
_LAST_BOOKING_SECONDS = 3600
# A run with no request for this long gives back all that it has spare.
_IDLE_SECONDS = 3
# A request is not refused or cut short on figures that are older than this.
_FRESH_SECONDS = 0.5
# A run draws this much before its first request, and later a little more than its largest one.
_FIRST_DRAW = NANO // 4
_AHEAD_OF_LARGEST = 1.25
# Either way it takes only this part of what is free, so that money is left for other runs.
_FIRST_PART_OF_FREE, _PART_OF_FREE = 1 / 50, 1 / 4
_UNLIMITED = MAX_USD * NANO


class Reservation:
    """The part of the shared budgets that is set aside for one run, under a renewed lease.

    Call `reserve`, then `start_booking` once the run exists, and `close` when it has ended. The
    process's worker takes its figures to the store.
    """

    def __init__(
        self, file: BudgetsFile, database: Database, scopes: list[tuple[Budget, dict[str, str]]]
    ) -> None:
        self.path = file.path
        self.run_id = ""
        # The run has outlived its outer run, and this reservation is for the rest of its spend.
        self.took_over = False
        # A gate sees its requests before they are sent, and there is no sign of any other spend.
        self.is_gated = False
        # It draws as it goes.
        self.draws = False
        # It has never drawn, so its ceiling falls only if its lease lapses.
        self._reserved_at_once = True
        # Other runs' reservations are in the way of its admission.
        self.is_waiting = False
        # Why the run may not start, or nothing if it may.
        self.refusal = ""
        # What to do if the run is refused, or uses up what the budgets had for it.
        self.advice = ""
        # The budget that refused the run, or that has the least left for it.
        self.budget_name = ""
        # A request to stop the run, or a freeze of one of its accounts, once the store has one.
        self.stop_request: StopRequest | None = None
        self._file = file
        self._database = database
        self._scopes = scopes
        self._lock = threading.RLock()
        self._warnings = Warnings()

        # The money, in nanodollars: the most that the run wants, and the most that it can have.
        self._money = Draws([], 0)
        self._cap_usd = 0.0
        self._wanted = self._ceiling = 0
        # With no cap, a run that has stopped drawing keeps a default share ahead of its spend.
        self._wants_more_each_time = False
        self._unknown_cost = False
        # What its requests have asked for lately, and what those that wait for a draw need.
        self._largest = self._least_needed = self._all_needed = 0
        self._active_at = 0.0
        # The store's last word: what the run could have had, and whether that was too little.
        self._available = 0
        self._fell_short = False
        # Since when no request has been covered for that reason.
        self._short_since = math.inf
        self._balances: list[Balance] = []

        # What to ask of the store next, or None while there is nothing to ask.
        self._step: Step | None = None
        self._is_urgent = False
        self._is_handing_over = False
        self._summary: Callable[[], RunRecord] | None = None
        self._on_answer: Callable[[], object] = lambda: None
        # What was last booked, to tell if there is anything new.
        self._stopped_by = ""
        self._booked: tuple[object, ...] = ()
        self._booked_past: dict[str, Share] = {}
        # Those who wait for the next claim's answer, and for that of the claim that is on its way.
        self._askers: list[threading.Event] = []
        self._answering: list[threading.Event] = []
        # By the wall clock, as the monotonic one stops while a machine sleeps.
        self._began_at = self._renewed_at = self._tried_at = self._answered_at = 0.0
        # Since when the store has failed, and how.
        self._failure: tuple[float, StoreError] | None = None
        # Events for the run to announce, by a key that keeps each from being given twice.
        self._events: dict[str, RunEvent] = {}
        self._announced: set[str] = set()
        self._closed = threading.Event()

    @classmethod
    def from_file(
        cls, path: Path, name: str, work_item: str, labels: Mapping[str, str]
    ) -> Reservation:
        """Make a reservation under the file's budgets that apply, but connect to nothing."""
        budgets = SharedBudgets(path)
        return cls(budgets.file, budgets.database, budgets.file.scopes(name, work_item, labels))

    @classmethod
    def inherited(cls, booking: str) -> Reservation:
        """Make a reservation under the budgets in the `booking` of an outer run that has ended."""
        outer = read_booking(booking)
        file = outer.settings(wait_seconds=_HANDOVER_SECONDS)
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
        self._database = database_at(name)

    # What is known

    @property
    def accounts(self) -> list[Account]:
        """The run's accounts in the present windows."""
        return [share.account for share in self._money.current]

    @property
    def limits_dollars(self) -> bool:
        """Whether any of the run's budgets has a dollar limit."""
        return bool(self._dollar_limits())

    @property
    def ceiling_usd(self) -> float | None:
        """What the run may spend in all, if dollars are limited. Each answer may change it."""
        if self.refusal or self.is_waiting or not self._wanted:
            return None
        if self._cap_usd and self._ceiling == self._wanted:
            return max(self._cap_usd, 1 / NANO)
        return self._ceiling / NANO

    @property
    def lost(self) -> str:
        """Why the run can get no money, once the store has failed for a whole lease."""
        if not (self._failure and self._wanted) or self._file.run_if_unreachable:
            return ""
        since, error = self._failure
        return str(error) if time.time() - since > self._file.lease_seconds else ""

    @property
    def awaits_other_runs(self) -> bool:
        """Whether other runs have reserved what this run lacks, so that a draw will not help."""
        return self._fell_short or self.is_waiting

    @property
    def obtainable_usd(self) -> float:
        """What is free of other runs, once the run has waited long enough for idle ones."""
        has_waited = time.monotonic() - self._short_since > _IDLE_SECONDS + 2
        return self._available / NANO if has_waited else math.inf

    @property
    def is_short(self) -> bool:
        """Whether the budgets have less for the run than it wants, so that a grant would help."""
        return self._ceiling < self._wanted or self._wants_more_each_time

    @property
    def store_is_failing(self) -> bool:
        """Whether the last call of the store has failed."""
        return self._failure is not None

    @property
    def tightest(self) -> Balance | None:
        """The account with the least left, by the store's last answer.

        What this run has reserved counts as left, and so does what other runs will give back.
        """
        with self._lock:
            shares = () if self.draws or self._closed.is_set() else self._money.current
            own = {share.account.id: max(0, share.drawn - share.spent) for share in shares}
            balances = [balance.after_returns() for balance in self._balances]
        for balance in balances:
            balance.reserved = max(0, balance.reserved - own.get(balance.account.id, 0))
        return least_left(balances) if balances else None

    def grant_for(self, balance: Balance, needed_usd: float) -> str:
        """Return the command that adds enough to an account for the run to go on for a while."""
        wanted = (balance.left or 0) + max(self._default_share(), nanos(needed_usd))
        return grant_command(balance, wanted, self.path)

    def booking(self) -> str:
        """Return the JSON for booking.json, which says where the run's spend is to be booked."""
        return msgspec.json.encode(self._booking()).decode()

    def booking_for_children(self, inherited: str) -> str:
        """Return the JSON that tells inner runs all their accounts, or "" if there are none.

        `inherited` is what the run around this one gave it, if anything.
        """
        outer_accounts = read_booking(inherited).accounts if inherited else []
        accounts = outer_accounts + self.accounts
        booking = replace(self._booking(), accounts=accounts)
        return msgspec.json.encode(booking).decode() if accounts else ""

    def take_events(self) -> list[RunEvent]:
        """Return the events that the run has yet to announce, each only once."""
        with self._lock:
            fresh = [event for key, event in self._events.items() if key not in self._announced]
            self._announced.update(self._events)
            return fresh

    def readings(self) -> list[dict[str, Scalar]]:
        """Return how full each of the run's accounts was when the store last answered."""
        return [account_attributes(balance, self._id) for balance in self._balances]

    # The start

    def reserve(self, run_id: str, cap_usd: float, is_gated: bool) -> None:
        """Ask the store to admit the run. Set `refusal` if it may not start, or `is_waiting`."""
        self._want(run_id, cap_usd, is_gated)
        if (ci.job_url() or os.getenv("CI")) and self._database.is_a_new_file:
            log.warning(NEW_STORE_IN_CI)
        if not self._scopes:
            return
        self._step = Step.ADMIT
        try:
            self._ask(_ANSWER_SECONDS)
        except BaseException:
            self.withdraw(seconds=0)
            raise
        with self._lock:
            if self._step is Step.ADMIT and not self.is_waiting:
                self._go_without_the_store()

    def take_over(
        self, run_id: str, cap_usd: float, is_gated: bool, outer: str, held_usd: float
    ) -> None:
        """Reserve for a run that is going already. Its first renewal gets what is left.

        The outer run keeps `held_usd` for this run's requests in flight, which this one now books.
        """
        self._want(run_id, cap_usd, is_gated)
        self.took_over = self._is_handing_over = True
        self.budget_name = self.accounts[0].budget.name if self.accounts else ""

        def end_the_outer_lease() -> None:
            with suppress(StoreError):  # It then lapses by itself.
                end_lease(self._database, read_booking(outer), _HANDOVER_SECONDS, nanos(held_usd))
            self._is_handing_over = False

        BackgroundCall(end_the_outer_lease, "fullsend-handover")

    def start_booking(
        self, summary: Callable[[], RunRecord], on_answer: Callable[[], object]
    ) -> None:
        """Have the worker book the run's spend and renew its lease, unless it was refused.

        `summary` gives the run's metrics.json as it stands. The worker calls both functions.
        """
        with self._lock:
            self._summary, self._on_answer = summary, on_answer
            if self.refusal:
                return
            self._step = Step.ADMIT if self.is_waiting else Step.RENEW
            self._is_urgent = self.is_waiting
        if self.draws or in_asyncio():
            worker_for(self._database).add(self)
        else:  # The store hears before work starts, as only then is a killed run's money kept.
            self._ask(_FIRST_BOOKING_SECONDS)

    def wait_for_admission(self, has_to_end: Callable[[], bool]) -> None:
        """Wait for up to `wait_seconds` while only other runs' reservations are in the way."""

        def is_over(seconds: float) -> bool:
            if self.is_waiting:
                self._closed.wait(min(seconds, 0.02))
            return not self.is_waiting or self._closed.is_set() or has_to_end()

        log.warning(
            f"waiting up to {self._file.wait_seconds:g} s for other runs, which have reserved "
            f"what is left of shared budget {self._balances[0].account}"
        )
        wait(is_over, self._file.wait_seconds)
        with self._lock:
            if self.is_waiting and not self._closed.is_set():
                self._refuse(refusal_text(self._balances[0]))

    def withdraw(self, seconds: float = _ANSWER_SECONDS) -> None:
        """Undo `reserve` for a run that will not start. If this fails, the lease's end does it."""
        with self._lock:
            self._step, self._began_at = Step.WITHDRAW, time.time()
        self._ask(seconds)

    # The run's work

    def follow(
        self,
        spent_usd: float,
        unconfirmed_usd: float,
        holds: Iterable[tuple[float, float]],
        at: float,
        *,
        unknown_cost: bool,
        stopped_by: str,
    ) -> None:
        """Take in the run's figures, as `Draws.follow` does."""
        in_flight = [(admitted_at, nanos(usd)) for admitted_at, usd in holds]
        with self._lock:
            if in_flight or self._money.held:
                self._active_at = time.monotonic()
            self._money.enter_windows(time.time())
            self._money.follow(nanos(spent_usd), nanos(unconfirmed_usd), in_flight, at)
            self._unknown_cost, self._stopped_by = unknown_cost, stopped_by

    def cover(self, usd: float, now: float) -> bool:
        """Cover one more request with money that is drawn, or ask for that and return False."""
        if not self._wanted:
            return not self.is_waiting
        most = nanos(usd)
        # The limits allow for the rounding of floats, so a request does not wait for so little.
        needed = max(0, most - 1000 - self._ceiling // NANO)
        with self._lock:
            self._money.enter_windows(now)
            self._largest, self._active_at = max(self._largest, most), time.monotonic()
            is_on_trust = bool(self._failure) and self._file.run_if_unreachable
            is_drawn = self._money.is_known and needed <= self._money.spare
            if (is_drawn or is_on_trust) and not (self._has_lapsed() or self.is_waiting):
                self._money.hold(most)
                self._short_since = math.inf
                return True
            self._least_needed = min(self._least_needed or _UNLIMITED, max(1, needed))
            self._all_needed += most
            may_hurry = not (self.awaits_other_runs or self._failure)
        if may_hurry:
            self._ask(0)
        return False

    def refresh_if_stale(self) -> bool:
        """Ask the store, and return True, if it may have more for the run than it last said."""
        is_stale = time.time() - self._answered_at > _FRESH_SECONDS
        if asks := is_stale and self.is_short and not self._failure:
            self._ask(0)
        return asks

    def refresh(self) -> None:
        """Fetch the store's figures, and wait a moment for them unless it has been failing."""
        if self._step is Step.RENEW and not self._failure:
            self._ask(_FIRST_BOOKING_SECONDS)

    def confirm(self, is_used_up: bool) -> None:
        """Wait for the store's answer after a long pause, in a new window, or with nothing left."""
        with self._lock:
            self._money.enter_windows(now := time.time())
            was_paused = now - self._tried_at > self._file.lease_seconds
            is_in_doubt = not self._money.is_known or (is_used_up and self.is_short)
            asks = self._step is Step.RENEW and (was_paused or (is_in_doubt and not self._failure))
        if asks:
            self._ask(_ANSWER_SECONDS)

    def stop_drawing(self, waits: bool = False) -> None:
        """Reserve the rest of the cap, as the run has spend that no gate sees first."""
        with self._lock:
            self.is_gated = False
            if not self.draws:
                return
            self.draws = False
            self._wants_more_each_time = self._wanted == _UNLIMITED
            self._available = self._least_needed = 0
        self._ask(_FIRST_BOOKING_SECONDS if waits and not in_asyncio() else 0)

    # The end

    def settle(self, summarise: bool = True) -> None:
        """Have the worker book the total and release the rest. `close` waits for that."""
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            self._began_at = time.time()
            if not summarise:
                self._summary = None
            if self.refusal and not self._balances:  # The store never answered.
                return
            self._step = Step.WITHDRAW if self.refusal or self.is_waiting else Step.SETTLE
        self._ask(0)

    def close(self) -> str:
        """Wait until the run's total is booked. Return why that failed, or ""."""
        self.settle()
        with self._lock:
            if self._step is None or (self.refusal and not self._balances):
                return ""
            is_on_its_way = self._answering and not self._is_urgent
            (self._answering if is_on_its_way else self._askers).append(done := threading.Event())
            self._is_urgent = self._is_urgent or not is_on_its_way
        wait(done.wait, _ANSWER_SECONDS)
        return "" if self._step is not Step.SETTLE else str(self._last_error())

    # The worker's side

    @property
    def is_done(self) -> bool:
        """Whether the worker has nothing more to do for this run."""
        return self._step is None

    @property
    def order_seconds(self) -> float:
        """The seconds that may pass before the worker asks whether the run has been stopped."""
        has_nothing = self.draws and self._wanted and self._is_idle() and self._money.spare <= 0
        return _IDLE_ORDER_SECONDS if has_nothing else _ORDER_SECONDS

    def next_submission(self) -> Submission | None:
        """Return the claim that is due, if there is one."""
        with self._lock:
            now = time.time()
            step = self._step
            if step is None or self._is_handing_over:
                return None
            if step is Step.ADMIT:
                self._money = Draws(self._scopes, now)
            elif step is Step.RENEW:
                self._money.enter_windows(now)
            if not (self._is_urgent or self._is_due(step, now)):
                return None
            self._is_urgent = False
            self._answering, self._askers = [threading.Event(), *self._askers], []
            claim = self._claim(step)
            self._booked = self._figures()
        return Submission(claim, self._checked_summary())

    def answered(
        self, submission: Submission, answer: Answer | StoreError, asked_at: float
    ) -> None:
        """Take in the store's answer, or its failure, and wake those who wait for it."""
        with self._lock:
            if isinstance(answer, StoreError):
                self._fail(submission.claim, answer, asked_at)
            else:
                self._failure = None
                self._renewed_at = asked_at
                self._accept(submission.claim, answer)
            self._tried_at, self._answered_at = asked_at, time.time()
            askers, self._answering = self._answering, []
            if self._step is None:
                askers += self._askers
        self._on_answer()
        for asker in askers:
            asker.set()

    def _ask(self, seconds: float) -> None:
        """Have the worker call the store now, and wait this long for the answer."""
        answered = threading.Event()
        with self._lock:
            if self._step is None:
                return
            self._is_urgent = True
            if seconds:
                self._askers.append(answered)
        worker_for(self._database).add(self)
        if seconds:
            wait(answered.wait, seconds)

    def _is_due(self, step: Step, now: float) -> bool:
        since = abs(now - self._tried_at)
        if step is not Step.RENEW:  # It waits for its admission, or its last booking has failed.
            pause = min(0.2 + (now - self._began_at) / 10, _LONGEST_PAUSE_SECONDS)
            return since > min(pause, self._file.lease_seconds / 4)
        if since < _BOOKING_INTERVAL_SECONDS:
            return False
        if self._failure or self._least_needed or self._figures() != self._booked:
            return True
        if self.draws:
            is_needed = self._is_idle() and self._money.spare > 0
        else:  # It gets a grant, or what other runs have released, without asking for it.
            is_needed = self.is_short and since > _ORDER_SECONDS
        return is_needed or since > self._file.lease_seconds * _PART_OF_LEASE

    def _claim(self, step: Step) -> Claim:
        money = self._money
        if self._wants_more_each_time:
            self._wanted = money.used + self._default_share()
        ahead, part_of_free = self._wanted - money.used, 1.0
        if self.draws:
            if self._is_idle():
                self._largest = ahead = 0
                self._short_since = math.inf
            like_lately = max(int(self._largest * _AHEAD_OF_LARGEST), self._all_needed)
            ahead = max(0, min(ahead - self._least_needed, like_lately or _FIRST_DRAW))
            part_of_free = _PART_OF_FREE if self._largest else _FIRST_PART_OF_FREE
            # Runs that wait for each other would wait for ever, if each kept what it has.
            keep = 0 if self._fell_short else min(ahead, int(self._available * part_of_free))
            if step is Step.RENEW and (self._fell_short or not self._least_needed):
                money.give_back(keep)
        past = [
            replace(share)
            for share in money.past
            if share.held or share != self._booked_past.get(share.account.id)
        ]
        claim = Claim(
            step=step,
            reservation_id=self._id,
            run_id=self.run_id,
            shares=[replace(share) for share in money.current],
            past_shares=past,
            lease_seconds=self._file.lease_seconds,
            needed=self._least_needed if self.draws else 0,
            ahead=ahead,
            part_of_free=part_of_free,
            draws=self.draws,
            unknown_cost=self._unknown_cost,
        )
        self._least_needed = self._all_needed = 0
        return claim

    def _accept(self, claim: Claim, answer: Answer) -> None:
        self.stop_request = self.stop_request or answer.stop_request
        self._booked_past |= {share.account.id: share for share in claim.past_shares}
        if claim.step is Step.ADMIT:
            if self._step is Step.ADMIT:  # Otherwise the run has given up, and withdraws.
                self._accept_admission(claim, answer)
            return
        if claim.step is not Step.WITHDRAW:
            self._note_balances(answer.balances)
        if claim.step is Step.RENEW and claim.shares:
            self._accept_draw(claim, answer)
        elif self._step is claim.step is not Step.RENEW:
            self._step = None

    def _accept_admission(self, claim: Claim, answer: Answer) -> None:
        if not answer.shares:
            self._balances = [*answer.refusing[:1]] or [least_left(answer.balances)]
            tightest = self._balances[0]
            self._advise(answer.refusing or [tightest])
            self.is_waiting = tightest.only_reserved and bool(self._file.wait_seconds)
            if answer.stop_request or not self.is_waiting:
                self._refuse(refusal_text(tightest))
            if tightest.frozen:  # That is the refusal, and no request to stop a live run.
                self.stop_request = None
            return
        self.is_waiting = False
        self._step = Step.RENEW if self._summary else None
        self._booked = ()
        tightest = self._accept_draw(claim, answer)
        self._balances = [tightest]
        limit = dollars(self._ceiling / NANO)
        if self._ceiling < self._wanted < _UNLIMITED:
            log.warning(
                f"this run is limited to {limit}, all that is left of shared budget "
                f"{tightest.account}: {tightest}"
            )
        elif self._ceiling == self._wanted > 0 and not self._cap_usd:
            self._warn_of_the_default_share()

    def _accept_draw(self, claim: Claim, answer: Answer) -> Balance:
        """Take in what the run has now, and return its tightest balance, without its own part."""
        was_known, before = self._money.is_known, self._ceiling
        self._money.accept(answer.shares)
        self._available = answer.available
        self._fell_short = claim.needed > answer.available
        if self._fell_short:
            self._short_since = min(self._short_since, time.monotonic())
        others = []
        for share, balance in zip(claim.shares, answer.balances, strict=True):
            own = max(0, answer.shares[share.account.id][0] - share.spent)
            given_back = balance.returnable if claim.draws else own
            others.append(replace(balance, reserved=balance.reserved - given_back, returnable=0))
        tightest = least_left(others)
        if (ceiling := self._money.ceiling()) is not None:
            self._ceiling = min(ceiling, self._wanted)
        self._advise([tightest])
        has_lost_money = was_known and self._ceiling < before and self._reserved_at_once
        if has_lost_money or (self.took_over and not was_known and self._ceiling < before):
            self._events[f"{self._ceiling}"] = RunEvent(
                "shared_budget_reduced",
                f"this run's reservation had lapsed, so it is now limited to "
                f"{dollars(self._ceiling / NANO)} by shared budget {tightest.account}: {tightest}",
                {"shared_budget": self.budget_name, "reserved_usd": self._ceiling / NANO},
            )
        return tightest

    def _fail(self, claim: Claim, error: StoreError, asked_at: float) -> None:
        self._failure = self._failure[0] if self._failure else asked_at, error
        self._fell_short = False
        if claim.step is Step.RENEW and self._step is Step.RENEW:
            self._warnings.once(f"{error}; the run goes on", kind="store")
        is_last = claim.step is self._step and claim.step in (Step.SETTLE, Step.WITHDRAW)
        if is_last and asked_at - self._began_at > _LAST_BOOKING_SECONDS:
            self._step = None

    # The rest

    @property
    def _id(self) -> str:
        """The key of this reservation's holds in the store.

        A run that takes over may have settled an earlier reservation under its own id, so this one
        needs another key. The suffix only keeps the two apart, and nothing parses it.
        """
        return f"{self.run_id}+" if self.took_over else self.run_id

    def _want(self, run_id: str, cap_usd: float, is_gated: bool) -> None:
        """Decide the most that the run may take: its cap, a default share, or all that is left."""
        self.run_id, self._cap_usd = run_id, cap_usd
        self._database = self._database.in_this_process()  # A `Run` may be older than a fork.
        self._began_at, self._active_at = time.time(), time.monotonic()
        self._money = Draws(self._scopes, self._began_at)
        self.is_gated = is_gated
        self.draws = is_gated and not self._file.reserves_cap
        self._reserved_at_once = not self.draws
        if self.limits_dollars:
            # This much also stands until the store has answered.
            self._wanted = self._ceiling = (
                max(1, nanos(cap_usd)) if cap_usd else self._default_share()
            )
            if self.draws and not (cap_usd or self._file.default_run_nanos):
                self._wanted = _UNLIMITED

    def _default_share(self) -> int:
        """Return what a run with no cap reserves, if it must do so before it spends."""
        # A limit of 0 says nothing of how much a grant has added to it.
        smallest = min(filter(None, self._dollar_limits()), default=10 * NANO)
        a_tenth = (smallest + 9) // 10  # rounded up
        return self._file.default_run_nanos or a_tenth

    def _dollar_limits(self) -> list[int]:
        limits = (budget.for_scope(scope).max_nanos for budget, scope in self._scopes)
        return [limit for limit in limits if limit is not None]

    def _is_idle(self) -> bool:
        return not self._money.held and time.monotonic() - self._active_at > _IDLE_SECONDS

    def _has_lapsed(self) -> bool:
        """Return whether the lease is over, so others may have the money."""
        asked_at = self._tried_at if self._file.run_if_unreachable else self._renewed_at
        return time.time() - asked_at > self._file.lease_seconds

    def _figures(self) -> tuple[object, ...]:
        """Return all that is worth a booking when it changes."""
        money = self._money
        windows = [share.since for share in money.current]
        return (
            money.spent,
            money.unconfirmed,
            money.held,
            windows,
            self._unknown_cost,
            self._stopped_by,
        )

    def _go_without_the_store(self) -> None:
        error = self._last_error()
        self._step = None
        if self._file.run_if_unreachable:
            self._warnings.once(f"{error}; running without a reservation", kind="store")
            if self._wanted and not self._cap_usd:
                self._warn_of_the_default_share()
            return
        self.refusal = f"not started, because {error}"
        if isinstance(error, UncertainCommit) or not self._failure:  # It may have been admitted.
            self.withdraw(seconds=0)

    def _last_error(self) -> StoreError:
        return self._failure[1] if self._failure else self._database.error()

    def _refuse(self, why: str) -> None:
        self.refusal, self.is_waiting, self._step = why, False, None

    def _advise(self, balances: Sequence[Balance]) -> None:
        self.budget_name = balances[0].account.budget.name
        self.advice = ""
        if self.is_short or balances[0].exhausted:
            wanted = self._wanted
            if wanted == _UNLIMITED:  # What is left then will have been too little.
                wanted = max(self._default_share(), self._largest, (balances[0].left or 0) + 1)
            self.advice = budget_advice(balances, wanted, self._file.path)

    def _warn_of_the_default_share(self) -> None:
        log.warning(
            f"with no max_cost_usd, this run is limited to {dollars(self._ceiling / NANO)} of the "
            f"shared budgets; see default_run_usd in {self._file.path}"
        )

    def _note_balances(self, balances: list[Balance]) -> None:
        """Keep the store's latest balances, and queue the warnings that are this run's to give."""
        self._balances = balances
        for balance in balances:
            for event in warnings_of(balance, self._id):
                self._events[f"{event.name} {balance.account.id}"] = event

    def _booking(self) -> Booking:
        return Booking.under(self._file, self._database, self._id, self.accounts, self.took_over)

    def _checked_summary(self) -> RunRecord | None:
        try:
            return checked(self._booking().part_of(self._summary())) if self._summary else None
        except msgspec.ValidationError as error:  # The spend must be booked all the same.
            self._warnings.once(f"the store cannot keep this run's summary: {error}")
            return None
