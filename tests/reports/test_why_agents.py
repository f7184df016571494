"""Each cause of spend, planted in real agents' runs and compared with the server's log."""

import json
from pathlib import Path

import pytest

from support import cli, spans
from support.agents import command, wrap
from support.model_api import RATES, billed, model_api, served

pytestmark = pytest.mark.agents
each_way = pytest.mark.parametrize("way", ["--no-proxy", "--proxy"])
each_agent = pytest.mark.parametrize("name", ["claude", "codex"])

# The server's log tells the steps apart by their output tokens.
MAIN, SUBAGENT, MISS = ({"usage": {"output": tokens}} for tokens in (100, 101, 102))
TASK = "Find the secret recipe"
DELEGATE = {
    "claude": {
        "name": "Agent",
        "input": {
            "description": TASK,
            "prompt": TASK,
            "subagent_type": "general-purpose",
            "run_in_background": False,
        },
    },
    "codex": {
        "name": "spawn_agent",
        "namespace": "multi_agent_v1",
        "input": {"message": TASK, "agent_type": "explorer"},
    },
}


def shell(name, line):
    tool, key = {"claude": ("Bash", "command"), "codex": ("exec_command", "cmd")}[name]
    return {"tools": [{"name": tool, "input": {key: line}}]}


def explained(name, way, steps):
    more = ["--allowedTools", "Agent"] if name == "claude" else []
    with model_api(steps, sized=True) as url:
        done = wrap(name, url, way, "--max-cost-usd=50", "--", *command(name), *more)
    assert done.returncode == 0, done.stderr
    run = json.loads(cli("show", "--format=json").stdout)
    assert run["spend_usd"] == pytest.approx(billed(), rel=0.01)
    return run["why"]


def by_kind(entries):
    kinds = "input", "output", "cache_read", "cache_write"
    return {
        kind: sum(each["usage"][kind] * RATES[each["model"]][place] for each in entries) / 1e6
        for place, kind in enumerate(kinds)
    }


def prompt(entry):
    return sum(entry["usage"][kind] for kind in ("input", "cache_read", "cache_write"))


def near(amount):
    return pytest.approx(amount, rel=0.05, abs=1e-6)


@each_way
@each_agent
def test_planted_causes_are_found_at_their_cost(name, way):
    later, inside = {"when": "seq 4000", **MAIN}, {"unless": "seq 4000", **SUBAGENT}
    why = explained(
        name,
        way,
        [
            {"status": 500},
            shell(name, "seq 4000") | MAIN,
            {"tools": [DELEGATE[name]], **later},
            *(shell(name, f"echo {number}") | inside for number in range(2)),
            {"text": "Found", **inside},
            shell(name, "sleep 4") | later,
            shell(name, "echo more") | later | MISS | {"miss": True},
            {"text": "Done", "repeat": True, **later},
        ],
    )
    log = served()
    main = [each for each in log if each["usage"]["output"] != 101]
    _, _, read, fresh, _ = (rate / 1e6 for rate in RATES[main[0]["model"]])
    assert ["only --proxy" in gap for gap in why["not_shown"]] == [True] * (way == "--no-proxy")
    assert why["by_token_kind"] == near(by_kind(log) | {"reasoning": 0, "fees": 0})

    (subagent,) = why["by_subagent"]
    assert subagent["name"] == {"claude": "general-purpose 1", "codex": "explorer 1"}[name]
    assert subagent["spend_usd"] == near(sum(by_kind([e for e in log if e not in main]).values()))
    (parent,) = spans(name=f"invoke_agent {subagent['name']}")
    assert sum(each.get("parentSpanId") == parent["spanId"] for each in spans()) == 3

    missed = next(place for place, each in enumerate(main) if each["usage"]["output"] == 102)
    (miss,) = why["cache_misses"]
    assert miss["extra_usd"] == near(prompt(main[missed - 1]) * (fresh - read))

    result, *others = why["tool_results"]  # Claude Code adds reminders to some results.
    assert sum(each["spend_usd"] for each in others) < result["spend_usd"] / 10
    tokens = prompt(main[1]) - prompt(main[0])
    assert result["tool"] == shell(name, "")["tools"][0]["name"]
    assert result["spend_usd"] == near(tokens * (2 * fresh + (len(main) - 3) * read))

    if (name, way) != ("codex", "--no-proxy"):  # Its output does not show a retry.
        assert why["retries"]["failed_requests"] == 1
    for file in Path("runs").glob("*/*.json*"):
        assert TASK not in file.read_text() and r"3999\n" not in file.read_text()


@each_way
@each_agent
def test_a_run_with_no_such_cause_shows_none(name, way):
    steps = [*(shell(name, f"echo {number}") | MAIN for number in range(4)), {"text": "Done"}]
    why = explained(name, way, steps)
    assert why["by_subagent"] == why["cache_misses"] == why["tool_results"] == []
    assert not any(why["retries"].values())
    assert "Why:" not in cli("show").stdout
