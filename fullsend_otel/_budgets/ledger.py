"""What runs have drawn and spent of the shared budgets, as the store keeps it.

Each account keeps its own totals, so that admitting a run reads no history. Every function is safe
to repeat, unless it says otherwise, because the answer to a commit can be lost.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from enum import Enum, auto
from typing import Any

import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import asdict, replace

from fullsend_otel._budgets import history
from fullsend_otel._budgets.database import (
    KEPT,
    LAPSED,
    RELEASED,
    execute_in,
    execute_many,
    grants,
    insert,
    insert_text,
    milliseconds,
    select_in,
    text,
)
from fullsend_otel._budgets.migrations import carry_over, migrate
from fullsend_otel._budgets.orders import Orders
from fullsend_otel._core.shared_budget import (
    Account,
    Balance,
    Budget,
    Grant,
    Share,
    Spend,
    refusing,
)
from fullsend_otel._core.stop import StopRequest

# --------------------------------------------------------------------------------------------------
# What a run tells the store, and what it hears back.


class Step(Enum):
    """What a claim is for."""

    ADMIT = auto()
    RENEW = auto()
    SETTLE = auto()
    # Undo the admission of a run that will not start.
    WITHDRAW = auto()


class Claim(Struct, frozen=True):
    """A run's figures as they stand, and the money that it asks for."""

    step: Step
    # The key of the run's holds, in the columns `run_id` and `warned_by`.
    reservation_id: str
    run_id: str
    # Its shares of the present windows, and those of earlier ones that have changed.
    shares: Sequence[Share]
    past_shares: Sequence[Share] = ()
    lease_seconds: float = 0
    # What it must have spare, or it gets nothing more, and what it would like beyond that.
    needed: int = 0
    ahead: int = 0
    # The most that `ahead` may take of what is free.
    part_of_free: float = 1.0
    # Its requests are gated, so it gives back what it does not use.
    draws: bool = False
    unknown_cost: bool = False


class Answer(Struct, frozen=True):
    """The store's answer to a claim."""

    balances: list[Balance]
    # What is drawn and what is within reach, by the id of each account.
    shares: dict[str, tuple[int, int]] = {}
    # What the run could have had spare, had it taken all that is free.
    available: int = 0
    # The accounts that do not admit the run, with the one that matters most first.
    refusing: Sequence[Balance] = ()
    stop_request: StopRequest | None = None


_SET_FORECAST_TOLD = "UPDATE fullsend_accounts SET forecast_told_by = :by WHERE id = :id"


def answer_claims(db: sa.Connection, claims: Sequence[Claim], now: float) -> list[Answer]:
    """Book what each run has used, and then share out what is free, in the order of the claims.

    All of it is under the locks of the accounts, so runs side by side cannot overdraw one.
    """
    accounts = [share.account for claim in claims for share in (*claim.shares, *claim.past_shares)]
    holds = Holds(db, [claim.reservation_id for claim in claims], accounts, now)
    for claim in claims:
        _book(holds, claim, now)
    holds.save()
    started = [claim.reservation_id for claim in claims if claim.step is not Step.ADMIT]
    execute_in(db, "DELETE FROM fullsend_unstarted WHERE run_id IN :keys", started)

    orders = Orders(db, [*(each.run_id for each in claims), *(a.budget.id for a in accounts)])
    balances = _balances(db, accounts, orders, now)
    if started:
        history.add_forecasts(db, [each for each in balances.values() if each.max_nanos], now)
    draw = _Draw(holds, balances, orders, now)
    answers = [draw.answer(claim) for claim in claims]
    holds.save()
    execute_many(db, "INSERT INTO fullsend_unstarted VALUES (:run_id)", draw.admitted)
    execute_many(db, "UPDATE fullsend_accounts SET warned_by = :by WHERE id = :id", draw.warned)
    execute_many(db, _SET_FORECAST_TOLD, draw.forecasts_told)
    return answers


