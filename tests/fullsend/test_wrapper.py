"""`run -- fullsend run`, around a stand-in that replays a real run."""

import hashlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from fullsend_otel._fullsend.command import find_launch, fullsend_run

from support import COMMAND, cli, events, fullsend, metrics, run_dirs, spans, wait_for
from support.fullsend import PUBLISHED, SANDBOX, install, requests_served

CAP = "--max-cost-usd", 1
HARD_CAP = "--hard-cap", *CAP


def wrap(env, *flags, status):
    done = cli("run", *flags, "--", *fullsend.COMMAND, env=env)
    assert done.returncode == status, done.stderr
    assert not SANDBOX.exists()
    return done


@pytest.fixture
def start():
    """Starts the wrapper, and leaves no agent waiting after a failed test."""

    def started(env, *flags):
        argv = [*COMMAND, "run", *map(str, flags), "--", *fullsend.COMMAND]
        return subprocess.Popen(argv, env=os.environ | env, stdin=subprocess.DEVNULL)

    yield started
    SANDBOX.unlink(missing_ok=True)


def journal():
    return "".join(path.read_text() for path in Path("runs").glob("*/journal.jsonl"))


def test_fullsends_iterations_and_verdicts_are_ours():
    env = install([3, 2, 9], passes=2) | {"GITHUB_ACTIONS": "true", "GITHUB_OUTPUT": "outputs"}
    done = wrap(env, *CAP, status=0)
    assert "Post-script completed" in done.stdout and PUBLISHED.exists()
    assert "warning" not in done.stderr
    assert metrics().items() >= {"agent": "fix", "outcome": "complete", "iterations": 2}.items()
    costs = [each["attributes"]["fullsend.iteration.cost_usd"] for each in spans(name="agent")]
    assert costs == [0.3, 0.2]
    assert [each["attributes"]["exit_code"] for each in spans(name="validation")] == [1, 0]
    assert "spend=0.5" in Path("outputs").read_text()


@pytest.mark.parametrize(("iterations", "status"), [(5, 124), (3, 1)])
def test_the_harnesss_cap_is_over_budget_only_if_an_iteration_was_due(iterations, status):
    wrap(install([4] * iterations, harness="max_cost_usd: 1"), status=status)
    assert requests_served() == 12
    assert metrics()["spend_usd"] == pytest.approx(1.2)
    assert metrics()["iterations"] == len(spans(name="validation")) == 3
    assert metrics().get("over_budget", False) is (iterations > 3)
    assert metrics()["stop_reason"] == ("max_cost_usd" if iterations > 3 else "max_iterations")


def test_a_harness_at_a_url_gives_its_cap_and_a_flag_outranks_it():
    env, content = install([4, 4]), b"max_cost_usd: 0.3"
    digest = hashlib.sha256(content).hexdigest()
    cached = Path(".fullsend/.fullsend-cache/resources/sha256", digest, "content")
    cached.parent.mkdir(parents=True)
    cached.write_bytes(content)
    agents = [f"https://agents.test/fix.yaml#sha256={digest}", {"name": "fix", "enabled": False}]
    Path(".fullsend/config.yaml").write_text(json.dumps({"agents": agents}))
    wrap(env, status=124)
    assert requests_served() == 4
    wrap(env, "--max-cost-usd", 0, status=1)
    assert requests_served() == 12


@pytest.mark.parametrize(
    ("base", "overlay"),
    [
        ("agents: [{name: fix, source: harness/mine.yaml}]", None),
        ("agents: [{name: fix, source: harness/mine.yaml}]", "agents: [{name: FIX, model: opus}]"),
        ("agents: [harness/fix.yaml]", "agents: [{name: fix, source: harness/mine.yaml}]"),
    ],
)
def test_the_harness_is_found_in_the_default_directory_and_in_both_layers(base, overlay):
    env = install([4, 4], harness="max_cost_usd: 0.3")
    Path(".fullsend/config.yaml").unlink()
    Path(".fullsend/config.base.yaml").write_text(base)
    if overlay:
        Path(".fullsend/config.yaml").write_text(overlay)
    done = cli("run", "--", "fullsend", "run", "fix", "--output-dir=output", env=env)
    assert (done.returncode, requests_served()) == (124, 4)


