"""Which requests are read, which are free, and which make the cost a lower bound."""

import re

import httpx
import pytest
from genai_prices.data import providers

from fullsend_otel._apis.registry import PROVIDERS, is_provider_host

from support.gate import Host, ask, capped, spend

ANTHROPIC, OPENAI = "https://api.anthropic.com", "https://api.openai.com"
PAID = [
    (f"{ANTHROPIC}/v1/sessions/sesn_1/events", {"events": []}),
    (f"{ANTHROPIC}/v1/messages/batches", {"requests": [{"params": ask()}]}),
    (f"{OPENAI}/v1/fine_tuning/jobs", {"model": "gpt-4o", "training_file": "file_1"}),
    (f"{OPENAI}/v1/threads/runs", {"assistant_id": "asst_1"}),
    (f"{OPENAI}/v1/audio/transcriptions", b'--a\r\nname="model"\r\n\r\n' + b"\xff" * 10**6),
    (f"{OPENAI}/v1/not_invented_yet", {}),
    ("https://bedrock-runtime.us-east-1.api.aws/async-invoke", {"modelId": "a"}),
    ("https://api.mistral.ai/v1/conversations/conv_1", {"inputs": "Go on"}),
    ("https://gateway.test/v1/images/generations", {"model": "dall-e-3", "prompt": "A cat"}),
]
FREE = [
    (f"{ANTHROPIC}/v1/messages/count_tokens", ask()),
    (f"{ANTHROPIC}/v1/oauth/token", {"grant_type": "refresh_token"}),
    (f"{ANTHROPIC}/api/event_logging/v2/batch", {"events": [{"model": "a"}]}),
    (f"{ANTHROPIC}/api/eval/sdk-key", {"attributes": {}}),
    (f"{OPENAI}/v1/traces/ingest", {"data": [ask()]}),
    (f"{OPENAI}/v1/files", b"a file"),
    (f"{OPENAI}/v1/conversations", {}),
    (f"{OPENAI}/v1/threads/thread_1/messages", {"content": "Hello"}),
    ("https://chatgpt.com/backend-api/codex/analytics-events/events", {"model": "a"}),
    ("https://cloudcode-pa.googleapis.com/v1internal:loadCodeAssist", {"metadata": {}}),
    (f"{OPENAI}/v1/vector_stores/vs_1/file_batches", {"file_ids": []}),
    (f"{ANTHROPIC}/v1/agents", {"model": "a", "system": "Help"}),
    ("https://other.test/cars", {"model": "Corolla"}),
    ("https://other.test/api/messages", [{"model": "Corolla"}]),
    ("https://other.test/api/v1/runs", {"params": {"model": "resnet"}}),
    ("https://other.test/model/churn/invoke", {"input": [1, 2]}),
    ("https://other.test/api/chats", ask(usage={"input_tokens": 9})),
    ("https://sheets.googleapis.com/v4/spreadsheets/a/values:batchUpdate", {"data": ["model"]}),
]


def names(cases):
    return [url.partition("://")[2] for url, _ in cases]


@pytest.mark.parametrize(("url", "body"), PAID, ids=names(PAID))
def test_a_request_that_cannot_be_priced_is_a_lower_bound_and_is_not_sent_past_the_cap(url, body):
    host = Host({"id": "job_1", "usage": {"input_tokens": 0}})
    with capped() as run:
        assert [host.send(url, body).status_code for _ in range(20)] == [200] * 20
    assert (run.result.spend_usd, run.result.cost_source) == (0, "unknown")
    with capped() as run:
        spend(1)
        assert host.send(url, body).status_code == 402


@pytest.mark.parametrize(("url", "body"), FREE, ids=names(FREE))
def test_a_free_request_leaves_no_mark_and_is_sent_even_at_the_cap(url, body):
    with capped() as run:
        spend(1)
        assert Host({}, count=1).send(url, body).status_code == 200
    assert run.result.cost_source == "reported"


SAVES = "https://other.test/api/transcripts"
USAGE = {"input_tokens": 100_000, "output_tokens": 0}


