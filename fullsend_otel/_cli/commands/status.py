"""`fullsend-otel status`: what is spent and left. A status line calls it, so it imports little."""

from __future__ import annotations

import json
import os
import socket
import time
from pathlib import Path
from typing import Any

import click

from fullsend_otel._cli import flags
from fullsend_otel._core.status import QUESTION, Status
from fullsend_otel._core.text import printable
from fullsend_otel._stores.files import open_private

_ANSWER_SECONDS = 5
_MAX_BYTES = 2**24


@click.command("status")
@click.option(
    "--budgets",
    "path",
    type=flags.PATH,
    help="Show this shared budgets file's balances, and no run.  [env: FULLSEND_OTEL_BUDGETS]",
)
@flags.label
@click.option("--name", default="", help="The agent's name, for a budget per agent.")
@click.option("--work-item-id", default="", help="The work item, for a budget per work_item.")
@click.option(
    "--format", "form", type=click.Choice(["text", "json"]), default="text", show_default=True
)
def command(
    path: Path | None, labels: dict[str, str], name: str, work_item_id: str, form: str
) -> None:
    """Print one line: what is spent, what is left, and when the tightest budget resets.

    Inside a run it asks that run. Outside, it gives the balances of the labels that it is given.

    \b
    Example:
      fullsend-otel status --budgets budgets.yaml --label user=ann
    """
    if not path and (run_file := _run_file()):
        status = _of_the_run(run_file)
        line, fields = str(status), status._asdict()
    else:
        line, fields = _of_the_budgets(path, labels, name, work_item_id)
    click.echo(json.dumps(fields) if form == "json" else printable(line))


def _run_file() -> str:
    """Return the path of the file that leads to the run around this process, if there is one."""
    run_dir = os.environ.get("FULLSEND_RUN_DIR")
    in_run_dir = os.path.join(run_dir, ".parent.json") if run_dir else ""
    return os.environ.get("FULLSEND_OTEL_PARENT") or in_run_dir


def _of_the_run(run_file: str) -> Status:
    """Ask the nearest run. If it has no budget of its own, that of a run around it is given."""
    try:
        with open_private(Path(run_file), "r") as file:
            info = json.loads(file.read(_MAX_BYTES))
        status = _ask(info["address"])
        while not status.budget and info.get("booking") and (info := info.get("outer")):
            outer = _ask(info["address"])._asdict()
            of_budget = "budget", "account", "budget_usd", "budget_left_usd", "resets_at", "resets"
            status = status._replace(
                warning=status.warning or outer["warning"], **{key: outer[key] for key in of_budget}
            )
    except (OSError, EOFError, ValueError, KeyError, TypeError):
        click.echo("fullsend-otel: error: the run has ended, or does not answer", err=True)
        raise SystemExit(1) from None
    return status


def _ask(address: str) -> Status:
    if os.name != "posix":  # The address is a named pipe.
        from multiprocessing.connection import Client

        with Client(address) as pipe:
            pipe.send_bytes(QUESTION)
            return Status(**json.loads(pipe.recv_bytes(_MAX_BYTES)))
    # A message of `multiprocessing.connection`, which is slow to import, starts with its length.
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_ANSWER_SECONDS)
        connection.connect(address)
        connection.sendall(len(QUESTION).to_bytes(4) + QUESTION)
        with connection.makefile("rb") as answer:
            length = min(int.from_bytes(answer.read(4)), _MAX_BYTES)
            return Status(**json.loads(answer.read(length)))


def _of_the_budgets(
    path: Path | None, labels: dict[str, str], name: str, work_item: str
) -> tuple[str, dict[str, Any]]:
    """Return the line and the JSON fields for the accounts that these labels have."""
    from fullsend_otel._budgets.messages import budget_status
    from fullsend_otel._cli import budget_store
    from fullsend_otel._cli.commands.budgets import account_row
    from fullsend_otel._core.errors import ConfigError
    from fullsend_otel._core.shared_budget import NANO, Account, Balance, least_left

    if not (file := path or os.environ.get("FULLSEND_OTEL_BUDGETS")):
        raise click.UsageError("this is not inside a run, so give --budgets and your --label.")
    values = {**labels, "agent": name, "work_item": work_item}
    now = time.time()
    with budget_store.open_budgets(Path(file)) as shared:
        accounts = [
            Account.of(budget, {key: values[key] for key in budget.per}, now)
            for budget in shared.file.budgets
            if all(values.get(key) for key in budget.per)
        ]
        if not accounts:
            keys = sorted({key for budget in shared.file.budgets for key in budget.per})
            raise ConfigError(f"no budget is for these labels; {file} goes by {', '.join(keys)}")
        in_use = {balance.account.id: balance for balance in shared.balances(now)}
    balances = [in_use.get(each.id, Balance(each)).after_returns() for each in accounts]
    tightest = least_left(balances)
    status = budget_status(tightest)
    status = status._replace(spend_usd=tightest.spent / NANO, remaining_usd=status.budget_left_usd)
    parts = [
        (budget_status(each).budget_text or f"{each.account}: {each}")
        + (f" ({each.frozen})" if each.frozen else "")
        for each in balances
    ]
    return " | ".join(parts), {**status._asdict(), "budgets": list(map(account_row, balances))}
