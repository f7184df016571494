"""What each kind of request is held at, and that none is harmed."""

import base64
import io
import json

import httpx
import pytest
from pypdf import PdfWriter

from fullsend_otel._run.context import here

from support.gate import SONNET, Host, admitted, ask, capped, not_sent, opened

OPENAI = "https://api.openai.com/v1"
CHAT, GEMINI = "/v1/chat/completions", "/v1beta/models/gemini-3.1-pro-preview:generateContent"
CONVERSE = f"/model/global.anthropic.{SONNET}/converse"
DONE = {"id": "msg_1", "usage": {"input_tokens": 10, "output_tokens": 10}}
STREAM = {"model": "gpt-5.5", "messages": [], "stream": True}


def held(url, body):
    """The most that it is taken to use, far from the cap."""
    with capped(1000):
        admitted(exchange := opened(body, url if "://" in url else f"https://model.test{url}"))
        most = here().run.held
        not_sent(exchange)
    return most


def sent(url, body, usd, **host):
    host = Host(DONE, **host)
    with capped(usd):
        host.send(url, body)
    return host.bodies[-1] if host.requests else None


def pdf(pages):
    writer, file = PdfWriter(), io.BytesIO()
    for _ in range(pages):
        writer.add_blank_page(100, 100)
    writer.write(file)
    return base64.b64encode(file.getvalue()).decode()


URL, PNG, PDF = "https://other.test/file", "A" * 500_000, "application/pdf"


@pytest.mark.parametrize(
    ("block", "tokens"),
    [
        ({"type": "image", "source": {"type": "base64", "data": PNG}}, 12_000),
        ({"type": "image_url", "image_url": URL}, 12_000),
        ({"type": "input_image", "file_id": "file_1"}, 12_000),
        ({"inline_data": {"mime_type": "image/png", "data": PNG}}, 12_000),
        ({"image": {"format": "png", "source": {"s3Location": {"uri": URL}}}}, 12_000),
        ({"type": "document", "source": {"media_type": PDF, "data": pdf(3)}}, 15_000),
        ({"type": "file", "file": {"file_data": f"data:{PDF};base64,{pdf(30)}"}}, 150_000),
        ({"document": {"format": "pdf", "source": {"bytes": pdf(1)}}}, 5000),
        ({"document": {"format": "pdf", "source": {"bytes": pdf(1)[:80]}}}, 40_000),
        ({"document": {"format": "txt", "source": {"bytes": "A" * 2000}}}, 3000),
        ({"type": "document_url", "document_url": URL}, 40_000),
        ({"fileData": {"file_uri": URL}}, 40_000),
        ({"video": {"format": "mp4", "source": {"bytes": PNG}}}, 29_000),
        ({"toolResult": {"content": [{"json": {"image": {"url": URL}}}]}}, 0),
        ({"type": "tool_use", "input": {"type": "image", "url": URL}}, 0),
    ],
)
def test_a_file_is_held_by_its_pages_or_at_an_allowance_in_any_spelling(block, tokens, capfd):
    assert held("/v1/messages", ask([block])).tokens.input == pytest.approx(tokens, abs=300)
    assert not capfd.readouterr().err


@pytest.mark.parametrize(("count", "is_sent"), [(500, True), (900_000, False)])
@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/v1/responses", {"model": "gpt-5.5", "input": [{"type": "input_file", "file_url": URL}]}),
        ("/v1/responses", {"model": "gpt-5.5", "input": [{"type": "item_reference", "id": "a"}]}),
        ("/v1/responses", {"model": "gpt-5.5", "input": "Go on", "conversation": "conv_1"}),
        (GEMINI, {"contents": [{"parts": [{"fileData": {"fileUri": URL}}]}]}),
    ],
)
def test_the_providers_count_takes_the_place_of_an_allowance(url, body, count, is_sent):
    assert bool(sent(url, body, 0.05 if is_sent else 1, count=count)) == is_sent


def test_a_thread_is_held_at_what_was_counted_for_it():
    host = Host({"id": "msg_1", "usage": {"input_tokens": 100_000, "output_tokens": 0}}, count=9)
    tools = [{"name": "look", "description": "x" * 100_000}]
    with capped(0.75, wrap_up=False):
        host.send("/v1/messages", ask(tools=tools, thread={"type": "create"}))
        thread = {"type": "continue", "previous_message_id": "msg_1"}
        host.send("/v1/messages", ask("x" * 11_000, tools=tools, thread=thread))
    # $0.45 is left, and the history would cost $0.375 to write. The tools are part of it.
    assert 3500 < host.bodies[1]["max_tokens"] < 5000


@pytest.mark.parametrize(
    ("url", "plain", "more", "times"),
    [
        ("/v1/messages", ask(), {"fallbacks": [{"model": SONNET}]}, 2.25),
        ("/v1/messages", ask(), {"fallbacks": "default"}, 2.25),
        (
            "/v1/messages",
            ask(),
            {"context_management": {"edits": [{"type": "compact_1", "trigger": {"value": 1}}]}},
            2.25,
        ),
        ("/v1/messages", ask(), {"context_management": {"edits": [{"type": "compact_1"}]}}, 1),
        (CHAT, ask(model="claude-haiku-4-5"), {"models": [SONNET]}, 3),
        (CHAT, ask(model="gpt-5.5"), {"service_tier": "priority"}, 2.5),
        (CHAT, ask(model="gpt-5.5"), {"service_tier": "flex"}, 1),
        ("/v1/completions", {"model": SONNET, "prompt": "a"}, {"prompt": ["a", "b"], "n": 2}, 4),
        (GEMINI, {"contents": []}, {"generationConfig": {"candidate_count": 3}}, 3),
        ("/models/gemini-4-argon:generateContent", {}, {"serviceTier": "priority"}, 1.8),
    ],
)
def test_what_multiplies_the_cost_multiplies_the_hold(url, plain, more, times):
    ratio = held(url, plain | more).spend_usd / held(url, plain).spend_usd
    assert ratio == pytest.approx(times, rel=0.02)


