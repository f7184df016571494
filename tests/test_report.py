"""`report`, on runs that the library and the command have made."""

import csv
import json
import logging
import os
import shutil
import subprocess
from io import StringIO
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from fullsend_otel import Run
from fullsend_otel._cli import progress

from support import COMMAND, cli, metrics, python, run_dir, run_dirs, wait_for

PRICES = {"small": {"input": 1, "output": 1}}
HOSTILE = "=1+1 | <b>x</b> [bold]a[/] ![i](https://a.example) *b* `c` \\| \x1b[2J\n::error::@all"


def make(name, costs=(), tokens=0, **arguments):
    """A run that is never verified. A cost of None is an iteration that reports nothing."""
    with Run(name, max_iterations=len(costs) + 1, prices=PRICES, **arguments) as run:
        for cost, iteration in zip(costs, run, strict=False):
            if cost is not None:
                iteration.record(cost_usd=cost, model="big", input_tokens=10)
        if tokens:
            with run.iteration() as iteration:
                iteration.record(model="small", input_tokens=tokens)
    return run.result


@pytest.fixture
def mixed():
    return {
        "capped": make("code", [2, 1.5, 9], max_cost_usd=3, labels={"team": "core"}),
        "estimated": make("code", [1], tokens=250_000, work_item_id="example/api#7"),
        "unknown": make("triage", [None]),
    }


def report(*args):
    done = cli("report", *args)
    assert done.returncode == 0, done.stderr
    return done.stdout


def as_json(*args):
    return json.loads(report("--format", "json", *args))


def as_rows(*args):
    return list(csv.DictReader(StringIO(report("--format", "csv", *args))))


def edit(directory, **keys):
    (directory / "metrics.json").write_text(json.dumps(metrics(directory) | keys))


def test_text_tells_reported_estimated_and_unknown_apart(mixed):
    lines = [" ".join(line.split()) for line in report().splitlines()]
    assert lines[1] == (
        "Spend: at least $4.75 ($4.50 reported, $0.25 estimated from tokens, "
        "1 run with unknown cost)"
    )
    assert {"code 2 $4.75 $4.50 $0.25 -", "triage 1 unknown - - 1 run"} <= set(lines)
    costliest = lines[lines.index("Costliest runs") + 3 :][:2]
    assert [line.split()[0] for line in costliest] == [
        mixed["capped"].run_id,
        mixed["estimated"].run_id,
    ]
    assert lines[lines.index("Needs attention") + 3 :] == [
        f"{mixed['capped'].run_id} code $3.50 over budget: the cap suppressed a retry",
        f"{mixed['unknown'].run_id} triage unknown unknown cost in 1 iteration",
    ]


@pytest.mark.parametrize(
    ("by", "spend"),
    [
        ("agent", {"code": 4.75, "triage": None}),
        ("model", {"big": 4.5, "small": 0.25, "(none)": None}),
        ("work-item", {"unknown": 3.5, "example/api#7": 1.25}),
        ("outcome", {"degraded": 3.5, "failed": 1.25}),
        ("label:team", {"core": 3.5, "(none)": 1.25}),
    ],
)
def test_groups(mixed, by, spend):
    groups = as_json("--by", by)["spend_by"][by]
    assert [(group["name"], group["spend_usd"]) for group in groups] == list(spend.items())
    assert [row["spend_usd"] for row in as_rows("--by", by)] == [
        str(amount or "") for amount in spend.values()
    ]


def test_cost_that_names_no_model_is_in_a_row_too():
    with Run(max_iterations=2) as run:
        for iteration, model in zip(run, ["big", None], strict=False):
            iteration.record(cost_usd=iteration.number, model=model)
    groups = as_json("--by", "model")["spend_by"]["model"]
    assert {group["name"]: group["spend_usd"] for group in groups} == {"big": 1, "(none)": 2}


def test_days_are_utc_and_since_takes_ages_and_dates(mixed):
    edit(mixed["capped"].run_dir, started_at="2020-01-01T23:30:00-02:00")
    assert as_json("--by", "day")["spend_by"]["day"][0]["name"] == "2020-01-02"
    for since, count in {"1h": 2, "2020-01-02": 3, "2020-01-02T01:31": 2, "2999-01-01": 0}.items():
        assert as_json("--since", since)["totals"]["runs"] == count


def test_json_has_each_runs_metrics_and_csv_leaves_unknown_cost_empty(mixed):
    assert as_json()["runs"] == [metrics(result.run_dir) for result in mixed.values()]
    assert [(row["spend_usd"], row["total_cost_usd"], row["attention"]) for row in as_rows()] == [
        ("3.5", "3.5", "over_budget"),
        ("1.25", "1.0", ""),
        ("", "", "unknown_cost"),
    ]


def test_a_mismatch_needs_attention():
    with Run(prices=PRICES) as run:
        for iteration in run:
            iteration.record(cost_usd=5, model="small", input_tokens=1000)
    assert as_json()["attention"] == [{"run_id": run.result.run_id, "reasons": ["cost_mismatch"]}]


