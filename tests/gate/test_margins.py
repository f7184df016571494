"""Each of the gate's margins, from both sides. The figures are written out on purpose.

A token costs a millionth of a dollar here, so caps, holds and fees are all given in tokens.
"""

import base64
import io
import json
import time

import pytest
from pypdf import PdfWriter

from fullsend_otel._core.usage import Request, Tokens
from fullsend_otel._gate.memory import InputBounds
from fullsend_otel._gate.protocol import ClientLeft, Count, Cut, Failed, Head, Send
from fullsend_otel._run.run_limiter import RunLimiter

from support.gate import (
    CHAT,
    MESSAGES,
    RESPONSES,
    SSE,
    admitted,
    answer,
    ask,
    capped,
    not_sent,
    opened,
    relayed,
    stream,
)

GEMINI = "https://model.test/v1beta/models/m1:generateContent"
CONVERSE = "https://model.test/model/m1/converse"
RATES = {"input": 1, "output": 1, "cache_read": 0.5, "cache_write": 1, "cache_write_1h": 1}
# A request with this header may not be edited.
SIGNED = {"content-md5": "dummy"}
PLENTY = 10**8
# What is held for a fee whose price is not known: three cents.
FEE = 30_000


class Clock:
    seconds = 0


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It stands still until a test sets it."""
    clock, start_ns = Clock(), time.monotonic_ns()
    monkeypatch.setattr(time, "monotonic_ns", lambda: start_ns + round(clock.seconds * 1e9))
    return clock


def cap(tokens=PLENTY, limit="max_cost_usd", model="m"):
    options = {"prices": {"m": RATES, model: RATES}, "output_dir": False}
    if limit == "max_tokens":
        return capped(None, max_tokens=tokens, **options)
    return capped((tokens + 0.01) / 1e6, **options)  # A little over, so that no float rounds down.


either_limit = pytest.mark.parametrize("limit", ["max_cost_usd", "max_tokens"])


def asking(text="Hello", **more):
    return ask(text, **{"model": "m", "max_tokens": 1000, **more})


def length(value):
    return len(json.dumps(value, separators=(",", ":")))


def size(body):
    """The bytes of a request's values, with each item of a list taken alone."""
    lists = (value if isinstance(value, list) else [value] for value in body.values())
    return sum(length(item) for items in lists for item in items)


def plain_input(body):
    """What is held for the input of a first request that has only text."""
    return size(body) + 100


def with_input(tokens, **more):
    return asking("x" * (tokens - plain_input(asking("", **more))), **more)


def tokens_of(usd):
    return round(usd * 1e6)


def lost(run, exchange):
    """What a request held, which is left unconfirmed when no reply to it comes."""
    exchange.advance(Failed())
    return tokens_of(run.result.unconfirmed_usd)


def held(run, body, url=MESSAGES, headers=()):
    admitted(exchange := opened(body, url, headers))
    return lost(run, exchange)


def allowance(body, url=MESSAGES, output=1000):
    """What a first request holds beyond its text and its output."""
    with cap(model=body.get("model", "m1")) as run:
        return held(run, body, url) - plain_input(body) - output


def sent(body, url=MESSAGES, headers=()):
    """The body that goes to the host, or None if the request is refused."""
    command = admitted(exchange := opened(body, url, headers))
    not_sent(exchange)
    return json.loads(command.body) if isinstance(command, Send) else None


def answered(body, **usage):
    admitted(exchange := opened(body))
    answer(exchange, stream(model="m", **usage))


def followed_by(body, content):
    turns = {"role": "assistant", "content": content}, {"role": "user", "content": "More"}
    return body | {"messages": [*body["messages"], *turns]}


# The input


@pytest.mark.parametrize(("text", "tokens"), [("", 0), ("x" * 5000, 5000)], ids=["empty", "long"])
def test_input_is_held_at_a_token_for_each_byte_and_100_for_its_framing(text, tokens):
    with cap() as run:
        assert held(run, asking(text)) == tokens + size(asking("")) + 100 + 1000


