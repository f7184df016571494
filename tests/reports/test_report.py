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
from fullsend_otel._cli import messages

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


def as_lines(*args):
    return [" ".join(line.split()) for line in report(*args).splitlines()]


def copy_run(original, **keys):
    """Another run like `original`, whose metrics.json has these keys changed."""
    run_id = f"fs-cop-{len(run_dirs()):012x}"
    copy = Path(shutil.copytree(original, original.with_name(run_id)))
    edit(copy, **{"run_id": run_id} | keys)
    return copy


def edit(directory, **keys):
    (directory / "metrics.json").write_text(json.dumps(metrics(directory) | keys))


def test_text_tells_reported_estimated_and_unknown_apart(mixed):
    lines = as_lines()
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
        ("work-item", {"(none)": 3.5, "example/api#7": 1.25}),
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


def test_until_leaves_out_its_own_moment_so_months_do_not_overlap(mixed):
    edit(mixed["capped"].run_dir, started_at="2020-01-31T23:59:59.999999Z")
    edit(mixed["estimated"].run_dir, started_at="2020-02-01T00:00:00Z")
    assert as_json("--until", "2020-02-01")["totals"]["spend_usd"] == 3.5
    assert as_json("--since", "2020-02-01", "--until", "1d")["totals"]["spend_usd"] == 1.25
    months = as_rows("--by", "month", "--until", "1d")
    assert {row["name"]: row["spend_usd"] for row in months} == {
        "2020-01": "3.5",
        "2020-02": "1.25",
    }
    assert "--until must be later" in cli("report", "--since", "1d", "--until", "2d").stderr


def test_two_keys_at_once():
    for team, repo, usd in (("a", "api", 1), ("a", "web", 2), ("b", "api", 4), ("a", "api", 8)):
        make("code", [usd], labels={"team": team, "repo": repo})
    by = "label:team,label:repo"
    expected = [["a", "api", 9], ["b", "api", 4], ["a", "web", 2]]
    for groups in (as_json("--by", by)["spend_by"][by], as_rows("--by", by)):
        found = [[g["label:team"], g["label:repo"], float(g["spend_usd"])] for g in groups]
        assert found == expected
    assert "a api 2 $9.00 $9.00 - -" in as_lines("--by", by)
    assert "| a | api | 2 | \\$9.00 |" in report("--by", by, "--format", "markdown")


def test_a_label_may_have_a_comma_and_one_that_no_run_has_is_pointed_out():
    make("code", [1], labels={"a,b": "yes"})
    assert as_rows("--by", "label:a,b")[0]["name"] == "yes"
    assert "no run has the label a,repo" in cli("report", "--by", "label:a,repo").stderr


def test_groups_that_do_not_fit_are_added_up():
    original = make("code", [1]).run_dir
    for number in range(52):
        copy_run(original, work_item_id=f"item-{number}")
    assert "(4 others) 4 $4.00 $4.00 - -" in as_lines("--by", "work-item")
    assert len(as_rows("--by", "work-item")) == 53


def test_what_a_run_costs_and_the_cap_that_follows():
    original = make("code", [30]).run_dir
    verified = {"outcome": "complete", "stop_reason": "verified", "verified": True}
    for usd in (*range(1, 20), 40) * 2:
        copy_run(original, total_cost_usd=usd, spend_usd=usd, **verified)
    copy_run(original, total_cost_usd=0, spend_usd=0, iterations=0)  # refused, so no measure
    for _ in range(29):
        copy_run(original, agent="rare", total_cost_usd=2, spend_usd=2, **verified)

    code, rare = as_json()["agents"]
    assert code == {
        "agent": "code",
        "ended_runs": 41,
        "verified_runs": 40,
        "unchecked_runs": 0,
        "unknown_cost_runs": 0,
        "usd_per_verified_run": (380 + 80 + 30) / 40,
        "incomplete_unknown_cost_runs": 0,
        "incomplete_usd": 30,
        "median_usd": 11,
        "p95_usd": 30,
        "suggested_max_cost_usd": 23,  # 19 and a fifth, rounded up
        "would_save_usd": 2 * (40 - 23) + (30 - 23),
        "would_cut_verified_runs": 2,
        "would_cut_unchecked_runs": 0,
        "no_suggestion_because": None,
        "completed_p95_usd": 19,
        "current_max_cost_usd": None,
    }
    assert rare["suggested_max_cost_usd"] is None
    assert {
        "code 40 of 41 $11.00 $30.00 $12.25 $30.00",
        "code none $23.00 $19.00 $41.00 2 of 40",
    } <= set(as_lines())
    rows = as_rows("--by", "agent")
    assert [row["suggested_max_cost_usd"] for row in rows] == ["23.0", ""]
    assert rows[1]["no_suggestion_because"] == "too few runs"
    assert all("23.00" in report("--format", form) for form in ("markdown", "html"))


