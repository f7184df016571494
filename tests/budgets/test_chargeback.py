"""`report --budgets`, on a machine that has none of the run directories."""

import json
import re
import shutil
from pathlib import Path

import pytest

from fullsend_otel import Run
from fullsend_otel._cli.commands.report import _from_store
from fullsend_otel._reports.summary import Selection

from support import cli, wait_for
from support.budgets import define, has, running, spend

GROUPINGS = ("agent", "model", "provider", "work-item", "day", "week", "month", "outcome")
GROUPINGS += ("label:team,label:o'repo%",)
BY = [word for grouping in GROUPINGS for word in ("--by", grouping)]
BY += ["--timezone", "Asia/Kolkata"]
STORE = ("--budgets", "budgets.yaml")


def report(*args):
    done = cli("report", *args)
    assert done.returncode == 0, done.stderr
    return done.stdout


def from_store(*args):
    return json.loads(report(*STORE, "--format", "json", *args))


def test_every_format_and_grouping_is_what_the_directories_give(store):
    define("{name: all, max_cost_usd: 900}")
    for number in range(1, 12):
        labels = {"team": f"team-{number % 3}", "o'repo%": ":api"}
        with (
            Run("code", labels=labels, work_item_id=f"api#{number % 2}") as run,
            run.iteration() as iteration,
        ):
            iteration.record(cost_usd=number, model="big", input_tokens=10, cache_read_tokens=30)
            iteration.record(cost_usd=0.25, model="small", input_tokens=10)
            iteration.succeed()
    spend(8, max_cost_usd=15)
    with Run("triage") as run, run.iteration():
        pass
    shutil.move("runs", "elsewhere")

    for flags in (["--format", "csv"], *([*BY, "--format", form] for form in ("text", "csv"))):
        assert report(*STORE, *flags) == report("elsewhere", *flags)
    assert "at least \\$84.75" in report(*STORE, "--format", "markdown")
    ours, theirs = from_store(*BY), json.loads(report("elsewhere", "--format", "json", *BY))
    assert [run["run_id"] for run in ours.pop("runs")] == [
        run["run_id"] for run in theirs.pop("runs")
    ]
    assert ours == theirs
    listed = re.search('id="data">(.*?)</script>', report(*STORE, "--format", "html"), re.S)[1]
    assert len(json.loads(listed)) == 13
    assert from_store("--until", "1h")["totals"]["runs"] == 0
    assert from_store("--since", "1h")["totals"] == ours["totals"]


@pytest.mark.postgres
def test_a_report_takes_its_rows_from_postgresql_a_few_at_a_time(postgres, monkeypatch):
    monkeypatch.setenv("FULLSEND_OTEL_STORE", postgres.new_database())
    define("{name: all, max_cost_usd: 9}")
    fails_at_the_end = "SELECT n, 1 / (50000 - n) FROM generate_series(1, 50000) n"
    with _from_store(Path("budgets.yaml"), Selection(), [], None) as summary:
        assert next(iter(summary.query(fails_at_the_end, {})))[0] == 1


def test_a_killed_run_is_charged_and_needs_attention(store):
    define("{name: all, max_cost_usd: 9}", settings="lease_seconds: 3")
    with running("--max-cost-usd", 5, before=2):
        wait_for(lambda: has(spent_usd=2))
    wait_for(lambda: from_store()["attention"])
    fleet = from_store()
    assert fleet["totals"]["spend_usd"] == 2
    assert fleet["runs"][0]["stop_reason"] == "killed"
    assert "killed" in fleet["attention"][0]["reasons"]


@pytest.mark.parametrize(
    ("args", "status", "said"),
    [
        ((".", *STORE), 2, "either DIR or --budgets"),
        (("--budgets", "missing.yaml"), 2, "missing.yaml"),
        (STORE, 1, "not a database"),
    ],
)
def test_a_fault_is_named_and_gives_no_report(args, status, said):
    define("{name: all, max_runs: 1}", settings="store: sqlite:///damaged")
    Path("damaged").write_text("text, and no SQLite file")
    done = cli("report", *args)
    assert done.returncode == status and not done.stdout
    assert said in done.stderr and "Traceback" not in done.stderr
