"""`fullsend-otel hook`: limits tool calls. It starts for each call, so it imports little."""

from __future__ import annotations

import json
import math
import os
import sqlite3
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import click

from fullsend_otel._core.text import printable, valid_unicode
from fullsend_otel._guards.tool_quota import ToolQuota, count_call, store_path
from fullsend_otel._stores.files import BUDGET_WARNING, post_to_inbox

_BLOCK = 2
MAX_INPUT_BYTES = 64 * 2**20


def _block_as_broken(cause: str) -> NoReturn:
    """Block the tool call, and tell the agent that the hook is broken.

    Any other status lets the call through, and nobody watches an unattended agent's log.
    """
    click.echo(
        f"fullsend-otel hook is broken, so every tool call is blocked: {printable(cause)}\n"
        "Do not retry or work around it. Stop, and report this message to the user.",
        err=True,
    )
    raise SystemExit(_BLOCK)


class _Hook(click.Command):
    """A command whose usage errors block the tool call, with a message for the agent."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            _block_as_broken(error.format_message())


def _rate(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, float]:
    """Parse `--rate N/SECONDS`. Both are zero if it is not given."""
    if text is None:
        return 0, 0.0
    calls, _, seconds = text.partition("/")
    try:
        if int(calls) > 0 and 0 < float(seconds) < math.inf:
            return int(calls), float(seconds)
    except ValueError:
        pass
    raise click.BadParameter("it must be N/SECONDS, such as 20/60.")


@click.command("hook", cls=_Hook)
@click.option("--max-tool-calls", type=click.IntRange(min=0), help="Per session; 0 is unlimited.")
@click.option("--rate", metavar="N/SECONDS", callback=_rate, help="At most N calls in any window.")
@click.option(
    "--wrap-up/--no-wrap-up",
    default=True,
    help="In a wrapped run, pass the budget warning on to the agent.  [default: on]",
)
def command(max_tool_calls: int | None, rate: tuple[int, float], wrap_up: bool) -> None:
    """Limit tool calls, as a PreToolUse hook of Claude Code.

    Exits 0 to allow the call, and 2 to block it. A bad flag, bad input or a broken store blocks.

    \b
    Example, in .claude/settings.json:
      {"hooks": {"PreToolUse": [{"hooks": [{"type": "command",
        "command": "fullsend-otel hook --max-tool-calls 200 --rate 20/60"}]}]}}
    """
    per_window, window_seconds = rate
    if max_tool_calls is None and not per_window:
        _block_as_broken("give --max-tool-calls or --rate")
    quota = ToolQuota(
        max_calls=max_tool_calls or 0, per_window=per_window, window_seconds=window_seconds
    )
    try:
        event = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
        answer = _answer(event, quota, wrap_up)
    except (OSError, sqlite3.Error) as error:
        _block_as_broken(f"its store {store_path()} cannot be used: {error}")
    except Exception as error:
        _block_as_broken(str(error))
    if answer.denial:
        click.echo(answer.denial, err=True)
        raise SystemExit(_BLOCK)
    if answer.advice:
        output = {"hookEventName": "PreToolUse", "additionalContext": answer.advice}
        click.echo(json.dumps({"hookSpecificOutput": output}))


class HookReply(NamedTuple):
    """What the hook tells the model. The tool call is blocked if there is a `denial`."""

    denial: str = ""
    advice: str = ""


def _answer(event: bytes, quota: ToolQuota, wrap_up: bool) -> HookReply:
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
