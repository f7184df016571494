"""OpenTelemetry metrics: every dollar is sent once, while the run goes on."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from fullsend_otel import Run
from fullsend_otel._run import progress

from support import COMMAND, RECORDINGS, cli, costing, metrics, python, spans, wait_for
from support.budgets import running, started

SPEND, RUNS = "fullsend.spend", "fullsend.runs"
SOON = {"OTEL_METRIC_EXPORT_INTERVAL": "100"}
CLAUDE = "cat", RECORDINGS / "claude/subagent.jsonl"


@pytest.mark.parametrize("protocol", ["", "http/json"], ids=["protobuf", "json"])
def test_a_short_run_sends_deltas_that_equal_its_figures(any_collector, protocol):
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
    assert all(point["is_delta"] for point in any_collector.points)
    assert run["run_id"] not in json.dumps(any_collector.points)
    assert "work_item" not in json.dumps(any_collector.points)


def test_spend_is_sent_during_an_iteration_and_a_lowered_estimate_is_taken_back(collector):
    usage = {"input_tokens": 0, "output_tokens": 100_000}
    message = {"id": "m1", "model": "claude-sonnet-4-5", "usage": usage, "content": []}
    agent = python(f"""
        print(json.dumps({{"type": "assistant", "message": {message}, "session_id": "s"}}))
        while not os.path.exists("go"): time.sleep(0.02)
        print(json.dumps({{"type": "result", "total_cost_usd": 1.25, "session_id": "s"}}))
    """)
    with started("run", "-q", "--runtime=claude", *agent, env=collector.env | SOON) as process:
        wait_for(lambda: collector.sums(SPEND) == {"": 1.5})
        Path("go").touch()
        process.wait()
    assert collector.sums(SPEND) == {"": pytest.approx(1.25)} == {"": metrics()["spend_usd"]}


def test_what_a_busy_collector_did_not_take_is_sent_later(any_collector):
    any_collector.metrics_status = 503
    with running(before=1, after=3, env=any_collector.env | SOON) as process:
        wait_for(lambda: any_collector.metrics_requests > 1)
        any_collector.metrics_status = 200
        Path("go").touch()
        process.wait()
    assert any_collector.sums(SPEND) == {"": 3}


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


@pytest.mark.parametrize("status", [404, 400])
def test_a_backend_for_traces_alone_causes_no_warning_unless_metrics_are_asked_for(
    any_collector, status
):
    any_collector.metrics_status = status
    assert "warning" not in cli("run", *costing(1), env=any_collector.env).stderr
    assert any_collector.named("run")
    asked = any_collector.env | {"OTEL_EXPORTER_OTLP_METRICS_HEADERS": "key=secret-word"}
    warned = cli("run", *costing(1), env=asked).stderr
    assert "has not accepted all the metrics" in warned and "secret-word" not in warned


def test_the_usual_variables_apply(collector):
    url = collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"]
    cli("run", *costing(1), env=collector.env | {"OTEL_METRICS_EXPORTER": "none"})
    cli("run", *costing(1), env={"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{url}/v1/traces"})
    assert collector.metrics_requests == 0 and len(collector.named("run")) == 2

    env = {
        "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"{url}/own/metrics",
        "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "Cumulative",
        "OTEL_SERVICE_NAME": "agents",
    }
    for _ in range(2):
        cli("run", *costing(1), env=env)
    assert len(collector.named("run")) == 2
    assert not any(point["is_delta"] for point in collector.points)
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