def test_a_run_of_unknown_cost_does_not_pull_the_median_down():
    for costs in ([4], [None], [1, None]):
        make("code", costs)
    assert "code 0 of 3 $4.00 $4.00 - at least $5.00" in as_lines()


def test_the_share_of_input_from_the_cache():
    with Run("code") as run, run.iteration() as iteration:
        cached = {"cache_read_tokens": 900, "cache_write_tokens": 60, "output_tokens": 500}
        iteration.record(cost_usd=2, model="warm", input_tokens=40, **cached)
        iteration.record(cost_usd=1, model="cold", input_tokens=2000)
    assert {"code warm 1,000 90%", "code cold 2,000 0%"} <= set(as_lines())
    shares = {each["model"]: each["cache_read_share"] for each in as_json()["cache"]}
    assert shares == {"warm": 0.9, "cold": 0}
    assert as_rows()[0]["cache_read_share"] == "0.3"


def test_rounding_residue_is_not_money():
    usage = {"a": {"cost_usd": 0.3, "spend_usd": 0.1 + 0.2}}
    amounts = {"total_cost_usd": 0.1 + 0.2, "spend_usd": 0.1 + 0.2, "per_model_usage": usage}
    edit(make("code", [0.3, None]).run_dir, **amounts)
    (only,) = as_json("--by", "model")["spend_by"]["model"]
    assert (only["name"], only["estimated_usd"]) == ("a", 0)


@pytest.mark.parametrize(("models", "doubtful"), [("a", "a"), ("ab", "(none)")])
def test_what_a_run_missed_is_its_models_only_if_it_had_one(models, doubtful):
    usage = {model: {"cost_usd": 1 / len(models), "spend_usd": 1 / len(models)} for model in models}
    edit(make("code", [1, None]).run_dir, per_model_usage=usage, unconfirmed_usd=2)
    rows = as_json("--by", "model")["spend_by"]["model"]
    unsure = {
        row["name"]: row["unconfirmed_usd"] for row in rows if row["cost_source"] == "unknown"
    }
    assert unsure == {doubtful: 2}


def test_a_column_has_one_number_of_decimals():
    make("small", [0.0123])
    make("tiny", [0.001])
    make("round", [0.5])
    assert {"small 1 $0.0123 $0.0123 - -", "round 1 $0.5000 $0.5000 - -"} <= set(as_lines())
    make("large", [12])
    assert {"small 1 $0.01 $0.01 - -", "tiny 1 <$0.01 <$0.01 - -"} <= set(as_lines())


def test_a_skipped_run_is_no_success():
    edit(make("code", [0]).run_dir, outcome="complete", stop_reason="verified", skipped=True)
    assert "Outcomes: 1 skipped" in as_lines()
    assert as_rows()[0]["outcome"] == "skipped"
    assert as_json()["agents"] == []


def test_a_run_inside_a_run_counts_once():
    outer, inner = make("outer", [3]), make("inner", [1])
    edit(inner.run_dir, outer_run_id=outer.run_id)
    both = as_json()
    assert both["totals"]["spend_usd"] == 3 and both["inner_runs"] == 1
    assert [run["agent"] for run in both["runs"]] == ["outer"]
    assert "1 inner run" in report()
    assert as_json(inner.run_dir)["totals"]["spend_usd"] == 1

    edit(outer.run_dir, started_at="2020-01-01T00:00:00Z")
    assert as_json("--since", "1d")["totals"]["runs"] == 0


@pytest.mark.parametrize(("stop_reason", "counted"), [("verified", 2), ("killed", 3)])
def test_a_wrapped_fullsend_run_and_its_import_are_one_run(stop_reason, counted):
    wrapped = make("fix", [2], labels={"team": "a"}).run_dir
    imported = make("fix", [3], labels={"team": "a"}).run_dir
    edit(wrapped, upstream_run="same", stop_reason=stop_reason)
    edit(imported, upstream_run="same", imported=True)
    for folders in ((wrapped, imported), (imported, wrapped)):
        (group,) = as_rows("--by", "model,label:team", *folders)
        assert group["runs"] == "1" and float(group["spend_usd"]) == counted