def test_a_history_that_the_run_has_not_seen_is_held_at_80_000_tokens():
    assert allowance(asking(thread={"previous_message_id": "unseen"})) == 80_000


def test_input_is_held_at_no_more_than_a_million_tokens_if_the_window_is_not_known():
    with cap() as run:
        assert held(run, asking([{"type": "image", "url": "a"}] * 100)) == 1_000_000 + 1000


@pytest.mark.parametrize(
    ("key", "thinking"),
    [
        ("signature", 7000),
        ("encrypted_content", 7000),
        ("thoughtSignature", 7000),
        ("thought_signature", 7000),
        ("redacted_thinking", 7000),
        ("thinking", 0),
    ],
)
def test_encrypted_thinking_is_held_at_the_whole_output_of_its_reply(key, thinking):
    first = asking("x" * 5000)
    second = followed_by(first, [{key: "short"}])
    with cap() as run:
        answered(first, input=1200, output=7000)
        assert held(run, second) == 1200 + size(second) - size(first) + thinking + 1000


@pytest.mark.parametrize("counts", [(1200, 8220), (1200, 9000), (6000, 13_020)])
def test_encrypted_thinking_is_held_for_each_reply_whichever_earlier_count_is_used(counts):
    first = asking("x" * 5000)
    second = followed_by(first, [{"signature": "one"}])
    third = followed_by(second, [{"signature": "two"}])
    by_second = counts[1] + size(third) - size(second) + 7000
    by_first = counts[0] + size(third) - size(first) + 2 * 7000
    by_bytes = plain_input(third) + 2 * 7000
    with cap() as run:
        answered(first, input=counts[0], output=7000)
        answered(second, input=counts[1], output=7000)
        assert held(run, third) - 1000 == min(by_second, by_first, by_bytes)


def test_encrypted_thinking_is_held_though_the_message_before_it_has_changed():
    first = asking("x" * 5000)
    second = followed_by(first, [{"signature": "one"}])
    first["messages"].append({"role": "system", "content": "Mind the time."})
    with cap() as run:
        answered(first, input=1200, output=7000)
        assert held(run, second) > 1200 + 7000 + 1000


@pytest.mark.parametrize(("saved", "is_used"), [(100, False), (101, True)])
def test_an_earlier_count_is_used_if_it_saves_more_than_100_tokens(saved, is_used):
    body = asking("x" * 5000)
    with cap() as run:
        answered(body, input=size(body) - saved)
        assert held(run, body) - 1000 == (size(body) - saved if is_used else plain_input(body))


@pytest.mark.parametrize(("others", "tokens"), [(63, 1200), (64, 5000)])
def test_the_counts_of_the_last_64_requests_are_remembered(others, tokens):
    with cap() as run:
        answered(with_input(5000), input=1200)
        for _ in range(others):
            answered(asking(), input=10)
        assert held(run, with_input(5000)) == tokens + 1000


@pytest.mark.parametrize(("replies", "tokens"), [(10_000, 1200), (10_001, 80_000)])
def test_the_sizes_of_the_last_10_000_histories_are_remembered(replies, tokens):
    with cap():
        request = opened(asking(thread={"previous_message_id": "r0"})).request
    bounds = InputBounds()  # Alone, as so many whole exchanges would take seconds.
    bound = bounds.of(request)
    for number in range(replies):
        bounds.remember(request, bound, Request("m", Tokens(1200), id=f"r{number}"))
    assert bounds.of(request).history_tokens == tokens


def test_input_that_is_cached_for_12_hours_is_held_at_twice_its_price():
    with cap() as run:
        assert held(run, with_input(5000, cache_control={"ttl": "12h"})) == 2 * 5000 + 1000


@pytest.mark.parametrize(
    ("url", "more", "trigger"),
    [
        (MESSAGES, {"context_management": {"edits": [{"type": "compact"}]}}, 150_000),
        (RESPONSES, {"context_management": [{}], "max_output_tokens": 1000}, 100_000),
    ],
)
@pytest.mark.parametrize(("short_by", "output"), [(1, 1000), (0, 3000)])
def test_a_summary_is_held_from_the_default_trigger_on(url, more, trigger, short_by, output):
    """The summary is written and then read, and the answer is written."""
    with cap() as run:
        assert held(run, with_input(trigger - short_by, **more), url) == trigger - short_by + output


