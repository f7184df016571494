"""The exchange alone: a list of events goes in, and a list of commands comes out."""

import asyncio
import json
import threading

import httpx
import pytest

from fullsend_otel import instrument_http
from fullsend_otel._gate.protocol import (
    Answer,
    ClientLeft,
    Count,
    Cut,
    Failed,
    Head,
    Read,
    Relay,
    Send,
    StartReply,
    Wait,
)
from fullsend_otel._run.context import here
from fullsend_otel._run.live import LiveRun

from support import mock_model_server as mock
from support import wait_for
from support.gate import MESSAGES, SONNET, SSE, admitted, ask, capped, counts, opened, stream

# Each of these replies costs a cent and a half.
WHOLE = json.dumps(mock.anthropic(1, SONNET, {"text": "Hi"}, counts(output=1000))[2]).encode()
FIRST, *_ = EVENTS = stream(output=1000)
OK, STREAMING = Head(200, {}), Head(200, SSE)
SIZED = Head(200, {"content-length": str(len(WHOLE))})
REJECTED = [Head(400, {}), b'{"error": "max_tokens is not known"}', b""]
SMALL, STREAM = ask(max_tokens=2000), ask(max_tokens=2000, stream=True)
# What a reply of 2,000 tokens can cost.
MOST = 0.03
OVER = type(None)


def play(exchange, *events):
    """The first command, and the one that follows each event."""
    return [exchange.advance(), *map(exchange.advance, events)]


@pytest.mark.parametrize(
    ("request_", "events", "commands", "spend", "unconfirmed"),
    [
        pytest.param(
            SMALL,
            [OK, None, WHOLE, None, b"", None],
            [Send, StartReply, Read, Relay, Read, Relay, OVER],
            0.015,
            0,
            id="a whole reply",
        ),
        pytest.param(
            STREAM,
            [STREAMING, None, None, b"".join(EVENTS), None, b""],
            [Send, StartReply, Read, Read, Relay, Read, Relay],
            0.015,
            0,
            id="a stream after a silence",
        ),
        pytest.param(
            SMALL,
            [Head(529, {}), None, b"busy", None, b""],
            [Send, StartReply, Read, Relay, Read, Relay],
            0,
            0,
            id="an error of the host's",
        ),
        pytest.param(
            SMALL,
            [REJECTED[0], None, REJECTED[1]],
            [Send, StartReply, Read, Relay],
            0,
            0,
            id="a rejection of a request that was not edited",
        ),
        pytest.param(SMALL, [Failed(sent=False)], [Send, OVER], 0, 0, id="no connection"),
        pytest.param(SMALL, [Failed()], [Send, OVER], 0, MOST, id="no reply"),
        pytest.param(
            STREAM,
            [STREAMING, None, Failed(sent=False)],
            [Send, StartReply, Read, OVER],
            0,
            MOST,
            id="a reply that breaks off was sent, whatever the transport says",
        ),
        pytest.param(
            SMALL,
            [ClientLeft(), None, OK, WHOLE, b""],
            [Send, Read, Read, Read, Read, OVER],
            0.015,
            0,
            id="a whole reply is read on when its client leaves",
        ),
        pytest.param(
            SMALL,
            [ClientLeft(), Failed(sent=False)],
            [Send, Read, OVER],
            0,
            MOST,
            id="a request that is read on was sent, whatever the transport says",
        ),
        pytest.param(
            STREAM,
            [STREAMING, None, FIRST, ClientLeft()],
            [Send, StartReply, Read, Relay, OVER],
            0,
            MOST,
            id="a stream ends with its client",
        ),
        pytest.param(ask("x" * 600_000), [b""], [Count, Answer], 0, 0, id="no count, so too dear"),
        pytest.param(
            ask("x" * 400_000, max_tokens=2000),
            [b'{"input_tokens": 1000}', Failed(sent=False)],
            [Count, Send, OVER],
            0,
            0,
            id="a count that lets it fit",
        ),
    ],
)
def test_events_in_and_commands_out(request_, events, commands, spend, unconfirmed):
    with capped() as run:
        assert list(map(type, play(opened(request_), *events))) == commands
    assert run.result.spend_usd == pytest.approx(spend, abs=0.001)
    assert run.result.unconfirmed_usd == pytest.approx(unconfirmed, abs=0.002)


