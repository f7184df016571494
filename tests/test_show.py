import re

from support import RECORDINGS, cli, costing, metrics, run_dir, run_dirs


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
    calls = [float(rest.split()[0][1:]) for title, rest in rows if "chat" in title]
    assert abs(sum(calls) - 0.0539) < 0.0003


def test_a_run_is_named_by_its_id_the_start_of_it_or_its_path():
    for name in ("alpha", "beta"):
        cli("run", "--name", name, "--", "true")
    alpha = run_dirs()[0]
    for given in (alpha.name, "fs-alp", alpha, alpha / "metrics.json", metrics(alpha)["trace_id"]):
        assert f"Run:       {alpha.name}" in cli("show", given).stdout
    for given in ("fs-", "fs-gam"):
        done = cli("show", given)
        assert (done.returncode, done.stdout) == (2, "") and given in done.stderr


def test_unknown_cost_is_not_zero_and_a_name_is_no_command():
    cli("run", "--name", "a\x1b[2J\n::error::b", "--", "true")
    shown = cli("show").stdout
    assert "$" not in shown and "Spend:     an unknown amount" in shown
    assert "a\\x1b[2J\\n: :error: :b" in shown


def test_a_run_whose_trace_is_damaged_still_shows_its_totals():
    cli("run", "--", *costing(1.5))
    (run_dir() / "run-telemetry.jsonl").write_text('{"resourceSpans": 1}\n')
    done = cli("show")
    assert "$1.50" in done.stdout and "no trace" in done.stdout
    assert f"{run_dir()} has damaged lines" in done.stderr
