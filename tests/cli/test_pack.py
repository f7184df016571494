"""`pack` and `resume --from`, with real git and a program that is none of the known agents."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from fullsend_otel import ConfigError
from fullsend_otel._cli import packs
from fullsend_otel._cli.stopped_runs import find_stopped

from support import ROOT, cli, metrics, root_span, run_dir, run_dirs
from support.agents import stand_in

KEY = "FULLSEND_OTEL_PACK_KEY"
COST = """echo '{"total_cost_usd": 1}'"""
WORK = r"""
git checkout -qb fix; echo two > committed; git add committed; git commit -qm work
echo staged > edited; git add edited; echo more >> edited; rm gone; chmod +x kept
rm -r folder; echo now a file > folder; rm file; mkdir file; echo inside > file/inside
printf '\0\1\377' > "new $(printf '\303\251').bin"; ln -s kept link; echo x > cache.log
"""


@pytest.fixture(autouse=True)
def origin(monkeypatch):
    monkeypatch.setenv(KEY, "a key that is only for tests")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(Path("gitconfig").absolute()))
    Path("gitconfig").write_text("[user]\nname = A\nemail = a@b.test\n[init]\ndefaultBranch = main")
    sh("git init -q origin", ".")
    sh("mkdir folder; for f in kept edited gone file folder/a; do echo $f > $f; done", "origin")
    sh("echo '*.log' > .gitignore; git add .; git commit -qm a", "origin")
    sh("git commit -qm b --allow-empty", "origin")
    for name in ("old", "new"):
        clone(name)


def sh(script, folder):
    return subprocess.check_output(["sh", "-ec", script], cwd=folder, text=True)


def clone(name):
    sh(f"git clone -q --depth 1 file://$(pwd -P)/origin {name}", ".")


def state(folder):
    status = sh("git status -b --porcelain -uall; git log --format=%H; git ls-files -s", folder)
    return status, files(folder, lambda path: ".git" not in path.parts and path.suffix != ".log")


def files(folder, wanted=lambda path: True):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and wanted(path))
    return {path.relative_to(folder): (path.lstat().st_mode, path.read_bytes()) for path in paths}


def stop(work=WORK, *flags, then="", cwd="old"):
    script = f'if [ -z "$LATER" ]; then {work}\n else :; {then}\n fi; {COST}'
    limits = "--max-cost-usd=1", "--max-iterations=2", "--no-proxy", '--validate=[ "$LATER" = yes ]'
    done = cli("run", *limits, *flags, "sh", "-ec", script, cwd=cwd)
    assert done.returncode == 124, done.stderr


def pack(*flags):
    done = cli("pack", "-o", "job.pack", *flags)
    assert done.returncode == 0, done.stderr
    return done


def resume(cwd="new", out="out", **env):
    flags = "--from", Path("job.pack").absolute(), "--output-dir", Path(out).absolute()
    return cli("resume", *flags, "--usd", 1, cwd=cwd, env={"LATER": "yes", **env})


def refusal(**env):
    before = files("new")
    done = resume(**env)
    assert done.returncode == 2, done.stderr
    assert files("new") == before and not Path("out").exists()
    return done.stderr


def test_a_job_goes_on_in_another_checkout_with_all_its_work_and_one_total():
    stop()
    before, expected = files("old"), state("old")
    pack()
    assert files("old") == before
    shutil.rmtree("old")
    assert resume().returncode == 0
    assert state("new") == expected and not Path("new/cache.log").exists()
    second = metrics(run_dir("out"))
    assert (second["resumes"], second["job_spend_usd"]) == (metrics()["run_id"], 2)
    (link,) = root_span(run_dir("out"))["links"]
    assert (link["traceId"], link["spanId"]) == (root_span()["traceId"], root_span()["spanId"])
    assert "$2.00" in cli("report", "out").stdout.partition("Resumed jobs")[2]


def test_a_job_can_move_twice():
    stop(then="echo $LATER > later; git add later; git commit -qm later")
    pack()
    assert resume(LATER="not yet").returncode == 124
    pack("--output-dir", "out")
    clone("third")
    assert resume("third", "last").returncode == 0
    assert sh("git log --format=%s", "third").split() == ["later", "later", "work", "b"]
    assert metrics(run_dir("last"))["job_spend_usd"] == 3


def test_the_directory_and_the_commands_paths_follow_the_checkout():
    Path("old/empty").mkdir()
    old, new = Path("old").absolute(), Path("new").absolute()
    stop("true", then=f"echo $PWD {old}/kept {old}er /x{old}", cwd="old/empty")
    pack()
    assert resume().stdout.split()[:4] == [f"{new}/empty", f"{new}/kept", f"{old}er", f"/x{old}"]


def test_runs_and_packs_in_the_tree_are_no_part_of_the_work():
    stop("echo x > made", "--output-dir=runs")
    for name in ("old/first.pack", "job.pack"):
        assert cli("pack", "--output-dir=old/runs", "-o", name).returncode == 0
    assert resume().returncode == 0
    assert sh("git status --porcelain", "new") == "?? made\n"


def test_no_child_gets_the_key_and_the_file_shows_nothing():
    stop(f"env > ../first; echo PRIVATE > made; echo ${KEY}", then="env > ../second")
    pack()
    assert resume().returncode == 0
    assert "only for tests" not in Path("first").read_text() + Path("second").read_text()
    assert b"LATER" not in Path("job.pack").read_bytes()
    assert Path("job.pack").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("key", ["", "short"])
def test_pack_refuses_without_a_good_key(key):
    stop()
    done = cli("pack", "-o", "job.pack", env={KEY: key})
    assert done.returncode == 2 and "openssl rand" in done.stderr and not Path("job.pack").exists()


def test_a_wrong_key_or_any_damage_is_refused():
    stop()
    pack()
    assert "is not the key" in refusal(**{KEY: "another key, as long as it"})
    assert f"set {KEY}" in refusal(**{KEY: ""})
    whole = Path("job.pack").read_bytes()
    places = [0, 25, len(whole) - 1, *random.Random(1).sample(range(40, len(whole)), 2)]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for content in (*flipped, b"", whole[:30], whole[:-1], whole + b"\n"):
        Path("job.pack").write_bytes(content)
        assert "damaged" in refusal()
    Path("job.pack").write_bytes(whole.replace(b"pack 1\n", b"pack 2\n"))
    assert "newer fullsend-otel" in refusal()


def test_another_base_commit_is_refused():
    stop()
    pack()
    sh("git commit -qm c --allow-empty", "new")
    assert f"based on the commit {sh('git rev-parse HEAD', 'origin').strip()}" in refusal()


@pytest.mark.parametrize(
    ("change", "path"),
    [
        ("echo mine > edited", "edited"),
        ("echo mine > gone", "gone"),
        ("echo mine > committed", "committed"),
        ("echo mine > committed; echo committed > .git/info/exclude", "committed"),
        ("echo mine > folder/mine.log", "folder/mine.log"),
        ("echo mine > edited; git add edited; echo edited > edited", "edited"),
        ("mkdir ../outside; rm file; ln -s ../outside file", "file"),
    ],
)
def test_a_local_change_that_would_be_lost_is_refused(change, path):
    stop()
    pack()
    sh(change, "new")
    assert f"would overwrite local changes to {path};" in refusal()


def test_a_price_file_outside_the_checkout_must_be_put_in_place_first():
    prices = Path("prices.yaml").absolute()
    prices.write_text("mine: {input: 1, output: 2}")
    stop(WORK, f"--prices={prices}")
    pack()
    prices.rename("elsewhere.yaml")
    assert f"is not in the pack; put it at {prices}" in refusal()
    Path("elsewhere.yaml").rename(prices)
    assert resume().returncode == 0


def test_other_local_changes_stay():
    stop("echo x > made")
    pack()
    sh("echo mine > edited; echo mine > kept; git add kept; echo mine > mine", "new")
    assert resume().returncode == 0
    assert sh("git status --porcelain", "new") == " M edited\nM  kept\n?? made\n?? mine\n"


def test_a_resume_that_fails_before_it_spends_can_be_tried_again_in_the_same_checkout():
    stop(WORK, *budgets(), then='[ "$LATER" = yes ] || exit 1')
    pack()
    assert resume(LATER="no").returncode == 1
    assert resume().returncode == 0
    assert state("new") == state("old")


def budgets():
    Path("budgets.yaml").write_text(
        f"store: sqlite:///{Path.cwd()}/store.db\nbudgets: [{{name: all, max_cost_usd: 50}}]"
    )
    return "--budgets", Path("budgets.yaml").absolute()


def test_with_a_shared_store_a_pack_is_resumed_once():
    stop(WORK, *budgets())
    pack()
    clone("third")
    assert resume("third", "first").returncode == 0
    resumed = f"it has been resumed as {run_dir('first').name}"
    assert resumed in refusal() and resumed in cli("resume", "--usd", 1).stderr


def test_with_a_shared_store_a_run_that_went_on_at_home_does_not_go_on_from_its_pack():
    stop(WORK, *budgets())
    pack()
    assert cli("resume", "--usd", 1, env={"LATER": "yes"}).returncode == 0
    assert "it has been resumed as" in refusal()


def test_work_that_git_cannot_carry_is_named():
    stop("git init -q inner; echo x > inner/x")
    assert "inner repositories: inner/" in pack().stderr
    assert "inner repositories: inner/" in resume().stderr


def test_pack_refuses_outside_git_and_without_the_agents_conversation():
    stop("true", cwd=".")
    assert "is in no checkout" in cli("pack", "-o", "job.pack").stderr
    event = json.dumps({"type": "result", "total_cost_usd": 2, "session_id": "lost"})
    claude = os.path.abspath(stand_in("claude", f"echo '{event}'"))
    flags = "--no-proxy", "--max-cost-usd=1", "--max-iterations=2", "--validate=false"
    cli("run", *flags, claude, "-p", cwd="old")
    done = cli("pack", "-o", "job.pack", env={"HOME": str(Path.cwd())})
    assert done.returncode == 2 and "conversation lost is not here" in done.stderr


@pytest.mark.parametrize(
    "line", ["claude -p -w mine", "codex exec -C ../new", "opencode run --dir=../new"]
)
def test_pack_refuses_work_that_is_in_another_tree(line):
    name, *arguments = line.split()
    flags = "--no-proxy", "--max-cost-usd=1", "--max-iterations=2", "--validate=false"
    cli("run", *flags, os.path.abspath(stand_in(name, COST)), *arguments, cwd="old")
    done = cli("pack", "-o", "job.pack")
    assert done.returncode == 2 and "is not packed" in done.stderr


def test_a_pack_has_a_limit_of_size(monkeypatch):
    stop("head -c 2000000 /dev/urandom > large")
    monkeypatch.setattr(packs, "MOST_BYTES", 2**20)
    stopped, directory = find_stopped("", None)
    with pytest.raises(ConfigError, match="limit of 1 MiB"):
        packs.gather(stopped, directory.path)


def test_a_stored_pack_of_version_1_is_resumed():
    sh("git init -q empty", ".")
    shutil.copy(ROOT / "tests/stored/pack-v1/job.pack", ".")
    claude = stand_in("claude", f"cat $HOME/.claude/projects/*/sample.jsonl; {COST}")
    env = {"HOME": str(Path.cwd()), "PATH": f"{Path(claude).absolute().parent}:{os.defpath}"}
    done = resume("empty", **env)
    assert done.returncode == 0 and "the conversation" in done.stdout, done.stderr
    assert sh("git log --format=%s; cat made", "empty") == "work\nchanged\n"
    assert metrics(*run_dirs("out"))["job_spend_usd"] == 3
