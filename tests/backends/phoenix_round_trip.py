"""Sends a run to a real Phoenix server and reads it back. `make test-phoenix` runs it."""

import json
import math
import sys

from round_trip import AGENT, check_tree, eventually, fetch, run, serving

URL = "http://127.0.0.1:6006"
ENV = {
    "PHOENIX_HOST": "127.0.0.1",
    "PHOENIX_TELEMETRY_ENABLED": "false",
    "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
}
QUERY = """query ($id: String!) {
  getTraceByOtelId(traceId: $id) {
    costSummary { total { cost tokens } }
    costDetailSummaryEntries { tokenType value { tokens } }
    rootSpan { cumulativeTokenCountTotal }
    spans(first: 1000) { edges { node { spanId parentId name } } }
  }
}"""


def check(ours, count):
    reply = fetch(f"{URL}/graphql", {"query": QUERY, "variables": {"id": ours["trace_id"]}})
    trace = (json.loads(reply)["data"] or {}).get("getTraceByOtelId")
    assert trace, reply
    spans = [edge["node"] for edge in trace["spans"]["edges"]]
    check_tree([(span["spanId"], span["parentId"], span["name"]) for span in spans], count)
    total = trace["costSummary"]["total"]
    assert total["tokens"] == ours["spent"]["tokens"] > 0
    assert trace["rootSpan"]["cumulativeTokenCountTotal"] == ours["spent"]["tokens"]
    tokens = {e["tokenType"]: e["value"]["tokens"] for e in trace["costDetailSummaryEntries"]}
    assert tokens["cache_write"] == ours["token_usage"]["cache_creation"] > 0
    # Phoenix takes no cost from a span. It prices the tokens from a list of its own.
    assert math.isclose(total["cost"], ours["spend_usd"]), (total, ours["spend_usd"])
    print("Phoenix:", total, tokens)


with serving([sys.executable, "-m", "phoenix.server.main", "serve"], ENV, f"{URL}/healthz"):
    sent = run(AGENT, endpoint=URL)
    eventually(lambda: check(*sent), 60)
