"""From a run to a person being told."""

import json
import re
from pathlib import Path

import pytest
import yaml
from local_stack import CONFIG

from fullsend_otel import Run

from stack import real_runs
from stack.handmade import UPSTREAM_SCOPE, Trace, request
from stack.real_runs import NEVER_PASSES, claude_message
from stack.watched import WatchedStack, eventually
from support.budgets import overspend_lately

pytestmark = pytest.mark.stack


def test_first_run_ever_is_told_of_with_the_shipped_timing(tmp_path):
    with WatchedStack(tmp_path / "stack") as stack:
        # An alert of Prometheus's first five seconds would wait a minute to be sent again.
        eventually(lambda: stack.api("alertmanagers")["activeAlertmanagers"])
        run = real_runs.run(stack, "fixer", 0.6, "--max-cost-usd", "1", *NEVER_PASSES)
        alert = eventually(lambda: stack.told("FullsendRunOverBudget"))[0]

    assert run["over_budget"]
    assert alert["annotations"] == {
        "summary": "A cap stopped a run before its work was verified.",
        "description": "fixer was refused a retry by its cap of $1. Its known spend is $1.20. "
        f"Run {run['run_id']}, trace {run['trace_id']}.",
        "runbook_url": "docs/runbook.md#fullsendrunoverbudget",
    }


def test_a_soft_cap_that_counts_priced_tokens_raises_no_zero_cost_alert(stack):
    usage = '{"type": "turn.completed", "usage": {"input_tokens": 1000, "output_tokens": 10}}'
    flags = "--soft-cap", "--max-cost-usd", "1", "--model", "gpt-5.5", "--runtime", "codex"
    real_runs.start(stack, "priced", f"echo '{usage}'", *flags).wait()
    assert real_runs.metrics("priced")["zero_cost_iterations"] == 1
    real_runs.run(stack, "silent", None, "--max-cost-usd", "1")
    eventually(lambda: stack.told("FullsendZeroCost", agent="silent"))
    assert not stack.told("FullsendZeroCost", agent="priced")


def test_zero_cost_over_grpc_is_told_of_as_unknown_spend(stack):
    run = real_runs.run(stack, "mute", None, "--max-cost-usd", "1", grpc=True)

    assert stack.description("FullsendZeroCost") == (
        "mute reported no cost for an iteration, so its cap of $1 may not stop it. "
        f"Its spend is unknown. Run {run['run_id']}, trace {run['trace_id']}."
    )


def test_runs_within_budget_raise_nothing(stack):
    real_runs.run(stack, "thrifty", 0.25, "--max-cost-usd", "1")
    real_runs.run(stack, "uncapped", None)
    hard_cap = ("--max-cost-usd", "1", "--hard-cap")
    whole_stream = f"""echo '{claude_message(10_000)}'; echo '{{"type": "result"}}'"""
    real_runs.start(stack, "priced", whole_stream, *hard_cap).wait()
    assert stack.spend() == pytest.approx({"thrifty": 0.25, "uncapped": 0, "priced": 0.15})
    assert stack.firing() == []

    # What comes through the same pipe afterwards shows that nothing was merely on its way.
    stack.send(request(Trace("later").root(2.0, over_budget=True)))
    stack.description("FullsendRunOverBudget")
    assert {alert["labels"]["agent"] for alert in stack.told()} == {"later"}


def test_near_cap_arrives_during_the_iteration_and_ends_with_a_run_below_its_cap(stack):
    script = (
        f"echo '{claude_message(60_000)}'; "
        "for _ in $(seq 1200); do [ -e go ] && break; sleep 0.1; done"
    )
    process = real_runs.start(stack, "slow", script, "--max-cost-usd", "1", "--runtime", "claude")
    try:
        description = stack.description("FullsendRunNearCap")
        assert process.poll() is None
    finally:
        Path("go").touch()
        process.wait()

    assert description.startswith("slow has reached $0.90 against its cap of $1. ")
    assert real_runs.metrics("slow")["trace_id"] in description
    eventually(lambda: stack.told("FullsendRunNearCap", status="resolved"))


def test_one_iteration_past_a_soft_cap_is_told_of_though_no_retry_was_due(stack):
    run = real_runs.run(stack, "spender", 3, "--max-cost-usd", "1")

    assert "over_budget" not in run
    assert stack.firing() == [("FullsendRunNearCap", "spender")]
    assert "has reached $3.00 against its cap of $1." in stack.description("FullsendRunNearCap")


def test_hard_cap_interruption_is_told_of_and_mutes_near_cap(stack):
    flags = ("--max-cost-usd", "1", "--hard-cap", "--runtime", "claude")
    real_runs.start(stack, "cut", f"echo '{claude_message(100_000)}'; sleep 100", *flags).wait()

    assert "Its known spend is $1.50." in stack.description("FullsendRunInterrupted")
    assert ("FullsendRunNearCap", "cut") in stack.firing()
    muted = eventually(stack.muted)
    assert [alert["labels"]["alertname"] for alert in muted] == ["FullsendRunNearCap"]


