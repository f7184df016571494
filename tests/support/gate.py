"""Drives the gate with no sockets: directly, or through the HTTP hook and a function for a host."""

import json
import random
from contextlib import contextmanager

import httpx

from fullsend_otel import Run, instrument_http
from fullsend_otel._core.usage import HTTP, RECORD, Request
from fullsend_otel._gate.protocol import Count, Failed, Head, Read, Relay
from fullsend_otel._run.context import here
from fullsend_otel._run.run_limiter import RunLimiter

from support import mock_model_server as mock

SONNET = "claude-sonnet-4-6"
MESSAGES = "https://model.test/v1/messages"
CHAT = "https://model.test/v1/chat/completions"
RESPONSES = "https://model.test/v1/responses"
SSE = {"content-type": "text/event-stream"}


@contextmanager
def capped(usd=1, **arguments):
    with Run(max_cost_usd=usd, hard_cap=True, **arguments) as run, run.iteration():
        yield run


def spend(usd):
    here().charge(RECORD, Request(cost_usd=usd))


def opened(body, url=MESSAGES, headers=()):
    inside, raw = here(), body if isinstance(body, bytes) else json.dumps(body).encode()
    limiter = RunLimiter(inside.run, inside.iteration, HTTP)
    return inside.run.gate.open_for_hook(limiter, url, dict(headers), raw)


def admitted(exchange):
    """The first command that is no count. The host gives none."""
    command = exchange.advance()
    return exchange.advance(b"") if isinstance(command, Count) else command


def not_sent(exchange):
    exchange.advance(Failed(sent=False))


def ask(text="Hello", **more):
    messages = [{"role": "user", "content": text}]
    return {"model": SONNET, "max_tokens": 100_000, "messages": messages, **more}


def counts(**usage):
    return {key: usage.get(key, 0) for key in mock.USAGE_KEYS}


def stream(api=mock.anthropic, model=SONNET, step=None, **usage):
    events = api(random.random(), model, step or {"text": "Hi"}, counts(**usage))[0]
    return [f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n".encode() for e in events]


def answer(exchange, chunks, headers=SSE, status=200):
    """Give an admitted request its reply, and return the body that its client gets."""
    exchange.advance(Head(status, headers))
    return relayed(exchange, chunks)


def relayed(exchange, chunks):
    parts, unread = [], iter(chunks)
    command = exchange.advance()
    while command:
        if isinstance(command, Relay):
            parts.append(command.data)
        command = exchange.advance(next(unread, b"") if isinstance(command, Read) else None)
    return b"".join(parts)


class Host:
    """Answers each request with `reply(request)`: JSON, a list of events or a response."""

    def __init__(self, reply, count=None):
        self.reply, self.count, self.requests = reply, count, []
        self._client = httpx.Client(transport=httpx.MockTransport(self._serve))

    @property
    def bodies(self):
        return [json.loads(request.content) for request in self.requests]

    def send(self, url, body=None, **options):
        url = url if "://" in url else f"https://model.test{url}"
        options = options or {"content" if isinstance(body, bytes) else "json": body}
        with instrument_http():
            return self._client.request("GET" if body is None else "POST", url, **options)

    def _serve(self, request):
        if request.url.path.endswith(("count_tokens", "input_tokens", "countTokens")):
            counts = {"input_tokens": self.count, "totalTokens": self.count}
            return httpx.Response(200 if self.count else 400, json=counts)
        self.requests.append(request)
        reply = self.reply(request) if callable(self.reply) else self.reply
        if isinstance(reply, list):  # with no Content-Type, as some hosts send it
            lines = (f"data: {json.dumps(event)}\n\n".encode() for event in reply)
            return httpx.Response(200, content=lines)
        return reply if isinstance(reply, httpx.Response) else httpx.Response(200, json=reply)