# The provider's count


def test_the_providers_count_is_held_with_five_percent_more():
    with cap(60_000) as run:
        exchange = opened(with_input(50_000))
        exchange.advance()
        exchange.advance(b'{"input_tokens": 20000}')
        # The output limit is not sent to be counted, so its bytes are added.
        assert lost(run, exchange) == 21_000 + len("[1000]") + 1000


@pytest.mark.parametrize(("tokens", "command"), [(10_000, Send), (10_001, Count)])
def test_only_more_than_10_000_new_tokens_are_worth_counting(tokens, command):
    with cap(15_000):
        assert isinstance(opened(with_input(tokens)).advance(), command)


@either_limit
@pytest.mark.parametrize(("left", "command"), [(40_000, Send), (39_999, Count)])
def test_input_is_counted_if_it_could_take_more_than_half_of_what_is_left(limit, left, command):
    with cap(left, limit):
        assert isinstance(opened(with_input(20_000)).advance(), command)


# Where the provider gives no count


@pytest.mark.parametrize("url", [CHAT, MESSAGES], ids=["no endpoint", "no answer"])
@pytest.mark.parametrize(
    ("letter", "saved"), [("x", 9000), (" ", 9000), ("é", 19_000), ("X", 0), ("7", 0), (";", 0)]
)
def test_with_no_count_the_bytes_of_words_beyond_2000_are_two_to_a_token(url, letter, saved):
    text = letter * 20_000
    in_keys = len("m" + "role" + "user" + "content")
    with cap(plain_input(asking("")) + 30_000) as run:
        tokens = held(run, asking(text), url) - plain_input(asking("")) - 1000
    assert tokens == len(text.encode()) - (saved and saved + in_keys // 2)


@either_limit
@pytest.mark.parametrize(("left", "limit_is_above"), [(40_000, False), (39_999, True)])
def test_words_are_spared_only_if_the_input_could_take_more_than_half(limit, left, limit_is_above):
    with cap(left, limit):
        output = sent(with_input(20_000, max_tokens=50_000), CHAT)["max_tokens"]
    assert (output > 20_000) == limit_is_above


def test_the_bytes_of_an_image_are_not_spared_as_words():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "a" * 20_000}}
    with cap(20_000) as run:
        assert held(run, asking([image]), CHAT) > 12_000 + 1000


def test_a_long_prompt_that_costs_a_third_of_the_cap_is_sent_as_it_is():
    body = ask("Some plain words. " * 3050, model="gpt-5.5", max_tokens=1000)
    with capped(0.25):
        assert sent(body, CHAT) == body


# Media


def pdf(pages):
    writer, file = PdfWriter(), io.BytesIO()
    for _ in range(pages):
        writer.add_blank_page(10, 10)
    writer.write(file)
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    ("model", "block", "tokens"),
    [
        pytest.param("m", {"type": "image", "url": "a"}, 12_000, id="an image"),
        pytest.param("gpt-4o-mini", {"type": "image", "url": "a"}, 50_000, id="a small model's"),
        pytest.param("m", {"type": "document", "data": pdf(3)}, 3 * 5000, id="three pages"),
        pytest.param("m", {"type": "document", "url": "a"}, 40_000, id="a named file"),
        pytest.param(
            "m", {"type": "document", "format": "txt", "data": "x" * 700}, 700 + 1000, id="a text"
        ),
        pytest.param("m", {"type": "video", "data": "x" * 19}, 4000, id="a short recording"),
        pytest.param("m", {"type": "video", "data": "x" * 20_000}, 4000 + 1000, id="a long one"),
        pytest.param("m", {"type": "video", "url": "x" * 2000}, 40_000, id="the longest address"),
        pytest.param("m", {"type": "video", "url": "x" * 2001}, 4000 + 100, id="data as address"),
    ],
)
def test_media_is_held_at_its_allowance_in_place_of_its_bytes(model, block, tokens):
    assert allowance(asking([block], model=model)) == tokens - length(block)


