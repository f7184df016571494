"""`resume`, with plain programs and with stand-ins for the known agents."""

import csv
import json
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from fullsend_otel import Run

from support import COMMAND, ROOT, cli, metrics, run_dirs, wait_for
from support.agents import stand_in
from support.budgets import started

COST = """echo '{"total_cost_usd": 0.5}'"""
AGENT = "sh", "-c", f'echo "$0 in $PWD" >> calls; {COST}', "PROMPT"
FLAGS = [
    "--max-cost-usd",
    "1",
    "--soft-cap",
    "--max-iterations",
    "9",
    "--label",
    "team=a",
    "--validate",
]
TOTAL = {"TOTAL": '{"total_cost_usd": 1}'}
THREE_CALLS = "[ $(wc -l < calls) -ge 3 ]"


def stopped(*flags, validate=THREE_CALLS, env=None):
    done = cli("run", *flags, *FLAGS, validate, "--", *AGENT, env=env)
    assert done.returncode == 124
    return done


def runs():
    return sorted(map(metrics, run_dirs()), key=lambda run: run["started_at"])


def test_the_last_line_goes_on_with_the_same_command_from_anywhere(collector, monkeypatch):
    here, done = Path.cwd(), stopped(env={"ISSUE_KEY": "A-1", "KEY": "SECRET"})
    words = shlex.split(done.stderr.splitlines()[-1].partition("to go on: ")[2])
    monkeypatch.chdir("/")
    resumed = cli(*words[1:], env=collector.env)
    monkeypatch.chdir(here)
    assert resumed.returncode == 0
    assert Path("calls").read_text() == f"PROMPT in {here}\n" * 3
    first, second = runs()
    assert (second["resumes"], second["spend_usd"]) == (first["run_id"], 0.5)
    assert (second["job_spend_usd"], first["job_spend_usd"]) == (1.5, 1)
    assert (second["labels"], second["work_item_id"]) == ({"team": "a"}, "A-1")
    (root,) = collector.named("run")
    assert root["attributes"]["fullsend.resumes"] == first["run_id"] and len(root["links"]) == 1
    assert "PROMPT" not in done.stderr + resumed.stderr + json.dumps([runs(), collector.spans])
    assert not any(b"SECRET" in f.read_bytes() for f in Path("runs").rglob("*") if f.is_file())


def test_reports_give_the_jobs_one_total():
    stopped(validate="[ $(wc -l < calls) -ge 5 ]")
    assert [cli("resume", "--usd", 1).returncode for _ in range(2)] == [124, 0]
    for run in runs():
        assert "Job:       $2.50 in all" in cli("show", run["run_id"]).stdout
    report = json.loads(cli("report", "--format", "json").stdout)
    (agent,) = report["agents"]
    assert (agent["ended_runs"], agent["verified_runs"], agent["median_usd"]) == (1, 1, 2.5)
    assert report["totals"]["spend_usd"] == 2.5
    assert "$2.50" in cli("report").stdout.partition("Resumed jobs")[2].partition("Needs")[0]
    rows = csv.DictReader(cli("report", "--format", "csv").stdout.splitlines())
    assert [row["job_spend_usd"] for row in rows] == ["1.0", "2.0", "2.5"]


def test_the_retry_command_takes_the_place_of_the_first():
    stopped("--retry-command", f"echo again >> calls; {COST}")
    assert cli("resume", "--usd", 1).returncode == 0
    assert Path("calls").read_text().splitlines()[1:] == ["again"] * 2


def refusal(*arguments):
    done = cli("resume", *arguments, "--usd", 1)
    assert done.returncode == 2
    return done.stderr


def test_it_refuses_a_run_that_is_complete_or_has_been_resumed():
    stopped()
    assert cli("resume", "--usd", 1).returncode == 0
    first, second = runs()
    assert "its outcome is complete" in refusal()
    assert f"it has been resumed as {second['run_id']}" in refusal(first["run_id"])


def test_it_refuses_a_live_run_and_a_librarys():
    with Run(max_cost_usd=1, max_iterations=2) as run:
        for iteration in run:
            iteration.record(cost_usd=1)
    assert "it has no stored command" in refusal()
    with started("run", "sh", "-c", ": > begun; sleep 60"):
        wait_for(Path("begun").exists)
        assert "it is still running" in refusal()


def test_it_refuses_inside_a_run():
    stopped()
    done = cli("run", "--", *COMMAND, "resume", runs()[0]["run_id"], "--usd", 1)
    assert done.returncode == 2 and "is for a person" in done.stderr


