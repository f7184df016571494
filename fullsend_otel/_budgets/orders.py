"""Keeps stop requests and freezes in the store. Every function is safe to repeat."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from fullsend_otel._budgets.schema import insert, milliseconds, orders
from fullsend_otel._core.shared_budget import Account, digest
from fullsend_otel._core.stop import Order


def add(db: sa.Connection, targets: Sequence[str], scope: Mapping[str, str], order: Order) -> None:
    """Store a stop request or a freeze for each target, which is a run's id or a budget's.

    An empty `scope` freezes the whole budget.
    """
    given_at = milliseconds(order.given_at.timestamp())
    row = insert(db, orders).values(
        scope=json.dumps(scope, sort_keys=True),
        frozen=order.frozen,
        person=order.person,
        given_at=given_at,
        reason=order.reason,
    )
    for target in targets:
        key = digest([target, scope, order.person, given_at])
        db.execute(row.values(id=key, target=target).on_conflict_do_nothing())


def lift(db: sa.Connection, target: str, scope: Mapping[str, str], order: Order) -> bool:
    """Lift the freeze that has exactly this scope, and return whether there was one."""
    now = milliseconds(order.given_at.timestamp())
    frozen = orders.update().where(
        orders.c.target == target,
        orders.c.scope == json.dumps(scope, sort_keys=True),
        sa.func.coalesce(orders.c.lifted_at, now) == now,
    )
    lifting = frozen.values(lifted_by=order.person, lifted_at=now, lifted_reason=order.reason)
    return bool(db.execute(lifting).rowcount)


def for_run(db: sa.Connection, run_id: str, accounts: Sequence[Account]) -> Order | None:
    """Return the request to stop this run, or else a freeze of one of its accounts, if any.

    It takes one short query, as every live run asks every few seconds.
    """
    rows = _in_force(db, [run_id, *(account.budget.id for account in accounts)])
    found = [_order(row) for row in rows if row.target == run_id]
    found += filter(None, (_freeze_of(account, rows) for account in accounts))
    return found[0] if found else None


def freezes_of(db: sa.Connection, accounts: Sequence[Account]) -> list[Order | None]:
    """Return, for each account in turn, the freeze that covers it or None."""
    rows = _in_force(db, list({account.budget.id for account in accounts}))
    return [_freeze_of(account, rows) for account in accounts]


def frozen_scopes(db: sa.Connection, budget_id: str) -> list[dict[str, str]]:
    """Return the scope of each freeze that is in force on a budget."""
    return [json.loads(row.scope) for row in _in_force(db, [budget_id])]


def _in_force(db: sa.Connection, targets: list[str]) -> Sequence[sa.Row[Any]]:
    query = orders.select().where(orders.c.target.in_(targets), orders.c.lifted_at.is_(None))
    return db.execute(query.order_by(orders.c.given_at)).all()


def _freeze_of(account: Account, rows: Sequence[sa.Row[Any]]) -> Order | None:
    for row in rows:
        scope = json.loads(row.scope)
        if row.target == account.budget.id and scope.items() <= account.scope.items():
            return _order(row)
    return None


def _order(row: sa.Row[Any]) -> Order:
    given_at = datetime.fromtimestamp(row.given_at / 1000, UTC)
    return Order(person=row.person, given_at=given_at, reason=row.reason, frozen=row.frozen)
