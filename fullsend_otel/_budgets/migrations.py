"""Creates a store, or brings it up to date, in numbered steps. Never change a released step."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from fullsend_otel._budgets.database import KEPT, LAPSED, RELEASED, StoreError, execute_many, text
from fullsend_otel._budgets.history import history_id
from fullsend_otel._config.prices import provider_of
from fullsend_otel._core.forecast import HISTORY_DAYS
from fullsend_otel._core.shared_budget import NANO, WINDOWS, Budget
from fullsend_otel._stores.run_record import timestamp

_MIGRATION_LOCK = 0x66756C6C
_BEFORE_ANY_STORE = datetime(2025, 1, 1, tzinfo=UTC).timestamp()


def migrate(db: sa.Connection) -> None:
    """Apply the steps that the store lacks, or raise `StoreError` if it is newer than they are."""
    if is_up_to_date(db):
        return
    if db.dialect.name == "postgresql":  # A whole fleet may start at once.
        # A step may work on its rows for a long time between two statements.
        db.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '15min'")
        db.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    if (version := _version(db)) > len(_STEPS):
        raise StoreError("it was written by a newer fullsend-otel; upgrade this one")
    for step in _STEPS[version:]:
        step(db)
    _run(db, f"UPDATE fullsend_schema SET version = {len(_STEPS)}")


def is_up_to_date(db: sa.Connection) -> bool:
    """Return whether the store has had all the steps, and no later one."""
    return _version(db) == len(_STEPS)


def _version(db: sa.Connection) -> int:
    if db.dialect.name == "postgresql":  # SQLAlchemy's own query is slow on a new connection.
        has_table = """
            SELECT count(*) FROM pg_class
            WHERE relname = 'fullsend_schema' AND pg_table_is_visible(oid)"""
    else:
        has_table = "SELECT count(*) FROM sqlite_master WHERE name = 'fullsend_schema'"
    if not db.scalar(text(has_table)):
        return 0
    version: int = db.scalar(text("SELECT max(version) FROM fullsend_schema"))
    # Version 2 calls itself 1, and is known by this table.
    if version == 1 and sa.inspect(db).has_table("fullsend_revision"):
        return 2
    return version


def _run(db: sa.Connection, statements: str, **values: object) -> None:
    for statement in statements.split(";"):
        db.execute(sa.text(statement), values)


def _1_accounts(db: sa.Connection) -> None:
    _run(
        db,
        """
        CREATE TABLE fullsend_schema (version INTEGER PRIMARY KEY);
        INSERT INTO fullsend_schema VALUES (1);
        CREATE TABLE fullsend_accounts (
            id VARCHAR(32) PRIMARY KEY, period VARCHAR(32), budget TEXT, scope TEXT,
            spent_nanos BIGINT, runs BIGINT, unknown_cost_runs BIGINT);
        CREATE INDEX ix_fullsend_accounts_period ON fullsend_accounts (period);
        CREATE TABLE fullsend_holds (
            run_id VARCHAR(64), account_id VARCHAR(32), granted_nanos BIGINT, booked_nanos BIGINT,
            unknown_cost INTEGER DEFAULT 0, lease_until BIGINT, PRIMARY KEY (run_id, account_id));
        CREATE INDEX fullsend_holds_by_lease ON fullsend_holds (account_id, lease_until)""",
    )


def _2_grants_and_summaries(db: sa.Connection) -> None:
    # Models and labels have no key, because PostgreSQL cannot index a long name.
    _run(
        db,
        """
        CREATE TABLE fullsend_revision (revision INTEGER);
        CREATE TABLE fullsend_account_details (
            account_id VARCHAR(32) PRIMARY KEY, earlier_id VARCHAR(32), warned_by VARCHAR(64));
        CREATE TABLE fullsend_unstarted (run_id VARCHAR(64) PRIMARY KEY);
        CREATE TABLE fullsend_grants (
            id VARCHAR(32) PRIMARY KEY, account_id VARCHAR(32), nanos BIGINT, runs BIGINT,
            granted_at BIGINT, granted_by TEXT, reason TEXT);
        CREATE INDEX ix_fullsend_grants_account_id ON fullsend_grants (account_id);
        CREATE TABLE fullsend_run_summaries (
            lease_until BIGINT, run_id TEXT PRIMARY KEY, started_at TEXT, agent TEXT,
            work_item_id TEXT, outcome TEXT, stop_reason TEXT, outer_run_id TEXT,
            iterations BIGINT, over_budget BIGINT, needs_attention BIGINT,
            reported_usd DOUBLE PRECISION, estimated_usd DOUBLE PRECISION, unknown_cost BIGINT,
            input_tokens DOUBLE PRECISION, cache_read_tokens DOUBLE PRECISION, summary TEXT);
        CREATE INDEX fullsend_run_summaries_by_start ON fullsend_run_summaries (started_at);
        CREATE TABLE fullsend_run_models (
            run_id TEXT, model TEXT, reported_usd DOUBLE PRECISION, estimated_usd DOUBLE PRECISION,
            unknown_cost BIGINT, input_tokens DOUBLE PRECISION, cache_read_tokens DOUBLE PRECISION);
        CREATE INDEX fullsend_run_models_by_run ON fullsend_run_models (run_id);
        CREATE TABLE fullsend_run_labels (run_id TEXT, label TEXT, value TEXT);
        CREATE INDEX fullsend_run_labels_by_run ON fullsend_run_labels (run_id)""",
    )


def _runs_view(db: sa.Connection, later_columns: str = "") -> str:
    is_sqlite = db.dialect.name == "sqlite"
    now = "strftime('%s', 'now')" if is_sqlite else "date_part('epoch', now())"
    killed = f"outcome = 'running' AND lease_until < {now} * 1000"
    # PostgreSQL adds a column to a view in place, so its grants and the views on it stay.
    create = "DROP VIEW IF EXISTS fullsend_runs; CREATE" if is_sqlite else "CREATE OR REPLACE"
    return f"""
        {create} VIEW fullsend_runs AS SELECT run_id, started_at, agent, work_item_id,
            CASE WHEN {killed} THEN 'failed' ELSE outcome END AS outcome,
            CASE WHEN {killed} THEN 'killed' ELSE stop_reason END AS stop_reason,
            outer_run_id, iterations, over_budget,
            CASE WHEN {killed} THEN 1 ELSE needs_attention END AS needs_attention,
            reported_usd, estimated_usd, unknown_cost, input_tokens, cache_read_tokens, summary,
            reported_usd + estimated_usd AS spend_usd, unconfirmed_usd{later_columns}
            FROM fullsend_run_summaries"""


def _3_unconfirmed_money(db: sa.Connection) -> None:
    """Add unconfirmed money, and merge the tables that only mixed releases needed apart."""
    _run(
        db,
        f"""
        ALTER TABLE fullsend_accounts ADD warned_by VARCHAR(64);
        ALTER TABLE fullsend_accounts ADD carried_nanos BIGINT DEFAULT 0;
        ALTER TABLE fullsend_accounts ADD carries_over INTEGER DEFAULT 0;
        ALTER TABLE fullsend_holds ADD unconfirmed_nanos BIGINT DEFAULT 0;
        ALTER TABLE fullsend_holds ADD keeps_all INTEGER DEFAULT 0;
        ALTER TABLE fullsend_run_summaries ADD unconfirmed_usd DOUBLE PRECISION DEFAULT 0;
        ALTER TABLE fullsend_run_models ADD unconfirmed_usd DOUBLE PRECISION DEFAULT 0;
        UPDATE fullsend_holds SET keeps_all = 1 WHERE lease_until = {KEPT};
        UPDATE fullsend_accounts SET warned_by = d.warned_by
            FROM fullsend_account_details d WHERE d.account_id = id;
        {_runs_view(db)}""",
    )
    _summarise_booked_runs(db)
    scopes = db.execute(sa.text("SELECT id, scope FROM fullsend_accounts")).all()
    bare = [key for key, scope in scopes if "#" not in json.loads(scope).get("work_item", "#")]
    if bare:
        marking = "UPDATE fullsend_accounts SET carries_over = 1 WHERE id = :id"
        db.execute(sa.text(marking), [{"id": key} for key in bare])
    linked = "SELECT account_id, id FROM fullsend_account_details JOIN fullsend_accounts"
    for account_id, bare_id in db.execute(sa.text(f"{linked} ON id = earlier_id")).all():
        carry_over(db, account_id, bare_id)
    _run(db, "DROP TABLE fullsend_account_details; DROP TABLE fullsend_revision")


def _4_stops_and_freezes(db: sa.Connection) -> None:
    _run(
        db,
        """
        CREATE TABLE fullsend_orders (
            id VARCHAR(32) PRIMARY KEY, target VARCHAR(64), scope TEXT, frozen TEXT,
            person TEXT, given_at BIGINT, reason TEXT,
            lifted_by TEXT, lifted_at BIGINT, lifted_reason TEXT);
        CREATE INDEX fullsend_orders_by_target ON fullsend_orders (target);
        CREATE INDEX fullsend_run_summaries_by_lease ON fullsend_run_summaries (lease_until)""",
    )


def _5_why_and_providers(db: sa.Connection) -> None:
    """Add the cost breakdown, the providers and the flags that reports sum.

    Earlier runs get what their summaries tell. Whole tables are updated at once, as there may be
    very many runs.
    """
    tokens = "output_tokens", "cache_write_tokens"
    counts = "verified", "stopped_by_budget", "cache_misses"
    kinds = "cache_miss", "input", "cache_read", "cache_write", "output", "reasoning", "fees"
    columns = dict.fromkeys(counts, "BIGINT")
    columns |= dict.fromkeys((*tokens, *(f"{kind}_usd" for kind in kinds)), "DOUBLE PRECISION")
    for name, kind in columns.items():
        _run(db, f"ALTER TABLE fullsend_run_summaries ADD {name} {kind} DEFAULT 0")
        if name in tokens:
            _run(db, f"ALTER TABLE fullsend_run_models ADD {name} {kind} DEFAULT 0")
    if db.dialect.name == "sqlite":
        models = "json_each(summary, '$.per_model_usage')"
        count = "coalesce(json_extract(value, '$.{}'), 0)".format
    else:  # PostgreSQL refuses JSON that holds a NUL.
        models = (
            r"json_each(CAST(replace(summary, '\u0000', '\ufffd') AS json) -> 'per_model_usage')"
        )
        count = "coalesce(CAST(value ->> '{}' AS DOUBLE PRECISION), 0)".format
    limits = "'max_cost_usd', 'shared_budget', 'max_tokens', 'max_turns', 'max_tool_calls'"
    _run(
        db,
        f"""
        ALTER TABLE fullsend_run_models ADD provider TEXT DEFAULT '';
        UPDATE fullsend_run_models AS m SET output_tokens = u.output, cache_write_tokens = u.written
            FROM (SELECT run_id, key, {count("output_tokens")} AS output,
                {count("cache_creation_input_tokens")} AS written
                FROM fullsend_run_summaries, {models}) AS u
            WHERE u.run_id = m.run_id AND u.key = m.model;
        UPDATE fullsend_run_summaries AS s SET output_tokens = m.output,
            cache_write_tokens = m.written,
            verified = CAST(outcome = 'complete' AND summary NOT LIKE :unchecked AS INTEGER)
            FROM (SELECT run_id, sum(output_tokens) AS output, sum(cache_write_tokens) AS written
                FROM fullsend_run_models GROUP BY 1) AS m
            WHERE m.run_id = s.run_id;
        UPDATE fullsend_run_summaries SET stopped_by_budget = 1, needs_attention = 1
            WHERE over_budget = 1 OR stop_reason IN ({limits});
        {_runs_view(db, "".join(f", {name}" for name in columns))}""",
        unchecked='%, and nothing checked its work"%',
    )
    for model in db.scalars(sa.text("SELECT DISTINCT model FROM fullsend_run_models")).all():
        naming = "UPDATE fullsend_run_models SET provider = :provider WHERE model = :model"
        _run(db, naming, provider=provider_of(model), model=model)


def _6_draws_and_time_zones(db: sa.Connection) -> None:
    _run(
        db,
        """
        ALTER TABLE fullsend_holds ADD returnable_nanos BIGINT DEFAULT 0;
        ALTER TABLE fullsend_accounts ADD timezone TEXT DEFAULT ''""",
    )


def _7_plans(db: sa.Connection) -> None:
    """Add the part of the spend that a subscription pays for. Earlier runs count as billed."""
    later_columns = """, verified, stopped_by_budget, cache_misses, output_tokens,
        cache_write_tokens, cache_miss_usd, input_usd, cache_read_usd, cache_write_usd, output_usd,
        reasoning_usd, fees_usd, plan_usd"""
    _run(
        db,
        f"""
        ALTER TABLE fullsend_run_summaries ADD plan_usd DOUBLE PRECISION DEFAULT 0;
        ALTER TABLE fullsend_run_models ADD plan_usd DOUBLE PRECISION DEFAULT 0;
        {_runs_view(db, later_columns)}""",
    )


def _8_resumes(db: sa.Connection) -> None:
    _run(db, "CREATE TABLE fullsend_resumes (stopped_id VARCHAR PRIMARY KEY, run_id VARCHAR)")


def _9_daily_spend(db: sa.Connection) -> None:
    """Keep each account's spend by day, for forecasts. Earlier runs count on their first day."""
    _run(
        db,
        """
        ALTER TABLE fullsend_accounts ADD forecast_told_by VARCHAR(64);
        CREATE TABLE fullsend_daily_spend (
            id VARCHAR(32), day VARCHAR(10), nanos BIGINT, PRIMARY KEY (id, day))""",
    )
    query = """
        SELECT budget, scope, substr(started_at, 1, 10), sum(booked_nanos)
        FROM fullsend_holds JOIN fullsend_accounts ON id = account_id
        JOIN fullsend_run_summaries USING (run_id) WHERE started_at >= :since GROUP BY 1, 2, 3"""
    since = datetime.fromtimestamp(time.time(), UTC) - timedelta(HISTORY_DAYS + 2)
    days: Counter[tuple[str, str]] = Counter()
    for name, scope, day, nanos in db.execute(sa.text(query), {"since": f"{since:%Y-%m-%d}"}):
        days[history_id(name, json.loads(scope)), day] += int(nanos)
    rows = [{"id": key, "day": day, "nanos": nanos} for (key, day), nanos in days.items()]
    execute_many(db, "INSERT INTO fullsend_daily_spend VALUES (:id, :day, :nanos)", rows)


