import json
import re
import shutil
from pathlib import Path

from fullsend_otel import Run

from support import RECORDINGS, ROOT, cli, costing, metrics, run_dir, run_dirs

SAMPLES = ROOT / "tests/stored/v1-traces"


def test_the_latest_run_is_drawn_with_time_and_cost():
    cli("run", "--name", "earlier", "--", *costing(1))
    limits = "--max-cost-usd", 0.05, "--max-iterations", 2, "--validate", "false"
    cli("run", "--name", "fix", *limits, "--", "cat", RECORDINGS / "claude/success.jsonl")
    head, tree = cli("show").stdout.split("\n\n")
    assert "degraded (max_cost_usd)" in head and "$0.0539 of a $0.05 cap" in head
    rows = [re.split(r" +\d+\.\ds *", line) for line in tree.splitlines()]
    assert [title for title, _ in (*rows[:3], rows[-1])] == [
        "run",
        "├── agent, iteration 1",
        "│   ├── chat claude-sonnet-4-6",
        "└── validation",
    ]
    assert rows[0][1].startswith("$0.0539") and rows[0][1].endswith("retry suppressed")
    calls = [
        float(re.search(r"\$(\S+)", rest)[1])
        for title, rest in rows
        if "│" in title and "$" in rest
    ]
    assert abs(sum(calls) - 0.0539) < 0.0003


def calls_shown(*args):
    lines = cli("show", *args).stdout.splitlines()
    return [
        re.sub(r" +\d+\.\ds +", ": ", line.partition("── ")[2])
        for line in lines
        if "sonnet" in line
    ]


def test_output_that_came_as_a_total_is_not_put_on_a_request():
    model = "claude-sonnet-4-6"
    usage = {"input_tokens": 10_000, "output_tokens": 0}
    totals = {"inputTokens": 20_000, "outputTokens": 10_000, "costUSD": 0.21}
    events = [
        *(
            {
                "type": "assistant",
                "message": {"id": id, "model": model, "usage": usage, "content": []},
            }
            for id in "ab"
        ),
        {
            "type": "result",
            "subtype": "success",
            "total_cost_usd": 0.21,
            "modelUsage": {model: totals},
        },
    ]
    Path("output").write_text("".join(json.dumps(event) + "\n" for event in events))
    cli("run", "--runtime", "claude", "--", "cat", "output")
    floor = f"chat {model}: at least $0.03  at least 10,000 tokens"
    first, second, rest = calls_shown()
    assert first == second == floor
    assert re.fullmatch(
        rf"rest of {model}: \$0.15 +10,000 tokens, not known for each request", rest
    )


def test_nor_is_it_in_a_trace_of_the_first_release():
    """That release added the output to the last request's span, and marked it as a remainder."""
    *earlier, last = calls_shown(SAMPLES / "late-output")
    assert earlier and all(re.match(r"chat \S+: at least \$", call) for call in earlier)
    assert last.startswith("rest of ") and last.endswith("not known for each request")


def test_a_run_is_named_by_its_id_the_start_of_it_or_its_path():
    for name in ("alpha", "beta"):
        cli("run", "--name", name, "--", "true")
    alpha = run_dirs()[0]
    for given in (alpha.name, "fs-alp", alpha, alpha / "metrics.json", metrics(alpha)["trace_id"]):
        assert f"Run:       {alpha.name}" in cli("show", given).stdout
    for given in ("fs-", "fs-gam"):
        done = cli("show", given)
        assert done.returncode == 2 and not done.stdout and given in done.stderr


def test_looking_a_run_up_reads_no_other():
    for name in ("alpha", "beta"):
        cli("run", "--name", name, "--", "true")
    alpha, beta = run_dirs()
    (beta / "metrics.json").write_text("damaged, so reading it would give a warning")
    for given in (alpha.name, "fs-alp"):
        done = cli("show", given)
        assert alpha.name in done.stdout and not done.stderr


def test_a_run_is_found_in_a_subfolder_and_the_latest_is_the_one_that_started_last():
    for name in ("alpha", "beta"):
        cli("run", "--name", name, "--", "true")
    alpha, beta = run_dirs()
    (alpha.parent / "old").mkdir()
    shutil.move(alpha, alpha.parent / "old")
    assert f"old/{alpha.name}" in cli("show", alpha.name).stdout
    assert beta.name in cli("show").stdout


def test_a_trace_that_is_cut_in_its_root_span_is_still_drawn():
    cli("run", "--validate", "true", "--", *costing(0.3))
    trace = run_dir() / "run-telemetry.jsonl"
    trace.write_bytes(trace.read_bytes()[:-200])
    done = cli("show")
    assert "├── agent, iteration 1" in done.stdout and "└── validation" in done.stdout
    assert "has damaged lines" in done.stderr


def test_unknown_cost_is_not_zero_and_a_name_is_no_command():
    cli("run", "--name", "a\x1b[2J\n::error::b", "--", "true")
    shown = cli("show").stdout
    assert "$" not in shown and "Spend:     an unknown amount" in shown
    assert "a\\x1b[2J\\n: :error: :b" in shown


def test_names_in_the_tree_stay_text_and_its_columns_line_up(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "20")
    with Run("fix") as run, run.iteration() as iteration:
        for model in ("[bold]a[/b] :smile:", "x" * 100, "模型"):
            iteration.record(cost_usd=1, model=model, input_tokens=10)
    tree = re.sub(r"\d\.\ds", "0.0s", cli("show").stdout.split("\n\n")[1])
    assert tree.splitlines()[2:] == [
        f"    ├── chat [bold]a[/b] :smile:{' ' * 38}  0.0s  $1.00  10 tokens",
        f"    ├── chat {'x' * 57}  0.0s  $1.00  10 tokens",
        f"    └── chat 模型{' ' * 53}  0.0s  $1.00  10 tokens",
    ]


def test_a_run_whose_trace_is_damaged_still_shows_its_totals():
    cli("run", "--", *costing(1.5))
    (run_dir() / "run-telemetry.jsonl").write_text('{"resourceSpans": 1}\n')
    done = cli("show")
    assert "$1.50" in done.stdout and "no trace" in done.stdout
    assert f"{run_dir()} has damaged lines" in done.stderr
