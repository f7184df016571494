"""docs/guides/daily-budget.md in tmux, with the real Claude Code and Codex on one day's budget."""

import json
import re
import shlex
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from fullsend_otel._core.explain import NOTE

from support import COMMAND, ROOT, example, wait_for
from support.agents import CODEX_CONFIG, SONNET, prepare, tool_call
from support.model_api import billed, model_api

pytestmark = pytest.mark.agents

REFUSAL = "shared budget daily (user=ann) has too little left"
OWN_LINE = {"type": "command", "command": "grep -q session_id && printf 'my own line'"}


def script(name):
    """The agent works until it is asked for its last answer, and answers what comes after."""
    work = {"tools": [tool_call(name, "{n}")], "usage": {"output": 8000}}
    return [
        # Codex offers a tool when it asks for a title.
        {"when": "Do not answer the request", "text": "A title", "repeat": True},
        {"when": "the grant is in", "text": "Going on.", "repeat": True},
        {"when": "hello there", "text": "Good morning.", "usage": {"output": 3000}, "repeat": True},
        {"when": "Call no more tools", "text": "My last answer.", "repeat": True},
        {**work, "repeat": True},
    ]


class Terminal:
    """A tmux session with a shell that has the page's two lines."""

    def __init__(self, name, env):
        self.name, self.env = name, env
        size = "-x", "160", "-y", "150"
        self.tmux("new-session", "-d", "-s", name, *size, "-c", f"{env['HOME']}/repo", "bash")

    def tmux(self, *args):
        return subprocess.check_output(["tmux", "-S", "tmux", *args], env=self.env, text=True)

    @property
    def screen(self):
        return self.tmux("capture-pane", "-t", self.name, "-p", "-J")

    def expect(self, pattern):
        def found():
            return re.search(pattern, " ".join(self.screen.split()))

        try:
            wait_for(found, 30)
        finally:
            print(f"--- {self.name}: {pattern}\n" + re.sub(r"\s*\n", "\n", self.screen))
        return found()

    def type(self, line):
        self.tmux("send-keys", "-t", self.name, "-l", line)
        time.sleep(1)  # Codex takes an Enter right after a burst of keys for part of a paste.
        self.tmux("send-keys", "-t", self.name, "Enter")

    def start(self):
        if self.name == "claude":
            self.type(f"claude --model {SONNET} --permission-mode dontAsk --allowedTools Bash")
            self.expect(r"my own line .*spent \$0.00 \| daily \(user=ann\): \$[\d.]+ left of \$2")
        else:
            self.type("codex -m gpt-5.5")
            self.expect(r"OpenAI Codex.*~/repo")

    def leave(self):
        """Returns our lines that came at the end, and the exit status."""
        before = "fullsend-otel: reading model traffic"
        self.type("/exit" if self.name == "claude" else "/quit")
        self.expect("fullsend-otel: .*spent: ")
        self.type("echo status=$?")
        status = int(self.expect(r"status=(\d+)")[1])
        ours = re.findall(r"^fullsend-otel: .*", self.screen, re.MULTILINE)
        return [line for line in ours if not line.startswith(before)], status


@contextmanager
def terminals(url):
    home = Path("home").absolute()
    repo = home / "repo"
    trusted = f'[projects."{repo}"]\ntrust_level = "trusted"\n'
    no_upgrade_offer = '[notice.model_migrations]\n"gpt-5.5" = "gpt-6-sol"\n'
    page = (ROOT / "docs/guides/daily-budget.md").read_text()
    files = {
        "budgets.yaml": example("guides/daily-budget.md", "yaml").replace("usd: 20", "usd: 2"),
        ".bashrc": "\n".join(re.findall(r"^\w+\(\) \{.*", page, re.MULTILINE)),
        "bin/fullsend-otel": f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n',
        ".profile": 'PATH="$HOME/bin:$PATH"',
        ".codex/config.toml": CODEX_CONFIG.format(url=url) + trusted + no_upgrade_offer,
        ".claude/settings.json": {"statusLine": OWN_LINE},
        ".claude.json": {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": ["dummy"]},
            "projects": {str(repo): {"hasTrustDialogAccepted": True}},
        },
    }
    more = {"USER": "ann", "MOCK_API_KEY": "dummy", "SSL_CERT_FILE": str(Path("ca.pem").absolute())}
    env, _ = prepare("claude", url, more, files)
    (home / "bin/fullsend-otel").chmod(0o755)
    env["PATH"] = f"{home}/bin:{env['PATH']}"
    claude = Terminal("claude", env)
    try:
        yield claude, Terminal("codex", env)
    finally:
        claude.tmux("kill-server")


