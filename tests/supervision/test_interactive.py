"""A person at a terminal, which is tmux, with the real Claude Code and Codex."""

import shlex
import subprocess
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

from support import COMMAND, metrics, wait_for
from support.agents import CODEX_CONFIG, SONNET, prepare, tool_call, wrap
from support.model_api import billed, model_api

pytestmark = pytest.mark.agents

ANSWERS = [
    {"when": "first question", "unless": "question 2", "repeat": True, "text": "One answer."},
    {"repeat": True, "text": "A dear answer.", "usage": {"output": 20_000}},
]
REFUSAL = "fullsend-otel did not send this request"
DAILY = "budgets: [{name: day, window: day, max_cost_usd: 1}]\ndefault_run_usd: 1"
LIMITS = {"cap": ["--max-cost-usd", "1"], "budget": ["--budgets", "../budgets.yaml"]}
ARGV = {"claude": ["claude", "--model", SONNET], "codex": ["codex", "-m", "gpt-5.5"]}
READY = {"claude": "API Usage Billing", "codex": "~/repo"}
QUIT = {"claude": "/exit", "codex": "/quit"}


class Terminal:
    def __init__(self, env):
        self.env = env

    def tmux(self, *args, **options):
        argv = ["tmux", "-S", "../tmux" if options else "home/tmux", *args]
        return subprocess.check_output(argv, env=self.env, text=True, **options)

    @property
    def screen(self):
        return " ".join(self.tmux("capture-pane", "-p", "-J").split())

    @property
    def is_refused(self):
        return REFUSAL in self.screen

    def expect(self, text):
        try:
            wait_for(lambda: text in self.screen, 20)
        except AssertionError:
            pytest.fail(f"no {text!r} on the screen: {self.screen}")

    def type(self, line):
        self.tmux("send-keys", "-l", line)
        self.expect(line)
        time.sleep(0.5)  # Codex takes an Enter right after a burst of keys for part of a paste.
        self.tmux("send-keys", "Enter")


@contextmanager
def session(name, url, flags):
    repo = Path("home/repo").absolute()
    trusted = f'[projects."{repo}"]\ntrust_level = "trusted"\n'
    no_upgrade_offer = '[notice.model_migrations]\n"gpt-5.5" = "gpt-6-sol"\n'
    config = CODEX_CONFIG.format(url=url).replace("daemon_auto_start = false", "")
    files = {
        "budgets.yaml": DAILY,
        ".codex/config.toml": config + trusted + no_upgrade_offer,
        ".claude.json": {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": ["dummy"]},
            "projects": {str(repo): {"hasTrustDialogAccepted": True}},
        },
    }
    env, _ = prepare(name, url, {"SSL_CERT_FILE": str(Path("ca.pem").absolute())}, files)
    line = shlex.join([*COMMAND, "run", *flags, "--", *ARGV[name]]) + "; echo status $?; sleep 600"
    terminal = Terminal(env)
    with codex_daemon(env) if name == "codex" else nullcontext():
        terminal.tmux("new-session", "-d", "-x", "250", "-y", "120", line, cwd=repo)
        try:
            yield terminal
        finally:
            terminal.tmux("kill-server")


@contextmanager
def codex_daemon(env):
    """As an earlier session leaves it behind. It knows nothing of the proxy."""
    argv = ["codex", "app-server", "--listen", "unix://"]
    with subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL) as daemon:
        try:
            wait_for(Path("home/.codex/app-server-control/app-server-control.sock").exists)
            yield
        finally:
            daemon.terminate()


@pytest.mark.parametrize(("name", "limit"), [("claude", "cap"), ("codex", "budget")])
def test_it_works_until_the_limit_and_is_then_refused_but_not_killed(name, limit):
    with (
        model_api(ANSWERS, sized=True, tls_host="model.test") as url,
        session(name, url, LIMITS[limit]) as terminal,
    ):
        terminal.expect(READY[name])
        terminal.type("first question")
        terminal.expect("One answer.")
        for number in range(2, 12):
            answers = terminal.screen.count("A dear answer.")
            terminal.type(f"question {number}")
            wait_for(lambda n=answers: terminal.screen.count("A dear") > n or terminal.is_refused)
            if terminal.is_refused:
                break
        terminal.expect(REFUSAL)
        time.sleep(11)  # An unattended agent is stopped 10 s after a refusal.
        assert "status 124" not in terminal.screen
        terminal.type(QUIT[name])
        terminal.expect("status 124")
        assert "degraded" in terminal.screen
    assert 0.6 < billed() <= 1
    assert metrics()["spend_usd"] == pytest.approx(billed(), abs=0.005)


def test_codex_exec_is_capped_beside_a_daemon():
    work = {"tools": [tool_call("codex", "{n}")], "usage": {"output": 5000}, "repeat": True}
    with model_api([work], sized=True) as url, codex_daemon(prepare("codex", url)[0]):
        done = wrap("codex", url, *LIMITS["cap"], "--", "codex", "exec", "-m", "gpt-5.5", "task")
    assert done.returncode == 124
    assert 0.6 < billed() <= 1