def test_a_live_run_is_running_and_a_dead_one_killed_and_neither_is_written_to():
    agent = python("cost(0.75); time.sleep(60)")
    with subprocess.Popen([*COMMAND, "run", "-q", "--", *agent], stdin=subprocess.DEVNULL) as live:
        try:
            wait_for(lambda: run_dirs() and as_json()["totals"]["spend_usd"])
            assert (as_json()["runs"][0]["outcome"], as_json()["attention"]) == ("running", [])
            assert "killed" not in cli("show").stdout
        finally:
            live.kill()
    before = {path: path.stat().st_mtime_ns for path in [run_dir(), *run_dir().rglob("*")]}
    (run,) = as_json()["runs"]
    assert (run["stop_reason"], run["spend_usd"]) == ("killed", 0.75)
    assert "iteration 1" in cli("show").stdout and "iteration 1" in report("--format", "html")
    assert before == {path: path.stat().st_mtime_ns for path in [run_dir(), *run_dir().rglob("*")]}
    cli("send")
    assert metrics() == run


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"[]",
        b"\xff",
        b"[" * 10**5,
        b'{"total_cost_usd": 1}',
        {"spend_usd": "1"},
        {"spend_usd": -1},
        {"started_at": "soon"},
        {"format_version": 99},
    ],
    ids=lambda damage: str(damage)[:24],
)
def test_a_damaged_run_is_skipped_and_named(damage):
    make("good", [1])
    broken = make("bad", [2]).run_dir
    if isinstance(damage, dict):
        edit(broken, **damage)
    else:
        (broken / "metrics.json").write_bytes(damage)
    done = cli("report")
    assert done.returncode == 0 and f"{broken} is skipped" in done.stderr
    assert "Spend: $1.00" in done.stdout and "Not counted: 1 folder" in done.stdout


@pytest.mark.parametrize(
    ("replace", "cause"),
    [
        (lambda path: None, "it has no metrics.json"),
        (os.mkfifo, "it has no metrics.json"),
        (lambda path: path.touch() or os.truncate(path, 2**27), "metrics.json is over 64 MiB"),
    ],
    ids=["missing", "a pipe", "huge"],
)
def test_a_run_with_no_usable_metrics_file_is_not_passed_over_in_silence(replace, cause):
    broken = make("bad", [2]).run_dir
    (broken / "metrics.json").unlink()
    replace(broken / "metrics.json")
    assert f"{broken} is skipped: {cause}" in cli("report").stderr
    assert cli("send").returncode == 1


def test_a_copy_counts_once_however_it_was_saved():
    copy = Path(shutil.copytree(make("code", [1]).run_dir, "copy")) / "metrics.json"
    copy.write_bytes(b"\xef\xbb\xbf" + copy.read_bytes().replace(b"\n", b"\r\n"))
    assert as_json("runs", "copy") == as_json("copy") == as_json()


def test_names_stay_text():
    make(HOSTILE, [1], work_item_id=HOSTILE, labels={HOSTILE: HOSTILE})
    shown = HOSTILE.replace("\x1b", "\\x1b").replace("\n", "\\n")
    text = report("--by", f"label:{HOSTILE}")
    assert text.count(shown.replace("::", ": :")) == 4 and "\x1b" not in text
    assert as_rows()[0]["agent"] == f"'{shown}"
    assert as_json()["runs"][0]["agent"] == HOSTILE

    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    tokens = parser.parse(report("--format", "markdown"))
    pieces = [piece for token in tokens for piece in token.children or ()]
    assert {piece.type for piece in pieces} == {"text"}
    assert [piece.content for piece in pieces].count(shown.replace("@", "@\u2060")) == 3


def test_the_files_ending_chooses_the_format(mixed):
    assert report("-o", "spend.md") == ""
    assert Path("spend.md").read_text() == report("--format", "markdown")


@pytest.mark.parametrize("form", ["text", "json", "csv", "markdown", "html"])
def test_no_runs_is_an_empty_report(form):
    done = cli("report", "--format", form)
    assert done.returncode == 0 and done.stdout and "$0" not in done.stdout
    assert "no runs are in" in done.stderr


@pytest.mark.parametrize(
    "args",
    [
        ("--by", "colour"),
        ("--by", "label:"),
        ("--since", "soon"),
        ("--since", "9" * 20 + "d"),
        ("nowhere",),
        ("-o", "nowhere/spend.html"),
    ],
    ids=" ".join,
)
def test_bad_arguments_are_named(args):
    done = cli("report", *args)
    assert done.returncode and args[-1] in done.stderr and "Traceback" not in done.stderr


def test_long_work_shows_progress(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_SECONDS", 0.01)
    monkeypatch.setattr(progress.log, "propagate", True)
    caplog.set_level(logging.INFO, "fullsend_otel")
    for number in progress.with_progress(range(2), "reading", 2):
        wait_for(lambda number=number: f"reading: {number} of 2" in caplog.messages)


@pytest.mark.parametrize("name", ["report", "show", "import"])
def test_help_has_an_example(name):
    assert f"fullsend-otel {name}" in cli(name, "--help").stdout.partition("Example:")[2]
