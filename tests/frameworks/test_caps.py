"""Real SDKs and frameworks, unchanged, in a loop that only the cap ends."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from fullsend_otel import Run, instrument_http

from support import ROOT, metrics, run_dirs
from support.agents import PROGRAMS, SONNET, tool_call
from support.budgets import accounts
from support.model_api import billed, model_api, server_log

pytestmark = pytest.mark.frameworks

ASK = [{"role": "user", "content": "Look until you find it."}]
GPT, GEMINI = "gpt-5.5", "gemini-3.1-pro-preview"
ON_BEDROCK = f"global.anthropic.{SONNET}"
TOOL_CALL = {"repeat": True, "text": "Looking.", "tools": [{"name": "look", "input": {}}]}
STEPS = [
    {**TOOL_CALL, "usage": {"output": 3300}, "final_delay": 0},
    {"side": True, "repeat": True, "text": "Hi", "usage": {"output": 3300}, "final_delay": 0},
]
# More than a cap of $0.50 pays for, at any of these models' prices.
TURNS = range(30)


def look() -> str:
    """Looks around."""
    return "Nothing here."


def openai_chat(url):
    from openai import OpenAI

    client = OpenAI(base_url=f"{url}/v1", api_key="dummy")
    for _ in TURNS:
        client.chat.completions.create(model=GPT, messages=ASK)


def openai_chat_stream(url):
    from openai import OpenAI

    client = OpenAI(base_url=f"{url}/v1", api_key="dummy")
    for _ in TURNS:
        for chunk in client.chat.completions.create(model=GPT, messages=ASK, stream=True):
            assert chunk.choices  # the usage that the hook asked for is not passed on


async def openai_responses_stream(url):
    from openai import AsyncOpenAI

    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="dummy") as client:
        for _ in TURNS:
            async for _ in await client.responses.create(model=GPT, input=ASK, stream=True):
                pass


def anthropic_messages(url):
    from anthropic import Anthropic

    client = Anthropic(base_url=url, api_key="dummy")
    for _ in TURNS:
        client.messages.create(model=SONNET, max_tokens=8000, messages=ASK)


async def anthropic_stream(url):
    from anthropic import AsyncAnthropic

    async with AsyncAnthropic(base_url=url, api_key="dummy") as client:
        for _ in TURNS:
            async with client.messages.stream(model=SONNET, max_tokens=8000, messages=ASK) as reply:
                await reply.get_final_message()


def google_genai(url):
    from google import genai

    with genai.Client(api_key="dummy", http_options={"base_url": url}) as client:
        for _ in TURNS:
            client.models.generate_content(model=GEMINI, contents="Hello")


async def google_genai_stream(url):
    from google import genai

    async with genai.Client(api_key="dummy", http_options={"base_url": url}).aio as client:
        for _ in TURNS:
            async for _ in await client.models.generate_content_stream(model=GEMINI, contents="Hi"):
                pass


def langgraph_on_openai(url):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=GPT, base_url=f"{url}/v1", api_key="dummy")
    state = create_agent(model, [look]).invoke({"messages": ASK}, {"recursion_limit": 60})
    Path("answer").write_text(state["messages"][-1].text)


async def langgraph_on_anthropic(url):
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic

    model = ChatAnthropic(model=SONNET, base_url=url, api_key="dummy")
    await create_agent(model, [look]).ainvoke({"messages": ASK}, {"recursion_limit": 60})


def openai_agents(url):
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
    from openai import AsyncOpenAI

    set_tracing_disabled(True)
    model = OpenAIResponsesModel(GPT, AsyncOpenAI(base_url=f"{url}/v1", api_key="dummy"))
    agent = Agent("test", model=model, tools=[function_tool(look)])
    Path("answer").write_text(Runner.run_sync(agent, ASK, max_turns=30).final_output)


def pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    model = AnthropicModel(SONNET, provider=AnthropicProvider(base_url=url, api_key="dummy"))
    Agent(model, tools=[look]).run_sync("Look until you find it.")


def litellm_on_openai(url):
    import litellm

    for _ in TURNS:
        litellm.completion(model=GPT, api_base=f"{url}/v1", api_key="dummy", messages=ASK)


async def litellm_on_anthropic(url):
    import litellm

    ask = {"model": f"anthropic/{SONNET}", "api_base": url, "api_key": "dummy", "messages": ASK}
    for _ in TURNS:
        async for _ in await litellm.acompletion(**ask, stream=True):
            pass


def bedrock_session():
    import boto3

    return boto3.Session("dummy", "dummy", region_name="us-east-1")


def boto3_converse(url):
    client = bedrock_session().client("bedrock-runtime", endpoint_url=url)
    messages = [{"role": "user", "content": [{"text": "Hello"}]}]
    for _ in TURNS:
        client.converse(modelId=ON_BEDROCK, messages=messages, inferenceConfig={"maxTokens": 4000})


def boto3_stream(url):
    client = bedrock_session().client("bedrock-runtime", endpoint_url=url)
    body = json.dumps({"anthropic_version": "bedrock", "max_tokens": 4000, "messages": ASK})
    for _ in TURNS:
        assert list(client.invoke_model_with_response_stream(modelId=ON_BEDROCK, body=body)["body"])


def strands(url):
    from strands import Agent, tool
    from strands.models import BedrockModel

    settings = {"model_id": ON_BEDROCK, "max_tokens": 4000, "streaming": False}
    model = BedrockModel(boto_session=bedrock_session(), endpoint_url=url, **settings)
    Agent(model, tools=[tool(look)], callback_handler=None)("Look until you find it.")


def assert_capped(result):
    print(f"${billed():.3f} served, ${result.spend_usd:.3f} counted")
    assert 0.4 <= billed() <= 0.5
    assert result.spend_usd == pytest.approx(billed(), abs=0.005)
    assert result.cost_source != "unknown"
    assert result.outcome == "degraded"
    assert result.stop_reason == "max_cost_usd"
    assert result.iterations == 1


@pytest.mark.parametrize(
    "agent",
    [
        *(openai_chat, openai_chat_stream, openai_responses_stream),
        *(anthropic_messages, anthropic_stream, google_genai, google_genai_stream),
        *(langgraph_on_openai, langgraph_on_anthropic, openai_agents, pydantic_ai),
        *(litellm_on_openai, litellm_on_anthropic, boto3_converse, boto3_stream, strands),
    ],
)
def test_one_line_caps_it(agent):
    with (
        model_api(STEPS, sized=True) as url,
        instrument_http(),
        Run("test", max_cost_usd=0.5, max_iterations=3) as run,
    ):
        for iteration in run:
            if coroutine := agent(url):
                asyncio.run(coroutine)
            iteration.succeed()
    assert_capped(run.result)


@pytest.mark.parametrize("agent", [langgraph_on_openai, openai_agents])
def test_a_framework_returns_a_last_answer(agent):
    last = {"when": "[fullsend-otel]", "text": "Half is done.", "usage": {"output": 200}}
    with (
        model_api([last, *STEPS], sized=True) as url,
        instrument_http(),
        Run("test", max_cost_usd=0.5, max_iterations=3) as run,
    ):
        for iteration in run:
            agent(url)
            iteration.succeed()
    assert Path("answer").read_text() == "Half is done."
    assert_capped(run.result)


@pytest.mark.parametrize("agent", [openai_chat, anthropic_messages, google_genai, boto3_converse])
def test_the_sdk_does_not_retry_a_refusal(agent, monkeypatch):
    from fullsend_otel._gate.gate import Gate

    asked, open_exchange = [], Gate.open_for_hook
    monkeypatch.setattr(Gate, "open_for_hook", lambda *a: asked.append(1) or open_exchange(*a))
    with (
        model_api(STEPS, sized=True) as url,
        instrument_http(),
        Run("test", max_cost_usd=0.001) as run,
        run.iteration(),
    ):
        agent(url)
    assert len(asked) == 1
    assert not server_log()


@pytest.mark.parametrize("number", [0, 1], ids=["LangGraph", "Claude Agent SDK"])
def test_the_manuals_example_is_capped(number):
    examples = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/guides/python.md").read_text(), re.S
    )
    example = examples[number].replace("env=", f"cli_path='{PROGRAMS}/claude', env=")
    tool = tool_call("claude", "{n}") if number else TOOL_CALL["tools"][0]
    with model_api([{**STEPS[0], "tools": [tool]}], sized=True, tls_host="model.test") as url:
        env = os.environ | {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "dummy",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "SSL_CERT_FILE": str(Path("ca.pem").absolute()),
        }
        printed = subprocess.check_output([sys.executable, "-c", example], env=env)
    print(f"${billed():.3f} served")
    assert printed.startswith(b"degraded")
    assert 0.4 <= billed() <= 0.5
    assert metrics()["spend_usd"] == pytest.approx(billed(), abs=0.005)
    assert metrics()["stop_reason"] == "max_cost_usd"


def test_the_manuals_service_streams_until_a_customers_budget_is_spent(monkeypatch):
    import httpx
    import uvicorn

    page = (ROOT / "docs/guides/service.md").read_text()
    budgets, source = re.findall(r"```(?:yaml|python)\n(.*?)```", page, re.S)
    Path("budgets.yaml").write_text(budgets.replace("max_cost_usd: 5", "max_cost_usd: 0.05"))
    reply = {"side": True, "repeat": True, "text": "On its way", "usage": {"output": 1000}}
    with model_api([reply], sized=True) as url, socket.create_server(("127.0.0.1", 0)) as port:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
        exec(source, names := {})
        server = uvicorn.Server(uvicorn.Config(names["app"], log_level="error"))
        (serving := threading.Thread(target=server.run, args=([port],))).start()

        def ask(customer):
            address = f"http://127.0.0.1:{port.getsockname()[1]}/customers/{customer}/questions"
            return httpx.post(address, params={"question": "Where is my order?"}, timeout=60)

        try:
            replies = [ask(customer) for customer in "aaaaaab"]
        finally:
            server.should_exit = True
            serving.join()
            instrument_http().uninstrument()
    assert replies[0].text == replies[-1].text == "On its way"
    assert replies[-2].status_code == 402 and "shared_budget" in replies[-2].text
    spent = {each["per"]["customer"]: each["spent_usd"] for each in accounts()}
    assert 0.04 < spent["a"] <= 0.05 and sum(spent.values()) == pytest.approx(billed())
    assert not run_dirs()
