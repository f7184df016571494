"""Output of kinds that no recording shows."""

import json
import random
from itertools import zip_longest
from pathlib import Path

import pytest

from fullsend_otel import Run

from support import RECORDINGS, cli, metrics, spans
from support.agents import read, recorded

SUCCESS = (RECORDINGS / "claude/success.jsonl").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SUCCESS.splitlines()[-1],
        SUCCESS.replace("\n", "\r\n\r\n"),
        "npm warn\n{\n[\n[INFO] x\n" + SUCCESS + '{"type": "new_kind"}\n{"type": []}\n{"torn',
        "\n".join(json.dumps(json.loads(line), indent=2) for line in SUCCESS.splitlines()),
        SUCCESS.replace("tiny demo", "\\ud83d \u2028"),
        "[" * 100_000 + "\n" + SUCCESS,
    ],
    ids=["bom", "crlf", "noise", "indented", "surrogate", "deep"],
)
def test_the_form_of_the_output_does_not_matter(text):
    assert read(text).total_cost_usd == 0.053925


@pytest.mark.parametrize(
    ("said", "error", "source"),
    [(0, "overloaded", "reported"), (1, "overloaded", "unknown"), (0, "stream closed", "unknown")],
)
def test_an_error_before_any_answer_costs_a_known_nothing(said, error, source):
    events = recorded("codex/turn_failed.jsonl")[: 2 + said]
    result = read(events, {"type": "turn.failed", "error": {"message": error}})
    assert result.spend_usd == 0 and result.cost_source == source


@pytest.mark.parametrize("figure", ["NaN", "-0.05", '"0.05"', "null"])
def test_a_result_with_a_bad_cost_is_priced_from_its_tokens(figure):
    result = read(SUCCESS.replace('"total_cost_usd":0.053925', f'"total_cost_usd":{figure}'))
    assert result.total_cost_usd == 0
    assert result.cost_source == "estimated"
    assert result.spend_usd == pytest.approx(0.053925)


def test_older_claude_code_with_several_results():
    lines = map(json.loads, (RECORDINGS / "claude/clear_between_messages.jsonl").open())
    older = [{k: v for k, v in e.items() if k != "model_usage_since_last_result"} for e in lines]
    assert read(*older).total_cost_usd == pytest.approx(0.059745)


def test_a_script_may_run_several_agents():
    files = [
        "claude/sigkill_partial.jsonl",
        "claude/success.jsonl",
        "pi/success.jsonl",
        "claude/json.json",
    ]
    result = read(*((RECORDINGS / file).read_text() for file in files))
    assert result.total_cost_usd == pytest.approx(3 * 0.053925)
    assert result.spend_usd - result.total_cost_usd == pytest.approx(0.052725)


def in_session(name, recording):
    return [{**json.loads(line), "session_id": name} for line in (RECORDINGS / recording).open()]


def test_a_result_does_not_settle_the_killed_process_that_it_resumed():
    killed = in_session("one", "claude/sigkill_partial.jsonl")
    result = read(*killed, *in_session("one", "claude/success.jsonl"))
    assert result.spend_usd == pytest.approx(0.052725 + 0.053925)


@pytest.mark.parametrize(
    ("other", "spend"), [("claude/success.jsonl", 0.053925), ("claude/sigkill.jsonl", 0.047175)]
)
def test_two_claude_sessions_may_share_one_output(other, spend):
    both = zip_longest(in_session("one", "claude/success.jsonl"), in_session("two", other))
    result = read(*(event for pair in both for event in pair if event))
    assert result.spend_usd == pytest.approx(0.053925 + spend)


@pytest.mark.parametrize("kind", ["agent_end", "turn.completed", "step_finish", "assistant"])
def test_a_programs_total_counts_whatever_it_calls_the_line(kind):
    assert read({"type": kind, "total_cost_usd": 2}).total_cost_usd == 2


@pytest.mark.parametrize(
    ("recording", "flag", "warns"),
    [
        ("claude/success.jsonl", "--verbose", True),
        ("claude/success.jsonl", "--max-budget-usd", False),
        ("claude/sigkill_partial.jsonl", "--verbose", False),
    ],
)
def test_a_hard_cap_that_cannot_see_output_tokens_says_so(recording, flag, warns):
    agent = ["sh", "-c", 'cat "$0"', RECORDINGS / recording, flag]
    words = cli("run", "--no-proxy", "--max-cost-usd", 9, *agent).stderr
    assert ("cannot see Claude Code's output tokens" in words) == warns


def test_a_scripts_own_total_covers_the_agent_that_it_ran():
    result = read(
        (RECORDINGS / "codex/success.jsonl").read_text(), {"total_cost_usd": 0.06}, model="gpt-5.5"
    )
    assert result.spend_usd == 0.06
    assert result.cost_source == "reported"


