"""What a released version stored still opens. Add samples for a new format; never edit these."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from fullsend_otel import ActionUnknown, idempotent

from support import STORED, cli


def restore(dump, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as database:
        database.executescript((STORED / dump).read_text())


def test_runs_are_reported_recovered_booked_and_sent(collector):
    shutil.copytree(STORED / "runs", "runs")
    restore("budgets.sql", Path("budgets.sqlite"))
    expected = {("finished", "max_cost_usd", 0.5), ("killed", "killed", 0.75)}

    reported = json.loads(cli("report", "--format", "json").stdout)["runs"]
    assert {(run["agent"], run["stop_reason"], run["spend_usd"]) for run in reported} == expected
    assert "delivered 2 runs, recovered 1, booked 1" in cli("send", env=collector.env).stderr
    keys = "agent", "stop_reason", "spend_usd"
    assert expected == {
        tuple(span["attributes"][f"fullsend.{key}"] for key in keys)
        for span in collector.named("run")
    }


UNCHECKED_RUN = "99bf40a/runs/fs-out-1d14e8eb91c9"


@pytest.mark.parametrize(
    ("sample", "changes", "verified"),
    [
        ("v1-traces/late-output", {}, True),
        ("v1-traces/late-output", {"skipped": True}, False),
        ("v1/runs/fs-fin-e93bd3e711f3", {}, False),
        (UNCHECKED_RUN, {}, False),
        # Where the key is stored, the words do not count.
        (UNCHECKED_RUN, {"verified": True}, True),
        ("v1-traces/late-output", {"verified": False}, False),
    ],
)
def test_verified_is_told_by_the_reason_only_where_it_was_not_stored(sample, changes, verified):
    path = Path(shutil.copytree(STORED.parent / sample, "run"), "metrics.json")
    stored = json.loads(path.read_text())
    assert "verified" not in stored
    path.write_text(json.dumps(stored | changes))

    report = json.loads(cli("report", "run", "--format", "json").stdout)
    (run,) = report["runs"]
    assert run["verified"] is verified
    assert (run["reason"], run["spend_usd"]) == (stored["reason"], stored["spend_usd"])
    assert sum(agent["verified_runs"] for agent in report["agents"]) == int(verified)


@pytest.mark.parametrize(
    ("detail", "verified"),
    [("", True), ("the agent exited 0, and nothing checked its work", False)],
)
def test_an_older_journal_tells_by_its_reason_whether_the_work_was_checked(detail, verified):
    journal = Path(
        shutil.copytree(STORED.parent / "99bf40a/runs/fs-kil-210d871dc97f", "run"), "journal.jsonl"
    )
    last = json.loads(journal.read_text().splitlines()[-1])
    last["state"] |= {"stop_reason": "verified", "detail": detail}
    with journal.open("a") as file:
        print(json.dumps(last), file=file)
    (run,) = json.loads(cli("report", "run", "--format", "json").stdout)["runs"]
    assert (run["outcome"], run["verified"]) == ("complete", verified)


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_a_resumed_job_is_found_in_an_older_store_however_its_json_is_spaced(separators):
    restore("../99bf40a/budgets.sql", Path("budgets.sqlite"))
    shutil.copy(STORED.parent / "99bf40a/budgets.yaml", ".")

    def ended_jobs():
        done = cli("report", "--budgets", "budgets.yaml", "--format", "json")
        assert done.returncode == 0, done.stderr
        agents = json.loads(done.stdout)["agents"]
        return {agent["agent"]: (agent["ended_runs"], agent["median_usd"]) for agent in agents}

    before = ended_jobs()
    assert {"outer", "silent"} <= before.keys()

    with closing(sqlite3.connect("budgets.sqlite")) as database, database:
        where = "WHERE agent = 'outer'"
        (summary,) = database.execute(f"SELECT summary FROM fullsend_runs {where}").fetchone()
        resuming = json.loads(summary) | {"resumes": "fs-sil-ce90a3e29495", "job_spend_usd": 7}
        summary = json.dumps(resuming, separators=separators)
        database.execute(f"UPDATE fullsend_run_summaries SET summary = ? {where}", [summary])
    del before["silent"]
    assert ended_jobs() == before | {"outer": (1, 7)}


def test_the_hook_remembers_its_counts():
    restore("tool-calls.sql", Path(os.environ["XDG_STATE_HOME"], "fullsend-otel/tool-calls.sqlite"))
    done = cli("hook", "--max-tool-calls", 1, input='{"session_id": "stored"}')
    assert done.returncode == 2 and "budget is spent" in done.stderr


def test_actions_are_not_repeated():
    restore("actions.sql", Path("actions.sqlite"))

    @idempotent(store="actions.sqlite", name="comment")
    def comment(issue):
        return "acted again"

    assert comment(1) == {"id": 41}
    with pytest.raises(ActionUnknown):
        comment(2)
