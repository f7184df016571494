from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fullsend_otel._cli import flags
from fullsend_otel._cli.messages import log_to, refusing_bad_configuration
from fullsend_otel._core.text import dollars, printable, spend_text
from fullsend_otel._log import log

if TYPE_CHECKING:
    from fullsend_otel._core.shared_budget import Balance


@click.command("budgets")
@click.option(
    "--budgets",
    "path",
    type=flags.PATH,
    envvar="FULLSEND_OTEL_BUDGETS",
    required=True,
    show_envvar=True,
    help="The shared budgets file.",
)
@click.option(
    "--format", "form", type=click.Choice(["table", "json"]), default="table", show_default=True
)
def command(path: Path, form: str) -> None:
    """Show what is spent, reserved and left of the shared budgets, and when they reset.

    \b
    Example:
      fullsend-otel budgets --budgets budgets.yaml
    """
    from fullsend_otel._budgets.database import StoreError
    from fullsend_otel._budgets.reservation import SharedBudgets

    log_to()
    with refusing_bad_configuration():
        shared = SharedBudgets(path)
    try:
        rows = [_row(balance) for balance in shared.balances()]
    except StoreError as error:
        log.error(str(error))
        raise SystemExit(1) from None
    if form == "json":
        click.echo(json.dumps({"budgets": rows}, indent=2))
    else:
        _print_table(rows)


def _row(balance: Balance) -> dict[str, Any]:
    from fullsend_otel._core.shared_budget import NANO

    account, budget = balance.account, balance.account.budget
    return {
        "name": budget.name,
        "per": account.scope,
        "window": budget.window or None,
        "max_cost_usd": budget.max_nanos / NANO or None,
        "spent_usd": balance.spent / NANO,
        "reserved_usd": balance.reserved / NANO,
        "left_usd": None if balance.left is None else balance.left / NANO,
        "max_runs": budget.max_runs or None,
        "runs": balance.runs,
        "unknown_cost_runs": balance.unknown_cost_runs,
        "resets_at": account.resets_at and f"{account.resets_at:%Y-%m-%dT%H:%M:%SZ}",
    }


def _print_table(rows: list[dict[str, Any]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    money = [
        Column(title, justify="right", no_wrap=True)
        for title in ("spent", "reserved", "left", "runs")
    ]
    names = [Column(title, overflow="fold") for title in ("budget", "per")]
    table = Table(*names, *money, "resets (UTC)", box=None, pad_edge=False)
    for row in rows:
        table.add_row(
            printable(row["name"]),
            printable(", ".join(f"{key}={value}" for key, value in row["per"].items())) or "-",
            spend_text(row["spent_usd"], "unknown" if row["unknown_cost_runs"] else "reported"),
            dollars(row["reserved_usd"]),
            "-" if row["left_usd"] is None else dollars(row["left_usd"]),
            f"{row['runs']}" + (f" of {row['max_runs']}" if row["max_runs"] else ""),
            row["resets_at"][:16].replace("T", " ") if row["resets_at"] else "never",
        )
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)