def test_a_resume_that_fails_before_it_spends_can_be_tried_again():
    stopped()
    first = runs()[0]["run_id"]
    assert cli("resume", "--usd", 1, env={"PATH": "/nowhere"}).returncode == 127
    assert cli("resume", first, "--usd", 1).returncode == 0


@pytest.mark.parametrize("content", ["{", '{"flags": ["PROMPT"]}'])
def test_a_damaged_command_is_named_and_not_quoted(content):
    stopped()
    (run_dirs()[0] / "command.json").write_text(content)
    assert "command.json is damaged" in (words := refusal()) and "PROMPT" not in words


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_command_of_each_version_is_resumed(version):
    stopped()
    shutil.copy(ROOT / f"tests/stored/command-v{version}/command.json", run_dirs()[0])
    done = cli("resume", "--usd", 1, env={"WORD": "from"})
    assert (done.returncode, done.stdout) == (0, "from /\n")


def test_the_agents_pwd_is_where_it_runs():
    assert cli("run", *FLAGS, "false", "printenv", "PWD", "TOTAL", env=TOTAL).returncode == 124
    done = cli("resume", "--usd", 1, cwd="/", env={"PWD": "/", **TOTAL})
    assert done.stdout.splitlines()[0] == str(Path.cwd())


def test_with_no_name_it_takes_the_latest_run_that_can_be_resumed():
    stopped()
    stopped(validate="true; false")
    wanted = runs()[1]["run_id"]
    cli("run", "true")
    with started("run", "sh", "-c", ": > begun; sleep 60"):
        wait_for(Path("begun").exists)
        assert f"resuming {wanted}" in cli("resume", "--usd", 1).stderr
    assert cli("resume", "--usd", 1).returncode == 124  # the one that has just stopped


