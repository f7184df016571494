"""`import`, on directories laid out as upstream fullsend writes them."""

import json
import os
import shutil
from pathlib import Path

import pytest

from support import RECORDINGS, ROOT, cli, costing, metrics, root_span, run_dir, run_dirs, spans

NAME = "fs-cod-0123456789ab"
TRACE, ROOT_ID, SECOND = "ab" * 16, "11" * 8, 10**9
START = 1_780_000_000 * SECOND
# What the recordings cost: Claude's own report, and the cut-off run's input at the listed prices.
FINISHED, CUT_OFF = 0.053925, (1600 * 3 + 17500 * 0.3 + 9900 * 3.75) / 1e6
REAL = RECORDINGS / "fullsend"
TRUTH = json.loads((REAL / "truth.json").read_text())
FIXTURES = ROOT.parent / "shared/fullsend/telemetry"


def span(name, span_id, seconds, attributes=(), error="", parent=ROOT_ID):
    kinds = {str: "stringValue", bool: "boolValue", int: "intValue", float: "doubleValue"}
    encoded = {
        "traceId": TRACE,
        "spanId": span_id,
        "parentSpanId": "" if name == "run" else parent,
        "name": name,
        "startTimeUnixNano": str(START + seconds[0] * SECOND),
        "endTimeUnixNano": str(START + seconds[1] * SECOND),
        "attributes": [
            {"key": key, "value": {kinds[type(value)]: str(value) if type(value) is int else value}}
            for key, value in dict(attributes).items()
        ],
        "status": {"code": 2, "message": error} if error else {"code": 1},
    }
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [encoded]}]}]})


def root(error="", **more):
    known = {"fullsend.agent": "code", "fullsend.work_item_id": "example/api#7"}
    return span("run", ROOT_ID, (0, 100), known | more, error)


def agent(number, cost, error="", **more):
    known = {"iteration": number, "fullsend.cost_usd": cost, "gen_ai.agent.name": "code"}
    times = 30 * number - 20, 30 * number
    return span("agent", f"a{number}" * 8, times, known | more, error)


def upstream(totals=None, trace=(), outputs=(), path=f"artifacts/fullsend-code/{NAME}"):
    folder = Path(path)
    folder.mkdir(parents=True, exist_ok=True)
    if totals is not None:
        (folder / "metrics.json").write_text(json.dumps(totals, indent=2))
    if trace:
        (folder / "run-telemetry.jsonl").write_text("\n".join(trace) + "\n")
    for number, recording in enumerate(outputs, 1):
        (folder / f"iteration-{number}").mkdir(exist_ok=True)
        if recording:
            shutil.copy(RECORDINGS / recording, folder / f"iteration-{number}/output.jsonl")
    return folder


def imported(*args, **kwargs):
    done = cli("import", "artifacts", *args, **kwargs)
    assert done.returncode == 0, done.stderr
    assert not done.stdout
    return done.stderr


