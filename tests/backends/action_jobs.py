"""action.yml, run by act on this host. `make test-action` runs it with no network."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support import ROOT, metrics, run_dir
from support.agents import stand_in

pytestmark = pytest.mark.timeout(900)

# GitHub's own actions cannot be downloaded offline. These keep an artifact, and give it back.
UPLOAD = {
    "name": "upload",
    "description": "Copies an artifact to $RESULTS.",
    "inputs": {"name": {"description": "name"}, "path": {"description": "path"}},
    "runs": {
        "using": "composite",
        "steps": [
            {
                "shell": "bash",
                "env": {"NAME": "${{ inputs.name }}", "FOLDER": "${{ inputs.path }}"},
                "run": 'cp -R "$FOLDER" "$RESULTS/$NAME"',
            }
        ],
    },
}


DOWNLOAD = {
    **UPLOAD,
    "runs": {
        "using": "composite",
        "steps": [{**UPLOAD["runs"]["steps"][0], "run": 'cp -R "$RESULTS/$NAME" "$FOLDER"'}],
    },
}


def run_job(inputs, env=None):
    """Returns act's process. The job leaves its outputs and artifacts in `results`."""
    steps = [
        {"id": "agent", "uses": "team/fullsend-otel@v1", "with": inputs, "env": env or {}},
        {
            "if": "always()",
            "env": {"OUTPUTS": "${{ toJSON(steps.agent.outputs) }}"},
            "run": 'printenv OUTPUTS > "$RESULTS/outputs.json"; fullsend-otel --version',
        },
    ]
    return act({"on": "push", "jobs": {"fix": {"runs-on": "host", "steps": steps}}})


