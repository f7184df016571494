"""Budgets over many runs: their windows, and what is left of them. Money is whole nanodollars."""

from __future__ import annotations

import hashlib
import json
import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cached_property, lru_cache
from typing import Any
from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import replace

from fullsend_otel._core.forecast import Forecast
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


class Budget(Struct, frozen=True, dict=True):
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
    # The IANA name of the time zone in which the budget's windows begin, or empty for UTC.
    timezone: str = ""

    @property
    def zone(self) -> tzinfo:
        """The time zone in which the budget's windows begin."""
        return _zone(self.timezone)

    @cached_property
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
        """Return the start and end of the window that has `now`, or None for all time."""
        return _bounds(self.window, self.zone, now) if self.window else None

    def period(self, now: float) -> str:
        """Return the key of the window that has `now`.

        It goes by the window's date. The limits and the time zone are no part of it, so they can be
        edited.
        """
        bounds = self.bounds(now)
        return _period(self.name, self.per, self.window, self._date(bounds[0]) if bounds else None)

    def periods_around(self, now: float) -> list[str]:
        """Return the keys of the windows before and after the one that has `now`."""
        if not (bounds := self.bounds(now)):
            return []
        return [self.period(bounds[0].timestamp() - 1), self.period(bounds[1].timestamp())]

    def is_running(self, period: str, timezone: str, now: float) -> bool:
        """Return whether `period` is the window that has `now` in another time zone."""
        return timezone != self.timezone and replace(self, timezone=timezone).period(now) == period

    def _date(self, start: datetime) -> datetime:
        if self.window == "hour":  # A local hour comes twice when the clocks go back.
            return start.astimezone(UTC).replace(minute=0)
        return datetime(start.year, start.month, start.day, tzinfo=UTC)


def _zone(name: str) -> tzinfo:
    return ZoneInfo(name) if name else UTC


def _bounds(window: str, zone: tzinfo, now: float) -> tuple[datetime, datetime]:
    local = datetime.fromtimestamp(now, zone)
    if window == "hour":
        start = math.floor(now) - local.minute * 60 - local.second
        return datetime.fromtimestamp(start, zone), datetime.fromtimestamp(start + 3600, zone)
    # Sums of these go by the local clock, so a day may have 23 or 25 hours.
    day = datetime(local.year, local.month, local.day, tzinfo=zone)
    if window == "month":
        return day.replace(day=1), (day.replace(day=1) + timedelta(days=32)).replace(day=1)
    if window == "week":
        monday = day - timedelta(days=day.weekday())
        return monday, monday + timedelta(weeks=1)
    return day, day + timedelta(days=1)


@lru_cache(maxsize=256)
def _period(name: str, per: tuple[str, ...], window: str, date: datetime | None) -> str:
    return digest([name, sorted(per), window, date.isoformat() if date else None])


class Account(Struct, frozen=True, dict=True):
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

    @cached_property
    def id(self) -> str:
        """The account's key in the store."""
        return digest([self.period, self.scope])

    def ids_around(self, now: float) -> list[str]:
        """Return this account's keys in the windows before and after the one that has `now`."""
        return [digest([period, self.scope]) for period in self.budget.periods_around(now)]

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
    # The part of that which runs that draw will give back, unless requests in flight spend it.
    returnable: int = 0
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
    forecast: Forecast | None = None
    # The run that tells that it will run out in this window, once there is one.
    forecast_told_by: str = ""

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
    def free(self) -> int | None:
        """What is neither spent nor reserved, if dollars are limited. It may be negative."""
        taken = self.spent + self.kept + self.reserved
        return None if self.max_nanos is None else self.max_nanos - taken

    @property
    def left(self) -> int | None:
        """What is `free`, but not below zero."""
        return None if self.free is None else max(0, self.free)

    def after_returns(self) -> Balance:
        """Return the balance as it would be if the runs that draw gave back all that they may."""
        return replace(self, reserved=self.reserved - self.returnable, returnable=0)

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
    def will_run_out(self) -> bool:
        """Whether it has money now, and is forecast to have none before its window ends."""
        has_money = (self.max_nanos or 0) - self.spent - self.kept >= _LEAST_USEFUL_NANOS
        return bool(has_money and self.forecast and self.forecast.runs_out_at)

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
            text += f", and {dollars(self.kept / NANO)} stays reserved for runs of unknown cost"
        if self.max_runs is not None:
            text += f", {self.runs} of {plural(self.max_runs, 'run')}"
        zone = self.account.budget.zone
        reset = f"resets at {local_time(resets_at, zone)}" if resets_at else "never resets"
        return f"{text}; it {reset}"


def local_time(moment: datetime, zone: tzinfo) -> str:
    """Return a time to the minute, as it is in a time zone, with that zone's short name."""
    return f"{moment.astimezone(zone):%Y-%m-%d %H:%M %Z}"


def least_left(balances: Sequence[Balance]) -> Balance:
    """Return the balance with the least money left. Those with no dollar limit come last."""
    return min(balances, key=lambda balance: (balance.left is None, balance.left))