def test_feed_takes_many_lines_or_events_but_no_path():
    lines = SUCCESS.splitlines()
    assert read(lines).total_cost_usd == read(map(json.loads, lines)).total_cost_usd == 0.053925
    with pytest.raises(TypeError, match="lines or decoded events"):
        read(RECORDINGS / "claude/success.jsonl")


def test_record_does_not_drop_the_cost_of_an_agents_event():
    with Run("test") as run, run.iteration() as iteration, pytest.raises(ValueError, match="feed"):
        iteration.record(json.loads(SUCCESS.splitlines()[-1]))


def test_a_forced_runtime_ignores_the_others():
    assert read((RECORDINGS / "pi/success.jsonl").read_text(), runtime="codex").spend_usd == 0


def test_detail_spans_are_bounded_and_the_totals_exact():
    def request(number):
        content = [{"type": "tool_use", "id": f"t{number}", "name": "Bash"}]
        usage = {"input_tokens": 10, "output_tokens": 5}
        model = ["claude-sonnet-4-6", "claude-haiku-4-5"][number % 2]
        message = {"id": f"m{number}", "model": model, "usage": usage, "content": content}
        return {"type": "assistant", "message": message}

    result = read(*map(request, range(10_100)))
    chats = [span["attributes"] for span in spans(name="chat")]
    assert (len(chats), len(spans(name="execute_tool"))) == (10_000, 1024)
    assert sum(chat["gen_ai.usage.input_tokens"] for chat in chats) == 101_000
    assert result.spent["tool_calls"] == 10_100
    assert result.spent["tokens"] == 151_500


def test_fields_of_any_type_break_nothing():
    def damaged(value):
        if rng.random() < 0.03:
            return rng.choice([None, -1, 1e308, 10**30, "x", "\ud800", [], [1], {}, True])
        if isinstance(value, dict):
            return {key: damaged(each) for key, each in value.items()}
        return list(map(damaged, value)) if isinstance(value, list) else value

    rng = random.Random(5)
    for file in sorted(RECORDINGS.glob("*/*.jsonl")) * 3:
        lines = [json.dumps(damaged(json.loads(line))) for line in file.read_text().splitlines()]
        result = read(*lines, max_cost_usd=1)
        assert (
            0 <= result.total_cost_usd <= result.spend_usd == metrics(result.run_dir)["spend_usd"]
        )


@pytest.mark.parametrize(
    ("first", "second", "source"),
    [
        ("codex/turn_failed.jsonl", "codex/success.jsonl", "unknown"),
        ("codex/sigkill.jsonl", "claude/success.jsonl", "unknown"),
        ("codex/failed_before_resume.jsonl", "codex/resume_after_failure.jsonl", "estimated"),
        ("gemini/success.jsonl", "gemini/success.jsonl", "estimated"),
    ],
)
def test_a_start_that_gave_no_usage_makes_the_cost_a_lower_bound(first, second, source, caplog):
    outputs = ((RECORDINGS / file).read_text() for file in (first, second))
    result = read(*outputs, model="gpt-5.5", max_cost_usd=9)
    assert result.cost_source == source
    assert result.spend_usd > 0
    assert ("ended before it gave its usage" in caplog.text) == (source == "unknown")


def test_a_gemini_that_was_cut_off_is_not_hidden_by_the_next():
    lines = (RECORDINGS / "gemini/success.jsonl").read_text().splitlines()
    assert read(lines[:-1], lines).cost_source == "unknown"


def claude_message(number, usage, **more):
    message = {"id": "relay", "model": "claude-sonnet-4-6", "usage": usage}
    message["content"] = [{"type": "tool_use", "id": f"t{number}", "name": "Bash"}]
    return {"type": "assistant", "session_id": "s", "message": message, **more}


@pytest.mark.parametrize("told_apart_by", ["size", "request_id", "message_start"])
def test_a_gateway_that_gives_every_response_one_id(told_apart_by):
    events = []
    for number in range(20):
        usage = {"input_tokens": 100_000 + number * (told_apart_by == "size"), "output_tokens": 1}
        more = {"request_id": f"r{number}"} if told_apart_by == "request_id" else {}
        block = claude_message(number, usage, **more)
        if told_apart_by == "message_start":
            start = {"type": "message_start", "message": block["message"] | {"content": []}}
            events.append({"type": "stream_event", "session_id": "s", "event": start})
        events += [block, block]
    result = read(*events)
    assert result.spend_usd == pytest.approx(6, abs=0.001)
    assert result.spent["turns"] == 20


def test_claude_codes_guess_does_not_outrank_the_users_price():
    rates = {"input": 10, "output": 50, "cache_read": 1, "cache_write": 12.5}
    result = read(recorded("claude/unknown_model.jsonl"), prices={"acme-unknown-1": rates})
    assert result.spend_usd == pytest.approx(0.17975)
    assert result.total_cost_usd == 0.0684