def test_a_bad_harness_starts_nothing():
    done = wrap(install([1], harness="max_cost_usd: -1"), status=2)
    assert "mine.yaml" in done.stderr
    assert not Path("output").exists()


def test_a_harness_that_fullsend_will_not_run_gives_no_cap():
    env = install([4, 4], harness="max_cost_usd: 0.1")
    Path(".fullsend/config.yaml").write_text("version: '1'")
    Path(".fullsend/harness/mine.yaml").rename(".fullsend/harness/fix.yaml")
    assert "no max_cost_usd was found for fix" in wrap(env, status=1).stderr
    assert requests_served() == 8


@pytest.mark.parametrize(("flags", "requests"), [(CAP, 12), (HARD_CAP, 10)])
def test_a_loop_of_ours_around_fullsend_counts_and_caps_all_its_tries(flags, requests):
    done = wrap(install([4, 4]), *flags, "--validate", "false", "--max-iterations", 5, status=124)
    assert requests_served() == requests
    (outer,) = (run for run in map(metrics, run_dirs()) if "outer_run_id" not in run)
    assert (outer["iterations"], outer["stop_reason"]) == (2, "max_cost_usd")
    assert outer["spend_usd"] == pytest.approx(requests / 10)
    assert outer["agent"] == "fix"
    assert "local proxy" not in done.stderr
    assert "fullsend-otel (inner): degraded" in done.stderr and done.stderr.count("to go on") == 1
    assert outer["run_id"] in cli("show").stdout.partition("\n")[0]


def test_a_loop_of_ours_leaves_a_hard_cap_to_the_inner_run_which_keeps_the_work():
    wrap(install([20], passes=1), *HARD_CAP, "--validate", "true", status=0)
    assert requests_served() == 10 and PUBLISHED.exists()
    assert [metrics(run)["stop_reason"] for run in run_dirs()] == ["verified"] * 2


def test_a_loop_of_ours_knows_that_a_skipped_fullsend_cost_nothing():
    wrap(install([], copies="skipped"), *CAP, "--validate", "true", status=0)
    assert [metrics(run)["cost_source"] for run in run_dirs()] == ["reported"] * 2


def test_the_proxy_gives_way_to_a_hard_cap():
    done = wrap(install([20]), "--proxy", *CAP, status=124)
    assert "--proxy cannot reach into fullsend's sandbox" in done.stderr
    assert requests_served() == 10


def test_a_refused_iteration_cannot_pass_validation():
    (long := Path("t" * 110).absolute()).mkdir()  # A socket's path cannot be this long.
    wrap(install([4] * 5, passes=4) | {"TMPDIR": str(long)}, *CAP, status=124)
    assert requests_served() == 12
    assert not PUBLISHED.exists()
    folders = sorted(path.name for path in Path("output").glob("*/iteration-*"))
    assert folders == [f"iteration-{number}" for number in range(1, 6)]


@pytest.mark.parametrize(
    ("scenario", "status", "published", "over_budget"),
    [
        ({"plan": [4, 20]}, 124, False, False),
        ({"plan": [4, 20, 20]}, 124, False, True),
        ({"plan": [20], "loop": False}, 124, False, False),
        ({"plan": [20], "passes": 1}, 0, True, False),
        ({"plan": [10], "loop": False, "pi": True, "hangs": True}, 124, False, False),
        ({"plan": [4, 6], "pi": True, "hangs": True, "passes": 2}, 124, False, False),
    ],
    ids=str,
)
def test_a_hard_cap_publishes_only_validated_work(scenario, status, published, over_budget):
    wrap(install(**scenario), *HARD_CAP, status=status)
    assert requests_served() == 10
    assert metrics()["total_cost_usd"] == pytest.approx(1)
    assert PUBLISHED.exists() is published
    assert metrics().get("over_budget", False) is over_budget
    assert metrics()["stop_reason"] == ("verified" if published else "max_cost_usd")


