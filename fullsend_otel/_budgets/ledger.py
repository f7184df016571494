"""What runs have reserved and spent of the shared budgets.

Each account keeps its own totals, so that admission reads no history.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from fullsend_otel._budgets.database import StoreError
from fullsend_otel._core.shared_budget import Account, Balance, Budget, Grant, decide

SCHEMA_VERSION = 1
_RELEASED = 0
_tables = sa.MetaData()
_schema = sa.Table("fullsend_schema", _tables, sa.Column("version", sa.Integer, primary_key=True))
accounts = sa.Table(
    "fullsend_accounts",
    _tables,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("period", sa.String(32), nullable=False, index=True),
    sa.Column("budget", sa.Text, nullable=False),
    sa.Column("scope", sa.Text, nullable=False),
    sa.Column("spent_nanos", sa.BigInteger, nullable=False),
    sa.Column("runs", sa.BigInteger, nullable=False),
    sa.Column("unknown_cost_runs", sa.BigInteger, nullable=False),
)
holds = sa.Table(
    "fullsend_holds",
    _tables,
    sa.Column("run_id", sa.String(64), primary_key=True),
    sa.Column("account_id", sa.String(32), primary_key=True),
    sa.Column("granted_nanos", sa.BigInteger, nullable=False),
    sa.Column("booked_nanos", sa.BigInteger, nullable=False),
    sa.Column("unknown_cost", sa.Integer, nullable=False, server_default="0"),
    # Unix milliseconds, or 0 once the run has ended.
    sa.Column("lease_until", sa.BigInteger, nullable=False),
    sa.Index("fullsend_holds_by_lease", "account_id", "lease_until"),
)


def prepare(db: sa.Connection) -> None:
    if not sa.inspect(db).has_table(_schema.name):
        if db.dialect.name == "postgresql":  # the first runs ever may all start at once
            db.execute(sa.select(sa.func.pg_advisory_xact_lock(0x66756C6C)))
        _tables.create_all(db)
        db.execute(_insert(db, _schema).values(version=SCHEMA_VERSION).on_conflict_do_nothing())
    if db.scalar(sa.select(sa.func.max(_schema.c.version))) != SCHEMA_VERSION:
        raise StoreError("it was written by a newer fullsend-otel")


def reserve(
    db: sa.Connection, run_id: str, wanted: Sequence[Account], nanos: int, now: float, lease: float
) -> Grant:
    """Check and reserve under the same locks, so that concurrent runs cannot overshoot."""
    prepare(db)
    _lock(db, wanted)
    rows = {
        row.id: row
        for row in db.execute(_balances(now).where(accounts.c.id.in_([a.id for a in wanted])))
    }
    grant = decide([_balance(account, rows[account.id]) for account in wanted], nanos)
    earlier = db.scalar(sa.select(holds.c.granted_nanos).where(holds.c.run_id == run_id).limit(1))
    if earlier is not None:  # a repeat, after a commit whose answer was lost
        return Grant(True, earlier, grant.tightest)
    if grant.admitted:
        _set_holds(db, run_id, wanted, grant.nanos, 0, now + lease)
    return grant


def book(
    db: sa.Connection,
    run_id: str,
    held: Sequence[Account],
    granted: int,
    spent: int,
    until: float,
    unknown_cost: bool = False,
) -> None:
    """Set the run's whole spend, so a repeat changes nothing. `until=0` releases the rest."""
    prepare(db)
    _lock(db, held)
    if unknown_cost:  # `spent` is only a floor, and the store may have heard of more
        mine = sa.select(sa.func.max(holds.c.booked_nanos)).where(holds.c.run_id == run_id)
        spent = max(spent, db.scalar(mine) or 0)
    _set_holds(db, run_id, held, granted, spent, until, unknown_cost)


def balances(db: sa.Connection, budgets: Sequence[Budget], now: float) -> list[Balance]:
    """Every account of the current windows; an empty one for a budget that has none yet."""
    prepare(db)
    found = []
    for budget in budgets:
        query = _balances(now).where(accounts.c.period == budget.period(now))
        rows = db.execute(query.order_by(accounts.c.spent_nanos.desc(), accounts.c.id))
        used = [_balance(Account.of(budget, json.loads(row.scope), now), row) for row in rows]
        found += used or [Balance(Account.of(budget, {}, now))]
    return found


def _insert(db: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    return postgresql.insert(table) if db.dialect.name == "postgresql" else sqlite.insert(table)


def _lock(db: sa.Connection, wanted: Sequence[Account]) -> None:
    # Always in one order, so that two runs cannot wait for each other.
    for account in sorted(wanted, key=lambda account: account.id):
        row = _insert(db, accounts).values(
            id=account.id,
            period=account.period,
            budget=account.budget.name,
            scope=json.dumps(account.scope),
            spent_nanos=0,
            runs=0,
            unknown_cost_runs=0,
        )
        db.execute(row.on_conflict_do_update(index_elements=["id"], set_={"runs": accounts.c.runs}))


def _balances(now: float) -> sa.Select[tuple[object, ...]]:
    unspent = holds.c.granted_nanos - holds.c.booked_nanos
    reserved = sa.select(sa.func.coalesce(sa.func.sum(unspent), 0)).where(
        holds.c.account_id == accounts.c.id,
        holds.c.lease_until > sa.literal(int(now * 1000), sa.BigInteger),
        unspent > 0,
    )
    return sa.select(accounts, reserved.scalar_subquery().label("reserved"))


def _balance(account: Account, row: sa.Row[tuple[object, ...]]) -> Balance:
    return Balance(account, row.spent_nanos, int(row.reserved), row.runs, row.unknown_cost_runs)


def _set_holds(
    db: sa.Connection,
    run_id: str,
    held: Sequence[Account],
    granted: int,
    spent: int,
    until: float,
    unknown_cost: bool = False,
) -> None:
    before = {
        row.account_id: row for row in db.execute(holds.select().where(holds.c.run_id == run_id))
    }
    for account in held:
        earlier = before.get(account.id)
        if earlier and earlier.lease_until == _RELEASED and until:
            continue  # a renewal that was overtaken by the run's end
        values = {
            "booked_nanos": spent,
            "unknown_cost": int(unknown_cost),
            "lease_until": int(until * 1000),
        }
        hold = _insert(db, holds).values(
            run_id=run_id, account_id=account.id, granted_nanos=granted, **values
        )
        db.execute(hold.on_conflict_do_update(index_elements=["run_id", "account_id"], set_=values))
        db.execute(
            accounts.update()
            .where(accounts.c.id == account.id)
            .values(
                spent_nanos=accounts.c.spent_nanos
                + (spent - (earlier.booked_nanos if earlier else 0)),
                runs=accounts.c.runs + (0 if earlier else 1),
                unknown_cost_runs=accounts.c.unknown_cost_runs
                + (unknown_cost - (earlier.unknown_cost if earlier else 0)),
            )
        )
