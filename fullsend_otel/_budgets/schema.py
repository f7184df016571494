"""The store's tables, and how a store is created or brought up to date.

A fleet upgrades one runner at a time, so the first release must still be able to use the store.
It refuses any version but 1. Later formats therefore only add tables, and count as revisions.
"""

from __future__ import annotations

from typing import Any, get_type_hints

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from fullsend_otel._budgets.database import StoreError
from fullsend_otel._stores.metrics import RUNNING
from fullsend_otel._stores.run_rows import LabelRow, ModelRow, RunRow

VERSION, REVISION = 1, 2
# A `lease_until` is in Unix milliseconds, or else one of these. To the first release, KEPT and
# LAPSED are leases that ran out long ago.
RELEASED, KEPT, LAPSED = 0, 1, 2
_CREATION_LOCK = 0x66756C6C
_NOW_SECONDS = {"sqlite": "strftime('%s', 'now')", "postgresql": "date_part('epoch', now())"}
_tables = sa.MetaData()


def _key(name: str, length: int) -> sa.Column[str]:
    return sa.Column(name, sa.String(length), primary_key=True)


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _fields(row: type) -> list[sa.Column[Any]]:
    kinds = {str: sa.Text, int: sa.BigInteger, float: sa.Double}
    return [_required(kinds[kind], name)[0] for name, kind in get_type_hints(row).items()]


_version = sa.Table("fullsend_schema", _tables, sa.Column("version", sa.Integer, primary_key=True))
accounts = sa.Table(
    "fullsend_accounts",
    _tables,
    _key("id", 32),
    sa.Column("period", sa.String(32), nullable=False, index=True),
    *_required(sa.Text, "budget", "scope"),
    *_required(sa.BigInteger, "spent_nanos", "runs", "unknown_cost_runs"),
)
holds = sa.Table(
    "fullsend_holds",
    _tables,
    _key("run_id", 64),
    _key("account_id", 32),
    *_required(sa.BigInteger, "granted_nanos", "booked_nanos"),
    sa.Column("unknown_cost", sa.Integer, nullable=False, server_default="0"),
    *_required(sa.BigInteger, "lease_until"),
    sa.Index("fullsend_holds_by_lease", "account_id", "lease_until"),
)

# Revision 2 added the rest.
_revision = sa.Table("fullsend_revision", _tables, *_required(sa.Integer, "revision"))
account_details = sa.Table(
    "fullsend_account_details",
    _tables,
    _key("account_id", 32),
    sa.Column("earlier_id", sa.String(32)),
    sa.Column("warned_by", sa.String(64)),
)
# Runs that were admitted and have booked nothing yet. If the lease lapses, the run never started.
unstarted = sa.Table("fullsend_unstarted", _tables, _key("run_id", 64))
grants = sa.Table(
    "fullsend_grants",
    _tables,
    _key("id", 32),
    sa.Column("account_id", sa.String(32), nullable=False, index=True),
    *_required(sa.BigInteger, "nanos", "runs", "granted_at"),
    *_required(sa.Text, "granted_by", "reason"),
)
run_summaries = sa.Table(
    "fullsend_run_summaries",
    _tables,
    *_required(sa.BigInteger, "lease_until"),
    *_fields(RunRow),
    sa.PrimaryKeyConstraint("run_id"),
    sa.Index("fullsend_run_summaries_by_start", "started_at"),
)
# These have no key, because PostgreSQL cannot index a long label or model name.
run_models, run_labels = (
    sa.Table(name, _tables, *_fields(row), sa.Index(f"{name}_by_run", "run_id"))
    for name, row in (("fullsend_run_models", ModelRow), ("fullsend_run_labels", LabelRow))
)


def prepare(db: sa.Connection) -> None:
    current = sa.inspect(db).has_table(_revision.name)
    if not current:
        if db.dialect.name == "postgresql":  # The first runs ever may all start at once.
            db.execute(sa.select(sa.func.pg_advisory_xact_lock(_CREATION_LOCK)))
        _version.create(db, checkfirst=True)
        db.execute(insert(db, _version).values(version=VERSION).on_conflict_do_nothing())
    if db.scalar(sa.select(sa.func.max(_version.c.version))) != VERSION:
        raise StoreError("it was written by a newer fullsend-otel")
    if not (current or sa.inspect(db).has_table(_revision.name)):
        _tables.create_all(db)
        db.execute(sa.text(_runs_view(db.dialect.name)))
        db.execute(_revision.insert().values(revision=REVISION))


def insert(db: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    return postgresql.insert(table) if db.dialect.name == "postgresql" else sqlite.insert(table)


def milliseconds(seconds: float) -> int:
    return int(seconds * 1000)


def _runs_view(dialect: str) -> str:
    """The summaries, in which a run that has stopped renewing its lease shows as killed."""
    killed = f"outcome = '{RUNNING}' AND lease_until < {_NOW_SECONDS[dialect]} * 1000"
    if_killed = {"outcome": "'failed'", "stop_reason": "'killed'", "needs_attention": "1"}
    columns = ", ".join(
        f"CASE WHEN {killed} THEN {if_killed[name]} ELSE {name} END AS {name}"
        if name in if_killed
        else name
        for name in RunRow._fields
    )
    spend = "reported_usd + estimated_usd AS spend_usd"
    return f"CREATE VIEW fullsend_runs AS SELECT {columns}, {spend} FROM {run_summaries.name}"
