"""Model traffic that the HTTP hook cannot count makes the run's cost a lower bound."""

import asyncio
import http.client
import json
import queue
import threading
import urllib.request
from contextlib import contextmanager

import aiohttp
import pytest
import requests
import websocket
from websockets.asyncio.client import connect as connect_async
from websockets.sync.client import connect
from websockets.sync.server import serve

from fullsend_otel import Run, instrument_http

from support.model_api import ASK, TEN_CENTS, model_api

pytestmark = pytest.mark.proxy


@contextmanager
def hooked():
    with instrument_http(), Run(max_cost_usd=1) as run, run.iteration() as iteration:
        iteration.record(cost_usd=0.01)
        yield run


@pytest.fixture
def socket_url():
    with serve(lambda connection: None, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


def by_websockets(url):
    with connect(url):
        pass


async def by_async_websockets(url):
    async with connect_async(url):
        pass


async def by_aiohttp(url):
    async with aiohttp.ClientSession() as session, session.ws_connect(url):
        pass


def by_websocket_client(url):
    websocket.create_connection(url).close()


@pytest.mark.parametrize(("path", "source"), [("/v1/realtime", "unknown"), ("/chat", "reported")])
@pytest.mark.parametrize(
    "open_socket", [by_websockets, by_async_websockets, by_aiohttp, by_websocket_client]
)
def test_a_websocket_to_a_model(socket_url, open_socket, path, source, caplog):
    with hooked() as run:
        if opening := open_socket(socket_url + path):
            asyncio.run(opening)
    assert run.result.cost_source == source
    assert ("a websocket to 127.0.0.1 is not counted" in caplog.text) == (source == "unknown")


@pytest.mark.parametrize(
    ("path", "source"), [("/v1/messages", "unknown"), ("/v1/messages/count_tokens", "reported")]
)
def test_a_request_through_urllib(path, source):
    with model_api([TEN_CENTS], sized=True) as url, hooked() as run:
        urllib.request.urlopen(url + path, json.dumps(ASK).encode()).close()
    assert run.result.cost_source == source


def test_a_request_through_urllib3_is_no_such_request():
    with model_api([TEN_CENTS], sized=True) as url, hooked() as run:
        requests.post(f"{url}/v1/messages", json=ASK)
    assert run.result.cost_source == "estimated"


def test_a_request_from_a_thread_that_was_started_before_the_run():
    jobs = queue.Queue()
    worker = threading.Thread(target=lambda: requests.post(jobs.get(), json=ASK))
    worker.start()
    with model_api([TEN_CENTS], sized=True) as url, hooked() as run:
        jobs.put(f"{url}/v1/messages")
        worker.join()
    assert (run.result.spend_usd, run.result.cost_source) == (0.01, "unknown")


def test_a_request_that_http_client_sends_step_by_step():
    body = json.dumps(ASK).encode()
    with model_api([TEN_CENTS], sized=True) as url, hooked() as run:
        connection = http.client.HTTPConnection(url.removeprefix("http://"))
        connection.putrequest("POST", "/v1/messages")
        connection.putheader("content-length", len(body))
        connection.endheaders(body)
        assert connection.getresponse().status == 200
    assert run.result.cost_source == "unknown"
