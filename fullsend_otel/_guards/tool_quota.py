"""A total and a rate for tool calls, and each session's count.

The hook loads this on every call, so it imports little.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fullsend_otel._stores.files import state_dir
from fullsend_otel._stores.sqlite import transaction

# --------------------------------------------------------------------------------------------------
# A total and a rate for tool calls. The hook loads this on every call, so it imports little.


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


# --------------------------------------------------------------------------------------------------
# Each session's tool calls, counted exactly across parallel hook processes.

_KEEP_SECONDS = 7 * 86400
_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS tool_sessions (
        id TEXT PRIMARY KEY, calls INTEGER, recent TEXT, warned_of TEXT, seen_at REAL
    )""",
    "CREATE INDEX IF NOT EXISTS tool_sessions_by_age ON tool_sessions (seen_at)",
)


def store_path() -> Path:
    """Return the path of this user's database of tool calls."""
    return state_dir() / "tool-calls.sqlite"


def count_call(
    session: str, quota: ToolQuota, now: float, warning: str = ""
) -> tuple[Denial | None, bool]:
    """Count a tool call, unless the quota denies it.

    Returns the denial, if any, and whether to show the warning whose key is `warning`. That is true
    once for each key, at a call that is allowed.
    """
    # Several hooks may see one call, or different tools' calls: each quota has a count of its own.
    key = f"{session} {quota.max_calls} {quota.per_window}/{quota.window_seconds}"
    with transaction(store_path(), _SCHEMA) as database:
        database.execute("DELETE FROM tool_sessions WHERE seen_at < ?", [now - _KEEP_SECONDS])
        calls, stored, warned_of = database.execute(
            "SELECT calls, recent, warned_of FROM tool_sessions WHERE id = ?", [key]
        ).fetchone() or (0, "[]", "")
        recent = quota.in_window(json.loads(stored), now)
        denial = quota.denial(calls, recent, now)
        warn = denial is None and warning not in ("", *warned_of.split("\n"))
        if denial is None:
            calls += 1
            recent = [*recent, now]
        if warn:
            warned_of += f"\n{warning}"
        database.execute(
            "REPLACE INTO tool_sessions VALUES (?, ?, ?, ?, ?)",
            [key, calls, json.dumps(recent), warned_of, now],
        )
    return denial, warn