PINNED = '"$FULLSEND_CLAUDE_BIN" --print --verbose --output-format stream-json'


@pytest.mark.parametrize("output", ["output", "elsewhere"])
@pytest.mark.parametrize("falls_back", [0, 2])
def test_a_pinned_agent_is_capped_and_a_fallback_is_no_iteration(falls_back, output):
    env = install([4, 20], passes=2, program=PINNED, falls_back=falls_back, output=output)
    done = wrap(env, *HARD_CAP, "--max-iterations", 2, status=0)
    assert requests_served() == 10 and PUBLISHED.exists()
    assert metrics().items() >= {"iterations": 2, "cost_source": "reported"}.items()
    assert metrics()["total_cost_usd"] == pytest.approx(1)
    assert spans(name="agent")[0]["attributes"]["exit_code"] == 0
    assert ("not found" in done.stderr) is (output == "elsewhere")


def test_a_launch_that_is_not_recognised_is_gated_and_warned_of_before_it_spends():
    done = wrap(install([4] * 5, program="agent --events"), *CAP, status=124)
    assert done.stderr.index("is not recognised") < done.stderr.index("iteration 1")
    assert "cannot be checked before they start" not in done.stderr
    assert requests_served() == 12 and metrics()["iterations"] == 3


def test_a_hard_cap_says_that_it_cannot_see_codex_in_time():
    done = wrap(install([1], passes=1, program='"$BIN" exec --json'), *HARD_CAP, status=0)
    assert "limits act only between iterations" in done.stderr


@pytest.mark.parametrize(
    ("command", "agent", "with_flag"),
    [
        (f"a && {PINNED} 'x'", "claude", f"a && {PINNED} -f 'x'"),
        (
            '${N:+"$N"} "$B" --output-format stream-json --verbose',
            "claude",
            '${N:+"$N"} "$B" --output-format stream-json -f --verbose',
        ),
        (
            'echo "it\'s"; "$PI" --print --mode json',
            "pi",
            'echo "it\'s"; "$PI" --print --mode json -f',
        ),
        (
            "guard -c 'x y' /bin/sh -c 'printf '\\''--mode json'\\'' | $C exec --json -'",
            "codex",
            """guard -c 'x y' /bin/sh -c 'printf '"'"'--mode json'"'"' | $C exec --json -f -'""",
        ),
        ("claude --version; find . -name '*.jsonl'; scan --format json; echo \"", None, None),
    ],
)
def test_a_launch_is_known_by_its_output_flags(command, agent, with_flag):
    launch = find_launch(command)
    assert (launch and launch.argv[0]) == agent
    assert (launch and launch.with_flags(["-f"])) == with_flag


@pytest.mark.parametrize("untraced", [False, True])
def test_a_timeout_that_fullsend_does_not_retry_is_a_timeout(untraced):
    env = install([1, 1], times_out=True, kills_late_agent=True, untraced=untraced)
    wrap(env, *CAP, status=124)
    assert (metrics()["stop_reason"], metrics()["iterations"]) == ("timeout", 1)


@pytest.mark.parametrize("untraced", [False, True])
def test_spend_that_only_fullsend_recorded_counts_as_in_an_import(untraced):
    wrap(install([1, 1], passes=2, unshown_usd=0.25, untraced=untraced), *CAP, status=0)
    cli("import", "output", "--output-dir", "imported")
    (copy,) = run_dirs("imported")
    assert metrics()["spend_usd"] == pytest.approx(0.7) == metrics(copy)["spend_usd"]


@pytest.mark.parametrize(
    ("flags", "stop_reason"),
    [
        (["--hard-cap", "--max-turns", 3], "max_turns"),
        (["--timeout-minutes", 0.02], "timeout"),
    ],
)
def test_other_limits_delete_the_sandbox(flags, stop_reason):
    wrap(install([3], loop=False, hangs=True), *flags, status=124)
    assert metrics()["stop_reason"] == stop_reason
    assert not PUBLISHED.exists()


