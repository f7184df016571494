"""A request with very many values takes little memory, and is bounded and edited as any other."""

import json
import random
import tracemalloc

import pytest

from fullsend_otel._core.fields import LongList, read_sparingly, to_json
from fullsend_otel._gate.body import with_values
from fullsend_otel._gate.protocol import Answer, Failed, Send

from support.gate import CHAT, MESSAGES, admitted, answer, ask, capped, not_sent, opened, stream

MANY = 12_000


def said(count=MANY):
    return [{"role": ["user", "assistant"][n % 2], "content": f"{n}"} for n in range(count + 1)]


def blocks(kind, key):
    return [{"type": kind, key: f"{number}"} for number in range(MANY)]


@pytest.mark.parametrize(
    "more",
    [
        lambda: {"input": [1] * 8 * MANY},
        lambda: {"input": [[300] * 100] * 1000},
        lambda: {"messages": said()},
        lambda: {"messages": [{"role": "user", "content": blocks("text", "text")}]},
        lambda: {"messages": [{"role": "user", "content": blocks("tool_result", "tool_use_id")}]},
        lambda: {"tools": blocks("custom", "name")},
        lambda: {"metadata": {f"{number}": {} for number in range(3 * MANY)}},
    ],
    ids=["numbers", "lists", "messages", "blocks", "results", "tools", "keys"],
)
def test_a_request_takes_at_most_eight_times_its_size(more):
    body = json.dumps(ask(max_tokens=10**7) | more()).encode()
    with capped(20):
        not_sent(opened(ask()))  # for the imports
        tracemalloc.start()
        try:
            command = admitted(opened(body))
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert isinstance(command, Send) and command.body != body
    assert len(body) + peak <= 8 * len(body)


def any_value(chance, depth):
    if depth and chance.random() < 0.7:
        items = [any_value(chance, depth - 1) for _ in range(chance.choice([0, 1, 3, 30]))]
        return items if chance.random() < 0.5 else {f'"{n}]': v for n, v in enumerate(items)}
    return chance.choice([-1.5e30, None, True, "", "\\", '\\"],{', "é😀", "a, b: " * 400])


@pytest.mark.parametrize("seed", range(4))
def test_what_is_left_as_text_reads_and_edits_as_the_whole_document_does(seed):
    chance = random.Random(seed)
    items = [any_value(chance, 2) for _ in range(40)] + [0] * 5 * MANY
    chance.shuffle(items)
    whole = {"items": items, "rest": any_value(chance, 2)}
    document = json.dumps(whole, indent=chance.choice([None, 1]), ensure_ascii=seed < 2).encode()
    read = read_sparingly(document)
    assert isinstance(read["items"], LongList) and len(read["items"]) == len(items)
    assert json.loads(to_json(read)) == whole
    assert json.loads(to_json(list(reversed(read["items"])))) == items[::-1]
    place = chance.randrange(len(items))
    assert json.loads(to_json(read["items"][place])) == items[place]
    edited = with_values(document, {("items", place): "a", ("items", len(items)): "b"})
    assert json.loads(edited)["items"] == [*items[:place], "a", *items[place + 1 :], "b"]


def held_usd(body, url=MESSAGES):
    with capped(10_000) as run:
        admitted(exchange := opened(body, url))
        exchange.advance(Failed())
    return run.result.unconfirmed_usd


@pytest.mark.parametrize(
    ("costly", "least_usd"),
    [
        ({"role": "user", "content": [{"type": "image", "url": "a"}]}, 0.04),
        ({"id": "stored"}, 0.015),
        ({"role": "user", "content": "a", "cache_control": {"ttl": "1h"}}, 0.5),
    ],
    ids=["an image", "a stored item", "a long cache"],
)
def test_what_costs_more_is_found_in_the_midst_of_a_long_list(costly, least_usd):
    messages = said(8000)
    with_it = [*messages[:5000], costly, *messages[5000:]]
    assert held_usd(ask(messages=with_it)) - held_usd(ask(messages=messages)) > least_usd


def test_each_of_very_many_prompts_is_held_with_an_answer():
    body = {"model": "gpt-5.5", "max_tokens": 100, "prompt": ["a"] * MANY}
    assert held_usd(body, CHAT) > MANY * 100 * 30 / 1e6


def test_an_earlier_count_still_bounds_a_conversation_of_very_many_messages():
    with capped(9) as run:
        admitted(first := opened(ask(messages=said(), max_tokens=10)))
        answer(first, stream(input=50_000))
        admitted(second := opened(ask(messages=said(MANY + 2), max_tokens=10)))
        second.advance(Failed())
    assert 50_000 < run.result.unconfirmed_usd / 3.75e-6 < 53_000


@pytest.mark.parametrize(
    "body",
    [
        b"," * 2 * MANY,
        b'{"model": "a", "messages": [' + b"{}," * MANY,
        b'{"model": "a", "messages": [' + b"{}," * MANY + b"what]}",
        b'{"model": "a", "input": ' + b"[" * 50 + b"1," * MANY + b'"image"' + b"]" * 50 + b"}",
        json.dumps(ask(models=["a"] * 1001)).encode(),
        json.dumps(ask(tools=[{"type": "web_search"}] * 1001)).encode(),
    ],
    ids=["commas", "cut off", "no JSON", "deep", "models", "server tools"],
)
def test_a_long_request_that_cannot_be_read_is_not_sent(body):
    with capped():
        refusal = opened(body, "https://api.anthropic.com/v1/messages")
    assert isinstance(refusal, Answer) and refusal.status == 400


@pytest.mark.parametrize(
    ("item", "items", "is_long"),
    [(1, 9000, False), (1, 11_000, True), ("x" * 33, 20_000, False), ("x" * 28, 20_000, True)],
)
def test_over_10_000_values_of_under_32_bytes_each_are_left_as_text(item, items, is_long):
    assert isinstance(read_sparingly(to_json([item] * items)), LongList) == is_long
