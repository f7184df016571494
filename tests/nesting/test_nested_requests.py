"""The requests of inner runs and forked workers are held to the outer run's cap."""

import json
import multiprocessing
import os
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from fullsend_otel import Run, instrument_http

from support import (
    COMMAND,
    cli,
    faulty_api,
    metrics,
    python,
    spans,
    wait_for,
)
from support.budgets import define, has
from support.faulty_api import PRICES, ask
from support.nesting import by_name, program

pytestmark = [
    pytest.mark.proxy,
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def api():
    with faulty_api.faulty_api() as server:
        yield server


GREEDY = {"max_tokens": 30_000, "tokens": 10_000, "delay": 0.02}


def test_forked_workers_are_refused_at_the_cap(api):
    def work():
        with httpx.Client(trust_env=False) as client:
            while ask(client, api.url, **GREEDY) == 200:
                pass

    with (
        instrument_http(),
        Run(max_cost_usd=1, hard_cap=True, prices=PRICES) as run,
        run.iteration(),
    ):
        workers = [FORK.Process(target=work) for _ in range(3)]
        for step in ("start", "join"):
            for worker in workers:
                getattr(worker, step)()
    assert 0.99 < api.served() <= 1 and run.result.stop_reason == "max_cost_usd"
    assert run.result.spend_usd == pytest.approx(api.served())
    assert len(spans(name="chat")) == len(api.limits)


def inner_client(way, api, *plans):
    return [COMMAND[0], "-P", faulty_api.__file__, way, api.url, "{}", json.dumps([plans])]


@pytest.mark.parametrize("way", ["hook", "proxy"])
def test_inner_processes_side_by_side_share_the_outer_cap(api, way):
    inner = shlex.join(inner_client(way, api, *[GREEDY] * 9))
    flags = "--name", "outer", "--hard-cap", "--max-cost-usd", 1
    done = cli("run", *flags, "--", "sh", "-c", f"{inner} & {inner} & wait")
    assert 0.99 < api.served() <= 1 and done.returncode == 124
    assert by_name()["outer"]["spend_usd"] == pytest.approx(api.served())


def test_the_requests_of_an_inner_process_that_is_killed_stay_unconfirmed(api):
    with Run("outer") as outer, outer.iteration() as iteration:
        argv = inner_client("hook", api, GREEDY | {"server": "waits"})
        with subprocess.Popen(argv, env=os.environ | iteration.env) as process:
            wait_for(lambda: api.limits)
            process.kill()
    assert outer.result.unconfirmed_usd == pytest.approx(0.3, abs=0.001)


@pytest.mark.parametrize("counting", ["record(reply)", "record(**tokens)", "hook"])
def test_a_proxied_run_counts_once_what_it_saw_of_an_inner_run_and_adds_the_rest(api, counting):
    Path("prices.yaml").write_text(json.dumps(PRICES))
    body = f"""
            import httpx, fullsend_otel
            if {counting == "hook"}: fullsend_otel.instrument_http()
            for _ in range(2):
                reply = httpx.post({api.url!r}, **{faulty_api.request_for(GREEDY)}).json()
                tokens = dict(zip(["input_tokens", "output_tokens"], reply["usage"].values()))
                tokens["model"] = "m"
                {"pass" if counting == "hook" else f"iteration.{counting}"}
            iteration.record(cost_usd=0.1, model="other", input_tokens=5)
    """
    flags = "--name", "outer", "--proxy", "--proxy-host", api.url, "--prices", "prices.yaml"
    agent = program(body.strip(), "prices='prices.yaml'")
    done = cli("run", *flags, "--max-cost-usd", 0.45, "--", *agent)
    assert done.returncode == 0 and len(api.limits) == 2, done.stderr
    assert by_name()["outer"]["spend_usd"] == pytest.approx(api.served() + 0.1)
    assert "no model request" not in done.stderr


def test_a_request_that_breaks_behind_the_outer_proxy_is_no_known_nothing(api):
    url = api.url.replace("127.0.0.1", "model.test")
    plans = [[{"max_tokens": 10_000, "tokens": 10_000, "server": "drops"}] * 9]
    argv = [COMMAND[0], "-P", faulty_api.__file__, "proxy", url, "{}", json.dumps(plans)]
    with (
        Run("outer", max_cost_usd=0.5, prices=PRICES, proxy=True, proxy_hosts=[url]) as outer,
        outer.iteration() as iteration,
    ):
        subprocess.run(argv, env=os.environ | iteration.env, check=True)
    assert 0.49 < api.served() <= outer.result.unconfirmed_usd <= 0.5


def test_an_inner_process_does_not_wait_for_a_stream_that_waits_for_it(api):
    plan = {"stream": True, "max_tokens": 100_000}
    with (
        instrument_http(),
        Run(max_cost_usd=1, hard_cap=True, prices=PRICES) as outer,
        outer.iteration() as iteration,
        httpx.Client(trust_env=False) as client,
        client.stream("POST", api.url, **faulty_api.request_for(plan)),
    ):
        env = os.environ | iteration.env
        subprocess.run(inner_client("hook", api, {}), env=env, check=True, timeout=30)
    assert len(api.limits) == 2 and outer.result.spend_usd == pytest.approx(api.served())


def test_requests_wait_for_an_outer_run_that_is_paused(api):
    agent = python(f"""
        import httpx, threading, fullsend_otel
        from fullsend_otel._nesting import ipc
        ipc.ANSWER_SECONDS = 0.2
        fullsend_otel.instrument_http()
        with fullsend_otel.Run(prices={PRICES!r}, output_dir=False) as run, run.iteration():
            os.kill(os.getppid(), signal.SIGSTOP)
            threading.Timer(2, os.kill, (os.getppid(), signal.SIGCONT)).start()
            for _ in range(20):
                httpx.post({api.url!r}, **{faulty_api.request_for(GREEDY)}).raise_for_status()
    """)
    assert cli("run", "--max-cost-usd", 1, "--no-proxy", "--", *agent).returncode == 124
    assert 0.99 < api.served() <= 1
    assert metrics()["spend_usd"] == pytest.approx(api.served())


@contextmanager
def request_that_outlives(api, **outer_arguments):
    """An inner process sends it inside a run, and gets its reply inside this block."""
    with Run("outer", prices=PRICES, **outer_arguments) as outer, outer.iteration() as iteration:
        argv = inner_client("hook", api, GREEDY | {"delay": 2})
        process = subprocess.Popen(argv, env=os.environ | iteration.env)
        wait_for(lambda: api.limits)
    assert outer.result.unconfirmed_usd > 0.29
    with process:
        yield


def test_a_request_that_outlives_the_outer_run_is_booked_once(api):
    define("{name: all, max_cost_usd: 10}")
    with request_that_outlives(api, max_cost_usd=2, budgets="budgets.yaml"):
        pass
    assert has(spent_usd=pytest.approx(api.served()), kept_usd=0, reserved_usd=0)


def test_a_request_that_outlives_its_parent_counts_once_in_the_run_around_that(api):
    with Run("top", max_cost_usd=2) as top, top.iteration(), request_that_outlives(api):
        pass
    assert top.result.spend_usd == pytest.approx(api.served())
    assert top.result.unconfirmed_usd == 0