@pytest.mark.parametrize("url", [SAVES, SAVES + "/{}/versions", "https://other.test/api/messages"])
@pytest.mark.parametrize("reply", [b'{"id": "a", "saved": true}', b"OK", b"", b"the request"])
def test_a_service_that_only_saves_a_conversation_costs_nothing_and_is_then_left_alone(url, reply):
    host = Host(
        lambda asked: httpx.Response(201, content=reply.replace(b"the request", asked.content))
    )
    with capped() as run:
        host.send(url.format(1), ask(max_tokens=100))
        spend(1)
        assert host.send(url.format(2), ask()).status_code == 201
    assert host.bodies[1] == ask()
    assert (run.result.unconfirmed_usd, run.result.cost_source) == (0, "reported")


def test_a_saved_conversation_does_not_make_an_unseen_cost_look_known():
    with capped() as run:
        Host({"saved": True}).send(SAVES, ask())
    assert run.result.cost_source == "unknown"


@pytest.mark.parametrize(
    ("url", "reply"),
    [
        (SAVES, {"usage": USAGE}),
        (SAVES, {"choices": [{"message": {"content": "Hi"}}]}),
        (SAVES, httpx.Response(200, content=b'{"text": "Hi", "usa')),
        (SAVES, httpx.Response(503)),
        ("https://other.test/v1/chat/completions", {}),
    ],
    ids=["usage", "a model's text", "cut off", "an error", "a provider's path"],
)
def test_what_may_be_a_model_on_an_unknown_host_stays_capped(url, reply):
    host = Host(reply)
    with capped():
        host.send(url, ask(max_tokens=100))
        spend(1)
        assert host.send(url, ask(max_tokens=100)).status_code == 402


@pytest.mark.parametrize(("status", "is_set_aside"), [(200, True), (201, False)])
def test_on_a_providers_path_only_a_status_that_no_model_gives_is_free(status, is_set_aside):
    with capped() as run:
        Host(httpx.Response(status, json={})).send("https://other.test/v1/messages", ask())
    assert bool(run.result.unconfirmed_usd) == is_set_aside


def test_a_model_beside_a_free_service_stays_capped():
    host = Host({"saved": True})
    with capped():
        host.send(SAVES, ask())
        spend(1)
        assert host.send("https://other.test/api/generate", ask()).status_code == 402


def test_a_service_that_seemed_free_is_counted_and_capped_once_it_shows_usage():
    replies = iter([{}, {"usage": USAGE}, {}])
    host = Host(lambda _: next(replies))
    with capped() as run:
        for _ in range(3):
            host.send(SAVES, ask(max_tokens=100))
        spend(1)
        assert host.send(SAVES, ask(max_tokens=100)).status_code == 402
    assert run.result.spend_usd == pytest.approx(1.3)


def test_each_provider_in_the_price_list_has_a_host_that_is_read():
    in_families = {"aws", "azure", "github-copilot"}
    serve_much_else = {"cloudflare", "cursor", "databricks", "elevenlabs", "modal"}
    unread = {
        each.id
        for each in providers
        if not any(re.match(each.api_pattern, f"https://{host}/") for host in PROVIDERS)
        and "huggingface" not in each.id  # one host, with a path for each
    }
    assert unread == in_families | serve_much_else


@pytest.mark.parametrize(
    ("host", "is_read"),
    [
        ("eu.api.openai.com", True),
        ("api.individual.githubcopilot.com", True),
        ("api.githubcopilot.com", True),
        ("bedrock-mantle.us-east-1.api.aws", True),
        ("aws-external-anthropic.us-west-2.api.aws", True),
        ("us-east5-aiplatform.googleapis.com", True),
        ("storage.googleapis.com", False),
        ("s3.us-east-1.amazonaws.com", False),
        ("auth.openai.com", False),
        ("api.openai.com.test", False),
    ],
)
def test_a_providers_regional_hosts_are_read_and_its_other_services_are_not(host, is_read):
    assert is_provider_host(host) == is_read