def test_the_last_bytes_of_a_reply_with_a_length_come_after_its_usage_is_booked():
    with capped() as run:
        exchange = opened(SMALL)
        commands = play(exchange, SIZED, None, WHOLE[:9], None, WHOLE[9:])
        assert commands[3:] == [Relay(WHOLE[:9]), Read(1), Read(1)]
        assert run.result.spend_usd == 0
        assert exchange.advance(b"") == Relay(WHOLE[9:])
        assert run.result.spend_usd == pytest.approx(0.015)


def test_a_rejected_edit_is_given_up_and_the_client_never_sees_the_rejection():
    with capped():
        edited, *reads, plain, start = play(opened(ask()), *REJECTED, OK)
    assert json.loads(edited.body)["max_tokens"] < 100_000
    assert list(map(type, reads)) == [Read, Read]
    assert json.loads(plain.body) == ask()
    assert start == StartReply()


def test_a_cut_ends_the_exchange():
    signed = {"content-md5": "dummy"}
    with capped(0.1) as run:
        exchange = opened(ask(stream=True), headers=signed)
        play(exchange, STREAMING, None)
        with pytest.raises(Cut):
            exchange.advance(b"".join(stream(step={"text": "word " * 9000})[:3]))
        assert exchange.advance() is None
        assert not here().run.has_requests_in_flight
    assert run.result.stop_reason == "max_cost_usd"


def test_a_request_that_waits_is_woken_by_the_end_of_a_hold_and_then_sent():
    with capped():
        admitted(first := opened(ask()))
        wait = admitted(second := opened(ask()))
        assert isinstance(wait, Wait)
        woken = []
        wait.on_change(lambda: woken.append(threading.current_thread()))
        first.advance(Failed(sent=False))
        assert len(woken) == 1
        assert isinstance(second.advance(True), Send)


def test_a_hold_that_ends_just_before_a_request_starts_to_wait_is_not_missed():
    with capped():
        admitted(first := opened(ask()))
        wait = admitted(opened(ask()))
        first.advance(Failed(sent=False))
        woken = []
        wait.on_change(lambda: woken.append(threading.current_thread()))
        assert woken == [threading.current_thread()]


def test_a_request_that_cannot_wait_tries_once_more_and_is_refused():
    with capped() as run:
        admitted(opened(ask()))
        assert list(map(type, play(opened(ask()), True, False))) == [Wait, Wait, Answer]
    assert "other requests had reserved all that was left" in run.result.reason


def test_a_client_that_leaves_while_its_request_waits_costs_nothing_and_stops_nothing():
    with capped() as run:
        admitted(first := opened(ask()))
        assert list(map(type, play(opened(ask()), ClientLeft()))) == [Wait, OVER]
        first.advance(Failed(sent=False))
    assert (run.result.unconfirmed_usd, run.result.limits_hit) == (0, [])


def test_many_waiting_requests_ask_again_a_few_at_a_time_and_all_are_served(monkeypatch):
    asked, hold = [], LiveRun.hold
    monkeypatch.setattr(LiveRun, "hold", lambda *given: asked.append(1) or hold(*given))
    free = json.loads(WHOLE) | {"usage": {"input_tokens": 1, "output_tokens": 1}}

    async def work(number):
        go = asyncio.Event()

        async def serve(request):
            await go.wait()
            return httpx.Response(200, json=free)

        async with httpx.AsyncClient(transport=httpx.MockTransport(serve)) as client:
            posts = [asyncio.create_task(client.post(MESSAGES, json=ask())) for _ in range(number)]
            # Each asks once. The next to ask are those that the timer wakes.
            await asyncio.to_thread(wait_for, lambda: len(asked) > number)
            await asyncio.sleep(0.1)
            again = len(asked) - number
            go.set()
            return again, {each.status_code for each in await asyncio.gather(*posts)}

    with instrument_http(), capped(output_dir=False):
        again, statuses = asyncio.run(work(500))
    assert again < 250
    assert statuses == {200}
