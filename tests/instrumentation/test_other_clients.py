"""`instrument_http()` on urllib3, requests and aiohttp, and on pools of workers."""

import asyncio
import gzip
import io
import json
import multiprocessing
import sys
import threading
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from multiprocessing.pool import ThreadPool
from pathlib import Path

import aiohttp
import httpx
import pytest
import requests
import urllib3
from aiohttp import test_utils, web

from fullsend_otel import Run, instrument_http

from support import mock_model_server as mock
from support import spans, wait_for
from support.gate import stream
from support.model_api import ASK, STREAM, TEN_CENTS, billed, model_api, server_log

pytestmark = pytest.mark.proxy


@pytest.fixture(autouse=True)
def hooked():
    with instrument_http():
        yield


@pytest.fixture
def url():
    with model_api([{**TEN_CENTS, "final_delay": 0}], sized=True) as origin:
        yield f"{origin}/v1/messages"


def by_requests(url, body, headers=None):
    with requests.post(url, json=body, headers=headers, stream=True) as response:
        return response.status_code, b"".join(response.iter_content(None))


def by_urllib3_from_a_file(url, body, headers=None):
    file = io.BytesIO(json.dumps(body).encode())
    response = urllib3.PoolManager().request("POST", url, body=file, headers=headers)
    return response.status, response.data


def by_aiohttp(url, body, headers=None):
    async def post():
        async with (
            aiohttp.ClientSession() as session,
            session.post(url, json=body, headers=headers) as response,
        ):
            return response.status, b"".join([line async for line in response.content])

    return asyncio.run(post())


CLIENTS = [by_requests, by_urllib3_from_a_file, by_aiohttp]


def assert_capped(result):
    assert 0.4 < billed() <= 0.5
    assert result.spend_usd == pytest.approx(billed())
    assert (result.stop_reason, result.cost_source) == ("max_cost_usd", "estimated")


@pytest.mark.parametrize("body", [ASK, STREAM], ids=["whole", "stream"])
@pytest.mark.parametrize("post", CLIENTS)
def test_ten_calls_are_held_to_the_cap(url, post, body):
    with Run(max_cost_usd=0.5) as run, run.iteration() as iteration:
        replies = [post(url, body) for _ in range(10)]
        iteration.succeed()
    assert_capped(run.result)
    assert [status for status, _ in replies] == [200] * 5 + [402] * 5
    assert b'"Hi"' in replies[0][1] and b"did not send" in replies[-1][1]
    assert len(spans(name="chat")) == 5


@pytest.mark.parametrize("post", CLIENTS)
def test_a_signed_request_is_sent_as_it_came_or_not_at_all(url, post):
    with Run(max_cost_usd=0.5) as run, run.iteration():
        for _ in range(10):
            post(url, ASK, {"Authorization": "AWS4-HMAC-SHA256 Signature=1"})
    assert {entry["limit"] for entry in server_log()} == {8000}
    assert run.result.spend_usd == pytest.approx(billed())
    assert run.result.outcome == "degraded"


@pytest.mark.parametrize("post", CLIENTS)
def test_the_usage_that_we_asked_for_is_not_passed_on(url, post):
    with Run(max_cost_usd=5) as run, run.iteration():
        _, reply = post(url.replace("messages", "chat/completions"), STREAM | {"model": "gpt-5.5"})
    assert b"[DONE]" in reply and b'"choices": []' not in reply
    assert run.result.spend_usd == pytest.approx(billed())


def test_a_stream_that_we_decompress_for_aiohttp_is_not_marked_as_compressed():
    async def serve(request):
        body = gzip.compress(b"".join(stream(mock.chat, "gpt-5.5", output=100)))
        return web.Response(body=body, headers={"content-encoding": "gzip"})

    async def post():
        app = web.Application()
        app.router.add_post("/v1/chat/completions", serve)
        async with (
            test_utils.TestServer(app) as server,
            aiohttp.ClientSession(auto_decompress=False) as session,
        ):
            url = server.make_url("/v1/chat/completions")
            response = await session.post(url, json=STREAM | {"model": "gpt-5.5"})
            return response.headers, await response.read()

    with Run(max_cost_usd=5) as run, run.iteration():
        headers, body = asyncio.run(post())
    assert b"[DONE]" in body
    assert "Content-Encoding" not in headers
    assert "Content-Length" not in headers
    assert run.result.spend_usd == pytest.approx(0.003)


@pytest.mark.parametrize("post", CLIENTS)
def test_a_closed_port_costs_nothing(post):
    errors = OSError, urllib3.exceptions.MaxRetryError
    with Run(max_cost_usd=1) as run, run.iteration(), pytest.raises(errors):
        post("http://127.0.0.1:9/v1/messages", ASK)
    assert (run.result.unconfirmed_usd, run.result.cost_source) == (0, "reported")


def test_each_of_urllib3s_own_retries_has_its_own_hold():
    steps = [{"side": True, "status": 529}, {**TEN_CENTS, "repeat": False, "delay": 1}, TEN_CENTS]
    retries = urllib3.Retry(3, allowed_methods=None, status_forcelist=[529])
    with model_api(steps, sized=True) as origin, Run(max_cost_usd=1) as run, run.iteration():
        pool = urllib3.PoolManager(retries=retries, timeout=0.5)
        assert pool.request("POST", f"{origin}/v1/messages", body=json.dumps(ASK)).status == 200
        wait_for(lambda: run.result.spend_usd > 0.15)  # The try that timed out is read on.
    assert run.result.spend_usd == pytest.approx(0.2, abs=0.001)
    assert run.result.unconfirmed_usd == 0


