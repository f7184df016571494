"""Why a run cost what it did, from requests that the HTTP hook reads."""

import json
import time

import httpx
import pytest

from fullsend_otel import Run

from support import cli, metrics, python, root_span, spans
from support.conversation import Conversation
from support.gate import SONNET, Host

# In dollars for a token of claude-sonnet-4-6.
INPUT, OUTPUT, READ, WRITE = 3e-6, 15e-6, 0.3e-6, 3.75e-6


def why():
    return json.loads(cli("show", "--format=json").stdout)["why"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"system": "Be thorough"}, "system_prompt"),
        ({"tools": [{"name": "Read", "input_schema": {}}]}, "tools"),
        ({"model": "claude-sonnet-4-5"}, "model"),
        (None, "pause"),
        ({}, "unknown"),
    ],
)
def test_a_cache_miss_has_its_extra_cost_and_its_cause(change, cause, monkeypatch):
    with Run("fix") as run, run.iteration():
        conversation = Conversation()
        conversation.ask(0, 40_000)
        conversation.ask(40_000, 100)
        if change is None:
            clock = time.monotonic_ns
            monkeypatch.setattr(time, "monotonic_ns", lambda: clock() + 301 * 10**9)
        conversation.ask(0, 40_200, **change or {})
    (miss,) = why()["cache_misses"]
    extra_usd = pytest.approx(40_100 * (WRITE - READ))
    assert (miss["request"], miss["cause"], miss["extra_usd"]) == (3, cause, extra_usd)
    assert spans(name="chat")[2]["attributes"]["fullsend.cache_miss.cause"] == cause
    assert metrics()["cache_miss_usd"] == extra_usd


def test_the_first_request_of_each_conversation_is_no_miss():
    with Run("fix", max_iterations=2) as run:
        for _ in run:
            for task in ("One", "Two"):
                conversation = Conversation(task)
                conversation.ask(0, 40_000)
                conversation.ask(40_000, 100)
    assert why()["cache_misses"] == []
    assert why()["retries"]["iterations_usd"] == pytest.approx(run.result.spend_usd / 2)


@pytest.mark.parametrize("habit", ["window", "window after the task", "clock"])
def test_a_history_whose_start_changes_misses_the_cache(habit):
    with Run("chat") as run, run.iteration():
        conversation = Conversation()
        conversation.ask(0, 30_000)
        conversation.ask(30_000, 10)
        for minute in range(4):
            if habit == "clock":
                conversation.messages[0] = {"role": "user", "content": f"It is 10:0{minute}"}
            elif habit == "window":
                del conversation.messages[:2]
            else:
                del conversation.messages[1:3]
            conversation.ask(1000, 29_010)
    assert [miss["cause"] for miss in why()["cache_misses"]] == ["history"] * 4
    assert metrics()["cache_miss_usd"] == pytest.approx(116_000 * (WRITE - READ), rel=0.001)
    assert "cache writes were never read" in cli("show").stdout


def test_writes_of_lone_requests_that_nobody_read_cost_what_plain_input_would_have_saved():
    with Run("batch") as run, run.iteration():
        Conversation("First").ask(0, 25_000)
        for number in range(3):
            Conversation(f"Document {number}").ask(5000, 20_000)
    misses = why()["cache_misses"]
    assert [(miss["cause"], miss["tokens"]) for miss in misses] == [("never_read", 20_000)] * 4
    assert metrics()["cache_miss_usd"] == pytest.approx(80_000 * (WRITE - INPUT))
    assert "4 cache writes that were never read" in cli("show").stdout


def test_an_hours_write_that_nobody_read_cost_twice_as_much_as_plain_input():
    usage = {"input_tokens": 4, "cache_creation_input_tokens": 10_000, "output_tokens": 1}
    usage["cache_creation"] = {"ephemeral_1h_input_tokens": 10_000}
    with Run("batch") as run, run.iteration():
        for name in "abc":
            asked = {"model": SONNET, "messages": [{"role": "user", "content": name}]}
            reply = {"id": name, "model": SONNET, "type": "message", "usage": usage}
            Host(reply).send("/v1/messages", asked)
    assert metrics()["cache_miss_usd"] == pytest.approx(30_000 * INPUT)


def test_writes_that_are_read_later_or_by_another_conversation_are_no_waste():
    with Run("team") as run, run.iteration():
        conversations = [Conversation(f"Task {number}") for number in range(4)]
        for conversation in conversations:
            conversation.ask(0, 20_000)
        for conversation in conversations:
            conversation.ask(20_000, 3000)
        for number in range(4):
            Conversation(f"Question {number}").ask(5000 * number, 5000)
    assert why()["cache_misses"] == []