def test_a_request_that_claude_code_streams_is_priced_at_its_speed_with_its_searches():
    def spend(**more):
        event = claude_message(1, {"input_tokens": 100_000, "output_tokens": 2000, **more})
        event["message"]["model"] = "claude-opus-4-6"
        return read(event).spend_usd

    assert spend(speed="standard", service_tier="standard") == pytest.approx(0.55)
    assert spend(service_tier="batch") == pytest.approx(0.275)
    assert spend(server_tool_use={"web_search_requests": 3}) == pytest.approx(0.58)


@pytest.mark.parametrize("in_the_result", [False, True])
def test_a_compaction_that_only_iterations_shows_counts_once(in_the_result):
    answer = {"input_tokens": 20_000, "output_tokens": 800}
    compaction = {"type": "compaction", "input_tokens": 150_000, "output_tokens": 4000}
    usage = {**answer, "iterations": [compaction, {"type": "message", **answer}]}
    tokens, cost = ((170_000, 4800), 0.582) if in_the_result else ((20_000, 800), 0.072)
    share = {"inputTokens": tokens[0], "outputTokens": tokens[1], "costUSD": cost}
    last = {"type": "result", "session_id": "s", "total_cost_usd": cost, "usage": usage}
    result = read(claude_message(1, usage), last | {"modelUsage": {"claude-sonnet-4-6": share}})
    assert result.spend_usd == pytest.approx(0.582)
    assert result.total_cost_usd == cost


def pi_usage(cost):
    return {"input": round(cost / 3e-6), "cost": {"total": cost}}


def test_pi_also_spends_inside_tools_and_to_keep_its_cache_warm():
    tool = {"role": "toolResult", "toolCallId": "1", "timestamp": 1, "usage": pi_usage(0.5)}
    warming = {"type": "usage", "kind": "cache_warm", "usage": pi_usage(0.05)}
    result = read(
        recorded("pi/success.jsonl"),
        *({"type": kind, "message": tool} for kind in ("message_start", "message_end")),
        {"type": "entry_appended", "entry": warming},
    )
    assert result.total_cost_usd == pytest.approx(0.053925 + 0.55)
    assert result.spent["turns"] == 3


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("other", ["pi/success.jsonl", "pi/cache_1h.jsonl"])
def test_two_pi_agents_may_share_one_output(other, seed):
    outputs = [recorded("pi/success.jsonl"), recorded(other)]
    apart = sum(read(output).spend_usd for output in outputs)
    turns = [index for index, output in enumerate(outputs) for _ in output]
    random.Random(seed).shuffle(turns)
    result = read([outputs[index].pop(0) for index in turns])
    assert result.spend_usd == pytest.approx(apart)
    assert result.cost_source == "reported"


@pytest.mark.parametrize(("usage", "source"), [(None, "unknown"), (pi_usage(0.3), "reported")])
def test_a_subagent_of_pi_makes_a_lower_bound_unless_its_tool_gives_its_usage(usage, source):
    call = {"toolCallId": "1", "toolName": "subagent"}
    answer = {"role": "toolResult", "timestamp": 1, "usage": usage, **call}
    events = [{"type": "tool_execution_start", **call}, {"type": "message_end", "message": answer}]
    assert read(recorded("pi/success.jsonl"), events).cost_source == source


@pytest.mark.parametrize(
    ("after", "session", "failed"),
    [
        (["error"], "s", True),
        (["stop"], "s", True),
        (["error", "start", "stop"], "s", True),
        (["start", "stop"], "another", False),
    ],
)
def test_an_error_of_opencode_stands_until_another_session_succeeds(after, session, failed):
    def event(word, session=session):
        kind = "step_start" if word == "start" else "step_finish"
        return {"type": kind, "sessionID": session, "part": {"reason": word, "cost": 0.004}}

    read(event("start", "s"), {"type": "error", "sessionID": "s"}, *map(event, after))
    (agent,) = spans(name="agent")
    assert agent["attributes"].get("fullsend.transcript_error", False) == failed


@pytest.mark.parametrize(
    ("file", "lines"),
    [
        ("opencode/subagent.jsonl", None),
        ("opencode/success.jsonl", -1),
        ("claude/success.jsonl", -1),
        ("pi/sigkill.jsonl", None),
    ],
)
def test_a_timeout_with_a_sign_of_missed_spend_shows_a_lower_bound_and_one_warning(file, lines):
    Path("output").write_text("\n".join(recorded(file)[:lines]) + "\n")
    done = cli("run", "-q", "--timeout-minutes", 0.03, "sh", "-c", "cat output; exec sleep 100")
    assert metrics()["cost_source"] == "unknown"
    assert "spent: at least $0.0" in done.stderr
    assert done.stderr.count("the real cost may be higher") == 1