def test_a_deferred_tool_is_held_once_a_result_names_it():
    tools = [{"name": "look", "description": "x" * 50_000, "defer_loading": True}]
    found = {"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "look"}]}
    with capped(1000):
        Host(DONE).send("/v1/messages", ask(tools=tools))
        admitted(opened(ask([found], tools=tools)))
        assert here().run.held.tokens.input > 50_000


def test_a_model_whose_maximum_is_not_known_gets_a_limit_only_if_its_worst_case_does_not_fit():
    body = {"model": "acme-1", "messages": []}
    assert sent(CHAT, body, 10) == body
    assert sent(CHAT, body, 5)["max_tokens"] == 16_384


def test_a_fallbacks_own_limit_is_lowered_too():
    body = sent("/v1/messages", ask(fallbacks=[{"model": SONNET, "max_tokens": 90_000}]), 1)
    assert body["max_tokens"] == body["fallbacks"][0]["max_tokens"] < 30_000


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/v1/messages", ask(tools=[{"type": "web_search_20250305", "name": "web_search"}])),
        ("/v1/responses", {"model": "gpt-5.5", "input": "", "tools": [{"type": "web_search"}]}),
    ],
)
def test_a_server_tool_is_limited_only_when_money_is_short(url, body):
    def uses(usd):
        found = sent(url, body, usd)
        return found and (found.get("max_tool_calls") or found["tools"][0].get("max_uses"))

    assert sent(url, body, 100) == body
    assert uses(0.15) == 1 < uses(1) < 8
    assert sent(url, body, 0.05) is None


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/v1/messages", ask(max_tokens=0)),
        (CHAT, {"model": "gpt-5.5", "messages": [], "max_tokens": 0}),
        (GEMINI, {"contents": [], "generationConfig": {"max_output_tokens": 100}}),
        ("/model/us.amazon.nova-pro-v1:0/converse", {"messages": []}),
        (f"{OPENAI}/completions", {"model": "gpt-3.5-turbo-instruct", "prompt": "Hi"}),
        ("https://api.mistral.ai/v1/chat/completions", STREAM | {"max_tokens": 9}),
        (
            "/openai/deployments/a/chat/completions?api-version=2024-02-01",
            STREAM | {"max_tokens": 9},
        ),
        ("https://chatgpt.com/backend-api/codex/responses", {"model": "gpt-5.5", "input": "Hi"}),
    ],
)
def test_these_go_out_as_they_came(url, body):
    assert sent(url, body, 0.3) == body


def test_a_deployment_on_azure_gets_the_limit_that_reasoning_models_take():
    body = sent("/openai/deployments/prod/chat/completions", {"messages": []}, 0.3)
    assert body.keys() == {"messages", "max_completion_tokens"}


def test_a_thinking_budget_stays_under_the_limit_on_chat_completions():
    body = sent(CHAT, ask(thinking={"budget_tokens": 32_000}), 0.3)
    assert body["thinking"]["budget_tokens"] < body["max_tokens"]


def rejecting(key):
    def reply(request):
        if key in json.loads(request.content):
            return httpx.Response(422, json={"message": f"{key} is not allowed"})
        return [{"choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 100}}]

    return Host(reply)


@pytest.mark.parametrize(
    ("rejected", "taken"),
    [("stream_options", "max_completion_tokens"), ("max_completion_tokens", "stream_options")],
)
def test_only_a_rejected_edit_is_undone_and_it_is_not_made_again(rejected, taken):
    host = rejecting(rejected)
    with capped() as run:
        assert [host.send(CHAT, STREAM).status_code for _ in range(2)] == [200, 200]
    added = [body.keys() - STREAM.keys() for body in host.bodies]
    assert added == [{rejected, taken}, {taken}, {taken}]
    assert (run.result.spend_usd, run.result.unconfirmed_usd) == (pytest.approx(0.016), 0)


def test_an_error_of_the_clients_own_does_not_stop_later_edits():
    host = rejecting("temperature")
    with capped():
        assert host.send(CHAT, STREAM | {"temperature": 9}).status_code == 422
        host.send(CHAT, STREAM)
    assert len(host.requests) == 4
    assert "max_completion_tokens" in host.bodies[-1]


def test_an_original_that_does_not_fit_is_refused():
    host = rejecting("max_completion_tokens")
    with capped(0.05):
        assert host.send(CHAT, STREAM).status_code == 402
    assert len(host.requests) == 1


def test_a_chatgpt_logins_stream_is_cut_though_it_has_no_content_type():
    host = Host([{"type": "response.output_text.delta", "delta": "字" * 100}] * 1000)
    body = {"model": "gpt-5.5", "input": "Write", "stream": True}
    with capped(0.5) as run, pytest.raises(httpx.ReadError):
        host.send("https://chatgpt.com/backend-api/codex/responses", body)
    assert run.result.spend_usd > 0.25
    assert run.result.spend_usd + run.result.unconfirmed_usd <= 0.5


def test_a_request_that_cannot_be_edited_needs_room_for_the_longest_reply_so_far():
    usage = {"input_tokens": 10, "output_tokens": 20_000}
    host = Host({"model": SONNET, "stop_reason": "end_turn", "usage": usage})
    signed = {"json": ask(), "headers": {"authorization": "AWS4-HMAC-SHA256 dummy"}}
    with capped() as run:
        statuses = [host.send("/v1/messages", {}, **signed).status_code for _ in range(4)]
    assert statuses == [200, 200, 200, 402]
    assert run.result.spend_usd < 1