def test_a_tool_result_costs_every_request_that_carries_it():
    with Run("fix") as run, run.iteration():
        conversation = Conversation()
        conversation.ask(0, 5000, "a secret " * 4000, "Read")
        conversation.ask(5000, 10_010, "b" * 7000)
        conversation.ask(15_010, 2010)
        for _ in range(3):
            conversation.ask(17_020, 0)
    large, small = why()["tool_results"]
    assert (large["tool"], large["requests"], small["tool"]) == ("Read", 5, "Bash")
    assert large["spend_usd"] == pytest.approx(10_000 * (WRITE + 4 * READ), rel=0.01)
    assert small["spend_usd"] == pytest.approx(2000 * (WRITE + 3 * READ), rel=0.01)
    assert "secret" not in json.dumps([spans(), metrics()])

    head = cli("show").stdout.partition("\n\n")[0]
    assert "Why:       $0.0495  a 36 kB result of Read, in 5 requests\n" in head
    assert "By kind:   $0.0638 cache writes, $0.0213 cache reads, $0.0009 output\n" in head
    cause = "$0.0495 for a 36 kB result of Read, in 5 requests"
    assert run.result.largest_cause == root_span()["attributes"]["fullsend.largest_cause"] == cause


def test_results_that_a_compaction_dropped_cost_no_more():
    with Run("fix") as run, run.iteration():
        conversation = Conversation()
        conversation.ask(0, 5000, "a" * 35_000)
        conversation.ask(5000, 10_010)
        conversation.ask(5000, 500)
        conversation.ask(5500, 10)
    assert [each["requests"] for each in why()["tool_results"]] == [1]


def test_reasoning_and_fees_are_kinds_of_their_own():
    usage = {"input_tokens": 1000, "output_tokens": 300}
    thought = {"input_tokens_details": {}, "output_tokens_details": {"reasoning_tokens": 200}}
    searched = {"server_tool_use": {"web_search_requests": 2}}
    with Run("fix") as run, run.iteration():
        reply = {"id": "a", "model": "gpt-5.5", "object": "response", "status": "completed"}
        asked = {"model": "gpt-5.5", "input": "Hello"}
        Host(reply | {"usage": usage | thought}).send("/v1/responses", asked)
        reply = {"id": "b", "model": SONNET, "type": "message", "usage": usage | searched}
        Host(reply).send("/v1/messages", {"model": SONNET, "messages": []})
    assert why()["by_token_kind"] == pytest.approx(
        {"input": 0.008, "output": 0.0075, "reasoning": 0.006, "fees": 0.02}
        | {"cache_read": 0, "cache_write": 0}
    )


def test_a_failed_request_is_told_of_as_a_retry():
    with Run("fix") as run, run.iteration():
        Host(httpx.Response(529)).send("/v1/messages", {"model": SONNET, "messages": []})
        Conversation().ask(0, 5000)
    assert why()["retries"]["failed_requests"] == 1
    assert "$0.00  retries: 1 failed request" in cli("show").stdout


def test_spend_that_came_as_a_total_is_said_to_be_unexplained():
    cli("run", "--", *python("cost(2)"))
    assert why()["by_token_kind"]["unknown"] == 2
    assert "Not shown: subagents, cache misses and tool results in $2.00" in cli("show").stdout


def test_5000_requests_are_explained_whole():
    def message(number):
        read = 0 if number % 1000 == 0 else 20_000 + 10 * (number - 1)
        usage = {"cache_read_input_tokens": read, "input_tokens": 0, "output_tokens": 10}
        usage["cache_creation_input_tokens"] = 20_000 + 10 * number - read
        body = {"id": f"m{number}", "model": SONNET, "usage": usage, "stop_reason": "tool_use"}
        return {"type": "assistant", "message": body | {"content": []}}

    with Run("long", runtime="claude") as run, run.iteration() as iteration:
        iteration.feed([message(number) for number in range(5000)])
    explained = why()
    assert sorted(miss["request"] for miss in explained["cache_misses"]) == [1001, 2001, 3001, 4001]
    assert explained["requests"] == 5000 and "unknown" not in explained["by_token_kind"]
    assert sum(explained["by_token_kind"].values()) == pytest.approx(run.result.spend_usd)


def test_the_report_puts_the_agent_with_the_largest_saving_first():
    with Run("steady") as run, run.iteration():
        Conversation().ask(0, 150_000)
    with Run("forgetful") as run, run.iteration():
        conversation = Conversation()
        conversation.ask(0, 20_000)
        conversation.ask(0, 20_000)
    first, second = json.loads(cli("report", "--format=json").stdout)["why"]
    assert (first["agent"], first["cache_misses"]) == ("forgetful", 1)
    assert first["cache_miss_usd"] == pytest.approx(20_000 * (WRITE - READ))
    assert second["by_token_kind"]["cache_write"] == pytest.approx(150_000 * WRITE)
    table = cli("report").stdout.partition("Where the money went\n")[2].splitlines()
    assert table[2].split() == ["forgetful", "1", "$0.0690", "$0.1500", "$0.0003"]


def test_a_stopped_run_names_its_largest_cause(tmp_path):
    summary = tmp_path / "summary.md"
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary)}
    flags = "--max-cost-usd=2.5", "--soft-cap", "--max-iterations=5", "--validate=false"
    done = cli("run", *flags, "--", *python("cost(1)"), env=env)
    assert "largest cause: $2.00 for retries" in done.stderr
    assert r"Largest cause: \$2.00 for retries" in summary.read_text()
