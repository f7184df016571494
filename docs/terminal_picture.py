"""Makes terminal.svg: the real Claude Code in tmux, stopped at its cap and then resumed.

Only the model is a mock, which follows the script below. Run it with `make picture`.
"""

import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

from support import metrics, run_dirs, wait_for
from support.agents import PROGRAMS, prepare
from support.model_api import billed, model_api

COLUMNS = 126
PROMPT = r"\[\e[1;32m\]$\[\e[0m\] "
RUN = [
    "fullsend-otel run --max-cost-usd 2 --validate 'pytest -q >/dev/null' -- \\",
    "  claude -p 'Fix the failing tests' --model sonnet --allowedTools Bash",
]
TESTS = "import os\ndef test_fixed(): assert os.path.exists('fixed')\n"
GOING_ON = "budget has been raised"
LAST_ANSWER = "I fixed the parser and its 3 tests. Still failing: test_dates, test_locale."


def step(command, **more):
    call = {"name": "Bash", "input": {"command": command}}
    return {"tools": [call], "usage": {"output": 6000}, **more}


SCRIPT = [
    {"when": "[fullsend-otel]", "unless": GOING_ON, "text": LAST_ANSWER, "usage": {"output": 200}},
    step("echo {n}", unless=GOING_ON, repeat=True),
    step("echo dates", when=GOING_ON),
    step("touch fixed", when=GOING_ON),
    {"when": GOING_ON, "text": "I fixed test_dates and test_locale. All 5 tests pass."},
]


def record(url):
    """Returns the screen, with its colours."""
    path = f"{Path(sys.executable).parent}:{PROGRAMS}:/usr/bin:/bin"
    variables = {"PATH": path, "ANTHROPIC_DEFAULT_SONNET_MODEL": "claude-sonnet-4-6"}
    env, repo = prepare("claude", url, variables, {"repo/test_all.py": TESTS})

    def tmux(*arguments):
        argv = ["tmux", "-S", "../tmux", *arguments]
        return subprocess.check_output(argv, env=env, cwd=repo, text=True)

    def enter(*lines):
        for line in lines:
            tmux("send-keys", "-l", line)
            tmux("send-keys", "Enter")

    def screen_at_prompt(number):
        def found():
            screen = tmux("capture-pane", "-p", "-J")
            return len(re.findall(r"(?m)^\$ ", screen)) == number and screen

        return wait_for(found, 60)

    shell = "env", f"PS1={PROMPT}", "PS2=", "bash", "--norc", "--noprofile"
    tmux("new-session", "-d", "-x", str(COLUMNS), "-y", "60", *shell)
    try:
        screen_at_prompt(1)
        enter(*RUN)
        enter(re.search("to go on: (.*)", screen_at_prompt(2))[1].strip())
        screen_at_prompt(3)
        return tmux("capture-pane", "-p", "-e").rstrip().rpartition("\n")[0]
    finally:
        tmux("kill-server")


def main():
    with model_api(SCRIPT, sized=True) as url:
        screen = record(url)
    runs = sorted(map(metrics, run_dirs("runs")), key=lambda run: run["started_at"])
    assert [run["outcome"] for run in runs] == ["degraded", "complete"], screen
    assert abs(runs[-1]["job_spend_usd"] - billed()) < 0.005
    console = Console(record=True, width=COLUMNS)
    console.print(Text.from_ansi(screen))
    # The picture is to load nothing, so it uses the reader's own monospace font.
    svg = re.sub(r"\s*@font-face \{.*?\}", "", console.export_svg(title=""), flags=re.DOTALL)
    Path(__file__).with_name("terminal.svg").write_text(svg)


if __name__ == "__main__":
    main()