def test_cost_mismatch_of_a_library_run_is_told_of(stack, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", stack.url("otlp_http"))
    with Run("odd", export_timeout=30) as run, run.iteration() as iteration:
        iteration.record(cost_usd=0.1, model="claude-sonnet-4-5", output_tokens=100_000)

    assert stack.description("FullsendCostMismatch").startswith("odd is booked at $0.10, ")


def test_shared_budget_stops_are_told_of_and_admitted_runs_are_not(stack):
    stop = {"outcome": "degraded", "stop_reason": "shared_budget", "iterations": 0}
    stack.send(
        request(
            Trace("refused").root(0.0, shared_budget="repo-daily", **stop),
            Trace("storeless").root(0.0, **stop),
            Trace("admitted").root(0.5, shared_budget="repo-daily", stop_reason="verified"),
        )
    )

    name = "FullsendSharedBudgetStop"
    assert stack.firing() == [(name, "refused"), (name, "storeless")]
    assert "by the shared budget repo-daily." in stack.description(name, agent="refused")
    assert "store was unreachable." in stack.description(name, agent="storeless")


def test_real_run_that_a_shared_budget_refuses_is_told_of(stack, monkeypatch):
    Path("budgets.yaml").write_text("budgets: [{name: team, max_cost_usd: 10, max_runs: 1}]")
    monkeypatch.setenv("FULLSEND_OTEL_BUDGETS", "budgets.yaml")
    real_runs.run(stack, "first", 0.25, "--max-cost-usd", "1")
    refused = real_runs.run(stack, "second", 0.25, "--max-cost-usd", "1")

    assert stack.firing() == [
        ("FullsendSharedBudgetNearLimit", ""),
        ("FullsendSharedBudgetStop", "second"),
    ]
    assert stack.description("FullsendSharedBudgetStop") == (
        "second was refused or stopped at $0.00 by the shared budget team. "
        f"Run {refused['run_id']}, trace {refused['trace_id']}."
    )


def test_a_team_that_will_run_out_is_told_of_once(stack, monkeypatch):
    Path("budgets.yaml").write_text("budgets: [{name: monthly, window: month, max_cost_usd: 10}]")
    monkeypatch.setenv("FULLSEND_OTEL_BUDGETS", "budgets.yaml")
    overspend_lately("monthly")
    first = real_runs.run(stack, "first", 1, "--max-cost-usd", "2")
    real_runs.run(stack, "later", 1, "--max-cost-usd", "2")

    assert stack.firing() == [("FullsendSharedBudgetWillRunOut", "")]
    assert stack.description("FullsendSharedBudgetWillRunOut").endswith(
        f"for this window, and has $10. Run {first['run_id']}, trace {first['trace_id']}."
    )


def test_a_team_that_nears_its_budget_is_told_of_once(stack, monkeypatch):
    Path("budgets.yaml").write_text("budgets: [{name: monthly, per: [team], max_cost_usd: 10}]")
    monkeypatch.setenv("FULLSEND_OTEL_BUDGETS", "budgets.yaml")
    flags = "--label", "team=web", "--max-cost-usd", "10"
    real_runs.run(stack, "early", 7, *flags)
    assert stack.firing() == []
    crossing = real_runs.run(stack, "crossing", 2, *flags)
    real_runs.run(stack, "later", 0.5, *flags)

    assert stack.firing() == [("FullsendSharedBudgetNearLimit", "")]
    assert stack.description("FullsendSharedBudgetNearLimit") == (
        "The shared budget monthly (team=web) has passed its warning level. It has spent $9.00 "
        f"of $10. Run {crossing['run_id']}, trace {crossing['trace_id']}."
    )
    assert stack.spend() == {"early": 7, "crossing": 2, "later": 0.5}


def test_upstream_run_over_budget_and_its_import_are_one_alert(stack):
    trace = Trace("review")
    stack.send(request(trace.upstream_root(5.0, True, over_budget=True), scope=UPSTREAM_SCOPE))
    assert trace.trace_id in stack.description("FullsendRunOverBudget")

    stack.send(request(trace.root(5.004, over_budget=True, imported=True, max_cost_usd=4.0)))
    assert stack.firing() == [("FullsendRunOverBudget", "review")]


def test_reruns_failures_and_daily_spend_are_told_of_with_names_as_text(stack):
    agent, item = 'a"}\\ {{ .X }} é', 'acme/"app"#7\\\n{{ 1 }}'
    traces = [Trace(agent, work_item_id=item) for _ in range(10)]
    stack.send(request(*(t.upstream_root(10.0, True) for t in traces[:9]), scope=UPSTREAM_SCOPE))
    stack.send(request(*(t.root(10.0, outcome="failed", imported=True) for t in traces[:9])))
    stack.send(request(*(Trace("idle", work_item_id="unknown").root(0.0) for _ in range(10))))
    assert stack.firing() == [("FullsendRepeatedFailures", agent)]
    assert stack.description("FullsendRepeatedFailures").startswith(f"{agent} failed 9 runs")

    stack.send(request(traces[9].root(10.5)))
    assert stack.description("FullsendWorkItemRerun") == (
        f"Runs on {item} in 24 hours: 10 by {agent}, for a known spend of $100.50. "
        f"Latest: run {traces[9].run_id}, trace {traces[9].trace_id}."
    )
    assert stack.description("FullsendDailySpendHigh") == (
        f"Agents spent $100.50 in 24 hours. {agent} spent the most, $100.50."
    )


def test_slack_receiver_of_the_docs_gets_names_as_text(tmp_path):
    stack = WatchedStack(tmp_path / "stack").hurried()
    page = (CONFIG.parent / "docs/guides/alerts.md").read_text()
    example = yaml.safe_load(re.search(r"```yaml\n(receivers:.*?)```", page, re.S)[1])
    example["receivers"][0]["slack_configs"][0]["api_url"] = stack.webhook.url
    stack.configs["alertmanager.yml"] |= example
    with stack:
        stack.send(request(Trace("<!channel> & co").root(2.0, over_budget=True)))
        (attachment,) = eventually(lambda: stack.messages)[0]["attachments"]

    assert attachment["text"].startswith("&lt;!channel&gt; &amp; co was refused a retry")
    assert "#fullsendrunoverbudget" in attachment["text"]
    assert "<!channel>" not in json.dumps(attachment)
