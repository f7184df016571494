"""The manual's examples run, and it names all that is public."""

import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path

import click
import pytest

import fullsend_otel
from fullsend_otel import Iteration, Run, RunResult, idempotent
from fullsend_otel._apis import registry
from fullsend_otel._cli import main
from fullsend_otel._sources import RUNTIMES

from support import RECORDINGS, ROOT, cli, costing, example, forked_command, run_dirs
from support.gate import admitted, answer, capped, opened

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
SUBCOMMANDS = main.list_commands(click.Context(main))
ARTIFACT = "artifacts/fullsend-code/fs-cod-0123456789ab/iteration-1"
OUTPUTS = {name: shlex.quote(str(RECORDINGS / name / "success.jsonl")) for name in RUNTIMES}
STAND_INS = {
    **{name: f"cat {output}" for name, output in OUTPUTS.items()},
    "pytest": "true",
    "fullsend": "true",
    "gh": f"mkdir -p {ARTIFACT} && cp {OUTPUTS['claude']} {ARTIFACT}/output.jsonl",
}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def shell(collector):
    """Runs an example with stand-ins for other programs, and our collector for any server."""
    Path("bin").mkdir()
    ours = f'exec {shlex.join(forked_command())} "$@"'
    for name, script in {**STAND_INS, "fullsend-otel": ours}.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    env = os.environ | {"PATH": f"{Path('bin').absolute()}{os.pathsep}{os.defpath}"}
    env |= {"FULLSEND_OTEL_EXPORT_TIMEOUT": "30", "HOME": os.getcwd()}

    def run(script):
        script = re.sub(r"s?://[\w.:]+", f"://127.0.0.1:{collector.port}", script)
        done = subprocess.run(
            ["sh", "-ec", script], env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{script}\n{done.stderr}"

    assert cli("run", "true").returncode == 0  # something for reports to show
    return run


def with_examples(page):
    starts_a_proxy = any("--proxy" in code for language, code in blocks(page) if language == "sh")
    return pytest.param(
        page, id=str(page.relative_to(ROOT)), marks=[pytest.mark.proxy] * starts_a_proxy
    )


# tests/frameworks runs the examples of python.md and service.md.
@pytest.mark.parametrize(
    "page", [with_examples(p) for p in PAGES if p.name not in ("python.md", "service.md")]
)
def test_examples_run_and_print_what_is_shown(page, shell):
    program = printed = previous = ""
    for language, code in blocks(page):
        if named := re.match(r"# (\S+\.yaml)\n", code):
            Path(named[1]).write_text(code)
        elif language == "sh" and "fullsend-otel " in code:
            with Run(labels={"team": "web"}) if "fullsend-otel stop" in code else nullcontext():
                shell(code)
        elif language == "python":
            program += code
        elif (previous, language) == ("python", "text"):
            printed += code
        previous = language
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout == printed, done.stderr


@pytest.mark.parametrize("name", ["", *SUBCOMMANDS])
def test_every_help_has_an_example_that_runs(name, shell):
    Path("budgets.yaml").write_text("budgets: [{name: all, max_runs: 5}]")
    command = re.search(r"Example.*:\n((?: {4}.+\n)+)", cli(*name.split(), "--help").stdout)[1]
    assert f"fullsend-otel {name}" in command
    if name == "hook":
        command = """echo '{"session_id": "s"}' | """ + re.search('"(fullsend.*)"', command)[1]
    if name == "pack":
        subprocess.run(["git", "init", "--quiet"], check=True)
        command = f"FULLSEND_OTEL_PACK_KEY=sixteen-letters-or-more {command}"
    if name in ("resume", "pack"):
        flags = "--max-cost-usd 0.1 --max-iterations 2 --validate"
        cli("run", *flags.split(), "test -f done", *costing(0.2))
        Path("done").touch()
    with Run(labels={"team": "web"}) if name == "stop" else nullcontext():
        shell(command.replace("fs-cla-3f9a", run_dirs()[0].name[:11]))


def test_the_tracing_page_shows_the_traces_that_its_examples_send(shell, collector):
    shell(example("guides/tracing.md", "sh"))
    (script,) = (span["attributes"] for span in collector.named("run"))
    assert (script["total_cost_usd"], script["fullsend.over_budget"]) == (0.45, False)
    assert "fullsend.max_cost_usd" not in script

    collector.spans.clear()
    program = [sys.executable, "-c", example("guides/tracing.md", "python")]
    subprocess.run(program, env=os.environ | collector.env, check=True)
    (root,) = (span["attributes"] for span in collector.named("run"))
    page = (ROOT / "docs/guides/tracing.md").read_text()
    shown = re.findall(r"^\| `run` \| `(\S+)` \| `(\S+)` \|", page, re.MULTILINE)
    assert len(shown) == 3 and root["duration_seconds"] > 0
    assert dict(shown) == {name: json.dumps(root[name]) for name, _ in shown}
    events = [{event["name"] for event in span["events"]} for span in collector.named("agent")]
    assert ["fullsend.zero_cost" in names for names in events] == [False, True, False]


def test_the_example_runtime_is_recognised_and_priced(monkeypatch):
    source, _ = (
        code
        for kind, code in blocks(ROOT / "docs/how-it-works/architecture.md")
        if kind == "python"
    )
    exec(source, names := {})
    monkeypatch.setitem(RUNTIMES, "acme", names["Acme"])
    with Run(prices={"m": {"input": 1, "output": 2}}) as run, run.iteration() as iteration:
        iteration.feed({"type": "acme.reply", "model": "m", "in": 10**6, "out": 10**6})
    assert run.result.spend_usd == 3


def test_the_example_model_api_has_its_limit_lowered_and_its_usage_read(monkeypatch):
    _, source = (
        code
        for kind, code in blocks(ROOT / "docs/how-it-works/architecture.md")
        if kind == "python"
    )
    exec(source, names := {})
    monkeypatch.setattr(registry, "APIS", (names["AcmeChat"](), *registry.APIS))
    ask = {"model": "m", "prompt": "Hello", "options": {"max_new_tokens": 50_000}}
    monkeypatch.setattr(registry, "_FORMATS", registry.APIS)
    reply = {"delta": "Hi", "end_reason": "done", "consumed": {"read": 5, "written": 1000}}
    with capped(prices={"m": {"input": 0, "output": 100}}) as run:
        sent = admitted(exchange := opened(ask, "https://model.test/acme/chat"))
        answer(exchange, [json.dumps(reply).encode()], {})
    assert (run.result.spend_usd, run.result.cost_source) == (0.1, "estimated")
    assert json.loads(sent.body)["options"] == {"max_new_tokens": 10_000}


def test_every_flag_and_public_name_is_in_the_manual():
    commands = [main.get_command(click.Context(main), name) for name in SUBCOMMANDS]
    public = {flag for each in commands for option in each.params for flag in option.opts}
    public = {flag for flag in public if flag.startswith("-")}
    public |= {*fullsend_otel.__all__, *dir(Run), *dir(Iteration)}
    public |= {field.name for field in fields(RunResult)}
    for function in (Run, Iteration.record, idempotent):
        public |= set(inspect.signature(function).parameters) - {"self", "function"}
    words = set(re.findall(r"[\w-]+", " ".join(page.read_text() for page in PAGES)))
    assert {name for name in public if not name.startswith("_")} - words == set()


def test_the_index_lists_every_page():
    listed = re.findall(r"\]\(([\w/-]+\.md)\)", (ROOT / "docs/README.md").read_text())
    pages = {str(page.relative_to(ROOT / "docs")) for page in ROOT.glob("docs/**/*.md")}
    assert {*listed, "README.md"} == pages


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in slugs, (page.name, path, anchor)
