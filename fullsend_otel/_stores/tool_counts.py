"""Each session's tool calls, counted exactly across parallel hook processes."""

from __future__ import annotations

import json
from pathlib import Path

from fullsend_otel._core.tool_quota import Denial, ToolQuota
from fullsend_otel._stores.locations import state_dir
from fullsend_otel._stores.sqlite import transaction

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
