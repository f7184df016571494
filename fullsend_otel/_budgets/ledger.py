"""What runs have reserved and spent of the shared budgets.

Each account keeps its own totals, so that decision reads no history. Every function is safe to
repeat, because the answer to a commit can be lost.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from msgspec.structs import replace

from fullsend_otel._budgets.schema import (
    KEPT,
    LAPSED,
    RELEASED,
    account_details,
    accounts,
    grants,
    holds,
    insert,
    milliseconds,
    prepare,
    unstarted,
)
from fullsend_otel._core.shared_budget import (
    Account,
    Balance,
    Budget,
    Decision,
    Grant,
    decide,
    least_left,
)


class RunAccounts:
    """One run's holds on its accounts. Making this locks those accounts for the transaction."""

    def __init__(self, db: sa.Connection, run_id: str, held: Sequence[Account], now: float) -> None:
        self._db, self._run_id, self._accounts, self._now = db, run_id, held, now
        _open_accounts(db, held)
        # The mark tells a run that it lost its lease, even if its own clock is behind ours.
        expired = holds.c.lease_until.between(LAPSED + 1, milliseconds(now))
        ours = holds.c.account_id.in_([account.id for account in held])
        db.execute(holds.update().where(ours, expired).values(lease_until=LAPSED))
        rows = db.execute(holds.select().where(holds.c.run_id == run_id))
        self._holds = {row.account_id: row._asdict() for row in rows}

    def reserve(self, wanted: int, lease: float) -> Decision:
        """Check and reserve under the same locks, so that concurrent runs cannot overshoot."""
        decision = decide(self.balances(), wanted)
        if self._holds:
            return Decision(True, min(self._column("granted_nanos")), decision.tightest)
        if decision.admitted:
            self._set(granted_nanos=decision.nanos, lease_until=milliseconds(self._now + lease))
            self._db.execute(unstarted.insert().values(run_id=self._run_id))
        return decision

    def withdraw(self) -> None:
        """Undo `reserve` for a run that never learned that it was admitted."""
        self._db.execute(holds.delete().where(holds.c.run_id == self._run_id))
        counted = accounts.update().where(accounts.c.id.in_(list(self._holds)))
        self._db.execute(counted.values(runs=accounts.c.runs - 1))
        self._mark_started()

    def renew(self, granted: int, spent: int, lease: float) -> int:
        """Book a live run's whole spend so far, and return what it may spend in all."""
        if self._ended:  # The run's last booking has overtaken this one.
            return granted
        self._mark_started()
        granted = min([granted, *self._column("granted_nanos")])
        until = milliseconds(self._now + lease)
        if min(self._column("lease_until"), default=LAPSED) == LAPSED and self._accounts:
            # Other runs may have taken the money, so the run gets only what is left of it.
            self._set(granted_nanos=0, booked_nanos=spent, lease_until=until)
            if (left := least_left(self.balances()).left) is not None:
                granted = min(granted, spent + left)
        self._set(granted_nanos=granted, booked_nanos=spent, lease_until=until)
        return granted

    def settle(self, granted: int, spent: int, unknown_cost: bool, *, killed: bool = False) -> None:
        """Book an ended run's total, and release the rest of its reservation."""
        self._mark_started()
        if self._ended:
            self._set(booked_nanos=max(spent, self.booked))
            return
        keeps = unknown_cost and any(each.budget.keeps_unknown_cost for each in self._accounts)
        self._set(
            granted_nanos=min(self._column("granted_nanos"), default=granted),
            # An unknown cost is only a floor, and the store may have heard of more.
            booked_nanos=max(spent, self.booked) if unknown_cost else spent,
            unknown_cost=int(unknown_cost),
            # A run that looks killed may be a copy of a live one, which must be able to renew.
            lease_until=LAPSED if killed else KEPT if keeps else RELEASED,
        )

    def balances(self) -> list[Balance]:
        return _balances(self._db, self._accounts, self._now)

    def claim_warnings(self) -> list[Balance]:
        """The balances, with this run as the one to warn of each that is newly near its limit."""
        balances = self.balances()
        for balance in balances:
            if balance.near_limit and not balance.warned_by:
                balance.warned_by = self._run_id
                _set_details(self._db, balance.account, warned_by=self._run_id)
        return balances

    @property
    def booked(self) -> int:
        return max(self._column("booked_nanos"), default=0)

    @property
    def _ended(self) -> bool:
        return bool({RELEASED, KEPT}.intersection(self._column("lease_until")))

    def _column(self, name: str) -> list[int]:
        return [hold[name] for hold in self._holds.values()]

    def _mark_started(self) -> None:
        self._db.execute(unstarted.delete().where(unstarted.c.run_id == self._run_id))

    def _set(self, **values: int) -> None:
        """Change the run's hold on each account, and the account's totals to match."""
        for account in self._accounts:
            key = {"run_id": self._run_id, "account_id": account.id}
            before = self._holds.get(account.id, {**key, "booked_nanos": 0, "unknown_cost": 0})
            after = before | values
            row = insert(self._db, holds).values(after)
            self._db.execute(row.on_conflict_do_update(index_elements=list(key), set_=values))
            changes = {
                accounts.c.spent_nanos: after["booked_nanos"] - before["booked_nanos"],
                accounts.c.unknown_cost_runs: after["unknown_cost"] - before["unknown_cost"],
                accounts.c.runs: int(account.id not in self._holds),
            }
            if totals := {total: total + change for total, change in changes.items() if change}:
                self._db.execute(
                    accounts.update().where(accounts.c.id == account.id).values(totals)
                )
            self._holds[account.id] = after


