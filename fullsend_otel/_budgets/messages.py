"""What a run says of its shared budgets, to people and on spans."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from fullsend_otel._core.run_events import RunEvent
from fullsend_otel._core.shared_budget import NANO, Balance, local_time
from fullsend_otel._core.state import Scalar
from fullsend_otel._core.status import Status
from fullsend_otel._core.text import dollars, iso_time

NEW_STORE_IN_CI = (
    "this CI job starts a new, empty budget store. If its runner is thrown away afterwards, the "
    "shared budgets limit only this job; set FULLSEND_OTEL_STORE to a PostgreSQL database"
)


def refusal_text(balance: Balance) -> str:
    """Return the message that says why this account refuses a run."""
    if balance.frozen:
        return f"not started, because {balance.frozen}"
    cause = ", as other runs have reserved it" if balance.only_reserved else ""
    return f"shared budget {balance.account} has nothing left{cause}: {balance}"


def budget_advice(balances: Sequence[Balance], wanted: int, path: Path) -> str:
    """Return what to do about a run that these accounts refused, or gave less than it `wanted`."""
    first = balances[0]
    if first.frozen:
        return f"ask {first.frozen.person} whether the freeze can be lifted"
    if first.reserved and not replace(first, reserved=0).exhausted:
        retry = "run again when the other runs have ended"
        if first.exhausted:
            return f"{retry}, or let runs wait longer with wait_seconds in {path}"
        return retry
    commands = " && ".join(grant_command(balance, wanted, path) for balance in balances)
    resets = all(balance.account.resets_at for balance in balances)
    waiting = "wait for the budget to reset, or " if resets else ""
    return f"{waiting}have the budget's owner raise it: {commands}"


def grant_command(balance: Balance, wanted: int, path: Path) -> str:
    """Return the command that raises an account of this file until `wanted` is left."""
    return f"{balance.grant_command(wanted)} --budgets {shlex.quote(str(path))}"


def spent_budget_text(balance: Balance, command: str) -> str:
    """Tell a person at a terminal that this account has refused a request, and how to go on."""
    account = balance.account
    spent = f"{dollars(balance.spent / NANO)} of {dollars((balance.max_nanos or 0) / NANO)}"
    taken = balance.reserved + balance.kept
    others = f" and {dollars(taken / NANO)} is reserved" if taken else ""
    resets = budget_status(balance).resets
    when = f"It resets at {resets}" if resets else "It never resets"
    return (
        f"shared budget {account} has too little left: {spent} is spent{others}. {when}. "
        f"This session goes on once the budget's owner has run: {command}"
    )


def budget_status(balance: Balance) -> Status:
    """Return a status that has only the figures of this account."""
    account = balance.account
    status = Status(budget=account.budget.name, account=str(account))
    if resets_at := account.resets_at:
        zone = account.budget.zone
        stamp = iso_time(resets_at, zone)
        status = status._replace(resets_at=stamp, resets=local_time(resets_at, zone))
    if balance.max_nanos is not None:
        left_usd = (balance.left or 0) / NANO
        status = status._replace(budget_usd=balance.max_nanos / NANO, budget_left_usd=left_usd)
    if balance.near_limit:
        status = status._replace(warning=f"{balance.used_share:.0%} of the budget is used")
    return status


def warnings_of(balance: Balance, reservation_id: str) -> list[RunEvent]:
    """Return the warnings about an account that are this run's to give."""
    account, forecast = balance.account, balance.forecast
    texts = {}
    if balance.warned_by == reservation_id:
        texts["shared_budget_warning"] = f"is {balance.used_share:.0%} used"
    if balance.forecast_told_by == reservation_id and forecast and forecast.runs_out_at:
        texts["shared_budget_will_run_out"] = (
            f"is on course to run out at {local_time(forecast.runs_out_at, account.budget.zone)}, "
            f"and would need {dollars(forecast.usd)} for this {account.budget.window}"
        )
    return [
        RunEvent(
            name,
            f"shared budget {account} {text}: {balance}",
            account_attributes(balance, reservation_id),
        )
        for name, text in texts.items()
    ]


def account_attributes(balance: Balance, reservation_id: str) -> dict[str, Scalar]:
    """Return how full the account is, as attributes for a span or an event."""
    account = balance.account
    figures: dict[str, Scalar] = {
        "account_id": account.id,
        "per": ", ".join(account.pairs),
        "spent_usd": balance.spent / NANO,
        "max_cost_usd": (balance.max_nanos or 0) / NANO,
        "runs": balance.runs,
        "max_runs": balance.max_runs or 0,
        "used_share": balance.used_share,
        "resets_at": int(account.resets_at.timestamp()) if account.resets_at else 0,
        "warning": balance.warned_by == reservation_id,
    }
    if forecast := balance.forecast:
        figures["forecast_usd"] = forecast.usd
        figures["runs_out_at"] = (
            int(forecast.runs_out_at.timestamp()) if forecast.runs_out_at else 0
        )
        figures["forecast_warning"] = balance.forecast_told_by == reservation_id
    named = {f"shared_budget.{key}": value for key, value in figures.items()}
    return {"shared_budget": account.budget.name, **named}