@pytest.mark.parametrize("usd", [0, 0.25])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_resume_that_is_cut_off_leaves_one_run_to_resume_and_its_spend(number, usd):
    script = f"if [ -e wait ]; then cat wait; exec sleep 60; fi; {COST}"
    assert cli("run", *FLAGS, "[ -e done ]", "sh", "-c", script).returncode == 124
    Path("wait").write_text(f'{{"total_cost_usd": {usd}}}\n')
    with subprocess.Popen([*COMMAND, "resume", "--usd", "1"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        wait_for(lambda: f"${1 + usd:.2f} in all" in cli("show").stdout.replace("+", ""))
        assert "it is still running" in refusal()
        process.send_signal(number)
    Path("wait").rename("done")
    assert cli("resume", "--usd", 1).returncode == 0
    cli("send")
    assert runs()[-1]["job_spend_usd"] == 1.5 + usd
    assert all(refusal(run["run_id"]) for run in runs())


def stored_bytes():
    return b"".join(path.read_bytes() for path in Path("runs").rglob("*") if path.is_file())


SHOW = 'printf %s "$WORD" > seen'


@pytest.mark.parametrize(
    "words",
    [
        ["true", "env", "-u", "X", "WORD=hush hush", "sh", "-c", SHOW],
        ["true", "timeout", "9", "env", "-i", "A=1", "WORD=hush hush", "/bin/sh", "-c", SHOW],
        ["true", "sh", "-c", f"cd . && env WORD='hush hush' sh -c '{SHOW}'"],
        ["true", "bash", "-o", "pipefail", "-c", f'export WORD="hush hush"; {SHOW}'],
        [f"env WORD=hush\\ hush sh -c '{SHOW}'", "true"],
    ],
)
def test_a_variables_value_is_not_stored_and_must_be_set_again(words):
    check, *argv = words
    done = cli("run", *FLAGS, f"{check}; [ -e done ]", "--timeout-minutes=1", *spending(argv))
    assert done.returncode == 124 and "set what is not stored: WORD\n" in done.stderr
    assert b"hush" not in stored_bytes()
    assert "set WORD" in refusal()
    Path("done").touch()
    assert cli("resume", "--usd", 1, env={"WORD": "new $word"}).returncode == 0
    assert Path("seen").read_text() == "new $word"


def spending(argv):
    return "sh", "-c", f'"$@"; {COST}', "sh", *argv


def test_a_scripts_own_variables_and_prompts_are_kept_but_not_its_keys():
    script = f"n=12; MY_TOKEN=hush true; echo $n 'set API_KEY=this'; {COST}"
    cli("run", *FLAGS, "false", "sh", "-c", script)
    assert b"hush" not in stored_bytes()
    assert cli("resume", "--usd", 1, env={"MY_TOKEN": ""}).stdout.startswith("12 set API_KEY=this")


@pytest.mark.parametrize(
    "argv",
    [
        ["sh", "show", "--api-key", "hush"],
        ["sh", "show", "--api-key=hush"],
        ["sh", "-c", "sh show --api-key hush"],
    ],
)
@pytest.mark.parametrize(("env", "name"), [({}, "API_KEY"), ({"MY_KEY": "hush"}, "MY_KEY")])
def test_a_key_in_a_flag_is_not_stored(argv, env, name):
    Path("show").write_text(f'echo "$@" > seen; {COST}')
    done = cli("run", *FLAGS, "false", *argv, env=env)
    assert f"set what is not stored: {name}\n" in done.stderr and b"hush" not in stored_bytes()
    cli("resume", "--usd", 1, env={name: "new"})
    assert Path("seen").read_text().replace("=", " ") == "--api-key new\n"


def test_a_notify_url_is_not_stored():
    done = stopped("--notify", "json://127.0.0.1:1/hush", "--notify=json://127.0.0.1:1/hush2")
    assert "not stored: FULLSEND_OTEL_NOTIFY" in done.stderr and b"hush" not in stored_bytes()
    done = cli("resume", "--usd", 1)
    assert done.returncode == 0 and "nobody is notified" in done.stderr


EVENTS = {
    "claude": '{"type": "result", "total_cost_usd": 2, "session_id": "ID"}',
    "codex": '{"type": "thread.started", "thread_id": "ID"}\n'
    '{"type": "turn.completed", "usage": {"output_tokens": 90000}}',
    "pi": '{"type": "session", "version": 3, "cwd": "/", "id": "ID"}\n{"total_cost_usd": 2}',
}


def stopped_agent(line):
    name, *arguments = shlex.split(line)
    Path("events").write_text(EVENTS[name].replace("ID", "first") + "\n")
    program = stand_in(name, "cat > given; cat events")
    flags = "--no-proxy", "--model=gpt-5.5", *FLAGS, "[ -e done ]"
    done = cli("run", *flags, "--", program, *arguments, env={"HOME": str(Path.cwd())})
    assert done.returncode == 124, done.stderr
    Path("done").touch()
    return done


@pytest.mark.parametrize(
    "line",
    [
        "claude -p hi --no-session-persistence",
        "claude -p hi -w",
        "codex exec hi --ephemeral",
        "codex exec hi --worktree",
        "codex exec review",
        "pi -p hi --no-session",
    ],
)
def test_a_flag_that_forbids_a_resume_is_named_and_no_command_is_suggested(line):
    said = stopped_agent(line).stderr
    assert "cannot be resumed" in said and "to go on" not in said
    assert line.split()[-1] in said and line.split()[-1] in refusal()


@pytest.mark.parametrize(
    ("line", "resumed"),
    [
        ("codex exec hi -i a.png b.png", "exec hi --cd . resume first -"),
        ("codex exec --image=a.png hi -p review", "exec hi -p review --cd . resume first -"),
        ("codex exec -i a.png --json -- hi", "exec --json --cd . resume first -"),
        ("codex exec resume --last -o out hi", "exec -o out --cd . resume first -"),
        ("codex exec fork other hi", "exec --cd . resume first -"),
        ("claude -p hi -w mine", "-p hi -w mine --resume first"),
    ],
)
def test_the_resumed_command_line_names_the_conversation(line, resumed):
    stopped_agent(line)
    assert cli("resume", "--usd", 9).returncode == 0
    assert Path("argv").read_text().splitlines()[-1] == resumed


def test_claude_code_gets_its_prompt_as_json_if_it_reads_that():
    stopped_agent("claude -p --input-format stream-json")
    cli("resume", "--usd", 9)
    assert "budget has been raised" in json.loads(Path("given").read_text())["message"]["content"]


@pytest.mark.parametrize("line", ["claude -p hi", "codex exec hi"])
def test_a_new_conversation_fails_the_resume_and_the_old_one_can_still_go_on(line):
    stopped_agent(line)
    events = Path("events").read_text()
    Path("events").write_text(events.replace("first", "second"))
    done = cli("resume", "--usd", 9)
    assert done.returncode == 1 and "began a new conversation" in done.stderr
    Path("events").write_text(events)
    assert cli("resume", "--usd", 9).returncode == 0
    assert " first" in Path("argv").read_text().splitlines()[-1]
