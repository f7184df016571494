"""The run that takes an account past `warn_at` says so, once a window."""

import time
from concurrent.futures import ThreadPoolExecutor

from fullsend_otel import Run

from support import cli, costing, events, run_dirs, spans, wait_for
from support.budgets import define, spend

WARNING = "fullsend.shared_budget_warning"


def warned(result):
    return WARNING in events(result.run_dir)


def test_the_run_that_passes_the_level_with_its_last_dollar_warns(store):
    define("{name: monthly, per: [team], window: month, max_cost_usd: 100}")
    team = {"labels": {"team": "platform"}, "max_iterations": 1}
    assert not warned(spend(79, max_cost_usd=100, **team))
    flags = "--label", "team=platform", "--max-cost-usd", 20, "--output-dir", "crossing"
    said = cli("run", *flags, *costing(11)).stderr
    assert said.count("shared budget monthly (team=platform) is 90% used: $90.00 spent") == 1
    (event,) = (
        event
        for span in spans(*run_dirs("crossing"))
        for event in span["events"]
        if event["name"] == WARNING
    )
    expected = {
        "fullsend.shared_budget": "monthly",
        "fullsend.shared_budget.per": "team=platform",
        "fullsend.shared_budget.spent_usd": 90,
        "fullsend.shared_budget.max_cost_usd": 100,
    }
    assert expected.items() <= event["attributes"].items()
    assert not warned(spend(1, max_cost_usd=5, **team))


def test_each_account_and_window_has_a_warning_of_its_own(monkeypatch):
    overrides = "[{team: b, warn_at: 0.2}]"
    define(
        f"{{name: b, per: [team], window: day, max_runs: 4, warn_at: 0.5, overrides: {overrides}}}"
    )

    def warnings(team):
        return [warned(spend(0, max_iterations=1, labels={"team": team})) for _ in range(3)]

    assert warnings("a") == [False, True, False]
    assert warnings("b") == [True, False, False]
    clock = time.time
    monkeypatch.setattr(time, "time", lambda: clock() + 86400)
    assert warnings("a") == [False, True, False]


def test_of_many_runs_at_once_only_one_warns(store):
    define("{name: all, max_cost_usd: 16, warn_at: 0.25}")
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: spend(1, max_cost_usd=2), range(8)))
    assert sum(map(warned, results)) == 1


def test_the_warning_leaves_while_the_iteration_goes_on(collector, monkeypatch):
    define("{name: all, max_cost_usd: 10}")
    for name, value in collector.env.items():
        monkeypatch.setenv(name, value)
    with Run("test", max_cost_usd=10) as run, run.iteration() as iteration:
        iteration.record(cost_usd=8)
        (span,) = wait_for(lambda: collector.named("shared_budget"))
    assert span["attributes"]["fullsend.shared_budget.warning"] is True
    assert span["attributes"]["fullsend.shared_budget.used_share"] == 0.8
