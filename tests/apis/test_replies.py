"""What each kind of reply is counted as."""

import json

import httpx
import pytest
from genai_prices import Usage, calc_price

from fullsend_otel import Run

from support.gate import SONNET, Host, capped

GEMINI = "/v1beta/models/{}:generateContent"
STOP = [{"index": 0, "delta": {}, "finish_reason": "stop"}]
CHAT_USAGE = {"prompt_tokens": 1000, "completion_tokens": 100}
RESPONSES_USAGE = {"input_tokens": 1000, "input_tokens_details": {}, "output_tokens": 100}
CONTENTS = {"contents": [{"parts": [{"text": "Hello"}]}]}


def listed(model, provider=None, **usage):
    return float(calc_price(Usage(**usage), model, provider_id=provider).total_price)


def spent(url, body, reply):
    with capped(100) as run:
        assert Host(reply).send(url, body).status_code == 200
    return run.result


def recorded(response):
    with Run(output_dir=False) as run, run.iteration() as iteration:
        iteration.record(response)
    return run.result


def gemini(model, candidate=(), **usage):
    counts = {"promptTokenCount": 1000, "candidatesTokenCount": 1200, **usage}
    candidates = [{"finishReason": "STOP", **dict(candidate)}]
    return {"modelVersion": model, "candidates": candidates, "usageMetadata": counts}


def response(*output, model="gpt-5.5", **more):
    return {"id": "resp_1", "model": model, "output": output, "usage": RESPONSES_USAGE, **more}


def modality(name, tokens):
    return [{"modality": name, "tokenCount": tokens}]


def searched(*queries):
    return {"groundingMetadata": {"webSearchQueries": queries}}


IMAGE, FLASH, OLD_FLASH = "gemini-3-pro-image-preview", "gemini-3-flash-preview", "gemini-2.5-flash"


@pytest.mark.parametrize(
    ("reply", "more"),
    [
        (
            gemini(IMAGE, candidatesTokensDetails=modality("IMAGE", 1120)),
            {"output_image_tokens": 1120},
        ),
        (gemini(FLASH, promptTokensDetails=modality("AUDIO", 900)), {"input_audio_tokens": 900}),
        (gemini("gemini-3.1-pro-preview", promptTokensDetails=modality("AUDIO", 900)), {}),
        (gemini(FLASH, searched("", "one", "two")), {"web_searches": 2}),
        (gemini(OLD_FLASH, searched("one", "two")), {"web_searches": 1}),
    ],
    ids=["an image", "audio", "audio at the plain rate", "searches", "a fee for the request"],
)
def test_images_audio_and_searches_have_their_own_rates(reply, more):
    model = reply["modelVersion"]
    usd = listed(model, input_tokens=1000, output_tokens=1200, **more)
    reply = json.loads(json.dumps(reply))
    for result in (spent(GEMINI.format(model), CONTENTS, reply), recorded(reply)):
        assert (result.spend_usd, result.cost_source) == (pytest.approx(usd), "estimated")


def test_opening_a_page_is_not_a_search():
    calls = [{"type": "web_search_call", "action": {"type": t}} for t in ("search", "open_page")]
    result = spent("/v1/responses", {"model": "gpt-5.5", "input": "Hi"}, response(*calls))
    assert result.spend_usd == pytest.approx(0.008 + 0.01)


def test_the_users_own_rates_keep_the_listed_fees():
    with Run(prices={SONNET: {"input": 1, "output": 1}}) as run, run.iteration() as iteration:
        usage = {"input_tokens": 1000, "server_tool_use": {"web_search_requests": 2}}
        iteration.record({"model": SONNET, "usage": usage})
    assert run.result.spend_usd == pytest.approx(0.001 + 0.02)


@pytest.mark.parametrize(
    ("reply", "lacking"),
    [
        (response({"type": "image_generation_call"}), "image generations"),
        (response({"type": "code_interpreter_call"}), "code executions"),
        (
            {
                "model": "gpt-4o-audio-preview",
                "usage": CHAT_USAGE | {"prompt_tokens_details": {"audio_tokens": 500}},
            },
            "input audio tokens",
        ),
        (
            response(
                usage=RESPONSES_USAGE
                | {
                    "input_tokens_details": {
                        "cache_write_tokens": 900,
                        "cache_write_tokens_details": {"ttl_12h_tokens": 900},
                    }
                }
            ),
            "cache write 12h tokens",
        ),
    ],
)
def test_a_rate_that_the_list_lacks_makes_the_cost_a_lower_bound(reply, lacking, caplog):
    reply = json.loads(json.dumps(reply))
    assert recorded(reply).cost_source == "unknown"
    assert f"no price is known for the {lacking}" in caplog.text
    on_the_wire = spent("/v1/responses", {"model": reply["model"], "input": "Hi"}, reply)
    assert on_the_wire.cost_source == "unknown"
    assert on_the_wire.unconfirmed_usd > 0


