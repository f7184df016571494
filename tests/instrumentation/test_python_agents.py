"""The real OpenAI and Anthropic clients, and pydantic-ai, against the mock model server."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from fullsend_otel import Run, UsageSpanProcessor

from support import metrics, spans
from support.model_api import model_api

ASK = [{"role": "user", "content": "Hello"}]
USAGE = {"input": 1000, "output": 500, "cache_read": 2000, "reasoning": 100}
# gpt-5.5 at $5 input, $0.50 cached and $30 output per million tokens.
GPT_COST = 0.005 + 0.001 + 0.015


@pytest.mark.parametrize("streaming", [False, True])
def test_an_anthropic_response(streaming):
    from anthropic import Anthropic

    usage = {**USAGE, "cache_write": 3000, "cache_write_1h": 1000}
    step = {"side": True, "usage": usage, "tools": [{"name": "search", "input": {}}]}
    with model_api([step]) as url, Run("test") as run, run.iteration() as iteration:
        messages = Anthropic(base_url=url, api_key="dummy").messages
        ask = {"model": "claude-sonnet-4-6", "max_tokens": 9, "messages": ASK}
        if streaming:
            with messages.stream(**ask) as stream:
                iteration.record(stream.get_final_message())
        else:
            iteration.record(messages.create(**ask))
    assert run.result.spend_usd == pytest.approx(0.003 + 0.0075 + 0.0006 + 0.0075 + 0.006)
    assert run.result.total_cost_usd == 0
    assert run.result.cost_source == "estimated"
    assert run.result.spent["tokens"] == 6500
    assert run.result.spent["tool_calls"] == 1


@pytest.mark.parametrize("api", ["responses", "chat"])
def test_an_openai_response(api):
    from openai import OpenAI

    step = {"side": True, "usage": USAGE, "tools": [{"name": "search", "input": {}}]}
    with model_api([step]) as url, Run("test") as run, run.iteration() as iteration:
        client = OpenAI(base_url=f"{url}/v1", api_key="dummy")
        if api == "chat":
            iteration.record(client.chat.completions.create(model="gpt-5.5", messages=ASK))
        else:
            iteration.record(client.responses.create(model="gpt-5.5", input="Hello"))
    assert run.result.spend_usd == pytest.approx(GPT_COST)
    tokens = {
        "input": 1000,
        "output": 500,
        "reasoning": 100,
        "cache_creation": 0,
        "cache_read": 2000,
    }
    assert metrics()["token_usage"] == tokens
    assert metrics()["tool_calls"] == 1


@pytest.mark.parametrize(("wrong", "error"), [(0.5, TypeError), ({"usage": None}, ValueError)])
def test_what_is_no_response_is_refused(wrong, error):
    with Run("test") as run, run.iteration() as iteration, pytest.raises(error):
        iteration.record(wrong)


def instrumented():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(UsageSpanProcessor())
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter


def test_pydantic_ai_needs_no_adapter():
    from pydantic_ai import Agent, InstrumentationSettings
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def look() -> str:
        return "nothing"

    async def work(url):
        model = OpenAIChatModel("gpt-5.5", provider=OpenAIProvider(f"{url}/v1", api_key="dummy"))
        agent = Agent(model, tools=[look])
        agent.instrument = InstrumentationSettings(tracer_provider=provider)
        limits = {"max_cost_usd": 0.08, "max_iterations": 5, "hard_cap": True}
        async with Run("test", tracer_provider=provider, **limits) as run:
            async for _ in run:
                await agent.run("Hello")
        return run.result

    provider, exporter = instrumented()
    steps = [
        {"usage": USAGE, "tools": [{"name": "look", "input": {}}]},
        {"usage": USAGE, "text": "."},
    ]
    with model_api(steps * 5) as url:
        result = asyncio.run(work(url))
    assert result.iterations == 2
    assert result.over_budget is True
    assert result.spend_usd == pytest.approx(4 * GPT_COST)
    assert result.spent["tool_calls"] == 2
    chats = [span for span in exporter.get_finished_spans() if span.name.startswith("chat")]
    assert sum(span.attributes["gen_ai.usage.output_tokens"] for span in chats) == 4 * 500


@pytest.mark.parametrize(("total", "uncached"), [(92_000, 2000), (182_000, 92_000), (None, 92_000)])
def test_a_spans_total_tells_whether_its_input_includes_the_cache(total, uncached):
    provider, _ = instrumented()
    usage = {"input_tokens": 92_000, "cache_read.input_tokens": 90_000, "total_tokens": total}
    attributes = {f"gen_ai.usage.{name}": count for name, count in usage.items() if count}
    with Run("test", tracer_provider=provider) as run, run.iteration():
        attributes["gen_ai.request.model"] = "claude-sonnet-4-6"
        provider.get_tracer("framework").start_span("chat", attributes=attributes).end()
    assert run.result.spend_usd == pytest.approx(uncached * 3e-6 + 90_000 * 0.3e-6)


def test_a_model_call_is_charged_once_however_it_is_seen():
    provider, _ = instrumented()
    provider.add_span_processor(UsageSpanProcessor())
    tracer = provider.get_tracer("framework")
    usage = {"gen_ai.usage.input_tokens": 1000, "gen_ai.request.model": "gpt-5.5"}
    chat = {**usage, "gen_ai.operation.name": "chat", "gen_ai.response.id": "r1"}
    with tracer.start_as_current_span("outside any run", attributes=chat):
        pass
    with Run("test", tracer_provider=provider) as run, run.iteration() as iteration:
        with (
            tracer.start_as_current_span(
                "a", attributes={**usage, "gen_ai.operation.name": "invoke_agent"}
            ),
            tracer.start_as_current_span("framework's", attributes=chat),
            tracer.start_as_current_span("client's", attributes=chat),
        ):
            pass
        iteration.record({"id": "r1", "model": "gpt-5.5", "usage": {"input_tokens": 1000}})
        iteration.record(model="gpt-5.5", input_tokens=7)
    assert run.result.spent["tokens"] == 1007
    assert [span["attributes"]["gen_ai.usage.input_tokens"] for span in spans(name="chat")] == [7]


def test_a_model_span_in_a_thread_that_lost_the_run_is_warned_of(caplog):
    tracer = instrumented()[0].get_tracer("framework")
    usage = {"gen_ai.usage.input_tokens": 1000}
    with Run("test") as run, run.iteration(), ThreadPoolExecutor() as pool:
        pool.submit(lambda: tracer.start_span("chat", attributes=usage).end()).result()
    assert "a model span outside any run is not counted" in caplog.text


def test_cache_writes_under_the_name_that_strands_gives_them():
    provider = TracerProvider()
    provider.add_span_processor(UsageSpanProcessor())
    usage = {"input": 5000, "cache_write_input": 30_000, "output": 400, "total": 35_400}
    attributes = {f"gen_ai.usage.{kind}_tokens": count for kind, count in usage.items()}
    attributes["gen_ai.request.model"] = "global.anthropic.claude-haiku-4-5-20251001-v1:0"
    with Run(tracer_provider=provider) as run, run.iteration():
        provider.get_tracer("strands").start_span("chat", attributes=attributes).end()
    assert run.result.spend_usd == pytest.approx(0.0445)
