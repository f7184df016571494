"""Keeps each run's summary in the store, so that any machine can report on the whole fleet."""

from __future__ import annotations

from typing import Any

import msgspec
import sqlalchemy as sa

from fullsend_otel._budgets import schema
from fullsend_otel._budgets.schema import RELEASED, run_summaries
from fullsend_otel._stores.metrics import RUNNING, Metrics
from fullsend_otel._stores.run_rows import rows_of


def save(db: sa.Connection, run: Metrics, lease_until: int) -> None:
    """Insert or replace the run's summary, unless the store has its final one."""
    row, models, labels = rows_of(run)
    values = _storable(row) | {"lease_until": lease_until}
    upsert = schema.insert(db, run_summaries).values(values)
    upsert = upsert.on_conflict_do_update(
        index_elements=["run_id"], set_=values, where=run_summaries.c.lease_until != RELEASED
    )
    if db.execute(upsert.execution_options(preserve_rowcount=True)).rowcount:
        for table, rows in ((schema.run_models, models), (schema.run_labels, labels)):
            db.execute(table.delete().where(table.c.run_id == run.run_id))
            if rows:
                db.execute(table.insert(), list(map(_storable, rows)))


def live(db: sa.Connection, now: float) -> list[Metrics]:
    """Return the summaries of the runs that are still going and whose leases have not lapsed."""
    leased = run_summaries.c.lease_until > schema.milliseconds(now)
    query = sa.select(run_summaries.c.summary).where(leased, run_summaries.c.outcome == RUNNING)
    return [msgspec.json.decode(summary, type=Metrics) for summary in db.scalars(query)]


def _storable(row: Any) -> dict[str, Any]:
    """Return the row's fields with each NUL replaced, as PostgreSQL refuses it in text."""
    return {
        name: value.replace("\0", "\ufffd") if isinstance(value, str) else value
        for name, value in row._asdict().items()
    }
