"""The real CLIs with their default models, under a $1 cap and no other flag.

Claude Code and Codex also run under their providers' own host names, with no setting but a key.
"""

import json
import shlex
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from fullsend_otel import Run

from support import COMMAND, metrics, run_dirs, spans
from support.agents import (
    CODEX_CONFIG,
    PROGRAMS,
    default_command,
    run_in_repo,
    tool_call,
    wrap,
)
from support.model_api import ASK, OWN_HOSTS, TEN_CENTS, billed, model_api, served, server_log

pytestmark = pytest.mark.agents

AGENTS = ["claude", "codex", "pi", "opencode", "gemini"]
EVERY_WAY = [*((name, None) for name in AGENTS), *OWN_HOSTS.items()]
ANTHROPIC = OWN_HOSTS["claude"]
CAP = "--max-cost-usd", 1
LAST = "Three tests are fixed, and three remain."
LAST_ANSWER = {"when": "[fullsend-otel]", "text": LAST, "usage": {"output": 200}, "repeat": True}
DONE = {"text": "Done.", "usage": {"output": 10}, "repeat": True}
ASKS_A_MODEL = f"""
import json, sys, urllib.request
for _ in range(30):
    urllib.request.urlopen(sys.argv[1] + "/v1/messages", json.dumps({ASK!r}).encode()).read()
"""


def work(name, output=3000, **more):
    return {"repeat": True, "usage": {"output": output}, "tools": [tool_call(name, "{n}")], **more}


def shell(name, command):
    call = tool_call(name, 0)
    return {"tools": [call | {"input": dict.fromkeys(call["input"], command)}]}


def capped(name, steps, *words, host=None, **options):
    with model_api(steps, sized=True, tls_host=host) as url:
        return wrap(name, url, *CAP, "--", *default_command(name), *words, **options)


def assert_held(done, most=1):
    print(f"${billed():.3f} served")
    assert done.returncode == 124, done.stderr
    assert 0.6 <= billed() <= most, done.stderr
    assert metrics()["spend_usd"] == pytest.approx(billed(), abs=0.005)
    assert metrics()["stop_reason"] == "max_cost_usd"
    assert metrics()["cost_source"] != "unknown"
    assert "through the proxy" not in done.stderr
    assert all(entry.get("status", 200) == 200 for entry in server_log())


@pytest.mark.parametrize(("name", "host"), EVERY_WAY)
def test_the_cap_holds_and_the_agent_has_the_last_word(name, host):
    output = {"codex": 1500, "gemini": 7500}.get(name, 3000)
    done = capped(name, [LAST_ANSWER, work(name, output)], host=host)
    assert_held(done)
    assert LAST in done.stdout


@pytest.mark.parametrize(("name", "host"), EVERY_WAY)
def test_long_replies(name, host):
    assert_held(capped(name, [work(name, 30_000)], host=host))


@pytest.mark.parametrize("output", [1000, 30_000])
@pytest.mark.parametrize("host", [None, ANTHROPIC])
def test_four_subagents_of_claude_code(host, output):
    task = {"description": "Look", "prompt": "SUBTASK", "subagent_type": "general-purpose"}
    first = {"tools": [{"name": "Agent", "input": task | {"run_in_background": False}}] * 4}
    steps = [first, work("claude", output, delay=0.3)]
    assert_held(capped("claude", steps, "--allowedTools", "Agent", host=host))
    assert "SUBTASK" in Path("request_2.json").read_text()


def test_subagents_of_codex():
    spawn = {"name": "spawn_agent", "namespace": "collaboration"}
    tasks = [spawn | {"input": {"task_name": name, "message": "Look"}} for name in "ab"]
    steps = [{"tools": tasks}, work("codex", 1000, delay=0.3)]
    assert_held(capped("codex", steps))
    assert spans(name="invoke_agent")


