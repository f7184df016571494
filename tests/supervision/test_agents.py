"""The real agent CLIs against the mock model server, whose log is the truth."""

import json
import shlex
from pathlib import Path

import pytest

from support import COMMAND, events, metrics, run_dirs, spans
from support.agents import ARGUMENTS, PROGRAMS, SONNET, command, tool_call, wrap
from support.model_api import model_api, served

pytestmark = pytest.mark.agents

# Ten cents at list prices, most of it output, which Claude Code's stream shows last.
SONNET_DIME = {"input": 10_000, "cache_read": 33_334, "output": 4000}
DIME = {
    **dict.fromkeys(["claude", "pi", "opencode"], SONNET_DIME),
    "codex": {"input": 8000, "output": 2000},
    "gemini": {"input": 20_000, "output": 5000},
}


def conversation(name, *lengths):
    """For each length, that many requests, of which the last ends the agent's work."""
    return [
        {"usage": DIME[name], **({"text": "Done."} if n == 1 else {"tools": [tool_call(name, n)]})}
        for length in lengths
        for n in range(length, 0, -1)
    ]


def true_spend():
    return round(0.1 * len(served()), 2)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_cost_and_tokens_are_read(name):
    with model_api(conversation(name, 3)) as url:
        done = wrap(name, url, "--no-proxy", "--max-cost-usd", 5, *command(name))
    found = metrics()
    assert done.returncode == 0, done.stderr
    assert found["runtime"] == name
    assert found["tool_calls"] == 2
    assert round(found["spend_usd"], 4) == true_spend() == 0.3
    assert found["token_usage"]["output"] == 3 * DIME[name]["output"]
    assert found["cost_source"] == ("estimated" if name in ("codex", "gemini") else "reported")
    assert "rollout" not in done.stderr


@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_agent_that_gets_only_an_error_costs_a_known_nothing(name):
    with model_api([{"status": 400, "repeat": True}]) as url:
        done = wrap(name, url, "--no-proxy", "--max-cost-usd", 5, *command(name))
    assert metrics()["spend_usd"] == 0 and metrics()["cost_source"] == "reported"
    assert "cannot count" not in done.stderr


@pytest.mark.parametrize(
    ("name", "most"), [("claude", 1.1), ("pi", 1.2), ("codex", 1.2), ("opencode", 1.2)]
)
def test_a_one_dollar_hard_cap_holds(name, most):
    flags = ["--no-proxy", "--max-cost-usd", 1, "--max-iterations", 3, "--validate", "false"]
    with model_api(conversation(name, 4, 40)) as url:
        done = wrap(name, url, *flags, *command(name))
    print(f"{name}: ${true_spend():.2f} served, ${metrics()['spend_usd']:.2f} counted")
    assert 0.9 <= true_spend() <= most
    assert done.returncode == 124
    assert metrics()["iterations"] == 2
    assert metrics()["over_budget"]
    assert 0.999 <= metrics()["spend_usd"] <= most + 0.001


@pytest.mark.parametrize("launcher", ["env A=1", "timeout 10m", "npx --offline --no --"])
def test_claude_code_stops_at_the_cap_behind_a_launcher(launcher):
    Path("home/repo/node_modules/.bin").mkdir(parents=True)
    Path("home/repo/node_modules/.bin/claude").symlink_to(PROGRAMS / "claude")
    argv = [*launcher.split(), "claude", *ARGUMENTS["claude"].split()]
    with model_api(conversation("claude", 40)) as url:
        done = wrap("claude", url, "--no-proxy", "--max-cost-usd", 0.5, "--", *argv)
    assert 0.5 <= true_spend() <= 0.6, done.stderr


def test_plain_claude_code_gets_the_cap_once():
    flags = ["--no-proxy", "--max-cost-usd", 0.5, "--max-iterations", 3, "--validate", "false"]
    argv = ["claude", "-p", "task", "--model", SONNET, "--allowedTools", "Bash"]
    with model_api(conversation("claude", 40)) as url:
        done = wrap("claude", url, *flags, *argv)
    assert 0.5 <= true_spend() <= 0.6
    assert done.returncode == 124


