"""Every dollar counts, and counts once."""

import json
import math
import shlex
import shutil
import signal
import time
from pathlib import Path

import pytest
from local_stack import CONFIG

from stack import real_runs
from stack.handmade import UPSTREAM_SCOPE, Trace, request
from stack.real_runs import NEVER_PASSES
from stack.watched import eventually
from support import COMMAND, RECORDINGS, costing, run_dirs, wait_for

pytestmark = pytest.mark.stack

UPSTREAM_TRACES = CONFIG.parent.parent / "shared" / "fullsend" / "telemetry"


def test_spend_equals_the_metrics_files_across_restarts_and_a_second_delivery(stack):
    runs = [real_runs.run(stack, "a", 0.123456, *NEVER_PASSES)]
    stack.stop("collector")
    stack.start("collector")
    runs.append(real_runs.run(stack, "b", 0.607, "--max-cost-usd", "1", *NEVER_PASSES))
    stack.stop("collector", signal.SIGKILL)
    stack.start("collector")
    runs.append(real_runs.run(stack, "c", 0.004, grpc=True))
    expected = pytest.approx({run["agent"]: run["spend_usd"] for run in runs}, abs=1e-9)
    assert stack.spend() == expected
    alerts = stack.firing()

    samples = 'sum(count_over_time(fullsend_spend_usd{span="run"}[1h]))'
    before = stack.values(samples)[""]
    real_runs.send_all_again(stack)
    assert stack.spend() == expected
    assert stack.values(samples)[""] == before + len(runs)
    assert stack.firing() == alerts


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_run_survives_a_collector_restart_while_prometheus_is_down(stack, how):
    stack.stop("prometheus")
    stack.send(request(Trace("patient").root(1.25, over_budget=True)))
    eventually(lambda: "Will retry" in stack.log("collector").read_text())
    stack.stop("collector", how)
    stack.start("collector")
    recovery = time.time()
    stack.start("prometheus")

    assert stack.spend() == {"patient": 1.25}
    # So it would have alerted after an outage of any length.
    assert stack.values("timestamp(fullsend_over_budget_usd)")["patient"] > recovery
    assert "$1.25" in stack.description("FullsendRunOverBudget")


def test_run_counts_by_its_latest_figure_in_any_order(stack):
    done, killed, running, corrected = map(Trace, ("done", "killed", "running", "corrected"))
    root = done.root(2.0)
    stack.send(request(root, root, killed.iteration(2, 3.0), corrected.iteration(1, 0.5)))
    stack.send(request(done.iteration(1, 1.0), done.warning(2, 9.0), killed.iteration(1, 1.0)))
    stack.send(
        request(running.warning(2, 4.0), running.iteration(1, 1.0), corrected.warning(1, 9.0))
    )

    assert stack.spend() == {"done": 2, "killed": 3, "running": 4, "corrected": 0.5}


def test_upstream_runs_count_with_or_without_a_root(stack):
    done, killed, old = Trace("done"), Trace("killed"), Trace("old")
    spans = [
        done.upstream_iteration(1, 0.01),
        done.upstream_iteration(2, 0.01),
        done.upstream_root(0.01),  # it rounds the raw sum
        killed.upstream_iteration(1, 1.5),
        killed.upstream_iteration(2, 1.5),
        old.span("run", {"agent": "old", "fullsend.cost_usd": 2}),
    ]
    stack.send(request(*spans, scope=UPSTREAM_SCOPE))
    stack.drain()
    stack.stop("collector")
    stack.start("collector")
    stack.send(request(*spans, scope="a fork of it"))

    assert stack.spend() == {"done": 0.01, "killed": 3, "old": 2}


def test_imported_run_replaces_upstreams_export_whether_higher_or_lower(stack):
    priced, rounded, rootless, alone = map(Trace, ("priced", "rounded", "rootless", "alone"))
    upstream = request(
        priced.upstream_iteration(1, 0.0),
        priced.upstream_root(0.0),
        rounded.upstream_iteration(1, 0.55),
        rounded.upstream_root(0.55),
        rootless.upstream_iteration(1, 1.0),
        scope=UPSTREAM_SCOPE,
    )
    stack.send(upstream)
    figures = {priced: 2.5, rounded: 0.546, rootless: 1.25, alone: 4.0}
    for trace, spend in figures.items():
        stack.send(
            request(trace.iteration(1, spend, imported=True), trace.root(spend, imported=True))
        )
    stack.send(upstream)

    assert stack.spend() == {trace.agent: spend for trace, spend in figures.items()}