def _book(holds: Holds, claim: Claim, now: float) -> None:
    """Bring a run's holds up to its figures. It keeps what it has drawn, unless that has lapsed."""
    key = claim.reservation_id
    if claim.step is Step.WITHDRAW:
        holds.delete(key)
    if claim.step in (Step.WITHDRAW, Step.ADMIT):
        return
    lease_until = milliseconds(now + claim.lease_seconds)
    for share in (*claim.shares, *claim.past_shares):
        hold = holds.of(key, share.account, counts_a_run=not share.since)
        is_past = share in claim.past_shares
        drawn = min(share.drawn, hold.granted_nanos)
        if is_past or (hold.lease_until <= LAPSED and claim.step is Step.RENEW):
            drawn = min(drawn, share.used)  # Other runs may have taken the rest.
        spend = Spend(share.spent, share.unconfirmed + share.held)
        if not is_past:
            spend = replace(spend, unknown_cost=claim.unknown_cost)
        hold.book(spend, share.account.budget)
        if claim.step is Step.SETTLE or (is_past and not share.held):
            hold.granted_nanos = drawn
            hold.end(spend)
        else:
            hold.lease_until = lease_until
            hold.set_drawn(drawn, share, claim.draws)


class _Draw:
    """Shares out what is free of some accounts, which the transaction has locked."""

    def __init__(
        self, holds: Holds, balances: dict[str, Balance], orders: Orders, now: float
    ) -> None:
        # The rows to add for new runs, and for early warnings that a run has taken on.
        self.admitted: list[dict[str, str]] = []
        self.warned: list[dict[str, str]] = []
        self.forecasts_told: list[dict[str, str]] = []
        self._holds = holds
        self._balances = balances
        self._orders = orders
        self._now = now

    def answer(self, claim: Claim) -> Answer:
        """Admit the run if it is new, and draw what it asks for as far as that is free."""
        stop_request = self._orders.for_run(claim.run_id, (s.account for s in claim.shares))
        if claim.step is Step.ADMIT and not self._holds.has(claim.reservation_id):
            balances = self._balances_of(claim)
            refused_by = refusing(balances, claim.draws)
            if refused_by or stop_request:
                return Answer(balances, refusing=refused_by, stop_request=stop_request)
            self._admit(claim)
        if claim.step in (Step.RENEW, Step.SETTLE):
            self._take_on_warnings(claim)
        if claim.step in (Step.SETTLE, Step.WITHDRAW):
            return Answer(self._balances_of(claim))

        available = self._draw(claim)
        balances = self._balances_of(claim)
        shares = {}
        for share, balance in zip(claim.shares, balances, strict=True):
            drawn = reach = self._hold(claim, share).granted_nanos
            if claim.draws:
                free = balance.after_returns().free or 0
                reach = max(drawn, share.spent + share.unconfirmed + free)
            shares[share.account.id] = drawn, reach
        return Answer(balances, shares, available, stop_request=stop_request)

    def _admit(self, claim: Claim) -> None:
        for share in claim.shares:
            hold = self._hold(claim, share)
            hold.lease_until = milliseconds(self._now + claim.lease_seconds)
            self._balances[share.account.id].runs += 1
        self.admitted.append({"run_id": claim.reservation_id})

    def _draw(self, claim: Claim) -> int:
        """Raise what the run has spare, alike in all its accounts. Return the most it could be."""
        limited = [
            share.spent + self._hold(claim, share).reserved + balance.free - share.used
            for share, balance in zip(claim.shares, self._balances_of(claim), strict=True)
            if balance.free is not None
        ]
        available = min(limited, default=0)
        if not limited or (claim.needed and available < claim.needed):
            return max(0, available)
        # After an overshoot it is negative, and the run is given as much of its spend as fits.
        spare = min(claim.needed + claim.ahead, available)
        if spare > claim.needed:
            spare = min(spare, claim.needed + int((available - claim.needed) * claim.part_of_free))
        for share in claim.shares:
            hold, balance = self._hold(claim, share), self._balances[share.account.id]
            before = replace(hold)
            hold.set_drawn(max(hold.granted_nanos, share.used + spare), share, claim.draws)
            balance.reserved += hold.reserved - before.reserved
            balance.returnable += hold.returnable_nanos - before.returnable_nanos
        return max(0, available)

    def _take_on_warnings(self, claim: Claim) -> None:
        """Make this run the one to warn of an account that nears its limit, or will run out."""
        for balance in self._balances_of(claim):
            if balance.near_limit and not balance.warned_by:
                self._balances[balance.account.id].warned_by = claim.reservation_id
                self.warned.append({"id": balance.account.id, "by": claim.reservation_id})
            if balance.will_run_out and not balance.forecast_told_by:
                self._balances[balance.account.id].forecast_told_by = claim.reservation_id
                self.forecasts_told.append({"id": balance.account.id, "by": claim.reservation_id})

    def _balances_of(self, claim: Claim) -> list[Balance]:
        """Return copies of the run's balances, with the limits that it read in the file."""
        accounts = (share.account for share in claim.shares)
        return [replace(self._balances[account.id], account=account) for account in accounts]

    def _hold(self, claim: Claim, share: Share) -> Hold:
        return self._holds.of(claim.reservation_id, share.account)


