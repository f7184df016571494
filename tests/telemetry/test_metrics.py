"""OpenTelemetry metrics: every dollar is sent once, while the run goes on."""

import json
import os
import random
import shlex
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from fullsend_otel import Run
from fullsend_otel._core.counter import UsageCounter
from fullsend_otel._core.limits import Limits
from fullsend_otel._core.usage import (
    OUTPUT,
    PROXY,
    RECORD,
    Metered,
    Price,
    Rates,
    Request,
    RunningTotal,
    SessionTotals,
    Tokens,
)
from fullsend_otel._run import progress

from support import COMMAND, RECORDINGS, cli, costing, metrics, python, spans, wait_for
from support.budgets import running, started

SPEND, RUNS = "fullsend.spend", "fullsend.runs"
SOON = {"OTEL_METRIC_EXPORT_INTERVAL": "100"}
DELTAS = {"OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "Delta"}
CLAUDE = "cat", RECORDINGS / "claude/subagent.jsonl"


@pytest.mark.parametrize("protocol", ["", "http/json"], ids=["protobuf", "json"])
def test_a_short_run_sends_totals_that_equal_its_figures(any_collector, protocol):
    env = {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol} | any_collector.env
    flags = "--name=fix", "--label=team=web", "--work-item-id=7"
    done = cli("run", "-q", *flags, *CLAUDE, env=env | SOON)
    run, sums = metrics(), any_collector.sums

    assert "warning" not in done.stderr
    assert sums(SPEND, by="gen_ai.request.model") == pytest.approx(
        {model: used["spend_usd"] for model, used in run["per_model_usage"].items()}
    )
    assert sums(SPEND, by="fullsend.label.team") == {"web": pytest.approx(run["spend_usd"])}
    assert sums(RUNS, by="fullsend.outcome") == {"complete": 1}
    assert sums(RUNS, by="fullsend.over_budget") == {False: 1}
    tokens, usage = run["token_usage"], "gen_ai.client.inference.usage"
    prompt = tokens["input"] + tokens["cache_read"] + tokens["cache_creation"]
    assert sums(f"{usage}.input_tokens", by="fullsend.agent") == {"fix": prompt}
    assert sums(f"{usage}.output_tokens") == {"": tokens["output"]}
    calls = [s for s in spans(name="chat") if "fullsend.usage.remainder" not in s["attributes"]]
    assert sums("gen_ai.client.inference.duration") == {"": len(calls)}
    assert sums("gen_ai.invoke_agent.duration") == {"": 1}
    assert not any(point["is_delta"] for point in any_collector.points)
    assert all(point["is_monotonic"] for point in any_collector.points if "count" not in point)
    (iterations,) = any_collector.series("gen_ai.invoke_agent.duration").values()
    bounds = [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 51.2, 102.4, 204.8, 409.6]
    assert iterations[-1]["explicitBounds"] == bounds
    assert run["run_id"] not in json.dumps(any_collector.points)
    assert "work_item" not in json.dumps(any_collector.points)


def warnings_in(done):
    return [line for line in done.stderr.splitlines() if "warning" in line]


@pytest.mark.parametrize("nested", [False, True], ids=["own output", "an inner run's output"])
def test_stated_spend_is_sent_at_once_and_an_estimate_is_kept_back(collector, nested):
    usage = {"input_tokens": 0, "output_tokens": 100_000}  # $1.50 at its list price
    message = {"id": "m1", "model": "claude-sonnet-4-5", "usage": usage, "content": []}
    agent = python(f"""
        def say(**event): print(json.dumps(event | {{"session_id": "s"}}))
        say(type="result", total_cost_usd=0.25)
        say(type="assistant", message={message})
        while not os.path.exists("go"): time.sleep(0.02)
        say(type="result", total_cost_usd=1.25)
    """)
    command = "run", "-q", "--no-proxy", "--runtime=claude", *agent
    if nested:
        command = "run", "--no-proxy", *COMMAND, *command
    with started(*command, env=collector.env | SOON) as process:
        wait_for(lambda: "1.75" in cli("ps").stdout)
        asked = collector.metrics_requests
        wait_for(lambda: collector.metrics_requests > asked + 5 and collector.sums(SPEND))
        assert collector.sums(SPEND) == {"": pytest.approx(0.25)}
        Path("go").touch()
        process.wait()
    assert collector.sums(SPEND) == {"": pytest.approx(1.25)}


@pytest.mark.parametrize("seed", range(4))
def test_what_is_not_provisional_is_never_taken_back(seed):
    rng = random.Random(seed)
    price = Price(Rates(*[1000.0] * 5))
    for _ in range(300):
        counter = UsageCounter(lambda model, billing: price, Limits())
        tally = counter.open("m", 0)
        is_proxied = rng.random() < 0.5
        most_sure_usd = printed_usd = 0.0
        if is_proxied:
            counter.add(tally, PROXY, [Metered()], 0)
        for number in range(12):
            tokens, usd = Tokens(output=rng.randint(1, 2000)), rng.uniform(0, 2)
            printed_usd += usd
            source, event = rng.choice(
                [
                    (OUTPUT, Request("m", tokens, id=rng.choice("abc"), provisional=True)),
                    (OUTPUT, Request("m", tokens, rng.choice([None, usd]))),
                    (OUTPUT, SessionTotals(usd, {"m": (tokens, usd)}, batches=[""])),
                    (OUTPUT, RunningTotal(printed_usd)),
                    (RECORD, Request("m", tokens, rng.choice([None, usd]), id=f"own {number}")),
                    (PROXY if is_proxied else RECORD, Request("m", tokens, id=f"sent {number}")),
                ]
            )
            counter.add(tally, source, [event], 0)
            assert tally.usage.spend_usd > most_sure_usd - 1e-9
            most_sure_usd = max(most_sure_usd, tally.usage.spend_usd - tally.provisional_usd)


def test_cost_that_a_total_moves_between_models_is_not_sent_twice(collector, monkeypatch):
    for name, value in (collector.env | SOON).items():
        monkeypatch.setenv(name, value)
    usage = {"input_tokens": 0, "output_tokens": 10_000}
    message = {"id": "m1", "model": "claude-sonnet-4-5", "usage": usage, "content": []}
    with Run() as run, run.iteration() as iteration:
        iteration.feed({"total_cost_usd": 1})
        wait_for(lambda: collector.sums(SPEND))
        iteration.feed({"type": "assistant", "message": message, "session_id": "s"})
        iteration.feed({"total_cost_usd": 1.5})
    assert collector.sums(SPEND) == {"": pytest.approx(1.5)} == {"": run.result.spend_usd}


@pytest.mark.parametrize(
    ("status", "env"),
    [(503, {}), (500, {}), ("lost", {}), (503, DELTAS), (500, DELTAS)],
    ids=["busy", "error", "lost reply", "busy, deltas", "error, deltas"],
)
def test_a_fault_that_passes_loses_nothing(any_collector, status, env):
    any_collector.metrics_status = status
    with running(before=1, after=3, env=any_collector.env | SOON | env) as process:
        wait_for(lambda: any_collector.metrics_requests > 1)
        any_collector.metrics_status = 200
        Path("go").touch()
        process.wait()
    assert any_collector.sums(SPEND) == {"": 3}
    assert {point["is_delta"] for point in any_collector.points} == {bool(env)}


@pytest.mark.parametrize("env", [{}, DELTAS], ids=["cumulative", "deltas"])
def test_the_last_export_is_retried(any_collector, env):
    any_collector.metrics_faults = [500, 429]
    done = cli("run", *costing(6), env=any_collector.env | env)
    assert any_collector.sums(SPEND) == {"": 6} and not warnings_in(done)


def test_the_last_export_waits_for_a_collector_that_restarts(collector, monkeypatch):
    url = f"http://127.0.0.1:{collector.port}/v1/metrics"
    for name, value in (SOON | {"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": url}).items():
        monkeypatch.setenv(name, value)

    def restart():
        wait_for(lambda: (run.result.run_dir / "metrics.json").exists())
        time.sleep(0.3)
        collector.start()

    with ThreadPoolExecutor() as pool, Run() as run, run.iteration() as iteration:
        iteration.record(cost_usd=1)
        wait_for(lambda: collector.metrics_requests > 1)
        collector.stop()
        iteration.record(cost_usd=2)
        pool.submit(restart)
    assert collector.sums(SPEND) == {"": 3}


def test_an_inner_run_an_import_and_send_add_nothing(collector):
    inner = [*COMMAND, "run", "-q", "--name=inner", *map(str, CLAUDE)]
    env = collector.env | SOON
    cli("run", "--name=outer", "--validate", shlex.join(inner), *costing(1), env=env)
    sent = list(collector.points)
    for marker in Path("runs").glob("*/delivered"):
        marker.unlink()
    assert cli("import", RECORDINGS / "fullsend/pass-first", env=env).returncode == 0
    assert cli("send", env=env).returncode == 0

    assert collector.points == sent
    inner_run = metrics(next(Path("runs").glob("fs-inn-*")))
    assert collector.sums(SPEND, by="fullsend.agent") == {
        "outer": pytest.approx(1 + inner_run["spend_usd"])
    }
    assert collector.sums(RUNS, by="fullsend.agent") == {"outer": 1}
    output = collector.sums("gen_ai.client.inference.usage.output_tokens")
    assert output == {"": inner_run["token_usage"]["output"]}


@pytest.mark.parametrize("status", [400, 401, 500, "partial"])
@pytest.mark.parametrize("protocol", ["", "http/json"], ids=["protobuf", "json"])
def test_a_refusal_gives_one_warning_with_the_backends_reason(any_collector, protocol, status):
    any_collector.metrics_status, any_collector.reason = status, "no deltas for secret-word"
    env = {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol, "OTEL_EXPORTER_OTLP_HEADERS": "key=secret-word"}
    with running(before=1, after=3, env=env | any_collector.env | SOON) as process:
        wait_for(lambda: any_collector.metrics_requests > 1)
        Path("go").touch()
        (warning,) = (line for line in process.communicate()[1].splitlines() if "warning" in line)
    assert "metric" in warning and "no deltas for ***" in warning


def test_a_backend_for_traces_alone_causes_no_warning_unless_metrics_are_asked_for(any_collector):
    any_collector.metrics_status = 404
    assert not warnings_in(cli("run", *costing(1), env=any_collector.env))
    assert any_collector.named("run") and any_collector.metrics_requests == 1
    asked = any_collector.env | {"OTEL_EXPORTER_OTLP_METRICS_HEADERS": "key=value"}
    (warning,) = warnings_in(cli("run", *costing(1), env=asked))
    assert "has not accepted all the metrics" in warning


def test_a_collector_that_is_down_gives_one_warning_for_both_signals(collector):
    collector.stop()
    (warning,) = warnings_in(cli("run", *costing(1), env=collector.env))
    assert "whole trace (it cannot be reached); send it later with" in warning
    assert warning.endswith("; the last metrics are lost")


def test_the_runs_of_a_process_share_their_series(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"])

    def serve(number):
        with Run(f"agent-{number % 2}") as run, run.iteration() as iteration:
            iteration.record(cost_usd=0.25)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(20)))
    assert collector.sums(SPEND, by="fullsend.agent") == {"agent-0": 2.5, "agent-1": 2.5}
    assert len(collector.series(SPEND)) == 2
    for points in collector.series(SPEND).values():
        times = [int(point["timeUnixNano"]) for point in points]
        assert times == sorted(times)


