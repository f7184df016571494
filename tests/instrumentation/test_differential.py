"""A program sees the same with and without `instrument_http()`, while no limit is near."""

import asyncio
import io
import json
import re
import ssl
from contextlib import contextmanager
from typing import NamedTuple

import aiohttp
import anyio
import boto3
import botocore.config
import httpx
import httpx2
import pytest
import requests
import trustme
import urllib3

from fullsend_otel import Run, instrument_http

from support import wait_for
from support.gate import SONNET
from support.scripted_host import REPLY_USD, scripted_host

pytestmark = pytest.mark.proxy

ASK = {"model": SONNET, "max_tokens": 2000, "messages": [{"role": "user", "content": "Hi"}]}
STREAM = ASK | {"stream": True}
PATIENT, IMPATIENT = 10, 0.3


class Case(NamedTuple):
    reply: str
    ask: dict = ASK
    path: str = "/v1/messages"
    # How the body is given: as "bytes", a "file" or a "generator".
    body: str = "bytes"
    content_type: str = "application/json"
    timeout: float = PATIENT
    leaves_early: bool = False
    auth: bool = False
    tries: int = 1

    def url(self, host):
        return host.url + self.path

    @property
    def headers(self):
        return {"x-case": self.reply, "content-type": self.content_type}

    def data(self, is_async=False):
        whole = json.dumps(self.ask).encode()

        async def parts():
            yield whole[:9]
            yield whole[9:]

        if self.body == "generator":
            return parts() if is_async else iter([whole[:9], whole[9:]])
        return io.BytesIO(whole) if self.body == "file" else whole


CASES = {
    **{name: Case(name) for name in ("whole", "cookies", "empty", "error", "gzip", "retry")},
    **{name: Case(name) for name in ("redirect_307", "redirect_303", "no_reply", "reset")},
    "a second empty reply": Case("empty", tries=2),
    "short_body": Case("short_body"),
    **{name: Case(name, STREAM) for name in ("stream", "large_event", "gzip_stream")},
    **{name: Case(name, STREAM) for name in ("unframed_stream", "broken_stream")},
    "chat_stream": Case("chat_stream", STREAM | {"model": "gpt-5.5"}, "/v1/chat/completions"),
    "event_stream": Case("event_stream", path=f"/model/{SONNET}/invoke-with-response-stream"),
    "lines": Case("lines", path="/api/chat"),
    "auth": Case("auth", auth=True),
    "no auth": Case("auth"),
    "a connection is used again": Case("whole", tries=2),
    "a stream's connection is used again": Case("stream", STREAM, tries=2),
    "a time-out, and a retry in a full pool": Case("late", timeout=IMPATIENT, tries=2),
    "a stream's time-out before its head": Case("late", STREAM, timeout=IMPATIENT, tries=2),
    "a stream's time-out": Case("stalled_stream", STREAM, timeout=IMPATIENT),
    "a stream is left": Case("stalled_stream", STREAM, leaves_early=True),
    "a body from a file": Case("whole", body="file"),
    "a body from a generator": Case("whole", body="generator"),
    "an upload": Case("whole", path="/models/7", body="generator", content_type="image/png"),
}


@contextmanager
def observing(seen):
    """An error is one more thing that the program sees."""
    try:
        yield
    except Exception as error:
        # urllib3 names its pool, or "None" if it was reading the body at once.
        words = re.sub(r"0x[0-9a-f]+|^(None|HTTPConnectionPool.*?\)): ", "", str(error))
        seen.append((type(error).__name__, words))


def take(host, case, seen, part):
    """Returns whether to go on. The parts' sizes depend on timing, so only their bytes count."""
    host.first_part_was_read.set()
    if isinstance(seen[-1], bytearray):
        seen[-1] += part
    else:
        seen.append(bytearray(part))
    return not case.leaves_early


def one_connection(library, kind, case, **options):
    limits = library.Limits(max_connections=1)
    auth = ("name", "secret") if case.auth else None
    return kind(limits=limits, timeout=case.timeout, follow_redirects=True, auth=auth, **options)


def note_httpx(seen, reply, request):
    first = (reply.history[0] if reply.history else reply).request
    seen.append((reply.status_code, reply.headers.raw, str(reply.url), first is request))
    seen.append((len(reply.history), dict(reply.cookies), reply.http_version))


