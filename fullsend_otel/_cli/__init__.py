"""The `fullsend-otel` command, which finds its subcommands in `commands`."""

from __future__ import annotations

import atexit
import gc
from importlib import import_module
from keyword import iskeyword

import click

from fullsend_otel._cli import commands
from fullsend_otel._core import VERSION

# Each command is a module in `commands`. The help comes from this table, and imports none of them.
_COMMANDS_BY_TASK = {
    "Run an agent": {
        "run": "Run an agent or a script, with a trace and an optional cap.",
        "resume": "Give a stopped run more money, and go on with it.",
        "pack": "Save a stopped run in a file, to resume it on another machine.",
    },
    "See what runs cost": {
        "show": "Explain the cost of one run.",
        "report": "Sum up past runs, forecast the month and suggest savings.",
    },
    "Watch and stop live runs": {
        "ps": "List the runs that are going on.",
        "stop": "Stop runs, by id or by label.",
    },
    "Manage shared budgets": {
        "budgets": "Show what is spent and left of each budget.",
        "status": "Print what is left in one line, for a prompt or a status bar.",
        "grant": "Add money to a budget until it next resets.",
        "freeze": "Stop a budget's runs, and refuse new ones.",
    },
    "Connect other tools": {
        "send": "Send saved traces that no collector has accepted yet.",
        "import": "Read fullsend's finished runs, for reports and alerts.",
        "hook": "Limit Claude Code's tool calls, as a PreToolUse hook.",
    },
}


class _Commands(click.Group):
    """A command group that imports a subcommand only when it is called."""

    def invoke(self, ctx: click.Context) -> object:
        # Imports and an agent's output make many objects and few cycles, and an exit frees all.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
        return super().invoke(ctx)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for summaries in _COMMANDS_BY_TASK.values() for name in summaries]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module_name = f"{cmd_name}_" if iskeyword(cmd_name) else cmd_name
        module = import_module(f"{commands.__name__}.{module_name}")
        command: click.Command = module.command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.list_commands(ctx)))
        for task, summaries in _COMMANDS_BY_TASK.items():
            with formatter.section(task):
                formatter.write_dl([(name.ljust(width), text) for name, text in summaries.items()])


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="For a command's flags and an example, run: fullsend-otel COMMAND --help",
)
@click.version_option(VERSION, prog_name="fullsend-otel")
def main() -> None:
    """Put a dollar cap on any agent loop, and see every dollar in OpenTelemetry.

    \b
    Example:
      fullsend-otel run --max-cost-usd 5 --max-iterations 4 --validate 'pytest -q' -- \\
          claude -p 'Fix the failing tests' --permission-mode acceptEdits \\
          --allowedTools 'Bash(pytest:*)'
    """
