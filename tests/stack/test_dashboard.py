"""Every query of the dashboard, on a real Prometheus."""

import re
import time
from collections import Counter
from pathlib import Path

import pytest

from stack import real_runs
from stack.grafana_queries import DASHBOARD, PANELS, ask
from stack.handmade import UPSTREAM_SCOPE, Trace, request
from stack.real_runs import NEVER_PASSES

pytestmark = pytest.mark.stack


def shown(stack, title, **choices):
    """A panel's figures by the names that it would give them."""
    legend = PANELS[title]["targets"][0].get("legendFormat", "{{trace_id}}")
    label = legend[2:-2]
    return {
        series["metric"].get(label, ""): sum(
            float(value) for _, value in series.get("values") or [series["value"]]
        )
        for series in ask(stack, title, **choices)
    }


def test_every_panel_shows_the_right_figures(stack):
    flags = ("--max-cost-usd", "1", "--label", "repo=api", *NEVER_PASSES)
    Path("budgets.yaml").write_text("budgets: [{name: monthly, per: [repo], max_cost_usd: 6}]")
    real = real_runs.run(stack, "fix", 0.75, "--budgets", "budgets.yaml", *flags)
    now = int(time.time())
    late = Trace("fix", hours_ago=72, **{"label.repo": "web"})
    imported, running, killed = Trace("review"), Trace("fix"), Trace("review")
    stop = {"outcome": "degraded", "stop_reason": "shared_budget"}
    ours = request(
        late.warning(1, 9.0),
        late.root(4.0, reported=3.0),
        imported.root(2.0, reported=0.0, imported=True, cost_source="estimated"),
        running.iteration(1, 0.25),
        running.progress(2, 1.0),
        Trace("fix").root(0.0, shared_budget="per-pr", **stop),
        Trace("fix").root(0.0, **stop),
        Trace("fix", hours_ago=8 * 24).root(50.0, over_budget=True, **stop),
        # The latest reading is lower, as after a grant, and an older one arrives after it.
        Trace("fix").reading("daily", "today", 0.5, resets_at=now + 3600),
        Trace("fix", hours_ago=1).reading("daily", "today", 0.75, resets_at=now + 3600),
        Trace("fix", hours_ago=24).reading("daily", "yesterday", 1.0, resets_at=now - 3600),
    )
    upstream = request(
        imported.upstream_root(0.0, failed=True),
        killed.upstream_iteration(1, 0.75),
        killed.upstream_iteration(2, 0.75),
        Trace("codex").upstream_root(0.0),
        scope=UPSTREAM_SCOPE,
    )
    for each in (ours, upstream):
        stack.send(each)
    stack.drain()
    # A new process writes new series, so everything is there twice.
    stack.stop("collector")
    stack.start("collector")
    for each in (ours, upstream):
        stack.send(each)
    stack.settle()

    by_agent = {"fix": 6.5, "review": 3.5, "codex": 0}
    assert {title: shown(stack, title) for title in PANELS} == {
        "Alerts firing": Counter(name for name, _ in stack.firing()),
        "Spend now": {"fix": 2.5},
        "Live runs": {running.trace_id: 1},
        "Known spend": {"": 10},
        "Share estimated": {"": 0.4},
        "Runs of unknown cost": {"": 1},
        "Over-budget rate": {"": 1 / 6},
        "Spend over time": by_agent,
        "Spend by agent": by_agent,
        "Spend by label": {"api": 1.5, "web": 4, "(none)": 4.5},
        "Spend by outcome": {"complete": 6, "degraded": 1.5, "unfinished": 2.5},
        "Costliest runs": {
            late.trace_id: 4,
            imported.trace_id: 2,
            real["trace_id"]: 1.5,
            killed.trace_id: 1.5,
            running.trace_id: 1,
        },
        "Over-budget rate by agent": {"fix": 0.25},
        "Runs stopped by a shared budget": {"per-pr": 1, "(store unreachable)": 1},
        "How full each shared budget is": {"monthly repo=api": 0.25, "daily ": 0.5},
    }

    assert shown(stack, "Alerts firing")["FullsendSharedBudgetStop"] >= 2

    (fix,) = (s for s in ask(stack, "Spend over time") if s["metric"] == {"agent": "fix"})
    (first, spent), (last, _) = fix["values"][0], fix["values"][-1]
    assert float(spent) == 4
    assert (last - first) / 3600 == pytest.approx(72, abs=6)

    assert shown(stack, "Known spend", hours=24)[""] == sum(stack.spend().values()) == 6

    (variable,) = (each for each in DASHBOARD["templating"]["list"] if each["type"] == "query")
    metric = re.fullmatch(r"label_names\((\w+)\)", variable["query"])[1]
    names = stack.api("labels", **{"match[]": metric})
    choices = [name for name in names if re.search(variable["regex"].strip("/"), name)]
    assert choices == ["fullsend_label_repo", "source"]
    assert shown(stack, "Spend by label", label="source") == {"fullsend-otel": 8.5, "upstream": 1.5}
