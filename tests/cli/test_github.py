"""`run` under GitHub Actions, and the workflows in the manual."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fullsend_otel import Run

from support import ROOT, cli, costing, python, run_dir

ACTIONS = {"GITHUB_ACTIONS": "true", "GITHUB_OUTPUT": "outputs", "GITHUB_STEP_SUMMARY": "summary"}
RETRYING = "--max-cost-usd", 1, "--max-iterations", 3, "--validate", "false"


def outputs():
    return dict(line.split("=", 1) for line in Path("outputs").read_text().splitlines())


def annotations(done):
    return [line for line in done.stderr.splitlines() if line.startswith("::")]


def test_a_budget_stop_gives_outputs_a_summary_and_annotations():
    Path("outputs").write_text("earlier=kept")
    agent = python("cost(0.6); print('half a line', end='', file=sys.stderr)")
    done = cli("run", "--name", "<b>|x", *RETRYING, "--", *agent, env=ACTIONS)
    assert done.returncode == 124
    assert done.stdout == '{"total_cost_usd": 0.6}\n' * 2
    assert outputs() == {
        "earlier": "kept",
        "resume_usd": "1.00",
        "outcome": "degraded",
        "stop_reason": "max_cost_usd",
        "spend": "1.2",
        "cost_source": "reported",
        "over_budget": "true",
        "run_id": run_dir().name,
    }
    summary = Path("summary").read_text()
    assert "### &lt;b&gt;\\|x: degraded" in summary and "| \\$1.20 | \\$1.00 | yes | 2 |" in summary
    warning, stop = annotations(done)
    assert warning == "::warning title=fullsend-otel::spend is $1.20, past 80%25 of the $1.00 cap"
    assert "over budget" in stop


def test_unknown_spend_is_empty_and_a_repeated_warning_is_annotated_once():
    done = cli("run", *RETRYING, "--", "true", env=ACTIONS)
    assert outputs()["spend"] == ""
    assert outputs()["cost_source"] == "unknown"
    assert len(annotations(done)) == 1


def test_bad_configuration_is_an_error_annotation():
    (line,) = annotations(cli("run", "--harness", "missing.yaml", "--", "true", env=ACTIONS))
    assert line.startswith("::error ") and "missing.yaml" in line


def test_only_the_command_breaks_up_what_a_runner_would_obey():
    step = "a.py::test_x ##[error]"
    with Run(steps=[step]) as run, run.iteration() as iteration:
        iteration.succeed()
    assert f"done (1): {step}" in str(run.result)

    done = cli("run", "--harness", f"\n::add-mask::{step}", "--", "true", env=ACTIONS)
    (line,) = annotations(done)
    assert line.count("::") == 2
    assert "##[" not in done.stderr


def test_files_that_cannot_be_written_do_not_fail_the_run():
    done = cli("run", "--", *costing(10), env=ACTIONS | {"GITHUB_STEP_SUMMARY": "no/such/file"})
    assert done.returncode == 0 and "cannot write to $GITHUB_STEP_SUMMARY" in done.stderr
    assert outputs()["spend"] == "10"


def test_elsewhere_nothing_is_added():
    done = cli("run", *RETRYING, "--", *costing(1), env=ACTIONS | {"GITHUB_ACTIONS": ""})
    assert not annotations(done) and not Path("outputs").exists()


@pytest.mark.browser
def test_the_manuals_workflows_and_our_own_pass_actionlint():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))
    shown = [code for code in re.findall(r"```yaml\n(.*?)```", manual, re.S) if "\njobs:" in code]
    assert any("OWNER/fullsend-otel@COMMIT" in workflow for workflow in shown)
    # With the action in the same repository, actionlint checks its inputs and outputs too.
    Path(".github/workflows").mkdir(parents=True)
    Path(".git").mkdir()
    shutil.copy(ROOT / "action.yml", ".")
    for workflow in [*shown, (ROOT / ".github/workflows/ci.yml").read_text()]:
        local = workflow.replace("OWNER/fullsend-otel@COMMIT", "./")
        Path(".github/workflows/job.yml").write_text(local)
        done = subprocess.run([ROOT / ".tools/bin/actionlint"], text=True, capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_summary_says_what_more_is_needed_and_then_the_jobs_total():
    flags = "--max-cost-usd=1", "--max-iterations=2", "--validate=[ -e done ]"
    cli("run", *flags, *costing(1.25), env=ACTIONS)
    assert "resume it with \\$1.00 more" in Path("summary").read_text()
    Path("done").touch()
    cli("resume", "--usd=2", env=ACTIONS)
    assert "\\$2.50" in Path("summary").read_text().partition("Job in all")[2]
