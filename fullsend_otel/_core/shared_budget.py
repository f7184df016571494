"""Budgets over many runs: their windows, and what is left of them. Money is whole nanodollars."""

from __future__ import annotations

import hashlib
import json
import math
import shlex
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fullsend_otel._core.limits import reached
from fullsend_otel._core.stop import StopRequest
from fullsend_otel._core.text import dollars, plural, spend_text

WINDOWS = ("hour", "day", "week", "month")
NANO = 10**9
# So that a 64-bit column has room for the sum of many such amounts.
MAX_USD = 10**7
# Less than this is what rounding leaves behind, not money to start a run on.
_LEAST_USEFUL_NANOS = 1000


def nanos(usd: float) -> int:
    """Convert dollars to whole nanodollars, up to `MAX_USD`."""
    return round(min(usd, MAX_USD) * NANO)


class Override(Struct, frozen=True):
    """Replaces some of a budget's `limits` in the accounts that have the values of `scope`."""

    scope: dict[str, str]
    limits: dict[str, Any]


class Budget(Struct, frozen=True):
    """One entry of the budgets file: limits on dollars and runs in each window of time.

    It has an account for each set of values of its `per` keys. A limit of None is unlimited, and an
    empty window is all time.
    """

    name: str
    per: tuple[str, ...] = ()
    window: str = ""
    max_nanos: int | None = None
    max_runs: int | None = None
    warn_at: float = 0.8
    optional: bool = False
    # "release", "keep", or empty for the default.
    if_cost_unknown: str = ""
    overrides: tuple[Override, ...] = ()

    @property
    def id(self) -> str:
        """The budget's key in the store, which depends on its name alone."""
        return digest(self.name)

    def for_scope(self, scope: Mapping[str, str]) -> Budget:
        """Return the budget with the limits that apply to one account.

        The override that names the most keys applies, and of several such, the first.
        """
        matching = [each for each in self.overrides if each.scope.items() <= scope.items()]
        chosen = max(matching, key=lambda each: len(each.scope), default=Override({}, {}))
        return replace(self, overrides=(), **chosen.limits)

    def bounds(self, now: float) -> tuple[datetime, datetime] | None:
        """Return the start and end, in UTC, of the window that has `now`, or None for all time."""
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
        """Return the key of the window that has `now`.

        The limits are no part of it, so they can be edited.
        """
        bounds = self.bounds(now)
        start = bounds[0].isoformat() if bounds else None
        return digest([self.name, sorted(self.per), self.window, start])


class Account(Struct, frozen=True):
    """One budget, in one window, for one value of each of its `per` keys."""

    budget: Budget
    scope: dict[str, str]
    period: str
    resets_at: datetime | None

    @classmethod
    def of(cls, budget: Budget, scope: Mapping[str, str], now: float) -> Account:
        """Return the budget's account for `scope` at the time `now`, with its override applied."""
        bounds = budget.bounds(now)
        resets_at = bounds[1] if bounds else None
        return cls(
            budget=budget.for_scope(scope),
            scope=dict(scope),
            period=budget.period(now),
            resets_at=resets_at,
        )

    @property
    def id(self) -> str:
        """The account's key in the store."""
        return digest([self.period, self.scope])

    @property
    def bare_id(self) -> str:
        """The id of work item `7`'s account if this is the one of `acme/api#7`, or else ""."""
        _, mark, number = self.scope.get("work_item", "").rpartition("#")
        return digest([self.period, self.scope | {"work_item": number}]) if mark else ""

    @property
    def pairs(self) -> list[str]:
        """The account's scope as KEY=VALUE words."""
        return [f"{key}={value}" for key, value in self.scope.items()]

    def __str__(self) -> str:
        return self.budget.name + (f" ({', '.join(self.pairs)})" if self.scope else "")


class Grant(Struct, frozen=True):
    """What a person added to one account."""

    nanos: int
    runs: int
    granted_by: str
    granted_at: datetime
    reason: str


class Spend(Struct, frozen=True):
    """What a run has spent, in nanodollars, as it is booked in the store."""

    nanos: int = 0
    unconfirmed: int = 0
    unknown_cost: bool = False

    def keeps_all(self, if_cost_unknown: str) -> bool:
        """Return whether the run may have spent any amount, so that it keeps its reservation."""
        unbounded = self.unknown_cost and not self.unconfirmed
        return unbounded and (not self.nanos or if_cost_unknown == "keep")