@pytest.mark.parametrize(("flags", "iterations"), [(CAP, 2), (HARD_CAP, 1)])
def test_a_hard_cap_allows_no_retry_after_the_harnesss_timeout(flags, iterations):
    done = wrap(install([1, 1], times_out=True), *flags, status=124)
    assert "degraded: the last iteration ran past timeout_minutes" in done.stderr
    assert metrics()["iterations"] == requests_served() == iterations
    assert not metrics().get("over_budget")


def test_claude_code_is_stopped_if_it_does_not_stop_itself(start):
    wrapper = start(install([14], loop=False, hangs=True, ignores_budget=True), *HARD_CAP)
    wait_for(lambda: "budget_warning" in journal() and requests_served() == 14)
    wait_for(lambda: '"turns":14' in journal())
    assert SANDBOX.exists()  # it has reached the cap, and may be about to say so
    with Path("output", fullsend.NAME, "iteration-1/output.jsonl").open("r+", 1) as output:
        reply = output.readlines()[-1]

        def stopped_after_one_more_request():
            output.write(reply.replace("msg_1_14", os.urandom(4).hex()))
            return not SANDBOX.exists()

        wait_for(stopped_after_one_more_request)
    assert wrapper.wait(60) == 124
    assert not SANDBOX.exists() and not PUBLISHED.exists()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=str)
def test_a_cancelled_or_killed_run_leaves_no_sandbox_and_publishes_nothing(start, how):
    wrapper = start(install([9], loop=False, hangs=True, failed_deletes=2), "--max-cost-usd", 0.8)
    wait_for(lambda: '"turns":9' in journal())
    assert "budget_warning" in journal()
    wrapper.send_signal(how)
    assert wrapper.wait(60) == (-how if how == signal.SIGKILL else 128 + how)
    wait_for(lambda: not SANDBOX.exists())
    if how == signal.SIGKILL:
        cli("send")
    assert metrics()["stop_reason"] == ("killed" if how == signal.SIGKILL else "cancelled")
    assert metrics()["spend_usd"] == pytest.approx(9 * 0.075)  # without its output tokens
    assert "fullsend.zero_cost" in events()
    assert not PUBLISHED.exists()


def test_a_sandbox_that_cannot_be_deleted_is_named(start, capfd):
    env = install([3], loop=False, hangs=True, failed_deletes=99)
    assert start(env, "--hard-cap", "--max-turns", 3).wait(60) == 124
    assert f"run: openshell sandbox delete {fullsend.NAME}" in capfd.readouterr().err
    assert not PUBLISHED.exists()


def test_the_sandbox_of_a_killed_fullsend_is_deleted(start):
    import psutil

    wrapper = start(install([1], hangs=True), *CAP)
    wait_for(requests_served)
    (child,) = (p for p in psutil.Process(wrapper.pid).children() if "--offline" in p.cmdline())
    child.kill()
    assert wrapper.wait(60) == 137
    assert not SANDBOX.exists()
    assert metrics()["stop_reason"] == "killed"


def test_the_warning_and_the_stop_are_notified(webhook):
    wrap(install([4] * 5), *CAP, "--notify", webhook.url, status=124)
    warning, stop = (each["message"] for each in webhook.messages)
    assert "past 80%" in warning
    assert "iteration 4 was due" in stop


def test_a_shared_budget_stops_the_run_and_then_refuses_the_next():
    Path("budgets.yaml").write_text("budgets: [{name: all, max_cost_usd: 0.7}]")
    env = install([4, 4, 4])
    for _ in range(2):
        done = wrap(env, "--budgets", "budgets.yaml", *CAP, status=124)
        assert requests_served() == 8
    assert not done.stdout
    assert [metrics(run)["stop_reason"] for run in run_dirs()] == ["shared_budget"] * 2


def test_a_run_and_its_import_agree_and_are_reported_once():
    wrap(install([4] * 5), *CAP, status=124)
    assert cli("import", "output", "--output-dir", "imported").returncode == 0
    (copy,) = run_dirs("imported")
    for key in ("upstream_run", "stop_reason", "over_budget", "iterations", "spend_usd"):
        assert metrics(copy)[key] == metrics()[key], key
    report = json.loads(cli("report", "runs", "imported", "--format", "json").stdout)
    assert [run["run_id"] for run in report["runs"]] == [metrics()["run_id"]]


