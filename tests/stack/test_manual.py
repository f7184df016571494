"""The manual's alert rule and its query of the spend, on our Collector and a real Prometheus."""

import os
import subprocess
import sys
import time

import pytest
import yaml

from stack import real_runs
from stack.watched import WatchedStack, eventually
from support import cli, costing, example, metrics

pytestmark = pytest.mark.stack


def test_the_rule_fires_on_the_trace_and_the_query_gives_the_spend(tmp_path):
    stack = WatchedStack(tmp_path / "stack")
    stack.configs["rules.yml"] = yaml.safe_load(example("guides/tracing.md", "yaml"))
    with stack.hurried():
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": stack.url("otlp_http")}
        program = [sys.executable, "-c", example("guides/tracing.md", "python")]
        subprocess.run(program, env=os.environ | env, check=True)
        trace_id = metrics()["trace_id"]
        (alert, *_) = eventually(lambda: stack.told("AgentOverBudget"))
        summary = f"fix-tests spent $1.1 and was stopped. Trace {trace_id}"
        assert alert["annotations"]["summary"] == summary

        for _ in range(2):
            real_runs.start(stack, "short", """echo '{"total_cost_usd": 0.25}'""").wait()
        query = example("reference/export.md", "promql")
        spend = {"fix-tests": pytest.approx(1.1), "short": 0.5}
        eventually(lambda: stack.values(query, by="fullsend_agent") == spend)
        # These ended before the day that is asked about.
        assert stack.api("query", query=query, time=time.time() + 86_401)["result"] == []

        env["OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE"] = "delta"
        cli("run", "--name=deltas", *costing(2), env=env)
        deltas = 'sum_over_time(fullsend_spend{temporality="delta"}[24h])'
        eventually(lambda: stack.values(deltas, by="fullsend_agent") == {"deltas": 2})


def test_the_rule_fires_on_a_run_that_is_stopped_in_its_only_iteration(tmp_path):
    stack = WatchedStack(tmp_path / "stack")
    stack.configs["rules.yml"] = yaml.safe_load(example("guides/tracing.md", "yaml"))
    with stack.hurried():
        script = f"echo '{real_runs.claude_message(100_000)}'; sleep 100"
        real_runs.start(stack, "cut", script, "--max-cost-usd", "1", "--runtime", "claude").wait()
        (alert, *_) = eventually(lambda: stack.told("AgentOverBudget"))
    assert alert["annotations"]["summary"].startswith("cut spent $1.5 and was stopped")
    assert not metrics().get("over_budget")