_STEPS: tuple[Callable[[sa.Connection], None], ...] = (
    _1_accounts,
    _2_grants_and_summaries,
    _3_unconfirmed_money,
    _4_stops_and_freezes,
    _5_why_and_providers,
    _6_draws_and_time_zones,
    _7_plans,
    _8_resumes,
    _9_daily_spend,
)


def carry_over(db: sa.Connection, account_id: str, bare_id: str) -> None:
    """Count in `acme/api#7` what was booked under `7`, which does not say whose 7 it was.

    Step 3 does it for the accounts that it finds, and any other does it when it is opened.
    """
    _run(
        db,
        f"""
        UPDATE fullsend_accounts AS a SET carried_nanos = bare.spent_nanos,
            spent_nanos = a.spent_nanos + bare.spent_nanos, runs = a.runs + bare.runs,
            unknown_cost_runs = a.unknown_cost_runs + bare.unknown_cost_runs
            FROM fullsend_accounts AS bare
            WHERE a.id = :account AND bare.id = :bare AND bare.carries_over = 1;
        INSERT INTO fullsend_holds (run_id, account_id, granted_nanos, booked_nanos, unknown_cost,
                lease_until, unconfirmed_nanos, keeps_all)
            SELECT run_id, CAST(:account AS VARCHAR), granted_nanos, booked_nanos, unknown_cost,
                lease_until, unconfirmed_nanos, keeps_all
            FROM fullsend_holds JOIN fullsend_accounts ON id = account_id
            WHERE id = :bare AND carries_over = 1 AND lease_until <> {RELEASED}""",
        account=account_id,
        bare=bare_id,
    )