@pytest.mark.parametrize("has_root", [True, False])
def test_a_real_import_replaces_upstreams_export(stack, has_root):
    trace, folder = Trace("code"), Path("fs-cod-0123456789ab")
    spans = [trace.upstream_iteration(1, 0.05), *[trace.upstream_root(0.05)] * has_root]
    exported = request(*spans, scope=UPSTREAM_SCOPE)
    (folder / "iteration-1").mkdir(parents=True)
    (folder / "run-telemetry.jsonl").write_text(json.dumps(exported))
    shutil.copy(RECORDINGS / "claude/success.jsonl", folder / "iteration-1/output.jsonl")
    stack.send(exported)
    assert stack.spend() == {"code": 0.05}

    assert stack.command("import", folder).wait() == 0
    assert stack.spend() == pytest.approx({"code": 0.053925})


def test_a_run_around_fullsend_replaces_upstreams_export(stack):
    upstream = Trace("code")
    wrapper = Trace("code", upstream_run=f"{upstream.trace_id}-{upstream.root_id}")
    stack.send(request(upstream.upstream_root(0.55), scope=UPSTREAM_SCOPE))
    stack.send(request(wrapper.iteration(1, 0.546), wrapper.root(0.546)))

    assert stack.spend() == {"code": 0.546}


def test_upstreams_export_adds_nothing_to_a_loop_around_fullsend(stack):
    outer, upstream = Trace("loop"), Trace("code")
    ids = f"{upstream.trace_id}-{upstream.root_id}"
    inner = Trace("code", upstream_run=ids, outer_run_id="fs-loo-1")
    stack.send(request(upstream.upstream_root(0.55), scope=UPSTREAM_SCOPE))
    stack.send(request(inner.iteration(1, 0.546), inner.root(0.546), outer.root(0.546)))

    assert stack.spend() == {"loop": 0.546, "code": 0}


def test_a_run_inside_a_run_counts_once(stack):
    judge = [*COMMAND, "run", "--name", "inner", "--max-cost-usd", "2", *costing(2)]
    flags = "--max-cost-usd", "3", "--validate", shlex.join(judge)
    real_runs.run(stack, "outer", 1, *flags)

    assert [(each / "delivered").exists() for each in run_dirs()] == [True, True]
    assert stack.spend() == {"outer": 3}
    assert stack.firing() == [("FullsendRunNearCap", "outer")]


def test_what_an_inner_run_spends_after_the_outer_run_has_ended_counts_too(stack):
    agent = 'echo "$0"; touch spent; until [ -e go ]; do sleep 0.05; done; echo "$1"'
    totals = (f'{{"total_cost_usd": {usd}}}' for usd in (1, 5))
    inner = [*COMMAND, "run", "-q", "--name", "inner", "--export-timeout", "30"]
    inner = shlex.join([*inner, "sh", "-c", agent, *totals])
    script = f"({inner}; touch done) >log 2>&1 & until [ -e spent ]; do sleep 0.05; done; sleep 1"
    real_runs.start(stack, "outer", script).wait()
    Path("go").touch()
    wait_for(Path("done").exists)

    assert stack.spend() == {"outer": 1, "inner": 4}


def test_runs_that_share_a_trace_count_apart_and_old_runs_are_not_todays(stack):
    first, second, old = Trace("a"), Trace("a"), Trace("a", hours_ago=25)
    second.trace_id = first.trace_id
    stack.send(request(first.root(1.0), second.root(1.0), old.root(50.0)))

    assert stack.spend() == {"a": 2}


def test_foreign_and_damaged_spans_change_nothing(stack):
    host = Trace("host")
    odd_labels = {"label.a.b": "1", "label.a-b": "2", "label.名前": "名" * 5000, "label.": ""}
    stack.send(
        request(
            host.span("run", {"agent": "host", "total_cost_usd": 7.0}),
            host.span("agent", {"gen_ai.agent.name": "host", "iteration": 1}),
            host.span("validation", {"fullsend.cost_usd": 7.0}),
            *(Trace("good").root(bad) for bad in (math.nan, math.inf, -1.0, "7", True)),
            Trace("good").upstream_root(math.nan),
            Trace("good", **odd_labels).root(1.5),
        )
    )

    assert stack.spend() == {"good": 1.5}
    assert stack.values('count(fullsend_spend_usd{cost_source="unknown"})') == {"": 6}


@pytest.mark.skipif(not UPSTREAM_TRACES.is_dir(), reason="needs ../shared")
def test_upstreams_own_trace_files_are_read(stack):
    for name in ("complete", "missing-cost", "prescript-skipped"):
        stack.send(json.loads((UPSTREAM_TRACES / f"{name}.jsonl").read_text()))
    stack.drain()

    roots = 'fullsend_spend_usd{span="run", agent="triage", work_item="acme/demo#1"}'
    assert stack.values(roots, by="cost_source") == {"reported": 0.54, "unknown": 0}
    assert stack.values('count(fullsend_spend_usd{span="run"})') == {"": 2}
