"""The store's tables, as the last of its migrations leaves them, and the helpers for its SQL."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from fullsend_otel._stores.run_record import LabelRow, ModelRow, RunRow

# A `lease_until` is in Unix milliseconds, or else one of these.
RELEASED = 0  # The run has ended, and nothing stays reserved for it.
KEPT = 1  # The run has ended, and money that it may have spent stays reserved.
LAPSED = 2  # The run stopped renewing its lease. It may be dead, or may yet come back.
# Well below the number of parameters that a statement may have.
_MAX_KEYS = 10_000


def _table(name: str, *columns: str) -> sa.TableClause:
    return sa.table(f"fullsend_{name}", *map(sa.column, columns))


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


@functools.cache
def text(statement: str) -> sa.TextClause:
    """Return a statement that is parsed only once. Its parameter `:keys` takes a list.

    Every run sends the same few statements, and building one costs more than running it.
    """
    clause = sa.text(statement)
    return (
        clause.bindparams(sa.bindparam("keys", expanding=True)) if ":keys" in statement else clause
    )


def insert_text(table: str, columns: Sequence[str], replacing: str = "") -> str:
    """Return the statement that adds a row, in the place of any with the same `replacing` key."""
    values = ", ".join(f":{column}" for column in columns)
    statement = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({values})"
    changes = ", ".join(f"{column} = excluded.{column}" for column in columns)
    return (
        f"{statement} ON CONFLICT ({replacing}) DO UPDATE SET {changes}" if replacing else statement
    )


def select_in(
    db: sa.Connection, query: str, keys: Collection[str], **values: object
) -> list[sa.Row[Any]]:
    """Return the rows of a query that has `IN :keys`, for any number of keys."""
    parts = _in_parts(keys)
    return [row for part in parts for row in db.execute(text(query), {"keys": part, **values})]


def execute_in(db: sa.Connection, statement: str, keys: Collection[str], **values: object) -> None:
    """Run a statement that has `IN :keys`, for any number of keys."""
    for part in _in_parts(keys):
        db.execute(text(statement), {"keys": part, **values})


def execute_many(db: sa.Connection, statement: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Run a statement once for each of the rows, if there are any."""
    if rows:
        db.execute(text(statement), rows)


def _in_parts(keys: Collection[str]) -> list[list[str]]:
    ordered = sorted(set(keys))
    return [ordered[first : first + _MAX_KEYS] for first in range(0, len(ordered), _MAX_KEYS)]
