"""A model call's span can be read without the rest of its trace."""

from contextlib import suppress

import httpx
import pytest
from inline_snapshot import snapshot

from fullsend_otel import Run, instrument_http

from support import cli, spans
from support.model_api import ASK


def span_of(path, body, answer):
    client = httpx.Client(transport=httpx.MockTransport(answer))
    run = Run("fix", labels={"team": "web"}, work_item_id=7)
    with instrument_http(), run, run.iteration(), suppress(httpx.TransportError):
        client.post(f"https://model.test:8443{path}", json=body)
    (span,) = (each for each in spans() if each["kind"] == 3)
    assert span["attributes"].pop("fullsend.run_id") == run.result.run_id
    return span


def test_an_embedding_has_the_conventions_attributes():
    usage = {"prompt_tokens": 1_000_000, "total_tokens": 1_000_000}
    reply = {"id": "e1", "model": "text-embedding-3-small", "usage": usage}
    ask = {"model": "small", "input": "Hello"}
    span = span_of("/v1/embeddings", ask, lambda _: httpx.Response(200, json=reply))
    assert span["name"] == "embeddings small"
    assert span["attributes"] == snapshot(
        {
            "fullsend.work_item_id": "7",
            "fullsend.agent": "fix",
            "fullsend.label.team": "web",
            "gen_ai.request.model": "small",
            "gen_ai.system": "openai",
            "gen_ai.provider.name": "openai",
            "gen_ai.operation.name": "embeddings",
            "gen_ai.response.model": "text-embedding-3-small",
            "gen_ai.response.id": "e1",
            "server.address": "model.test",
            "server.port": 8443,
            "gen_ai.usage.input_tokens": 1000000,
            "gen_ai.usage.output_tokens": 0,
            "gen_ai.usage.cache_read.input_tokens": 0,
            "gen_ai.usage.cache_write.input_tokens": 0,
            "gen_ai.usage.cache_creation.input_tokens": 0,
            "fullsend.request.spend_usd": 0.02,
            "mlflow.llm.cost": '{"total_cost": 0.02}',
            "fullsend.request.input_usd": 0.02,
        }
    )
    assert "embeddings small" in cli("show").stdout


def test_an_error_has_a_span_with_its_status_and_none_of_its_words():
    reply = httpx.Response(529, json={"error": {"message": "a secret"}})
    span = span_of("/v1/messages", ASK, lambda _: reply)
    assert span["status"] == {"code": 2, "message": "529"}
    assert span["attributes"] == snapshot(
        {
            "fullsend.work_item_id": "7",
            "fullsend.agent": "fix",
            "fullsend.label.team": "web",
            "gen_ai.request.model": "claude-sonnet-4-6",
            "gen_ai.system": "anthropic",
            "gen_ai.provider.name": "anthropic",
            "gen_ai.operation.name": "chat",
            "server.address": "model.test",
            "server.port": 8443,
            "error.type": "529",
            "fullsend.request.spend_usd": 0.0,
            "mlflow.llm.cost": '{"total_cost": 0.0}',
        }
    )


@pytest.mark.parametrize(
    ("error", "kind", "usd"),
    [(httpx.ConnectError, "not_sent", 0), (httpx.ReadTimeout, "no_reply", None)],
)
def test_only_a_request_that_was_not_sent_is_shown_as_free(error, kind, usd):
    def fail(request):
        raise error("no")

    told = span_of("/v1/messages", ASK, fail)["attributes"]
    assert (told["error.type"], told.get("fullsend.request.spend_usd")) == (kind, usd)
