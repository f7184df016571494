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

from fullsend_otel._budgets import orders
from fullsend_otel._budgets.migrations import carry_over, migrate
from fullsend_otel._budgets.schema import (
    KEPT,
    LAPSED,
    RELEASED,
    accounts,
    grants,
    holds,
    insert,
    milliseconds,
    unstarted,
)
from fullsend_otel._core.shared_budget import (
    Account,
    Balance,
    Budget,
    Decision,
    Grant,
    Spend,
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

    def lapse(self) -> None:
        """End the lease of a run that has stopped answering."""
        if self.is_live:
            self._set(lease_until=LAPSED)

    def release_unconfirmed(self, nanos: int) -> None:
        """Lower what an ended run keeps. Unlike the other changes, this is not safe to repeat."""
        if self._holds:
            self._set(unconfirmed_nanos=max(0, min(self._column("unconfirmed_nanos")) - nanos))

    def renew(self, granted: int, spend: Spend, lease: float) -> int:
        """Book a live run's whole spend so far, and return what it may spend in all."""
        if self._ended:  # The run's last booking has overtaken this one.
            return granted
        self._mark_started()
        granted = min([granted, *self._column("granted_nanos")])
        until, spent = milliseconds(self._now + lease), spend.nanos
        if min(self._column("lease_until"), default=LAPSED) == LAPSED and self._accounts:
            # Other runs may have taken the money, so the run gets only what is left of it.
            self._set(granted_nanos=0, booked_nanos=spent, lease_until=until)
            if (left := least_left(self.balances()).left) is not None:
                granted = min(granted, spent + left)
        kept = self._kept(spend)  # in case the run dies
        self._set(granted_nanos=granted, booked_nanos=spent, lease_until=until, **kept)
        return granted

    def settle(self, granted: int, spend: Spend, *, killed: bool = False) -> None:
        """Book an ended run's total, and release what it cannot have spent."""
        self._mark_started()
        if self._ended:
            self._set(booked_nanos=max(spend.nanos, self.booked))
            return
        if killed and spend.nanos <= self.booked:  # The store may have heard the later news.
            unconfirmed = max([spend.unconfirmed, *self._column("unconfirmed_nanos")])
            spend = Spend(self.booked, unconfirmed, spend.unknown_cost)
        kept = self._kept(spend)
        self._set(
            granted_nanos=min(self._column("granted_nanos"), default=granted),
            booked_nanos=spend.nanos,
            unknown_cost=int(spend.unknown_cost),
            # A run that looks killed may be a copy of a live one, which must be able to renew.
            lease_until=LAPSED if killed else KEPT if any(kept.values()) else RELEASED,
            **kept,
        )

    def balances(self) -> list[Balance]:
        return _balances(self._db, self._accounts, self._now)

    def claim_warnings(self) -> list[Balance]:
        """The balances, with this run as the one to warn of each that is newly near its limit."""
        balances = self.balances()
        for balance in balances:
            if balance.near_limit and not balance.warned_by:
                balance.warned_by = self._run_id
                warning = accounts.update().where(accounts.c.id == balance.account.id)
                self._db.execute(warning.values(warned_by=self._run_id))
        return balances

    @property
    def booked(self) -> int:
        return max(self._column("booked_nanos"), default=0)

    @property
    def is_live(self) -> bool:
        return max(self._column("lease_until"), default=LAPSED) > LAPSED

    @property
    def _ended(self) -> bool:
        return bool({RELEASED, KEPT}.intersection(self._column("lease_until")))

    def _kept(self, spend: Spend) -> dict[str, int]:
        setting = self._accounts[0].budget.if_cost_unknown if self._accounts else ""
        spend = Spend() if setting == "release" else spend
        return {"unconfirmed_nanos": spend.unconfirmed, "keeps_all": int(spend.keeps_all(setting))}

    def _column(self, name: str) -> list[int]:
        return [hold[name] for hold in self._holds.values()]

    def _mark_started(self) -> None:
        self._db.execute(unstarted.delete().where(unstarted.c.run_id == self._run_id))

    def _set(self, **values: int) -> None:
        """Change the run's hold on each account, and the account's totals to match."""
        for account_id in sorted({*self._holds, *(account.id for account in self._accounts)}):
            key = {"run_id": self._run_id, "account_id": account_id}
            before = self._holds.get(account_id, {**key, "booked_nanos": 0, "unknown_cost": 0})
            after = before | values
            row = insert(self._db, holds).values(after)
            self._db.execute(row.on_conflict_do_update(index_elements=list(key), set_=values))
            changes = {
                accounts.c.spent_nanos: after["booked_nanos"] - before["booked_nanos"],
                accounts.c.unknown_cost_runs: after["unknown_cost"] - before["unknown_cost"],
                accounts.c.runs: int(account_id not in self._holds),
            }
            if totals := {total: total + change for total, change in changes.items() if change}:
                self._db.execute(
                    accounts.update().where(accounts.c.id == account_id).values(totals)
                )
            self._holds[account_id] = after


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
    """The accounts of the window that holds `at`: those in use, named in the file or frozen."""
    migrate(db)
    query = sa.select(accounts.c.scope).where(accounts.c.period == budget.period(at))
    scopes = [json.loads(scope) for scope in db.scalars(query.order_by(accounts.c.id))]
    named = *(each.scope for each in budget.overrides), *orders.frozen_scopes(db, budget.id)
    scopes += [scope for scope in named if scope.keys() == set(budget.per)]
    found = {account.id: account for account in (Account.of(budget, each, at) for each in scopes)}
    balances = _balances(db, list(found.values()) or [Account.of(budget, {}, at)], now)
    # A bare number's spend is shown in the accounts that it was carried over to.
    superseded = {balance.account.bare_id for balance in balances if balance.carried}
    shown = [balance for balance in balances if balance.account.id not in superseded]
    return sorted(shown, key=lambda balance: -balance.spent)


def _open_accounts(db: sa.Connection, wanted: Sequence[Account]) -> None:
    """Create or lock each account, always in one order so that two runs cannot deadlock."""
    migrate(db)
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
        created = db.execute(row.on_conflict_do_nothing().execution_options(preserve_rowcount=True))
        if not created.rowcount:
            db.execute(
                sa.select(accounts.c.id).where(accounts.c.id == account.id).with_for_update()
            )
        elif account.bare_id:
            carry_over(db, account.id, account.bare_id)


def _balances(db: sa.Connection, wanted: Sequence[Account], now: float) -> list[Balance]:
    periods, ids = {each.period for each in wanted}, [each.id for each in wanted]
    # A listing may have more accounts than a statement may have parameters.
    chosen = accounts.c.id.in_(ids) if len(ids) == len(periods) else accounts.c.period.in_(periods)
    found = {account.id: Balance(account) for account in wanted}
    for row in db.execute(sa.select(accounts, *_over_holds(now)).where(chosen)):
        if balance := found.get(row.id):
            balance.spent, balance.carried = row.spent_nanos, row.carried_nanos
            balance.reserved, balance.runs = int(row.reserved), row.runs - row.never_started
            balance.unknown_cost_runs, balance.warned_by = (
                row.unknown_cost_runs,
                row.warned_by or "",
            )
            if (setting := balance.account.budget.if_cost_unknown) != "release":
                balance.unconfirmed = int(row.unconfirmed)
                rest = row.kept_rest + (row.killed_rest if setting == "keep" else 0)
                balance.kept = balance.unconfirmed + int(rest)
    granted = grants.select().join(accounts, accounts.c.id == grants.c.account_id).where(chosen)
    for row in db.execute(granted.order_by(grants.c.granted_at)):
        if balance := found.get(row.account_id):
            moment = datetime.fromtimestamp(row.granted_at / 1000, UTC)
            balance.grants.append(Grant(row.nanos, row.runs, row.granted_by, moment, row.reason))
    for account, freeze in zip(wanted, orders.freezes_of(db, wanted), strict=True):
        found[account.id].frozen = freeze
    return list(found.values())


def _over_holds(now: float) -> list[sa.Label[Any]]:
    """An account's sums over its holds. None reads those that were released, which are most."""

    def total(figure: Any, *conditions: sa.ColumnElement[bool]) -> sa.ScalarSelect[Any]:
        query = sa.select(sa.func.coalesce(figure, 0)).select_from(holds)
        return query.where(holds.c.account_id == accounts.c.id, *conditions).scalar_subquery()

    unspent = holds.c.granted_nanos - holds.c.booked_nanos
    rest = unspent - holds.c.unconfirmed_nanos
    live = holds.c.lease_until > milliseconds(now)
    gone = holds.c.lease_until.between(KEPT, milliseconds(now))
    never_started = holds.c.run_id.in_(unstarted.select())
    killed = sa.and_(holds.c.lease_until != KEPT, holds.c.keeps_all == 0, ~never_started)
    return [
        total(sa.func.sum(unspent), live, unspent > 0).label("reserved"),
        total(sa.func.count(), gone, never_started).label("never_started"),
        total(sa.func.sum(holds.c.unconfirmed_nanos), gone).label("unconfirmed"),
        total(sa.func.sum(rest), gone, rest > 0, holds.c.keeps_all == 1).label("kept_rest"),
        total(sa.func.sum(rest), gone, rest > 0, killed).label("killed_rest"),
    ]