def _summarise_booked_runs(db: sa.Connection) -> None:
    """Make a summary for each run that version 1, which kept none, has booked.

    The accounts tell a run's spend, its labels and its window.
    """
    query = """
        SELECT run_id, booked_nanos, unknown_cost, budget, scope, period
        FROM fullsend_holds h JOIN fullsend_accounts ON id = account_id
        WHERE NOT EXISTS (SELECT 1 FROM fullsend_run_summaries s WHERE s.run_id = h.run_id)
        AND NOT EXISTS (SELECT 1 FROM fullsend_unstarted u WHERE u.run_id = h.run_id)"""
    runs: dict[str, dict[str, Any]] = {}
    starts: dict[Budget, dict[str, float]] = {}
    for run_id, booked, unknown, name, scope, period in db.execute(sa.text(query)).all():
        run = runs.setdefault(run_id, {"run_id": run_id, "labels": {}, "start": 0.0})
        values = json.loads(scope)
        # PostgreSQL refuses text that holds a NUL.
        run["labels"] |= {key: value.replace("\0", "\ufffd") for key, value in values.items()}
        if (budget := Budget(name, tuple(values))) not in starts:
            starts[budget] = _window_starts(budget)
        run["start"] = max(run["start"], starts[budget].get(period, 0.0))
        run["usd"] = booked / NANO
        run["unknown"] = unknown
    if not runs:
        return
    # A run that had no window is put where the summaries begin.
    first = db.scalar(sa.text("SELECT min(started_at) FROM fullsend_run_summaries"))
    for run in runs.values():
        moment = timestamp(datetime.fromtimestamp(run["start"] or time.time(), UTC))
        run["started_at"] = moment if run["start"] else first or moment
        run["agent"] = run["labels"].pop("agent", "")
        run["work_item_id"] = run["labels"].pop("work_item", "unknown")
        summary = {key: run[key] for key in ("run_id", "started_at", "agent", "work_item_id")}
        summary |= {"labels": run["labels"], "outcome": "unknown"}
        summary |= {"total_cost_usd": run["usd"], "spend_usd": run["usd"]}
        summary["cost_source"] = "unknown" if run["unknown"] else "reported"
        run["summary"] = json.dumps(summary)
    for statement in (
        f"""fullsend_run_summaries VALUES ({LAPSED}, :run_id, :started_at, :agent, :work_item_id,
            'unknown', '', '', 0, 0, :unknown, :usd, 0, :unknown, 0, 0, :summary, 0)""",
        "fullsend_run_models VALUES (:run_id, '', :usd, 0, :unknown, 0, 0, 0)",
    ):
        db.execute(sa.text(f"INSERT INTO {statement}"), list(runs.values()))
    labels = [
        {"run_id": run["run_id"], "label": label, "value": value}
        for run in runs.values()
        for label, value in run["labels"].items()
    ]
    if labels:
        db.execute(
            sa.text("INSERT INTO fullsend_run_labels VALUES (:run_id, :label, :value)"), labels
        )


def _window_starts(budget: Budget) -> dict[str, float]:
    """Return when each past window of the budget started, by the name of its period.

    That name is a hash, so every window that there has been is tried.
    """
    starts = {}
    for window in WINDOWS:
        timed = Budget(budget.name, budget.per, window)
        moment = _BEFORE_ANY_STORE
        while moment < time.time() and (bounds := timed.bounds(moment)):
            start, end = bounds
            starts[timed.period(moment)] = start.timestamp()
            moment = end.timestamp()
    return starts