def grant_as_told(terminal):
    command = terminal.expect(r"has run: (fullsend-otel grant .*? --budgets /.*?\.yaml)")[1]
    command = re.sub(
        r"--budgets .*", lambda path: f"--budgets {path[0][10:].replace(' ', '')}", command
    )
    subprocess.run(command, shell=True, env=terminal.env, check=True)


def status(env):
    argv = "fullsend-otel status --budgets home/budgets.yaml --label user=ann --format json"
    return json.loads(subprocess.check_output(argv.split(), env=env))


def notes_sent():
    return sum(NOTE in path.read_text() for path in Path().glob("*.json"))


@pytest.mark.parametrize("worker", ["claude", "codex"])
def test_two_terminals_share_a_day_and_work_goes_on_after_a_grant(worker):
    with (
        model_api(script(worker), sized=True, tls_host="model.test") as url,
        terminals(url) as (claude, codex),
    ):
        busy, other = (claude, codex) if worker == "claude" else (codex, claude)
        claude.start()
        codex.start()
        other.type("hello there")
        other.expect("Good morning")
        claude.expect(r"\$1\.\d+ left of \$2.00, resets \d{4}-\d\d-\d\d 00:00 E[SD]T")

        busy.type("do the work")
        busy.expect("My last answer")
        claude.expect("stopped by shared_budget" if busy is claude else r"warning: \d+% of the")
        busy.type("more please")
        busy.expect(re.escape(REFUSAL) + r": \$1\.\d\d of \$2.00 is spent. It resets at \d{4}")
        assert '"error"' not in busy.screen
        assert 1.2 < billed() <= 2

        grant_as_told(busy)
        busy.type("the grant is in")
        busy.expect("Going on")
        assert notes_sent() == 1
        codex.type("!fullsend-otel status")
        codex.expect(r"spent \$\d.\d+ \| daily \(user=ann\): \$[\d.]+ left of \$[23]\.\d\d")
        for terminal in (busy, other):
            lines, exit_status = terminal.leave()
            assert (len(lines), exit_status) == (1, 0), lines
        assert status(busy.env)["spend_usd"] == pytest.approx(billed(), abs=0.005)


def test_claude_on_its_own_host_gets_no_note_from_its_hook_after_a_grant():
    step = {"when": "the grant is in", "tools": [tool_call("claude", "again")]}
    with (
        model_api([step, *script("claude")], sized=True, tls_host="api.anthropic.com") as url,
        terminals(url) as (claude, _),
    ):
        claude.start()
        claude.type("do the work")
        claude.expect("My last answer.*stopped by shared_budget")
        grant = "fullsend-otel grant daily user=ann --usd 5 --reason x --budgets home/budgets.yaml"
        subprocess.run(grant.split(), env=claude.env, check=True)
        claude.type("the grant is in")
        claude.expect(r"Going on.*my own line spent \$\S+ \| daily")
        assert claude.leave()[1] == 0
    counts = [path.read_text().count("Call no more tools") for path in Path().glob("*.json")]
    assert max(counts) == 1


def test_the_command_that_claude_suggests_on_exit_resumes_the_session():
    with (
        model_api(script("claude"), sized=True, tls_host="model.test") as url,
        terminals(url) as (claude, _),
    ):
        claude.start()
        claude.type("hello there")
        claude.expect("Good morning")
        claude.leave()
        # In some set-ups, the suggestion repeats the --settings that we gave.
        gone = Path("fullsend-otel-h0zagi7o/claude-settings.json").absolute()
        resume = claude.expect(r"--resume [\w-]+")[0]
        claude.type(f"clear; claude --settings {gone} {resume}")
        claude.expect(r"Good morning.*spent \$\S+ \| daily")
