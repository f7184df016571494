"""The last request of a conversation, and loops of tool calls, on each API."""

import json
import random

import httpx
import pytest

from fullsend_otel import Run
from fullsend_otel._core.explain import NOTE

from support import events, metrics, mock_model_server
from support.gate import SONNET, Host, capped, counts

GPT = "gpt-5.5"


def anthropic(results):
    turns = [{"role": "user", "content": "Go"}]
    for number, result in enumerate(results):
        use = {"type": "tool_use", "id": str(number), "name": "look", "input": {}}
        block = {"type": "tool_result", "tool_use_id": str(number), "content": result}
        turns += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [block]}]
    body = {"model": SONNET, "max_tokens": 32_000, "tools": [{"name": "look"}], "messages": turns}
    return "/v1/messages", body


def chat(results):
    turns = [{"role": "user", "content": "Go"}]
    for result in results:
        turns += [{"role": "assistant"}, {"role": "tool", "content": result}]
    body = {"model": GPT, "tools": [{"type": "function"}], "messages": turns}
    return "/v1/chat/completions", body


def responses(results):
    items = [{"role": "user", "content": "Go"}]
    for number, result in enumerate(results):
        items.append({"type": "function_call", "call_id": str(number)})
        items.append({"type": "function_call_output", "call_id": str(number), "output": result})
    return "/v1/responses", {"model": GPT, "tools": [{"type": "function"}], "input": items}


def gemini(results):
    turns = [{"role": "user", "parts": [{"text": "Go"}]}]
    for result in results:
        part = {"functionResponse": {"name": "look", "response": {"output": result}}}
        turns += [{"role": "model", "parts": []}, {"role": "user", "parts": [part]}]
    body = {"tools": [{"functionDeclarations": []}], "contents": turns}
    return "/v1beta/models/gemini-3.1-pro-preview:generateContent", body


def converse(results):
    turns = [{"role": "user", "content": [{"text": "Go"}]}]
    for result in results:
        block = {"toolResult": {"content": [{"text": result}]}}
        turns += [{"role": "assistant", "content": []}, {"role": "user", "content": [block]}]
    body = {"toolConfig": {"tools": [{"toolSpec": {}}]}, "messages": turns}
    return f"/model/global.anthropic.{SONNET}/converse", body


APIS = [anthropic, chat, responses, gemini, converse]


class Agent:
    """Its model writes `output` tokens and calls a tool, until it sees the note."""

    def __init__(self, api, output=3000, obeys=True, prompt=500, arguments=dict):
        self.api, self.results, self.status = api, [], 200
        self._system = {"system": "abc " * (prompt - 300)}

        def reply(request):
            body = json.loads(request.content)
            step = {"tools": [{"name": "look", "input": arguments()}]}
            if is_last := obeys and NOTE in request.content.decode():
                step = {"text": "Half is done."}
            kind = "cache_read" if self.results else "input"
            usage = counts(**{kind: prompt}, output=100 if is_last else output)
            model = body.get("model") or "gemini-3.1-pro-preview"
            self.is_done = is_last
            return getattr(mock_model_server, api.__name__)(random.random(), model, step, usage)[2]

        self.host, self.is_done = Host(reply, count=prompt), False

    def work(self, result=lambda: str(random.random()), most=100, change=dict, **options):
        while self.status == 200 and not self.is_done and len(self.results) < most:
            url, body = self.api(self.results)
            self.status = self.host.send(
                url, body, json=self._system | body | change(), **options
            ).status_code
            self.results.append(result())
        return self

    @property
    def notes(self):
        return [request.content.decode().count(NOTE) for request in self.host.requests]


@pytest.mark.parametrize("api", APIS)
def test_only_the_last_request_gets_the_note_and_it_comes_after_all_else(api):
    with Run(max_cost_usd=0.5, max_iterations=3) as run:
        for iteration in run:
            agent = Agent(api).work()
            iteration.succeed()
    assert agent.is_done and sum(agent.notes) == agent.notes[-1] == 1
    sent, meant = agent.host.bodies[-1], api(agent.results[:-1])[1]
    (key,) = sent.keys() & {"messages", "input", "contents"}
    before_note = json.dumps(sent[key]).partition(NOTE)[0]
    assert before_note.startswith(json.dumps(meant[key]).rstrip("]}"))
    result = run.result
    assert (result.outcome, result.stop_reason, result.iterations) == (
        "degraded",
        "max_cost_usd",
        1,
    )
    assert 0.35 < result.spend_usd <= 0.5


