"""Export over real sockets, to collectors that work and to ones that do not."""

import json
import os
import socket
import ssl
import subprocess
from pathlib import Path

import grpc
import pytest
import trustme

from fullsend_otel import Run
from fullsend_otel._telemetry import sdk_exporters
from fullsend_otel._telemetry.endpoint import endpoint_from_environment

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
    assert resource["service.name"] == "ci-agents"
    assert resource["deployment.environment"] == "ci"
    headers = any_collector.requests[0]["headers"]
    assert headers["authorization"] == "Bearer abc"
    assert headers["x-team"] == "a b"
    sent = len(any_collector.requests)
    assert cli("send", env=env).returncode == 0
    assert len(any_collector.requests) == sent


def test_the_traces_variables_outrank_the_general_ones(collector):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": "not a url",
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{collector.port}/as/given",
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "HTTP/JSON",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
    }
    cli(*PATIENT, "true", env=env)
    assert {request["path"] for request in collector.requests} == {"/as/given"}
    assert collector.spans == spans()


@pytest.mark.parametrize("protocol", ["http/protobuf", "http/json", "grpc"])
def test_a_private_authority_and_a_client_certificate(protocol):
    authority = trustme.CA()
    issued, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("client.test")
    authority.cert_pem.write_to_path("ca.pem")
    trustme.CA().cert_pem.write_to_path("other-ca.pem")
    client.cert_chain_pems[0].write_to_path("client.pem")
    client.private_key_pem.write_to_path("client.key")
    if protocol == "grpc":
        pair = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
        secure = GrpcCollector(
            grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), True)
        )
    else:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.verify_mode = ssl.CERT_REQUIRED
        issued.configure_cert(tls)
        authority.configure_trust(tls)
        secure = HttpCollector(tls)
    with secure:
        env = secure.env | {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol}
        assert "fullsend-otel send" in cli("run", "true", env=env).stderr
        assert secure.spans == []
        env |= {
            "OTEL_EXPORTER_OTLP_CERTIFICATE": "ca.pem",
            "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE": "client.pem",
            "OTEL_EXPORTER_OTLP_CLIENT_KEY": "client.key",
            "REQUESTS_CA_BUNDLE": "other-ca.pem",
        }
        assert cli("send", env=env).returncode == 0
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


@pytest.mark.parametrize("fault", ["closed", "hang", "503", "401"])
def test_a_bad_collector_gives_one_warning_and_send_mends_it(any_collector, fault):
    any_collector.mode = fault
    if fault == "closed":
        any_collector.stop()
    flags = "--max-iterations", 3, "--validate", "false", "--export-timeout", 1.5
    done = cli("run", *flags, *costing(1), env=any_collector.env)
    assert done.returncode == 1
    assert metrics()["total_cost_usd"] == 3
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
    flags = "--max-iterations", 20, "--export-timeout", 1.5
    assert cli("run", *flags, "false", env=env).returncode == 1
    assert metrics()["iterations"] == 20
    assert len(collector.requests) == 2  # the first iteration's span, and the root span


@pytest.mark.parametrize(("mode", "cause"), [("redirect", "HTTP 302"), ("html", "web page")])
def test_a_login_page_is_not_success(collector, mode, cause):
    collector.mode = mode
    cli("run", "true")
    done = cli("send", env=collector.env)
    assert done.returncode == 1
    assert cause in done.stderr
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
    assert sending.returncode == 0
    assert second["time"] - first["time"] >= 2


def test_send_with_no_endpoint_says_so():
    assert cli("send").returncode == 0
    cli("run", "true")
    done = cli("send")
    assert done.returncode == 1
    assert "OTEL_EXPORTER_OTLP_ENDPOINT" in done.stderr


def test_a_long_trace_is_sent_in_portions(collector):
    program = """
        from fullsend_otel import Run
        with Run("long", max_iterations=2500) as run:
            for iteration in run:
                iteration.record(cost_usd=0.01)
    """
    subprocess.run(python(program), check=True)
    assert cli("send", "--timeout", 60, env=collector.env).returncode == 0
    assert len(collector.spans) == 2501
    assert len(collector.requests) > 2


def test_a_torn_line_loses_only_itself(collector):
    cli("run", "--max-iterations", 2, "false")
    file = run_dir() / "run-telemetry.jsonl"
    first, second, root = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(first + second[:100] + b"\n" + root + second[:50])
    done = cli("send", env=collector.env)
    assert done.returncode == 0
    assert "damaged lines (2)" in done.stderr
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
        {"ENDPOINT": "http://127.0.0.1:{port}", "HEADERS": 'x-key=hunter2;\\"'},
        {"ENDPOINT": "http://user:hunter2@127.0.0.1:{port}/hunter2", "PROTOCOL": "grpc"},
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
    assert done.returncode == 0
    assert done.stderr.count("warning") == 1
    assert sent.returncode == 1
    stored = "".join(path.read_text() for path in run_dir().glob("*.json*"))
    assert "hunter2" not in done.stderr + sent.stderr + stored
    assert "Traceback" not in done.stderr + sent.stderr


