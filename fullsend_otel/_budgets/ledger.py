"""What runs have reserved and spent of the shared budgets, and the stop requests and freezes on
them.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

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
    orders,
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
    digest,
    least_left,
)
from fullsend_otel._core.stop import StopRequest

# --------------------------------------------------------------------------------------------------
# Keeps stop requests and freezes in the store. Every function is safe to repeat.


def add_stop_request(
    db: sa.Connection, targets: Sequence[str], scope: Mapping[str, str], stop_request: StopRequest
) -> None:
    """Store a stop request or a freeze for each target, which is a run's id or a budget's.

    An empty `scope` freezes the whole budget.
    """
    given_at = milliseconds(stop_request.given_at.timestamp())
    row = insert(db, orders).values(
        scope=json.dumps(scope, sort_keys=True),
        frozen=stop_request.frozen,
        person=stop_request.person,
        given_at=given_at,
        reason=stop_request.reason,
    )
    for target in targets:
        key = digest([target, scope, stop_request.person, given_at])
        db.execute(row.values(id=key, target=target).on_conflict_do_nothing())


def lift_freeze(
    db: sa.Connection, target: str, scope: Mapping[str, str], stop_request: StopRequest
) -> bool:
    """Lift the freeze that has exactly this scope, and return whether there was one."""
    now = milliseconds(stop_request.given_at.timestamp())
    frozen = orders.update().where(
        orders.c.target == target,
        orders.c.scope == json.dumps(scope, sort_keys=True),
        sa.func.coalesce(orders.c.lifted_at, now) == now,
    )
    lifting = frozen.values(
        lifted_by=stop_request.person, lifted_at=now, lifted_reason=stop_request.reason
    )
    return bool(db.execute(lifting).rowcount)


def stop_request_for_run(
    db: sa.Connection, run_id: str, accounts: Sequence[Account]
) -> StopRequest | None:
    """Return the request to stop this run, or else a freeze of one of its accounts, if any.

    It takes one short query, as every live run asks every few seconds.
    """
    rows = _in_force(db, [run_id, *(account.budget.id for account in accounts)])
    found = [_order(row) for row in rows if row.target == run_id]
    found += filter(None, (_freeze_of(account, rows) for account in accounts))
    return found[0] if found else None


def freezes_of(db: sa.Connection, accounts: Sequence[Account]) -> list[StopRequest | None]:
    """Return, for each account in turn, the freeze that covers it or None."""
    rows = _in_force(db, list({account.budget.id for account in accounts}))
    return [_freeze_of(account, rows) for account in accounts]


def frozen_scopes(db: sa.Connection, budget_id: str) -> list[dict[str, str]]:
    """Return the scope of each freeze that is in force on a budget."""
    return [json.loads(row.scope) for row in _in_force(db, [budget_id])]


def _in_force(db: sa.Connection, targets: list[str]) -> Sequence[sa.Row[Any]]:
    query = orders.select().where(orders.c.target.in_(targets), orders.c.lifted_at.is_(None))
    return db.execute(query.order_by(orders.c.given_at)).all()


def _freeze_of(account: Account, rows: Sequence[sa.Row[Any]]) -> StopRequest | None:
    for row in rows:
        scope = json.loads(row.scope)
        if row.target == account.budget.id and scope.items() <= account.scope.items():
            return _order(row)
    return None


def _order(row: sa.Row[Any]) -> StopRequest:
    given_at = datetime.fromtimestamp(row.given_at / 1000, UTC)
    return StopRequest(person=row.person, given_at=given_at, reason=row.reason, frozen=row.frozen)


# --------------------------------------------------------------------------------------------------
# What runs have reserved and spent of the shared budgets.
#
# Each account keeps its own totals, so that admitting a run reads no history. Every function is
# safe to repeat, unless it says otherwise, because the answer to a commit can be lost.


class RunAccounts:
    """One run's holds on its accounts. Making this locks those accounts for the transaction.

    The holds are stored under `reservation_id`, in the columns `run_id` and `warned_by`.
    """

    def __init__(
        self, db: sa.Connection, reservation_id: str, held: Sequence[Account], now: float
    ) -> None:
        self._db = db
        self._id = reservation_id
        self._accounts = held
        self._now = now
        _open_accounts(db, held)
        # Mark expired leases, so that each run learns of it even if its clock is behind ours.
        expired = holds.c.lease_until.between(LAPSED + 1, milliseconds(now))
        ours = holds.c.account_id.in_([account.id for account in held])
        db.execute(holds.update().where(ours, expired).values(lease_until=LAPSED))
        rows = db.execute(holds.select().where(holds.c.run_id == reservation_id))
        self._holds = {row.account_id: row._asdict() for row in rows}

    def reserve(self, wanted: int, lease: float) -> Decision:
        """Admit the run and reserve up to `wanted` for `lease` seconds, or refuse it.

        The check and the reservation are under the same locks, so concurrent runs cannot overshoot.
        """
        decision = decide(self.balances(), wanted)
        if self._holds:  # An earlier try was committed.
            granted = min(self._column("granted_nanos"))
            return Decision(admitted=True, nanos=granted, tightest=decision.tightest)
        if decision.admitted:
            self._set(granted_nanos=decision.nanos, lease_until=milliseconds(self._now + lease))
            self._db.execute(unstarted.insert().values(run_id=self._id))
        return decision

    def withdraw(self) -> None:
        """Undo `reserve` for a run that never learned that it was admitted."""
        self._db.execute(holds.delete().where(holds.c.run_id == self._id))
        counted = accounts.update().where(accounts.c.id.in_(list(self._holds)))
        self._db.execute(counted.values(runs=accounts.c.runs - 1))
        self._mark_started()

    def lapse(self) -> None:
        """End the lease of a run that has stopped answering."""
        if self.is_live:
            self._set(lease_until=LAPSED)

    def release_unconfirmed(self, nanos: int) -> None:
        """Lower an ended run's unconfirmed spend. Unlike the rest, this is not safe to repeat."""
        if self._holds:
            self._set(unconfirmed_nanos=max(0, min(self._column("unconfirmed_nanos")) - nanos))

    def renew(self, granted: int, spend: Spend, lease: float) -> int:
        """Book a live run's whole spend so far, and return what it may spend in all."""
        if self._ended:  # The run's last booking has overtaken this one.
            return granted
        self._mark_started()
        granted = min([granted, *self._column("granted_nanos")])
        until = milliseconds(self._now + lease)
        spent = spend.nanos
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
        if killed and spend.nanos <= self.booked:  # The store's figures may be the later ones.
            unconfirmed = max([spend.unconfirmed, *self._column("unconfirmed_nanos")])
            spend = Spend(self.booked, unconfirmed, spend.unknown_cost)
        kept = self._kept(spend)
        if killed:
            # A run that looks killed may be a copy of a live one, which must be able to renew.
            lease_until = LAPSED
        elif any(kept.values()):
            lease_until = KEPT
        else:
            lease_until = RELEASED
        self._set(
            granted_nanos=min(self._column("granted_nanos"), default=granted),
            booked_nanos=spend.nanos,
            unknown_cost=int(spend.unknown_cost),
            lease_until=lease_until,
            **kept,
        )

    def balances(self) -> list[Balance]:
        """Return the balance of each of the run's accounts."""
        return _balances(self._db, self._accounts, self._now)

    def claim_warnings(self) -> list[Balance]:
        """Return the balances, and make this run the one to warn of any newly near its limit."""
        balances = self.balances()
        for balance in balances:
            if balance.near_limit and not balance.warned_by:
                balance.warned_by = self._id
                warning = accounts.update().where(accounts.c.id == balance.account.id)
                self._db.execute(warning.values(warned_by=self._id))
        return balances

    @property
    def booked(self) -> int:
        """The nanodollars that the store has booked for the run."""
        return max(self._column("booked_nanos"), default=0)

    @property
    def is_live(self) -> bool:
        """Whether the run has a lease that has neither lapsed nor been given up."""
        return max(self._column("lease_until"), default=LAPSED) > LAPSED

    @property
    def _ended(self) -> bool:
        return bool({RELEASED, KEPT}.intersection(self._column("lease_until")))

    def _kept(self, spend: Spend) -> dict[str, int]:
        """Return the columns that say what stays reserved once the run has ended or died."""
        setting = self._accounts[0].budget.if_cost_unknown if self._accounts else ""
        if setting == "release":
            spend = Spend()
        return {"unconfirmed_nanos": spend.unconfirmed, "keeps_all": int(spend.keeps_all(setting))}

    def _column(self, name: str) -> list[int]:
        return [hold[name] for hold in self._holds.values()]

    def _mark_started(self) -> None:
        self._db.execute(unstarted.delete().where(unstarted.c.run_id == self._id))

    def _set(self, **values: int) -> None:
        """Change the run's hold on each account, and the account's totals to match."""
        for account_id in sorted({*self._holds, *(account.id for account in self._accounts)}):
            key = {"run_id": self._id, "account_id": account_id}
            before = self._holds.get(account_id, {**key, "booked_nanos": 0, "unknown_cost": 0})
            after = before | values
            row = insert(self._db, holds).values(after)
            self._db.execute(row.on_conflict_do_update(index_elements=list(key), set_=values))
            changes = {
                accounts.c.spent_nanos: after["booked_nanos"] - before["booked_nanos"],
                accounts.c.unknown_cost_runs: after["unknown_cost"] - before["unknown_cost"],
                accounts.c.runs: 0 if account_id in self._holds else 1,
            }
            if totals := {total: total + change for total, change in changes.items() if change}:
                self._db.execute(
                    accounts.update().where(accounts.c.id == account_id).values(totals)
                )
            self._holds[account_id] = after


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
    return _balances(db, [account], now)[0]


