"""Every recording of a real CLI, against what the mock server really served."""

import json
import shlex

import pytest
from genai_prices import Usage, calc_price

from fullsend_otel import Run

from support import RECORDINGS, events, metrics, spans

CASES = {case["file"]: case for case in json.loads((RECORDINGS / "expected.json").read_text())}
COUNTERS = ("input", "output", "cache_read", "cache_write")

NO_FINAL_OUTPUT = "with no result and no partial messages, Claude Code gives no output counts"
NO_USAGE = "the stream holds no usage"
BASELINE = "the total includes an earlier invocation, which this stream alone does not show"
# What the stream holds, where that is not the truth: input, output, cache read, cache write.
EXCEPTIONS = {
    "claude/sigkill.jsonl": (NO_FINAL_OUTPUT, (1600, 0, 17500, 9900)),
    "claude/sigkill_before_resume.jsonl": (NO_FINAL_OUTPUT, (1600, 0, 17500, 9900)),
    "claude/sigterm_before_resume.jsonl": (NO_FINAL_OUTPUT, (1600, 0, 17500, 9900)),
    "claude/sigkill_in_tool.jsonl": (NO_FINAL_OUTPUT, (1500, 0, 8000, 9500)),
    "claude/sigterm_in_tool.jsonl": (NO_FINAL_OUTPUT, (1500, 0, 8000, 9500)),
    "claude/sigint.jsonl": ("it guesses 6 tokens for the cut answer", (1600, 376, 17500, 9900)),
    "claude/sigterm_json.json": (NO_USAGE, (0, 0, 0, 0)),
    "claude/resume_json_second.json": (BASELINE, (2100, 490, 27400, 10100)),
    "codex/resume_second.jsonl": (BASELINE, (6200, 780, 16100, 0)),
    "codex/resume_after_failure.jsonl": (BASELINE, (5200, 440, 5800, 0)),
    "codex/failed_before_resume.jsonl": (NO_USAGE, (0, 0, 0, 0)),
    "codex/turn_failed.jsonl": (NO_USAGE, (0, 0, 0, 0)),
    "codex/sigint.jsonl": (NO_USAGE, (0, 0, 0, 0)),
    "codex/sigkill.jsonl": (NO_USAGE, (0, 0, 0, 0)),
    "codex/sigterm_in_tool.jsonl": (NO_USAGE, (0, 0, 0, 0)),
    "opencode/success.jsonl": ("it hides the title request", (1600, 450, 17500, 9900)),
    "opencode/error_400.jsonl": ("it hides the title request", (1200, 150, 0, 8000)),
    "opencode/openai_reasoning.jsonl": ("it hides the title request", (700, 250, 4800, 0)),
    "opencode/subagent.jsonl": ("it hides subagents and the title", (1300, 230, 9500, 8400)),
}
# This invocation's cost, where the last total in the stream is something else.
OWN_COST = {
    "claude/clear_between_messages.jsonl": 0.059745,
    "claude/resume_after_sigterm.jsonl": 0.00582,
    "claude/resume_second.jsonl": 0.00582,
    "claude/resume_budget.jsonl": 0.0417,
}
# The stream shows that it lacks some usage.
FLOORS = {
    *(file for file, (cause, _) in EXCEPTIONS.items() if cause == NO_FINAL_OUTPUT),
    *("claude/sigkill_partial.jsonl", "pi/sigint.jsonl", "pi/sigkill.jsonl"),
    "opencode/subagent.jsonl",
}
UNPRICED = {"codex/unknown_model.jsonl", "pi/unpriced_model.jsonl"}


def replay(*files, **arguments):
    with Run("replay", max_iterations=len(files), **arguments) as run:
        for iteration, file in zip(run, files, strict=False):
            for line in (RECORDINGS / file).read_bytes().splitlines():
                iteration.feed(line)
    return run.result


def counted():
    usage = metrics()["token_usage"]
    return usage["input"], usage["output"], usage["cache_read"], usage["cache_creation"]


def served(case):
    groups = list(case["served"].values())
    if case["runtime"] in ("claude", "pi"):  # only the Anthropic API tells a cut request's input
        groups += case["served_incomplete"].values()
    return tuple(sum(group.get(counter, 0) for group in groups) for counter in COUNTERS)


