"""What works without the proxy works with it: certificates, failures, open files and uploads."""

import hashlib
import json
import os
import random
import resource
import shlex
import signal
import socket
import ssl
import subprocess
import sys
import threading
import tracemalloc
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import h11
import pytest
import requests
import trustme

from fullsend_otel import Run
from fullsend_otel._proxy import sockets, trust
from fullsend_otel._proxy.settings import ProxySettings

from support import cli, metrics, python
from support.model_api import ASK, TEN_CENTS, billed, model_api

pytestmark = pytest.mark.proxy

CAPPED = "run", "--max-cost-usd", 1, "--"


@contextmanager
def serving(handler, tls=False):
    """Yield the port of a server. With `tls`, its company's root is left in company.pem."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            company, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            company.issue_cert("other.test", "model.test").configure_cert(context)
            company.cert_pem.write_to_path("company.pem")
            server.socket = context.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server.server_port
        server.shutdown()


def known_agent(tool):
    """Return the command of a program that passes for Claude Code, and runs one tool."""
    Path("claude").write_text(f"#!/bin/sh\n{shlex.join(tool)}\n")
    Path("claude").chmod(0o755)
    return "./claude", "-p", "task"


@pytest.mark.parametrize("verify", ["company.pem", False])
def test_a_known_agents_tool_keeps_its_own_certificate_setting(verify):
    with serving(SimpleHTTPRequestHandler, tls=True) as port:
        tool = python(f"""
            import requests
            session = requests.Session()
            session.verify = {verify!r}
            session.get("https://other.test:{port}")
            assert "AWS_CA_BUNDLE" not in os.environ
        """)
        done = cli(*CAPPED, *known_agent(tool))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("has_own_variable", [False, True])
def test_a_known_agents_tool_that_calls_a_model_is_counted_or_fails_aloud(has_own_variable):
    with model_api([TEN_CENTS], sized=True, tls_host="model.test") as url:
        env = {"ANTHROPIC_BASE_URL": url, "SSL_CERT_FILE": "ca.pem"}
        if has_own_variable:
            env["REQUESTS_CA_BUNDLE"] = "ca.pem"
        tool = python(f"import requests; requests.post('{url}/v1/messages', json={ASK!r})")
        done = cli(*CAPPED, *known_agent(tool), env=env)
    assert metrics()["spend_usd"] == pytest.approx(billed())
    assert bool(billed()) == has_own_variable
    assert ("REQUESTS_CA_BUNDLE=" in done.stderr) != has_own_variable


@pytest.mark.parametrize(
    "variables",
    [
        {"CURL_CA_BUNDLE": "company.pem"},
        {"SSL_CERT_DIR": "absent:roots"},
        {"REQUESTS_CA_BUNDLE": "roots"},
        {"NODE_EXTRA_CA_CERTS": "company.pem", "AWS_CA_BUNDLE": "absent.pem"},
        {"PIP_CONFIG_FILE": "pip.conf"},
    ],
    ids=" ".join,
)
def test_a_variable_that_we_add_has_every_root_of_the_users(variables):
    with serving(SimpleHTTPRequestHandler, tls=True) as port:
        Path("roots").mkdir()
        Path("roots/company").write_bytes(Path("company.pem").read_bytes())
        if "SSL_CERT_DIR" in variables:
            damaged = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
            Path("roots/damaged").write_text(damaged)
        Path("pip.conf").write_text("[global]\ncert = company.pem\n")
        url = f"https://other.test:{port}"
        tool = python(f"import httpx, requests; requests.get('{url}'); httpx.get('{url}')")
        done = cli(*CAPPED, *tool, env=variables)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("variable", ["GIT_SSL_CAINFO", "GIT_CONFIG_GLOBAL"])
def test_git_works_on_the_gateways_host(variable):
    subprocess.run("git init -q --bare a.git; git -C a.git update-server-info", shell=True)
    Path("gitconfig").write_text("[http]\n\tsslCAInfo = company.pem\n")
    own = {"GIT_SSL_CAINFO": "company.pem", "GIT_CONFIG_GLOBAL": "gitconfig"}[variable]
    with serving(SimpleHTTPRequestHandler, tls=True) as port:
        env = {variable: own, "ANTHROPIC_BASE_URL": f"https://model.test:{port}/llm"}
        script = f"git ls-remote https://model.test:{port}/a.git"
        script += f" && git ls-remote https://other.test:{port}/a.git"
        done = cli(*CAPPED, *known_agent(["sh", "-c", script]), env=env)
    assert done.returncode == 0, done.stderr


def test_on_macos_the_keychains_trusted_roots_count_and_go_is_told_to_read_them(monkeypatch):
    for name in ("trusted", "distrusted"):
        trustme.CA().cert_pem.write_to_path(name)
    Path("security").write_text(
        '#!/bin/sh\nif [ $1 = verify-cert ]; then cmp "$5" trusted; else cat *trusted; fi'
    )
    Path("security").chmod(0o755)
    monkeypatch.setattr(trust, "_SECURITY", "./security")
    monkeypatch.setattr(sys, "platform", "darwin")
    settings = ProxySettings((), {"GODEBUG": "http2client=0"})
    assert Path("trusted").read_text() in settings.network.trust.roots
    assert Path("distrusted").read_text() not in settings.network.trust.roots
    godebug = settings.tool_variables(Path("roots.pem"))["GODEBUG"]
    assert godebug == "x509sslcertoverrideplatform=1,http2client=0"


class CompanyProxy(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.send_error(403, "Against Policy")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("https://other.test", "403 Against Policy"),
        ("https://model.test/v1/messages", "answered 403"),
    ],
)
def test_a_company_proxys_refusal_reaches_the_client(url, cause):
    with serving(CompanyProxy) as port:
        env = {"HTTPS_PROXY": f"127.0.0.1:{port}", "ANTHROPIC_BASE_URL": "https://model.test"}
        tool = python(f"""
            import requests
            try:
                print(requests.post({url!r}, json={ASK!r}).text)
            except requests.ConnectionError as error:
                print(error)
        """)
        done = cli(*CAPPED, *tool, env=env)
    assert cause in done.stdout
    assert not metrics().get("unconfirmed_usd")


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(("host", "cause"), [("other.test:9", "refused"), ("absent.test:9", "ame")])
def test_a_closed_port_and_a_misspelt_host_are_told_apart_once(scheme, host, cause):
    done = cli(*CAPPED, "curl", "-s", *[f"{scheme}://{host}"] * 2)
    (line,) = (line for line in done.stderr.splitlines() if f"{host} cannot be reached" in line)
    assert cause in line
    assert done.returncode == 56


def test_a_thousand_tunnels_leave_the_limit_on_open_files_as_it_was():
    agent = python("""
        import base64, resource, socket, urllib.parse
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3000, limits[1]))
        proxy, kept = urllib.parse.urlsplit(os.environ["HTTPS_PROXY"]), []
        login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
        host = socket.create_server(("127.0.0.1", 0))
        head = f"CONNECT other.test:{host.getsockname()[1]} HTTP/1.0\\r\\n"
        for _ in range(1000):
            client = socket.create_connection((proxy.hostname, proxy.port), 20)
            client.sendall(f"{head}Proxy-Authorization: Basic {login}\\r\\n\\r\\n".encode())
            assert b" 200 " in client.recv(1000)
            kept.append((client, host.accept()[0]))
        for client, far_end in kept:
            client.sendall(b"a")
            assert far_end.recv(1) == b"a"
        print(limits[0], flush=True)
        if not os.fork():  # The tunnels stay open while the validation starts.
            os.closerange(0, 3)
            while not os.path.exists("limit"):
                time.sleep(0.05)
    """)

    def lower_the_limit():
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))

    flags = "--proxy", "--validate", "ulimit -Sn >limit"
    try:
        done = cli("run", *flags, "--", *agent, preexec_fn=lower_the_limit)
    finally:
        Path("limit").touch()
    assert (done.returncode, done.stdout) == (0, "1024\n"), done.stderr
    assert Path("limit").read_text() == "1024\n"


def test_a_daemon_that_outlives_the_run_is_named_and_keeps_its_certificates(tmp_path):
    script = 'setsid sleep 60 >/dev/null 2>&1 & echo $! "$SSL_CERT_FILE"'
    done = cli(*CAPPED, "sh", "-c", script, env={"TMPDIR": str(tmp_path)})
    pid, bundle = done.stdout.split()
    os.kill(int(pid), signal.SIGKILL)
    assert f"warning: still running after the run: sleep (pid {pid})" in done.stderr
    assert Path(bundle).exists()


@pytest.mark.parametrize("is_in_the_environment", [False, True])
def test_a_host_that_only_a_file_names_is_named_when_it_is_first_charged(is_in_the_environment):
    with model_api([TEN_CENTS], sized=True) as url:
        Path(".env").write_text(f"ANTHROPIC_BASE_URL={url}\nOPENAI_BASE_URL=http://other.test\n")
        asking = ["curl", "-s", "--json", json.dumps(ASK), *[f"{url}/v1/messages"] * 2]
        env = {"ANTHROPIC_BASE_URL": url} if is_in_the_environment else {}
        done = cli(*CAPPED, *asking, env=env)
    lines = [line for line in done.stderr.splitlines() if str(Path(".env").absolute()) in line]
    assert metrics()["spend_usd"] == pytest.approx(billed()) != 0
    assert [url.removeprefix("http://") in line for line in lines] == (
        [] if is_in_the_environment else [True]
    )


class Store(BaseHTTPRequestHandler):
    def do_POST(self):
        digest, left = hashlib.sha256(), int(self.headers["content-length"])
        while left:
            digest.update(part := self.rfile.read(min(left, 2**16)))
            left -= len(part)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(digest.hexdigest().encode())


@pytest.mark.parametrize(
    ("url", "start", "mebibytes", "is_known_to_be_free"),
    [
        ("other.test:{}/v1/messages", b"{", 40, True),
        ("model.test:{}/v1/files", b"{", 40, True),
        ("model.test:{}/a.git/git-receive-pack", b"0", 40, True),
        ("model.test:{}/store", b"--", 40, False),
        ("model.test:{}/store", b"{", 70, False),
    ],
)
def test_an_upload_is_not_read_into_memory(url, start, mebibytes, is_known_to_be_free):
    data = start + bytes(mebibytes * 2**20)
    run = Run(proxy=True, proxy_hosts=["model.test"], max_cost_usd=1)
    with serving(Store) as port, run, run.iteration() as iteration:
        proxies = {"http": iteration.env["HTTP_PROXY"]}
        iteration.record(cost_usd=0.1)
        url = f"http://{url.format(port)}"
        tracemalloc.start()
        try:
            reply = requests.post(url, data, proxies=proxies)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert reply.text == hashlib.sha256(data).hexdigest()
    assert peak < 25 * 2**20
    assert (run.result.cost_source == "reported") == is_known_to_be_free


def test_the_end_of_a_chunked_reply_is_found_however_it_is_split():
    rng = random.Random(1)
    head = h11.Response(status_code=200, headers=[("Transfer-Encoding", "chunked")])
    for _ in range(300):
        parts = [
            bytes(rng.choices(b"0\r\n", k=rng.randint(1, 40))) for _ in range(rng.randrange(4))
        ]
        body = b"".join(b"%x;a\r\n%b\r\n" % (len(part), part) for part in parts)
        body += rng.choice([b"0\r\n\r\n", b"00\r\nA: 1\r\n\r\n"])
        end, rest, taken = sockets._BodyEnd(b"GET", head), body + b"HTTP/1.1\r\n", 0
        while rest:
            size = rng.randint(1, 30)
            taken += end.take(rest, min(size, len(rest)))
            rest = rest[size:]
            assert end.is_reached == (taken == len(body))
        assert taken == len(body)


def test_requests_that_are_sent_without_waiting_are_answered_in_turn():
    class Named(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n" + self.path.encode())

    with serving(Named) as port, Run(proxy=True) as run, run.iteration() as iteration:
        proxy = requests.utils.urlparse(iteration.env["HTTP_PROXY"])
        login = requests.auth._basic_auth_str(proxy.username, proxy.password)
        head = f"GET http://other.test:{port}/{{}} HTTP/1.1\r\nHost: a\r\n"
        head += f"Proxy-Authorization: {login}\r\n{{}}\r\n"
        with socket.create_connection((proxy.hostname, proxy.port), 20) as client:
            client.sendall(
                (head.format("a", "") + head.format("b", "Connection: close\r\n")).encode()
            )
            replies = client.makefile("rb").read().split(b"HTTP/1.1 ")
    assert [reply[-2:] for reply in replies] == [b"", b"/a", b"/b"]