def test_a_stream_that_is_left_gives_up_its_hold():
    async def leave(url):
        async with aiohttp.ClientSession() as session:
            async with session.post(url, json=STREAM) as response:
                await response.content.readline()
            async with session.post(url, json=STREAM) as response:
                return response.status

    with (
        model_api([{**TEN_CENTS, "cut": "hang"}], sized=True) as origin,
        Run(max_cost_usd=0.3) as run,
        run.iteration(),
    ):
        with requests.post(f"{origin}/v1/messages", json=STREAM, stream=True) as response:
            next(response.iter_content(64))
        assert asyncio.run(leave(f"{origin}/v1/messages")) == 200
    assert 0.15 < run.result.unconfirmed_usd <= 0.3


def test_the_refusal_that_requests_or_aiohttp_raises_ends_the_run(url):
    async def post():
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await session.post(url, json=ASK)

    for ask in (
        lambda: requests.post(url, json=ASK).raise_for_status(),
        lambda: asyncio.run(post()),
    ):
        with Run(max_cost_usd=0.001) as run, run.iteration():
            ask()
            Path("went-on").touch()
        assert run.result.outcome == "degraded"
    assert not Path("went-on").exists()


POOLS = {
    "threads": lambda: ThreadPoolExecutor(2),
    "multiprocessing's threads": lambda: ThreadPool(2),
    "spawn": lambda: ProcessPoolExecutor(2, multiprocessing.get_context("spawn")),
    "forkserver": lambda: multiprocessing.get_context("forkserver").Pool(2),
    "fork": lambda: multiprocessing.get_context("fork").Pool(2),
}


@pytest.mark.parametrize("kind", POOLS)
def test_a_pool_from_before_the_run_is_counted_and_capped(url, kind):
    with POOLS[kind]() as pool:
        list(pool.map(abs, [1, 2]))
        with Run(max_cost_usd=0.5) as run, run.iteration():
            list(pool.map(partial(requests.post, json=ASK), [url] * 10))
    assert_capped(run.result)


@pytest.mark.parametrize("kind", ["spawn", "forkserver", "fork"])
def test_a_pool_serves_one_run_after_another(url, kind):
    with POOLS[kind]() as pool:
        for _ in range(3):
            with Run(max_cost_usd=5) as run, run.iteration():
                list(pool.map(partial(requests.post, json=ASK), [url] * 4))
            assert run.result.spend_usd == pytest.approx(0.4, abs=0.01)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")
def test_a_pool_of_interpreters_works_and_a_run_warns_that_it_is_not_counted(caplog):
    from concurrent.futures import InterpreterPoolExecutor

    with InterpreterPoolExecutor(1) as pool:
        assert pool.submit(pow, 2, 3).result() == 8
        with Run(max_cost_usd=5):
            assert pool.submit(pow, 2, 3).result() == 8
    assert "InterpreterPoolExecutor are not counted" in caplog.text


def upload_by_aiohttp(url, file, headers):
    async def post():
        async with aiohttp.ClientSession() as session:
            await session.post(url, data=file, headers=headers)

    asyncio.run(post())


@pytest.mark.parametrize(
    "upload",
    [
        lambda url, file, headers: requests.post(url, data=file, headers=headers),
        lambda url, file, headers: httpx.post(url, content=file, headers=headers),
        upload_by_aiohttp,
    ],
    ids=["requests", "httpx", "aiohttp"],
)
@pytest.mark.parametrize(
    ("path", "headers"),
    [("/models/7/weights", {}), ("/messages", {}), ("/messages", {"content-type": "video/mp4"})],
)
def test_an_upload_is_not_read_into_memory(upload, path, headers):
    class Sink(BaseHTTPRequestHandler):
        def do_POST(self):
            for _ in range(512):
                self.rfile.read(2**16)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")

    with HTTPServer(("127.0.0.1", 0), Sink) as server, open("upload", "w+b") as file:
        threading.Thread(target=server.handle_request).start()
        file.truncate(512 * 2**16)
        with Run(max_cost_usd=1) as run, run.iteration():
            tracemalloc.start()
            upload(f"http://127.0.0.1:{server.server_port}{path}", file, headers)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    assert peak < 16 * 2**20


def test_a_spawned_process_is_counted(url):
    with Run(max_cost_usd=0.5) as run, run.iteration():
        spawn = multiprocessing.get_context("spawn")
        process = spawn.Process(target=requests.post, args=[url], kwargs={"json": ASK})
        process.start()
        process.join()
    assert run.result.spend_usd == pytest.approx(billed()) != 0


def test_a_thread_that_is_started_through_its_class_is_counted(url):
    with Run(max_cost_usd=0.5) as run, run.iteration():
        thread = threading.Thread(target=requests.post, args=[url], kwargs={"json": ASK})
        threading.Thread.start(thread)
        thread.join()
    assert run.result.spend_usd == pytest.approx(billed()) != 0
