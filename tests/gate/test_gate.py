"""The gate alone, fed by the mock model server's own replies, with no sockets."""

import gzip
import json
import random
import sys
import time
from functools import partial

import brotli
import pytest

from fullsend_otel import Run
from fullsend_otel._gate.body import with_values
from fullsend_otel._gate.protocol import Answer, Cut, Head, Send, Wait
from fullsend_otel._run.context import here

from support import mock_model_server as mock
from support.gate import (
    CHAT,
    MESSAGES,
    RESPONSES,
    SONNET,
    SSE,
    admitted,
    answer,
    ask,
    capped,
    counts,
    not_sent,
    opened,
    relayed,
    stream,
)
from support.model_api import RATES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESS = {"gzip": gzip.compress, "br": partial(brotli.compress, quality=1), "zstd": zstd.compress}


def test_only_the_digits_of_the_limit_change():
    body = b'{ "messages" : [{"max_tokens": 100000}],\n"max_tokens" :\t100000 , "model":"%s"}'
    with capped():
        sent = admitted(opened(body % SONNET.encode())).body
    limit = json.loads(sent)["max_tokens"]
    assert 66_000 < limit <= 66_666
    assert sent == body.replace(b"\t100000", b"\t%d" % limit) % SONNET.encode()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b'{"a": {"b": 5}, "a": {"b": 6}}', b'{"a": {"b": 1}, "a": {"b": 1}}'),
        (b'\xef\xbb\xbf {"a": null}\r\n', b'\xef\xbb\xbf {"a": {"b":1}}\r\n'),
        (b'{"c": "\\ud83d \xc3\xa9\xff}" }', b'{"c": "\\ud83d \xc3\xa9\xff}","a":{"b":1} }'),
        (b'{"\\u0061": { }, "c": NaN}', b'{"\\u0061": {"b":1 }, "c": NaN}'),
    ],
    ids=["a repeated key", "a BOM", "broken text", "an escaped key"],
)
def test_an_odd_document_is_edited_and_keeps_its_other_bytes(before, after):
    assert with_values(before, {("a", "b"): 1}) == after


def test_a_request_that_fits_is_sent_as_it_is():
    with capped():
        exchange = opened(ask(max_tokens=1000))
        assert admitted(exchange) == Send(exchange.request.body)


def test_a_thinking_budget_stays_under_the_lowered_limit():
    with capped(0.1):
        sent = json.loads(admitted(opened(ask(thinking={"budget_tokens": 31_999}))).body)
    assert 1024 <= sent["thinking"]["budget_tokens"] < sent["max_tokens"] < 6667


@pytest.mark.parametrize(
    ("path", "model", "keys"),
    [
        ("/v1/responses", "gpt-5.5", ["max_output_tokens"]),
        ("/v1/chat/completions", "gpt-5.5", ["max_completion_tokens"]),
        ("/v1/chat/completions", SONNET, ["max_tokens"]),
        (
            "/models/gemini-3.1-pro-preview:generateContent",
            None,
            ["generationConfig", "maxOutputTokens"],
        ),
    ],
)
def test_a_limit_is_added_where_there_is_none(path, model, keys):
    with capped(0.1):
        exchange = opened({"model": model, "input": "Hello"}, f"https://model.test{path}")
        limit = json.loads(admitted(exchange).body)
    for key in keys:
        limit = limit[key]
    assert 3000 < limit <= 10_000


@pytest.mark.parametrize(("url", "status"), [(MESSAGES, 402), ("https://a.test/responses", 400)])
def test_a_refusal_is_a_stop_by_that_limit(url, status):
    with Run(max_cost_usd=0.01, hard_cap=True, max_iterations=2) as run:
        for iteration in run:
            refusal = admitted(exchange := opened(ask("x" * 5000), url))
            exchange.close()
            iteration.succeed()
    assert refusal.status == status
    assert ("x-should-retry", "false") in refusal.headers
    assert run.result.stop_reason == "max_cost_usd"
    assert run.result.limits_hit == ["max_cost_usd"]
    assert run.result.over_budget
    assert run.result.spend_usd == 0
    assert "was not sent: it could cost $0.02" in run.result.reason