class Balance(Struct):
    """What is spent, reserved and left of one account. Money is in nanodollars."""

    account: Account
    spent: int = 0
    # What runs that are still going have reserved and not yet spent.
    reserved: int = 0
    runs: int = 0
    unknown_cost_runs: int = 0
    # What stays reserved for runs that have ended, and the part of it that is unconfirmed.
    kept: int = 0
    unconfirmed: int = 0
    # The part of `spent` that was carried over from the account `bare_id`.
    carried: int = 0
    grants: list[Grant] = []
    # The run that gives this window's early warning, once there is one.
    warned_by: str = ""
    frozen: StopRequest | None = None

    @property
    def max_nanos(self) -> int | None:
        """The dollar limit with its grants, or None if there is none."""
        limit = self.account.budget.max_nanos
        return None if limit is None else limit + sum(grant.nanos for grant in self.grants)

    @property
    def max_runs(self) -> int | None:
        """The limit on runs with its grants, or None if there is none."""
        limit = self.account.budget.max_runs
        return None if limit is None else limit + sum(grant.runs for grant in self.grants)

    @property
    def left(self) -> int | None:
        """What is neither spent nor reserved, or None if there is no dollar limit."""
        taken = self.spent + self.kept + self.reserved
        return None if self.max_nanos is None else max(0, self.max_nanos - taken)

    @property
    def used_share(self) -> float:
        """How full the account is: by dollars or by runs, whichever is fuller."""
        meters = (self.spent + self.kept, self.max_nanos), (self.runs, self.max_runs)
        shares = (used / limit if limit else 1.0 for used, limit in meters if limit is not None)
        return max(shares, default=0.0)

    @property
    def near_limit(self) -> bool:
        """Whether the account is as full as its budget's `warn_at`."""
        return reached(self.used_share, self.account.budget.warn_at)

    @property
    def out_of_runs(self) -> bool:
        """Whether the limit on runs is reached."""
        return self.max_runs is not None and self.max_runs <= self.runs

    @property
    def exhausted(self) -> bool:
        """Whether the account admits no run: it is frozen, or out of runs or of money."""
        if self.frozen or self.out_of_runs:
            return True
        return self.left is not None and self.left < _LEAST_USEFUL_NANOS

    @property
    def only_reserved(self) -> bool:
        """Whether the account would have room if the runs that are going released their share."""
        return self.exhausted and not replace(self, reserved=0).exhausted

    def grant_command(self, wanted: int) -> str:
        """Return the command that makes room for one more run, which reserves `wanted`."""
        words = ["fullsend-otel", "grant", self.account.budget.name, *self.account.pairs]
        if self.left is not None and self.left < wanted:
            taken = self.spent + self.kept + self.reserved
            lacking = wanted + max(0, taken - (self.max_nanos or 0))
            words += ["--usd", f"{math.ceil(lacking * 100 / NANO) / 100:.2f}"]
        if self.out_of_runs:
            words += ["--runs", str(self.runs + 1 - (self.max_runs or 0))]
        return shlex.join([*words, "--reason", "TEXT"])

    def __str__(self) -> str:
        resets_at = self.account.resets_at
        spent = spend_text(self.spent / NANO, "unknown" if self.unknown_cost_runs else "reported")
        text = f"{spent} spent and {dollars(self.reserved / NANO)} reserved"
        if self.max_nanos is not None:
            text += f" of {dollars(self.max_nanos / NANO)}"
        if self.kept:
            text += f", with {dollars(self.kept / NANO)} kept for runs of unknown cost"
        if self.max_runs is not None:
            text += f", {self.runs} of {plural(self.max_runs, 'run')}"
        reset = f"resets at {resets_at:%Y-%m-%d %H:%M} UTC" if resets_at else "never resets"
        return f"{text}; it {reset}"


class Decision(Struct, frozen=True):
    """Whether the shared budgets admit a run, and how much it may spend."""

    admitted: bool
    # What the run may spend, or zero if no budget limits dollars.
    nanos: int
    # The account that refused the run, or else the one with the least left.
    tightest: Balance
    # The other accounts that refused it too.
    also_refusing: Sequence[Balance] = ()


def least_left(balances: Sequence[Balance]) -> Balance:
    """Return the balance with the least money left. Those with no dollar limit come last."""
    return min(balances, key=lambda balance: (balance.left is None, balance.left))


def decide(balances: Sequence[Balance], wanted: int) -> Decision:
    """Admit a run with as much of `wanted` as every account has left, unless one is exhausted."""
    if refusing := [balance for balance in balances if balance.exhausted]:
        # An account that is really spent comes first, since waiting would not help it.
        refusing.sort(key=lambda balance: (not balance.frozen, balance.only_reserved))
        return Decision(admitted=False, nanos=0, tightest=refusing[0], also_refusing=refusing[1:])
    tightest = least_left(balances)
    return Decision(admitted=True, nanos=min(wanted, tightest.left or 0), tightest=tightest)


def digest(value: object) -> str:
    """Return a hash of a JSON value that is the same in every process, for a key in the store."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