def by_httpx(host, case, library=httpx, **options):
    seen = []
    with one_connection(library, library.Client, case, **options) as client:
        for _ in range(case.tries):
            with observing(seen):
                request = client.build_request(
                    "POST", case.url(host), content=case.data(), headers=case.headers
                )
                reply = client.send(request, stream=True)
                try:
                    note_httpx(seen, reply, request)
                    all(take(host, case, seen, part) for part in reply.iter_bytes())
                finally:
                    reply.close()
    return seen


def by_httpx2(host, case):
    return by_httpx(host, case, httpx2)


def by_async_httpx(host, case, backend="asyncio", cancels=False, **options):
    async def post(client):
        data = case._replace(body=case.body.replace("file", "bytes")).data(is_async=True)
        request = client.build_request("POST", case.url(host), content=data, headers=case.headers)
        reply = await client.send(request, stream=True)
        try:
            note_httpx(seen, reply, request)
            async for part in reply.aiter_bytes():
                if not take(host, case, seen, part):
                    break
        finally:
            await reply.aclose()

    async def main():
        own_timeout = case._replace(timeout=PATIENT) if cancels else case
        async with one_connection(httpx, httpx.AsyncClient, own_timeout, **options) as client:
            for _ in range(case.tries):
                with observing(seen), anyio.fail_after(case.timeout if cancels else None):
                    await post(client)
        await settle(host)

    seen = []
    anyio.run(main, backend=backend)
    return seen


def by_httpx_with_cancellation(host, case):
    return by_async_httpx(host, case, cancels=True)


def by_httpx_on_trio(host, case):
    return by_async_httpx(host, case, "trio")


async def settle(host):
    """Let a reply that was given up on come while the event loop still runs."""
    if until := getattr(host, "until", None):
        host.may_go_on.set()
        await anyio.to_thread.run_sync(wait_for, until)


def retries(case):
    read = 1 if case.reply == "short_body" else False
    return urllib3.Retry(2, read=read, allowed_methods=None, status_forcelist=[503])


def note_urllib3(seen, raw):
    seen.append((raw.status, raw.reason, list(raw.headers.iteritems()), raw.chunked, raw.version))
    seen.append([(each.method, each.url, each.status) for each in raw.retries.history])


def by_requests(host, case, verify=True):
    seen, auth = [], ("name", "secret") if case.auth else None
    with requests.Session() as session:
        pool = {"pool_maxsize": 1, "pool_block": True, "max_retries": retries(case)}
        session.mount("http", requests.adapters.HTTPAdapter(**pool))
        session.adapters.move_to_end("http", last=False)
        options = {"headers": case.headers, "timeout": case.timeout, "auth": auth, "verify": verify}
        for _ in range(case.tries):
            with (
                observing(seen),
                session.post(case.url(host), case.data(), stream=True, **options) as reply,
            ):
                note_urllib3(seen, reply.raw)
                seen.append((reply.url, len(reply.history), dict(reply.cookies)))
                all(take(host, case, seen, part) for part in reply.iter_content(None))
    return seen


def by_urllib3(host, case):
    """With the body read at once, as it is by default."""
    seen, auth = [], urllib3.make_headers(basic_auth="name:secret" if case.auth else None)
    host.first_part_was_read.set()
    with urllib3.connection_from_url(host.url, maxsize=1, block=True) as pool:
        options = {
            "headers": case.headers | auth,
            "timeout": case.timeout,
            "retries": retries(case),
        }
        for _ in range(0 if case.leaves_early else case.tries):
            with observing(seen):
                reply = pool.urlopen("POST", case.path, case.data(), pool_timeout=5, **options)
                note_urllib3(seen, reply)
                seen.append((reply.data, reply.url, reply.tell(), reply.closed))
    return seen


def by_aiohttp(host, case, timeout="sock_read", **connector):
    async def post(session):
        data = case.data(is_async=True)
        async with session.post(case.url(host), data=data, headers=case.headers) as reply:
            seen.append((reply.status, list(reply.headers.items()), reply.raw_headers))
            seen.append((str(reply.url), len(reply.history), reply.cookies.output()))
            while line := await reply.content.readline():
                if not take(host, case, seen, line):
                    break

    async def main():
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=1, **connector),
            timeout=aiohttp.ClientTimeout(**{timeout: case.timeout}),
            headers={"authorization": "Bearer dummy"} if case.auth else {},
            read_bufsize=2**20,
        ) as session:
            for _ in range(case.tries):
                with observing(seen):
                    await post(session)
        await settle(host)

    seen = []
    if case.reply == "event_stream":  # It has no lines.
        host.first_part_was_read.set()
    asyncio.run(main())
    # What came before a break is dropped if the break has come too, which depends on timing.
    return seen[-1:] if case.reply in ("broken_stream", "short_body") else seen


