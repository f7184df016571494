"""Reads a shared budgets file. Unlike in a harness, an unknown key is an error."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from functools import lru_cache
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from fullsend_otel._config import document
from fullsend_otel._config.document import Field
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.shared_budget import MAX_USD, WINDOWS, Budget, Override, nanos
from fullsend_otel._log import log

_KEYS = (
    *("store", "budgets", "timezone", "reserve", "if_unreachable", "if_cost_unknown"),
    *("default_run_usd", "lease_seconds", "wait_seconds"),
)
_LIMIT_KEYS = ("max_cost_usd", "max_runs", "warn_at")
_BUDGET_KEYS = ("name", "per", "window", "optional", "overrides", *_LIMIT_KEYS)
_DEFAULT_LEASE_SECONDS = 120
_DAY_SECONDS = 86400


@dataclass(frozen=True)
class BudgetsFile:
    """The checked contents of a shared budgets file."""

    path: Path
    budgets: list[Budget]
    # Empty for the default store.
    store: str = field(repr=False)
    # The setting that gave the store, for messages.
    store_origin: str
    # Where a relative SQLite path starts.
    store_base: Path
    run_if_unreachable: bool
    # What a run with no cap of its own reserves, or zero if the file does not say.
    default_run_nanos: int
    lease_seconds: float
    wait_seconds: float
    # Every run reserves its whole cap before it starts, even one that could draw as it goes.
    reserves_cap: bool = False
    timezone: tzinfo = UTC

    def scopes(
        self, name: str, work_item: str, labels: Mapping[str, str]
    ) -> list[tuple[Budget, dict[str, str]]]:
        """Return each budget that a run is under, with the run's values of its `per` keys.

        Raises `ConfigError` if the run lacks a key of a budget that is not optional.
        """
        values = {**labels, "agent": name, "work_item": "" if work_item == "unknown" else work_item}
        found = []
        for budget in self.budgets:
            lacking = next((key for key in budget.per if not values.get(key)), None)
            if lacking is None:
                found.append((budget, {key: values[key] for key in budget.per}))
            elif not budget.optional:
                flag = "--work-item-id" if lacking == "work_item" else f"--label {lacking}=VALUE"
                raise ConfigError(
                    f"{self.path}: budget {budget.name} is per {lacking}, which this run lacks; "
                    f"give it with {flag}, or set optional: true on the budget"
                )
        return found


def load_budgets(path: Path) -> BudgetsFile:
    """Read and check a shared budgets file. Raises `ConfigError` if it is not valid."""
    store = os.environ.get("FULLSEND_OTEL_STORE", "")
    return _parse(document.read_bytes(path), path, path.absolute(), store)


# A service reads the same file for each of its runs.
@lru_cache(maxsize=16)
def _parse(content: bytes, path: Path, absolute: Path, store_variable: str) -> BudgetsFile:
    fields = document.parse(content, str(path))
    _check_keys(fields, _KEYS)
    if_cost_unknown = _word(fields["if_cost_unknown"], "release", "keep")
    timezone = _timezone(fields["timezone"])
    budgets = [_budget(entry, if_cost_unknown, timezone) for entry in fields["budgets"].items()]
    if not budgets:
        fields["budgets"].fail("must list at least one budget")
    if len({budget.name for budget in budgets}) < len(budgets):
        fields["budgets"].fail("has two budgets of one name")
    default, lease, wait = (fields[k] for k in ("default_run_usd", "lease_seconds", "wait_seconds"))
    if default and not _money(default):
        default.fail("must be above 0")
    if lease and not 1 <= lease.amount_quoted_or_not() <= _DAY_SECONDS:
        lease.fail(f"must be from 1 to {_DAY_SECONDS}")
    if wait and wait.amount_quoted_or_not() > _DAY_SECONDS:
        wait.fail(f"must be at most {_DAY_SECONDS}")
    store, store_origin, store_base = _store(fields, path, store_variable)
    return BudgetsFile(
        path=absolute,
        budgets=budgets,
        store=store,
        store_origin=store_origin,
        store_base=store_base,
        run_if_unreachable=_word(fields["if_unreachable"], "refuse", "run") == "run",
        default_run_nanos=_money(default) if default else 0,
        lease_seconds=lease.amount_quoted_or_not() if lease else _DEFAULT_LEASE_SECONDS,
        wait_seconds=wait.amount_quoted_or_not() if wait else 0,
        reserves_cap=_word(fields["reserve"], "cap") == "cap",
        timezone=budgets[0].zone,
    )


def _word(field: Field, *choices: str) -> str:
    """Return which of the `choices` the field is, in upper or lower case, or "" if it is absent."""
    word = field.text().strip().lower()
    return word if word in choices else field.choice(*choices)


def _timezone(field: Field) -> str:
    """Return the IANA name that the field gives, or "" for UTC."""
    name = field.text()
    if name in ("", "UTC"):
        return ""
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        field.fail(f"must be an IANA name such as Europe/Berlin, not {name[:40]!r}")
    return name


def _check_keys(entry: Field, known: Collection[str]) -> None:
    """Refuse an unknown key or an empty limit, and warn of any other empty value.

    A value is often empty because a template lacked a variable.
    """
    entry.only(known)
    for key, value in entry.entries().items():
        if not value and key in ("max_cost_usd", "max_runs"):
            value.fail("is empty; give a number, or unlimited")
        if not value:
            log.warning(f"{value.source}: {value.name} is empty, so it is read as absent")


def _store(fields: Field, path: Path, from_environment: str) -> tuple[str, str, Path]:
    """Return the store's URL, the name of the setting that gave it, and a relative path's base."""
    store = fields["store"].text()
    origin = f"{path}: store"
    base = path.absolute().parent
    if from_environment:
        store = from_environment
        origin = "FULLSEND_OTEL_STORE"
        base = Path()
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


def _budget(entry: Field, if_cost_unknown: str, timezone: str) -> Budget:
    _check_keys(entry, _BUDGET_KEYS)
    if not entry["name"].text():
        entry["name"].fail("is missing")
    limits = _limits(entry)
    if not (entry["max_cost_usd"] or entry["max_runs"]):
        entry.fail("needs max_cost_usd or max_runs")
    per = tuple(key.text() for key in entry["per"].items())
    if not all(per):
        entry["per"].fail("has an empty name")
    if "work-item" in per:
        entry["per"].fail("has work-item; did you mean work_item?")
    optional = _word(entry["optional"], "true", "false") == "true"
    if entry["overrides"].items() and not per:
        entry["overrides"].fail("needs per, which names the keys that an override gives values for")
    overrides = tuple(_override(each, per) for each in entry["overrides"].items())
    if len({frozenset(each.scope.items()) for each in overrides}) < len(overrides):
        entry["overrides"].fail("has two entries for the same values")
    return Budget(
        name=entry["name"].text(),
        per=per,
        window=_word(entry["window"], *WINDOWS),
        optional=optional,
        if_cost_unknown=if_cost_unknown,
        overrides=overrides,
        timezone=timezone,
        **limits,
    )


def _override(entry: Field, per: tuple[str, ...]) -> Override:
    _check_keys(entry, (*per, *_LIMIT_KEYS))
    scope = {key: entry[key].text() for key in per if key in entry.entries()}
    if not (scope and all(scope.values())):
        entry.fail(f"needs a value for {' or '.join(per)}")
    if not (limits := _limits(entry)):
        entry.fail(f"needs one of {', '.join(_LIMIT_KEYS)}")
    return Override(scope, limits)


def _limits(entry: Field) -> dict[str, Any]:
    """Return the fields of `Budget` that a budget or an override sets."""
    limits: dict[str, Any] = {}
    for key, name, read in (
        ("max_cost_usd", "max_nanos", _money),
        ("max_runs", "max_runs", _count),
    ):
        if limit := entry[key]:
            limits[name] = None if limit.text().lower() == "unlimited" else read(limit)
    if share := entry["warn_at"]:
        if not 0 < share.amount_quoted_or_not() <= 1:
            share.fail("is a share of the budget, above 0 and at most 1")
        limits["warn_at"] = share.amount_quoted_or_not()
    return limits


def _count(field: Field) -> int:
    if not field.amount_quoted_or_not().is_integer():
        field.fail("must be a whole number")
    return int(min(field.amount_quoted_or_not(), 2**53))


def _money(field: Field) -> int:
    """Return a field's dollars as nanodollars."""
    usd = field.amount_quoted_or_not()
    if usd and not 1e-6 <= usd <= MAX_USD:
        field.fail(f"must be from 0.000001 to {MAX_USD}")
    return nanos(usd)
