"""The real CLIs are stopped at a cap, and go on under another home and path, or where they were."""

import json
import shutil
from pathlib import Path

import pytest

from support import COMMAND, ROOT, metrics, run_dir
from support.agents import command, run_in_repo, tool_call, wrap
from support.model_api import billed, model_api, served

pytestmark = pytest.mark.agents

KEY = {"FULLSEND_OTEL_PACK_KEY": "a key that is only for tests"}
RAISED = "budget has been raised"
LAST_ANSWER = {"when": "[fullsend-otel]", "unless": RAISED, "text": "Half done.", "repeat": True}
MAY_WRITE = {
    "claude": ["--allowedTools", "Agent"],
    "codex": ["--sandbox", "workspace-write"],
    "gemini": ["--approval-mode", "yolo"],
}
TASK = {"description": "Look", "prompt": "PART"}
SUBAGENTS = {
    "claude": ("Agent", {**TASK, "subagent_type": "general-purpose", "run_in_background": False}),
    "opencode": ("task", {**TASK, "subagent_type": "general"}),
    "gemini": ("invoke_agent", {"agent_name": "generalist", "prompt": "PART"}),
}
JSON_FLAGS = ("--output-format", "stream-json", "--verbose", "--json", "--mode", "--format", "json")


def shell(name, words, **step):
    call = tool_call(name, words)
    if name == "gemini":
        call = {"name": "run_shell_command", "input": {"command": f"echo {words}"}}
    return {"tools": [call], **step}


def job(name):
    """About $1.50 of steps. The first and the last each write a file."""
    output = {"codex": 3000, "gemini": 7500}.get(name, 6000)
    step = {"tools": [tool_call(name, "{n}")], "usage": {"output": output}}
    steps = [LAST_ANSWER, shell(name, "BEGUN > first")]
    if name in SUBAGENTS:
        tool, task = SUBAGENTS[name]
        steps += [{"tools": [{"name": tool, "input": task}]}, {"text": "Seen.", "when": "PART"}]
    steps += [step] * {"claude": 14, "opencode": 15}.get(name, 16)
    steps += [shell(name, "$(cat first) > second", when=RAISED), {"text": "Done."}]
    return [{"usage": {"output": 50}, **step} for step in steps]


def commit(name, url):
    git = "git -c user.name=A -c user.email=a@b.test commit --allow-empty -m base"
    assert run_in_repo(name, url, git.split()).returncode == 0


@pytest.mark.parametrize("prints_json", [True, False])
@pytest.mark.parametrize("name", ["claude", "codex", "pi", "opencode", "gemini"])
def test_a_job_is_stopped_packed_and_verified_elsewhere(name, prints_json, monkeypatch):
    here = Path.cwd()
    argv = command(name)
    if not prints_json:
        argv = [word for word in argv if word not in JSON_FLAGS] + ["-p"] * (name == "pi")
    flags = "--max-cost-usd", 1, "--validate", "grep BEGUN second"
    with model_api(job(name), sized=True) as url:
        commit(name, url)
        shutil.copytree("home/repo", "other/home/repo")
        stopped = wrap(name, url, *flags, "--", *argv, *MAY_WRITE.get(name, []))
        assert stopped.returncode == 124 and billed() <= 1, stopped.stderr
        first_requests = len(served())
        packed = run_in_repo(name, url, [*COMMAND, "pack", "-o", here / "job.pack"], env=KEY)
        assert packed.returncode == 0, packed.stderr
        shutil.rmtree("home")
        monkeypatch.chdir("other")
        resume = [*COMMAND, "resume", "--from", here / "job.pack", "--usd", "2"]
        resumed = run_in_repo(name, url, resume, env=KEY)
    assert resumed.returncode == 0, resumed.stderr
    first, second = metrics(run_dir(here / "runs")), metrics(run_dir("runs"))
    print(f"${first['spend_usd']:.3f} and ${second['spend_usd']:.3f} of ${billed(here):.3f}")
    assert second["verified"] and not (here / "home").exists()
    assert 1.4 < second["job_spend_usd"] == pytest.approx(billed(here), abs=1e-6)
    request = (here / f"request_{served(here)[first_requests]['n']}.json").read_text()
    assert "BEGUN" in request and "Half done." in request
    if name == "opencode":
        count = ["opencode", "db", "select count(*) as n from session", "--format", "json"]
        assert json.loads(run_in_repo(name, url, count).stdout) == [{"n": 2}]
    elif name in SUBAGENTS:
        assert len(list(Path(f"home/.{name}").glob("*/*/*/*/*.jsonl"))) == 1


def stop_and_resume(name, *more, check="grep BEGUN second", stdin=""):
    with model_api(job(name), sized=True) as url:
        commit(name, url)
        argv = [*command(name), *MAY_WRITE.get(name, []), *more]
        if stdin:
            argv.remove("task")
        stopped = wrap(name, url, "--max-cost-usd", 1, "--validate", check, *argv, stdin=stdin)
        assert stopped.returncode == 124, stopped.stderr
        # From elsewhere, with that PWD.
        resume = ["sh", "-c", 'cd /; exec "$@"', "sh", *COMMAND, "resume", "--usd", "4"]
        resumed = run_in_repo(name, url, resume)
    assert resumed.returncode == 0, resumed.stderr
    assert "Half done." in Path(f"request_{served()[-1]['n']}.json").read_text()


def test_claude_code_goes_on_in_the_work_tree_that_it_made():
    stop_and_resume("claude", "--worktree", check="grep BEGUN .claude/worktrees/*/second")
    assert len(list(Path("home/repo/.claude/worktrees").iterdir())) == 1


def test_claude_code_goes_on_when_it_reads_json():
    prompt = json.dumps({"type": "user", "message": {"role": "user", "content": "task"}})
    stop_and_resume("claude", "--input-format", "stream-json", stdin=f"{prompt}\n")


def test_codex_goes_on_after_an_image():
    stop_and_resume("codex", "-i", str(ROOT / "docs/report.png"))


def test_opencode_goes_on_when_resumed_from_another_folder():
    stop_and_resume("opencode")


def test_pi_goes_on_from_a_folder_of_the_users_choice():
    stop_and_resume("pi", "--session-dir", str(Path("chats").absolute()))