def by_aiohttp_with_a_total_time_out(host, case):
    return by_aiohttp(host, case, "total")


def by_boto3(host, case):
    seen, session = [], boto3.Session("dummy", "dummy", region_name="us-east-1")
    tries = {"total_max_attempts": 2 if case.reply == "retry" else 1}
    config = botocore.config.Config(read_timeout=case.timeout, retries=tries)
    client = session.client("bedrock-runtime", endpoint_url=host.url, config=config)
    client.meta.events.register(
        "before-send", lambda request, **_: request.headers.update({"x-case": case.reply})
    )
    ask = {"modelId": SONNET, "body": json.dumps(case.ask).encode()}
    ask["body"] = io.BytesIO(ask["body"]) if case.body == "file" else ask["body"]
    for _ in range(case.tries):
        with observing(seen):
            is_stream = case.reply == "event_stream"
            call = client.invoke_model_with_response_stream if is_stream else client.invoke_model
            reply = call(**ask)
            seen.append(reply["ResponseMetadata"])
            if is_stream:
                all(take(host, case, seen, each["chunk"]["bytes"]) for each in reply["body"])
            else:
                all(take(host, case, seen, part) for part in reply["body"].iter_chunks(20))
                reply["body"].close()
    return seen


CLIENTS = [
    *(by_httpx, by_httpx2, by_async_httpx, by_httpx_with_cancellation, by_httpx_on_trio),
    *(by_requests, by_urllib3, by_aiohttp, by_aiohttp_with_a_total_time_out, by_boto3),
]
# These change from one call to the next, or name the time.
UNSTEADY = ("amz-sdk-invocation-id", "amz-sdk-request", "authorization", "x-amz-date", "user-agent")


def what_the_host_saw(host, case):
    requests_ = [
        (method, path, [pair for pair in headers if pair[0] not in UNSTEADY], body)
        for method, path, headers, body in host.seen
    ]
    # A chat stream is asked for its usage, which its client does not get.
    return None if case.reply == "chat_stream" else (requests_, len(set(host.ports)))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("client", CLIENTS)
def test_a_program_and_its_host_see_the_same(client, name):
    case = CASES[name]
    with scripted_host() as host:
        alone = client(host, case), what_the_host_saw(host, case)
        host.may_go_on.set()
        host.start_over()
        with instrument_http(), Run(max_cost_usd=1000, output_dir=False) as run, run.iteration():
            hooked = client(host, case), what_the_host_saw(host, case)
    assert hooked == alone
    if name in ("whole", "stream", "gzip", "a body from a file"):  # The hook did see them.
        assert run.result.spend_usd == pytest.approx(REPLY_USD)


def assert_read_on(host, client, **options):
    case = CASES["a time-out, and a retry in a full pool"]._replace(tries=1)
    with instrument_http(), Run(max_cost_usd=1, output_dir=False) as run, run.iteration():
        host.until = lambda: run.result.spend_usd
        ((error, _),) = client(host, case, **options)
        host.may_go_on.set()
        wait_for(host.until)
    assert "Time" in error
    assert (run.result.spend_usd, run.result.unconfirmed_usd) == (pytest.approx(REPLY_USD), 0)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_reply_that_comes_after_a_time_out_is_read_for_its_usage(client):
    with scripted_host() as host:
        assert_read_on(host, client)


@pytest.mark.parametrize("client", [by_httpx, by_async_httpx, by_requests, by_aiohttp])
def test_a_late_reply_is_read_over_tls_too(client):
    authority, server = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.cert_pem.write_to_path("ca.pem")
    trust = "ca.pem" if client is by_requests else ssl.create_default_context(cafile="ca.pem")
    with scripted_host(server) as host:
        assert_read_on(host, client, **{"ssl" if client is by_aiohttp else "verify": trust})
