"""Budgets over many runs: their windows, and what is left of them. Money is whole nanodollars."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta

from msgspec import Struct

from fullsend_otel._core.text import dollars, plural, spend_text

WINDOWS = ("hour", "day", "week", "month")
NANO = 10**9
# So that a 64-bit column has room for the sum of many such amounts.
MAX_USD = 10**7
# Less than this is what rounding leaves behind, not money to start a run on.
_DUST = 1000


def nanos(usd: float) -> int:
    return round(min(usd, MAX_USD) * NANO)


class Budget(Struct, frozen=True):
    """Zero is unlimited, and an empty window is all time."""

    name: str
    per: tuple[str, ...] = ()
    window: str = ""
    max_nanos: int = 0
    max_runs: int = 0

    def bounds(self, now: float) -> tuple[datetime, datetime] | None:
        if not self.window:
            return None
        hour = datetime.fromtimestamp(now, UTC).replace(minute=0, second=0, microsecond=0)
        day = hour.replace(hour=0)
        if self.window == "month":
            return day.replace(day=1), (day.replace(day=1) + timedelta(days=32)).replace(day=1)
        start, length = {
            "hour": (hour, timedelta(hours=1)),
            "day": (day, timedelta(days=1)),
            "week": (day - timedelta(days=day.weekday()), timedelta(weeks=1)),
        }[self.window]
        return start, start + length

    def period(self, now: float) -> str:
        """Names the current window. The limits are no part of it, so they can be edited."""
        bounds = self.bounds(now)
        return _digest([self.name, sorted(self.per), self.window, bounds and bounds[0].isoformat()])


class Account(Struct, frozen=True):
    """One budget, in one window, for one value of each of its `per` keys."""

    budget: Budget
    scope: dict[str, str]
    period: str
    resets_at: datetime | None

    @classmethod
    def of(cls, budget: Budget, scope: Mapping[str, str], now: float) -> Account:
        bounds = budget.bounds(now)
        return cls(budget, dict(scope), budget.period(now), bounds[1] if bounds else None)

    @property
    def id(self) -> str:
        return _digest([self.period, self.scope])

    def __str__(self) -> str:
        scope = ", ".join(f"{key}={value}" for key, value in self.scope.items())
        return self.budget.name + (scope and f" ({scope})")


class Balance(Struct, frozen=True):
    account: Account
    spent: int = 0
    reserved: int = 0
    runs: int = 0
    unknown_cost_runs: int = 0

    @property
    def left(self) -> int | None:
        limit = self.account.budget.max_nanos
        return max(0, limit - self.spent - self.reserved) if limit else None

    @property
    def exhausted(self) -> bool:
        out_of_money = self.left is not None and self.left < _DUST
        return out_of_money or 0 < self.account.budget.max_runs <= self.runs

    def __str__(self) -> str:
        budget, resets_at = self.account.budget, self.account.resets_at
        spent = spend_text(self.spent / NANO, "unknown" if self.unknown_cost_runs else "reported")
        text = f"{spent} spent and {dollars(self.reserved / NANO)} reserved"
        if budget.max_nanos:
            text += f" of {dollars(budget.max_nanos / NANO)}"
        if budget.max_runs:
            text += f", {self.runs} of {plural(budget.max_runs, 'run')}"
        reset = f"resets at {resets_at:%Y-%m-%d %H:%M} UTC" if resets_at else "never resets"
        return f"{text}; it {reset}"


class Grant(Struct, frozen=True):
    admitted: bool
    # Zero if no budget limits dollars.
    nanos: int
    # The budget that refused the run, or else the one with the least left.
    tightest: Balance


def decide(balances: Sequence[Balance], wanted: int) -> Grant:
    if refusing := [balance for balance in balances if balance.exhausted]:
        return Grant(False, 0, refusing[0])
    tightest = min(balances, key=lambda balance: (balance.left is None, balance.left))
    return Grant(True, min(wanted, tightest.left or 0), tightest)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