@pytest.mark.parametrize("seed", range(20))
def test_the_last_answer_always_fits(seed):
    chance = random.Random(seed)
    cap, prompt = chance.uniform(0.8, 3), chance.choice([500, 20_000, 60_000])
    with capped(cap) as run:
        agent = Agent(chance.choice(APIS), chance.randint(2000, 4000), prompt=prompt)
        agent.work(lambda: "x" * chance.randint(1, 1500))
    assert agent.is_done and run.result.spend_usd <= cap
    assert "fullsend.budget_warning" in events()


def test_a_model_that_ignores_the_note_is_refused_next():
    with capped(0.5):
        agent = Agent(anthropic, 500, obeys=False).work()
    assert agent.status == 402 and agent.notes[-1] == sum(agent.notes) == 1


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({"wrap_up": False}, {}),
        ({}, {"change": lambda: {"tools": []}}),
        ({}, {"change": lambda: {"tool_choice": {"type": "tool", "name": "look"}}}),
        ({}, {"headers": {"authorization": "AWS4-HMAC-SHA256 x"}}),
    ],
    ids=["turned off", "no tools", "one-shot", "signed"],
)
def test_no_note_is_added(arguments, options):
    with capped(0.5, **arguments):
        agent = Agent(anthropic, 1000).work(**options)
    assert agent.status == 402 and not any(agent.notes)


def test_an_outer_runs_cap_wraps_up_an_inner_run_and_is_not_passed():
    with capped(0.5) as outer, capped(9) as inner:
        agent = Agent(anthropic).work()
    assert agent.is_done and outer.result.spend_usd <= 0.5
    assert outer.result.outcome == inner.result.outcome == "degraded"
    assert "asked to wrap up" in outer.result.reason


def test_the_warning_comes_before_a_stop_that_is_far_under_warn_at():
    with capped(2):
        Agent(anthropic, 1500, prompt=200_000).work(change=lambda: {"tools": []})
    assert metrics()["spend_usd"] < 1.6
    assert "fullsend.budget_warning" in events()


@pytest.mark.parametrize("api", APIS)
def test_only_the_same_call_with_the_same_result_is_a_loop(api):
    def work(arguments, result):
        run = Run(max_cost_usd=9)
        run._options.stops_loops = True
        with run, run.iteration():
            agent = Agent(api, 10, arguments=arguments).work(result, most=9)
        return len(agent.host.requests), run.result.stop_reason

    assert work(dict, str) == (5, "stuck")
    assert work(dict, lambda: str(random.random())) == (9, "unverified")
    assert work(lambda: {"path": random.random()}, str) == (9, "unverified")


@pytest.mark.parametrize("as_text", [False, True])
def test_the_note_goes_before_a_system_message_that_ends_the_request(as_text):
    def ending_with_system(results):
        path, body = anthropic(results)
        if as_text:
            body["messages"][-1]["content"] = "A result"
        body["messages"].append({"role": "system", "content": "Mind the time."})
        return path, body

    bodies = []

    def reply(request):
        bodies.append(json.loads(request.content))
        step = {"tools": [{"name": "look", "input": {}}]}
        return mock_model_server.anthropic(len(bodies), SONNET, step, counts(output=3000))[2]

    host = Host(reply)
    with capped():
        while host.send(*ending_with_system(["a"] * len(bodies))).status_code == 200:
            pass
    *_, user, system = bodies[-1]["messages"]
    assert (user["content"][-1]["text"], system["role"]) == (NOTE, "system")
    assert len(user["content"]) == 2


def test_a_rejected_note_is_dropped_and_the_limit_is_kept():
    outputs = []

    def reply(request):
        if NOTE in request.content.decode():
            outputs.append(0)
            return httpx.Response(400, json={"message": "no user message may follow a tool's"})
        wanted = 60_000 if 0 in outputs else 3000
        outputs.append(min(wanted, json.loads(request.content)["max_completion_tokens"]))
        step = {"tools": [{"name": "look", "input": {}}]}
        return mock_model_server.chat(len(outputs), GPT, step, counts(output=outputs[-1]))[2]

    host = Host(reply)
    with capped() as run:
        while host.send(*chat(["a"] * len(outputs))).status_code == 200:
            pass
    assert outputs.count(0) == 1 and outputs[-1] > 0
    assert 0.95 < run.result.spend_usd <= 1