def window_balances(db: sa.Connection, budget: Budget, at: float, now: float) -> list[Balance]:
    """Return a budget's balances in the window that holds `at`, the highest spend first.

    It lists the accounts that are in use, named in the file or frozen.
    """
    migrate(db)
    query = sa.select(accounts.c.scope).where(accounts.c.period == budget.period(at))
    scopes = [json.loads(scope) for scope in db.scalars(query.order_by(accounts.c.id))]
    named = [each.scope for each in budget.overrides] + frozen_scopes(db, budget.id)
    scopes += [scope for scope in named if scope.keys() == set(budget.per)]
    found = {account.id: account for account in (Account.of(budget, each, at) for each in scopes)}
    balances = _balances(db, list(found.values()) or [Account.of(budget, {}, at)], now)
    # The spend of a work item such as `7` is shown where it was carried over to: `acme/api#7`.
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
    periods = {each.period for each in wanted}
    ids = [each.id for each in wanted]
    # A listing goes by period, as it may have more accounts than a statement may have parameters.
    chosen = accounts.c.id.in_(ids) if len(ids) == len(periods) else accounts.c.period.in_(periods)
    found = {account.id: Balance(account) for account in wanted}
    for row in db.execute(sa.select(accounts, *_sums_of_holds(now)).where(chosen)):
        if balance := found.get(row.id):
            balance.spent = row.spent_nanos
            balance.carried = row.carried_nanos
            balance.reserved = int(row.reserved)
            balance.runs = row.runs - row.never_started
            balance.unknown_cost_runs = row.unknown_cost_runs
            balance.warned_by = row.warned_by or ""
            if (setting := balance.account.budget.if_cost_unknown) != "release":
                balance.unconfirmed = int(row.unconfirmed)
                rest = row.kept_rest + (row.killed_rest if setting == "keep" else 0)
                balance.kept = balance.unconfirmed + int(rest)
    granted = grants.select().join(accounts, accounts.c.id == grants.c.account_id).where(chosen)
    for row in db.execute(granted.order_by(grants.c.granted_at)):
        if balance := found.get(row.account_id):
            grant = Grant(
                nanos=row.nanos,
                runs=row.runs,
                granted_by=row.granted_by,
                granted_at=datetime.fromtimestamp(row.granted_at / 1000, UTC),
                reason=row.reason,
            )
            balance.grants.append(grant)
    for account, freeze in zip(wanted, freezes_of(db, wanted), strict=True):
        found[account.id].frozen = freeze
    return list(found.values())


def _sums_of_holds(now: float) -> list[sa.Label[Any]]:
    """Return the columns that sum an account's holds.

    None of them reads the holds that were released, which are most.
    """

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