def test_an_item_that_the_server_keeps_is_held_at_5000_tokens():
    item = {"id": "stored"}
    assert allowance(asking(input=[item])) == 5000 - length(item)


@pytest.mark.parametrize(
    ("model", "kind", "sound"), [("m", "audio", 4000), ("a-gemini", "video", 500)]
)
def test_all_of_a_recording_and_an_eighth_of_a_video_is_held_as_sound(model, kind, sound):
    block = {"type": kind, "data": "x"}
    # Sound is taken to cost 40 times as much as this model's text.
    assert allowance(asking([block], model=model)) == 4000 + 39 * sound - length(block)


# What the provider adds


def responding(**more):
    return {"model": "m", "input": "Hello", "max_output_tokens": 1000, **more}


def generating(**more):
    return {"contents": [], "generationConfig": {"maxOutputTokens": 1000}, **more}


def conversing(**more):
    return {"messages": [], "inferenceConfig": {"maxTokens": 1000}, **more}


@pytest.mark.parametrize(
    ("url", "body", "tokens"),
    [
        pytest.param(MESSAGES, asking(tools=[{"name": "look"}]), 1000, id="tools"),
        pytest.param(CHAT, asking(tools=[{"type": "function"}]), 1000, id="a chat's tools"),
        pytest.param(MESSAGES, asking(tools=[{"type": "bash"}]), 1000 + 2500, id="a built-in tool"),
        pytest.param(RESPONSES, responding(reasoning={"mode": "pro"}), 2000, id="pro mode"),
        pytest.param(
            RESPONSES, responding(prompt={"id": "a", "version": "1"}), 10_000, id="a stored prompt"
        ),
        pytest.param(CHAT, asking(model="a-grok"), 1000 + 4096, id="Grok's prompt and reasoning"),
    ],
)
def test_what_the_provider_adds_is_held(url, body, tokens):
    assert allowance(body, url) == tokens


def test_an_open_model_on_openrouter_is_held_at_twice_its_price():
    with cap() as run:
        url = "https://openrouter.ai/api/v1/chat/completions"
        assert held(run, with_input(5000), url) == 2 * (5000 + 1000)


@pytest.mark.parametrize(("stated", "markup"), [(2.9, 1), (3.5, 3.5), (9.5, 9.5)])
def test_a_stated_cost_that_counts_raises_later_holds(stated, markup):
    with cap() as run:
        answered(asking(), input=900, output=100, step={"extra": {"cost": stated * 0.001}})
        assert held(run, with_input(5000)) == markup * (5000 + 1000)


@pytest.mark.parametrize(("stated", "markup"), [(0.0105, 1), (0.028, 2), (0.15, 10)])
def test_beyond_ten_times_the_own_price_holds_go_by_the_cautious_rate(stated, markup):
    with cap() as run:  # The reply would cost $0.014 at that rate.
        answered(asking(), input=900, output=100, step={"extra": {"cost": stated}})
        assert held(run, with_input(5000)) == markup * (5000 * 12.5 + 1000 * 50)


# Tools on the server


