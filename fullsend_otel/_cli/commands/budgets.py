"""`fullsend-otel budgets`: shows the balance of each account of the shared budgets."""

from __future__ import annotations

import json
import time
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Any

import click

from fullsend_otel._cli import budget_store
from fullsend_otel._core.shared_budget import NANO, Balance
from fullsend_otel._core.text import dollars, iso_time, plural, spend_text


@click.command("budgets")
@budget_store.budgets_file()
@click.option(
    "--at",
    metavar="WHEN",
    type=click.DateTime(["%Y-%m", "%Y-%m-%d", "%Y-%m-%dT%H:%M"]),
    help="Show the windows of this local time, such as 2026-03, 2026-03-14 or 2026-03-14T09:00.",
)
@budget_store.table_or_json
def command(path: Path, at: datetime | None, form: str) -> None:
    """Show what is spent, reserved and left of the shared budgets, and their forecasts.

    \b
    Example:
      fullsend-otel budgets --budgets budgets.yaml
    """
    with budget_store.open_budgets(path) as shared:
        zone = shared.file.timezone
        moment = at.replace(tzinfo=zone).timestamp() if at else time.time()
        if not 0 <= moment <= time.time():
            raise click.BadParameter("it must be in the past, and after 1970.", param_hint="--at")
        rows = [account_row(balance) for balance in shared.balances(moment)]
    if form == "json":
        click.echo(json.dumps({"budgets": rows}, indent=2))
    else:
        _print_table(rows, zone)


def account_row(balance: Balance) -> dict[str, Any]:
    """Return one account's balance as `--format json` prints it, with money in dollars."""
    account = balance.account
    budget = account.budget
    frozen = None
    if freeze := balance.frozen:
        frozen = {
            "by": freeze.person,
            "at": iso_time(freeze.given_at, budget.zone),
            "reason": freeze.reason,
            "covers": freeze.frozen,
        }
    forecast_usd, runs_out_at = balance.forecast or (None, None)
    return {
        "name": budget.name,
        "per": account.scope,
        "window": budget.window or None,
        "max_cost_usd": None if balance.max_nanos is None else balance.max_nanos / NANO,
        "spent_usd": balance.spent / NANO,
        "carried_usd": balance.carried / NANO,
        "reserved_usd": (balance.reserved + balance.kept) / NANO,
        "kept_usd": balance.kept / NANO,
        "unconfirmed_usd": balance.unconfirmed / NANO,
        "left_usd": None if balance.left is None else balance.left / NANO,
        "max_runs": balance.max_runs,
        "runs": balance.runs,
        "unknown_cost_runs": balance.unknown_cost_runs,
        "used_share": balance.used_share,
        "resets_at": iso_time(account.resets_at, budget.zone) if account.resets_at else None,
        "forecast_usd": None if forecast_usd is None else round(forecast_usd, 9),
        "runs_out_at": iso_time(runs_out_at, budget.zone) if runs_out_at else None,
        "frozen": frozen,
        "grants": [
            {
                "usd": grant.nanos / NANO,
                "runs": grant.runs,
                "by": grant.granted_by,
                "at": iso_time(grant.granted_at, budget.zone),
                "reason": grant.reason,
            }
            for grant in balance.grants
        ],
    }


def _print_table(rows: list[dict[str, Any]], zone: tzinfo) -> None:
    columns = ["Budget", "Per", "Limit", "Spent", "Reserved", "Left", "Runs", f"Resets ({zone})"]
    if has_forecasts := any(row["forecast_usd"] is not None for row in rows):
        columns.append("Forecast")
    table, notes = [], []
    for row in rows:
        scope = ", ".join(f"{key}={value}" for key, value in row["per"].items())
        account = f"{row['name']} ({scope})" if scope else row["name"]
        if freeze := row["frozen"]:
            notes.append(
                f"{freeze['covers']} is frozen by {freeze['by']} since {_minute(freeze['at'])} "
                f"{zone}: {freeze['reason']}"
            )
        for grant in row["grants"]:
            added = []
            if grant["usd"]:
                added.append(dollars(grant["usd"]))
            if grant["runs"]:
                added.append(plural(grant["runs"], "run"))
            notes.append(
                f"{account}: {grant['by']} granted {' and '.join(added)} on "
                f"{_minute(grant['at'])} {zone}: {grant['reason']}"
            )
        if row["kept_usd"]:
            note = f"{account}: {dollars(row['kept_usd'])} stays reserved for runs of unknown cost"
            if usd := row["unconfirmed_usd"]:
                note += f", of which {dollars(usd)} is unconfirmed"
            notes.append(note)
        if row["runs_out_at"] and row["spent_usd"] + row["kept_usd"] < row["max_cost_usd"]:
            notes.append(
                f"{account} is on course to run out at {_minute(row['runs_out_at'])} {zone}"
            )
        left = "-" if row["left_usd"] is None else dollars(row["left_usd"])
        cells = (
            row["name"],
            scope or "-",
            "-" if row["max_cost_usd"] is None else dollars(row["max_cost_usd"]),
            spend_text(row["spent_usd"], "unknown" if row["unknown_cost_runs"] else "reported"),
            dollars(row["reserved_usd"]),
            "frozen" if freeze else left,
            f"{row['runs']}" + ("" if row["max_runs"] is None else f" of {row['max_runs']}"),
            _minute(row["resets_at"]) if row["resets_at"] else "never",
        )
        table.append(list(cells))
        if has_forecasts:
            table[-1].append("-" if row["forecast_usd"] is None else dollars(row["forecast_usd"]))
    budget_store.print_table(columns, table)
    if notes:
        budget_store.say("", *dict.fromkeys(notes))


def _minute(timestamp: str) -> str:
    return timestamp[:16].replace("T", " ")
