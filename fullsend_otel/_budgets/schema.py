"""The store's tables, as the last of its migrations leaves them."""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from fullsend_otel._stores.run_record import LabelRow, ModelRow, RunRow

# A `lease_until` is in Unix milliseconds, or else one of these.
RELEASED = 0  # The run has ended, and nothing stays reserved for it.
KEPT = 1  # The run has ended, and money that it may have spent stays reserved.
LAPSED = 2  # The run stopped renewing its lease. It may be dead, or may yet come back.


def _table(name: str, *columns: str) -> sa.TableClause:
    return sa.table(f"fullsend_{name}", *map(sa.column, columns))


accounts = _table(
    "accounts",
    "id",
    "period",
    "budget",
    "scope",
    "spent_nanos",
    "runs",
    "unknown_cost_runs",
    "warned_by",
    "carried_nanos",
    "carries_over",
)
# What one run has of one account. Once it has ended or lapsed, the account keeps what is
# unconfirmed, or with `keeps_all` the whole rest of what was granted.
holds = _table(
    "holds",
    "run_id",
    "account_id",
    "granted_nanos",
    "booked_nanos",
    "unknown_cost",
    "lease_until",
    "unconfirmed_nanos",
    "keeps_all",
)
# Runs that were admitted and have booked nothing yet. If the lease lapses, the run never started.
unstarted = _table("unstarted", "run_id")
grants = _table("grants", "id", "account_id", "nanos", "runs", "granted_at", "granted_by", "reason")
# The `target` of a stop is a run's id, and that of a freeze is a budget's.
orders = _table(
    "orders",
    "id",
    "target",
    "scope",
    "frozen",
    "person",
    "given_at",
    "reason",
    "lifted_by",
    "lifted_at",
    "lifted_reason",
)
run_summaries = _table("run_summaries", "lease_until", *RunRow._fields)
run_models = _table("run_models", *ModelRow._fields)
run_labels = _table("run_labels", *LabelRow._fields)


def insert(db: sa.Connection, table: sa.TableClause) -> postgresql.Insert | sqlite.Insert:
    """Start an INSERT in the connection's own dialect, so that it can have ON CONFLICT."""
    return postgresql.insert(table) if db.dialect.name == "postgresql" else sqlite.insert(table)


def milliseconds(seconds: float) -> int:
    """Convert a Unix time to the whole milliseconds that the store keeps."""
    return int(seconds * 1000)