@pytest.mark.parametrize(
    ("url", "body", "uses", "each"),
    [
        (RESPONSES, responding(tools=[{"type": "web_search"}]), 8, 10_000 + FEE),
        (RESPONSES, responding(tools=[{"type": "x_search"}]), 8, 10_000 + FEE),
        (RESPONSES, responding(tools=[{"type": "file_search"}]), 8, 10_000 + FEE),
        (RESPONSES, responding(tools=[{"type": "code_interpreter"}]), 8, 4000 + FEE),
        (RESPONSES, responding(tools=[{"type": "image_generation"}]), 8, 3000 + 250_000),
        (RESPONSES, responding(tools=[{"type": "mcp"}]), 8, 5000),
        (CHAT, asking(web_search_options={}, response_format={}), 3, 10_000 + FEE),
        (CHAT, asking(tools=[{"type": "openrouter:web_search"}]), 5, 5000 + FEE),
        (CHAT, asking(model="m:online", response_format={}), 1, 5000 + FEE),
        (GEMINI, generating(tools=[{"googleSearch": {}}]), 5, 2000 + FEE),
        (GEMINI, generating(tools=[{"urlContext": {}}]), 3, 8000),
        (CONVERSE, conversing(toolConfig={"tools": [{"systemTool": {}}]}), 3, 8000),
    ],
)
def test_each_use_of_a_server_tool_is_held_with_its_result_and_fee(url, body, uses, each):
    assert allowance(body, url) == 1000 + uses * each


def rereading(context, uses, result):
    """After each use, the conversation and all the results so far are read again."""
    return sum(context + use * result for use in range(1, uses + 1))


@pytest.mark.parametrize(
    ("url", "body", "prompt", "uses", "result", "each"),
    [
        (MESSAGES, asking(tools=[{"type": "web_search"}]), 3500, 10, 14_000, 300 + FEE),
        (MESSAGES, asking(tools=[{"type": "web_fetch"}]), 3500, 5, 14_000, 300),
        (MESSAGES, asking(tools=[{"type": "advisor"}]), 3500, 3, 2000, 4096),
        (MESSAGES, asking(tools=[{"type": "code_execution"}]), 3500, 5, 5000, 300),
        (MESSAGES, asking(tools=[{"type": "tool_search"}]), 3500, 2, 1000, 100),
        (MESSAGES, asking(mcp_servers=[{"name": "a"}]), 3500, 5, 5000, 300),
        (RESPONSES, responding(multi_agent={"enabled": True}), 0, 3, 5000, 4096),
    ],
)
def test_a_server_tool_may_hold_the_conversation_again_for_each_use(
    url, body, prompt, uses, result, each
):
    reread = rereading(plain_input(body) + prompt, uses, result)
    assert allowance(body, url) == prompt + reread + uses * each


def test_an_advisor_on_openrouter_is_held_as_a_second_reader():
    body = asking(tools=[{"type": "openrouter:advisor", "parameters": {"model": "m"}}])
    reread = rereading(plain_input(body) + 1000, uses=5, result=1000)
    assert allowance(body, CHAT) == 1000 + 2 * reread + 5 * 4096


@pytest.mark.parametrize("tool", [{"type": "web_search"}, {"type": "advisor", "model": "m"}])
def test_a_hosts_markup_applies_to_all_that_a_server_tool_costs(tool):
    def held_after(stated_usd):
        with cap() as run:
            answered(asking(), input=900, output=100, step={"extra": {"cost": stated_usd}})
            return held(run, asking(tools=[tool]))

    assert held_after(0.004) == 4 * held_after(0.001)


@either_limit
@pytest.mark.parametrize(("left", "uses"), [(150_000, 10), (149_999, 9)])
def test_server_tools_get_a_third_of_what_the_input_leaves(limit, left, uses):
    body = responding(tools=[{"type": "mcp"}], max_tool_calls=40)  # 5,000 tokens for each use
    with cap(plain_input(body) + 1000 + left, limit):
        assert sent(body, RESPONSES)["max_tool_calls"] == uses


def test_a_server_tool_keeps_one_use_though_that_is_more_than_a_third():
    with cap(10_000):
        assert sent(responding(tools=[{"type": "mcp"}]), RESPONSES)["max_tool_calls"] == 1


def test_a_number_of_uses_that_does_not_fit_is_lowered_to_50_at_most():
    body = responding(tools=[{"type": "mcp"}], max_tool_calls=1000)
    with cap(3_000_000):
        assert sent(body, RESPONSES)["max_tool_calls"] == 50


# The output


def unlimited(model="m"):
    return {"model": model, "messages": []}