def test_upstreams_directories_are_left_alone(collector):
    Path("upstream").mkdir()
    Path("upstream/metrics.json").write_text('{"total_cost_usd": 1}')
    done = cli("send", "upstream", env=collector.env)
    assert "fullsend-otel import" in done.stderr
    assert [path.name for path in Path("upstream").iterdir()] == ["metrics.json"]


@pytest.mark.parametrize("sender", ["run", "send"])
@pytest.mark.parametrize("mode", ["partial", "400"])
def test_a_rejection_is_reported_once_and_not_retried(any_collector, mode, sender):
    any_collector.mode, any_collector.reason = mode, "the key hunter2 may not write old spans"
    env = any_collector.env | {"OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20hunter2"}
    done = cli(*PATIENT, "true", env=env if sender == "run" else {})
    if sender == "send":
        done = cli("send", env=env)
        assert "delivered 0 runs" in done.stderr
    assert done.returncode == {"run": 0, "send": 1}[sender]
    assert done.stderr.count("the key *** may not write old spans") == 1
    assert done.stderr.count("warning") == 1

    any_collector.mode = "ok"
    assert cli("send", env=env).returncode == 0
    assert any_collector.spans == []
    (run_dir() / "delivered").unlink()
    assert cli("send", env=env).returncode == 0
    assert any_collector.spans == spans()


def test_a_run_does_not_wait_at_exit_for_a_collector_that_is_down(any_collector):
    any_collector.stop()
    done = cli("run", "--export-timeout", 3600, "true", env=any_collector.env)
    assert "fullsend-otel send" in done.stderr


def test_a_connection_that_is_dropped_at_exit_is_tried_again(collector, monkeypatch):
    monkeypatch.setenv(*collector.env.popitem())
    collector.mode = "drop"
    with Run("only a root span", export_timeout=30):
        pass
    assert len(collector.requests) == 2
    assert collector.spans == spans()


@pytest.mark.parametrize(("idle_seconds", "connections"), [(3600, 1), (0, 2)])
def test_an_idle_connection_is_not_used_again(idle_seconds, connections, monkeypatch):
    monkeypatch.setattr(sdk_exporters, "_IDLE_SECONDS", idle_seconds)
    with HttpCollector(keep_alive=True) as collector:
        monkeypatch.setenv(*collector.env.popitem())
        with Run("slow", export_timeout=30) as run:
            with run.iteration() as iteration:
                iteration.record(cost_usd=1)
            wait_for(lambda: collector.spans)
    assert len({request["client"] for request in collector.requests}) == connections
    assert collector.spans == spans()


def test_a_run_delivers_once_its_collector_is_back(any_collector, monkeypatch):
    any_collector.mode = "503"
    for name, value in any_collector.env.items():
        monkeypatch.setenv(name, value)
    with Run("outage", export_timeout=30) as run:
        with run.iteration() as iteration:
            iteration.record(cost_usd=1)
        wait_for(lambda: any_collector.requests)
        any_collector.mode = "ok"
        wait_for(lambda: any_collector.spans)
    assert any_collector.spans == spans()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("120", 120), ("2.5", 2.5), ("30000", 30), ("0", 3600), ("", 10), ("-1", 10), ("nan", 10)],
)
def test_the_timeout_is_in_seconds_or_milliseconds(text, seconds, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://collector.test")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", text)
    assert endpoint_from_environment().timeout == seconds


def test_the_settings_may_be_in_capitals(collector):
    env = collector.env | {
        "OTEL_EXPORTER_OTLP_PROTOCOL": "HTTP/PROTOBUF",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "GZIP",
    }
    cli(*PATIENT, "true", env=env | {"OTEL_TRACES_EXPORTER": "NONE"})
    assert collector.requests == []
    cli("send", env=env)
    assert collector.spans == spans()
    headers = collector.requests[0]["headers"]
    assert headers["content-encoding"] == "gzip"
    assert headers["user-agent"].startswith("OTel-OTLP-Exporter-Python")


def test_netrc_does_not_replace_the_authorization_header(collector):
    Path("netrc").write_text("default login me password other")
    env = {"NETRC": "netrc", "OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Bearer%20abc"}
    cli(*PATIENT, "true", env=collector.env | env)
    assert collector.requests[0]["headers"]["authorization"] == "Bearer abc"


def test_two_sends_at_once_both_succeed_and_send_each_span_once(collector):
    cli("run", "true")
    collector.mode = "slow"
    with subprocess.Popen([*COMMAND, "send"], env=os.environ | collector.env) as first:
        wait_for(lambda: collector.requests)
        assert cli("send", env=collector.env).returncode == 0
    assert first.returncode == 0
    assert collector.spans == spans()


def finished_run(name="priced"):
    with Run(name, max_cost_usd=2, max_iterations=5, labels={"team": "a"}) as run:
        for iteration in run:
            iteration.record(cost_usd=1.25, model="gpt-5.5", input_tokens=200_000, turns=2)
    return run.result.run_dir


@pytest.mark.parametrize(
    "damage",
    [
        lambda root: root[:-200],
        lambda root: b"",
        lambda root: root.replace(b'"intValue":"', b'"intValue":"' + b"9" * 30, 1),
        lambda root: root.replace(b'"endTimeUnixNano":"', b'"endTimeUnixNano":"-'),
        lambda root: root.replace(b'"doubleValue":2.5', b'"doubleValue":1e308'),
    ],
    ids=["torn", "missing", "absurd count", "absurd time", "absurd spend"],
)
def test_a_lost_root_span_is_rebuilt_once_from_the_metrics(collector, damage):
    file = finished_run() / "run-telemetry.jsonl"
    lost = root_span()
    *others, root = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join(others) + damage(root))
    done = cli("send", env=collector.env)
    assert done.returncode == 0
    assert "rebuilt from metrics.json" in done.stderr
    assert "warning" not in cli("send", env=collector.env).stderr
    (rebuilt,) = collector.named("run")
    for key in ("traceId", "spanId", "attributes", "resource", "status"):
        assert rebuilt[key] == lost[key]
    assert abs(int(rebuilt["endTimeUnixNano"]) - int(lost["endTimeUnixNano"])) < 2000