def contents(folder):
    files = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {str(path): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def cancelled_in_second_iteration(**more):
    return upstream(
        {"total_cost_usd": FINISHED, "iterations": 2, "num_turns": 4},
        [
            span("sandbox_create", "5b" * 8, (1, 9)),
            agent(1, 0.05),
            agent(2, 0.0, "context canceled"),
            root("running agent: context canceled", **{"fullsend.cost_usd": 0.05}),
        ],
        ["claude/success.jsonl", "claude/sigkill.jsonl"],
        **more,
    )


def real(case):
    shutil.copytree(REAL / case, "artifacts")
    return next(Path("artifacts").glob("fs-*"))


@pytest.mark.parametrize("case", TRUTH)
def test_a_real_run_is_imported_as_it_happened(case):
    real(case)
    imported()
    made, truth = metrics(), TRUTH[case]
    assert ("skipped" if made.get("skipped") else made["stop_reason"]) == truth["ending"]
    assert made["iterations"] == len(spans(name="agent")) == truth["agents_started"]
    assert made["spend_usd"] == pytest.approx(truth["recorded_usd"])
    assert made["num_turns"] == truth["recorded_requests"]
    assert made["cost_source"] == truth["cost_source"]
    assert not made.get("over_budget")
    run = root_span()
    for each in spans(name="agent"):
        start, end = int(each["startTimeUnixNano"]), int(each["endTimeUnixNano"])
        assert int(run["startTimeUnixNano"]) <= start < end - SECOND < int(run["endTimeUnixNano"])


def test_a_real_run_without_spans_still_has_its_times_and_transcripts():
    (real("timeout") / "run-telemetry.jsonl").unlink()
    imported()
    assert metrics()["started_at"].startswith("2026-12-26T08:55:39")
    assert metrics()["duration_seconds"] == pytest.approx(3.9, abs=0.1)
    assert metrics()["spend_usd"] == pytest.approx(0.3)


def test_transcripts_that_arrive_later_correct_the_import_and_linked_ones_do_not():
    transcripts = real("timeout") / "iteration-1/transcripts"
    transcripts.symlink_to(transcripts.rename("elsewhere").resolve())
    imported()
    assert metrics()["spend_usd"] == pytest.approx(0.225)
    transcripts.unlink()
    for path in Path("elsewhere").rename(transcripts).iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n").strip())
    assert "1 updated" in imported()
    assert metrics()["spend_usd"] == pytest.approx(0.3)


def test_a_cancelled_iteration_is_priced_and_ids_and_times_are_kept(collector):
    cancelled_in_second_iteration()
    before = contents("artifacts")
    imported(env=collector.env)

    made = metrics()
    assert made["total_cost_usd"] == FINISHED
    assert made["spend_usd"] == pytest.approx(FINISHED + CUT_OFF)
    assert made["cost_source"] == "unknown"  # its output tokens are missing
    assert made["stop_reason"] == "cancelled"
    assert made["agent"] == "code"
    assert made["work_item_id"] == "example/api#7"
    assert {each["traceId"] for each in collector.spans} == {TRACE}
    kept = {
        each["spanId"]: (int(each["startTimeUnixNano"]) - START) // SECOND
        for each in collector.spans
        if not each["name"].startswith("chat")
    }
    assert kept == {ROOT_ID: 0, "5b" * 8: 1, "a1" * 8: 10, "a2" * 8: 40}
    for each in collector.named("run") + collector.named("agent"):
        assert each["attributes"]["fullsend.imported"] is True
    used = made["token_usage"]
    assert used["input"] + used["cache_read"] + used["cache_creation"] == sum(
        each["attributes"].get("gen_ai.usage.input_tokens", 0) for each in collector.spans
    )
    assert contents("artifacts") == before


@pytest.mark.parametrize(
    ("missing", "spend"),
    [
        (["metrics.json"], FINISHED + CUT_OFF),
        (["run-telemetry.jsonl"], FINISHED + CUT_OFF),
        (["metrics.json", "run-telemetry.jsonl"], FINISHED + CUT_OFF),
        (["iteration-1/output.jsonl"], FINISHED + CUT_OFF),
        (["iteration-1/output.jsonl", "run-telemetry.jsonl"], FINISHED + CUT_OFF),
        (["iteration-1/output.jsonl", "metrics.json"], 0.05 + CUT_OFF),
        (["iteration-2/output.jsonl"], FINISHED),
    ],
    ids=str,
)
def test_any_file_may_be_missing(missing, spend):
    folder = cancelled_in_second_iteration()
    for name in missing:
        (folder / name).unlink()
    imported()
    assert metrics()["spend_usd"] == pytest.approx(spend)
    assert metrics()["cost_source"] == "unknown"
    assert metrics()["iterations"] == 2


def test_totals_alone_are_kept_and_no_iteration_is_made_up():
    tokens = {"input": 10, "output": 20, "reasoning": 5, "cache_creation": 30, "cache_read": 40}
    totals = {"total_cost_usd": 1.2345, "num_turns": 9, "tool_calls": 7, "iterations": 3}
    totals |= {"token_usage": tokens, "model": "claude-opus-4-6", "duration_seconds": 61.5}
    upstream(totals | {"fallback_from": "other"}, outputs=["", "", ""])
    imported()
    assert metrics().items() >= (totals | {"agent": "code", "cost_source": "reported"}).items()
    assert not spans(name="agent")


def test_each_models_share_is_kept():
    shares = {"claude-opus-4-6": 0.5, "claude-haiku-4-5": 0.25}
    usage = {model: {"input_tokens": 100_000, "cost_usd": cost} for model, cost in shares.items()}
    upstream({"total_cost_usd": 0.75, "iterations": 2, "per_model_usage": usage})
    imported()
    assert {name: each["cost_usd"] for name, each in metrics()["per_model_usage"].items()} == shares


def test_rounded_spans_share_the_exact_total():
    upstream({"total_cost_usd": 0.829, "iterations": 2}, [agent(1, 0.41), agent(2, 0.42), root()])
    imported()
    costs = [each["attributes"]["fullsend.iteration.cost_usd"] for each in spans(name="agent")]
    assert costs == pytest.approx([0.41, 0.42], abs=0.001)
    assert metrics()["total_cost_usd"] == 0.829
    assert metrics()["outcome"] == "complete"


@pytest.mark.parametrize("missing", ["run-telemetry.jsonl", "nothing"])
def test_a_little_more_in_the_total_does_not_pay_for_a_cancelled_iteration(missing):
    folder = cancelled_in_second_iteration()
    (folder / missing).unlink(missing_ok=True)
    upstream({"total_cost_usd": FINISHED + 0.001, "iterations": 2})
    imported()
    assert metrics()["spend_usd"] == pytest.approx(FINISHED + 0.001 + CUT_OFF)


def test_tokens_that_were_paid_for_are_not_priced_again():
    totals = {"total_cost_usd": 0.5, "model": "claude-opus-4-6", "token_usage": {"input": 10**5}}
    upstream(totals, [agent(1, 0.5), agent(2, 0.0), root("context canceled")])
    imported()
    assert metrics()["spend_usd"] == 0.5
    assert metrics()["cost_source"] == "unknown"


def test_cost_that_the_output_lacks_is_still_counted():
    """pi's subagents are in upstream's total only."""
    upstream({"total_cost_usd": 2.5, "iterations": 1}, outputs=["pi/success.jsonl"])
    imported()
    assert metrics()["spend_usd"] == 2.5
    assert metrics()["cost_source"] == "reported"


@pytest.mark.parametrize("output", ["codex/success.jsonl", ""])
def test_codex_is_priced_with_its_reasoning(output):
    rates = {"input": 1, "output": 10, "cache_read": 0.1}
    Path("prices.json").write_text(json.dumps({"house-model": rates}))
    *_, last = (RECORDINGS / "codex/success.jsonl").read_text().splitlines()
    used = json.loads(last)["usage"]
    cached, reasoning = used["cached_input_tokens"], used["reasoning_output_tokens"]
    assert reasoning
    tokens = {"input": used["input_tokens"] - cached, "cache_read": cached, "reasoning": reasoning}
    tokens["output"] = used["output_tokens"] - reasoning
    totals = {"total_cost_usd": 0, "iterations": 1, "runtime": "codex", "token_usage": tokens}
    upstream(totals | {"model": "", "requested_model": "house-model"}, outputs=[output])
    imported("--prices", "prices.json")
    price = (tokens["input"] + cached * 0.1 + used["output_tokens"] * 10) / 1e6
    assert metrics()["spend_usd"] == pytest.approx(price)
    assert metrics()["total_cost_usd"] == 0
    assert metrics()["cost_source"] == "estimated"


def test_an_unknown_cost_is_mended_by_importing_again_with_the_model():
    upstream(outputs=["codex/success.jsonl"])
    said = imported("--max-cost-usd", 1)
    assert "an unknown amount" in said and "--model" in said and "cannot be checked" in said
    assert metrics()["cost_source"] == "unknown"
    assert "1 updated" in imported("--model", "gpt-5")
    assert metrics()["cost_source"] == "estimated"
    assert "(estimated)" in imported()


def test_importing_twice_adds_nothing(collector):
    cancelled_in_second_iteration()
    imported(env=collector.env)
    before, sent = contents("runs"), len(collector.spans)
    cancelled_in_second_iteration(path="artifacts/a-copy")
    assert "imported 0 runs" in imported(env=collector.env)
    assert contents("runs") == before
    assert len(collector.spans) == sent


def test_ids_come_from_content_where_there_are_no_spans():
    totals, outputs = {"total_cost_usd": FINISHED, "iterations": 1}, ["claude/success.jsonl"]
    upstream(totals, outputs=outputs)
    for path in upstream(totals, outputs=outputs, path=f"elsewhere/{NAME}").rglob("*.json*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    imported()
    cli("import", "elsewhere", "--output-dir", "other")

    def identity(run):
        ids = [(each["traceId"], each["spanId"]) for each in spans(run)]
        return run.name, ids, metrics(run)["spend_usd"]

    assert identity(run_dir("other")) == identity(run_dir())
    upstream(totals, outputs=outputs, path="artifacts/fs-cod-ffffffffffff")
    imported()
    assert len(run_dirs()) == 2


def test_a_run_without_its_root_is_killed_until_a_later_copy_has_it():
    upstream(trace=[agent(1, 0.4), '{"resourceSpans": [{"sco'])
    assert "damaged lines" in imported()
    assert metrics()["stop_reason"] == "killed"
    assert root_span()["spanId"] == ROOT_ID
    upstream(trace=[agent(1, 0.4), agent(2, 0.5), root()])
    imported()
    assert metrics()["outcome"] == "complete"
    assert metrics()["spend_usd"] == 0.9


@pytest.mark.parametrize(
    ("trace", "over_budget", "stop_reason"),
    [
        ([root()], False, "verified"),
        ([root()], True, "verified"),
        ([root("validation failed after 1 iteration(s)")], False, "max_iterations"),
        ([root("validation failed after 1 iteration(s)")], True, "max_cost_usd"),
        ([agent(1, 6.0, "killed", exit_code=-1), root("stripped")], False, "cancelled"),
        ([agent(1, 6.0, "killed", exit_code=124), root("stripped")], False, "timeout"),
        ([root("agent timed out after 20m0s")], False, "timeout"),
        ([root("creating sandbox")], False, "error"),
        ([], False, "unverified"),
        ([], True, "max_cost_usd"),
    ],
)
def test_the_ending_is_upstreams_and_over_budget_is_never_invented(trace, over_budget, stop_reason):
    marker = {"over_budget": True} if over_budget else {}
    upstream({"total_cost_usd": 6, "iterations": 1} | marker, trace)
    assert f"{NAME} (code) passed the $5.00 cap" in imported("--max-cost-usd", 5)
    assert metrics()["stop_reason"] == stop_reason
    assert metrics().get("over_budget", False) is over_budget
    assert root_span()["attributes"]["fullsend.over_budget"] is over_budget
    assert len(root_span()["events"]) == over_budget


def test_a_flag_outranks_the_harness():
    upstream({"total_cost_usd": 2, "iterations": 1})
    Path("code.yaml").write_text("max_cost_usd: 2\n")
    assert "1 run passed the $2.00 cap" in imported("--harness", "code.yaml")
    assert "0 runs passed the $3.00 cap" in imported("--harness", "code.yaml", "--max-cost-usd", 3)


def test_a_legacy_name_gives_the_agent_and_the_time():
    upstream({"total_cost_usd": 1}, path="artifacts/agent-e2e-triage-41-1780000000")
    imported()
    assert metrics()["agent"] == "e2e-triage"
    assert metrics()["started_at"] == "2026-05-28T20:26:40.000000Z"


def test_no_link_is_followed_and_no_agents_file_is_taken_for_a_run():
    outside = upstream({"total_cost_usd": 99}, [root()], ["pi/success.jsonl"], "outside").resolve()
    folder = upstream(outputs=["claude/success.jsonl", "", ""])
    for name in ("metrics.json", "run-telemetry.jsonl"):
        (folder / name).symlink_to(outside / name)
    (folder / "iteration-2/output.jsonl").symlink_to(outside / "iteration-1/output.jsonl")
    os.mkfifo(folder / "iteration-3/output.jsonl")
    (folder / "iteration-4").symlink_to(outside / "iteration-1")
    Path("artifacts/linked").symlink_to(outside)
    upstream({"total_cost_usd": 50}, path=folder / "iteration-1/output/fs-cod-aaaaaaaaaaaa")
    assert imported().count("is ignored") == 5
    assert metrics()["spend_usd"] == FINISHED
    assert metrics()["cost_source"] == "unknown"
    assert [path.parent.name for path in run_dir().rglob("output.jsonl")] == ["iteration-1"]


def test_conversations_and_error_texts_stay_behind():
    words = {"gen_ai.output.messages": "hunter2", "gen_ai.tool.call.arguments": "hunter2"}
    tool = span("execute_tool Bash", "70" * 8, (11, 12), words, "hunter2", parent="a1" * 8)
    upstream(trace=[tool, agent(1, 0.1, "hunter2", **words), root("hunter2", **words)])
    assert "hunter2" not in imported() + str(contents("runs"))
    assert spans(name="execute_tool Bash")[0]["status"]["code"] == 2


@pytest.mark.parametrize(
    "content",
    ["{", "[" * 10**5, '{"total_cost_usd": -1}', '{"iterations": 1000000000}', '{"accuracy": 1}'],
    ids=["torn", "deep", "negative", "endless", "foreign"],
)
def test_a_damaged_run_is_named_and_the_others_are_imported(content):
    upstream({"total_cost_usd": 1})
    (upstream(path="artifacts/broken") / "metrics.json").write_text(content)
    done = cli("import", "artifacts")
    assert done.returncode == 1
    assert "broken is skipped" in done.stderr and "Traceback" not in done.stderr
    assert metrics()["spend_usd"] == 1


def test_our_own_runs_are_left_alone():
    cli("run", "--output-dir", "artifacts", "--", *costing(1))
    assert "needs no import" in imported()
    assert not run_dirs()


def test_nothing_to_import_and_writing_into_the_source_are_refused():
    Path("artifacts").mkdir()
    assert cli("import", "artifacts").returncode == 2
    folder = upstream({"total_cost_usd": 1})
    assert cli("import", "artifacts", "--output-dir", folder / "ours").returncode == 2
    assert os.listdir(folder) == ["metrics.json"]


def test_a_dead_collector_fails_nothing_and_send_delivers_later(collector):
    upstream({"total_cost_usd": 1})
    collector.mode = "redirect"
    assert "fullsend-otel send" in imported(env=collector.env)
    collector.mode = "ok"
    assert cli("send", env=collector.env).returncode == 0
    assert len(collector.named("run")) == 1


@pytest.mark.skipif(not FIXTURES.exists(), reason="needs ../shared")
@pytest.mark.parametrize(
    ("name", "spend", "source"),
    [
        ("complete", 0.54, "reported"),
        ("split", 0.54, "reported"),
        ("review-unknown-workitem", 0.54, "reported"),
        ("missing-cost", (100 * 5 + 20 * 25) / 1e6, "estimated"),
        ("prescript-skipped", 0, "reported"),
    ],
)
def test_upstreams_own_fixtures(name, spend, source):
    shutil.copy(FIXTURES / f"{name}.jsonl", upstream() / "run-telemetry.jsonl")
    imported()
    assert metrics()["spend_usd"] == pytest.approx(spend)
    assert metrics()["cost_source"] == source
    assert metrics()["outcome"] == "complete"


def test_importing_again_with_other_prices_corrects_the_run():
    upstream({"total_cost_usd": 0, "iterations": 1}, outputs=["codex/success.jsonl"])
    imported("--model", "gpt-4o")
    first = metrics()["spend_usd"]
    imported("--model", "gpt-5.5")
    assert first < metrics()["spend_usd"] == pytest.approx(0.0573, abs=1e-4)


def test_other_prices_never_replace_a_reported_cost():
    upstream(trace=[agent(1, 0.54), root()])
    imported()
    upstream(trace=[agent(1, 0.0, **{"gen_ai.usage.input_tokens": 100}), root()])
    assert "already imported" in imported("--model", "gpt-5.5")
    assert metrics()["spend_usd"] == 0.54