# --------------------------------------------------------------------------------------------------
# The holds: what one run has of one account.


class Hold(Struct):
    """A row of `fullsend_holds`.

    Once its run has ended or lapsed, the account keeps what is unconfirmed, or with `keeps_all` the
    whole rest of what was granted.
    """

    run_id: str
    account_id: str
    granted_nanos: int = 0
    booked_nanos: int = 0
    unknown_cost: int = 0
    lease_until: int = LAPSED
    unconfirmed_nanos: int = 0
    keeps_all: int = 0
    # The part of the rest that a live run will give back, unless its requests in flight spend it.
    returnable_nanos: int = 0

    @property
    def reserved(self) -> int:
        """What is granted and not booked."""
        return max(0, self.granted_nanos - self.booked_nanos)

    @property
    def is_live(self) -> bool:
        """Whether the hold has a lease that has neither lapsed nor been given up."""
        return self.lease_until > LAPSED

    @property
    def has_ended(self) -> bool:
        """Whether the hold has been settled."""
        return self.lease_until in (RELEASED, KEPT)

    def book(self, spend: Spend, budget: Budget) -> None:
        """Set the run's spend, and what is to stay reserved once the run has ended or died."""
        self.booked_nanos = spend.nanos
        kept = Spend() if budget.if_cost_unknown == "release" else spend
        self.unconfirmed_nanos = kept.unconfirmed
        self.keeps_all = int(kept.keeps_all(budget.if_cost_unknown))
        self.returnable_nanos = 0

    def set_drawn(self, drawn: int, share: Share, draws: bool) -> None:
        """Set what is granted to a live run."""
        self.granted_nanos = drawn
        if draws:
            self.returnable_nanos = max(0, drawn - share.spent - share.unconfirmed)
            # It sends requests on this money without a word, so it may be spent if the run dies.
            self.keeps_all = int(share.account.budget.if_cost_unknown != "release")

    def end(self, spend: Spend) -> None:
        """Release what the run cannot have spent."""
        self.unknown_cost = int(spend.unknown_cost)
        self.lease_until = KEPT if self.unconfirmed_nanos or self.keeps_all else RELEASED


_HOLD_COLUMNS = Hold.__struct_fields__
_HOLDS_OF_RUNS = f"SELECT {', '.join(_HOLD_COLUMNS)} FROM fullsend_holds WHERE run_id IN :keys"
_SAVE_HOLD = insert_text("fullsend_holds", _HOLD_COLUMNS, replacing="run_id, account_id")
_MARK_LAPSED = f"""
    UPDATE fullsend_holds SET lease_until = {LAPSED}
    WHERE account_id IN :keys AND lease_until > {LAPSED} AND lease_until <= :now"""
