"""Codex's rollout files, which hold what its output leaves out."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path

import pytest

from fullsend_otel import Run

from support import RECORDINGS, cli, metrics, spans
from support.agents import read


def rollout(*totals, timestamp=None, thread="thread-1"):
    """Append to Codex's rollout file as it does: the model, then the total after each request."""
    path = Path(os.environ["CODEX_HOME"], f"sessions/2026/01/01/rollout-0-{thread}.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    usages = [{"total_token_usage": {"input_tokens": total}} for total in totals]
    entries = [
        ("event_msg", {"type": "task_started"}),
        ("turn_context", {"model": "gpt-5.5"}),
        *(("event_msg", {"type": "token_count", "info": usage}) for usage in usages),
    ]
    with path.open("a") as file:
        for kind, payload in entries:
            when = timestamp or datetime.now(UTC).isoformat()
            print(json.dumps({"timestamp": when, "type": kind, "payload": payload}), file=file)


THREAD = {"type": "thread.started", "thread_id": "thread-1"}


def test_a_killed_codex_is_charged_its_own_requests_from_the_rollout_file(caplog):
    rollout(50_000, timestamp="2026-01-01T00:00:00Z")
    with Run("test") as run, run.iteration() as iteration:
        iteration.feed(THREAD)
        rollout(250_000, 250_000, 450_000)
    assert run.result.spend_usd == 2
    assert len(spans(name="chat gpt-5.5")) == 2
    assert caplog.text == ""


def test_two_codex_conversations_may_share_one_output():
    with Run("test") as run, run.iteration() as iteration:
        iteration.feed(THREAD)
        iteration.feed({**THREAD, "thread_id": "thread-2"})
        rollout(200_000)
        rollout(100_000, thread="thread-2")
        for total in (200_000, 100_000):
            iteration.feed({"type": "turn.completed", "usage": {"input_tokens": total}})
    assert run.result.spend_usd == 1.5


def test_a_turn_that_ran_before_the_iteration_is_not_free():
    rollout(50_000, timestamp="2026-01-01T00:00:00Z")
    rollout(250_000, timestamp="2026-01-01T00:01:00Z")
    assert (
        read(THREAD, {"type": "turn.completed", "usage": {"input_tokens": 250_000}}).spend_usd == 1
    )


def test_without_the_rollout_file_codex_falls_back_with_one_warning():
    flags = ["--hard-cap", "--max-cost-usd", 0.1, "--max-iterations", 5, "--model", "gpt-5.5"]
    done = cli("run", *flags, "--validate", "false", "cat", RECORDINGS / "codex/success.jsonl")
    assert done.returncode == 124
    assert metrics()["iterations"] == 2
    assert done.stderr.count("rollout file") == 1


def test_codex_output_that_lags_turns_behind_the_rollout_file_counts_once():
    with Run("test") as run, run.iteration() as iteration:
        rollout(100_000, 200_000)
        rollout(300_000, 400_000)
        for total in (200_000, 400_000):
            iteration.feed([THREAD, {"type": "turn.completed", "usage": {"input_tokens": total}}])
    assert run.result.spend_usd == 2
    assert run.result.spent["turns"] == 4


def write(*entries, thread="thread-1"):
    path = Path(os.environ["CODEX_HOME"], f"sessions/2026/01/01/rollout-0-{thread}.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    now = datetime.now(UTC).isoformat()
    with path.open("a") as file:
        for kind, payload in [("turn_context", {"model": "gpt-5.5"}), *entries]:
            print(json.dumps({"timestamp": now, "type": kind, "payload": payload}), file=file)


def record(tokens, so_far, thread="thread-1"):
    usage = {"usage": {"input_tokens": tokens}, "thread_token_usage": {"input_tokens": so_far}}
    return "token_usage_record", {"thread_id": thread, "response_id": f"r{so_far}", **usage}


def total(last, so_far):
    info = {"last_token_usage": {"input_tokens": last}}
    info["total_token_usage"] = {"input_tokens": so_far}
    return "event_msg", {"type": "token_count", "info": info}


def item(**fields):
    return {"type": "item.completed", "item": {"id": "item_0", **fields}}


def turn(rollouts, printed_total, *items):
    """One turn at $5 a million tokens. With no total, the output is cut before the turn's end."""
    with Run("test") as run, run.iteration() as iteration:
        for thread, entries in rollouts.items():
            write(*entries, thread=thread)
        end = [{"type": "turn.completed", "usage": {"input_tokens": printed_total}}]
        iteration.feed("\n".join(map(json.dumps, [THREAD, *items, *end[: bool(printed_total)]])))
    return run.result


K = 100_000


@pytest.mark.parametrize(
    ("entries", "printed", "spend"),
    [
        ([record(K, K), total(K, K), record(K, 2 * K), total(0, K)], K, 1),
        ([record(K, 9 * K), total(K, 9 * K)], 9 * K, 0.5),
        ([record(K, K, "parent"), total(K, K), record(K, 2 * K), total(K, 2 * K)], 2 * K, 0.5),
        ([total(K, 9 * K)], 9 * K, 0.5),
        ([record(K, K), record(K, K), total(K, K)], K, 0.5),
    ],
    ids=["compaction", "fork", "copied history", "fork by an older version", "written twice"],
)
def test_each_request_is_charged_from_its_own_record(entries, printed, spend):
    result = turn({"thread-1": entries}, printed)
    assert result.spend_usd == pytest.approx(spend)
    assert result.cost_source == "estimated"


def test_the_service_tier_sets_the_price():
    settings = {"type": "thread_settings_applied", "thread_settings": {"service_tier": "priority"}}
    assert turn({"thread-1": [("event_msg", settings), record(K, K)]}, K).spend_usd == 1.25


def test_a_rerouted_request_is_priced_as_the_model_that_answered():
    rerouted = item(type="error", message="model rerouted: gpt-5.5 -> gpt-5.4 (Overloaded)")
    assert turn({"thread-1": [record(K, K)]}, K, rerouted).spend_usd == 0.25
    assert metrics()["model"] == "gpt-5.4"


def test_a_web_search_has_a_fee():
    result = turn({"thread-1": [record(K, K)]}, K, item(type="web_search", query="x"))
    assert result.spend_usd == pytest.approx(0.51)


SPAWN = item(type="collab_tool_call", tool="spawn_agent", receiver_thread_ids=["child"])


def test_subagents_and_their_subagents_are_followed():
    spawn = "event_msg", {"type": "item_completed", "item": {"agent_thread_id": "grandchild"}}
    rollouts = {
        "thread-1": [record(K, K)],
        "child": [record(K, K), spawn, record(2 * K, 2 * K, "child")],
        "grandchild": [record(K, K, "grandchild")],
        "stranger": [record(K, K, "stranger")],
    }
    result = turn(rollouts, K, SPAWN)
    assert result.spend_usd == pytest.approx(2)
    assert result.cost_source == "estimated"


@pytest.mark.parametrize(
    ("entries", "printed", "items"),
    [
        ([record(K, K)], K, [SPAWN]),
        ([record(K, K), ("response_item", {"type": "function_call_output"})], 0, []),
    ],
    ids=["a subagent with no file", "a request in flight"],
)
def test_a_sign_of_missed_spend_makes_a_lower_bound(entries, printed, items, caplog):
    result = turn({"thread-1": entries}, printed, *items)
    assert result.spend_usd == 0.5
    assert result.cost_source == "unknown"
    assert len(caplog.records) == 1
