"""The proxy beside LiteLLM's, and the HTTP hook. Run it through tests/support/offline.sh.

Arguments choose benchmarks.
"""

import itertools
import json
import logging
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from fullsend_otel import Run, instrument_http

from measure import COMMAND, interleaved, row
from support import ROOT
from support.agents import SONNET, command, tool_call, wrap
from support.model_api import billed, model_api

KEY = "sk-dummy"


@contextmanager
def running(*argv, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with psutil.Popen([*map(str, argv)], text=True, **pipes | options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def model_server():
    """A process of its own, so that its work does not slow the client."""
    step = {"side": True, "repeat": True, "text": "Hi", "final_delay": 0}
    Path("steps.json").write_text(json.dumps([{**step, "usage": {"input": 10**5, "output": 9}}]))
    server = ROOT / "tests/support/mock_model_server.py"
    with running(sys.executable, server, "steps.json", "log.jsonl") as process:
        yield f"http://127.0.0.1:{process.stdout.readline().strip()}"


@contextmanager
def our_proxy(upstream):
    flags = ["--proxy", "--proxy-host", upstream, "--max-cost-usd", 10**6]
    agent = ["sh", "-c", "echo $HTTP_PROXY; exec sleep 3600"]
    with running(COMMAND, "run", *flags, "--", *agent) as process:
        yield process, process.stdout.readline().strip()


@contextmanager
def litellm_proxy(upstream, budget_usd):
    model = {"model": f"anthropic/{SONNET}", "api_base": upstream, "api_key": "dummy"}
    budget = {"anthropic": {"budget_limit": budget_usd, "time_period": "1d"}}
    config = {
        "model_list": [{"model_name": SONNET, "litellm_params": model}],
        "router_settings": {"provider_budget_config": budget},
        "general_settings": {"master_key": KEY},
    }
    Path("litellm.yaml").write_text(json.dumps(config))
    local = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
    flags = ["--config", "litellm.yaml", "--host", "127.0.0.1", "--port", 4000]
    program = ROOT / ".tools/litellm/bin/litellm"
    options = {"env": os.environ | local, "stdout": subprocess.DEVNULL}
    with running(program, *flags, "--telemetry", "False", **options) as process:
        while process.poll() is None:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", 4000)):
                break
            time.sleep(0.02)
        yield process, "http://127.0.0.1:4000"


def conversation(kilobytes):
    """Request bodies of this size. As in an agent's loop, each ends with a new message."""
    code = Path(json.decoder.__file__).read_text()[:1850]
    roles = itertools.cycle(["user", "assistant"])
    history = [{"role": next(roles), "content": f"{n} {code}"} for n in range(kilobytes // 4 * 2)]
    for number in itertools.count():
        messages = [*history, {"role": "user", "content": f"Go on, {number}"}]
        ask = {"model": SONNET, "max_tokens": 32_000, "stream": True, "messages": messages}
        yield json.dumps(ask).encode()


def seconds_to_first_byte(client, url, body):
    headers = {"x-api-key": KEY, "content-type": "application/json"}
    started = time.perf_counter()
    with client.stream("POST", f"{url}/v1/messages", content=body, headers=headers) as response:
        chunks = response.raise_for_status().iter_raw()
        next(chunks)
        seconds = time.perf_counter() - started
        list(chunks)
    return seconds


def megabytes(process):
    return sum(each.memory_info().rss for each in (process, *process.children())) / 1e6


def proxy():
    with model_server() as upstream:
        starts = {"ours": [], "litellm": []}
        for _ in range(4):
            servers = our_proxy(upstream), litellm_proxy(upstream, 10**6)
            for name, server in zip(starts, servers, strict=True):
                started = time.perf_counter()
                with server:
                    starts[name].append(time.perf_counter() - started)
        with our_proxy(upstream) as (ours, via), litellm_proxy(upstream, 10**6) as (theirs, url):
            routes = {
                "direct": (httpx.Client(timeout=60), upstream),
                "ours": (httpx.Client(timeout=60, proxy=via), upstream),
                "litellm": (httpx.Client(timeout=60), url),
            }
            times = {name: [] for name in routes}
            for body in itertools.islice(conversation(380), 61):
                for name, route in routes.items():
                    times[name].append(seconds_to_first_byte(*route, body))
                    time.sleep(0.1)  # LiteLLM does its accounts after the reply
            memory = megabytes(ours), megabytes(theirs)
    direct, *proxied = (statistics.median(taken[1:]) for taken in times.values())
    added = [seconds - direct for seconds in proxied]
    row(f"added to the first byte, {len(body) // 1000} kB / LiteLLM", *added, 0.2)
    row("  start-up", *(statistics.median(taken[1:]) for taken in starts.values()), 0.1)
    print(f"  memory: {memory[0]:.0f} MB and {memory[1]:.0f} MB, {memory[0] / memory[1]:.2f}x")


def http_hook():
    def ask():
        client.post(f"{url}/v1/messages", content=body).raise_for_status()

    def hooked():
        with instrument_http():
            ask()

    limits = {"max_cost_usd": 10**6, "hard_cap": True}
    with model_server() as url, httpx.Client() as client, Run(**limits) as run, run.iteration():
        for kilobytes in (4, 380):
            body = next(conversation(kilobytes))
            times = interleaved(200, hooked=hooked, plain=ask)
            row(f"a request of {len(body) // 1000} kB with the hook / without", *times.values())


def caps():
    """What Claude Code spends of $1 with four subagents whose replies fill their limit."""
    task = {"description": "Look", "prompt": "Look around", "subagent_type": "general-purpose"}
    subagents = [{"name": "Agent", "input": {**task, "run_in_background": False}}] * 4
    greedy = {"usage": {"output": 30_000}, "miss": True, "tools": [tool_call("claude", "{n}")]}
    steps = [{"usage": {"output": 300}, "tools": subagents}, {**greedy, "repeat": True, "delay": 1}]
    claude = [*command("claude"), "--allowedTools", "Agent"]

    def spent(name, *flags, own_cap=(), gateway=False):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            with model_api(steps, sized=True) as url:
                if gateway:
                    with litellm_proxy(url, 1) as (_, url):
                        env = {"ANTHROPIC_API_KEY": KEY, "CLAUDE_CODE_MAX_RETRIES": "0"}
                        wrap("claude", url, "--", *claude, env=env)
                else:
                    wrap("claude", url, *flags, "--", *claude, *own_cap)
                time.sleep(2)  # the server logs the requests that were still in flight
            print(f"spent of a $1 cap, {name}: ${billed():.3f}", flush=True)

    spent("Claude Code's --max-budget-usd", own_cap=["--max-budget-usd", 1])
    spent("LiteLLM's provider budget", gateway=True)
    spent("--hard-cap", "--max-cost-usd", 1, "--hard-cap")
    spent("--proxy", "--max-cost-usd", 1, "--proxy")


if __name__ == "__main__":
    logging.disable()
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run it with make bench"
    for benchmark in (proxy, http_hook, caps):
        if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
                benchmark()
