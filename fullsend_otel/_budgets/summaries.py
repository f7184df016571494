"""Keeps each run's summary in the store, so that any machine can report on the whole fleet."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from fullsend_otel._budgets import schema
from fullsend_otel._budgets.schema import RELEASED, accounts, holds, run_summaries
from fullsend_otel._core.shared_budget import NANO, Budget
from fullsend_otel._stores.metrics import Metrics
from fullsend_otel._stores.run_rows import rows_of

_BEFORE_ANY_STORE = datetime(2025, 1, 1, tzinfo=UTC)


def save(db: sa.Connection, run: Metrics, lease_until: int) -> None:
    """Replace the run's summary, unless the store has its last one."""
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


def unsummarised(
    db: sa.Connection, budgets: Sequence[Budget], since: datetime | None, until: datetime | None
) -> tuple[int, float]:
    """How many runs the first release booked, which keeps no summaries, and their dollars.

    The store knows only such a run's windows, so it counts if one of them overlaps the time.
    """
    query = (
        sa.select(holds.c.run_id, accounts.c.period, holds.c.booked_nanos)
        .join(accounts, accounts.c.id == holds.c.account_id)
        .where(~sa.exists().where(run_summaries.c.run_id == holds.c.run_id))
        .where(holds.c.run_id.not_in(schema.unstarted.select()))
    )
    periods = set()
    start = max(since or _BEFORE_ANY_STORE, _BEFORE_ANY_STORE)
    end = min(until or datetime.now(UTC), datetime.now(UTC))
    for budget in budgets if since or until else ():
        moment = start
        while moment < end:
            periods.add(budget.period(moment.timestamp()))
            moment = bounds[1] if (bounds := budget.bounds(moment.timestamp())) else end
    booked = {
        run_id: nanos
        for run_id, period, nanos in db.execute(query.execution_options(yield_per=1000))
        if period in periods or not (since or until)
    }
    return len(booked), sum(booked.values()) / NANO


def _storable(row: Any) -> dict[str, Any]:
    """PostgreSQL refuses text that holds a NUL."""
    return {
        name: value.replace("\0", "\ufffd") if isinstance(value, str) else value
        for name, value in row._asdict().items()
    }
