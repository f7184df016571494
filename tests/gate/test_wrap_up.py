"""The last request of a conversation, and loops of tool calls, on each API."""

import base64
import copy
import json
import random
import zlib

import httpx
import pytest

from fullsend_otel import Run
from fullsend_otel._core.explain import NOTE
from fullsend_otel._core.stop import Scope, Stop
from fullsend_otel._run.context import here

from support import events, metrics, mock_model_server, spans
from support.gate import SONNET, Host, admitted, answer, capped, counts, opened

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
    assert outputs.count(0) == 2 and outputs[-1] > 0  # once in each of the note's places
    assert "wrap up" not in run.result.reason + str(spans())
    assert 0.95 < run.result.spend_usd <= 1


# Where the note may go


def last_request(path, body):
    """A request that is due the note, as it is sent, and the exchange that waits for its reply."""
    Agent(anthropic).work(most=1)
    here().run.gate._memory.conversations.stop = Stop("max_cost_usd", scope=Scope.WRAP_UP)
    here().run.gate._memory.conversations._by_opening.clear()
    exchange = opened(body, f"https://model.test{path}")
    return json.loads(admitted(exchange).body), exchange


def called_by(caller):
    path, body = anthropic(["a"])
    body["messages"][1]["content"][0]["caller"] = {"type": caller}
    return path, body


def with_compaction():
    path, body = responses(["a"])
    return path, body | {"input": [*body["input"], {"type": "compaction_trigger"}]}


def on_llama(result):
    _, body = converse(["a"])
    body["messages"][-1]["content"][0]["toolResult"]["content"] = [result]
    return "/model/us.meta.llama4-maverick-17b-instruct-v1:0/converse", body


def on_mistral(content):
    path, body = chat([content])
    return path, body | {"model": "mistral-medium-latest"}


@pytest.mark.parametrize(
    ("request_", "has_note"),
    [
        (called_by("direct"), True),
        (called_by("code_execution_20260120"), False),
        (with_compaction(), False),
        (on_llama({"json": {}}), False),
    ],
    ids=["called by the model", "called by code", "a compaction", "no text for Llama"],
)
def test_no_note_is_sent_where_no_text_may_go(request_, has_note):
    with capped(9):
        sent, _ = last_request(*request_)
    assert (NOTE in json.dumps(sent)) == has_note


@pytest.mark.parametrize(
    "request_",
    [on_llama({"text": "é"}), on_mistral("é"), on_mistral([{"type": "text", "text": "é"}])],
    ids=["Llama", "Mistral", "Mistral with blocks"],
)
def test_the_note_goes_within_a_result_that_no_text_may_follow(request_):
    with capped(9):
        sent, _ = last_request(*request_)
    meant = json.dumps(request_[1]["messages"]).replace("u00e9", f"u00e9\\n\\n{NOTE}")
    assert sent["messages"] == json.loads(meant)


def test_a_note_that_is_rejected_as_a_message_is_sent_within_the_result():
    def strictly(request):
        roles = [message["role"] for message in json.loads(request.content)["messages"]]
        return httpx.Response(400) if roles[-2:] == ["tool", "user"] else reply(request)

    with capped(0.5) as run:
        agent = Agent(chat)
        reply, agent.host.reply = agent.host.reply, strictly
        agent.work()
    assert agent.is_done and agent.notes[-2:] == [1, 1]
    assert "asked to wrap up" in run.result.reason


@pytest.mark.parametrize(("status", "was_asked"), [(200, True), (529, False), (None, False)])
def test_the_run_says_that_it_asked_only_if_the_note_went_through(status, was_asked):
    with capped(9) as run:
        _, exchange = last_request(*anthropic(["a"]))
        if status:
            answer(exchange, [b"{}"], {}, status)
    assert ("asked to wrap up" in run.result.reason) == was_asked


# The thinking of a last answer

OPUS = "claude-opus-5-5"
THOUGHT = {"thinking": "Hm", "text": "Half is done."}


def on_model(model, api=anthropic):
    path, body = api(["a"])
    return path.replace(SONNET, model), body | {"model": model}


def relayed_in_bits(request_, reply):
    with capped(9) as run:
        _, exchange = last_request(*request_)
        got = answer(exchange, [reply[at : at + 7] for at in range(0, len(reply), 7)], {})
    assert run.result.cost_source == "estimated"
    return got


def as_whole(reply):
    return json.dumps(reply[2]).encode()


def as_lines(reply):
    lines = (f"event: {event['type']}\r\ndata: {json.dumps(event)}\r\n\r\n" for event in reply[0])
    return "".join(lines).encode()