_ADD_TO_TOTALS = """
    UPDATE fullsend_accounts SET spent_nanos = spent_nanos + :spent, runs = runs + :runs,
        unknown_cost_runs = unknown_cost_runs + :unknown WHERE id = :id"""


class Holds:
    """Some runs' holds, to change and then `save`. Making this locks `accounts`."""

    def __init__(
        self,
        db: sa.Connection,
        reservation_ids: Collection[str],
        accounts: Iterable[Account],
        now: float,
    ) -> None:
        self._db = db
        self._now = now
        self._accounts = {account.id: account for account in accounts}
        locked = _open_accounts(db, self._accounts.values())
        # Mark expired leases, so that each run learns of it even if its clock is behind ours.
        execute_in(db, _MARK_LAPSED, locked, now=milliseconds(now))
        self._by_run: dict[str, dict[str, Hold]] = {key: {} for key in reservation_ids}
        self._saved: dict[tuple[str, str], Hold] = {}
        self._more_runs: dict[str, int] = {}
        for row in select_in(db, _HOLDS_OF_RUNS, reservation_ids):
            hold = self._by_run[row.run_id][row.account_id] = Hold(**row._asdict())
            self._saved[row.run_id, row.account_id] = replace(hold)

    def has(self, reservation_id: str) -> bool:
        """Return whether the run has any hold."""
        return bool(self._by_run[reservation_id])

    def all_of(self, reservation_id: str) -> list[Hold]:
        """Return the run's holds, in all windows."""
        return list(self._by_run[reservation_id].values())

    def of(self, reservation_id: str, account: Account, counts_a_run: bool = True) -> Hold:
        """Return the run's hold on the account. A new one is empty, and has no lease."""
        holds = self._by_run[reservation_id]
        if account.id not in holds:
            holds[account.id] = Hold(reservation_id, account.id)
            if counts_a_run:
                self._count_runs(account.id, 1)
        return holds[account.id]

    def delete(self, reservation_id: str) -> None:
        """Remove the holds of a run that has spent nothing, and count it no longer."""
        for account_id in self._by_run[reservation_id]:
            self._count_runs(account_id, -1)
        self._by_run[reservation_id] = {}
        execute_in(self._db, "DELETE FROM fullsend_holds WHERE run_id IN :keys", [reservation_id])

    def save(self) -> None:
        """Write the holds that have changed, and the accounts' totals to match."""
        totals = {key: _change(key, runs) for key, runs in self._more_runs.items()}
        self._more_runs = {}
        changed = []
        for hold in (hold for holds in self._by_run.values() for hold in holds.values()):
            key = hold.run_id, hold.account_id
            if hold == self._saved.get(key):
                continue
            before = self._saved.get(key) or Hold(*key)
            spent = hold.booked_nanos - before.booked_nanos
            unknown = hold.unknown_cost - before.unknown_cost
            if spent or unknown:
                total = totals.setdefault(hold.account_id, _change(hold.account_id, 0))
                total["spent"] += spent
                total["unknown"] += unknown
            self._saved[key] = replace(hold)
            changed.append(asdict(hold))
        execute_many(self._db, _SAVE_HOLD, changed)
        execute_many(self._db, _ADD_TO_TOTALS, list(totals.values()))
        known = totals.keys() & self._accounts.keys()
        spend = [(self._accounts[key], totals[key]["spent"]) for key in known]
        history.add_spend(self._db, spend, self._now)

    def _count_runs(self, account_id: str, change: int) -> None:
        self._more_runs[account_id] = self._more_runs.get(account_id, 0) + change


def _change(account_id: str, runs: int) -> dict[str, Any]:
    return {"id": account_id, "spent": 0, "runs": runs, "unknown": 0}


