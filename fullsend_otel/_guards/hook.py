"""Answers Claude Code's PreToolUse hook. It runs on every tool call, so it imports little."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fullsend_otel._core.text import valid_unicode
from fullsend_otel._guards.tool_quota import ToolQuota, count_call
from fullsend_otel._stores.files import BUDGET_WARNING, post_to_inbox

MAX_INPUT_BYTES = 64 * 2**20


class HookReply(NamedTuple):
    """What the hook tells the model. The tool call is blocked if there is a `denial`."""

    denial: str = ""
    advice: str = ""


def answer(event: bytes, quota: ToolQuota, wrap_up: bool) -> HookReply:
    """Count the tool call in a hook's `event` against the quota, and allow or deny it.

    With `wrap_up`, an allowed call carries the run's budget warning, once for each agent. Raises
    `ValueError` for bad input, and `OSError` or `sqlite3.Error` for a broken store.
    """
    if len(event) > MAX_INPUT_BYTES:
        raise ValueError(f"stdin is over {MAX_INPUT_BYTES >> 20} MiB")
    try:
        fields = json.loads(event.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        raise ValueError("stdin is not JSON") from None
    session = fields.get("session_id") if isinstance(fields, dict) else None
    if not session or not isinstance(session, str):
        raise ValueError("the JSON on stdin has no session_id")

    run_dir = os.environ.get("FULLSEND_RUN_DIR", "")
    warning = ""
    if run_dir and wrap_up:
        with suppress(OSError):
            warning = Path(run_dir, BUDGET_WARNING).read_text("utf-8", "replace")
    # Subagents share the session, but each has its own context and must be told for itself.
    recipient = f"{run_dir} {fields['agent_id']!r}" if fields.get("agent_id") else run_dir
    warning_key = valid_unicode(recipient) if warning else ""
    denial, warn = count_call(valid_unicode(session), quota, time.time(), warning_key)
    if denial is None:
        advice = f"The budget is nearly spent: {warning}. Wrap up, and say what remains."
        return HookReply(advice=advice if warn else "")
    if run_dir:
        with suppress(OSError):  # only the trace would miss it
            tool = valid_unicode(str(fields.get("tool_name", ""))[:200])
            post_to_inbox(Path(run_dir), {"denied_tool": tool, "denied_by": denial.limit})
    return HookReply(denial=denial.reason)
