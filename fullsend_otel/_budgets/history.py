"""Keeps what each account spent on each day, across its windows, and forecasts from that."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from datetime import date, datetime, timedelta

import sqlalchemy as sa

from fullsend_otel._budgets.schema import execute_many, select_in
from fullsend_otel._core.forecast import HISTORY_DAYS, forecast
from fullsend_otel._core.shared_budget import NANO, Account, Balance, digest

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
