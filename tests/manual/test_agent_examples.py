"""The manual's examples fix a failing test with the real CLIs, and the usual slips are named."""

import re
import sys
import textwrap
from pathlib import Path

import click
import pytest

from fullsend_otel._cli import main

from support import ROOT, metrics
from support.agents import PROGRAMS, command, run_in_repo, wrap
from support.model_api import OWN_HOSTS, model_api, served

pytestmark = pytest.mark.agents

BROKEN, FIXED = "def add(a, b): return a - b\n", "def add(a, b): return a + b\n"
PATH = f"{PROGRAMS}:{Path(sys.executable).parent}:/usr/bin:/bin"
FILES = {
    ".profile": f"PATH={PATH}",  # Codex runs its commands in a login shell
    "repo/calc.py": BROKEN,
    "repo/test_calc.py": "from calc import add\ndef test_add(): assert add(2, 3) == 5\n",
    "repo/fix.yaml": "max_cost_usd: 5",
    "repo/prices.yaml": "gpt-5.5: {input: 4, output: 24}",
}
# Python takes a file of the same size, written in the same second, for unchanged.
ENV = {"PATH": PATH, "PYTHONDONTWRITEBYTECODE": "1"}
USAGE = {"input": 1000, "output": 100}


def examples():
    """Each shell command that asks an agent to fix the tests, once."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    helps = main.help, main.get_command(click.Context(main), "run").help
    texts = [text.partition("Example:")[2] for text in helps]
    for page in pages:
        texts += re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    lines = re.sub(r"\\\n\s*", "", "\n".join(map(textwrap.dedent, texts))).splitlines()
    return sorted({line for line in lines if "Fix the failing tests" in line})


def agent_in(example):
    return re.search(r" -- (\w+)", example)[1]


def fixing(name):
    """The model's side of the work, in each agent's own tools."""
    path = str(Path("home/repo/calc.py").absolute())
    calls = {
        "claude": [
            ("Read", {"file_path": path}),
            ("Write", {"file_path": path, "content": FIXED}),
            ("Bash", {"command": "pytest -q"}),
        ],
        "codex": [("exec_command", {"cmd": "sed -i s/-/+/ calc.py && pytest -q"})],
        "pi": [("write", {"path": path, "content": FIXED})],
        "opencode": [
            ("read", {"filePath": path}),
            ("write", {"filePath": path, "content": FIXED}),
        ],
        "gemini": [("write_file", {"file_path": path, "content": FIXED})],
    }[name]
    steps = [{"tools": [{"name": tool, "input": inputs}]} for tool, inputs in calls]
    return [{**step, "usage": USAGE} for step in [*steps, {"text": "The test passes now."}]]


def last_request():
    return Path(f"request_{served()[-1]['n']}.json").read_text()


def test_there_is_an_example_for_each_agent():
    assert set(map(agent_in, examples())) == {"claude", "codex", "pi", "opencode", "gemini"}


@pytest.mark.parametrize("example", examples(), ids=agent_in)
def test_an_example_fixes_a_failing_test_with_no_warning(example):
    name = agent_in(example)
    with model_api(fixing(name), tls_host=OWN_HOSTS.get(name)) as url:
        done = run_in_repo(name, url, ["sh", "-c", example], env=ENV, files=FILES)
    assert done.returncode == 0, done.stdout + done.stderr
    assert Path("home/repo/calc.py").read_text() == FIXED
    assert metrics()["iterations"] == 1
    assert metrics()["spend_usd"] > 0
    assert "fullsend-otel: warning" not in done.stderr
    if name in ("claude", "codex"):
        assert "1 passed" in last_request()
    if "--progress" in example:
        assert done.stdout.endswith("\n\nThe test passes now.\n")


@pytest.mark.parametrize(
    ("argv", "flag"),
    [
        ("claude -p task --output-format stream-json --verbose", "--permission-mode acceptEdits"),
        ("codex exec --json -m gpt-5.5 task", "--sandbox workspace-write"),
        ("gemini -o stream-json -m gemini-3.1-pro-preview -p task", "--approval-mode auto_edit"),
    ],
    ids=["claude", "codex", "gemini"],
)
def test_an_agent_that_may_not_write_is_told_of_the_flag(argv, flag):
    name = argv.split()[0]
    with model_api(fixing(name)) as url:
        done = wrap(name, url, "--validate", "pytest -q", *argv.split(), env=ENV, files=FILES)
    assert Path("home/repo/calc.py").read_text() == BROKEN
    assert re.search(f"warning: {name} was denied its tools .*{flag}", done.stderr), done.stderr


@pytest.mark.parametrize(("prompt", "arrives"), [("-", True), ("again", False)])
def test_feedback_reaches_a_resumed_codex_or_is_warned_of(prompt, arrives):
    retry = f"codex exec --json -m gpt-5.5 resume --last {prompt}"
    flags = ["--max-iterations", 2, "--validate", "echo VERDICT; false", "--feedback"]
    with model_api([{"text": "Done.", "usage": USAGE, "repeat": True}]) as url:
        done = wrap("codex", url, *flags, "--retry-command", retry, *command("codex"))
    assert metrics()["token_usage"]["output"] == 2 * USAGE["output"]
    assert ("VERDICT" in last_request()) == arrives
    assert ("did not read the feedback" in done.stderr) != arrives


@pytest.mark.parametrize("name", ["claude", "codex", "pi", "opencode", "gemini"])
def test_a_refused_key_is_not_tried_again(name):
    env = {"CLAUDE_CODE_MAX_RETRIES": "0"}
    with model_api([{"status": 401, "repeat": True}]) as url:
        done = wrap(name, url, "--max-iterations", 3, *command(name), env=env)
    assert metrics()["iterations"] == 1, done.stdout + done.stderr
    assert "key or login was refused" in metrics()["reason"]
