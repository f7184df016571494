"""`record()` and `UsageSpanProcessor`, on what the real libraries return and write."""

import json
import subprocess
import sys

import pytest

from fullsend_otel import Run

from frameworks import instrumented_call
from frameworks.instrumented_call import ASK, INSTRUMENTORS, call
from support import ROOT
from support.model_api import billed, model_api

pytestmark = pytest.mark.frameworks


def one_reply(client):
    # Less is read from the cache than is sent uncached, so the counts do not give the reading away.
    usage = {"input": 30_000, "output": 5000, "cache_read": 20_000, "reasoning": 4000}
    if client in ("anthropic", "bedrock"):
        usage["cache_write"] = 8000
    return model_api([{"side": True, "text": "Hi", "usage": usage}])


@pytest.mark.parametrize(
    ("instrumentation", "client"),
    [
        *((name, client) for name, clients in INSTRUMENTORS.items() for client in clients),
        *(("litellm", client) for client in ("openai", "anthropic", "gemini")),
        ("the SDK's own", "anthropic"),
    ],
)
def test_a_real_instrumentations_span_is_priced_right(instrumentation, client):
    python = ROOT / ".tools/openlit/bin/python" if instrumentation == "openlit" else sys.executable
    with one_reply(client) as url:
        argv = [python, instrumented_call.__file__, instrumentation, client, url]
        done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # This one leaves `global.` out of the model's name, which makes it a dearer, regional model.
    premium = 1.1 if (instrumentation, client) == ("openllmetry", "bedrock") else 1
    counted = json.loads(done.stdout.splitlines()[-1])
    assert counted["spend_usd"] == pytest.approx(billed() * premium)


@pytest.mark.parametrize("client", ["gemini", "bedrock"])
def test_record_takes_the_sdks_response(client):
    # A Converse response does not name its model.
    model = "global.anthropic.claude-sonnet-4-6" if client == "bedrock" else None
    with one_reply(client) as url, Run("test") as run, run.iteration() as iteration:
        iteration.record(call(client, url), model=model)
    assert run.result.spend_usd == pytest.approx(billed())


@pytest.mark.parametrize("client", ["openai", "anthropic"])
def test_record_takes_a_langchain_message(client):
    from langchain.chat_models import init_chat_model

    with one_reply(client) as url, Run("test") as run, run.iteration() as iteration:
        name, base = ("gpt-5.5", f"{url}/v1") if client == "openai" else ("claude-sonnet-4-6", url)
        iteration.record(init_chat_model(name, base_url=base, api_key="dummy").invoke(ASK))
    assert run.result.spend_usd == pytest.approx(billed())
