"""Each client runs alone and under a cap that is far away, and all that it sees must be equal."""

import gzip
import hashlib
import io
import json
import os
import random
import socket
import ssl
import struct
import subprocess
import sys
import threading
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import trustme
from proxy import differential_clients

from support import cli, metrics

pytestmark = pytest.mark.proxy

DATA = random.Random(0).randbytes(3 * 2**20)
USAGE = {"input_tokens": 10, "output_tokens": 5}
MESSAGE = {"type": "message", "model": "claude-sonnet-4-6", "stop_reason": "end_turn"}
WHOLE = json.dumps(MESSAGE | {"usage": USAGE}).encode()
EVENT_STREAM = "Content-Type: text/event-stream"
CHUNKED = "Transfer-Encoding: chunked"
WHEEL = "tiny-1.0-py3-none-any.whl"


def events(text="Hi"):
    told = [
        {"type": "message_start", "message": MESSAGE | {"usage": USAGE, "stop_reason": None}},
        {"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": USAGE},
        {"type": "message_stop"},
    ]
    return [f"event: {it['type']}\ndata: {json.dumps(it)}\n\n".encode() for it in told]


def wheel():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as file:
        about = "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n"
        file.writestr(zipfile.ZipInfo("tiny-1.0.dist-info/METADATA"), about)
        file.writestr(zipfile.ZipInfo("tiny-1.0.dist-info/WHEEL"), "Wheel-Version: 1.0\n")
        file.writestr(zipfile.ZipInfo("tiny/data"), DATA)
    return data.getvalue()


