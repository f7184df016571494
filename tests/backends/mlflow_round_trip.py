"""Sends runs to a real MLflow server and reads them back. `make test-mlflow` runs it."""

import math
import os
import sys

from round_trip import AGENT, check_tree, run, serving

URL = "http://127.0.0.1:5000"
SERVE = "-m mlflow server --host 127.0.0.1 --workers 1 --backend-store-uri sqlite:///db"
OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}


def round_trip(agent):
    import mlflow

    ours, count = run(agent, endpoint=URL, headers="x-mlflow-experiment-id=0")
    mlflow.set_tracking_uri(URL)
    trace = mlflow.get_trace(f"tr-{ours['trace_id']}")
    print(f"MLflow {mlflow.__version__}:", trace.info.token_usage, trace.info.cost)
    return ours, count, trace


os.environ |= OFFLINE
env = OFFLINE | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
with serving([sys.executable, *SERVE.split()], env, f"{URL}/health"):
    _, _, trace = round_trip(["/bin/echo", '{"total_cost_usd": 0.25}'])
    assert trace.info.cost["total_cost"] == 0.5

    ours, count, trace = round_trip(AGENT)
    check_tree([(span.span_id, span.parent_id, span.name) for span in trace.data.spans], count)
    usage = trace.info.token_usage
    assert usage["total_tokens"] == ours["spent"]["tokens"] > 0
    assert usage["cache_creation_input_tokens"] == ours["token_usage"]["cache_creation"] > 0
    assert math.isclose(trace.info.cost["total_cost"], ours["spend_usd"])
