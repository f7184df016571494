"""The proxy on real sockets, with curl-like clients that know nothing but its variables."""

import base64
import json
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import pytest
import requests
import trustme
from cryptography import x509

from fullsend_otel import ConfigError, Run

from support import COMMAND, cli, metrics, python, root_span, run_dir, spans, wait_for
from support.model_api import billed, model_api, server_log

pytestmark = pytest.mark.proxy

ASK = {
    "model": "claude-sonnet-4-6",
    "max_tokens": 20_000,
    "messages": [{"role": "user", "content": "PROMPT"}],
}
DIME = {"side": True, "repeat": True, "text": "Hi", "usage": {"output": 6667}}
ASKING = f"""
import requests
def ask(headers={{}}, **more):
    url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages?key=SECRET"
    return requests.post(url, json={ASK!r} | more, headers={{"x-api-key": "SECRET"}} | headers)
"""


@pytest.fixture
def model(monkeypatch):
    @contextmanager
    def serving(*steps, host="model.test"):
        with model_api(steps or [DIME], sized=True, tls_host=host) as url:
            monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
            if host:
                monkeypatch.setenv("SSL_CERT_FILE", str(Path("ca.pem").absolute()))
            yield url

    return serving


@contextmanager
def proxied(**arguments):
    """A run, and an HTTP session that has only its variables to go by."""
    with (
        Run(proxy=True, **arguments) as run,
        run.iteration() as iteration,
        requests.Session() as session,
    ):
        env, session.trust_env = iteration.env, False
        session.proxies = {"http": env["HTTP_PROXY"], "https": env["HTTPS_PROXY"]}
        session.verify, session.env = env["REQUESTS_CA_BUNDLE"], env
        yield run, session


