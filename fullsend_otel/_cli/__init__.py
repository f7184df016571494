"""The `fullsend-otel` command, which finds its subcommands in `commands`."""

from __future__ import annotations

import atexit
import gc
from importlib import import_module
from keyword import iskeyword
from pkgutil import iter_modules

import click

from fullsend_otel._cli import commands
from fullsend_otel._core import VERSION


class _Commands(click.Group):
    """A command group that imports a subcommand only when it is called."""

    def invoke(self, ctx: click.Context) -> object:
        # Imports and an agent's output make many objects and few cycles, and an exit frees all.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
        return super().invoke(ctx)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name.rstrip("_") for module in iter_modules(commands.__path__)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module_name = f"{cmd_name}_" if iskeyword(cmd_name) else cmd_name
        module = import_module(f"{commands.__name__}.{module_name}")
        command: click.Command = module.command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="fullsend-otel")
def main() -> None:
    """Put a dollar cap on any agent loop, and see every dollar in OpenTelemetry.

    \b
    Example:
      fullsend-otel run --max-cost-usd 5 --max-iterations 4 --validate 'pytest -q' -- \\
          claude -p 'Fix the failing tests' --permission-mode acceptEdits \\
          --allowedTools 'Bash(pytest:*)'
    """
