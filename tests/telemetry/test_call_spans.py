"""A model call's span can be read without the rest of its trace."""

from contextlib import suppress

import httpx
import pytest
from inline_snapshot import snapshot

from fullsend_otel import Run, instrument_http

from support import cli, spans
from support.agents import read, recorded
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


def response_ids(*events):
    """Return the response id, or None, of each model call that an agent's output shows."""
    read(*events)
    calls = (span["attributes"] for span in spans() if span["kind"] == 3)
    return [call.get("gen_ai.response.id") for call in calls]


def claude_answer(message_id, input_tokens):
    usage = {"input_tokens": input_tokens, "output_tokens": 9}
    message = {"id": message_id, "model": "claude-sonnet-4-6", "usage": usage, "content": []}
    return {"type": "assistant", "session_id": "s", "message": message}


def test_a_providers_id_is_shown_even_with_a_space_in_it():
    assert response_ids(claude_answer("msg 1", 100)) == ["msg 1"]


def test_the_id_made_up_for_a_repeated_one_is_not_shown():
    assert response_ids(claude_answer("relay", 100), claude_answer("relay", 200)) == ["relay", None]


def test_the_id_made_up_for_a_subagents_last_request_is_not_shown():
    usage = {"input_tokens": 200, "output_tokens": 9}
    ended = {
        "type": "user",
        "session_id": "s",
        "message": {"content": [{"type": "tool_result", "tool_use_id": "t1"}]},
        "tool_use_result": {"agentId": "a1", "resolvedModel": "claude-sonnet-4-6", "usage": usage},
    }
    assert response_ids(claude_answer("msg_1", 100), ended) == ["msg_1", None]


def test_the_ids_made_up_for_pis_requests_are_not_shown():
    assert set(response_ids(recorded("pi/success.jsonl"))) == {None}
