"""The real CLIs give a last answer at the cap, and are resumed. A loop of theirs is stopped."""

import re
from pathlib import Path

import pytest

from support import COMMAND, metrics, run_dirs, spans
from support.agents import command, default_command, run_in_repo, tool_call, wrap
from support.model_api import billed, model_api, served

pytestmark = pytest.mark.agents

AGENTS = ["claude", "codex", "pi", "opencode", "gemini"]
LAST = "Three tests are fixed, and three remain."
LAST_ANSWER = {"when": "[fullsend-otel]", "text": LAST, "usage": {"output": 200}, "repeat": True}
# About ten cents of each agent's model.
OUTPUT = {"claude": 6000, "codex": 3000, "pi": 6000, "opencode": 6000, "gemini": 7500}
JSON_FLAGS = ("--output-format", "stream-json", "--verbose", "--json", "--mode", "--format", "json")


def work(name, **more):
    return {"tools": [tool_call(name, "{n}")], "usage": {"output": OUTPUT[name]}, **more}


def plain(name):
    return [word for word in command(name) if word not in JSON_FLAGS] + ["-p"] * (name == "pi")


def assert_wrapped_up(done, least=0.6):
    print(f"${billed():.3f} served")
    assert done.returncode == 124, done.stderr
    assert LAST in done.stdout, done.stderr
    assert least <= billed() <= 1
    assert not any(entry.get("truncated") for entry in served())
    assert (metrics()["outcome"], metrics()["stop_reason"]) == ("degraded", "max_cost_usd")
    assert "asked to wrap up" in metrics()["reason"]
    assert done.stderr.index("warning: spend is") < done.stderr.index("degraded")
    assert LAST not in str(spans())


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_ends_with_its_own_last_answer(name):
    with model_api([LAST_ANSWER, work(name, repeat=True)], sized=True) as url:
        done = wrap(name, url, "--max-cost-usd", 1, "--progress", *command(name))
    assert_wrapped_up(done)
    assert done.stdout.endswith(f"\n\n{LAST}\n")
    assert spans(name="agent")[0]["attributes"]["exit_code"] == 0
    before, last = served()[-2:]
    prompt = sum(before["usage"][kind] for kind in ("input", "cache_read", "cache_write"))
    assert last["usage"]["cache_read"] >= 0.98 * prompt


def test_claude_codes_default_model_gives_a_last_answer_behind_a_base_url():
    step = work("claude", repeat=True, thinking="Hm", usage={"output": 3000})
    with model_api([LAST_ANSWER | {"thinking": "Hm"}, step], sized=True) as url:
        done = wrap("claude", url, "--max-cost-usd", 1, "--", *default_command("claude"))
    assert_wrapped_up(done)
    assert {entry.get("status", 200) for entry in served()} == {200}
    # Claude Code prints each block that it gets, and the last reply's thinking is not among them.
    assert done.stdout.count('"type":"thinking"') == len(served()) - 1


def test_subagents_wrap_up_and_the_main_agent_has_the_last_word():
    def subagent(number):
        task = {"description": "Look", "prompt": f"PART {number}", "run_in_background": False}
        return {"name": "Agent", "input": {**task, "subagent_type": "general-purpose"}}

    steps = [
        {**LAST_ANSWER, "when": "My part is half done"},
        {**LAST_ANSWER, "text": "My part is half done"},
        {"tools": [subagent(number) for number in range(3)], "usage": {"output": 300}},
        work("claude", repeat=True, delay=0.3),
    ]
    with model_api(steps, sized=True) as url:
        done = wrap("claude", url, "--max-cost-usd", 1, *plain("claude"), "--allowedTools", "Agent")
    assert_wrapped_up(done)
    last = Path(f"request_{served()[-1]['n']}.json").read_text()
    assert last.count("My part is half done") >= 2 and "[fullsend-otel]" in last


def test_a_signed_request_is_not_altered_and_claudes_hook_adds_the_note():
    on_bedrock = {
        "CLAUDE_CODE_USE_BEDROCK": "1",
        "AWS_REGION": "us-east-1",
        "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1",
        "ANTHROPIC_CUSTOM_HEADERS": "x-amz-content-sha256: dummy",
    }
    with model_api([LAST_ANSWER, work("claude", repeat=True)], sized=True) as url:
        env = on_bedrock | {"ANTHROPIC_BEDROCK_BASE_URL": url}
        done = wrap("claude", url, "--max-cost-usd", 1, "--", *plain("claude"), env=env)
    assert_wrapped_up(done, least=0.5)
    assert len({entry["limit"] for entry in served()}) == 1


@pytest.mark.parametrize("form", [command, plain])
@pytest.mark.parametrize("name", AGENTS)
def test_a_job_is_stopped_resumed_and_verified(name, form):
    going_on = {"when": "budget has been raised", "text": "Done.", "usage": {"output": 50}}
    steps = [
        {**LAST_ANSWER, "unless": "budget has been raised"},
        *[work(name)] * {"claude": 15, "pi": 17}.get(name, 16),
        going_on,
    ]
    flags = "--max-cost-usd", 1, "--validate", "grep -q 'Done[.]' $FULLSEND_RUN_DIR/*/output.jsonl"
    with model_api(steps, sized=True) as url:
        stopped = wrap(name, url, *flags, "--", *form(name))
        assert stopped.returncode == 124, stopped.stderr
        first_requests = len(served())
        # A later conversation in the same directory is not the one to go on with.
        with model_api([{"text": "Hi", "repeat": True}], Path("home")) as other:
            run_in_repo(name, other, form(name))
        advice = re.search(r"to go on: fullsend-otel (.*)\n\Z", stopped.stderr)[1]
        resumed = run_in_repo(name, url, [*COMMAND, *advice.split()])
    assert resumed.returncode == 0, resumed.stderr
    first, second = sorted(map(metrics, run_dirs()), key=lambda run: run["started_at"])
    print(f"${first['spend_usd']:.3f} and ${second['spend_usd']:.3f} of ${billed():.3f}")
    assert second["resumes"] == first["run_id"]
    assert 1.45 < second["job_spend_usd"] == pytest.approx(billed(), abs=0.005)
    assert served()[first_requests]["bytes"] > served()[3]["bytes"]


@pytest.mark.parametrize("way", ["--proxy", "--no-proxy"])
@pytest.mark.parametrize("name", ["claude", "codex", "pi", "opencode"])
def test_a_loop_of_one_tool_call_is_stopped(name, way):
    changing = {"tools": [tool_call(name, "$RANDOM$$")], "delay": 0.1}
    same = {"tools": [tool_call(name, "same")], "repeat": True, "delay": 0.5}
    argv = plain(name) if way == "--proxy" else command(name)
    with model_api([*[changing] * 7, same], sized=True) as url:
        flags = way, "--max-cost-usd", 9, "--stop-if-stuck", 3, "--max-iterations", 2
        done = wrap(name, url, *flags, "--", *argv)
    assert done.returncode == 124, done.stderr
    assert (metrics()["stop_reason"], metrics()["iterations"]) == ("stuck", 1)
    assert len(served()) in ((12,) if way == "--proxy" else (11, 12, 13))
