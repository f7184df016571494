"""The proxy in front of llama.cpp's server: a real tokenizer, and counters that are not ours."""

import os
import re
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from fullsend_otel import Run

from support import metrics, wait_for

# A dollar is 1,000 tokens of input or 100 of output, so that a slow model soon reaches a cap.
PRICES = {"smol": {"input": 1000, "output": 10_000, "cache_read": 100}}
APIS = {
    "/v1/chat/completions": ("messages", "max_tokens"),
    "/v1/responses": ("input", "max_output_tokens"),
    "/v1/messages": ("messages", "max_tokens"),
}
# Spaced digits are a token for each byte, which is the most that the gate allows for.
PROMPT = "Go on counting, in words and in 数字: " + " ".join(map(str, range(20)))

each_api = pytest.mark.parametrize("path", APIS)
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--alias smol --host 127.0.0.1 --port {port} --offline --no-ui -t 1 -np 1 --metrics"
    argv = [os.environ["LLAMA"], "-m", os.environ["MODEL"], *flags.split(), "-c", "2048"]
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success

    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(is_ready)
            yield url
        finally:
            process.terminate()


def counters(url):
    """The tokens that it has read, other than from its cache, and those that it has written."""
    text = httpx.get(f"{url}/metrics").text
    names = "prompt_tokens_total", "tokens_predicted_total"
    return [int(re.search(rf"^llamacpp:{name} (\d+)", text, re.M)[1]) for name in names]


@contextmanager
def metered(url, path, stream, **limits):
    """Gives the run and a function that asks, and then compares the run with the counters."""
    prompt_key, limit_key = APIS[path]
    messages, before = [], counters(url)

    def ask(limit):
        messages.append({"role": "user", "content": PROMPT})
        body = {"model": "smol", prompt_key: messages, limit_key: limit, "stream": stream}
        # The Messages API drops `ignore_eos`, so there a reply may also end by itself.
        return client.post(url + path, json=body | {"ignore_eos": True}).status_code

    with (
        Run("test", proxy=True, proxy_hosts=[url], prices=PRICES, **limits) as run,
        run.iteration() as iteration,
        httpx.Client(proxy=iteration.env["HTTP_PROXY"], timeout=170) as client,
    ):
        yield run, ask
    served = [after - earlier for after, earlier in zip(counters(url), before, strict=True)]
    counted = metrics()["token_usage"]
    assert [counted["input"] + counted["cache_creation"], counted["output"]] == served
    assert run.result.cost_source == "estimated"


@each_api
@whole_and_streamed
def test_our_count_equals_the_servers(server, path, stream):
    with metered(server, path, stream) as (run, ask):
        assert [ask(16), ask(16)] == [200, 200]
    assert run.result.spend_usd > 0


@each_api
@whole_and_streamed
def test_the_cap_holds(server, path, stream):
    with metered(server, path, stream, max_cost_usd=3.5) as (run, ask):
        statuses = [ask(1000)]
        while statuses[-1] == 200:
            statuses.append(ask(1000))
    print(f"${run.result.spend_usd:.2f} of $3.50 in {len(statuses) - 1} requests")
    assert statuses[0] == 200
    assert run.result.stop_reason == "max_cost_usd"
    assert run.result.spend_usd <= 3.5
