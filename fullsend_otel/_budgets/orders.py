"""Keeps people's orders in the store: to stop, freeze or resume. Each is safe to repeat."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from fullsend_otel._budgets import migrations
from fullsend_otel._budgets.database import Database, insert, milliseconds, orders, select_in, text
from fullsend_otel._core.shared_budget import Account, Budget, digest
from fullsend_otel._core.stop import StopRequest

_IN_FORCE = """
    SELECT target, scope, frozen, person, given_at, reason FROM fullsend_orders
    WHERE target IN :keys AND lifted_at IS NULL ORDER BY given_at"""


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


class Orders:
    """The stop requests and freezes in force on some runs and budgets, read in one short query."""

    def __init__(self, db: sa.Connection, targets: Collection[str]) -> None:
        self._by_target: dict[str, list[sa.Row[Any]]] = {}
        for row in select_in(db, _IN_FORCE, targets):
            self._by_target.setdefault(row.target, []).append(row)

    def for_run(self, run_id: str, accounts: Iterable[Account]) -> StopRequest | None:
        """Return the request to stop this run, or else a freeze of one of its accounts, if any."""
        if requests := self._by_target.get(run_id):
            return _order(requests[0])
        return next(filter(None, map(self.freeze_of, accounts)), None)

    def freeze_of(self, account: Account) -> StopRequest | None:
        """Return the freeze that covers the account, if there is one."""
        for row in self._by_target.get(account.budget.id, ()):
            if json.loads(row.scope).items() <= account.scope.items():
                return _order(row)
        return None

    def frozen_scopes(self, budget: Budget) -> list[dict[str, str]]:
        """Return the scope of each freeze of a budget."""
        return [json.loads(row.scope) for row in self._by_target.get(budget.id, ())]


def _order(row: sa.Row[Any]) -> StopRequest:
    given_at = datetime.fromtimestamp(row.given_at / 1000, UTC)
    return StopRequest(person=row.person, given_at=given_at, reason=row.reason, frozen=row.frozen)


# --------------------------------------------------------------------------------------------------
# Lets one run, of all machines, resume a packed one.

_CLAIM = "INSERT INTO fullsend_resumes VALUES (:stopped_id, :run_id) ON CONFLICT DO NOTHING"
_CLAIMED_BY = "SELECT run_id FROM fullsend_resumes WHERE stopped_id = :stopped_id"
_RELEASE = "DELETE FROM fullsend_resumes WHERE stopped_id = :stopped_id AND run_id = :run_id"


def claim_resume(database: Database, stopped_id: str, run_id: str) -> str:
    """Claim a stopped run for `run_id`, and return who has it. An empty `run_id` only asks."""

    def claim(db: sa.Connection) -> str:
        migrations.migrate(db)
        if run_id:
            db.execute(text(_CLAIM), {"stopped_id": stopped_id, "run_id": run_id})
        return db.scalar(text(_CLAIMED_BY), {"stopped_id": stopped_id}) or ""

    return database.transact(claim)


def release_resume(database: Database, stopped_id: str, run_id: str) -> None:
    """Give up the claim of `run_id` to a stopped run, if it has it."""
    claim = {"stopped_id": stopped_id, "run_id": run_id}
    database.transact(lambda db: db.execute(text(_RELEASE), claim))
