"""docs/reference/trace.md lists exactly what is emitted."""

import re
import shlex
import shutil
from contextlib import ExitStack
from contextvars import copy_context
from pathlib import Path

import httpx
import pytest
from opentelemetry.sdk.trace import TracerProvider

from fullsend_otel import Run, ToolBudget, idempotent, instrument_http
from fullsend_otel._run import progress

from support import COMMAND, RECORDINGS, ROOT, cli, costing, metrics, run_dirs, spans, wait_for
from support.budgets import define, overspend_lately
from support.conversation import Conversation
from support.gate import Host
from support.plans import claude_headers

PROGRESS = ("run", "agent", "progress", "budget_warning")
LABELS = {"KEY": "v"}
# An imported run keeps this.
FULLSENDS_OWN = ("fullsend.security_trace_id",)


def table(heading):
    section = (
        (ROOT / "docs/reference/trace.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    )
    return [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| `")]


def names(cell):
    return re.findall("`(.*?)`", cell)


def paths(value, path=""):
    if path == "usd_by_token_kind":
        return {f"{path}.KIND"}
    if not isinstance(value, dict) or path in ("labels", "after_outer_run.per_model_usage"):
        return {re.sub(r"^(per_model_usage)\..*\.", r"\1.MODEL.", path)}
    return {each for key in value for each in paths(value[key], f"{path}.{key}".lstrip("."))}


@pytest.fixture
def runs(monkeypatch):
    """Between them, these do everything that leaves a mark."""
    monkeypatch.setenv("CI_JOB_URL", "https://ci.test/1")
    monkeypatch.setattr(progress, "_IDLE_PROGRESS_SECONDS", 0)
    define("{name: all, window: month, max_cost_usd: 9, warn_at: 0.1}")
    overspend_lately("all")
    limits = {"max_cost_usd": 1, "hard_cap": True, "budgets": "budgets.yaml"}
    with Run(steps=["a", "b", "c", "d"], labels=LABELS, **limits) as run:
        for iteration in run:
            if iteration.step == "a":
                iteration.record(cost_usd=0.01)
                act, tools = idempotent(lambda: None), ToolBudget(1)
                act(), act(), tools.allow(), tools.allow()
            elif iteration.step == "b":
                iteration.feed((RECORDINGS / "claude/sigkill.jsonl").read_bytes())
            else:
                tokens = {"output_tokens": 2, "reasoning_tokens": 1}
                iteration.record(cost_usd=2, model="claude-sonnet-4-6", turns=2, **tokens)
                wait_for(lambda: spans(name="budget_warning"))
                iteration.succeed()
                iteration.check()
            iteration.succeed()
    cli("run", "--validate", shlex.join([*COMMAND, "run", "true"]), "true")
    unpriced = "cat", RECORDINGS / "pi/unpriced_model.jsonl"
    cli(
        "run", "--no-proxy", "--max-cost-usd=1", "--max-iterations=2", "--validate=false", *unpriced
    )
    cli("resume", "--usd", 1)
    cli("import", RECORDINGS / "fullsend/skipped")
    reply = httpx.MockTransport(lambda _: httpx.Response(200, json={"usage": {"input_tokens": 1}}))
    no_usage = httpx.MockTransport(lambda _: httpx.Response(200, json={}))
    error = httpx.MockTransport(lambda _: httpx.Response(500))
    for transport in (reply, no_usage, error):
        with instrument_http(), Run(max_cost_usd=1) as run, run.iteration():
            ask = {"model": "claude-sonnet-4-6", "messages": []}
            httpx.Client(transport=transport).post("https://model.test/v1/messages", json=ask)
    with Run() as run, run.iteration():
        on_a_plan = httpx.Response(
            200, json={"usage": {"input_tokens": 1}}, headers=claude_headers(0)
        )
        Host(lambda _: on_a_plan).send("/v1/messages", ask)
    with Run(labels=LABELS) as run, run.iteration() as iteration:
        conversation = Conversation()
        conversation.ask(0, 5000, "a" * 9000)
        conversation.ask(1000, 7000)
        used = {"input_tokens": 1, "server_tool_use": {"web_search_requests": 1}}
        message = {"id": "a", "model": "claude-sonnet-4-6", "usage": used, "stop_reason": "x"}
        iteration.feed({"type": "assistant", "message": message, "parent_tool_use_id": "b"})
    cli("run", "--max-iterations=2", "--validate=false", *costing(1))
    with Run("stopped", tracer_provider=TracerProvider()) as run, run.iteration():
        wait_for((run.result.run_dir / "run-telemetry.jsonl").exists)
        cli("stop", "fs-sto", "--reason=x")
    with ExitStack() as outliving, Run():
        copy_context().run(outliving.enter_context, Run())
    source = Path("fs-cod-0123456789ab/iteration-1")
    source.mkdir(parents=True)
    shutil.copy(RECORDINGS / "claude/success.jsonl", source / "output.jsonl")
    cli("import", source.parent)
    return run_dirs()


def test_the_reference_equals_what_is_emitted(runs):
    emitted = [span for run in runs for span in spans(run)]
    documented = {
        (kind, name)
        for attributes, kinds, _ in table("Attributes")
        for name in names(attributes)
        for kind in kinds.split(", ")
    }
    seen = {(span["name"].split()[0], name) for span in emitted for name in span["attributes"]}
    assert documented == {
        ("totals" if kind in PROGRESS and ("totals", name) in documented else kind, name)
        for kind, name in seen
        if kind != "sandbox_create" and name not in FULLSENDS_OWN
    }

    of_budgets = {name for kind, name in documented if kind == "shared_budget"}
    of_budgets.remove("fullsend.run_id")
    events = {
        event: set(names(keys)) if keys.startswith("`") else of_budgets
        for row, keys, _ in table("Events")
        for event in names(row)
    }
    del events["fullsend.shared_budget_reduced"]  # it takes a lapsed lease: see tests/budgets
    seen = [event for span in emitted for event in span["events"]]
    assert {(name, key) for name, keys in events.items() for key in keys} == {
        (event["name"], key) for event in seen for key in event["attributes"]
    }

    assert {key for keys, _ in table("metrics.json") for key in names(keys)} == {
        path for run in runs for path in paths(metrics(run))
    }
