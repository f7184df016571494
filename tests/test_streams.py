"""Output of kinds that no recording shows."""

import json
import os
import random
from datetime import UTC, datetime
from itertools import zip_longest
from pathlib import Path

import pytest

from fullsend_otel import Run

from support import RECORDINGS, cli, metrics, spans

SUCCESS = (RECORDINGS / "claude/success.jsonl").read_text()


def read(*lines, **arguments):
    with Run("test", **arguments) as run, run.iteration() as iteration:
        for line in lines:
            iteration.feed(line)
    return run.result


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


@pytest.mark.parametrize("figure", ["NaN", "-0.05", '"0.05"', "null"])
def test_a_result_with_a_bad_cost_is_priced_from_its_tokens(figure):
    result = read(SUCCESS.replace('"total_cost_usd":0.053925', f'"total_cost_usd":{figure}'))
    assert (result.total_cost_usd, result.cost_source) == (0, "estimated")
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
    words = cli("run", "--hard-cap", "--max-cost-usd", 9, *agent).stderr
    assert ("cannot see Claude Code's output tokens" in words) == warns


def test_a_scripts_own_total_covers_the_agent_that_it_ran():
    result = read(
        (RECORDINGS / "codex/success.jsonl").read_text(), {"total_cost_usd": 0.06}, model="gpt-5.5"
    )
    assert (result.spend_usd, result.cost_source) == (0.06, "reported")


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

    result = read(*map(request, range(3000)))
    chats = [span["attributes"] for span in spans(name="chat")]
    assert (len(chats), len(spans(name="execute_tool"))) == (1024, 1024)
    assert sum(chat["gen_ai.usage.input_tokens"] for chat in chats) == 30_000
    assert (result.spent["tool_calls"], result.spent["tokens"]) == (3000, 45_000)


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
    assert (done.returncode, metrics()["iterations"], done.stderr.count("rollout file")) == (
        124,
        2,
        1,
    )


def test_codex_output_that_lags_turns_behind_the_rollout_file_counts_once():
    with Run("test") as run, run.iteration() as iteration:
        rollout(100_000, 200_000)
        rollout(300_000, 400_000)
        for total in (200_000, 400_000):
            iteration.feed([THREAD, {"type": "turn.completed", "usage": {"input_tokens": total}}])
    assert (run.result.spend_usd, run.result.spent["turns"]) == (2, 4)


@pytest.mark.parametrize(
    ("first", "second", "source"),
    [
        ("codex/turn_failed.jsonl", "codex/success.jsonl", "unknown"),
        ("codex/sigkill.jsonl", "claude/success.jsonl", "unknown"),
        ("codex/failed_before_resume.jsonl", "codex/resume_after_failure.jsonl", "estimated"),
        ("gemini/success.jsonl", "gemini/success.jsonl", "estimated"),
    ],
)
def test_a_start_that_gave_no_usage_makes_the_cost_a_floor(first, second, source, caplog):
    outputs = ((RECORDINGS / file).read_text() for file in (first, second))
    result = read(*outputs, model="gpt-5.5", max_cost_usd=9)
    assert (result.cost_source, result.spend_usd > 0) == (source, True)
    assert ("ended before it gave its usage" in caplog.text) == (source == "unknown")


def test_a_gemini_that_was_cut_off_is_not_hidden_by_the_next():
    lines = (RECORDINGS / "gemini/success.jsonl").read_text().splitlines()
    assert read(lines[:-1], lines).cost_source == "unknown"
