"""What is spent and left, as `status` prints it. A status line loads this, so it imports little."""

from __future__ import annotations

from typing import NamedTuple

from fullsend_otel._core.text import dollars, spend_text

# What `status` sends to a run's socket. The answer is the JSON of a `Status`.
QUESTION = b"status"


class Status(NamedTuple):
    """A run's spend and limits, with its tightest shared budget if it has any."""

    spend_usd: float = 0.0
    cost_source: str = "reported"
    unconfirmed_usd: float = 0.0
    # What it may still spend under all its dollar limits.
    remaining_usd: float | None = None
    max_cost_usd: float | None = None
    # The budget's name, and that name with the account's labels.
    budget: str | None = None
    account: str | None = None
    budget_usd: float | None = None
    budget_left_usd: float | None = None
    # In ISO 8601, and as a person reads it.
    resets_at: str | None = None
    resets: str | None = None
    warning: str | None = None
    # The limit that has stopped its work, unless that limit has been raised.
    stopped_by: str | None = None

    @property
    def budget_text(self) -> str:
        """What is left of the budget and when it resets, or "" if there is no budget."""
        if self.budget_usd is None:
            return ""
        left = f"{dollars(self.budget_left_usd or 0)} left of {dollars(self.budget_usd)}"
        return f"{self.account}: {left}" + (f", resets {self.resets}" if self.resets else "")

    def __str__(self) -> str:
        parts = []
        if self.stopped_by:
            parts.append(f"stopped by {self.stopped_by}")
        elif self.warning:
            parts.append(f"warning: {self.warning}")
        spent = spend_text(self.spend_usd, self.cost_source, self.unconfirmed_usd)
        parts.append(f"spent {spent.removesuffix(' (estimated)')}")
        if cap := self.max_cost_usd:
            left = max(0.0, cap - self.spend_usd - self.unconfirmed_usd)
            parts.append(f"{dollars(left)} left of a {dollars(cap)} cap")
        return " | ".join(filter(None, [*parts, self.budget_text]))
