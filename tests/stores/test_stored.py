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
