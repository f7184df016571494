"""`instrument_http()` on the HTTP clients themselves. tests/frameworks has the model SDKs."""

import asyncio
import gc
import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from importlib import import_module
from pathlib import Path

import httpx
import pytest
from opentelemetry.sdk.trace import TracerProvider

from fullsend_otel import Run, UsageSpanProcessor, instrument_http

from support import metrics, root_span, spans, wait_for
from support import mock_model_server as mock
from support.gate import CHAT, stream
from support.model_api import ASK, STREAM, TEN_CENTS, billed, model_api, server_log

pytestmark = pytest.mark.proxy

CAP = {"max_cost_usd": 0.5, "hard_cap": True}


@pytest.fixture(autouse=True)
def hooked():
    with instrument_http() as instrumentation:
        yield instrumentation


@pytest.fixture(params=["httpx", "httpx2"])
def package(request):
    return import_module(request.param)


@pytest.fixture
def url():
    with model_api([{**TEN_CENTS, "final_delay": 0}], sized=True) as origin:
        yield f"{origin}/v1/messages"


def assert_capped(result):
    assert 0.45 < billed() <= 0.5
    assert result.spend_usd == pytest.approx(billed())
    assert result.outcome == "degraded"
    assert result.stop_reason == "max_cost_usd"


@pytest.mark.parametrize("body", [ASK, STREAM], ids=["whole", "stream"])
def test_a_loop_inside_one_iteration_is_held_to_the_cap(package, url, body):
    with Run("test", max_iterations=3, **CAP) as run, package.Client() as client:
        for _ in run:
            while True:
                client.post(url, json=body).raise_for_status()
    assert_capped(run.result)
    assert run.result.iterations == 1
    assert run.result.over_budget
    assert len(spans(name="chat")) == len(server_log())
    assert root_span()["attributes"]["fullsend.metered"]


@pytest.mark.parametrize("body", [ASK, STREAM], ids=["whole", "stream"])
def test_parallel_tasks_share_the_cap(package, url, body):
    async def ask(client):
        while True:
            (await client.post(url, json=body)).raise_for_status()

    async def work():
        async with Run("test", **CAP) as run, run.iteration(), package.AsyncClient() as client:
            await asyncio.gather(*(ask(client) for _ in range(8)), return_exceptions=True)
        return run.result

    assert_capped(asyncio.run(work()))


def test_without_a_hard_cap_requests_are_counted_and_not_changed(url):
    with Run("test", max_cost_usd=0.05, hard_cap=False) as run, run.iteration() as iteration:
        for _ in range(2):
            httpx.post(url, json=ASK).raise_for_status()
        iteration.succeed()
    assert [entry["limit"] for entry in server_log()] == [8000, 8000]
    assert run.result.spend_usd == pytest.approx(billed())
    assert run.result.outcome == "complete"


def test_a_refusal_that_is_swallowed_still_ends_the_run(url):
    with Run("test", max_iterations=3, **CAP) as run:
        for iteration in run:
            statuses = [httpx.post(url, json=ASK).status_code for _ in range(7)]
            iteration.succeed()
    assert statuses[-1] == 402
    assert_capped(run.result)


def test_the_callers_own_exception_still_leaves_the_block(url):
    with pytest.raises(KeyError), Run("test", **CAP) as run, run.iteration():
        httpx.post(url, json=ASK)
        raise KeyError
    assert run.result.stop_reason == "error"


def test_other_requests_and_those_outside_a_run_pass_untouched(url):
    assert httpx.post(url, json=ASK).status_code == 200
    with Run("test", max_cost_usd=1e-6, hard_cap=True) as run, run.iteration():
        assert httpx.get(url).status_code == 404
        assert httpx.post(url.replace("messages", "other"), json={"model": "T"}).status_code == 404
        assert httpx.post(url, json={"to": "a colleague"}).status_code == 200
    assert run.result.spend_usd == 0
    assert json.loads(Path("request_1.json").read_text()) == ASK


