"""`fullsend-otel hook`: limits tool calls. It starts for each call, so it imports little."""

from __future__ import annotations

import json
import math
import sqlite3
import sys
from typing import NoReturn

import click

from fullsend_otel._core.text import printable
from fullsend_otel._guards import hook
from fullsend_otel._guards.tool_quota import ToolQuota, store_path

_BLOCK = 2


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
        event = sys.stdin.buffer.read(hook.MAX_INPUT_BYTES + 1)
        answer = hook.answer(event, quota, wrap_up)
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