def test_max_tokens_is_held_as_dollars_are():
    with capped(None, max_tokens=2000) as run:
        exchange = opened(ask())
        assert 1500 < json.loads(admitted(exchange).body)["max_tokens"] < 2000
        answer(exchange, stream(input=20, output=1800))
        assert isinstance(admitted(opened(ask())), Answer)
    assert run.result.stop_reason == "max_tokens"


def test_a_counted_prefix_is_not_bounded_by_its_bytes_again():
    text = "word " * 40_000
    marked = ask([{"type": "text", "text": text, "cache_control": {}}], max_tokens=500)
    longer = ask(text, max_tokens=500)
    longer["messages"].append({"role": "user", "content": "More"})
    with capped(0.8):
        admitted(first := opened(marked))
        answer(first, stream(cache_write=50_000))
        assert isinstance(admitted(opened(longer)), Send)
        assert isinstance(admitted(opened(ask("else " * 80_000))), Answer)


@pytest.mark.parametrize(
    ("url", "headers", "system"),
    [
        (MESSAGES, {"authorization": "AWS4-HMAC-SHA256 Credential=dummy"}, ""),
        (MESSAGES, {"content-md5": "dummy"}, ""),
        (MESSAGES, {}, "x-anthropic-billing-header: cc_version=1; cch=4f2a1;"),
    ],
)
def test_a_request_that_may_not_be_altered_is_cut_instead(url, headers, system):
    start, _, delta, *_ = stream(input=30, step={"text": "word " * 200})
    with capped(0.1) as run:
        exchange = opened(ask(system=system), url, headers)
        assert admitted(exchange).body == exchange.request.body
        with pytest.raises(Cut):
            answer(exchange, [start, *[delta] * 100])
        exchange.close()
    assert 0.05 < run.result.spend_usd < 0.1
    assert run.result.cost_source == "unknown"
    assert "a reply was cut short" in run.result.reason


def test_a_chat_stream_is_asked_for_usage_that_its_client_never_sees():
    chunks = stream(mock.chat, "gpt-5.5", input=1000, output=100)
    with capped(10) as run:
        exchange = opened({"model": "gpt-5.5", "stream": True}, CHAT)
        assert json.loads(admitted(exchange).body)["stream_options"] == {"include_usage": True}
        whole = b"".join(chunks)
        body = answer(exchange, [whole[i : i + 7] for i in range(0, len(whole), 7)])
    assert body.split() == b"".join(chunks[:2] + chunks[3:]).split()
    assert run.result.spend_usd == pytest.approx(0.008)


def test_a_dropped_stream_is_a_lower_bound_and_an_error_is_free():
    with capped() as run:
        admitted(failed := opened(ask()))
        answer(failed, [], {}, status=529)
        assert run.result.spend_usd == 0
        admitted(dropped := opened(ask()))
        answer(dropped, stream(input=10_000, output=9000, step={"text": "x" * 5000})[:-2])
    assert run.result.spend_usd == pytest.approx(0.03 + 0.015)
    assert run.result.cost_source == "unknown"


@pytest.mark.parametrize("encoding", COMPRESS)
def test_a_long_compressed_reply_is_read_by_its_end(encoding):
    usage = counts(input=1000, output=1000)
    whole = json.dumps(mock.anthropic(1, SONNET, {"text": "x" * 9_000_000}, usage)[2]).encode()
    packed = COMPRESS[encoding](whole)
    with capped() as run:
        admitted(exchange := opened(ask()))
        assert answer(exchange, [packed], {"content-encoding": encoding}) == packed
    assert run.result.spend_usd == pytest.approx(0.018)


@pytest.mark.parametrize("encoding", ["gzip", "unheard-of"])
def test_a_reply_that_cannot_be_decompressed_is_relayed_and_is_a_lower_bound(encoding):
    with capped() as run:
        admitted(exchange := opened(ask("x" * 50_000)))
        assert answer(exchange, [b"not ", b"gzip"], {"content-encoding": encoding}) == b"not gzip"
    assert run.result.spend_usd == pytest.approx(0.03, abs=0.001)
    assert run.result.cost_source == "unknown"


@pytest.mark.parametrize("encoding", COMPRESS)
def test_a_compressed_request_is_bounded_by_its_plain_size_and_not_altered(encoding):
    small, large = (COMPRESS[encoding](json.dumps(ask("x" * n)).encode()) for n in (9, 90_000))
    with capped(0.2):
        first = opened(small, headers={"content-encoding": encoding})
        assert admitted(first).body == small
        not_sent(first)
        assert isinstance(admitted(opened(large, headers={"content-encoding": encoding})), Answer)