def test_a_subagent_of_codex_is_counted():
    spawn = {"name": "spawn_agent", "namespace": "multi_agent_v1", "input": {"message": "SUBTASK"}}
    wait = {"name": "exec_command", "input": {"cmd": "sleep 8"}}
    steps = [
        {"tools": [spawn]},
        {"when": "PARENT", "tools": [wait]},
        {"when": "PARENT", "text": "Done."},
        {"unless": "PARENT", "text": "My part is done."},
    ]
    with model_api([step | {"usage": DIME["codex"]} for step in steps]) as url:
        done = wrap("codex", url, *command("codex")[:-1], "PARENT")
    assert round(metrics()["spend_usd"], 4) == true_spend() == 0.4, done.stdout + done.stderr
    assert metrics()["cost_source"] == "estimated"


def test_the_contracts_cap_is_soft_by_an_iteration():
    flags = ["--soft-cap", "--max-cost-usd", 1, "--max-iterations", 3, "--validate", "false"]
    with model_api(conversation("claude", 4, 40)) as url:
        wrap("claude", url, *flags, *command("claude"))
    assert round(metrics()["total_cost_usd"], 2) == true_spend() == 4.4


@pytest.mark.parametrize(
    ("name", "resume"),
    [
        ("claude", [*command("claude"), "--continue"]),
        ("codex", [PROGRAMS / "codex", "exec", "--json", "resume", "--last", "more"]),
        ("gemini", [*command("gemini"), "--resume", "latest"]),
    ],
    ids=["claude", "codex", "gemini"],
)
def test_a_conversation_from_an_earlier_run_is_not_charged_again(name, resume):
    if name == "codex":
        resume[3:3] = ["-m", "gpt-5.5"]
    with model_api(conversation(name, 3, 2)) as url:
        wrap(name, url, *command(name))
        done = wrap(name, url, "--output-dir", Path("second").absolute(), *resume)
    assert done.returncode == 0, done.stderr
    assert true_spend() == 0.5
    assert round(metrics(run_dirs("second")[0])["spend_usd"], 4) == 0.2


def test_claude_code_that_traces_itself_gets_no_spans_of_ours(collector):
    env = collector.env | {
        "CLAUDE_CODE_ENABLE_TELEMETRY": "1",
        "CLAUDE_CODE_ENHANCED_TELEMETRY_BETA": "1",
        "OTEL_TRACES_EXPORTER": "otlp",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
    }
    with model_api(conversation("claude", 2)) as url:
        wrap("claude", url, "--export-timeout", 30, *command("claude"), env=env)
    assert [span["name"] for span in spans(name="chat")] == []
    in_trace = [span for span in collector.spans if span["traceId"] == metrics()["trace_id"]]
    assert sum(s["attributes"].get("gen_ai.usage.output_tokens", 0) for s in in_trace) == 8000


def test_the_hook_under_claude_code():
    hook = {"type": "command", "command": shlex.join([*COMMAND, "hook", "--max-tool-calls", "2"])}
    settings = json.dumps({"hooks": {"PreToolUse": [{"hooks": [hook]}]}})
    steps = [
        {"usage": SONNET_DIME, "tools": [{"name": "Bash", "input": {"command": f"touch {n}.ran"}}]}
        for n in (1, 2, 3)
    ]
    flags = ["--max-cost-usd", 1, "--warn-at", 0.06]
    with model_api([*steps, {"text": "Done."}]) as url:
        done = wrap("claude", url, *flags, *command("claude"), "--settings", settings)
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in Path("home/repo").glob("*.ran")) == ["1.ran", "2.ran"]
    last_request = Path(f"request_{served()[-1]['n']}.json").read_text()
    assert "The tool budget is spent" in last_request
    assert last_request.count("The budget is nearly spent") == 1
    assert events().count("fullsend.tool_denied") == 1