@pytest.mark.parametrize(
    ("model", "tokens"),
    [
        ("m", 128_000),
        ("gpt-4o", 16_384),
        ("gpt-5-pro", 272_000),
        ("gpt-5", 128_000),
        ("gpt-4.1", 32_768),
        ("gpt-4", 4096),
        ("o3", 100_000),
        ("gemini-2.0-m", 8192),
        ("a-gemini", 65_536),
        ("nova-lite", 10_000),
    ],
)
def test_a_request_with_no_limit_holds_the_most_that_its_model_writes(model, tokens):
    assert allowance(unlimited(model), CHAT, output=0) == tokens


def test_an_older_completion_with_no_limit_holds_16_tokens():
    url = "https://model.test/openai/deployments/m/completions"
    assert allowance({"model": "m", "prompt": "Hello"}, url, output=0) == 16


@pytest.mark.parametrize(
    ("model", "limit"),
    [("jamba", 4096), ("claude-m-4", 32_000), ("gemma", 8000), ("m", 16_384)],
)
def test_a_limit_that_is_added_is_no_higher_than_the_model_is_known_to_accept(model, limit):
    with cap(120_000, model=model):
        assert sent(unlimited(model), CHAT)["max_tokens"] == limit


@pytest.mark.parametrize(
    ("body", "headers", "least"),
    [
        pytest.param(asking(max_tokens=9000), {}, 256, id="any"),
        pytest.param(
            asking(max_tokens=9000, thinking={"budget_tokens": 8000}), {}, 1280, id="thinking"
        ),
        pytest.param(asking(max_tokens=9000), SIGNED, 4096, id="signed"),
    ],
)
@pytest.mark.parametrize(("short_by", "is_sent"), [(0, True), (1, False)])
def test_a_request_is_sent_only_if_a_useful_reply_fits(body, headers, least, short_by, is_sent):
    with cap(plain_input(body) + least - short_by):
        assert bool(sent(body, headers=headers)) == is_sent


@pytest.mark.parametrize(("left", "is_sent"), [(2500, True), (2499, False)])
def test_a_request_for_an_image_is_sent_only_if_2500_tokens_fit(left, is_sent):
    body, url = {"contents": []}, "https://model.test/v1beta/models/m1-image:generateContent"
    with cap(plain_input(body) + left, "max_tokens", "m1-image"):
        assert bool(sent(body, url)) == is_sent


@pytest.mark.parametrize(("left", "is_sent"), [(6000, True), (5999, False)])
def test_a_signed_request_is_sent_only_if_the_longest_reply_so_far_fits(left, is_sent):
    with cap(6600 + 500 + left):
        answered(asking(), input=600, output=6000)
        assert bool(sent(with_input(500, max_tokens=9000), headers=SIGNED)) == is_sent


@pytest.mark.parametrize(("left", "is_sent"), [(10_000, True), (9999, False)])
def test_a_request_of_which_nothing_is_known_is_sent_only_if_a_cent_fits(left, is_sent):
    with cap(left):
        assert bool(sent({"requests": []}, f"{MESSAGES}/batches")) == is_sent


def test_a_share_of_what_is_left_is_at_least_4096_tokens():
    with cap(6000):
        assert sent(unlimited(), CHAT)["max_tokens"] == 4096


def test_a_share_of_what_is_left_is_at_least_twice_the_longest_reply():
    with cap(13_000):
        answered(asking(), input=200, output=3000)
        assert sent(unlimited(), CHAT)["max_tokens"] == 6000


@pytest.mark.parametrize(("limit", "budget"), [(8000, 6000), (1368, 1026), (1300, 1024)])
def test_thinking_gets_three_quarters_of_a_lowered_limit_and_at_least_1024(limit, budget):
    body = asking(max_tokens=32_000, thinking={"budget_tokens": 30_000})
    with cap(plain_input(body) + limit):
        assert sent(body)["thinking"]["budget_tokens"] == budget


# A stream that has to be cut


def delta(text):
    event = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}}
    return f"data: {json.dumps(event)}\n\n".encode()


