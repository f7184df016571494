"""Sends metrics to Prometheus's own OTLP receiver. `make test-prometheus` runs it."""

import json
import os
import time
from pathlib import Path
from urllib.parse import urlencode

import pytest
from backends.round_trip import AGENT, fetch, serving

from fullsend_otel import Run

from support import cli, costing, example, metrics, wait_for

URL = "http://127.0.0.1:9090"
NAME, _, ENDPOINT = example("reference/export.md", "sh", "METRICS").split()[1].partition("=")


@pytest.fixture(scope="module", autouse=True)
def prometheus():
    flags = "--config.file=/dev/null", "--web.listen-address=127.0.0.1:9090"
    argv = [Path(os.environ["PROMETHEUS"]), *flags, "--web.enable-otlp-receiver"]
    with serving(argv, {}, f"{URL}/-/ready"):
        yield


def spend(agent, at=None):
    """By the manual's query."""
    asked = urlencode(
        {"query": example("reference/export.md", "promql"), "time": at or time.time() + 1}
    )
    result = json.loads(fetch(f"{URL}/api/v1/query?{asked}"))["data"]["result"]
    return {each["metric"]["fullsend_agent"]: float(each["value"][1]) for each in result}.get(agent)


@pytest.mark.parametrize("protocol", ["http/protobuf", "http/json"])
def test_one_short_run_gives_its_spend(protocol):
    env = {NAME: ENDPOINT, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}
    done = cli("run", "-q", "--name", protocol, *AGENT, env=env)
    assert "warning" not in done.stderr
    assert spend(protocol) == pytest.approx(metrics()["spend_usd"])


def test_the_general_endpoint_delivers_the_metrics_and_warns_of_the_trace():
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"{URL}/api/v1/otlp"}
    for _ in range(2):
        done = cli("run", "--name=general", *costing(0.25), env=env)
    assert spend("general") == 0.5
    assert done.stderr.count("warning") == done.stderr.count("the whole trace") == 1


def test_a_service_counts_only_what_it_spent_within_the_day(monkeypatch, caplog):
    monkeypatch.setenv(NAME, ENDPOINT)

    def serve(requests):
        for _ in range(requests):
            with Run("service") as run, run.iteration() as iteration:
                iteration.record(cost_usd=0.25)

    serve(40)
    between = time.time() + 0.01
    wait_for(lambda: time.time() > between + 0.01)
    serve(8)
    assert (spend("service"), spend("service", at=between + 86_400)) == (12, 2)
    assert not caplog.text


def test_deltas_are_refused_with_a_warning_that_says_why():
    env = {NAME: ENDPOINT, "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "delta"}
    done = cli("run", "--name=deltas", *costing(1), env=env)
    assert done.stderr.count("warning") == 1 and "invalid temporality" in done.stderr
