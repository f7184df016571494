"""Export over real sockets, to collectors that work and to ones that do not."""

import socket
import ssl
import subprocess
from pathlib import Path

import grpc
import pytest
import trustme

from support import COMMAND, cli, costing, metrics, python, root_span, run_dir, spans, wait_for
from support.collector import GrpcCollector, HttpCollector

# So that a busy machine cannot fail a test of a collector that works.
PATIENT = ("run", "--export-timeout", 30)


def ids(found):
    return sorted(span["spanId"] for span in found)


def test_the_collector_gets_what_the_file_holds(any_collector):
    env = any_collector.env | {
        "OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Bearer%20abc,x-team=a b",
        "OTEL_SERVICE_NAME": "ci-agents",
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment=ci",
        "TRACEPARENT": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-00",
        "OTEL_TRACES_SAMPLER": "always_off",
    }
    done = cli(*PATIENT, "--max-cost-usd", 1, "--validate", "true", *costing(0.9), env=env)
    assert "not accepted" not in done.stderr
    assert any_collector.spans == spans()
    resource = root_span()["resource"]
    assert (resource["service.name"], resource["deployment.environment"]) == ("ci-agents", "ci")
    headers = any_collector.requests[0]["headers"]
    assert (headers["authorization"], headers["x-team"]) == ("Bearer abc", "a b")
    sent = len(any_collector.requests)
    assert (cli("send", env=env).returncode, len(any_collector.requests)) == (0, sent)


def test_the_traces_variables_outrank_the_general_ones(collector):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": "not a url",
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{collector.port}/as/given",
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/json",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
    }
    cli(*PATIENT, "true", env=env)
    assert {request["path"] for request in collector.requests} == {"/as/given"}
    assert collector.spans == spans()


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_private_certificate_authority(protocol):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path("ca.pem")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    issued.configure_cert(tls)
    pair = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
    secure = (
        HttpCollector(tls)
        if protocol == "http"
        else GrpcCollector(grpc.ssl_server_credentials([pair]))
    )
    with secure:
        assert "fullsend-otel send" in cli("run", "true", env=secure.env).stderr
        assert secure.spans == []
        trusting = secure.env | {"OTEL_EXPORTER_OTLP_CERTIFICATE": "ca.pem"}
        assert cli("send", env=trusting).returncode == 0
        assert secure.spans == spans()


def test_with_no_endpoint_no_socket_is_made():
    program = """
        used = []
        sys.addaudithook(lambda name, _: name.startswith("socket.") and used.append(name))
        from fullsend_otel import Run
        with Run("test", max_cost_usd=1, hard_cap=True) as run, run.iteration() as iteration:
            iteration.record(model="gpt-5.5", input_tokens=1000)
        print(used, "grpc" in sys.modules)
    """
    assert subprocess.check_output(python(program), text=True) == "[] False\n"


@pytest.mark.parametrize("fault", ["closed", "hang", "503", "partial"])
def test_a_bad_collector_gives_one_warning_and_send_mends_it(any_collector, fault):
    any_collector.mode = fault
    if fault == "closed":
        any_collector.stop()
    done = cli(
        "run", "--max-iterations", 3, "--validate", "false", *costing(1), env=any_collector.env
    )
    assert (done.returncode, metrics()["total_cost_usd"]) == (1, 3)
    assert done.stderr.count("warning") == done.stderr.count("fullsend-otel send") == 1
    assert cli("send", "--timeout", 0.5, env=any_collector.env).returncode == 1

    if fault == "closed":
        any_collector.start()
    any_collector.mode = "ok"
    assert cli("send", env=any_collector.env).returncode == 0
    assert ids(any_collector.spans) == ids(spans())
    assert "delivered 0 runs" in cli("send", env=any_collector.env).stderr
    assert len(any_collector.spans) == len(spans())


def test_iterations_do_not_wait_for_a_hung_collector(collector):
    collector.mode = "hang"
    env = collector.env | {"OTEL_EXPORTER_OTLP_TIMEOUT": "600000"}
    assert cli("run", "--max-iterations", 20, "false", env=env).returncode == 1
    assert (metrics()["iterations"], len(collector.requests)) == (20, 1)