def test_a_bedrock_stream_is_read_however_it_is_split():
    usage = counts(input=1000, output=1000)
    whole = b"".join(map(mock.bedrock_frame, mock.anthropic(1, SONNET, {"text": "Hi"}, usage)[0]))
    url = f"https://model.test/model/global.anthropic.{SONNET}/invoke-with-response-stream"
    with capped() as run:
        admitted(exchange := opened(ask(), url))
        chunks = [whole[i : i + 11] for i in range(0, len(whole), 11)]
        assert answer(exchange, chunks, {"content-type": "vnd.amazon.eventstream"}) == whole
    assert run.result.spend_usd == pytest.approx(0.018)
    assert run.result.cost_source == "estimated"


def test_a_history_that_the_server_keeps_is_part_of_the_bound():
    asked = {"model": "gpt-5.5", "input": "Go on", "max_output_tokens": 100_000}

    def limit_after(**history):
        exchange = opened(asked | history, RESPONSES)
        step = admitted(exchange)
        not_sent(exchange)
        return json.loads(step.body)["max_output_tokens"] if isinstance(step, Send) else 0

    usage = counts(input=60_000)
    response = mock.responses(1, "gpt-5.5", {"text": "Hi"}, usage)[2]
    with capped():
        admitted(first := opened({"model": "gpt-5.5", "input": "x" * 60_000}, RESPONSES))
        answer(first, [json.dumps(response).encode()], {})
        # 60,000 tokens of input cost as much as 10,000 of output.
        reserved = limit_after() - limit_after(previous_response_id=response["id"])
        assert reserved == pytest.approx(10_000, abs=30)
        for unseen in ({"previous_response_id": "resp_unknown"}, {"conversation": "conv_1"}):
            assert limit_after() - limit_after(**unseen) == pytest.approx(80_000 / 6, abs=10)


def test_a_model_with_no_price_is_charged_at_the_cautious_rate(caplog):
    with capped() as run:
        admitted(exchange := opened(ask(model="acme-1")))
        answer(exchange, stream(model="acme-1", input=1000, output=1000))
    assert run.result.spend_usd == pytest.approx(0.06)
    assert "acme-1 has no known price" in caplog.text and "--prices" in caplog.text


@pytest.mark.parametrize("body", [b'{"model": "a", ', b'{"model": ' + b"[" * 100_000])
def test_a_request_that_cannot_be_read_is_not_sent(body):
    with capped():
        assert opened(body).status == 400


def test_half_a_surrogate_pair_is_read():
    with capped():
        assert isinstance(admitted(opened(ask("\ud83d"))), Send)


def test_another_services_messages_are_no_model_request():
    with capped():
        assert opened({"content": "Hello"}, "https://other.test/channels/1/messages") is None