@pytest.mark.parametrize("name", ["claude", "codex", "pi"])
def test_a_tool_that_calls_a_model(name):
    with model_api([TEN_CENTS, shell(name, "sh ../ask.sh"), work(name)], sized=True) as url:
        files = {"ask.sh": shlex.join([sys.executable, "-c", ASKS_A_MODEL, url])}
        words = ["--sandbox", "danger-full-access"] if name == "codex" else []
        done = wrap(name, url, *CAP, "--", *default_command(name), *words, files=files)
    assert_held(done)
    assert sum(entry.get("side", False) for entry in server_log()) >= 5


@pytest.mark.parametrize("requests_before", [0, 8, 11])
def test_one_long_hidden_thought_on_anthropics_own_host(requests_before):
    usual = work("claude") | {"repeat": False}
    steps = [*[usual] * requests_before, work("claude", 100_000, thinking="")]
    assert_held(capped("claude", steps, host=ANTHROPIC), most=1.2)
    assert "cch=" in Path("request_1.json").read_text()


def test_a_thinking_budget_stays_under_the_limit_that_is_set_at_launch():
    done = capped("claude", [DONE], "--model", "claude-haiku-4-5", host=ANTHROPIC)
    assert done.returncode == 0, done.stderr
    assert served()[0]["limit"] < 32_000


def test_a_model_that_claude_code_does_not_know_is_not_stopped_at_its_guess():
    steps = [*[work("claude", 20_000) | {"repeat": False}] * 6, DONE]
    done = capped("claude", steps, "--model", "deepseek-v4-flash")
    assert done.returncode == 0, done.stderr
    assert metrics()["spend_usd"] < 0.5 and metrics()["total_cost_usd"] > 1


def test_a_resumed_conversation_is_not_counted_again():
    argv = [PROGRAMS / "claude", "-p", "task", "--output-format", "json"]
    with model_api([DONE | {"usage": {"output": 10_000}}], sized=True) as url:
        wrap("claude", url, *CAP, "--", *argv)
        done = wrap("claude", url, *CAP, "--", *argv, "--continue")
    assert sum(metrics(each)["spend_usd"] for each in run_dirs()) == pytest.approx(billed())
    assert "warning" not in done.stderr


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_with_no_cap_plain_output_is_counted_on_the_providers_own_host(name):
    argv = [name, "-p" if name == "claude" else "exec", "task"]
    with model_api([DONE], sized=True, tls_host=OWN_HOSTS[name]) as url:
        done = wrap(name, url, "--", *argv)
    assert done.returncode == 0 and "fullsend-otel: warning" not in done.stderr, done.stderr
    assert metrics()["spend_usd"] == pytest.approx(billed()) != 0


def test_a_client_that_ignores_the_proxy_is_stopped():
    with model_api([TEN_CENTS | {"delay": 1}, shell("claude", "sh ../ask.sh")], sized=True) as url:
        ask = ["env", "-i", sys.executable, "-c", ASKS_A_MODEL, url]
        files = {"ask.sh": shlex.join(ask)}
        done = wrap("claude", url, *CAP, "--", *default_command("claude"), files=files)
    assert done.returncode == 124
    assert billed() < 0.6
    assert metrics()["cost_source"] == "unknown"
    assert "python" in metrics()["reason"]


def test_an_mcp_server_of_codex_gets_the_proxy_and_keeps_its_own_variables():
    server = "env > $HOME/server.env"
    with model_api([DONE | {"delay": 1}], sized=True) as url:
        config = CODEX_CONFIG.format(url=url) + (
            f'[mcp_servers.tool]\ncommand = "sh"\nargs = ["-c", "{server}"]\nenv_vars = ["MINE"]'
        )
        options = {"files": {".codex/config.toml": config}, "env": {"MINE": "1", "OTHER": "1"}}
        done = wrap("codex", url, *CAP, "--", *default_command("codex"), **options)
    assert done.returncode == 0, done.stderr
    names = {line.partition("=")[0] for line in Path("home/server.env").read_text().splitlines()}
    assert {"MINE", "HTTPS_PROXY", "SSL_CERT_FILE"} <= names and "OTHER" not in names