def refusing(balances: Sequence[Balance], draws: bool) -> list[Balance]:
    """Return the accounts that admit no run. One that `draws` can wait for others' returns."""
    if draws:
        balances = [balance.after_returns() for balance in balances]
    exhausted = [balance for balance in balances if balance.exhausted]
    # An account that is really spent comes first, since waiting would not help it.
    return sorted(exhausted, key=lambda balance: (not balance.frozen, balance.only_reserved))


def digest(value: object) -> str:
    """Return a hash of a JSON value that is the same in every process, for a key in the store."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


# --------------------------------------------------------------------------------------------------
# What one run has used and drawn of its shared budgets, window by window, in nanodollars.


class Share(Struct):
    """One run's part of one account."""

    account: Account
    # The time from which the run's spend goes to this account.
    since: float = 0.0
    spent: int = 0
    unconfirmed: int = 0
    # The most that its requests in flight can cost.
    held: int = 0
    # What the account has set aside for the run, with all that the run has used.
    drawn: int = 0
    # What the run could use in all, if other runs gave back what they may. None until it is known.
    within_reach: int | None = None

    @property
    def used(self) -> int:
        """What the run has spent, or may have, or may yet with the requests in flight."""
        return self.spent + self.unconfirmed + self.held

    @property
    def spare(self) -> int:
        """What is drawn and not used. It is negative after an overshoot."""
        return self.drawn - self.used


class Draws:
    """Divides a run's spend among its accounts. The caller brings the clock and the lock.

    A request counts in the window in which it was admitted, as that window's money covers it.
    """

    def __init__(self, scopes: Sequence[tuple[Budget, dict[str, str]]], now: float) -> None:
        # For each budget, a share for each window that the run has been in, the oldest first.
        self._budgets = [[Share(Account.of(budget, scope, now))] for budget, scope in scopes]
        self.spent = self.unconfirmed = self.held = 0

    @property
    def used(self) -> int:
        """What the run has used in all windows."""
        return self.spent + self.unconfirmed + self.held

    @property
    def current(self) -> list[Share]:
        """The run's share of each budget's present window."""
        return [shares[-1] for shares in self._budgets]

    @property
    def past(self) -> list[Share]:
        """The run's shares of windows that have ended."""
        return [share for shares in self._budgets for share in shares[:-1]]

    @property
    def spare(self) -> int:
        """What the run can use without asking the store."""
        return min((share.spare for share in self.current), default=0)

    @property
    def is_known(self) -> bool:
        """Whether the store has answered for every present window."""
        return all(share.within_reach is not None for share in self.current)

    def ceiling(self) -> int | None:
        """Return what the run could use in all. None is for no dollar limit, or no answer yet."""
        ceilings = [
            self.used - share.used + share.within_reach
            for share in self.current
            if share.within_reach is not None and share.account.budget.max_nanos is not None
        ]
        return min(ceilings, default=None) if self.is_known else None

    def enter_windows(self, now: float) -> None:
        """Begin a share, with nothing drawn, for each budget whose window has ended."""
        for shares in self._budgets:
            account = shares[-1].account
            if account.resets_at and now >= account.resets_at.timestamp():
                following = Account.of(account.budget, account.scope, now)
                shares.append(Share(following, since=account.resets_at.timestamp()))

    def follow(
        self, spent: int, unconfirmed: int, holds: Iterable[tuple[float, int]], at: float
    ) -> None:
        """Take in the run's totals. What has changed in them counts for the time `at`.

        `holds` has the time of admission and the amount of each request in flight.
        """
        holds = list(holds)
        for shares in self._budgets:
            _add(shares, at, "spent", spent - self.spent)
            _add(shares, at, "unconfirmed", unconfirmed - self.unconfirmed)
            for share in shares:
                share.held = 0
            for admitted_at, most in holds:
                _share_at(shares, admitted_at).held += most
        self.spent, self.unconfirmed = spent, unconfirmed
        self.held = sum(most for _, most in holds)

    def hold(self, most: int) -> None:
        """Count one more request in flight, ahead of the next `follow`."""
        self.held += most
        for share in self.current:
            share.held += most

    def give_back(self, keep: int) -> None:
        """Stop counting on any spare money beyond `keep`, before the store is told so."""
        for share in self.current:
            share.drawn = min(share.drawn, share.used + keep)

    def accept(self, answers: Mapping[str, tuple[int, int]]) -> None:
        """Take in what is drawn and what is within reach, by the id of each account."""
        for share in self.current:
            if answer := answers.get(share.account.id):
                share.drawn, share.within_reach = answer


def _share_at(shares: Sequence[Share], moment: float) -> Share:
    return next((share for share in reversed(shares) if share.since <= moment), shares[0])


def _add(shares: Sequence[Share], moment: float, figure: str, change: int) -> None:
    """Change a figure of the share of that moment. What that cannot give up, the others do."""
    for share in (_share_at(shares, moment), *reversed(shares)):
        before = getattr(share, figure)
        setattr(share, figure, max(0, before + change))
        change = min(0, before + change)
        if not change:
            return