def test_json_has_each_runs_metrics_and_csv_leaves_unknown_cost_empty(mixed):
    assert as_json()["runs"] == [metrics(result.run_dir) for result in mixed.values()]
    rows = as_rows()
    assert [row["spend_usd"] for row in rows] == ["3.5", "1.25", ""]
    assert [row["total_cost_usd"] for row in rows] == ["3.5", "1.0", ""]
    assert [row["attention"] for row in rows] == ["over_budget", "", "unknown_cost"]
    assert rows[0]["started_at"] == metrics(mixed["capped"].run_dir)["started_at"]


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
            so_far = as_json()
            assert so_far["runs"][0]["outcome"] == "running"
            assert so_far["attention"] == so_far["agents"] == []
            assert "killed" not in cli("show").stdout
        finally:
            live.kill()
    before = {path: path.stat().st_mtime_ns for path in [run_dir(), *run_dir().rglob("*")]}
    (run,) = as_json()["runs"]
    assert run["stop_reason"] == "killed" and run["spend_usd"] == 0.75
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
        (os.mkfifo, "metrics.json is not a regular file"),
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
    assert text.count(shown.replace("::", ": :")) == 7 and "\x1b" not in text
    assert as_rows()[0]["agent"] == f"'{shown}"
    assert as_json()["runs"][0]["agent"] == HOSTILE

    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    tokens = parser.parse(report("--format", "markdown"))
    pieces = [piece for token in tokens for piece in token.children or ()]
    assert {piece.type for piece in pieces} == {"text"}
    assert [piece.content for piece in pieces].count(shown.replace("@", "@\u2060")) == 6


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
        ("--by", "agent,colour"),
        ("--since", "soon"),
        ("--until", "soon"),
        ("--timezone", "Mars/Olympus"),
        ("--timezone", "Europe"),
        ("--timezone", "../zone"),
        ("--since", "9" * 20 + "d"),
        ("nowhere",),
        ("-o", "nowhere/spend.html"),
    ],
    ids=" ".join,
)
def test_bad_arguments_are_named(args):
    done = cli("report", *args)
    assert (
        done.returncode
        and args[-1].split(",")[-1] in done.stderr
        and "Traceback" not in done.stderr
    )


def test_long_work_shows_progress(monkeypatch, caplog):
    monkeypatch.setattr(messages, "_SECONDS", 0.01)
    monkeypatch.setattr(messages.log, "propagate", True)
    caplog.set_level(logging.INFO, "fullsend_otel")
    for number in messages.with_progress(range(2), "reading", 2):
        wait_for(lambda number=number: f"reading: {number} of 2" in caplog.messages)


def test_a_run_that_nothing_checked_is_not_verified():
    cli("run", "--name=fix", "--", *python("cost(3)"))
    cli("run", "--name=fix", "--validate=true", "--", *python("cost(1)"))
    cli("run", "--name=fix", "--validate=false", "--", *python("cost(0.5)"))
    (agent,) = as_json()["agents"]
    assert (agent["verified_runs"], agent["unchecked_runs"]) == (1, 1)
    assert (agent["usd_per_verified_run"], agent["incomplete_usd"]) == (1.5, 0.5)
    assert [row["verified"] for row in as_rows()] == ["false", "true", "false"]
    assert "fix 1 of 3 1 $1.00 $3.00 $1.50 $0.50" in as_lines()


def test_runs_that_a_budget_stopped_are_counted_and_can_be_listed(mixed):
    cli("run", "--name=cut", "--max-cost-usd=1", "--", *python("cost(2); time.sleep(60)"))
    assert "Stopped by a budget: 2 runs, after $5.50" in as_lines()
    rows = as_rows("--stopped-by-budget")
    assert [(row["agent"], row["over_budget"], row["attention"]) for row in rows] == [
        ("code", "true", "over_budget"),
        ("cut", "false", "passed_cap cut_short"),
    ]
    assert as_json()["totals"]["stopped_by_budget_runs"] == 2


def test_finance_gets_providers_and_every_kind_of_token():
    with Run("code") as run, run.iteration() as iteration:
        for usd, model in enumerate(("claude-sonnet-4-6", "claude-haiku-4-5", "gpt-5.5"), 1):
            tokens = {"input_tokens": 1, "output_tokens": 20, "cache_write_tokens": 300}
            iteration.record(cost_usd=usd * 1.5, model=model, **tokens)
    columns = "name", "runs", "spend_usd", "output_tokens", "cache_write_tokens"
    expected = [["anthropic", "1", "4.5", "40", "600"], ["openai", "1", "4.5", "20", "300"]]
    assert [[row[key] for key in columns] for row in as_rows("--by=provider")] == expected
    assert [as_rows()[0][key] for key in columns[3:]] == ["60", "900"]

    models = metrics()["per_model_usage"]
    edit(run_dir(), per_model_usage={key: used | {"provider": ""} for key, used in models.items()})
    assert [[row[key] for key in columns] for row in as_rows("--by=provider")] == expected


def test_an_amount_is_rounded_the_same_way_everywhere():
    make("code", [2.675])
    for text in (report(), cli("show").stdout):
        assert "$2.68" in text and "$2.67" not in text