# --------------------------------------------------------------------------------------------------
# The accounts, and their balances.

_NEW_ACCOUNT = """
    INSERT INTO fullsend_accounts (id, period, budget, scope, timezone, spent_nanos, runs,
        unknown_cost_runs)
    VALUES (:id, :period, :budget, :scope, :timezone, 0, 0, 0) ON CONFLICT DO NOTHING"""
_ZONES = "SELECT id, timezone FROM fullsend_accounts WHERE id IN :keys"
_SET_ZONE = "UPDATE fullsend_accounts SET timezone = :timezone WHERE id = :id"
_GRANTS = "SELECT * FROM fullsend_grants WHERE account_id IN :keys ORDER BY granted_at"


def _sum(figure: str, condition: str) -> str:
    return f"coalesce(sum(CASE WHEN {condition} THEN {figure} END), 0)"


_LIVE = "h.lease_until > :now"
_GONE = "h.lease_until <= :now"
_UNSPENT = "h.granted_nanos - h.booked_nanos"
_REST = f"{_UNSPENT} - h.unconfirmed_nanos"
_KILLED = f"{_GONE} AND h.lease_until <> {KEPT} AND h.keeps_all = 0 AND u.run_id IS NULL"
# The join reads none of the holds that were released, which are most.
_BALANCES = f"""
    SELECT a.id, a.period, a.timezone, a.spent_nanos, a.carried_nanos, a.runs, a.unknown_cost_runs,
        a.warned_by, a.forecast_told_by,
        {_sum(_UNSPENT, f"{_LIVE} AND {_UNSPENT} > 0")} AS reserved,
        {_sum("h.returnable_nanos", _LIVE)} AS returnable,
        {_sum("1", f"{_GONE} AND u.run_id IS NOT NULL")} AS never_started,
        {_sum("h.unconfirmed_nanos", _GONE)} AS unconfirmed,
        {_sum(_REST, f"{_GONE} AND {_REST} > 0 AND h.keeps_all = 1")} AS kept_rest,
        {_sum(_REST, f"{_KILLED} AND {_REST} > 0")} AS killed_rest
    FROM fullsend_accounts a
    LEFT JOIN fullsend_holds h ON h.account_id = a.id AND h.lease_until > {RELEASED}
    LEFT JOIN fullsend_unstarted u ON u.run_id = h.run_id
    WHERE a.id IN :keys GROUP BY a.id"""


def add_grant(db: sa.Connection, grant_id: str, account: Account, grant: Grant) -> Balance:
    """Raise an account's limits, once for each `grant_id`, and return its new balance."""
    _open_accounts(db, [account])
    now = grant.granted_at.timestamp()
    row = insert(db, grants).values(
        id=grant_id,
        account_id=account.id,
        nanos=grant.nanos,
        runs=grant.runs,
        granted_by=grant.granted_by,
        granted_at=milliseconds(now),
        reason=grant.reason,
    )
    db.execute(row.on_conflict_do_nothing())
    return _balances(db, [account], Orders(db, [account.budget.id]), now)[account.id]


def window_balances(db: sa.Connection, budget: Budget, at: float, now: float) -> list[Balance]:
    """Return a budget's balances in the window that holds `at`, the highest spend first.

    It lists the accounts that are in use, named in the file or frozen.
    """
    migrate(db)
    orders = Orders(db, [budget.id])
    query = (
        "SELECT scope, period, timezone FROM fullsend_accounts WHERE period IN :keys ORDER BY id"
    )
    rows = select_in(db, query, [budget.period(at), *budget.periods_around(at)])
    scopes = [
        json.loads(row.scope)
        for row in rows
        if row.period == budget.period(at) or budget.is_running(row.period, row.timezone, at)
    ]
    named = [each.scope for each in budget.overrides] + orders.frozen_scopes(budget)
    scopes += [scope for scope in named if scope.keys() == set(budget.per)]
    found = [Account.of(budget, scope, at) for scope in scopes or [{}]]
    balances = _balances(db, found, orders, now, at).values()
    # The spend of a work item such as `7` is shown where it was carried over to: `acme/api#7`.
    superseded = {balance.account.bare_id for balance in balances if balance.carried}
    shown = [balance for balance in balances if balance.account.id not in superseded]
    history.add_forecasts(db, shown, now)
    return sorted(shown, key=lambda balance: -balance.spent)


