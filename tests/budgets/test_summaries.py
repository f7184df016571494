"""The store keeps each run's summary, and the documented view shows it."""

import re
import shutil

from fullsend_otel import Run

from support import ROOT, cli, wait_for
from support.budgets import define, running, select, spend


def runs(store):
    query = "SELECT outcome, stop_reason, spend_usd FROM fullsend_runs ORDER BY started_at"
    return select(store, query)


def test_ended_refused_and_unbudgeted_runs_are_all_there(store):
    define("{name: pr, per: [work_item], max_runs: 1, optional: true}")
    for work_item in (7, 7, None):
        spend(1.5, max_iterations=1, work_item_id=work_item)
    assert runs(store) == [
        {"outcome": "failed", "stop_reason": "max_iterations", "spend_usd": 1.5},
        {"outcome": "degraded", "stop_reason": "shared_budget", "spend_usd": 0},
        {"outcome": "failed", "stop_reason": "max_iterations", "spend_usd": 1.5},
    ]


def test_a_killed_run_is_there_without_send(store):
    define("{name: all, max_cost_usd: 9}", settings="lease_seconds: 3")
    assert cli("budgets").returncode == 0
    with running("--max-cost-usd", 5, before=2):
        wait_for(lambda: runs(store) == [{"outcome": "running", "stop_reason": "", "spend_usd": 2}])
    wait_for(
        lambda: runs(store) == [{"outcome": "failed", "stop_reason": "killed", "spend_usd": 2}]
    )


def test_an_old_copy_of_a_run_does_not_replace_its_summary(store):
    define("{name: all, max_cost_usd: 9}")
    with Run("test", max_cost_usd=5) as run, run.iteration() as iteration:
        iteration.record(cost_usd=1)
        shutil.copytree("runs", "copy")
        iteration.succeed()
    assert "booked 1" in cli("send", "copy").stderr
    assert runs(store) == [{"outcome": "complete", "stop_reason": "verified", "spend_usd": 1}]


def test_the_query_of_the_manual_sums_by_team_and_month(store):
    define("{name: all, max_cost_usd: 90}")
    long_key = "".join(f"{number**7:x}" for number in range(2000))
    for team, usd in [("a", 1), ("a", 2), ("b\0'", 4)]:
        spend(usd, max_iterations=1, labels={"team": team, long_key: "x"})
    query = re.search(
        r"```sql\n(.*?)```", (ROOT / "docs/reference/shared-budgets.md").read_text(), re.S
    )[1]
    assert {row["team"]: row["usd"] for row in select(store, query)} == {"a": 3, "b\ufffd'": 4}
