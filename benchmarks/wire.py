"""The proxy beside its peers, and the HTTP hook. Run it through tests/support/offline.sh.

Arguments choose benchmarks.
"""

import contextvars
import itertools
import json
import logging
import operator
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager, nullcontext, suppress
from pathlib import Path

import httpx
import psutil

from fullsend_otel import Run, instrument_http

from measure import COMMAND, interleaved, row
from support import ROOT
from support.agents import SONNET, tool_call, wrap
from support.model_api import OWN_HOSTS, billed, model_api

KEY = "sk-dummy"
# LiteLLM has no price for Claude Code's default model. This one costs the same.
OPUS = "claude-opus-5-5"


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
    flags = ["--proxy-host", upstream, "--max-cost-usd", 10**6]
    agent = ["sh", "-c", "echo $HTTP_PROXY; exec sleep 3600"]
    with running(COMMAND, "run", *flags, "--", *agent) as process:
        yield process, process.stdout.readline().strip()


@contextmanager
def listening(port, *argv, **options):
    with running(*argv, stdout=subprocess.DEVNULL, **options) as process:
        while process.poll() is None:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.02)
        yield process, f"http://127.0.0.1:{port}"


def litellm_proxy(upstream, budget_usd, fail_closed=False, model=SONNET):
    """A key's budget with reservation, on counters in memory."""
    route = {"model": f"anthropic/{model}", "api_base": upstream, "api_key": "dummy"}
    settings = {
        "master_key": KEY,
        "custom_auth": "litellm_key_auth.auth",
        "custom_auth_run_common_checks": True,
        "fail_closed_budget_enforcement": fail_closed,
    }
    models = [{"model_name": model, "litellm_params": route}]
    Path("litellm.yaml").write_text(
        json.dumps({"model_list": models, "general_settings": settings})
    )
    shutil.copy(Path(__file__).with_name("litellm_key_auth.py"), ".")
    lists = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS POLICY_TEMPLATES"
    env = os.environ | {f"LITELLM_LOCAL_{name}": "True" for name in lists.split()}
    env |= {"LITELLM_TELEMETRY_DISABLED": "true", "BUDGET": str(budget_usd)}
    flags = ["--config", "litellm.yaml", "--host", "127.0.0.1", "--port", 4000]
    return listening(4000, ROOT / ".tools/litellm/bin/litellm", *flags, env=env)


@contextmanager
def tensorzero(upstream):
    """The Rust gateway in TensorZero's package. It reads each body, as we must."""
    Path("tensorzero.toml").write_text(f"""
        [gateway]
        observability.enabled = false
        disable_pseudonymous_usage_analytics = true
        [models.{SONNET}]
        routing = ["mock"]
        [models.{SONNET}.providers.mock]
        type = "openai"
        model_name = "{SONNET}"
        api_base = "{upstream}/v1/"
        api_key_location = "none"
    """)
    start = """if True:
        import signal, tensorzero
        urls = dict.fromkeys(["clickhouse_url", "postgres_url", "valkey_url"])
        gateway = tensorzero._start_http_gateway(
            config_file="tensorzero.toml", async_setup=False, **urls
        )
        print("at", gateway.base_url, flush=True)
        signal.pause()
    """
    env = os.environ | {"TENSORZERO_DISABLE_PSEUDONYMOUS_USAGE_ANALYTICS": "1", "RUST_LOG": "error"}
    with running(ROOT / ".tools/tensorzero/bin/python", "-c", start, env=env) as process:
        yield next(line for line in process.stdout if line.startswith("at ")).split()[1]