def _open_accounts(db: sa.Connection, wanted: Iterable[Account]) -> list[str]:
    """Create and lock accounts, always in one order so that two runs cannot deadlock."""
    migrate(db)
    by_id = {account.id: account for account in wanted}
    ids = sorted(by_id)
    zones = {row.id: row.timezone for row in select_in(db, _ZONES, ids)}
    moved, carried = [], []
    for key in ids:
        account = by_id[key]
        row = {"id": key, "timezone": account.budget.timezone}
        if key not in zones:
            row |= {"period": account.period, "budget": account.budget.name}
            row["scope"] = json.dumps(account.scope)
            if db.execute(text(_NEW_ACCOUNT), row).rowcount and account.bare_id:
                carried.append(account)
        elif zones[key] != account.budget.timezone:
            moved.append(row)
    if db.dialect.name == "postgresql":  # In SQLite, the transaction has the one write lock.
        select_in(db, f"{_ZONES} ORDER BY id FOR UPDATE", ids)
    execute_many(db, _SET_ZONE, moved)
    for account in carried:
        carry_over(db, account.id, account.bare_id)
    return ids


def _balances(
    db: sa.Connection, wanted: Iterable[Account], orders: Orders, now: float, at: float = 0
) -> dict[str, Balance]:
    """Return each account's balance by its id, as of the time `at` or else now.

    When a file changes its time zone, the window that was running may have another date than the
    local one. Until that window ends, its account counts too, so that nobody gets a fresh budget.
    """
    at = at or now
    found = {each.id: Balance(each, frozen=orders.freeze_of(each)) for each in wanted}
    counts_toward = {key: [balance] for key, balance in found.items()}
    for balance in found.values():
        ends = balance.account.resets_at
        is_past = ends is not None and ends.timestamp() <= at
        for other_id in () if is_past else balance.account.ids_around(at):
            counts_toward.setdefault(other_id, []).append(balance)

    counted: dict[str, list[Balance]] = {}
    for row in select_in(db, _BALANCES, counts_toward, now=milliseconds(now)):
        for balance in counts_toward[row.id]:
            account = balance.account
            if row.id == account.id or account.budget.is_running(row.period, row.timezone, at):
                _add_row(balance, row)
                counted.setdefault(row.id, []).append(balance)
    for row in select_in(db, _GRANTS, counted):
        grant = Grant(
            nanos=row.nanos,
            runs=row.runs,
            granted_by=row.granted_by,
            granted_at=datetime.fromtimestamp(row.granted_at / 1000, UTC),
            reason=row.reason,
        )
        for balance in counted[row.account_id]:
            balance.grants.append(grant)
    return found


def _add_row(balance: Balance, row: sa.Row[Any]) -> None:
    balance.spent += row.spent_nanos
    balance.carried += row.carried_nanos
    balance.reserved += int(row.reserved)
    balance.returnable += int(row.returnable)
    balance.runs += row.runs - int(row.never_started)
    balance.unknown_cost_runs += row.unknown_cost_runs
    balance.warned_by = balance.warned_by or row.warned_by or ""
    balance.forecast_told_by = balance.forecast_told_by or row.forecast_told_by or ""
    if (setting := balance.account.budget.if_cost_unknown) != "release":
        balance.unconfirmed += int(row.unconfirmed)
        rest = row.kept_rest + (row.killed_rest if setting == "keep" else 0)
        balance.kept += int(row.unconfirmed + rest)