def test_a_skipped_run_is_marked():
    wrap(install([], copies="skipped"), *CAP, status=0)
    assert metrics()["skipped"] is True
    assert metrics()["cost_source"] == "reported"


def test_another_runs_directory_is_not_followed(start):
    env = install([2], hangs=True)
    Path("bin/fullsend").rename("bin/first")
    other = fullsend.RECORDED / "exhausted"
    Path("bin/fullsend").write_text(f"#!/bin/sh\ncp -r '{other}' output; exec first")
    Path("bin/fullsend").chmod(0o755)
    wrap(env, "--hard-cap", "--max-turns", 2, status=124)
    assert metrics()["num_turns"] == 2


def test_without_the_directory_the_cap_still_holds():
    done = wrap(install([4] * 5, output="elsewhere"), *CAP, status=124)
    assert done.stderr.index("not found in output") < done.stderr.index("iteration 1")
    assert requests_served() == 12
    assert metrics()["spend_usd"] == pytest.approx(1.2)


def test_without_the_gate_the_sandbox_is_deleted_at_the_cap():
    done = wrap(install([4, 4, 4, 0], direct=True, hangs=True), *CAP, status=124)
    assert done.stderr.index("cannot be checked before they start") < done.stderr.index("past 80%")
    assert metrics()["spend_usd"] == pytest.approx(1.2)
    assert metrics()["over_budget"] is True
    assert not PUBLISHED.exists()


def test_with_neither_the_cost_is_unknown():
    done = wrap(install([4], passes=1, direct=True, output="elsewhere"), *CAP, status=0)
    assert "not found in output" in done.stderr
    assert metrics()["cost_source"] == "unknown"


def test_a_missing_fullsend_is_named():
    done = wrap({"PATH": "nowhere"}, *CAP, status=127)
    assert "cannot start fullsend" in done.stderr


@pytest.mark.parametrize("busy", ["hangs", "slow_validation"])
def test_stop_ends_fullsend_under_a_soft_cap_and_nothing_is_published(start, busy):
    process = start(install([2], passes=1, **{busy: True}), *CAP)
    wait_for(lambda: requests_served() == 2 if busy == "hangs" else Path("validating").exists())
    assert cli("stop", "fs-fix", "--reason=it loops").returncode == 0
    assert process.wait() == 124
    assert (metrics()["stop_reason"], metrics()["iterations"]) == ("stopped", 1)
    assert metrics()["reason"].endswith("stopped the run: it loops")
    assert not (SANDBOX.exists() or PUBLISHED.exists())


@pytest.mark.parametrize(
    ("command", "is_fullsend"),
    [
        ("fullsend run fix", True),
        ("timeout 10m env -u A bin/fullsend run fix", True),
        ("sudo -E bin/fullsend run fix", True),
        ("doppler run -- fullsend run fix", True),
        ("flock lock fullsend run fix", True),
        ("make -C fullsend run", False),
        ("make fullsend run", False),
        ("make -C fullsend run AGENT=fix", False),
        ("uv --directory fullsend run agent.py", False),
        ("npm --prefix tools/fullsend run agent", False),
        ("yarn workspace fullsend run agent", False),
        ("pnpm --filter fullsend run agent", False),
        ("uv run fullsend run fix", True),
        ("docker compose -p fullsend run agent", False),
    ],
)
def test_only_a_real_fullsend_run_is_taken_for_one(command, is_fullsend, monkeypatch):
    monkeypatch.setenv("PATH", install([1])["PATH"])
    assert bool(fullsend_run(command.split())) == is_fullsend


@pytest.mark.parametrize(("fault", "warns"), [("slow_metrics", False), ("empty_metrics", True)])
def test_a_file_is_called_damaged_only_once_fullsend_has_ended(fault, warns):
    done = wrap(install([3], passes=1, **{fault: True}), *CAP, status=0)
    assert ("metrics.json is ignored" in done.stderr) is warns
