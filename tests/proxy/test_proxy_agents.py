"""The real agent CLIs behind the proxy, over TLS, against a model server whose log is the truth."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from support import ROOT, metrics, spans
from support.agents import CODEX_CONFIG, PROGRAMS, SONNET, command, tool_call, wrap
from support.model_api import RATES, billed, model_api, server_log

pytestmark = pytest.mark.agents

CLAUDE = f"{PROGRAMS}/claude -p task --permission-mode dontAsk --allowedTools Bash,Agent"
PYTHON_AGENT = """
import anthropic
client, messages = anthropic.Anthropic(timeout=60), [{"role": "user", "content": "task"}]
model, tools = "claude-sonnet-4-6", [{"name": "Bash", "input_schema": {"type": "object"}}]
while True:
    client.messages.create(model=model, max_tokens=8000, messages=messages, tools=tools)
    messages += [{"role": "assistant", "content": "more"}, {"role": "user", "content": "x" * 2000}]
"""


# What Claude Code does on Anthropic's own host: threads, a checksum and its own telemetry.
FIRST_PARTY = {
    "CLAUDE_CODE_TETHER_LIVE": "1",
    "_CLAUDE_CODE_ASSUME_FIRST_PARTY_BASE_URL": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": None,
    "DISABLE_TELEMETRY": None,
}


def own_traffic_on(name, url):
    if name == "codex":
        lines = CODEX_CONFIG.format(url=url).splitlines()
        turned_off = ("web_search", "analytics", "apps", "api_key_model")
        return {".codex/config.toml": "\n".join(x for x in lines if not x.startswith(turned_off))}
    return {".gemini/settings.json": {"security": {"auth": {"selectedType": "gemini-api-key"}}}}


def endless(name, output=3000, **more):
    return {"repeat": True, "usage": {"output": output}, "tools": [tool_call(name, "{n}")], **more}


def subagents(tool, count, **arguments):
    task = {"description": "Look around", "prompt": "SUBTASK", **arguments}
    return {"usage": {"output": 300}, "tools": [{"name": tool, "input": task}] * count}


def capped(name, steps, argv, env=lambda url: {}, rates=RATES):
    with model_api(steps, sized=True, tls_host="model.test") as url:
        flags = ["--max-cost-usd", 1, "--max-iterations", 2]
        variables = {"SSL_CERT_FILE": str(Path("ca.pem").absolute()), **env(url)}
        done = wrap(name, url, *flags, "--", *argv, env=variables)
    found, truth = metrics(), billed(rates=rates)
    print(f"${truth:.3f} served, ${found['spend_usd']:.3f} counted")
    assert 0.6 <= truth <= 1, done.stderr
    assert found["spend_usd"] == pytest.approx(truth, abs=0.005)
    assert done.returncode == 124
    assert found["iterations"] == 1
    assert found["stop_reason"] == "max_cost_usd"
    assert found["over_budget"]
    assert found["cost_source"] != "unknown"
    assert len(spans(name="chat")) == sum("usage" in entry for entry in server_log())
    assert "came through the proxy" not in done.stderr
    assert done.stderr.count("left of max_cost_usd") == 1
    return done


def test_plain_claude():
    capped("claude", [endless("claude")], [*shlex.split(CLAUDE), "--model", SONNET])


def test_a_gateway_in_claudes_settings_is_found():
    def env(url):
        Path("home/.claude").mkdir(parents=True)
        settings = {"env": {"ANTHROPIC_BASE_URL": url}}
        Path("home/.claude/settings.json").write_text(json.dumps(settings))
        return {"ANTHROPIC_BASE_URL": None}

    capped("claude", [endless("claude", 9000)], [*shlex.split(CLAUDE), "--model", SONNET], env)


@pytest.mark.parametrize(("name", "most"), [("claude", 1.12), ("codex", 1.2), ("pi", 1.2)])
def test_an_agent_that_shows_each_request_is_capped_with_nothing_decrypted(name, most):
    with model_api([endless(name)], sized=True, tls_host="model.test") as url:
        ca = str(Path("ca.pem").absolute())
        env = {"SSL_CERT_FILE": ca, "NODE_EXTRA_CA_CERTS": ca}
        done = wrap(name, url, "--max-cost-usd", 1, "--no-proxy", "--", *command(name), env=env)
    print(f"${billed():.3f} served")
    assert 1 <= billed() <= most
    assert done.returncode == 124
    assert "proxy" not in done.stderr
    assert done.stderr.count(metrics()["reason"]) == 1


def test_plain_claude_in_a_script():
    capped("claude", [endless("claude")], ["sh", "-c", f"{CLAUDE} --model {SONNET}; true"])


def test_claude_with_four_subagents_and_long_replies():
    first = subagents("Agent", 4, subagent_type="general-purpose", run_in_background=False)
    steps = [first, endless("claude", 9000, miss=True)]
    flags = ["--model", SONNET, "--verbose", "--output-format", "stream-json"]
    capped("claude", steps, [*shlex.split(CLAUDE), *flags])
    assert "SUBTASK" in Path("request_2.json").read_text()


def test_claude_codes_default_model_is_charged_its_listed_price():
    done = capped("claude", [endless("claude", 1500)], shlex.split(CLAUDE))
    assert "has no known price" not in done.stderr


def test_a_model_with_no_listed_price_is_capped_at_the_cautious_rate():
    cautious = {"claude-unlisted": (10, 50, 1, 12.5, 20)}
    argv = [*shlex.split(CLAUDE), "--model", "claude-unlisted"]
    done = capped("claude", [endless("claude", 1500)], argv, rates=cautious)
    assert "has no known price" in done.stderr and "--prices" in done.stderr


def test_claude_with_message_threads_is_stopped_at_the_cap():
    capped("claude", [endless("claude")], command("claude"), lambda url: FIRST_PARTY)
    assert json.loads(Path("request_2.json").read_text())["thread"]["type"] == "continue"


@pytest.mark.parametrize("name", ["claude", "codex", "gemini"])
def test_a_small_job_ends_under_the_cap_with_the_agents_own_traffic_on(name):
    """Claude Code uses threads and its default model, and Codex offers web search."""
    steps = [{"usage": {"output": 5000}, "tools": [tool_call(name, n)]} for n in range(3)]
    last = {"usage": {"output": 10}, "text": "Done."}
    argv = shlex.split(CLAUDE) if name == "claude" else command(name)
    with model_api([*steps, last], sized=True, tls_host="model.test") as url:
        env = {"SSL_CERT_FILE": str(Path("ca.pem").absolute()), **FIRST_PARTY}
        flags = "--max-cost-usd", 1
        done = wrap(name, url, *flags, "--", *argv, env=env, files=own_traffic_on(name, url))
    assert done.returncode == 0, done.stderr
    assert metrics()["cost_source"] != "unknown"
    assert metrics()["spend_usd"] == pytest.approx(billed())
    assert not any(entry.get("truncated") for entry in server_log())
    if name != "gemini":
        sign = {"claude": '"thread"', "codex": '"web_search"'}[name]
        assert sign in Path("request_2.json").read_text()


def test_claude_on_vertex():
    def env(url):
        return {
            "ANTHROPIC_BASE_URL": None,
            "CLAUDE_CODE_USE_VERTEX": "1",
            "CLAUDE_CODE_SKIP_VERTEX_AUTH": "1",
            "ANTHROPIC_VERTEX_BASE_URL": f"{url}/v1",
            "ANTHROPIC_VERTEX_PROJECT_ID": "dummy",
            "CLOUD_ML_REGION": "global",
        }

    capped("claude", [endless("claude")], command("claude"), env)
    assert server_log()[-1]["path"].endswith(":streamRawPredict")


def test_claude_on_bedrock():
    def env(url):
        return {
            "ANTHROPIC_BASE_URL": None,
            "CLAUDE_CODE_USE_BEDROCK": "1",
            "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1",
            "ANTHROPIC_BEDROCK_BASE_URL": url,
            "AWS_BEARER_TOKEN_BEDROCK": "dummy",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    argv = [*shlex.split(CLAUDE), "--model", f"global.anthropic.{SONNET}"]
    capped("claude", [endless("claude")], argv, env)
    assert server_log()[-1]["path"].endswith("/invoke-with-response-stream")


def test_plain_codex():
    capped("codex", [endless("codex")], [PROGRAMS / "codex", "exec", "-m", "gpt-5.5", "task"])


def test_codex_that_offers_web_search_is_stopped_at_the_cap():
    argv = [PROGRAMS / "codex", "exec", "-c", 'web_search="live"', "-m", "gpt-5.5", "task"]
    capped("codex", [endless("codex")], argv)
    assert json.loads(Path("request_3.json").read_text())["max_tool_calls"] < 8


def test_gemini():
    argv = [PROGRAMS / "gemini", "-m", "gemini-3.1-pro-preview", "-p", "task"]
    capped("gemini", [endless("gemini", 12_000)], argv)


def test_opencode_with_a_subagent():
    steps = [subagents("task", 1, subagent_type="general"), endless("opencode", 6000)]
    capped("opencode", steps, command("opencode"))


def test_pi():
    capped("pi", [endless("pi", 6000)], command("pi"))


def test_a_python_script():
    capped("claude", [endless("claude", 6000)], [sys.executable, "-c", PYTHON_AGENT])


def test_mini_swe_agent():
    def env(url):
        settings = {"MSWEA_CONFIGURED": "1", "MSWEA_COST_TRACKING": "ignore_errors"}
        return {**settings, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}

    step = {**endless("pi", 6000), "text": "Next."}
    mini = ROOT / ".tools/frameworks/bin/mini"
    flags = ["--yolo", "--exit-immediately", "--cost-limit", "0", "--task", "task"]
    capped("claude", [step], [mini, "--model", f"anthropic/{SONNET}", *flags], env)


def test_an_agent_that_goes_round_the_proxy_is_noticed_and_counted():
    steps = [{"usage": {"output": 10_000}, "text": "Done.", "delay": 3}]
    with model_api(steps, sized=True, tls_host="model.test") as url:
        ca = str(Path("ca.pem").absolute())
        argv = ["sh", "-c", f"export no_proxy=model.test; {shlex.join(command('claude'))}"]
        done = wrap("claude", url, "--proxy", "--", *argv, env={"NODE_EXTRA_CA_CERTS": ca})
    assert "claude connected straight to model.test" in done.stderr
    assert metrics()["spend_usd"] == pytest.approx(billed())
    assert metrics()["cost_source"] == "unknown"