def act(workflow, *flags):
    Path("results").mkdir()
    for name, action in {"upload": UPLOAD, "download": DOWNLOAD}.items():
        Path(name).mkdir()
        Path(name, "action.yml").write_text(yaml.safe_dump(action))
    shutil.copytree(ROOT / "fullsend_otel", "action/fullsend_otel")
    shutil.copytree(ROOT / ".github", "action/.github")
    for name in ("action.yml", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "action")
    Path("project").mkdir()
    Path("project/job.yml").write_text(yaml.safe_dump(workflow))
    here = Path.cwd()
    argv = [
        os.environ["ACT"],
        *("--workflows", "job.yml", "--platform", "host=-self-hosted"),
        *("--no-cache-server", "--container-daemon-socket", "-"),
        *("--local-repository", f"team/fullsend-otel@v1={here}/action"),
        *("--local-repository", f"actions/upload-artifact@v7={here}/upload"),
        *("--local-repository", f"actions/download-artifact@v8={here}/download"),
        *flags,
    ]
    host = {
        "PATH": f"{Path(sys.executable).resolve().parent}:/usr/bin:/bin",
        "HOME": str(here / "home"),
        "RESULTS": str(here / "results"),
        "ACT_DISABLE_VERSION_CHECK": "1",
        "PIP_NO_INDEX": "1",
        "PIP_NO_COMPILE": "0",
        "PIP_FIND_LINKS": os.environ.get("WHEELS", str(ROOT / ".tools/wheels")),
    }
    return subprocess.run(
        argv, cwd="project", env=host, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def outputs():
    return json.loads(Path("results/outputs.json").read_text())


def test_a_capped_job_sets_outputs_sends_its_trace_and_keeps_no_agent_output(collector):
    prompt = """It's "quoted", $(touch "$RESULTS/ran") and `touch "$RESULTS/ran"`\nSECRET\n"""
    agent = """tee "$RESULTS/prompt"; echo "$1" > "$RESULTS/word"; echo '{"total_cost_usd": 0.6}'"""
    Path("agent.sh").write_text(agent)
    job = run_job(
        {
            "command": f"sh {Path.cwd()}/agent.sh \\\n  '$(touch ran); two words'",
            "prompt": prompt,
            "max-cost-usd": 1,
            "max-iterations": 5,
            "validate": "exit 1",
            "flags": "--name 'my agent' --label team=web",
        },
        collector.env,
    )
    assert job.returncode == 1, job.stdout
    found = outputs()
    assert found["outcome"] == "degraded", job.stdout
    assert found["stop_reason"] == "max_cost_usd"
    assert found["spend"] == "1.2"
    assert found["cost_source"] == "reported"
    assert found["over_budget"] == "true"
    assert Path("results/prompt").read_text() == prompt
    assert Path("results/word").read_text() == "$(touch ran); two words\n"
    assert not Path("results/ran").exists()

    (root,) = collector.named("run")
    assert root["attributes"]["fullsend.agent"] == "my agent"
    kept = Path("results", f"spend-{found['run_id']}", found["run_id"])
    assert sorted(path.name for path in kept.iterdir()) == ["metrics.json", "run-telemetry.jsonl"]
    assert not any("SECRET" in path.read_text() for path in kept.iterdir())


def test_a_verified_job_with_no_collector_succeeds():
    job = run_job({"command": """echo '{"total_cost_usd": 0.25}'""", "max-cost-usd": 1})
    assert job.returncode == 0, job.stdout
    assert outputs()["spend"] == "0.25"


def test_a_run_that_is_killed_is_still_sent_and_kept(collector):
    agent = """echo '{"total_cost_usd": 0.5}'; sleep 2; kill -KILL "$PPID\""""
    Path("agent.sh").write_text(agent)
    job = run_job({"command": f"sh {Path.cwd()}/agent.sh", "max-cost-usd": 1}, collector.env)
    assert job.returncode == 1, job.stdout
    (root,) = collector.named("run")
    assert root["attributes"]["fullsend.stop_reason"] == "killed"
    (kept,) = Path("results").glob("spend-*/*/metrics.json")
    assert json.loads(kept.read_text())["spend_usd"] == 0.5


def test_an_empty_cap_fails_before_the_agent_starts():
    job = run_job({"command": f"touch {Path.cwd()}/started", "max-cost-usd": "${{ vars.UNSET }}"})
    assert job.returncode == 1
    assert "the input max-cost-usd is required" in job.stdout
    assert not Path("started").exists()


# It works on its first start, and finishes only if it has that work and that conversation.
CLAUDE = """
env >> "$RESULTS/environment"; echo "$HOME $PWD" >> "$RESULTS/places"
case "$*" in
*"--resume talk"*) cat "$HOME"/.claude/projects/*/talk.jsonl begun > finished; usd=0.5 ;;
*) mkdir -p "$HOME/.claude/projects/a"; cat > "$HOME/.claude/projects/a/talk.jsonl"
   echo work > begun; usd=1.25 ;;
esac
echo '{"type": "result", "session_id": "talk", "total_cost_usd": '$usd'}'
"""


def test_the_manuals_two_jobs_stop_pack_and_go_on_in_another_home():
    here = Path.cwd()
    page = (
        (ROOT / "docs/reference/action.md")
        .read_text()
        .replace("OWNER/", "team/")
        .replace("@COMMIT", "@v1")
    )
    workflow = yaml.safe_load(re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[0])
    del workflow[True]  # YAML reads `on` so.
    stand_in("claude", CLAUDE)
    stand_in("pytest", "grep -q Fix finished && grep -q work finished")
    git = "git -c user.name=A -c user.email=a@b.test"
    origin = f"git init -q origin; {git} -C origin commit -qm base --allow-empty"
    subprocess.run(origin, shell=True, check=True)
    for name, job in workflow["jobs"].items():
        set_up = f"""git clone -q {here}/origin .; mkdir {here}/{name}; echo {here} >> $GITHUB_PATH
            echo HOME={here}/{name} >> $GITHUB_ENV"""
        keep = f'cp -R "${{{{ steps.agent.outputs.output_dir }}}}" "$RESULTS/{name}"'
        job["runs-on"] = "host"
        job["steps"] = [{"run": set_up}, *job["steps"][3:], {"run": keep}]
    workflow["jobs"]["fix"]["steps"][1]["with"] |= {"flags": "--no-proxy", "max-iterations": 2}
    done = act(workflow | {"on": "push"}, "--secret", "PACK_KEY=a-key-that-is-only-for-tests")
    assert done.returncode == 0, done.stdout
    first, second = (metrics(run_dir(f"results/{name}")) for name in ("fix", "go-on"))
    assert second["resumes"] == first["run_id"]
    assert (second["verified"], second["job_spend_usd"], second["max_cost_usd"]) == (True, 1.75, 1)
    assert len(set(Path("results/places").read_text().split())) == 4
    assert "only-for-tests" not in Path("results/environment").read_text()
    assert [path.name for path in Path("results").glob("pack-*")] == [f"pack-{first['run_id']}"]