def listed_price(model, tokens):
    uncached, output, read, write = tokens
    usage = Usage(
        input_tokens=uncached + read + write,
        output_tokens=output,
        cache_read_tokens=read,
        cache_write_tokens=write,
    )
    return float(calc_price(usage, model).total_price)


@pytest.mark.parametrize("file", CASES)
def test_cost_and_tokens_equal_the_truth(file):
    case = CASES[file]
    words = shlex.split(case["command"])
    model = words[words.index("-m") + 1] if case["runtime"] in ("codex", "opencode") else None
    result = replay(file, model=model)

    tokens = EXCEPTIONS[file][1] if file in EXCEPTIONS else served(case)
    assert counted() == tokens
    assert (tokens == served(case)) == (file not in EXCEPTIONS)
    reported = OWN_COST.get(file, case["reported_cost_usd"] or 0)
    assert result.total_cost_usd == pytest.approx(reported, abs=1e-12)
    if file in UNPRICED or not any(tokens):
        source, spend = "unknown", 0
    elif not reported or (case["runtime"] == "pi" and case["served_incomplete"]):
        source, spend = "estimated", listed_price(next(iter(case["served"])), tokens)
    else:
        source, spend = "reported", reported
    assert result.cost_source == ("unknown" if file in FLOORS else source)
    assert result.spend_usd == pytest.approx(spend)
    assert "fullsend.cost_mismatch" not in events()

    def total(key):
        return sum(span["attributes"].get(key, 0) for span in spans())

    assert total("gen_ai.usage.input_tokens") == tokens[0] + tokens[2] + tokens[3]
    assert total("gen_ai.usage.output_tokens") == tokens[1]
    assert total("fullsend.request.spend_usd") == pytest.approx(result.spend_usd)


@pytest.mark.parametrize("file", [f for f in CASES if f.endswith("l") or "gemini" in f])
def test_tool_calls_are_counted(file):
    replay(file)
    assert metrics()["tool_calls"] == CASES[file]["tool_calls"]


@pytest.mark.parametrize("file", [f for f in CASES if (RECORDINGS / f).stat().st_size])
def test_a_failure_in_the_stream_is_seen(file):
    case = CASES[file]
    replay(file)
    failed = bool(case["exit_code"]) or file in ("claude/sigint.jsonl", "pi/error_400.jsonl")
    if file == "gemini/sigterm.jsonl":
        failed = '"status":"error"' in (RECORDINGS / file).read_text()
    (agent,) = spans(name="agent")
    assert agent["attributes"].get("fullsend.transcript_error", False) == failed
    assert agent["attributes"]["fullsend.runtime"] == case["runtime"]


@pytest.mark.parametrize(
    "files",
    [
        ("claude/resume_json_first.json", "claude/resume_json_second.json"),
        ("claude/resume_first.jsonl", "claude/resume_second.jsonl", "claude/resume_budget.jsonl"),
        ("codex/resume_first.jsonl", "codex/resume_second.jsonl"),
        ("codex/failed_before_resume.jsonl", "codex/resume_after_failure.jsonl"),
        ("pi/resume_first.jsonl", "pi/resume_second.jsonl"),
    ],
)
def test_a_conversation_resumed_within_the_run_is_counted_once(files, caplog):
    result = replay(*files, model="gpt-5.5")
    truth = tuple(map(sum, zip(*(served(CASES[file]) for file in files), strict=True)))
    assert counted() == truth
    assert result.spend_usd == pytest.approx(listed_price(metrics()["model"], truth))
    assert "may include spend" not in caplog.text


def test_an_unknown_baseline_is_over_counted_with_a_warning(caplog):
    assert replay("claude/resume_json_second.json").total_cost_usd == 0.059745
    assert "may include spend from before this iteration" in caplog.text


@pytest.mark.parametrize(
    "file", ["claude/json.json", "claude/success.jsonl", "codex/success.jsonl"]
)
def test_a_repeated_session_id_is_not_taken_for_a_free_resume(file):
    once = replay(file, model="gpt-5.5").spend_usd
    assert replay(file, file, file, model="gpt-5.5").spend_usd == pytest.approx(3 * once)
    assert once > 0
