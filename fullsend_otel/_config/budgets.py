"""Reads a shared budgets file. Unlike in a harness, an unknown key is an error."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fullsend_otel._config import document
from fullsend_otel._config.document import Field
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.shared_budget import MAX_USD, WINDOWS, Budget, nanos
from fullsend_otel._log import log

_KEYS = ("store", "budgets", "if_unreachable", "default_run_usd", "lease_seconds")
_BUDGET_KEYS = ("name", "per", "window", "max_cost_usd", "max_runs")
_DEFAULT_LEASE_SECONDS = 120


@dataclass(frozen=True)
class BudgetsFile:
    path: Path
    budgets: list[Budget]
    # Empty for the default store.
    store: str = field(repr=False)
    store_origin: str
    # Where a relative SQLite path starts.
    store_base: Path
    run_if_unreachable: bool
    # What a run with no cap of its own reserves.
    default_run_nanos: int
    lease_seconds: float

    def scopes(self, name: str, work_item: str, labels: Mapping[str, str]) -> list[dict[str, str]]:
        """For each budget, a run's values of its `per` keys."""
        values = {**labels, "agent": name, "work_item": "" if work_item == "unknown" else work_item}
        for budget in self.budgets:
            for key in budget.per:
                if not values.get(key):
                    flag = "--work-item-id" if key == "work_item" else f"--label {key}=VALUE"
                    raise ConfigError(
                        f"{self.path}: budget {budget.name} is per {key}, which this run lacks; "
                        f"give it with {flag}"
                    )
        return [{key: values[key] for key in budget.per} for budget in self.budgets]


def load_budgets(path: Path) -> BudgetsFile:
    fields = document.load(path)
    fields.only(_KEYS)
    budgets = [_budget(entry) for entry in fields["budgets"].items()]
    if not budgets:
        fields["budgets"].fail("must list at least one budget")
    if len({budget.name for budget in budgets}) < len(budgets):
        fields["budgets"].fail("has two budgets of one name")
    smallest = min((budget.max_nanos for budget in budgets if budget.max_nanos), default=0)
    default, lease = fields["default_run_usd"], fields["lease_seconds"]
    if default and not _money(default):
        default.fail("must be above 0")
    if lease and not 1 <= lease.amount() <= 86400:
        lease.fail("must be from 1 to 86400")
    store, origin, base = _store(fields, path)
    return BudgetsFile(
        path.absolute(),
        budgets,
        store,
        origin,
        base,
        fields["if_unreachable"].choice("refuse", "run") == "run",
        _money(default) if default else -(-smallest // 10),
        lease.amount() if lease else _DEFAULT_LEASE_SECONDS,
    )


def _store(fields: Field, path: Path) -> tuple[str, str, Path]:
    """Its URL, the name of the place that gave it, and the base of a relative path."""
    store, origin, base = fields["store"].text(), f"{path}: store", path.absolute().parent
    if from_environment := os.environ.get("FULLSEND_OTEL_STORE"):
        store, origin, base = from_environment, "FULLSEND_OTEL_STORE", Path()
    if relative := re.fullmatch(r"sqlite:///([^/~][^/]*)(/.*)?", store.strip()):
        top_folder = (
            relative[2] and relative[1] not in (".", "..") and os.path.isdir(f"/{relative[1]}")
        )
        if from_environment or top_folder:
            log.warning(
                f"{origin} is a relative path, so runs in other folders have other budgets; "
                "an absolute one has four slashes, as in sqlite:////var/budgets.sqlite"
            )
    return store, origin, base


def _budget(entry: Field) -> Budget:
    entry.only(_BUDGET_KEYS)
    cost, runs = entry["max_cost_usd"], entry["max_runs"]
    if not entry["name"].text():
        entry["name"].fail("is missing")
    for limit in {"max_cost_usd", "max_runs"} & entry.entries().keys():
        if not entry[limit]:
            entry[limit].fail("is empty; give a number, or 0 for unlimited")
    if not (cost or runs):
        entry.fail("needs max_cost_usd or max_runs")
    if runs and not runs.amount().is_integer():
        runs.fail("must be a whole number")
    per = tuple(key.text() for key in entry["per"].items())
    if not all(per):
        entry["per"].fail("has an empty name")
    if "work-item" in per:
        entry["per"].fail("has work-item; did you mean work_item?")
    return Budget(
        entry["name"].text(),
        per,
        entry["window"].choice(*WINDOWS),
        _money(cost) if cost else 0,
        int(min(runs.amount(), 2**53)) if runs else 0,
    )


def _money(field: Field) -> int:
    usd = field.amount()
    if usd and not 1e-6 <= usd <= MAX_USD:
        field.fail(f"must be from 0.000001 to {MAX_USD}")
    return nanos(usd)
