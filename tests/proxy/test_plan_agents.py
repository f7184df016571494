"""The real Claude Code and Codex, logged in to a subscription with a dummy token."""

import base64
import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from support import COMMAND, metrics, run_dirs
from support.agents import command, run_in_repo, tool_call, wrap
from support.model_api import OWN_HOSTS, billed, model_api, served
from support.plans import RESETS, chatgpt_headers, claude_headers

pytestmark = pytest.mark.agents

LAST = "Three tests are fixed, and three remain."
CLAUDE_LOGIN = {"ANTHROPIC_API_KEY": None, "CLAUDE_CODE_OAUTH_TOKEN": "dummy"}


def codex_login(url):
    claims = {"https://api.openai.com/auth": {"chatgpt_plan_type": "plus"}, "exp": 4102444800}
    token = f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.x"
    tokens = {"id_token": token, "access_token": token, "refresh_token": "x", "account_id": "dummy"}
    config = f"""
        openai_base_url = "{url}/backend-api/codex"
        chatgpt_base_url = "{url}/backend-api"
        check_for_update_on_startup = false
        approval_policy = "never"
        analytics.enabled = false
        otel.metrics_exporter = "none"
        features = {{ apps = false, plugins = false, daemon_auto_start = false }}"""
    auth = {"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": datetime.now(UTC).isoformat()}
    return {".codex/auth.json": auth, ".codex/config.toml": config}


def logged_in(name, url):
    if name == "claude":
        return {"env": CLAUDE_LOGIN}
    return {"env": {"SSL_CERT_FILE": str(Path("ca.pem").absolute())}, "files": codex_login(url)}


@pytest.mark.parametrize(
    ("name", "host"), [("claude", None), ("claude", OWN_HOSTS["claude"]), ("codex", "model.test")]
)
def test_the_plans_limit_ends_with_a_last_answer_and_the_run_is_resumed(name, host):
    is_own_host = host == OWN_HOSTS[name]
    low, high = claude_headers(0.5), claude_headers(0.82)
    if name == "codex":
        low, high = chatgpt_headers(50), chatgpt_headers(82)
    work = {"usage": {"output": 300}, "tools": [tool_call(name, "{n}")]}
    last = {"when": "[fullsend-otel]", "text": LAST, "headers": high, "repeat": True}
    steps = [last, work | {"headers": low}, work | {"headers": high, "repeat": True}]
    with model_api(steps, sized=True, tls_host=host) as url:
        login = logged_in(name, url)
        flags = "--max-plan-percent=80", "--proxy-host", url.partition("://")[2]
        done = wrap(name, url, *flags, "--", *command(name), **login)
        assert done.returncode == 124 and LAST in done.stdout, done.stderr
        # On its own host, Claude Code's hook adds the note a step late.
        assert len(served()) == (4 if is_own_host else 3)
        assert f"5h window is 82% used, and resets at {RESETS}" in done.stderr
        assert "to go on: fullsend-otel resume" in done.stderr
        assert "warning: max_" not in done.stderr
        run = metrics()
        assert run["stop_reason"] == "max_plan_percent"
        assert run["plan_usd"] == pytest.approx(run["spend_usd"])
        assert run["spend_usd"] == pytest.approx(billed(), abs=0.005)

    if is_own_host:  # Only there is the next server at the address that the run has saved.
        with model_api([{"text": "Done.", "headers": high, "repeat": True}], tls_host=host) as url:
            resume = [*COMMAND, "resume", "--usd=5", "--max-plan-percent=95"]
            done = run_in_repo(name, url, resume, **logged_in(name, url))
            assert done.returncode == 0 and len(run_dirs()) == 2, done.stderr


@pytest.mark.parametrize(
    ("headers", "share"),
    [
        (claude_headers(0.5), 1),
        (claude_headers(1, status="rejected", **{"overage-status": "allowed"}), 0),
        (claude_headers(0.5, **{"overage-in-use": "true"}), 0),
        ({}, 0),
    ],
    ids=["plan", "extra usage", "credits in use", "no plan"],
)
@pytest.mark.parametrize("way", ["--proxy", "--no-proxy"])
def test_claude_codes_output_and_its_replies_agree_on_who_pays(way, headers, share):
    with model_api([{"text": "Done.", "headers": headers}], sized=True) as url:
        done = wrap("claude", url, way, "--", *command("claude"), env=CLAUDE_LOGIN)
    assert done.returncode == 0 and metrics()["spend_usd"] > 0, done.stderr
    assert metrics()["plan_usd"] == pytest.approx(metrics()["spend_usd"] * share)


def test_the_limit_of_an_outer_run_stops_an_agent_in_another_process():
    high = claude_headers(0.82)
    last = {"when": "[fullsend-otel]", "text": LAST, "headers": high}
    work = {"tools": [tool_call("claude", "{n}")], "headers": high, "repeat": True}
    with model_api([last, work], sized=True) as url:
        inner = *COMMAND, "run", "--", *command("claude")
        done = wrap("claude", url, "--max-plan-percent=80", "--", *inner, env=CLAUDE_LOGIN)
    assert done.returncode == 124 and LAST in done.stdout and len(served()) == 2, done.stderr
    assert f"resets at {RESETS}" in done.stderr
    for run in map(metrics, run_dirs()):
        assert run["stop_reason"] == "max_plan_percent"
        assert run["plan_usd"] == pytest.approx(billed(), abs=0.005)