def test_a_service_is_warned_once_and_not_for_each_run(collector, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"])
    collector.metrics_status = 401
    for _ in range(3):
        with Run():
            pass
    assert caplog.text.count("has not accepted all the metrics") == 1


def test_a_new_resource_for_each_run_does_not_pile_up_threads(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"])
    collector.metrics_status = 404
    kept = []
    for number in range(30):
        monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", f"job={number}")
        with Run() as run:
            kept.append(run)
    wait_for(lambda: len([t for t in threading.enumerate() if "Reader" in t.name]) == 16)


def test_a_forked_process_sends_only_its_own_runs(collector):
    program = python("""
        from fullsend_otel import Run
        def spend(usd):
            with Run() as run, run.iteration() as iteration:
                iteration.record(cost_usd=usd)
        spend(1)
        if not os.fork():
            spend(2)
            time.sleep(0.5)  # for a few intervals
            os._exit(0)
        os.wait()
    """)
    subprocess.run(program, env=os.environ | collector.env | SOON, check=True)
    assert collector.sums(SPEND) == {"": 3}


def test_processes_that_are_given_one_instance_id_keep_their_totals_apart(collector):
    env = collector.env | {"OTEL_RESOURCE_ATTRIBUTES": "service.instance.id=runner-1"}
    for _ in range(2):
        cli("run", *costing(1), env=env)
    assert collector.sums(SPEND) == {"": 2}
    assert collector.points[0]["resource"]["service.instance.id"].startswith("runner-1-")


def test_the_usual_variables_apply(collector):
    url = collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"]
    cli("run", *costing(1), env=collector.env | {"OTEL_METRICS_EXPORTER": "none"})
    cli("run", *costing(1), env={"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{url}/v1/traces"})
    assert collector.metrics_requests == 0 and len(collector.named("run")) == 2

    env = {
        "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"{url}/own/metrics",
        **DELTAS,
        "OTEL_SERVICE_NAME": "agents",
    }
    for _ in range(2):
        cli("run", *costing(1), env=env)
    assert len(collector.named("run")) == 2
    assert all(point["is_delta"] for point in collector.points)
    assert collector.sums(SPEND) == {"": 2}
    assert {point["resource"]["service.name"] for point in collector.points} == {"agents"}
    assert len({point["resource"]["service.instance.id"] for point in collector.points}) == 2


def test_the_library_uses_the_provider_that_it_is_given(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"])
    reader = InMemoryMetricReader()
    with Run(max_cost_usd=1, max_iterations=3, meter_provider=MeterProvider([reader])) as run:
        for iteration in run:
            iteration.record(cost_usd=0.75)

    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points[0] for metric in scope.metrics}
    assert points[SPEND].value == 1.5
    assert points[RUNS].attributes["fullsend.over_budget"] is True
    assert collector.metrics_requests == 0


def test_the_library_finds_the_hosts_provider():
    program = python("""
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider, export
        from fullsend_otel import Run
        metrics.set_meter_provider(MeterProvider([reader := export.InMemoryMetricReader()]))
        with Run() as run, run.iteration() as iteration:
            iteration.record(cost_usd=0.75)
        print(reader.get_metrics_data().to_json())
    """)
    assert '"value": 0.75' in subprocess.check_output(program, text=True)


def test_a_provider_that_raises_does_not_break_the_run(caplog):
    with Run(meter_provider=object()) as run, run.iteration() as iteration:
        iteration.record(cost_usd=1)
        iteration.succeed()
    assert run.result.outcome == "complete"
    assert caplog.text.count("the meter provider raised AttributeError") == 1


def test_a_long_iteration_sends_its_running_total_and_no_tokens(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"])
    monkeypatch.setattr(progress, "_PROGRESS_SECONDS", 0)
    with Run("fix", labels={"team": "web"}) as run, run.iteration() as iteration:
        for number in (1, 2):
            iteration.record(cost_usd=2, output_tokens=10)
            wait_for(lambda number=number: len(collector.named("progress")) == number)
    told = [span["attributes"] for span in collector.named("progress")]
    assert [each["fullsend.spend_usd"] for each in told] == [2, 4]
    assert told[0]["fullsend.label.team"] == "web"
    assert not [key for key in told[0] if "tokens" in key or "mlflow" in key]
    assert "progress" not in cli("show").stdout