def test_calling_it_twice_is_harmless_and_it_can_be_undone(url, hooked):
    instrument_http()
    with Run("test") as run, run.iteration():
        httpx.post(url, json=ASK)
        once = billed()
        hooked.uninstrument()
        httpx.post(url, json=ASK)
    assert run.result.spend_usd == pytest.approx(once)


def test_runs_in_threads_and_in_tasks_do_not_mix(url):
    def in_thread(requests):
        with Run("test") as run, run.iteration():
            for _ in range(requests):
                httpx.post(url, json=STREAM)
        return run.result.spent["turns"]

    async def in_task(requests):
        async with Run("test") as run, run.iteration(), httpx.AsyncClient() as client:
            await asyncio.gather(*(client.post(url, json=STREAM) for _ in range(requests)))
        return run.result.spent["turns"]

    async def in_tasks():
        return await asyncio.gather(*map(in_task, [1, 2, 3]))

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(in_thread, [1, 2, 3])) == [1, 2, 3]
    assert asyncio.run(in_tasks()) == [1, 2, 3]


def test_a_request_without_the_runs_context_is_warned_of(url, caplog):
    with Run("test") as run, run.iteration(), ThreadPoolExecutor() as pool:
        pool.submit(httpx.post, url, json=ASK).result()
        assert "outside any run" not in caplog.text
        Context().run(httpx.post, url, json=ASK)
    assert "a model request outside any run is not counted" in caplog.text
    assert run.result.spent["turns"] == 1


def test_a_call_that_is_also_recorded_and_traced_counts_once(url):
    provider = TracerProvider()
    provider.add_span_processor(UsageSpanProcessor())
    with Run("test") as run, run.iteration() as iteration:
        for _ in range(3):
            with provider.get_tracer("framework").start_as_current_span("chat") as span:
                response = httpx.post(url, json=ASK).json()
                for name in ("input_tokens", "output_tokens"):  # and no response id
                    span.set_attribute(f"gen_ai.usage.{name}", response["usage"][name])
            iteration.record(response)
    assert run.result.spend_usd == pytest.approx(billed())
    assert run.result.spent["turns"] == 3


def test_a_call_through_the_runs_own_proxy_counts_once(url):
    host = url.split("/")[2]
    with Run("test", proxy=True, proxy_hosts=[host]) as run, run.iteration() as iteration:
        httpx.post(url, json=STREAM, proxy=iteration.env["HTTP_PROXY"], trust_env=False)
    assert run.result.spend_usd == pytest.approx(billed())


def test_a_stream_that_is_not_read_yet_does_not_block_the_next_request(url):
    greedy = {**STREAM, "max_tokens": 64_000}
    with Run("test", **CAP) as run, run.iteration(), httpx.Client() as client:
        first = client.send(client.build_request("POST", url, json=greedy), stream=True)
        assert client.post(url, json=greedy).status_code == 200
        assert b"message_stop" in first.read()
    assert run.result.spend_usd == pytest.approx(billed())


def test_an_async_stream_that_is_not_read_yet_does_not_block_either(url):
    greedy = {**STREAM, "max_tokens": 64_000}

    async def work():
        async with Run("test", **CAP) as run, run.iteration(), httpx.AsyncClient() as client:
            first = await client.send(client.build_request("POST", url, json=greedy), stream=True)
            assert (await client.post(url, json=greedy)).status_code == 200
            assert b"message_stop" in await first.aread()
        return run.result

    assert asyncio.run(work()).spend_usd == pytest.approx(billed())


def test_a_body_that_a_transport_has_read_is_edited_too():
    events = stream(mock.chat, "gpt-5.5", output=100)
    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=b"".join(events)))
    with Run("test", **CAP) as run, run.iteration():
        reply = httpx.Client(transport=transport).post(CHAT, json=STREAM | {"model": "gpt-5.5"})
    assert reply.content == b"".join(each for each in events if b"usage" not in each)
    assert run.result.spend_usd == pytest.approx(0.003)


