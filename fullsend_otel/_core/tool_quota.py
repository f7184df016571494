"""A total and a rate for tool calls. The hook loads this on every call, so it imports little."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


class Denial(NamedTuple):
    """Why a tool call is refused."""

    # "total" or "rate".
    limit: str
    # The explanation that the model is given.
    reason: str


class ToolQuota(NamedTuple):
    """Limits on tool calls: in all, and in any window of time. Zero is unlimited."""

    max_calls: int = 0
    per_window: int = 0
    window_seconds: float = 0.0

    def in_window(self, times: Sequence[float], now: float) -> list[float]:
        """Return those of the calls' `times` that are in the window which ends `now`."""
        return [time for time in times if now - time < self.window_seconds]

    def denial(self, total: int, in_window: Sequence[float], now: float) -> Denial | None:
        """Return why one more call is refused, after `total` that were allowed, or None."""
        if self.max_calls and total >= self.max_calls:
            return Denial(
                "total",
                f"The tool budget is spent: all {self.max_calls} tool calls are used. Call no more "
                "tools. Wrap up now, and say what is done and what remains.",
            )
        if self.per_window and len(in_window) >= self.per_window:
            wait = math.ceil(in_window[-self.per_window] + self.window_seconds - now)
            return Denial(
                "rate",
                f"The tool rate limit of {self.per_window} per {self.window_seconds:g} s is "
                f"reached. Try again in {wait} s, or wrap up and say what remains.",
            )
        return None
