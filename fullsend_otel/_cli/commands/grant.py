"""`fullsend-otel grant`: adds dollars or runs to one account of a shared budget."""

from __future__ import annotations

from pathlib import Path

import click

from fullsend_otel._cli import budget_store, flags
from fullsend_otel._cli.messages import require_a_person
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.shared_budget import MAX_USD, Account, Grant, nanos
from fullsend_otel._core.stop import StopRequest
from fullsend_otel._log import log


@click.command("grant")
@click.argument("name", metavar="BUDGET")
@click.argument("pairs", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--usd", type=flags.POSITIVE, help="Dollars to add to max_cost_usd.")
@click.option("--runs", type=click.IntRange(1, 10**9), help="Runs to add to max_runs.")
@budget_store.signed_reason
@budget_store.budgets_file()
def command(
    name: str,
    pairs: tuple[str, ...],
    usd: float | None,
    runs: int | None,
    signed: StopRequest,
    path: Path,
) -> None:
    """Raise one account of a shared budget until its window ends.

    Give a KEY=VALUE for each key in the budget's `per`, as in
    `grant monthly team=platform --usd 200 --reason 'Release week'`.

    \b
    Example:
      fullsend-otel grant all --runs 20 --reason 'Release week' --budgets budgets.yaml
    """
    with budget_store.open_budgets(path) as shared:
        require_a_person("grant")
        budget = budget_store.named_budget(shared, name)
        now = signed.given_at
        account = Account.of(budget, budget_store.scope_of(budget, pairs), now.timestamp())
        if not (usd or runs):
            raise ConfigError("give --usd, --runs or both")
        if usd and not 1e-6 <= usd <= MAX_USD:
            raise ConfigError(f"--usd must be from 0.000001 to {MAX_USD}")
        if usd and account.budget.max_nanos is None:
            raise ConfigError(f"{account} has no max_cost_usd to raise")
        if runs and account.budget.max_runs is None:
            raise ConfigError(f"{account} has no max_runs to raise")
        grant = Grant(
            nanos=nanos(usd or 0),
            runs=runs or 0,
            granted_by=signed.person,
            granted_at=now,
            reason=signed.reason,
        )
        balance = shared.grant(account, grant)
    if account.scope and not balance.runs:
        log.warning(f"no run has used {account} in this window; check its spelling")
    if balance.frozen:
        log.warning(f"no run starts yet, because {balance.frozen}")
    budget_store.say(f"{account} is raised: {balance}")
