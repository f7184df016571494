"""Sends runs to a real Jaeger and reads them back. `make test-jaeger` runs it."""

import json
import math
import sys
from functools import partial
from pathlib import Path

from round_trip import AGENT, check_tree, eventually, fetch, run, serving

URL = "http://127.0.0.1:16686"


def check(ours, count):
    (trace,) = json.loads(fetch(f"{URL}/api/traces/{ours['trace_id']}"))["data"]
    spans = trace["spans"]
    parents = [next((link["spanID"] for link in span["references"]), None) for span in spans]
    tree = zip(spans, parents, strict=True)
    check_tree([(span["spanID"], parent, span["operationName"]) for span, parent in tree], count)

    # Jaeger adds nothing up, so this sums its tags as a reader would.
    def total(key):
        return sum(tag["value"] for span in spans for tag in span["tags"] if tag["key"] == key)

    tokens = total("gen_ai.usage.input_tokens") + total("gen_ai.usage.output_tokens")
    assert tokens == ours["spent"]["tokens"] > 0
    for name in ("cache_write", "cache_creation"):
        assert total(f"gen_ai.usage.{name}.input_tokens") == ours["token_usage"]["cache_creation"]
    assert math.isclose(total("fullsend.request.spend_usd"), ours["spend_usd"])
    print(f"Jaeger: {len(spans)} spans, {tokens} tokens, ${ours['spend_usd']}")


with serving([Path(sys.argv[2]).absolute()], {"JAEGER_LISTEN_HOST": "127.0.0.1"}, URL):
    for protocol, port in {"http/protobuf": 4318, "http/json": 4318, "grpc": 4317}.items():
        sent = run(AGENT, endpoint=f"http://127.0.0.1:{port}", protocol=protocol)
        eventually(partial(check, *sent), 60)