def conversation(kilobytes, grows=False):
    """Request bodies of this size. As in an agent's loop, each ends with a new message.

    One that `grows` starts at this size, and keeps 4 kB more each time.
    """
    code = Path(json.decoder.__file__).read_text()[:1850]
    roles = itertools.cycle(["user", "assistant"])
    turns = ({"role": next(roles), "content": f"{n} {code}"} for n in itertools.count())
    history = list(itertools.islice(turns, kilobytes // 4 * 2))
    for number in itertools.count():
        messages = [*history, {"role": "user", "content": f"Go on, {number}"}]
        ask = {"model": SONNET, "max_tokens": 32_000, "stream": True, "messages": messages}
        yield json.dumps(ask).encode()
        if grows:
            history += itertools.islice(turns, 2)


def seconds_to_first_byte(client, url, body):
    headers = {"x-api-key": KEY, "content-type": "application/json"}
    if "/openai/" in url:  # TensorZero's way to name a model
        body = body.replace(b'"model": "', b'"model": "tensorzero::model_name::', 1)
    started = time.perf_counter()
    with client.stream("POST", url, content=body, headers=headers) as response:
        chunks = response.raise_for_status().iter_raw()
        next(chunks)
        seconds = time.perf_counter() - started
        list(chunks)
    return seconds


def megabytes(process):
    return sum(each.memory_info().rss for each in (process, *process.children())) / 1e6


def added_to_first_byte(url, via, other_url, bodies, pause):
    """The seconds that our proxy and the other one add to a request, by the median."""
    routes = [(None, url), (via, url), (None, other_url)]
    clients = {(httpx.Client(timeout=60, proxy=proxy), url): [] for proxy, url in routes}
    for body in itertools.islice(bodies, 101):
        for route, times in clients.items():
            times.append(seconds_to_first_byte(*route, body))
            time.sleep(pause)  # A proxy may do its accounts after the reply.
    direct, *proxied = (times[1:] for times in clients.values())
    return [statistics.median(map(operator.sub, times, direct)) for times in proxied]


def first_byte():
    jobs = {
        "380 kB": conversation(380),
        "4 kB": conversation(4),
        "growing to 400 kB": conversation(0, grows=True),
    }
    with (
        model_server() as upstream,
        our_proxy(upstream) as (_, via),
        tensorzero(upstream) as theirs,
    ):
        urls = f"{upstream}/v1/chat/completions", via, f"{theirs.rstrip('/')}/chat/completions"
        for name, bodies in jobs.items():
            added = added_to_first_byte(*urls, bodies, pause=0.02)
            row(f"added to the first byte / TensorZero, {name}", *added, 0.5)


def idle():
    with model_server() as upstream, our_proxy(upstream) as (ours, _):
        time.sleep(3)
        processes = [ours, *ours.children()]
        before = sum(sum(each.cpu_times()[:2]) for each in processes)
        time.sleep(30)
        share = (sum(sum(each.cpu_times()[:2]) for each in processes) - before) / 30
    verdict = "met" if share < 0.005 else "MISSED"
    print(f"of a core while the agent sleeps: {share:.2%}  target 0.5%: {verdict}", flush=True)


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
            urls = f"{upstream}/v1/messages", via, f"{url}/v1/messages"
            added = added_to_first_byte(*urls, conversation(380), pause=0.1)
            memory = megabytes(ours), megabytes(theirs)
    row("added to the first byte / LiteLLM", *added, 0.2)
    row("  start-up", *(statistics.median(taken[1:]) for taken in starts.values()), 0.1)
    print(f"  memory: {memory[0]:.0f} MB and {memory[1]:.0f} MB, {memory[0] / memory[1]:.2f}x")


def http_hook():
    def ask():
        client.post(f"{url}/v1/messages", content=body).raise_for_status()

    def outside_the_run():
        contextvars.Context().run(ask)

    with (
        model_server() as url,
        httpx.Client() as client,
        instrument_http(),
        Run(max_cost_usd=10**6) as run,
        run.iteration(),
    ):
        for kilobytes in (4, 380):
            body = next(conversation(kilobytes))
            times = interleaved(200, hooked=ask, plain=outside_the_run)
            row(f"a request of {len(body) // 1000} kB in a run / outside it", *times.values())


def caps():
    """What the README's capped example spends of $1, with Claude Code's default model."""
    plain = ["claude", "-p", "Fix the failing tests", "--permission-mode", "acceptEdits"]
    plain += ["--allowedTools", "Bash(pytest:*)"]
    with_json = [*plain, "--output-format", "stream-json", "--verbose"]
    task = {"description": "Look", "prompt": "Look around", "subagent_type": "general-purpose"}
    subagents = [{"name": "Agent", "input": {**task, "run_in_background": False}}] * 4
    start = {"usage": {"output": 300}, "tools": subagents}

    def work(output, **more):
        return {"usage": {"output": output}, "tools": [tool_call("claude", "{n}")], **more}

    jobs = {
        "short replies": [start, work(1000, repeat=True, delay=1)],
        "long replies": [start, work(30_000, repeat=True, delay=1, miss=True)],
        "a long hidden thought": [*[work(3000)] * 10, work(100_000, thinking="", repeat=True)],
    }

    def spent(name, *argv, host=OWN_HOSTS["claude"], **litellm):
        for job, steps in jobs.items():
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                with (
                    model_api(steps, sized=True, tls_host=host) as url,
                    litellm_proxy(url, 1, **litellm) if litellm else nullcontext((0, url)) as first,
                ):
                    env = {"ANTHROPIC_API_KEY": KEY, "CLAUDE_CODE_MAX_RETRIES": "0"}
                    wrap("claude", first[1], *argv, env=env)
                    time.sleep(2)  # the server logs the requests that were still in flight
                print(f"spent of a $1 cap, {name}, {job}: ${billed():.3f}", flush=True)

    cap, uncapped = ("--max-cost-usd", 1), ("--no-proxy", "--", *plain)
    spent("the default", *cap, "--", *plain)
    spent("the default, with JSON output", *cap, "--", *with_json)
    spent("the default, behind a gateway", *cap, "--", *plain, host=None)
    spent("Claude Code's --max-budget-usd", *uncapped, "--max-budget-usd", 1)
    for fail_closed in (False, True):
        name = f"LiteLLM with reservation, fail_closed={fail_closed}"
        litellm = {"fail_closed": fail_closed, "model": OPUS}
        spent(name, *uncapped, "--model", OPUS, host=None, **litellm)


if __name__ == "__main__":
    logging.disable()
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run it with make bench"
    for benchmark in (first_byte, idle, proxy, http_hook, caps):
        if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
                benchmark()