class Origin(BaseHTTPRequestHandler):
    """Replies in the way that the first part of the path names."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def handle_expect_100(self):
        if self.path.startswith("/refuse"):
            self.whole(b"too large", "Connection: close", status=413)
            self.close_connection = True
            return False
        return super().handle_expect_100()

    def do_GET(self):
        self.body = self.read_body()
        self.reply(self.path)

    do_HEAD = do_POST = do_PUT = do_GET

    def read_body(self):
        if "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        parts = []
        while size := int(self.rfile.readline(), 16):
            parts.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(parts)

    def head(self, *headers, status=200, version="1.1"):
        lines = [f"HTTP/{version} {status} Own Words", *headers, "", ""]
        self.wfile.write("\r\n".join(lines).encode())

    def whole(self, body, *headers, status=200):
        self.head(*headers, f"Content-Length: {len(body)}", status=status)
        if self.command != "HEAD":
            self.wfile.write(body)

    def chunks(self, parts, *headers, end=b"0\r\n\r\n"):
        self.head(*headers, CHUNKED)
        if self.command != "HEAD":
            for part in parts:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))
            self.wfile.write(end)

    def wait_for_the_client_to_leave(self):
        self.rfile.read(1)
        self.close_connection = True

    def reply(self, path):
        name, _, rest = path.partition("?")[0][1:].partition("/")
        match name.split("-"):
            case ["whole"]:
                self.whole(WHOLE)
            case ["events"]:
                self.chunks(events(), EVENT_STREAM)
            case ["large", "event"]:
                self.chunks(events("x" * 3 * 2**20), EVENT_STREAM)
            case ["gzip"]:
                self.whole(gzip.compress(WHOLE, mtime=0), "Content-Encoding: gzip")
            case ["gzip", "events"]:
                packed = gzip.compress(b"".join(events()), mtime=0)
                self.chunks([packed[:50], packed[50:]], EVENT_STREAM, "Content-Encoding: gzip")
            case ["cookies"]:
                self.whole(WHOLE, "set-COOKIE: a=1", "X-Name: é", "Set-Cookie: b=2")
            case ["large", "head"]:
                self.whole(WHOLE, *(f"X-{number}: {'x' * 8000}" for number in range(5)))
            case ["hints"]:
                self.head("Link: </a>", status=100 if "python" in str(self.headers) else 103)
                self.whole(WHOLE)
            case ["status", "204" | "304" as status]:
                self.head("ETag: a", status=status)
            case ["status", status]:
                self.whole(b'{"error": "no"}', status=status)
            case ["redirect", status]:
                self.whole(b"", f"Location: /whole/{rest}", status=status)
            case ["no", "reply"]:
                self.close_connection = True
            case ["reset"]:
                linger = struct.pack("ii", 1, 0)
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                self.close_connection = True
            case ["cut", "length"]:
                self.head("Content-Length: 999")
                self.wfile.write(WHOLE)
                self.close_connection = True
            case ["cut", "chunks"]:
                self.chunks(events()[:2], EVENT_STREAM, end=b"")
                self.close_connection = True
            case ["until", "close"] | ["old", "http"]:
                self.head(version="1.0" if name == "old-http" else "1.1")
                self.wfile.write(DATA)
                self.close_connection = True
                if isinstance(self.connection, ssl.SSLSocket):
                    self.connection.unwrap()
            case ["trailers"]:
                self.chunks([b"a"], "Trailer: X-Sum", end=b"0;last\r\nX-Sum: 1\r\n\r\n")
            case ["download"]:
                self.whole(DATA)
            case ["chunks"]:
                self.chunks([DATA[:1], DATA, b"0\r\n\r\n", DATA[:70_000]])
            case ["flaky", *_]:
                is_first = name not in self.server.tried
                self.server.tried.add(name)
                self.whole(WHOLE, status=503 if is_first else 200)
            case ["hang"]:
                self.wait_for_the_client_to_leave()
            case ["endless"]:
                self.chunks(events()[:2], EVENT_STREAM, end=b"")
                self.wfile.write(b"3\r\n:\n\n\r\n")
                self.connection.settimeout(2)
                self.wait_for_the_client_to_leave()
            case ["login"] if self.headers["authorization"] != "Basic bWU6ZHVtbXk=":
                self.whole(b"who?", 'WWW-Authenticate: Basic realm="a"', status=401)
            case ["login"]:
                self.reply(path.removeprefix("/login") or "/whole")
            case ["echo"]:
                request = [self.requestline, self.headers.items()]
                request.append(hashlib.sha256(self.body).hexdigest())
                self.whole(json.dumps(MESSAGE | {"usage": USAGE, "request": request}).encode())
            case ["index"] if rest.endswith(WHEEL):
                self.whole(wheel())
            case ["index"]:
                self.whole(f'<a href="{WHEEL}">{WHEEL}</a>'.encode(), "Content-Type: text/html")
            case ["git"]:
                self.serve_git(rest, path.partition("?")[2])

    def serve_git(self, path, query):
        env = {
            "GIT_PROJECT_ROOT": os.getcwd(),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "me",
            "PATH_INFO": f"/{path}",
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("content-type", ""),
        }
        command = ["git", "http-backend"]
        done = subprocess.run(command, env=os.environ | env, input=self.body, capture_output=True)
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        self.chunks([body] if body else [], *head.decode().split("\r\n"))


class Server(ThreadingHTTPServer):
    def shutdown_request(self, request):
        request.close()  # A shutdown would turn a reset into an orderly end.


@pytest.fixture(params=differential_clients.ROUTES)
def url(request, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("other.test", "model.test").configure_cert(context)
    authority.cert_pem.write_to_path("ca.pem")
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO"):
        monkeypatch.setenv(name, str(Path("ca.pem").absolute()))
    Path("data").write_bytes(DATA[:1000])
    Path("upload").write_bytes(DATA)
    monkeypatch.setenv("UPLOAD", str(Path("upload").absolute()))
    git = differential_clients.GIT
    script = (
        f"git init -qb main && git add data && {git} commit -qm a && git clone -q --bare . work.git"
    )
    subprocess.run(script, shell=True, check=True)
    with Server(("127.0.0.1", 0), Origin) as server:
        server.tried = set()
        if request.param.startswith("https"):
            server.socket = context.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"{request.param}:{server.server_port}"
        server.shutdown()


def test_no_client_can_tell_that_it_is_under_a_cap(url):
    clients = [sys.executable, differential_clients.__file__, url]
    alone = json.loads(subprocess.check_output([*clients, "alone"]))
    flags = ["--max-cost-usd", 1000, "--proxy-host", "model.test"]
    done = cli("run", *flags, "--", *clients, "capped", timeout=300)
    assert done.returncode == 0, done.stderr
    capped = json.loads(done.stdout)

    for name in ("curl download", "git clones", "git pushes", "git logs in", "pip downloads"):
        assert alone[name][0] == 0, alone[name]
    assert bool(metrics()["spend_usd"]) == ("model" in url)
    different = [name for name in alone if alone[name] != capped[name]]
    for name in different:
        print(f"{name}\n  alone:  {alone[name]}\n  capped: {capped[name]}")
    assert not different, f"{len(different)} of {len(alone)} differ"
