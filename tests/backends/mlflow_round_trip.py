"""Sends runs to a real MLflow server and reads them back. `make test-mlflow` runs it."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

RECORDING = Path(__file__).parents[1] / "recordings/claude/subagent.jsonl"
# Free, because the Makefile gives this script a network namespace of its own.
URL = "http://127.0.0.1:5000"


def eventually(attempt):
    for _ in range(240):
        try:
            return attempt()
        except OSError:
            time.sleep(0.5)
    return attempt()


def round_trip(command, *agent):
    """Returns the run's metrics.json, and its trace as MLflow has it."""
    import mlflow

    flags = ["-q", "--export-timeout", "60", "--max-iterations", "2", "--validate", "false"]
    with tempfile.TemporaryDirectory() as folder:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": URL,
            "OTEL_EXPORTER_OTLP_HEADERS": "x-mlflow-experiment-id=0",
            "FULLSEND_OTEL_DIR": folder,
        }
        subprocess.run([command, "run", *flags, *agent], env=env, stdin=subprocess.DEVNULL)
        (path,) = Path(folder).glob("*/metrics.json")
        ours = json.loads(path.read_text())
    mlflow.set_tracking_uri(URL)
    trace = mlflow.get_trace(f"tr-{ours['trace_id']}")
    print(f"MLflow {mlflow.__version__}:", trace.info.token_usage, trace.info.cost)
    return ours, trace


def check(command):
    eventually(lambda: urllib.request.urlopen(f"{URL}/health").close())
    _, trace = round_trip(command, "/bin/echo", '{"total_cost_usd": 0.25}')
    assert trace.info.cost["total_cost"] == 0.5

    ours, trace = round_trip(command, "/bin/cat", RECORDING)
    names = {span.span_id: span.name.split()[0] for span in trace.data.spans}
    edges = {(names.get(span.parent_id), names[span.span_id]) for span in trace.data.spans}
    assert edges == {
        (None, "run"),
        ("run", "agent"),
        ("run", "validation"),
        ("agent", "chat"),
        ("agent", "execute_tool"),
    }
    assert trace.info.token_usage["total_tokens"] == ours["spent"]["tokens"] > 0
    assert math.isclose(trace.info.cost["total_cost"], ours["spend_usd"])


if __name__ == "__main__":
    os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
    with tempfile.TemporaryDirectory() as scratch:
        serve = "-m mlflow server --host 127.0.0.1 --workers 1 --backend-store-uri sqlite:///db"
        env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        with subprocess.Popen(
            [sys.executable, *serve.split()], cwd=scratch, env=env, start_new_session=True
        ) as server:
            try:
                check(Path(sys.argv[1]).absolute())
            finally:
                os.killpg(server.pid, 15)
