"""A person at a terminal, which is tmux, with the real Claude Code and Codex."""

import shlex
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import COMMAND, metrics, wait_for
from support.agents import CODEX_CONFIG, SONNET, prepare
from support.model_api import billed, model_api

pytestmark = pytest.mark.agents

ANSWERS = [
    {"when": "first question", "unless": "second", "repeat": True, "text": "One answer."},
    {"when": "second question", "text": "A dear answer.", "usage": {"output": 10**6}},
]
DAILY = "budgets: [{name: day, window: day, max_cost_usd: 1}]\ndefault_run_usd: 1"
LIMITS = {"cap": ["--max-cost-usd", "1"], "budget": ["--budgets", "../budgets.yaml"]}
ARGV = {"claude": ["claude", "--model", SONNET], "codex": ["codex", "-m", "gpt-5.5"]}
READY = {"claude": "for shortcuts", "codex": "gpt-5.5"}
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

    def expect(self, text):
        try:
            wait_for(lambda: text in self.screen, 60)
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
    files = {
        "budgets.yaml": DAILY,
        ".codex/config.toml": CODEX_CONFIG.format(url=url) + trusted,
        ".claude.json": {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": ["dummy"]},
            "projects": {str(repo): {"hasTrustDialogAccepted": True}},
        },
    }
    env, _ = prepare(name, url, {"SSL_CERT_FILE": str(Path("ca.pem").absolute())}, files)
    line = shlex.join([*COMMAND, "run", *flags, "--", *ARGV[name]]) + "; echo status $?; sleep 600"
    terminal = Terminal(env)
    terminal.tmux("new-session", "-d", "-x", "250", "-y", "70", line, cwd=repo)
    try:
        yield terminal
    finally:
        terminal.tmux("kill-server")


@pytest.mark.parametrize(("name", "limit"), [("claude", "cap"), ("codex", "budget")])
def test_it_works_until_the_limit_and_is_then_refused_but_not_killed(name, limit):
    with (
        model_api(ANSWERS, sized=True, tls_host="model.test") as url,
        session(name, url, LIMITS[limit]) as terminal,
    ):
        terminal.expect(READY[name])
        terminal.type("first question")
        terminal.expect("One answer.")
        terminal.type("second question")
        terminal.expect("A dear answer.")
        terminal.type("third question")
        terminal.expect("too little of the budget is left")
        time.sleep(11)  # An unattended agent is stopped 10 s after a refusal.
        assert "status" not in terminal.screen.rpartition("third question")[2].split()
        terminal.type(QUIT[name])
        terminal.expect("status 124")
        assert "degraded" in terminal.screen
    assert 0.6 < billed() <= 1
    assert metrics()["spend_usd"] == pytest.approx(billed())