def test_a_stream_that_is_dropped_makes_the_cost_a_lower_bound(url):
    with Run("test", **CAP) as run, run.iteration(), httpx.Client() as client:
        client.send(client.build_request("POST", url, json=STREAM), stream=True)
        gc.collect()
        wait_for(lambda: run.result.spend_usd)
    assert run.result.cost_source == "unknown"


def test_a_cancelled_request_gives_its_hold_back():
    async def work(url):
        greedy = {**STREAM, "max_tokens": 64_000}
        async with Run("test", **CAP) as run, run.iteration(), httpx.AsyncClient() as client:
            task = asyncio.create_task(client.post(url, json=greedy))
            await asyncio.to_thread(wait_for, server_log)
            task.cancel()
            assert (await client.post(url, json=greedy)).status_code == 200
        return run.result

    with model_api([{"side": True, "text": "Hi", "cut": "hang"}, TEN_CENTS], sized=True) as origin:
        assert asyncio.run(work(f"{origin}/v1/messages")).cost_source == "unknown"


def test_errors_cost_nothing_and_reach_the_caller():
    with Run("test", **CAP) as run, run.iteration():
        with model_api([{"side": True, "status": 529}], sized=True) as origin:
            assert httpx.post(f"{origin}/v1/messages", json=ASK).status_code == 529
        with pytest.raises(httpx.ConnectError):
            httpx.post(f"{origin}/v1/messages", json=ASK)
    assert run.result.spend_usd == 0


def test_a_transport_of_the_callers_own_is_counted():
    usage = {"input_tokens": 1000, "output_tokens": 1000}
    transport = httpx.MockTransport(lambda _: httpx.Response(200, json={"usage": usage}))
    with Run("test") as run, run.iteration():
        httpx.Client(transport=transport).post("https://model.test/v1/messages", json=ASK)
    assert run.result.spend_usd == pytest.approx(0.018)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_workers_request_is_counted(url):
    fork = multiprocessing.get_context("fork")
    with Run("test", **CAP) as run, run.iteration():
        worker = fork.Process(target=httpx.post, args=[url], kwargs={"json": ASK})
        worker.start()
        worker.join()
    assert metrics()["spend_usd"] == pytest.approx(billed())
    assert len(server_log()) == 1


def test_runs_inside_a_run_are_held_to_its_cap_and_count_once(url):
    inner_runs = []
    with Run("outer", **CAP) as outer, outer.iteration():
        for _ in range(3):
            with Run("inner", max_cost_usd=0.3, hard_cap=True) as inner, inner.iteration():
                inner_runs.append(inner)
                while True:
                    httpx.post(url, json=ASK).raise_for_status()
    assert_capped(outer.result)
    assert sum(inner.result.spend_usd for inner in inner_runs) == pytest.approx(billed())
    assert metrics(inner.result.run_dir)["outer_run_id"] == outer.result.run_id
    assert spans(outer.result.run_dir, "chat") == []


def test_leaving_one_with_block_keeps_the_hook_of_another(url):
    with instrument_http():
        pass
    with Run("test") as run, run.iteration():
        httpx.post(url, json=ASK)
    assert run.result.spent["turns"] == 1


def test_a_worker_that_belongs_to_an_ended_run_is_warned_of(url, caplog):
    with Run("first") as first, first.iteration():
        context = copy_context()
    with Run("second") as second, second.iteration():
        context.run(httpx.post, url, json=ASK)
    assert "a model request outside any run is not counted" in caplog.text


def test_a_sync_request_does_not_wait_for_the_event_loop_that_it_blocks():
    async def work(url):
        greedy = {**ASK, "max_tokens": 64_000}
        async with Run("test", **CAP) as run, run.iteration(), httpx.AsyncClient() as client:
            task = asyncio.create_task(client.post(url, json={**greedy, "stream": True}))
            await asyncio.to_thread(wait_for, server_log)
            assert httpx.post(url, json=greedy).status_code == 402
            task.cancel()

    with model_api([{"side": True, "text": "Hi", "cut": "hang"}], sized=True) as origin:
        asyncio.run(work(f"{origin}/v1/messages"))
