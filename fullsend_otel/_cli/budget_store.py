"""Options, look-ups and output for the commands that work on shared budgets and live runs."""

from __future__ import annotations

import io
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fullsend_otel._cli import flags
from fullsend_otel._cli.messages import log_to, refusing_bad_configuration
from fullsend_otel._config import ci
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.shared_budget import Budget
from fullsend_otel._core.stop import StopRequest
from fullsend_otel._core.text import printable, valid_unicode
from fullsend_otel._log import log

if TYPE_CHECKING:
    from fullsend_otel._budgets.shared import SharedBudgets


def budgets_file(required: bool = True) -> Callable[[Any], Any]:
    """Return the `--budgets` option, which reaches the command as `path`."""
    return click.option(
        "--budgets",
        "path",
        type=flags.PATH,
        envvar="FULLSEND_OTEL_BUDGETS",
        required=required,
        show_envvar=True,
        help="The shared budgets file" + ("." if required else ", to reach the whole fleet."),
    )


def _signed(ctx: click.Context, param: click.Parameter, reason: str) -> StopRequest:
    """Return the `--reason` together with who gave it, and when."""
    if not reason.strip():
        raise click.BadParameter("it is empty.")
    return StopRequest(ci.person(), datetime.now(UTC), valid_unicode(reason))


signed_reason = click.option(
    "--reason",
    "signed",
    metavar="TEXT",
    required=True,
    callback=_signed,
    help="Why. It is stored with your name and the time.",
)
table_or_json = click.option(
    "--format", "form", type=click.Choice(["table", "json"]), default="table", show_default=True
)


@contextmanager
def open_budgets(path: Path) -> Iterator[SharedBudgets]:
    """Open the shared budgets of the file at `path`, for a `with` block.

    Exits 2 if the block finds bad configuration, and 1 if the store cannot be used.
    """
    from fullsend_otel._budgets.database import StoreError, UncertainCommit
    from fullsend_otel._budgets.shared import SharedBudgets

    log_to()
    try:
        with refusing_bad_configuration():
            yield SharedBudgets(path)
    except StoreError as error:
        message = str(error)
        if isinstance(error, UncertainCommit):
            message += "; a change may have been stored, so look at `budgets` before you repeat it"
        log.error(message)
        raise SystemExit(1) from None


def named_budget(shared: SharedBudgets, name: str) -> Budget:
    """Return the budget called `name`, or raise a `ConfigError` that lists the others."""
    budgets = {budget.name: budget for budget in shared.file.budgets}
    if name not in budgets:
        raise ConfigError(f"{shared.file.path} has no budget {name}; it has {', '.join(budgets)}")
    return budgets[name]


def scope_of(budget: Budget, pairs: Sequence[str]) -> dict[str, str]:
    """Parse KEY=VALUE arguments, which must give each of the budget's `per` keys once."""
    given = {}
    for pair in pairs:
        key, _, value = valid_unicode(pair).partition("=")
        given[key] = value
    if len(given) < len(pairs) or given.keys() != set(budget.per) or not all(given.values()):
        wanted = " ".join(f"{key}=VALUE" for key in budget.per) or "no KEY=VALUE"
        raise ConfigError(f"budget {budget.name} takes {wanted}")
    return {key: given[key] for key in budget.per}


def say(*lines: str) -> None:
    """Print lines to stdout, with control characters and CI commands made harmless."""
    _echo("".join(f"{printable(line)}\n" for line in lines))


def print_table(columns: list[str], rows: list[list[str]]) -> None:
    """Print a table to stdout, fitted to the terminal if there is one."""
    from fullsend_otel._reports import outline, terminal

    width = shutil.get_terminal_size()[0] if sys.stdout.isatty() else None
    _echo(terminal.render([], [outline.Section("", columns, rows)], width))


def _echo(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a letter of some name.
        sys.stdout.reconfigure(errors="backslashreplace")
    click.echo(text, nl=False)