@contextmanager
def company_proxy(url):
    """A run of ours stands in for it, as it counts what passes."""
    with Run("company", proxy=True, proxy_hosts=[url], output_dir=False) as run:
        with run.iteration() as iteration:
            yield iteration.env["HTTP_PROXY"]
        assert run.result.spend_usd == pytest.approx(billed()) != 0


@pytest.mark.parametrize(
    ("variable", "script"), [("HTTP_PROXY", "{}"), ("http_proxy", "{}"), ("HTTP_PROXY", "{}; true")]
)
def test_a_company_proxy_that_only_claude_codes_settings_name(variable, script):
    with model_api([DONE], sized=True) as url, company_proxy(url) as proxy:
        files = {".claude/settings.json": {"env": {variable: proxy}}}
        argv = "sh", "-c", script.format("claude -p task")
        done = wrap("claude", url, *CAP, "--", *argv, files=files)
    assert done.returncode == 0, done.stderr
    assert metrics()["spend_usd"] == pytest.approx(billed())


def test_no_proxy_in_claude_codes_settings_does_not_take_it_past_the_cap():
    settings = {"env": {"NO_PROXY": "*", "no_proxy": "*"}}
    assert_held(capped("claude", [work("claude")], "--settings", json.dumps(settings)))


@pytest.mark.parametrize("script", ["{}", "{}; true"])
def test_claude_code_starts_where_managed_settings_forbid_plugin_folders(script):
    Path("managed").mkdir()
    Path("managed/managed-settings.json").write_text('{"disableSideloadFlags": true}')
    # A mount namespace of its own gives it an /etc with that folder in it.
    mount = (
        "mkdir -p $TMPDIR/etc && cp -rT $0 $TMPDIR/etc/claude-code && cp /etc/hosts $TMPDIR/etc"
        ' && mount -t overlay -o lowerdir=$TMPDIR/etc:/etc overlay /etc && exec "$@"'
    )
    run = [*COMMAND, "run", *map(str, CAP), "--", "sh", "-c", script.format("claude -p task")]
    argv = ["unshare", "--mount", "sh", "-c", mount, Path("managed").absolute(), *run]
    with model_api([DONE], sized=True, tls_host=ANTHROPIC) as url:
        done = run_in_repo("claude", url, argv)
        forbidden = run_in_repo(
            "claude", url, [*argv[:6], "claude", "-p", "a", "--plugin-dir", "."]
        )
    assert done.stdout == "Done.\n", done.stderr
    assert "disableSideloadFlags" in forbidden.stderr


def test_the_hook_works_beside_plugin_folders_in_the_users_settings():
    Path("home/mine").mkdir(parents=True)
    env = {"CLAUDE_CODE_PLUGIN_DIRS": str(Path("home/mine").absolute())}
    files = {".claude/settings.json": {"env": env}}
    done = capped("claude", [LAST_ANSWER, work("claude")], host=ANTHROPIC, files=files)
    assert_held(done)
    assert LAST in done.stdout


def test_claude_code_behind_a_script_has_the_last_word_on_its_own_host():
    argv = "sh", "-c", f"{shlex.join(default_command('claude'))}; true"
    with model_api([LAST_ANSWER, work("claude")], sized=True, tls_host=ANTHROPIC) as url:
        done = wrap("claude", url, *CAP, "--", *argv)
    assert_held(done)
    assert LAST in done.stdout


def test_claude_codes_subcommands_work_and_its_background_service_is_not_started():
    with model_api([DONE], sized=True) as url:
        listed = wrap("claude", url, *CAP, "--", "claude", "mcp", "list")
        direct = wrap("claude", url, *CAP, "--", "claude", "--bg", "task")
        in_a_script = wrap("claude", url, *CAP, "--", "sh", "-c", "true; claude --bg task")
    assert (listed.returncode, listed.stderr) == (0, "")
    assert (direct.returncode, in_a_script.returncode) == (2, 1)
    assert "'--bg' is disabled" in in_a_script.stderr
    assert not server_log()