def test_fees_with_no_price_cannot_run_past_the_cap():
    host = Host(lambda _: response({"type": "image_generation_call"}))
    body = {"model": "gpt-5.5", "input": "Draw", "tools": [{"type": "image_generation"}]}
    with capped(1):
        statuses = [host.send("/v1/responses", body).status_code for _ in range(10)]
    assert statuses.count(200) == 3


@pytest.mark.parametrize(
    ("usage", "headers"),
    [
        ({"cost": 0.021}, {}),
        ({"cost": {"total_cost": 0.021}}, {}),
        ({"cost_in_usd_ticks": 210_000_000}, {}),
        ({}, {"x-litellm-response-cost": "0.021"}),
    ],
)
def test_a_cost_that_the_host_states_is_the_reported_cost(usage, headers):
    reply = httpx.Response(200, json={"usage": CHAT_USAGE | usage}, headers=headers)
    result = spent("/v1/chat/completions", {"model": "team-default", "messages": []}, reply)
    assert (result.total_cost_usd, result.cost_source) == (pytest.approx(0.021), "reported")


def test_a_host_that_charges_more_than_the_list_is_held_at_its_own_price():
    def reply(request):
        output = min(3000, json.loads(request.content)["max_tokens"])
        return {"usage": {"prompt_tokens": 1, "completion_tokens": output, "cost": output * 9e-5}}

    with capped(1) as run:
        for _ in range(6):
            body = {"model": "gpt-5.5", "messages": [], "max_tokens": 3000}
            Host(reply).send("/v1/chat/completions", body)
    assert 0.95 < run.result.spend_usd <= 1


def test_the_address_chooses_among_a_routers_providers():
    model = "deepseek-ai/DeepSeek-R1"
    url = "https://router.huggingface.co/together/v1/chat/completions"
    result = spent(url, {"model": model, "messages": []}, {"model": model, "usage": CHAT_USAGE})
    usd = listed(model, "huggingface_together", input_tokens=1000, output_tokens=100)
    assert result.spend_usd == pytest.approx(usd)


@pytest.mark.parametrize(
    "ending",
    [
        [{"choices": STOP}, {"choices": [{"index": 0, "delta": {}}], "usage": CHAT_USAGE}],
        [{"choices": STOP, "usage": CHAT_USAGE}],
        [{"choices": STOP, "x_groq": {"usage": CHAT_USAGE}}],
    ],
)
def test_a_chat_stream_may_give_its_usage_in_several_ways(ending):
    body = {"model": "gpt-5.5", "messages": [], "stream": True}
    result = spent("/v1/chat/completions", body, ending)
    assert (result.spend_usd, result.cost_source) == (pytest.approx(0.008), "estimated")


def test_a_running_count_is_not_the_final_usage():
    chunk = {"choices": [{"delta": {"content": "Hi"}}], "usage": CHAT_USAGE}
    body = {"model": "gpt-5.5", "messages": [], "stream": True}
    assert spent("/v1/chat/completions", body, [chunk]).cost_source == "unknown"


def test_each_model_that_was_tried_is_paid_at_its_own_price():
    declined = {"type": "message", "model": SONNET, "input_tokens": 1000, "output_tokens": 1000}
    answer = {"input_tokens": 2000, "output_tokens": 100}
    attempts = [declined, {"type": "fallback_message", "model": "claude-haiku-4-5", **answer}]
    events = [
        {"type": "message_start", "message": {"model": SONNET, "usage": {"input_tokens": 1000}}},
        {"type": "message_delta", "delta": {}, "usage": answer | {"iterations": attempts}},
    ]
    result = spent("/v1/messages", {"model": SONNET, "messages": [], "stream": True}, events)
    assert result.spend_usd == pytest.approx(0.018 + 0.0025)


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        ({}, {"x-amzn-bedrock-input-token-count": "12", "x-amzn-bedrock-output-token-count": "20"}),
        ({"prompt_token_count": 12, "generation_token_count": 20}, {}),
    ],
)
def test_bedrock_counts_the_tokens_of_any_model(body, headers):
    model = "us.meta.llama3-3-70b-instruct-v1:0"
    reply = httpx.Response(200, json={"generation": "Hi", **body}, headers=headers)
    result = spent(f"/model/{model}/invoke", {"prompt": "Hello"}, reply)
    assert result.spend_usd == pytest.approx(
        listed(model, "aws", input_tokens=12, output_tokens=20)
    )
    assert result.cost_source == "estimated"


@pytest.mark.parametrize(
    ("path", "reply"),
    [
        ("/v1/chat/completions/", {"usage": CHAT_USAGE}),
        ("/openai/deployments/analytics-events/chat/completions", {"usage": CHAT_USAGE}),
        ("/v1/projects/telemetry/mcp/responses", {"usage": RESPONSES_USAGE}),
        ("/v1/decisions", {"usage": RESPONSES_USAGE}),
        ("/v2/chat", {"usage": {"billed_units": {"input_tokens": 1000, "output_tokens": 100}}}),
        ("/api/chat", {"done": True, "prompt_eval_count": 1000, "eval_count": 100}),
        (
            "/v1beta/interactions",
            {
                "object": "interaction",
                "status": "completed",
                "usage": {"total_input_tokens": 1000, "total_thought_tokens": 100},
            },
        ),
    ],
)
def test_usage_counts_on_whatever_path_it_comes(path, reply):
    result = spent(path, {"model": "gpt-5.5", "messages": []}, reply)
    assert (result.spend_usd, result.cost_source) == (pytest.approx(0.008), "estimated")