@pytest.mark.parametrize("spend", ["a lot", -5, 1e308])
def test_a_root_span_that_cannot_be_rebuilt_is_not_called_delivered(collector, spend):
    folder = finished_run()
    (folder / "run-telemetry.jsonl").write_text("")
    (folder / "metrics.json").write_text(json.dumps(metrics() | {"spend_usd": spend}))
    done = cli("send", env=collector.env)
    assert done.returncode == 1
    assert "metrics.json is damaged too" in done.stderr


def test_a_killed_run_with_an_absurd_cost_in_its_journal_is_not_sent(collector):
    program = """
        from fullsend_otel import Run
        with Run("killed") as run, run.iteration() as iteration:
            iteration.record(cost_usd=1.25)
            os._exit(0)
    """
    subprocess.run(python(program), check=True)
    journal = run_dir() / "journal.jsonl"
    journal.write_text(journal.read_text().replace(":1.25", ":1e308"))
    done = cli("send", env=collector.env)
    assert done.returncode == 1
    assert "journal.jsonl holds a time or a number that cannot be right" in done.stderr
    assert collector.spans == []


@pytest.mark.parametrize("offset", ["9" * 30, "99999999", "-5", "7", "1e3", "\x00"])
def test_a_wrong_delivered_offset_sends_the_whole_run(collector, offset):
    (finished_run() / "delivered").write_text(offset)
    assert cli("send", env=collector.env).returncode == 0
    assert collector.spans == spans()


@pytest.mark.parametrize("name", ["run-telemetry.jsonl", "metrics.json", "journal.jsonl", ".lock"])
def test_a_pipe_in_one_run_holds_up_no_other(collector, name):
    file = finished_run("a-damaged") / name
    file.unlink(missing_ok=True)
    os.mkfifo(file)
    whole = finished_run("whole")
    done = cli("send", env=collector.env)
    assert done.returncode == 1
    assert f"{name} is not a regular file" in done.stderr
    assert collector.spans == spans(whole)


def test_files_that_an_editor_saved_are_sent_the_same(collector):
    folder, written = finished_run(), spans()
    for file in folder.glob("*.json*"):
        file.write_text(file.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert "warning" not in cli("send", env=collector.env).stderr
    assert collector.spans == written


def test_a_slow_collector_gets_every_span_with_no_flag(collector):
    collector.mode = "slow"
    done = cli("run", "--max-iterations", 3, "--validate", "false", *costing(1), env=collector.env)
    assert "warning" not in done.stderr
    assert ids(collector.spans) == ids(spans())
    assert "delivered 0 runs" in cli("send", env=collector.env).stderr


def test_the_root_span_overtakes_spans_that_hang_and_is_not_sent_twice(collector, monkeypatch):
    collector.mode = "hang"
    monkeypatch.setenv(*collector.env.popitem())
    with Run("test", max_iterations=2, export_timeout=3) as run:
        for iteration in run:
            if iteration.number == 2:
                wait_for(lambda: collector.requests)
                collector.mode = "ok"
    assert [span["name"] for span in collector.spans] == ["run"]
    assert cli("send", env=collector.env).returncode == 0
    assert ids(collector.spans) == ids(spans())