@contextmanager
def echo_server():
    class Echo(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"])).decode()
            data = json.dumps({"path": self.path, "headers": self.headers.items(), "body": body})
            self.send_response(200)
            self.send_header("content-length", str(len(data)))
            self.end_headers()
            self.wfile.write(data.encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


@pytest.mark.parametrize("host", ["model.test", None], ids=["https", "http on loopback"])
def test_any_program_is_capped_and_its_secrets_are_not_kept(model, host):
    agent = python(ASKING + "while ask(stream=True).ok: pass")
    flags = ["--proxy", "--max-cost-usd", 0.35, "--max-iterations", 3]
    with model(host=host):
        done = cli("run", *flags, "--validate", "touch validated; false", "--", *agent)
    assert 0.34 < billed() <= 0.35
    assert metrics()["spend_usd"] == pytest.approx(billed())
    assert metrics()["iterations"] == 1
    assert metrics()["over_budget"]
    assert done.returncode == 124
    assert "a reply was cut short" in done.stderr
    assert Path("validated").exists()
    assert root_span()["attributes"]["fullsend.metered"]
    assert len(spans(name="chat")) == 4
    (run_dir() / "command.json").unlink()  # They are in the program's own text.
    kept = b"".join(path.read_bytes() for path in run_dir().rglob("*") if path.is_file())
    for secret in (b"SECRET", b"PROMPT", b"PRIVATE KEY"):
        assert secret not in kept + done.stderr.encode()


def test_an_agent_that_exits_0_after_a_refusal_has_not_succeeded(model):
    with model():
        done = cli("run", "--proxy", "--max-cost-usd", 0.001, "--", *python(ASKING + "ask()"))
    assert done.returncode == 124
    assert "over_budget" not in metrics()
    assert not server_log()


def test_validation_can_still_verify_work_that_was_cut_short(model):
    flags = ["--proxy", "--max-cost-usd", 0.001, "--validate", "true"]
    with model():
        assert cli("run", *flags, "--", *python(ASKING + "ask()")).returncode == 0


def test_an_agent_that_keeps_trying_is_stopped(model):
    agent = python(ASKING + "while True: ask(); time.sleep(0.2)")
    with model():
        assert cli("run", "--proxy", "--max-cost-usd", 0.001, "--", *agent).returncode == 124


def test_with_no_cap_it_only_meters_and_is_quiet(model):
    with model({**DIME, "delay": 0.2}):
        done = cli("run", "--proxy", "--", *python(ASKING + "ask()"))
    assert server_log()[0]["limit"] == ASK["max_tokens"]
    assert metrics()["spend_usd"] == pytest.approx(billed())
    assert "warning" not in done.stderr
    (chat,) = spans(name="chat")
    served_ns = server_log()[0]["time"] * 1e9
    assert int(chat["startTimeUnixNano"]) + 2e8 < served_ns < int(chat["endTimeUnixNano"])


def test_parallel_requests_wait_for_each_other(model):
    with model() as url, proxied(max_cost_usd=0.5) as (run, session):
        statuses = []

        def ask():
            answer = session.post(f"{url}/v1/messages", json=ASK | {"stream": True})
            statuses.append(answer.status_code)

        threads = [threading.Thread(target=ask) for _ in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(statuses) == [200] * 5 + [402] * 3
    assert run.result.spend_usd == pytest.approx(billed())
    assert billed() <= 0.5


def test_a_shared_budget_is_held(model):
    Path("budgets.yaml").write_text("budgets: [{name: team, max_cost_usd: 0.25}]")
    with model() as url, proxied(max_cost_usd=5, budgets="budgets.yaml") as (run, session):
        while session.post(f"{url}/v1/messages", json=ASK).ok:
            pass
    assert 0.24 < billed() <= 0.25
    assert run.result.stop_reason == "shared_budget"


def test_a_long_new_prompt_is_counted_by_the_provider(model):
    long = ASK | {"messages": [{"role": "user", "content": "word " * 60_000}]}
    with model() as url, proxied(max_cost_usd=1) as (_, session):
        assert session.post(f"{url}/v1/messages", json=long).ok
    assert [entry["kind"] for entry in server_log()] == ["count", "model"]


def test_bytes_are_relayed_as_they_come_and_a_hang_up_is_a_lower_bound(model):
    with model({**DIME, "cut": "hang"}) as url, proxied(max_cost_usd=1) as (run, session):
        with session.post(f"{url}/v1/messages", json=ASK | {"stream": True}, stream=True) as reply:
            assert b"message_start" in next(reply.iter_content(None))
        wait_for(lambda: run.result.spend_usd)
    assert run.result.cost_source == "unknown"
    assert run.result.spend_usd < 0.001


def test_errors_and_token_counts_are_passed_on_and_cost_nothing(model):
    with model({"side": True, "status": 529}) as url, proxied(max_cost_usd=1) as (run, session):
        assert session.post(f"{url}/v1/messages", json=ASK).status_code == 529
        assert session.post(f"{url}/v1/messages/count_tokens", json=ASK).json()["input_tokens"]
        assert (
            session.get(f"{url}/v1/responses", headers={"Upgrade": "websocket"}).status_code == 426
        )
    assert run.result.spend_usd == 0


def test_headers_and_other_hosts_requests_are_untouched():
    with echo_server() as port, proxied(proxy_hosts=[f"model.test:{port}"]) as (run, session):
        headers = {"Anthropic-BETA": "a,b", "authorization": "Bearer dummy"}
        for host in ("other.test", "model.test"):
            url = f"http://{host}:{port}/v1/messages?beta=true"
            direct = requests.post(url, json=ASK, headers=headers).json()
            through = session.post(url, json=ASK, headers=headers).json()
            assert sorted(through.pop("headers")) == sorted(direct.pop("headers"))
            assert through == direct
            assert bool(run.result.spend_usd) == (host == "model.test")


@contextmanager
def server_that_answers_at_once(answer, then=lambda connection: None):
    """Answers one request as soon as it has the head, and closes."""

    def serve():
        with server.accept()[0] as connection:
            connection.recv(2**16)
            connection.sendall(answer)
            then(connection)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield server.getsockname()[1]


def test_a_host_that_rejects_a_request_before_reading_it_is_heard_and_costs_nothing():
    rejection = b"HTTP/1.1 401 No\r\nContent-Length: 7\r\n\r\nbad key"
    long = ASK | {"messages": [{"role": "user", "content": "x" * 2**24}]}
    with (
        server_that_answers_at_once(rejection) as port,
        proxied(proxy_hosts=[f"model.test:{port}"]) as (run, session),
    ):
        reply = session.post(f"http://model.test:{port}/v1/messages", json=long)
    assert reply.status_code == 401
    assert reply.text == "bad key"
    assert run.result.spend_usd == 0


UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}


def websocket_server():
    switched = b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    return server_that_answers_at_once(switched, then=lambda each: each.sendall(each.recv(100)))


def echoes(session, url):
    with session.get(url, headers=UPGRADE, stream=True) as accepted:
        (tunnel := accepted.raw.connection.sock).sendall(b"ping")
        return tunnel.recv(100) == b"ping"


def test_under_a_cap_a_websocket_reaches_other_hosts_but_no_model_host(caplog):
    with (
        websocket_server() as port,
        proxied(proxy_hosts=[f"model.test:{port}"], max_cost_usd=1) as (run, session),
    ):
        refused = session.get(f"http://model.test:{port}/v1/realtime", headers=UPGRADE)
        assert echoes(session, f"http://other.test:{port}/")
    assert refused.status_code == 426
    (warning,) = caplog.messages
    assert "a websocket to model.test was refused" in warning
    assert run.result.cost_source == "reported"


@pytest.mark.parametrize("limits", [{}, {"max_cost_usd": 1, "hard_cap": False}])
def test_with_no_hard_limit_a_websocket_passes_as_a_lower_bound_unless_it_can_fall_back(
    limits, caplog
):
    with (
        websocket_server() as port,
        proxied(proxy_hosts=[f"model.test:{port}"], **limits) as (run, session),
    ):
        url = f"http://model.test:{port}/v1/responses"
        assert session.get(url, headers=UPGRADE | {"originator": "codex_exec"}).status_code == 426
        assert not caplog.messages
        assert echoes(session, url)
    (warning,) = caplog.messages
    assert "a websocket to model.test" in warning
    assert run.result.cost_source == "unknown"


def test_with_no_hard_limit_a_client_that_refuses_our_ca_gets_through_as_a_lower_bound(model):
    with model() as url, proxied() as (run, session):

        def gets_through():
            with suppress(requests.exceptions.SSLError):
                return session.post(f"{url}/v1/messages", json=ASK, verify="ca.pem").ok

        wait_for(gets_through)
    assert run.result.cost_source == "unknown"


def test_with_no_hard_limit_a_request_that_cannot_be_read_is_sent_as_a_lower_bound():
    with echo_server() as port, proxied(proxy_hosts=[f"model.test:{port}"]) as (run, session):
        assert session.post(f"http://model.test:{port}/v1/messages", data="{").json()["body"] == "{"
    assert run.result.cost_source == "unknown"


def test_a_signed_stream_is_cut_while_it_writes_unseen(model):
    thought = {**DIME, "usage": {"output": 20_000}, "tokens_per_second": 200}
    signed = {"Authorization": "AWS4-HMAC-SHA256 dummy"}
    with model(thought) as url, proxied(max_cost_usd=0.063) as (run, session):
        with pytest.raises(requests.RequestException):
            session.post(f"{url}/v1/messages", json=ASK | {"stream": True}, headers=signed)
        wait_for(billed)
    assert server_log()[0]["limit"] == ASK["max_tokens"]
    assert 0.04 < billed() <= 0.063
    assert (run.result.stop_reason, run.result.cost_source) == ("max_cost_usd", "unknown")


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_direct"),
    [
        *(("127.0.0.0/8", "127.0.0.1", True), ("127.*", "127.0.0.1", True)),
        *(("*.test", "other.test", True), (".test", "other.test", True), ("*", "other.test", True)),
        *(("a.test b.test,TEST", "other.test", True), ("test:{port}", "other.test", True)),
        *(("test:1", "other.test", False), ("10.0.0.0/8,est", "other.test", False)),
    ],
)
def test_an_entry_of_no_proxy_still_holds_for_other_hosts(no_proxy, host, is_direct, monkeypatch):
    with echo_server() as company, echo_server() as port:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{company}")
        monkeypatch.setenv("no_proxy", no_proxy.format(port=port))
        with proxied(proxy_hosts=["model.test", "127.0.0.1:9"]) as (_, session):
            echo = session.post(f"http://{host}:{port}/", data="a").json()
    assert (echo["path"] == "/") == is_direct


def test_other_hosts_are_tunnelled_with_their_own_certificate():
    with model_api([DIME], tls_host="other.test") as url, proxied() as (run, session):
        assert session.post(f"{url}/v1/messages", json=ASK, verify="ca.pem").ok
    assert run.result.spend_usd == 0


def test_the_upstreams_certificate_is_verified(model, monkeypatch, caplog):
    with model() as url:
        monkeypatch.delenv("SSL_CERT_FILE")
        with proxied(max_cost_usd=1) as (_, session):
            assert session.post(f"{url}/v1/messages", json=ASK).status_code == 502
    assert "its certificate is not trusted" in caplog.text
    assert not server_log()


def test_with_no_hard_limit_a_host_that_only_its_client_trusts_is_a_lower_bound(model, monkeypatch):
    with model() as url:
        monkeypatch.delenv("SSL_CERT_FILE")
        with proxied() as (run, session):
            assert session.post(f"{url}/v1/messages", json=ASK, verify="ca.pem").ok
    assert run.result.cost_source == "unknown"


def test_claude_codes_client_certificate_is_shown_to_a_gateway_that_wants_one(monkeypatch):
    clients = trustme.CA()
    clients.issue_cert("me.test").private_key_and_cert_chain_pem.write_to_path("me.pem")
    with model_api([DIME], sized=True, tls_host="model.test", client_ca=clients) as url:
        monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
        monkeypatch.setenv("CLAUDE_CODE_CLIENT_CERT", "me.pem")
        with proxied(proxy_hosts=[url], max_cost_usd=1) as (run, session):
            assert session.post(f"{url}/v1/messages", json=ASK).ok
    assert run.result.spend_usd == pytest.approx(billed())


def test_a_client_that_does_not_trust_the_proxy_is_warned_of(model, caplog):
    with model() as url, proxied() as (_, session):
        with pytest.raises(requests.exceptions.SSLError):
            session.post(f"{url}/v1/messages", json=ASK, verify="ca.pem")
        wait_for(lambda: "does not trust the proxy's certificate for model.test" in caplog.text)
    assert not server_log()


@pytest.mark.parametrize("url", ["http://127.0.0.1:9/", "https://other.test:9/", "{}/v1/messages"])
def test_a_closed_port_is_a_connection_error(url, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", gateway := "http://127.0.0.1:7")
    with proxied(max_cost_usd=1) as (run, session), pytest.raises(requests.ConnectionError):
        session.post(url.format(gateway), json=ASK)
    assert run.result.unconfirmed_usd == 0


@pytest.mark.parametrize("secure", [True, False], ids=["tls", "plain"])
def test_grpc_is_tunnelled_unread_and_makes_the_cost_a_lower_bound(secure):
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    issued = authority.issue_cert("model.test")
    pair = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
    echo = {"b": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("a", echo)])
    if secure:
        server.add_secure_port("127.0.0.1:8443", grpc.ssl_server_credentials([pair]))
        channel = "secure_channel(host, grpc.ssl_channel_credentials(open('ca.pem', 'rb').read()))"
    else:
        server.add_insecure_port("127.0.0.1:8443")
        channel = "insecure_channel(host)"
    server.start()
    agent = python(f"""
        import grpc
        host = "model.test:8443"
        print(grpc.{channel}.unary_unary("/a/b")(b"echo", timeout=20).decode())
    """)
    done = cli("run", "--max-cost-usd", 1, "--proxy-host", "model.test", *agent)
    server.stop(0).wait()
    assert (done.returncode, done.stdout) == (0, "echo\n")
    assert "a client speaks only HTTP/2 to model.test" in done.stderr
    assert metrics()["cost_source"] == "unknown"


def test_a_request_that_cannot_be_read_is_answered_and_not_sent(model):
    with model() as url, proxied(max_cost_usd=1) as (_, session):
        reply = session.post(f"{url}/v1/messages", data=json.dumps(ASK)[:-1])
    assert reply.status_code == 400
    assert "PROMPT" not in reply.text
    assert not server_log()


def test_it_wants_this_runs_secret_and_ends_with_the_run(model):
    with model(host=None) as url:
        with proxied() as (_, session):
            port = urlsplit(session.env["HTTP_PROXY"]).port
            stranger = {"http": f"http://fullsend:guess@127.0.0.1:{port}"}
            assert session.post(f"{url}/v1/messages", json=ASK, proxies=stranger).status_code == 407
        with pytest.raises(requests.ConnectionError):
            session.post(f"{url}/v1/messages", json=ASK)
    assert not server_log()
    assert not Path(session.verify).exists()


def test_the_ca_vouches_only_for_model_hosts_and_joins_the_users_bundle(model):
    with model(), proxied() as (_, session):
        users, ours = x509.load_pem_x509_certificates(
            Path(session.env["SSL_CERT_FILE"]).read_bytes()
        )
    assert users == x509.load_pem_x509_certificate(Path("ca.pem").read_bytes())
    constraints = ours.extensions.get_extension_for_class(x509.NameConstraints)
    names = {name.value for name in constraints.value.permitted_subtrees}
    assert constraints.critical
    assert {"model.test", "api.anthropic.com"} <= names
    assert "other.test" not in names


def test_strict_clients_accept_the_certificate(model):
    with model() as url, proxied() as (_, session):
        proxy, address = urlsplit(session.env["HTTPS_PROXY"]), urlsplit(url).netloc
        login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
        context = ssl.create_default_context(cafile=session.env["NODE_EXTRA_CA_CERTS"])
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        with socket.create_connection((proxy.hostname, proxy.port)) as plain:
            head = f"CONNECT {address} HTTP/1.0\r\nProxy-Authorization: Basic {login}\r\n\r\n"
            plain.sendall(head.encode())
            assert b" 200 " in plain.recv(1000)
            with context.wrap_socket(plain, server_hostname="model.test") as secured:
                assert secured.getpeercert()["subjectAltName"] == (("DNS", "model.test"),)


@pytest.mark.parametrize(
    ("tls_host", "name"), [("model.test", "model.test"), (None, "model.test"), (None, "127.0.0.1")]
)
def test_the_users_own_proxy_is_chained(model, monkeypatch, tls_host, name):
    with model(host=tls_host) as url:
        url = url.replace("127.0.0.1", name)
        with proxied(name="outer", proxy_hosts=[url]) as (outer, session):
            for variable, value in session.env.items():
                if not variable.startswith("FULLSEND"):
                    monkeypatch.setenv(variable, value)
            with proxied(name="inner", proxy_hosts=[url]) as (inner, session):
                assert session.post(f"{url}/v1/messages", json=ASK).ok
    assert outer.result.spend_usd == inner.result.spend_usd == pytest.approx(billed())


def test_no_proxy_keeps_the_users_hosts_but_hides_no_model_host(monkeypatch):
    monkeypatch.setenv(
        "no_proxy", "intranet.test, .anthropic.com,*.googleapis.com,*,eu-west-1.amazonaws.com"
    )
    with proxied() as (_, session):
        assert session.env["NO_PROXY"] == "intranet.test,localhost,127.0.0.1,::1"


def test_a_request_that_is_too_large_is_refused(model):
    with model() as url, proxied() as (_, session):
        refused = session.post(f"{url}/v1/messages", data=b" " * (64 * 2**20 + 1))
    assert refused.status_code == 413
    assert "over 64 MiB" in refused.text


def test_after_sigkill_the_spend_is_kept_and_no_key_is_left(model, tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    agent = python(ASKING + "ask(); open('asked', 'w'); time.sleep(60)")
    monkeypatch.setenv("TMPDIR", str(temporary))
    with model(), subprocess.Popen([*COMMAND, "run", "--proxy", "--", *agent]) as wrapper:
        wait_for(Path("asked").exists)
        wrapper.kill()
    cli("send")
    assert metrics()["spend_usd"] == pytest.approx(billed())
    left = [path.read_bytes() for path in temporary.rglob("*") if path.is_file()]
    assert left and not any(b"PRIVATE KEY" in content for content in left)


def test_a_subagent_of_a_killed_run_still_gets_its_span(model):
    agent = python(ASKING + "ask({'x-claude-code-agent-id': 'a'}); time.sleep(60)")
    with model(), subprocess.Popen([*COMMAND, "run", "--proxy", "--", *agent]) as wrapper:
        wait_for(lambda: any(b"chat" in f.read_bytes() for f in Path("runs").glob("*/run-*")))
        wrapper.kill()
    cli("send")
    (call,), (subagent,), (iteration,) = (spans(name=n) for n in ("chat", "invoke_agent", "agent"))
    assert call["parentSpanId"] == subagent["spanId"]
    assert subagent["parentSpanId"] == iteration["spanId"]


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ({"proxy_hosts": ["model.test"]}, {}, "needs proxy=True"),
        ({"proxy": True, "proxy_hosts": "model.test"}, {}, "a list of hosts"),
        ({"proxy": True, "proxy_hosts": ["model.test:port"]}, {}, "--proxy-host"),
        ({"proxy": True}, {"https_proxy": "socks5://me:SECRET@other.test"}, "https_proxy"),
        ({"proxy": True}, {"SSL_CERT_FILE": "absent.pem"}, "SSL_CERT_FILE: cannot read"),
    ],
)
def test_bad_settings_are_named(arguments, variables, message, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message) as raised:
        Run(**arguments)
    assert "SECRET" not in str(raised.value)


def test_it_loads_only_when_used():
    check = "assert not {'h11', 'cryptography', 'fullsend_otel._gate'} & set(sys.modules)"
    source = f"import sys, fullsend_otel\nwith fullsend_otel.Run(): pass\n{check}"
    subprocess.run([sys.executable, "-c", source], check=True)
