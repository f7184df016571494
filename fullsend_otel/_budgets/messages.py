"""What a run says of its shared budgets, to people and on spans."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from fullsend_otel._core.shared_budget import NANO, Balance
from fullsend_otel._core.state import Scalar

NEW_STORE_IN_CI = (
    "this CI job starts a new, empty budget store. If its runner is thrown away afterwards, the "
    "shared budgets limit only this job; set FULLSEND_OTEL_STORE to a PostgreSQL database"
)


def refusal_text(balance: Balance) -> str:
    """Return the message that says why this account refuses a run."""
    if balance.frozen:
        return f"not started, because {balance.frozen}"
    cause = " while other runs hold their reservations" if balance.only_reserved else ""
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
    flag = f"--budgets {shlex.quote(str(path))}"
    commands = " && ".join(f"{balance.grant_command(wanted)} {flag}" for balance in balances)
    resets = all(balance.account.resets_at for balance in balances)
    waiting = "wait for the budget to reset, or " if resets else ""
    return f"{waiting}have the budget's owner raise it: {commands}"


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
    named = {f"shared_budget.{key}": value for key, value in figures.items()}
    return {"shared_budget": account.budget.name, **named}
