"""A model host that replies in the way that a request's `x-case` header names."""

import gzip
import json
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import mock_model_server as mock
from support.gate import SONNET, counts, stream

USAGE = counts(input=10, output=1000)
# What one whole reply or stream costs.
REPLY_USD = 0.01503
JSON, SSE = {"content-type": "application/json"}, {"content-type": "text/event-stream"}
WHOLE = json.dumps(mock.anthropic(1, SONNET, {"text": "Hi"}, USAGE)[2]).encode()
EVENTS = stream(**USAGE)
CHAT_EVENTS = stream(mock.chat, "gpt-5.5", **USAGE)
FRAMES = [mock.bedrock_frame(each) for each in mock.anthropic(1, SONNET, {"text": "Hi"}, USAGE)[0]]
LARGE = b'data: {"type": "ping", "padding": "%s"}\n\n' % (b"x" * 300_000)
LINES = [b'{"done": false}\n', b'{"done": true, "eval_count": 1}\n']


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.read_body()
        headers = sorted((name.lower(), value) for name, value in self.headers.items())
        self.server.seen.append((self.command, self.path, headers, body))
        self.server.ports.append(self.client_address[1])
        self.is_first = len(self.server.seen) == 1
        self.body = body
        with suppress(ConnectionError):
            getattr(self, f"case_{self.headers['x-case']}")()

    do_GET = do_POST

    def read_body(self):
        if "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def head(self, status, headers, *more):
        self.send_response_only(status)
        for name, value in [*headers.items(), *more]:
            self.send_header(name, value)
        self.end_headers()

    def whole(self, body=WHOLE, status=200, headers=JSON, *more):
        self.head(status, headers, ("content-length", len(body)), *more)
        self.wfile.write(body)

    def chunks(self, parts, headers=SSE, ends=True):
        self.head(200, headers, ("transfer-encoding", "chunked"))
        for number, part in enumerate(parts):
            if number == 1:  # A client that is kept from the first part never gets the rest.
                assert self.server.first_part_was_read.wait(20)
            self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))
        if ends:
            self.wfile.write(b"0\r\n\r\n")

    def case_whole(self):
        self.whole()

    def case_cookies(self):
        self.whole(WHOLE, 200, JSON, ("set-cookie", "a=1"), ("set-cookie", "b=2"))

    def case_empty(self):
        self.head(204, {})

    def case_error(self):
        self.whole(b'{"error": {"message": "no"}}', 400)

    def case_gzip(self):
        self.whole(gzip.compress(WHOLE, mtime=0), 200, JSON | {"content-encoding": "gzip"})

    def case_stream(self):
        self.chunks(EVENTS)

    def case_chat_stream(self):
        self.chunks([each for each in CHAT_EVENTS if b"usage" not in each or b"usage" in self.body])

    def case_event_stream(self):
        self.chunks(FRAMES, {"content-type": "application/vnd.amazon.eventstream"})

    def case_lines(self):
        self.chunks(LINES, {"content-type": "application/x-ndjson"})

    def case_large_event(self):
        self.chunks([LARGE, *EVENTS])

    def case_gzip_stream(self):
        parts = [gzip.compress(b"".join(EVENTS), mtime=0)]
        self.chunks(parts, SSE | {"content-encoding": "gzip"})

    def case_unframed_stream(self):
        self.head(200, SSE | {"connection": "close"})
        self.wfile.write(b"".join(EVENTS))

    def case_redirect_307(self, status=307):
        if self.is_first:
            self.whole(b"", status, {"location": f"{self.path}?moved"})
        else:
            self.whole()

    def case_redirect_303(self):
        self.case_redirect_307(303)

    def case_retry(self):
        self.whole(*((b"{}", 503) if self.is_first else ()))

    def case_auth(self):
        self.whole(*(() if "authorization" in self.headers else (b"{}", 401)))

    def case_late(self):
        """The first reply comes only when the test says so."""
        if self.is_first:
            self.server.may_go_on.wait(20)
        self.whole()

    def case_stalled_stream(self):
        self.chunks(EVENTS[:1], ends=False)
        self.server.may_go_on.wait(20)
        self.close_connection = True

    def case_broken_stream(self):
        self.chunks(EVENTS[:2], ends=False)
        self.server.first_part_was_read.wait(20)
        self.close_connection = True

    def case_short_body(self):
        self.head(200, JSON, ("content-length", len(WHOLE)))
        self.wfile.write(WHOLE[:20])
        self.close_connection = True

    def case_no_reply(self):
        self.close_connection = True

    def case_reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True


class Host(ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.start_over()

    def start_over(self):
        # Each request, and the client's port that it came from.
        self.seen, self.ports = [], []
        self.first_part_was_read, self.may_go_on = threading.Event(), threading.Event()

    def handle_error(self, *_):
        pass

    def shutdown_request(self, request):
        request.close()  # A shutdown would turn a reset into an end.


@contextmanager
def scripted_host(tls=None):
    with Host(tls) as host:
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield host
        finally:
            host.may_go_on.set()
            host.shutdown()