@pytest.mark.parametrize("seed", range(20))
def test_parallel_requests_errors_and_hang_ups_never_pass_the_cap(seed):
    """The provider is at its dearest: a token for each byte, no cache, and every limit filled."""
    rng = random.Random(seed)
    cap, (_, output_rate, _, write_rate, _) = rng.choice([0.05, 0.3, 2]), RATES[SONNET]
    waiting, in_flight, history, bill, refusals = [], [], [], 0.0, 0
    with capped(cap, output_dir=False) as run:
        for turn in range(300):
            if turn < 200 and rng.random() < 0.4:
                history = [*history[: rng.choice([0, 99, 99])], "x" * rng.randint(1, 3000)]
                exchange = opened(ask(messages=history, max_tokens=rng.choice([300, 4000, 64_000])))
                waiting.append((exchange, admitted(exchange)))
            for exchange, first in list(waiting):
                step = exchange.advance(True) if isinstance(first, Wait) else first
                gives_up = turn == 299 or rng.random() < 0.02
                if isinstance(step, Send):
                    in_flight.append((exchange, json.loads(step.body)))
                elif isinstance(step, Answer) or gives_up:
                    refusals += isinstance(step, Answer)
                    exchange.close()
                else:
                    continue
                waiting.remove((exchange, first))
            while in_flight and (turn == 299 or rng.random() < 0.4):
                exchange, sent = in_flight.pop(rng.randrange(len(in_flight)))
                prompt, fate = sum(map(len, sent["messages"])), rng.random()
                output = rng.choice([sent["max_tokens"], sent["max_tokens"] // 10])
                chunks = stream(cache_write=prompt, output=output)
                if fate < 0.15:
                    answer(exchange, [], {}, status=500)
                    continue
                answer(exchange, chunks[:1] if fate < 0.3 else chunks)
                bill += (prompt * write_rate + (1 if fate < 0.3 else output) * output_rate) / 1e6
                assert bill <= cap
        assert run.result.spend_usd == pytest.approx(bill)
        assert not here().run.has_requests_in_flight, "a hold has leaked"
    assert refusals or cap == 2


@pytest.mark.parametrize(
    ("more", "left"),
    [({}, 0.4), ({"stream": True}, 0.938)],
)
def test_a_reply_that_is_not_seen_keeps_the_most_that_it_can_have_cost(more, left):
    """A stream stops with its reader, so it keeps 4,096 tokens and not its 40,000."""
    with capped() as run:
        admitted(abandoned := opened(ask(max_tokens=40_000, **more)))
        abandoned.close()
        limit = json.loads(admitted(opened(ask())).body)["max_tokens"]
        assert run.result.spend_usd < 0.001
        assert run.remaining_usd == pytest.approx(left, abs=0.01)
    assert limit * 15e-6 == pytest.approx(left, abs=0.01)


def test_a_request_that_still_waits_when_its_run_ends_is_not_sent():
    with capped():
        admitted(opened(ask()))
        waiting = opened(ask())
        assert isinstance(admitted(waiting), Wait)
    assert isinstance(waiting.advance(True), Answer)


@pytest.mark.parametrize("encoding", ["gzip", "zstd"])
def test_the_usage_chunk_is_hidden_in_a_stream_of_compressed_frames_too(encoding):
    headers = {**SSE, "content-encoding": encoding, "content-length": "9"}
    with capped() as run:
        admitted(exchange := opened(ask(stream=True), CHAT))
        stale = exchange.advance(Head(200, headers)).stale_headers
        assert set(stale) == {"content-encoding", "content-length"}
        frames = map(COMPRESS[encoding], stream(mock.chat, output=1000))
        body = relayed(exchange, [b"".join(frames)])
    assert b"[DONE]" in body and b"usage" not in body
    assert run.result.spend_usd == pytest.approx(0.015)


def test_a_reply_that_fills_a_limit_which_the_budget_did_not_set_stops_nothing():
    with capped(1.5) as run:
        admitted(exchange := opened({"model": SONNET, "messages": []}, CHAT))
        answer(exchange, stream(mock.chat, step={"truncated": True}, output=32_000))
    assert run.result.limits_hit == []


def test_an_alias_is_held_at_the_price_of_the_model_that_answered_for_it():
    with capped(prices={"dear": {"input": 1, "output": 100}}):
        admitted(exchange := opened(ask(model="alias")))
        answer(exchange, stream(model="dear", output=1000))
        assert json.loads(admitted(opened(ask(model="alias"))).body)["max_tokens"] <= 9000


@pytest.mark.parametrize(
    ("path", "body", "kind"),
    [
        ("/chats/7/messages", {"model": SONNET, "content": "a saved reply"}, "application/json"),
        ("/survey/responses", {"model": "Corolla"}, "application/json"),
        ("/survey/responses", b'Content-Disposition: name="model"', "multipart/form-data"),
    ],
)
def test_another_services_request_is_left_alone(path, body, kind):
    with capped():
        assert opened(body, f"https://other.test{path}", {"content-type": kind}) is None


@pytest.mark.parametrize("set_ahead_ns", [0, 60 * 10**9], ids=["steady clock", "clock set ahead"])
def test_usage_that_is_recorded_before_its_stream_has_ended_counts_once(monkeypatch, set_ahead_ns):
    with Run() as run, run.iteration() as iteration:
        monkeypatch.setattr(time, "time_ns", lambda real=time.time_ns: real() + set_ahead_ns)
        admitted(exchange := opened(ask()))
        iteration.record(model=SONNET, output_tokens=1000)
        answer(exchange, stream(output=1000))
    assert run.result.spend_usd == pytest.approx(0.015)
