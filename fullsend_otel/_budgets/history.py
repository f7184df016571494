"""Keeps the store's record of spend: each account's by day, for forecasts, and each run's."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime, timedelta
from typing import Any

import msgspec
import sqlalchemy as sa

from fullsend_otel._budgets.database import (
    RELEASED,
    execute_in,
    execute_many,
    insert_text,
    milliseconds,
    run_summaries,
    select_in,
)
from fullsend_otel._core.forecast import HISTORY_DAYS, forecast
from fullsend_otel._core.shared_budget import NANO, Account, Balance, digest
from fullsend_otel._stores.run_record import RUNNING, LabelRow, ModelRow, RunRecord, RunRow, rows_of

_ADD = """
    INSERT INTO fullsend_daily_spend VALUES (:id, :day, :nanos) ON CONFLICT (id, day)
    DO UPDATE SET nanos = fullsend_daily_spend.nanos + excluded.nanos"""
_DAYS = "SELECT id, day, nanos FROM fullsend_daily_spend WHERE id IN :keys AND day >= :since"


def history_id(budget_name: str, scope: Mapping[str, str]) -> str:
    """Return the key of an account's days, which is the same in all its windows."""
    return digest([budget_name, scope])


def add_spend(db: sa.Connection, spent: Iterable[tuple[Account, int]], now: float) -> None:
    """Add nanodollars to each account's day: today, or the last of a window that has ended."""
    days: Counter[tuple[str, str]] = Counter()
    for account, nanos in spent:
        if nanos and account.resets_at:
            at = min(now, account.resets_at.timestamp() - 1)
            day = datetime.fromtimestamp(at, account.budget.zone).date()
            days[_id(account), day.isoformat()] += nanos
    # In one order, so that two transactions cannot deadlock.
    rows = [{"id": key, "day": day, "nanos": nanos} for (key, day), nanos in sorted(days.items())]
    execute_many(db, _ADD, rows)


def add_forecasts(db: sa.Connection, balances: Iterable[Balance], now: float) -> None:
    """Set the `forecast` of each balance whose window is still going, if there is enough data."""
    going = [
        (balance, ends_at)
        for balance in balances
        if (ends_at := balance.account.resets_at) and ends_at.timestamp() > now
    ]
    since = date.fromtimestamp(now) - timedelta(HISTORY_DAYS + 2)  # enough for any time zone
    keys = [_id(balance.account) for balance, _ in going]
    days: dict[str, dict[date, float]] = defaultdict(dict)
    for row in select_in(db, _DAYS, keys, since=since.isoformat()):
        days[row.id][date.fromisoformat(row.day)] = row.nanos / NANO
    for key, (balance, ends_at) in zip(keys, going, strict=True):
        limit = balance.max_nanos
        balance.forecast = forecast(
            days[key],
            datetime.fromtimestamp(now, balance.account.budget.zone),
            ends_at,
            spent_usd=balance.spent / NANO,
            limit_usd=None if limit is None else (limit - balance.kept) / NANO,
        )


def _id(account: Account) -> str:
    return history_id(account.budget.name, account.scope)


# --------------------------------------------------------------------------------------------------
# Keeps each run's summary in the store, so that any machine can report on the whole fleet.


_SAVE_RUN = insert_text("fullsend_run_summaries", ("lease_until", *RunRow._fields), "run_id")
_ADD_MODEL = insert_text("fullsend_run_models", ModelRow._fields)
_ADD_LABEL = insert_text("fullsend_run_labels", LabelRow._fields)
_LEASES = "SELECT run_id, lease_until FROM fullsend_run_summaries WHERE run_id IN :keys"


def save_summaries(db: sa.Connection, runs: Sequence[tuple[RunRecord, int]]) -> None:
    """Insert or replace each run's summary, with its lease, unless the store has its final one."""
    stored = select_in(db, _LEASES, [run.run_id for run, _ in runs])
    leases = {row.run_id: row.lease_until for row in stored}
    summaries, models, labels = [], [], []
    # A run that takes over from an outer run may have two reservations at once.
    for run, lease_until in {each[0].run_id: each for each in runs}.values():
        if leases.get(run.run_id) == RELEASED:
            continue
        row, its_models, its_labels = rows_of(run)
        summaries.append(_storable(row) | {"lease_until": lease_until})
        models += [_storable(each) for each in its_models]
        labels += [_storable(each) for each in its_labels]
    replaced = [run_id for run_id, lease_until in leases.items() if lease_until != RELEASED]
    execute_many(db, _SAVE_RUN, summaries)
    execute_in(db, "DELETE FROM fullsend_run_models WHERE run_id IN :keys", replaced)
    execute_in(db, "DELETE FROM fullsend_run_labels WHERE run_id IN :keys", replaced)
    execute_many(db, _ADD_MODEL, models)
    execute_many(db, _ADD_LABEL, labels)


def live_summaries(db: sa.Connection, now: float) -> list[RunRecord]:
    """Return the summaries of the runs that are still going and whose leases have not lapsed."""
    leased = run_summaries.c.lease_until > milliseconds(now)
    query = sa.select(run_summaries.c.summary).where(leased, run_summaries.c.outcome == RUNNING)
    return [msgspec.json.decode(summary, type=RunRecord) for summary in db.scalars(query)]


def _storable(row: Any) -> dict[str, Any]:
    """Return the row's fields with each NUL replaced, as PostgreSQL refuses it in text."""
    return {
        name: value.replace("\0", "\ufffd") if isinstance(value, str) else value
        for name, value in row._asdict().items()
    }