@pytest.mark.parametrize(("mode", "cause"), [("redirect", "HTTP 302"), ("html", "web page")])
def test_a_login_page_is_not_success(collector, mode, cause):
    collector.mode = mode
    cli("run", "true")
    done = cli("send", env=collector.env)
    assert (done.returncode, cause in done.stderr) == (1, True)
    assert [request["path"] for request in collector.requests] == ["/v1/traces"]


def test_send_honours_retry_after(any_collector, monkeypatch):
    cli("run", "true")
    any_collector.mode, any_collector.retry_after = "503", 2
    for name, value in any_collector.env.items():
        monkeypatch.setenv(name, value)
    with subprocess.Popen([*COMMAND, "send"]) as sending:
        wait_for(lambda: any_collector.requests)
        any_collector.mode = "ok"
    first, second = any_collector.requests
    assert (sending.returncode, second["time"] - first["time"] >= 2) == (0, True)


def test_send_with_no_endpoint_says_so():
    assert cli("send").returncode == 0
    cli("run", "true")
    done = cli("send")
    assert (done.returncode, "OTEL_EXPORTER_OTLP_ENDPOINT" in done.stderr) == (1, True)


def test_a_long_trace_is_sent_in_portions(collector):
    program = """
        from fullsend_otel import Run
        with Run("long", max_iterations=2500) as run:
            for iteration in run:
                iteration.record(cost_usd=0.01)
    """
    subprocess.run(python(program), check=True)
    assert cli("send", "--timeout", 60, env=collector.env).returncode == 0
    assert (len(collector.spans), len(collector.requests) > 2) == (2501, True)


def test_a_torn_line_loses_only_itself(collector):
    cli("run", "--max-iterations", 2, "false")
    file = run_dir() / "run-telemetry.jsonl"
    first, second, root = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(first + second[:100] + b"\n" + root + second[:50])
    assert cli("send", env=collector.env).returncode == 0
    assert [span["name"] for span in collector.spans] == ["agent", "run"]


@pytest.mark.parametrize(
    "env",
    [
        {"ENDPOINT": "http://user:hunter2@127.0.0.1:{port}", "HEADERS": "x-key=hunter2"},
        {"ENDPOINT": "http://user:hunter2@127.0.0.1:port"},
        {"ENDPOINT": "user:hunter2@[::1"},
        {"ENDPOINT": "http://127.0.0.1:{port}/?key=hunter2"},
        {"ENDPOINT": "http://127.0.0.1:{port}", "HEADERS": "Authorization: Bearer hunter2"},
        {"ENDPOINT": "http://127.0.0.1:{port}", "HEADERS": "x-key=hunter2%0A%0Dx"},
        {"ENDPOINT": "http://127.0.0.1:{port}", "HEADERS": "x-key=hunter2\u2603"},
        {"ENDPOINT": "http://127.0.0.1:{port}", "PROTOCOL": "carrier-pigeon"},
        {"ENDPOINT": "http://127.0.0.1:{port}", "CERTIFICATE": "missing.pem"},
    ],
)
def test_bad_settings_give_one_warning_and_show_no_secret(env):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        env = {f"OTEL_EXPORTER_OTLP_{key}": value.format(port=port) for key, value in env.items()}
        done = cli("run", "--export-timeout", 0.3, *costing(1), env=env)
        sent = cli("send", "--timeout", 0.3, env=env)
    assert (done.returncode, done.stderr.count("warning"), sent.returncode) == (0, 1, 1)
    stored = "".join(path.read_text() for path in run_dir().glob("*.json*"))
    assert "hunter2" not in done.stderr + sent.stderr + stored
    assert "Traceback" not in done.stderr + sent.stderr


def test_upstreams_directories_are_left_alone(collector):
    Path("upstream").mkdir()
    Path("upstream/metrics.json").write_text('{"total_cost_usd": 1}')
    done = cli("send", "upstream", env=collector.env)
    assert "fullsend-otel import" in done.stderr
    assert [path.name for path in Path("upstream").iterdir()] == ["metrics.json"]
