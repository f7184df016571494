"""A model server that fails as each request's plan asks, and clients that fail as theirs asks."""

import contextvars
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from fullsend_otel import Run, instrument_http

PRICES = {name: {"input": 1, "output": 10} for name in ("gpt-5", "m")}


class _Model(BaseHTTPRequestHandler):
    """Chat Completions. It obeys limits, and stops only a stream when its reader leaves."""

    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        asked, plan = json.loads(body), json.loads(self.headers.get("x-plan", "{}"))
        self.server.limits.append(
            limit := asked.get("max_tokens", asked.get("max_completion_tokens"))
        )
        if plan.get("server") == "errs":
            self.send_error(529)
            return
        if plan.get("rejects") in asked:
            self.send_error(400)
            return
        if plan.get("server") == "queues":
            self._send({"id": "resp_1", "status": "queued", "output": []})
            return
        wanted = plan.get("tokens", 100)
        usage = {"prompt_tokens": len(body) // 4, "completion_tokens": min(wanted, limit or wanted)}
        choice = {"finish_reason": "length" if usage["completion_tokens"] < wanted else "stop"}
        self.server.usd.append(usage["prompt_tokens"] / 1e6)
        with suppress(OSError):
            (self._stream if asked.get("stream") else self._whole)(plan, usage, choice)

    def do_GET(self):
        usage = {"input_tokens": 0, "input_tokens_details": {}, "output_tokens": 1000}
        self._send({"id": "resp_1", "model": "gpt-5", "output": [], "usage": usage})

    def _send(self, reply):
        body = json.dumps(reply).encode()
        self.wfile.write(b"HTTP/1.0 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))

    def _bill(self, tokens):
        self.server.usd.append(tokens * 10 / 1e6)

    def _wait(self, plan):
        self.server.on_request()
        if plan.get("server") == "waits":
            self.server.go.wait(60)
        time.sleep(plan.get("delay", 0))

    def _whole(self, plan, usage, choice):
        self._bill(usage["completion_tokens"])
        usd = usage["prompt_tokens"] / 1e6 + usage["completion_tokens"] * 10 / 1e6
        self.server.log.append({**plan, "usd": usd, "received_at": time.time()})
        self._wait(plan)
        if plan.get("server") != "drops":
            self._send({"model": "gpt-5", "choices": [choice], "usage": usage})

    def _stream(self, plan, usage, choice):
        def event(**fields):
            self.wfile.write(b"data: %s\n\n" % json.dumps({"model": "gpt-5", **fields}).encode())

        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        shown = usage["completion_tokens"] // 200
        self._bill(usage["completion_tokens"] - 100 * shown)  # Half is reasoning, which is hidden.
        self._wait(plan)
        for _ in range(shown):
            self._bill(100)
            event(choices=[{"delta": {"content": "word" * 100}}])
        if plan.get("server") != "drops":
            event(choices=[choice])
            time.sleep(0.02)
            event(choices=[], usage=usage)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    daemon_threads = False  # Closing it waits until all that it served is billed.

    def served(self):
        return sum(self.usd)


@contextmanager
def faulty_api(on_request=lambda: None):
    with _Server(("127.0.0.1", 0), _Model) as server:
        server.usd, server.limits, server.go = [], [], threading.Event()
        server.log = []
        server.on_request, server.handle_error = on_request, lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}/v1/chat/completions"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.go.set()
            server.shutdown()


def request_for(plan):
    body = {"model": "gpt-5", "messages": [{"content": "x" * plan.get("prompt", 10)}]}
    body |= {key: plan[key] for key in ("max_tokens", "stream") if plan.get(key)}
    timeout = 0.05 if plan.get("client") == "times out" else 60
    return {"json": body, "headers": {"x-plan": json.dumps(plan)}, "timeout": timeout}


def ask(client, url, /, **plan):
    """Returns the status, or None if no reply came."""
    leaves_at = {"hangs up": "data:", "stops at finish_reason": "finish_reason"}
    with suppress(httpx.TransportError), client.stream("POST", url, **request_for(plan)) as reply:
        for line in reply.iter_lines():
            if leaves_at.get(plan.get("client"), "\0") in line:
                break
        return reply.status_code
    return None


@contextmanager
def gated(way, url, **arguments):
    """A run in its iteration, and a client whose requests come to the gate that way."""
    gate = {"proxy": True, "proxy_hosts": [url]} if way == "proxy" else {"hard_cap": True}
    with (
        instrument_http() if way == "hook" else nullcontext(),
        Run("test", prices=PRICES, **gate, **arguments) as run,
        run.iteration() as iteration,
    ):
        proxy = iteration.env["HTTP_PROXY"] if way == "proxy" else None
        with httpx.Client(proxy=proxy, trust_env=False, verify=False) as client:
            yield run, client
            iteration.succeed()


def in_threads(client, url, plans_by_thread):
    def work(plans):
        return [ask(client, url, **plan) for plan in plans]

    with ThreadPoolExecutor(len(plans_by_thread)) as pool:
        threads = [
            pool.submit(contextvars.copy_context().run, work, each) for each in plans_by_thread
        ]
    return [status for thread in threads for status in thread.result()]


if __name__ == "__main__":
    way, url, arguments, plans = sys.argv[1:]
    with gated(way, url, **json.loads(arguments)) as (_, client):
        in_threads(client, url, json.loads(plans))
