"""The limits of a run, and when each is reached."""

from __future__ import annotations

import math
from collections.abc import Iterable
from decimal import Decimal
from numbers import Integral, Real

from msgspec import Struct

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.usage import PlanWindow, Usage

# The contract's tolerance: 0.1 + 0.7 is a rounding unit short of 0.8, yet spends a cap of 0.8.
_TOLERANCE = 1e-9
_NUMBER = float | Real | Decimal


def reached(total: float, cap: float) -> bool:
    """Return whether `total` has reached `cap`, allowing for floating-point rounding."""
    return total >= cap * (1 - _TOLERANCE)


def amount(name: str, value: object, error: type[ValueError] = ConfigError) -> float:
    """Return `value` as a finite float that is not negative, or raise `error` about `name`."""
    if isinstance(value, bool) or not isinstance(value, _NUMBER):
        raise error(f"{name} must be a number, not {type(value).__name__}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not 0 <= number < math.inf:
        raise error(f"{name} must be finite and not negative, but is {number}")
    return abs(number)  # -0.0 would print with its sign


def whole(name: str, value: object, error: type[ValueError] = ConfigError, least: int = 0) -> int:
    """Return `value` as an int from `least` to 2**53, or raise `error` about `name`."""
    if isinstance(value, bool) or not isinstance(value, int | Integral):
        raise error(f"{name} must be a whole number, not {type(value).__name__}")
    if int(value) < least:
        raise error(f"{name} must be at least {least}, but is {value}")
    if int(value) > 2**53:
        raise error(f"{name} is too large")
    return int(value)


class Limits(Struct, frozen=True, omit_defaults=True):
    """The limits of one run. Zero is unlimited.

    A limit's name is also the `stop_reason` that it gives.
    """

    max_cost_usd: float = 0.0
    max_tokens: int = 0
    max_turns: int = 0
    max_tool_calls: int = 0
    max_iterations: int = 0
    timeout_minutes: float = 0.0
    hard_cap: bool = False
    warn_at: float = 0.8
    # What the shared budgets granted this run, which may be nothing, if they limit dollars.
    shared_budget: float | None = None
    # Not a bound on the run's usage: its figure is the whole account's, and replies bring it.
    max_plan_percent: float = 0.0

    @property
    def dollar_cap(self) -> float:
        """The lower of the run's own cap and its share of the shared budgets, or 0 for none."""
        own, shared = self.max_cost_usd, self.shared_budget
        if own and shared:
            return min(own, shared)
        return own or shared or 0.0

    @property
    def watch_dollars(self) -> bool:
        """Whether there is a dollar cap that acts during an iteration."""
        return self.hard_cap and bool(self.dollar_cap)

    @property
    def counts_estimates(self) -> str:
        """The name of the dollar limit, if any, that tokens with no price would slip past."""
        if self.hard_cap and self.max_cost_usd:
            return "max_cost_usd"
        return "" if self.shared_budget is None else "shared_budget"

    @property
    def act_in_flight(self) -> bool:
        """Whether any limit on usage acts during an iteration, and not only between two."""
        return self.hard_cap and bool(self.usage_by_limit(Usage()) or self.max_plan_percent)

    def usage_by_limit(self, usage: Usage) -> list[tuple[str, float, float]]:
        """Return the name, the amount used and the size of each limit on usage that is set."""
        limits: list[tuple[str, float, float]] = []
        if self.max_cost_usd:
            limits.append(("max_cost_usd", usage.spend_usd, self.max_cost_usd))
        if self.shared_budget is not None:
            limits.append(("shared_budget", usage.spend_usd, self.shared_budget))
        if self.max_tokens:
            limits.append(("max_tokens", usage.tokens.total, self.max_tokens))
        if self.max_turns:
            limits.append(("max_turns", usage.turns, self.max_turns))
        if self.max_tool_calls:
            limits.append(("max_tool_calls", usage.tool_calls, self.max_tool_calls))
        return limits

    def hit(self, usage: Usage) -> list[str]:
        """Return the names of the limits that `usage` has reached, dollar limits first."""
        names = [
            name
            for name, used, limit in self.usage_by_limit(usage)
            if (reached(used, limit) if name in DOLLAR_LIMITS else used >= limit)
        ]
        # A run that was granted its whole cap is stopped by that cap.
        if names[:2] == [*DOLLAR_LIMITS] and reached(self.shared_budget or 0, self.max_cost_usd):
            del names[1]
        return names

    def full_windows(self, windows: Iterable[PlanWindow]) -> list[PlanWindow]:
        """Return those of a plan's windows that have reached `max_plan_percent`."""
        limit = self.max_plan_percent
        return [window for window in windows if limit and reached(window.percent, limit)]

    def held(self, usage: Usage) -> list[tuple[str, float, float]]:
        """Return the limits of `usage_by_limit` that are checked before each request on the wire.

        With a hard cap that is all of them. Otherwise it is only the shared budget.
        """
        return [
            each
            for each in self.usage_by_limit(usage)
            if self.hard_cap or each[0] == "shared_budget"
        ]

    def passed_by(self, usage: Usage, more: Usage) -> str:
        """Return the first `held` limit that `usage` has reached or `more` would pass, or ""."""
        for (name, used, limit), (_, used_after, _) in zip(
            self.held(usage), self.held(usage + more), strict=True
        ):
            if reached(used, limit) or not reached(limit, used_after):
                return name
        return ""

    def remaining_usd(self, usage: Usage) -> float | None:
        """Return the dollars left under the tightest dollar limit, or None if there is none."""
        return min(
            (
                0.0 if reached(used, limit) else limit - used
                for name, used, limit in self.usage_by_limit(usage)
                if name in DOLLAR_LIMITS
            ),
            default=None,
        )

    def near_cap(self, usage: Usage) -> bool:
        """Return whether the spend has reached the share `warn_at` of the dollar cap."""
        cap = self.dollar_cap
        return bool(cap) and reached(usage.spend_usd, cap * self.warn_at)


DOLLAR_LIMITS = ("max_cost_usd", "shared_budget")
PLAN_LIMIT = "max_plan_percent"
LIMITS = (*DOLLAR_LIMITS, "max_tokens", "max_turns", "max_tool_calls", PLAN_LIMIT)


class Remaining(Struct, frozen=True):
    """What is left under the limits that are checked before a request. Holds are not taken off."""

    usd: float = math.inf
    tokens: float = math.inf
    # The limit that leaves the fewest dollars, if there is one.
    dollar_limit: str = ""
    # A limit that leaves nothing, if there is one.
    reached: str = ""
    # The points that are left of `max_plan_percent`. At 0, last answers are still admitted.
    plan_percent: float = math.inf

    @property
    def spend_limit(self) -> str:
        """The name of a limit on dollars, tokens or a plan, if there is one."""
        if not self.plan_percent:
            return PLAN_LIMIT
        if self.dollar_limit:
            return self.dollar_limit
        if self.tokens < math.inf:
            return "max_tokens"
        return PLAN_LIMIT if self.plan_percent < math.inf else ""

    def within(self, other: Remaining) -> Remaining:
        """Return what is left under both these limits and the `other` ones."""
        tighter = self if self.usd <= other.usd else other
        tokens = min(self.tokens, other.tokens)
        return Remaining(
            usd=tighter.usd,
            tokens=tokens,
            dollar_limit=tighter.dollar_limit,
            reached=self.reached or other.reached,
            plan_percent=min(self.plan_percent, other.plan_percent),
        )