def is_cut(clock, *timeline):
    """Whether a stream with room for 5,000 tokens is cut. Each step is (seconds, bytes of text)."""
    body = asking(max_tokens=9000, stream=True)

    def chunks():
        for clock.seconds, shown in timeline:
            yield delta("x" * shown)

    with cap(plain_input(body) + 5000):
        admitted(exchange := opened(body, headers=SIGNED))
        try:
            answer(exchange, chunks())
        except Cut:
            return True
    return False


@pytest.mark.parametrize(("shown", "cut"), [(14_999, False), (15_000, True)])
def test_a_stream_is_cut_at_three_bytes_to_a_token(clock, shown, cut):
    assert is_cut(clock, (0, shown)) == cut


@pytest.mark.parametrize(("seconds", "cut"), [(19.99, False), (20.01, True)])
def test_a_silent_stream_is_cut_at_250_tokens_a_second(clock, seconds, cut):
    assert is_cut(clock, (seconds, 0)) == cut


@pytest.mark.parametrize(("pause", "cut"), [(0.49, False), (0.51, True)])
def test_a_pause_of_more_than_half_a_second_is_a_silence(clock, pause, cut):
    assert is_cut(clock, (0, 14_900), (pause, 1)) == cut


def test_a_silent_stream_is_looked_at_each_second():
    with cap():
        admitted(exchange := opened(asking(stream=True)))
        exchange.advance(Head(200, SSE))
        assert exchange.advance().seconds == 1


# A reply whose usage never comes


def dropped(clock, body, shown=0, seconds=0):
    """The result of a run whose one stream ends after this much text and time."""
    with cap() as run:
        admitted(exchange := opened(body))
        exchange.advance(Head(200, SSE))
        clock.seconds = seconds
        relayed(exchange, [delta("x" * shown)])
    return run.result


@pytest.mark.parametrize(("shown", "booked"), [(5000, 1000), (4999, 999)])
def test_a_dropped_stream_is_booked_at_five_bytes_to_a_token(clock, shown, booked):
    body = asking(stream=True)
    more_usd = dropped(clock, body, shown).spend_usd - dropped(clock, body).spend_usd
    assert tokens_of(more_usd) == booked


@pytest.mark.parametrize(("bytes_", "booked"), [(5000, 1000), (4999, 999)])
def test_input_that_was_never_counted_is_booked_at_five_bytes_to_a_token(clock, bytes_, booked):
    body = with_input(bytes_ + 100, stream=True)
    assert tokens_of(dropped(clock, body).spend_usd) == booked


@pytest.mark.parametrize(
    ("shown", "seconds", "output"),
    [
        pytest.param(0, 0, 4096, id="4096 tokens"),
        pytest.param(3000, 0, 4096 + 3000, id="and one for each byte"),
        pytest.param(0, 7, 4096 + 7000, id="and 1000 for each second"),
    ],
)
def test_what_a_dropped_stream_can_have_written_stays_unconfirmed(clock, shown, seconds, output):
    result = dropped(clock, with_input(500, max_tokens=50_000, stream=True), shown, seconds)
    assert tokens_of(result.spend_usd + result.unconfirmed_usd) == 500 + output


@pytest.mark.parametrize(("seconds", "reads_on"), [(59.9, True), (60, False)])
def test_a_reply_is_waited_for_a_minute_after_its_client_has_left(clock, seconds, reads_on):
    with cap():
        admitted(exchange := opened(asking()))
        exchange.advance(ClientLeft())
        clock.seconds = seconds
        assert bool(exchange.advance()) == reads_on


def test_a_request_waits_15_minutes_for_the_holds_of_others():
    with cap(1500):
        admitted(opened(asking()))
        assert admitted(opened(asking())).seconds == 15 * 60


# What is kept back for a last answer


def working(text="Go"):
    return asking(text, max_tokens=10**6, tools=[{"name": "look"}])


def kept_back(run, body, limit=500_000):
    """What a request's lowered limit leaves of the cap: room for it and for a last request."""
    return limit - tokens_of(run.result.spend_usd) - sent(body)["max_tokens"]