def add_grant(db: sa.Connection, grant_id: str, account: Account, grant: Grant) -> Balance:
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
    return _balances(db, [account], now)[0]


def window_balances(db: sa.Connection, budget: Budget, at: float, now: float) -> list[Balance]:
    """The accounts of the window that holds `at`: those in use, and those that the file names."""
    prepare(db)
    query = sa.select(accounts.c.scope).where(accounts.c.period == budget.period(at))
    scopes = [json.loads(scope) for scope in db.scalars(query.order_by(accounts.c.id))]
    scopes += [each.scope for each in budget.overrides if each.scope.keys() == set(budget.per)]
    found = {account.id: account for account in (Account.of(budget, each, at) for each in scopes)}
    balances = _balances(db, list(found.values()) or [Account.of(budget, {}, at)], now)
    # An earlier account's spend is shown in the accounts that carry it on.
    superseded = {balance.account.earlier_id for balance in balances}
    shown = [balance for balance in balances if balance.account.id not in superseded]
    return sorted(shown, key=lambda balance: -balance.spent)


def _open_accounts(db: sa.Connection, wanted: Sequence[Account]) -> None:
    """Create or lock each account, always in one order so that two runs cannot deadlock."""
    prepare(db)
    for account in sorted(wanted, key=lambda account: account.id):
        row = insert(db, accounts).values(
            id=account.id,
            period=account.period,
            budget=account.budget.name,
            scope=json.dumps(account.scope),
            spent_nanos=0,
            runs=0,
            unknown_cost_runs=0,
        )
        db.execute(row.on_conflict_do_update(index_elements=["id"], set_={"runs": accounts.c.runs}))
        if account.earlier_id:
            _set_details(db, account, earlier_id=account.earlier_id)


def _set_details(db: sa.Connection, account: Account, **values: str) -> None:
    row = insert(db, account_details).values(account_id=account.id, **values)
    db.execute(row.on_conflict_do_update(index_elements=["account_id"], set_=values))


def _balances(db: sa.Connection, wanted: Sequence[Account], now: float) -> list[Balance]:
    periods, ids = {each.period for each in wanted}, [each.id for each in wanted]
    # A listing may have more accounts than a statement may have parameters.
    chosen = accounts.c.id.in_(ids) if len(ids) == len(periods) else accounts.c.period.in_(periods)
    earlier = accounts.alias("earlier")
    query = (
        sa.select(account_details.c.earlier_id, account_details.c.warned_by, accounts.c.id)
        .add_columns(*_totals(accounts, now), *_totals(earlier, now))
        .select_from(accounts)
        .outerjoin(account_details, account_details.c.account_id == accounts.c.id)
        .outerjoin(earlier, earlier.c.id == account_details.c.earlier_id)
    )
    found = {account.id: Balance(account) for account in wanted}
    for earlier_id, warned_by, account_id, *totals in db.execute(query.where(chosen)):
        if balance := found.get(account_id):
            own, carried = totals[:5], [int(total or 0) for total in totals[5:]]
            sums = (int(first) + second for first, second in zip(own, carried, strict=True))
            balance.spent, balance.reserved, balance.runs, balance.unknown_cost_runs, kept = sums
            balance.kept = kept if balance.account.budget.keeps_unknown_cost else 0
            balance.carried, balance.warned_by = carried[0], warned_by or ""
            balance.account = replace(balance.account, earlier_id=earlier_id or "")
    granted = grants.select().join(accounts, accounts.c.id == grants.c.account_id).where(chosen)
    for row in db.execute(granted.order_by(grants.c.granted_at)):
        if balance := found.get(row.account_id):
            moment = datetime.fromtimestamp(row.granted_at / 1000, UTC)
            balance.grants.append(Grant(row.nanos, row.runs, row.granted_by, moment, row.reason))
    return list(found.values())


def _totals(account: sa.FromClause, now: float) -> list[sa.ColumnElement[Any]]:
    """An account's spent, reserved, runs, runs of unknown cost, and what could be kept."""

    def over_holds(figure: Any, *conditions: sa.ColumnElement[bool]) -> sa.ColumnElement[int]:
        total = sa.select(sa.func.coalesce(figure, 0)).select_from(holds)
        return total.where(holds.c.account_id == account.c.id, *conditions).scalar_subquery()

    unspent = holds.c.granted_nanos - holds.c.booked_nanos
    live = holds.c.lease_until > milliseconds(now)
    gone = holds.c.lease_until.between(KEPT, milliseconds(now))
    never_started = holds.c.run_id.in_(unstarted.select())
    return [
        account.c.spent_nanos,
        over_holds(sa.func.sum(unspent), live, unspent > 0),
        account.c.runs - over_holds(sa.func.count(), gone, never_started),
        account.c.unknown_cost_runs,
        over_holds(sa.func.sum(unspent), gone, unspent > 0, ~never_started),
    ]
