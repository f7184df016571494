"""`fullsend-otel freeze`: freezes a shared budget or one of its accounts, or lifts the freeze."""

from __future__ import annotations

from pathlib import Path

import click
from msgspec.structs import replace

from fullsend_otel._cli import budget_store
from fullsend_otel._cli.messages import require_a_person
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.shared_budget import Account
from fullsend_otel._core.stop import StopRequest
from fullsend_otel._log import log


@click.command("freeze")
@click.argument("name", metavar="BUDGET")
@click.argument("pairs", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--lift", is_flag=True, help="End the freeze.")
@budget_store.signed_reason
@budget_store.budgets_file()
def command(name: str, pairs: tuple[str, ...], lift: bool, signed: StopRequest, path: Path) -> None:
    """Stop the runs of a shared budget, and refuse new ones until --lift.

    For one account, give a KEY=VALUE for each key in the budget's `per`, as in
    `freeze monthly team=platform --reason 'Runaway job'`.

    \b
    Example:
      fullsend-otel freeze all --reason 'Runaway job' --budgets budgets.yaml
      fullsend-otel freeze all --lift --reason 'The job is fixed' --budgets budgets.yaml
    """
    with budget_store.open_budgets(path) as shared:
        require_a_person("freeze")
        budget = budget_store.named_budget(shared, name)
        now = signed.given_at.timestamp()
        scope = budget_store.scope_of(budget, pairs) if pairs else {}
        frozen = str(Account.of(budget, scope, now))
        had_freeze = False
        if lift:
            had_freeze = shared.lift(budget, scope, signed)
        else:
            shared.freeze(budget, scope, replace(signed, frozen=frozen))
        balances = [
            each
            for each in shared.balances(now)
            if each.account.budget.name == name and scope.items() <= each.account.scope.items()
        ]
        in_force = "; ".join(dict.fromkeys(str(each.frozen) for each in balances if each.frozen))
        if lift and not had_freeze:
            others = f", but {in_force}" if in_force else ""
            raise ConfigError(f"{frozen} has no freeze of its own{others}")
    if lift and in_force:
        log.warning(f"another freeze still stands: {in_force}")
    if scope and not lift and not any(each.runs for each in balances):
        log.warning(f"no run has used {frozen} in this window; check its spelling")
    state = "no longer frozen" if lift else "frozen: its runs stop within 10 s, and none starts"
    budget_store.say(f"{frozen} is {state}")