def as_frames(reply):
    return b"".join(map(mock_model_server.bedrock_frame, reply[0]))


def read_back(data):
    """The names and the JSON in a body of any framing. A frame's checksums must be right."""
    if data[0]:
        lines = (line.removeprefix(b"data: ") for line in data.splitlines() if line)
        return [json.loads(line) if line.startswith(b"{") else line for line in lines]
    events = []
    while data:
        size = int.from_bytes(data[:4])
        frame, data = data[:size], data[size:]
        assert zlib.crc32(frame[:8]) == int.from_bytes(frame[8:12])
        assert zlib.crc32(frame[:-4]) == int.from_bytes(frame[-4:])
        envelope = json.loads(frame[12 + int.from_bytes(frame[4:8]) : -4])
        events.append(json.loads(base64.b64decode(envelope["bytes"])))
    return events


@pytest.mark.parametrize("framed", [as_whole, as_lines, as_frames])
def test_a_last_answer_comes_without_the_thinking_that_is_tied_to_the_note(framed):
    def reply(step):
        return framed(mock_model_server.anthropic(1, OPUS, step, counts(input=9, output=9)))

    path, body = on_model(OPUS)
    if framed is as_frames:
        path = f"/model/global.anthropic.{OPUS}/invoke-with-response-stream"
        body["anthropic_version"] = "bedrock-2023-05-31"
    got = relayed_in_bits((path, body), reply(THOUGHT))
    assert read_back(got) == read_back(reply({"text": THOUGHT["text"]}))


def test_such_thinking_is_taken_out_on_converse_and_chat_completions_too():
    whole = mock_model_server.converse(1, OPUS, {"text": "Hi"}, counts(output=9))[2]
    signed = copy.deepcopy(whole)
    signed["output"]["message"]["content"].insert(0, {"reasoningContent": {}})
    assert (
        json.loads(relayed_in_bits(on_model(OPUS, converse), json.dumps(signed).encode())) == whole
    )

    whole = mock_model_server.chat(1, OPUS, {"text": "Hi"}, counts(output=9))[2]
    signed = copy.deepcopy(whole)
    signed["choices"][0]["message"]["reasoning_details"] = [{"signature": "a"}]
    assert json.loads(relayed_in_bits(on_model(OPUS, chat), json.dumps(signed).encode())) == whole


@pytest.mark.parametrize("model", [SONNET, "deepseek-v4"])
def test_thinking_that_is_not_tied_to_the_note_stays(model):
    reply = as_lines(mock_model_server.anthropic(1, model, THOUGHT, counts(output=9)))
    assert relayed_in_bits(on_model(model), reply) == reply


# Jobs that fit


def run_job(job, cap):
    """Send each of a job's requests, to which the model answers with a tool call."""
    outputs = (output for _, output in job)

    def reply(request):
        usage = counts(input=len(request.content) // 4, output=next(outputs))
        step = {"tools": [{"name": "look", "input": {}}]}
        return mock_model_server.anthropic(random.random(), SONNET, step, usage)[2]

    host = Host(reply)
    with capped(cap, output_dir=False) as run:
        statuses = {host.send("/v1/messages", body).status_code for body, _ in job}
    return run.result, statuses, [NOTE in request.content.decode() for request in host.requests]


def ticket(number, words, results=()):
    _, body = anthropic(results)
    body["messages"][0]["content"] = f"Ticket {number}: " + "word " * words
    return body | {"max_tokens": 1024}


@pytest.mark.parametrize("seed", range(20))
def test_a_job_of_small_requests_under_70_percent_of_its_cap_is_never_wrapped_up(seed):
    chance, job = random.Random(seed), []
    for number in range(chance.randint(20, 45)):
        words = chance.randint(100, 500)
        for steps in range(chance.choice([1, 1, 1, 3])):
            job.append((ticket(number, words, ["ok"] * steps), chance.randint(50, 200)))
    if seed % 2:
        chance.shuffle(job)
    usd = sum(len(json.dumps(body)) / 4 * 3 + output * 15 for body, output in job) / 1e6
    result, statuses, notes = run_job(job, usd / chance.uniform(0.6, 0.699))
    assert (statuses, any(notes), result.stop_reason) == ({200}, False, "unverified")


def test_a_batch_that_does_not_fit_gets_near_its_cap():
    result, _, notes = run_job([(ticket(number, 400), 100) for number in range(220)], 0.6)
    usd_at_first_note = notes.index(True) * result.spend_usd / len(notes)
    assert 0.8 * 0.6 < usd_at_first_note < 0.9 * 0.6
