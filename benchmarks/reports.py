"""How `report` and `show` grow with the number of runs. Arguments choose benchmarks."""

import json
import logging
import os
import random
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path

from msgspec import convert

from fullsend_otel import Run
from fullsend_otel._budgets import database as schema
from fullsend_otel._budgets import migrations
from fullsend_otel._budgets.database import database_at
from fullsend_otel._core.shared_budget import NANO, Account, Budget
from fullsend_otel._stores.run_record import RunRecord, rows_of, timestamp

from measure import COMMAND, interleaved, peak_megabytes, process, python, row
from support.postgres import Postgres

SESSION = (Path(__file__).parents[1] / "tests/recordings/claude/success.jsonl").read_text()
LOAD = "import glob, json, sys\nfor f in glob.glob(sys.argv[1]): json.load(open(f))"
READ_STORE = """
import json, sys, sqlalchemy as sa
url = sys.argv[1].replace("postgresql:", "postgresql+psycopg:")
with sa.create_engine(url).connect() as db:
    for (summary,) in db.execute(sa.text("SELECT summary FROM fullsend_runs")):
        json.loads(summary)
"""
MONTH = datetime(2026, 3, 1, tzinfo=UTC)
MONTHLY = {"name": "monthly", "window": "month", "max_cost_usd": 10**6}
CHARGEBACKS = (
    "--by label:team",
    "--by label:team,label:repo --format csv",
    "--by work-item --format markdown",
    "--format csv",
    "--format json",
    "--format html",
)


def samples(folder):
    """Real runs of 7 agents, of one to three iterations. One in four replays Claude Code."""
    chance, made = random.Random(1), []
    for number in range(280):
        limits = {"max_cost_usd": 2, "max_iterations": 3}
        with Run(f"agent-{number % 7}", output_dir=folder, **limits) as run:
            for each in run:
                if number % 4:
                    usage = {"model": "claude-sonnet-4-6", "input_tokens": 150_000}
                    each.record(cost_usd=chance.uniform(0.2, 1.3), **usage)
                else:
                    each.feed(SESSION)
                if chance.random() < 0.5:
                    each.succeed()
        made.append(run.result.run_dir)
    return [(path, json.loads((path / "metrics.json").read_text())) for path in made]


def fleet(originals, numbers):
    """A month of copies of those runs, over 12 teams, 40 repositories and 20,000 work items."""
    for number in numbers:
        path, metrics = originals[number % len(originals)]
        started = MONTH + timedelta(seconds=number * 7919 % (30 * 86400))
        yield (
            path,
            metrics
            | {
                "run_id": f"fs-age-{number * 0x9E3779B97F4B % 16**12:012x}",
                "started_at": timestamp(started),
                "ended_at": timestamp(started + timedelta(minutes=5)),
                "work_item_id": f"example/repo-{number % 40}#{number // 40 % 500}",
                "labels": {"team": f"team-{number % 12}", "repo": f"repo-{number % 40}"},
            },
        )


def add_directories(folder, runs):
    for original, metrics in runs:
        (path := folder / metrics["run_id"]).mkdir(parents=True)
        (path / "metrics.json").write_text(json.dumps(metrics, indent=2))
        os.link(original / "run-telemetry.jsonl", path / "run-telemetry.jsonl")
    return path.name


def directories(scratch, originals):
    runs, one = scratch / "runs", scratch / "one"
    run_id = add_directories(one, fleet(originals, [0]))
    add_directories(runs, fleet(originals, range(10_000)))
    times = interleaved(
        3,
        text=process(COMMAND, "report", runs),
        html=process(COMMAND, "report", runs, "--format", "html"),
        load=python(LOAD, runs / "*/metrics.json"),
    )
    row("report over 10,000 runs / json.load", times["text"], times["load"], 5)
    row("  as HTML / as text", times["html"], times["text"], 3)

    add_directories(runs, fleet(originals, range(10_000, 30_000)))
    for name, given in (("RUN", run_id), ("with the start of an id", run_id[:-2])):
        many, single = (process(COMMAND, "show", given, "--output-dir", at) for at in (runs, one))
        times = interleaved(9, many=many, single=single)
        row(f"show {name}, 30,000 runs / 1", times["many"], times["single"], 1.5)
    smaller = peak_megabytes(COMMAND, "report", runs)
    add_directories(runs, fleet(originals, range(30_000, 100_000)))
    larger = peak_megabytes(COMMAND, "report", runs)
    print(f"  report's peak: {smaller:.0f} MB at 30,000, {larger:.0f} MB at 100,000 (target 90 MB)")


def sqlite_store(scratch, originals):
    chargeback(f"sqlite:///{scratch}/store", scratch, originals)


def postgres_store(scratch, originals):
    with Postgres() as server:
        chargeback(server.new_database(), scratch, originals)


def chargeback(store, scratch, originals):
    budgets, kind = scratch / "budgets.yaml", store.partition(":")[0]
    budgets.write_text(json.dumps({"store": store, "budgets": [MONTHLY]}))
    fill(database_at(store), fleet(originals, range(100_000)))
    print(f"report --budgets, a month of 100,000 runs in {kind} (target 5 s and 150 MB)")
    month = "--since", "2026-03-01", "--until", "2026-04-01"
    for flags in CHARGEBACKS:
        argv = COMMAND, "report", "--budgets", budgets, *month, *flags.split()
        times = interleaved(3, ours=process(*argv), read=python(READ_STORE, store))
        row(f"  {flags} / json.loads", times["ours"], times["read"])
        # On a busy machine, the time on the clock says more about the machine.
        before = cpu_seconds()
        peak, cpu = peak_megabytes(*argv), cpu_seconds() - before
        print(f"    {cpu:.1f} s of CPU, {peak:.0f} MB", flush=True)


def cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system


def fill(database, runs):
    """Stores what real runs would, but a thousand runs at a time."""

    def add(db, table, rows):
        schema.execute_many(db, schema.insert_text(table, list(rows[0])), rows)

    def insert(db):
        migrations.migrate(db)
        counts = {"spent_nanos": 0, "runs": 0, "unknown_cost_runs": 0}
        names = {"id": account.id, "period": account.period, "budget": "monthly", "scope": "{}"}
        add(db, "fullsend_accounts", [names | counts])
        while batch := [rows_of(convert(metrics, RunRecord)) for _, metrics in islice(runs, 1000)]:
            ended = [run._asdict() | {"lease_until": 0} for run, _, _ in batch]
            booked = {"account_id": account.id, "granted_nanos": NANO, "booked_nanos": NANO}
            db.execute(schema.run_summaries.insert(), ended)
            holds = [booked | {"run_id": run["run_id"], "lease_until": 0} for run in ended]
            add(db, "fullsend_holds", holds)
            for place, table in ((1, schema.run_models), (2, schema.run_labels)):
                db.execute(table.insert(), [row._asdict() for run in batch for row in run[place]])
        if db.dialect.name == "postgresql":
            db.exec_driver_sql("ANALYZE")  # as the server does by itself within a minute

    account = Account.of(Budget("monthly", window="month", max_nanos=NANO), {}, MONTH.timestamp())
    database.transact(insert, busy_seconds=900)


if __name__ == "__main__":
    logging.disable()
    for name in list(os.environ):
        # These would measure another setup: an exporter, or no bytecode cache.
        if name.startswith(("OTEL_", "FULLSEND_", "PYTHONDONTWRITE")):
            del os.environ[name]
    for benchmark in (directories, sqlite_store, postgres_store):
        if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["XDG_STATE_HOME"] = scratch
                benchmark(Path(scratch), samples(Path(scratch, "samples")))
