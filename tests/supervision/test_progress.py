"""`--progress`, which shows a person what the agent does."""

import json
import re
from pathlib import Path

import pytest

from support import RECORDINGS, cli, metrics, run_dir


def progress(file):
    return cli("run", "--progress", "--model", "gpt-5.5", "cat", file).stdout.splitlines()


@pytest.mark.parametrize("agent", ["claude", "codex", "pi", "opencode", "gemini"])
def test_each_message_and_tool_call_has_a_line_and_the_answer_follows(agent):
    file = RECORDINGS / agent / "success.jsonl"
    *steps, gap, answer = progress(file)
    kinds = [re.fullmatch(r"\[[^]]+\] (says|tool): .+", step)[1] for step in steps]
    assert kinds == ["says", "tool", "says", "tool", "tool", "says"]
    assert steps[0].endswith("says: I will list the files.")
    assert "README.md" in steps[3] + steps[4]
    assert gap == ""
    assert answer == "It is a tiny demo repo."
    assert (run_dir() / "iteration-1/output.jsonl").read_bytes() == file.read_bytes()
    assert metrics()["spend_usd"] > 0


def test_each_line_has_the_spend_so_far():
    lines = progress(RECORDINGS / "pi/success.jsonl")
    assert lines[1] == "[$0.0359] tool: bash ls"
    assert lines[-3] == "[$0.0539] says: It is a tiny demo repo."


def test_spend_that_lacks_output_tokens_is_shown_as_a_lower_bound():
    *steps, ending = progress(RECORDINGS / "claude/budget_exceeded.jsonl")
    assert steps and all(step.startswith("[at least $") for step in steps)
    assert re.fullmatch(r"\[\$[\d.]+\] error: Reached maximum budget \(\$[\d.]+\)", ending)


@pytest.mark.parametrize("file", ["claude/json.json", "gemini/json.json"])
def test_output_that_comes_only_at_the_end_shows_its_answer(file):
    assert progress(RECORDINGS / file) == ["", "It is a tiny demo repo."]


def test_an_error_is_shown_in_place_of_an_answer():
    assert "mock error 400" in progress(RECORDINGS / "claude/error_400.jsonl")[-1]


def test_plain_text_is_shown_and_a_cost_line_is_not():
    Path("output").write_text('one\n\n{"total_cost_usd": 1}\n{"a": 1}\nno line feed')
    assert progress("output") == ["one", "", '{"a": 1}', "no line feed"]


def test_the_agents_text_stays_text():
    text = "\x1b[2Jfirst\n::add-mask::x ##[error]y\n\u202elast"
    message = {"usage": {"input_tokens": 5}, "content": [{"type": "text", "text": text}]}
    events = {"type": "assistant", "message": message}, {"type": "result", "is_error": False}
    Path("output").write_text("\n".join(map(json.dumps, events)))
    lines = progress("output")
    assert len(lines) == 5
    assert not re.search("\x1b|::|##\\[|\u202e", "\n".join(lines))