def likely_input(body):
    return 2 * (size(body) // 5)


# A last request has 2,000 more tokens of input, the least useful output and a short answer.
LAST = 2000 + 256 + 1000


@pytest.mark.parametrize("text", ["Go", "x" * 1000], ids=["short", "long"])
def test_enough_is_kept_back_for_a_last_request_with_a_short_answer(text):
    body = working(text)
    with cap(500_000) as run:
        assert kept_back(run, body) == 2 * likely_input(body) + LAST


@pytest.mark.parametrize(("left", "keeps_back"), [(4096, True), (4095, False)])
def test_nothing_is_kept_back_unless_a_first_reply_of_4096_tokens_fits_too(left, keeps_back):
    body = working()
    needed = 2 * likely_input(body) + LAST
    with cap(needed + left) as run:
        kept = kept_back(run, body, needed + left)
    assert kept == (needed if keeps_back else plain_input(body) + 1000)


def grown_by(tokens):
    """Have a conversation of 1,000 tokens grow by these, and return its latest request."""
    first = working("x" * 5000)
    second = followed_by(first, "x" * 50_000)
    answered(first, input=1000)
    answered(second, input=1000 + tokens)
    return second


@pytest.mark.parametrize(("growth", "room"), [(3000, 4 * 3000), (4000, 4000 + 10_000)])
def test_room_for_new_input_is_four_times_its_growth_and_at_most_10_000_more(growth, room):
    with cap(500_000) as run:
        assert kept_back(run, grown_by(growth)) == 2 * (1000 + growth) + room + LAST


@pytest.mark.parametrize(("later_replies", "room"), [(7, 4 * 3000), (8, 0)])
def test_the_growth_of_the_last_eight_requests_counts(later_replies, room):
    with cap(500_000) as run:
        body = grown_by(3000)
        for _ in range(later_replies):
            answered(body, input=4000)
        assert kept_back(run, body) == 2 * 4000 + room + LAST


@pytest.mark.parametrize(("read", "likely"), [(2000, 2000), (1998, 4000)])
def test_the_cache_is_counted_on_if_half_of_the_earlier_input_came_from_it(read, likely):
    body = working("x" * 20_000)
    with cap(500_000) as run:
        answered(body, input=4000)
        answered(body, input=4000 - read, cache_read=read)
        assert kept_back(run, body) == likely + 4000 + LAST


@pytest.mark.parametrize(("short_by", "notes"), [(0, 0), (1, 1)])
def test_an_agent_that_adds_the_note_itself_is_asked_two_steps_ahead(monkeypatch, short_by, notes):
    left = []
    monkeypatch.setattr(RunLimiter, "leave_note", lambda limiter: left.append(limiter))
    body, step = working("x" * 5000), 1000 + 500
    with cap(step + 2 * step + 4096 + 1000 + LAST - short_by, "max_tokens"):
        answered(body, input=1000, output=500)
        sent(body, headers=SIGNED)
    assert len(left) == notes


@pytest.mark.parametrize(("others", "for_others"), [(1, 1267), (19, 19 * 1267), (20, 25_000)])
def test_at_most_a_tenth_of_the_cap_is_kept_back_for_other_conversations(others, for_others):
    body, call = working(), {"tools": [{"name": "look", "input": {}}]}
    with cap(250_000) as run:
        answered(body, input=10, step=call)
        for number in range(others):
            answered(working(f"Other {number}"), input=22, step=call)  # 1,267 for its last request
        alone = 2 * likely_input(body) + LAST
        assert kept_back(run, body, 250_000) == alone + for_others


@either_limit
@pytest.mark.parametrize(
    ("output", "spent", "has_note"), [(978, 6999, False), (978, 7001, True), (979, 6999, True)]
)
def test_requests_of_a_tenth_of_the_cap_get_no_note_until_70_percent_is_spent(
    limit, output, spent, has_note
):
    with cap(10_000, limit):
        answered(asking(), input=spent - output - 11, output=1)
        answered(working(), input=10, output=output)
        assert ("[fullsend-otel]" in json.dumps(sent(working()))) == has_note