def test_a_total_that_includes_the_cache_is_not_taken_for_reasoning():
    usage = CHAT_USAGE | {"total_tokens": 51_100, "cache_read_input_tokens": 50_000}
    assert recorded({"model": SONNET, "usage": usage}).spend_usd == pytest.approx(0.0195)


def test_a_form_names_its_model_too():
    details = {"text_tokens": 100, "image_tokens": 900}
    usage = {"input_tokens": 1000, "input_tokens_details": details, "output_tokens": 4000}
    form = {"data": {"model": "gpt-image-1"}, "files": {"image": b"\xff" * 100_000}}
    with capped() as run:
        Host({"usage": usage}).send("/v1/images/edits", b"", **form)
    assert run.result.spend_usd == pytest.approx(0.0005 + 0.009 + 0.16)


def test_a_list_of_events_that_breaks_off_is_not_final():
    def body():
        yield b'[{"usageMetadata": {"promptTokenCount": 5}}, {"candidates": ['
        raise httpx.ReadError("dropped")

    with capped() as run, pytest.raises(httpx.ReadError):
        Host(httpx.Response(200, content=body())).send(GEMINI.format(FLASH), CONTENTS)
    assert run.result.cost_source == "unknown" and run.result.unconfirmed_usd > 0


def test_a_background_response_that_fails_costs_nothing():
    host = background_host()
    with capped() as run:
        reply_id = host.send("/v1/responses", BACKGROUND).json()["id"]
        host.reply = {"id": reply_id, "status": "failed", "output": [], "error": {"code": "a"}}
        host.send(f"/v1/responses/{reply_id}")
        assert run.remaining_usd == 1


def background_host():
    def reply(request):
        if request.method == "POST" and "cancel" not in request.url.path:
            return {"id": f"resp_{len(host.requests)}", "status": "queued", "output": []}
        return response(id=request.url.path.split("/")[3], status="completed")

    return (host := Host(reply))


BACKGROUND = {"model": "gpt-5.5", "input": "Think", "background": True}


@pytest.mark.parametrize(("suffix", "body"), [("", None), ("/cancel", {})])
def test_a_background_response_settles_its_hold_once(suffix, body):
    host = background_host()
    with capped(2) as run:
        ids = [host.send("/v1/responses", BACKGROUND).json()["id"] for _ in range(5)]
        assert run.remaining_usd < 0.2
        for reply_id in ids * 2:
            host.send(f"/v1/responses/{reply_id}{suffix}", body)
        assert run.remaining_usd == pytest.approx(2 - 5 * 0.008)
    assert (run.result.cost_source, run.result.unconfirmed_usd) == ("estimated", 0)


def test_a_background_response_that_is_never_fetched_stays_unconfirmed():
    with capped(2) as run:
        background_host().send("/v1/responses", BACKGROUND | {"max_output_tokens": 10_000})
    assert run.result.cost_source == "unknown"
    assert run.result.unconfirmed_usd == pytest.approx(0.3, abs=0.01)


def test_fetching_another_runs_response_is_free():
    with capped() as run:
        background_host().send("/v1/responses/resp_7")
    assert run.result.spend_usd == 0


@pytest.mark.parametrize("header", ["x-ms-served-model", "openai-model"])
def test_a_header_that_names_the_model_outranks_the_name_in_the_body(header):
    body = {"model": "gpt-4o-mini", "output": [], "usage": RESPONSES_USAGE}
    reply = httpx.Response(200, json=body, headers={header: "gpt-5.5-2026-04-23"})
    result = spent("/openai/v1/responses", {"model": "gpt-4o-mini", "input": "Hi"}, reply)
    assert result.spend_usd == pytest.approx(0.008)


def test_a_prompt_router_is_priced_as_the_model_that_it_chose():
    arn = "arn:aws:bedrock:us-east-1:111122223333:"
    trace = {
        "promptRouter": {"invokedModelId": f"{arn}inference-profile/global.anthropic.{SONNET}"}
    }
    usage = {"inputTokens": 1000, "outputTokens": 100}
    reply = {"stopReason": "end_turn", "usage": usage, "trace": trace}
    result = spent(f"/model/{arn}prompt-router%2Fa1/converse", {"messages": []}, reply)
    assert result.spend_usd == pytest.approx(0.0045)


def test_an_alias_with_no_price_is_held_as_the_model_that_last_answered():
    usage = {"input_tokens": 10, "output_tokens": 10}
    host = Host({"model": "claude-haiku-4-5", "stop_reason": "end_turn", "usage": usage})
    with capped():
        for _ in range(2):
            host.send("/v1/messages", {"model": "cheap", "max_tokens": 64_000, "messages": []})
    assert host.bodies[0]["max_tokens"] < 20_000
    assert host.bodies[1]["max_tokens"] == 64_000
