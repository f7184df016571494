"""Makes one model call under one real instrumentation, and prints what the run counted.

    instrumented_call.py INSTRUMENTATION CLIENT URL

A process of its own for each, as instrumentations patch their libraries for good.
"""

import json
import sys
import time
from importlib import import_module

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from fullsend_otel import Run, UsageSpanProcessor

ASK = [{"role": "user", "content": "Hello"}]
INSTRUMENTORS = {
    "openinference": {
        "openai": "openinference.instrumentation.openai:OpenAIInstrumentor",
        "anthropic": "openinference.instrumentation.anthropic:AnthropicInstrumentor",
        "gemini": "openinference.instrumentation.google_genai:GoogleGenAIInstrumentor",
        "bedrock": "openinference.instrumentation.bedrock:BedrockInstrumentor",
    },
    "openllmetry": {
        "openai": "opentelemetry.instrumentation.openai:OpenAIInstrumentor",
        "anthropic": "opentelemetry.instrumentation.anthropic:AnthropicInstrumentor",
        "gemini": "opentelemetry.instrumentation.google_generativeai"
        ":GoogleGenerativeAiInstrumentor",
        "bedrock": "opentelemetry.instrumentation.bedrock:BedrockInstrumentor",
    },
    "openlit": {
        "openai": "openlit.instrumentation.openai:OpenAIInstrumentor",
        "anthropic": "openlit.instrumentation.anthropic:AnthropicInstrumentor",
        "gemini": "openlit.instrumentation.google_ai_studio:GoogleAIStudioInstrumentor",
        "bedrock": "openlit.instrumentation.bedrock:BedrockInstrumentor",
    },
}


def call(client, url, **options):
    if client == "openai":
        from openai import OpenAI

        openai = OpenAI(base_url=f"{url}/v1", api_key="dummy")
        return openai.chat.completions.create(model="gpt-5.5", messages=ASK)
    if client == "anthropic":
        from anthropic import Anthropic

        anthropic = Anthropic(base_url=url, api_key="dummy", **options)
        return anthropic.messages.create(model="claude-sonnet-4-6", max_tokens=900, messages=ASK)
    if client == "gemini":
        from google import genai

        with genai.Client(api_key="dummy", http_options={"base_url": url}) as gemini:
            return gemini.models.generate_content(model="gemini-3.1-pro-preview", contents="Hello")
    import boto3

    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    bedrock = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)
    messages = [{"role": "user", "content": [{"text": "Hello"}]}]
    return bedrock.converse(modelId="global.anthropic.claude-sonnet-4-6", messages=messages)


def call_litellm(client, url, run):
    import litellm

    litellm.callbacks = ["otel"]
    model, base = {
        "openai": ("gpt-5.5", f"{url}/v1"),
        "anthropic": ("anthropic/claude-sonnet-4-6", url),
        "gemini": ("gemini/gemini-3.1-pro-preview", url),
    }[client]
    litellm.completion(model=model, api_base=base, api_key="dummy", messages=ASK)
    deadline = time.monotonic() + 10
    while not run.result.spend_usd and time.monotonic() < deadline:
        time.sleep(0.05)  # LiteLLM writes its spans from a thread of its own


def main(instrumentation, client, url):
    provider = TracerProvider()
    provider.add_span_processor(UsageSpanProcessor())
    trace.set_tracer_provider(provider)
    if instrumentation == "openlit":
        from openlit._config import OpenlitConfig

        OpenlitConfig()
    if instrumentation in INSTRUMENTORS:
        module, name = INSTRUMENTORS[instrumentation][client].split(":")
        getattr(import_module(module), name)().instrument(tracer_provider=provider)
    with Run("test", output_dir=False) as run, run.iteration():
        if instrumentation == "litellm":
            call_litellm(client, url, run)
        else:
            # The Anthropic SDK's own span would be counted in place of the instrumentation's.
            quiet = instrumentation in ("openinference", "openllmetry")
            call(client, url, **({"open_telemetry": False} if quiet else {}))
    print(json.dumps({"spend_usd": run.result.spend_usd, "tokens": run.result.spent["tokens"]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
