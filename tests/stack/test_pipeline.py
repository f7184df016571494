"""The trace backend, and what the stack says of its own faults."""

import signal
import socket

import psutil
import pytest
from local_stack import StackError

from stack.handmade import Trace, request
from stack.watched import WatchedStack, eventually, free_ports
from support.collector import GrpcCollector, HttpCollector

pytestmark = pytest.mark.stack


def without_pending_time(stack):
    for group in stack.configs["rules.yml"]["groups"]:
        for rule in group["rules"]:
            rule.pop("for", None)
    return stack


@pytest.mark.parametrize(("protocol", "kind"), [("http", HttpCollector), ("grpc", GrpcCollector)])
def test_backend_that_is_down_stops_no_alert_and_gets_every_span_later(tmp_path, protocol, kind):
    backend, trace = kind(), Trace("fixer")
    (backend.port,) = free_ports(1)
    stack = WatchedStack(
        tmp_path / "stack",
        FULLSEND_BACKEND_ENDPOINT=f"http://127.0.0.1:{backend.port}",
        FULLSEND_BACKEND_PROTOCOL=protocol,
        FULLSEND_BACKEND_INSECURE="true",
        FULLSEND_BACKEND_HEADERS='{"x-scope-orgid": "team"}',
    )
    # More requests than a queue of the default size takes.
    spans = [trace.span("execute_tool Bash", {}) for _ in range(1100)]
    spans.append(trace.root(2.0, over_budget=True))
    with without_pending_time(stack.hurried()):
        for span in spans:
            stack.send(request(span))
        stack.description("FullsendRunOverBudget")
        stack.description("FullsendSpansStuck", exporter=f"otlp_{protocol}/backend")

        stack.stop("collector", signal.SIGKILL)
        with backend:
            stack.start("collector")
            sent = {span["spanId"] for span in spans}
            eventually(lambda: {span["spanId"] for span in backend.spans} == sent)

    assert backend.requests[0]["headers"]["x-scope-orgid"] == "team"
    assert backend.named("run")[0]["attributes"] == {
        each["key"]: next(iter(each["value"].values())) for each in spans[-1]["attributes"]
    }


def test_backend_needs_no_headers(tmp_path, collector):
    endpoint = collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"]
    with WatchedStack(tmp_path / "stack", FULLSEND_BACKEND_ENDPOINT=endpoint) as stack:
        stack.send(request(Trace("fixer").root(1.0)))
        eventually(lambda: collector.named("run"))


def test_prometheus_that_refuses_remote_write_is_told_of(tmp_path):
    stack = WatchedStack(tmp_path / "stack").hurried()
    stack.prometheus_flags.remove("--web.enable-remote-write-receiver")
    with stack:
        stack.send(request(Trace("fixer").root(1.0)))
        assert "has dropped 1 spans" in stack.description("FullsendSpansDropped")


def test_dead_collector_is_told_of(tmp_path):
    with without_pending_time(WatchedStack(tmp_path / "stack").hurried()) as stack:
        eventually(lambda: stack.values("up == 1"))
        assert stack.firing() == []
        stack.stop("collector")
        stack.description("FullsendCollectorDown", instance=f"127.0.0.1:{stack.ports.collector}")


def test_stack_listens_on_loopback_only(stack):
    listening = {
        tuple(each.laddr)
        for process in stack.processes.values()
        for each in psutil.Process(process.pid).net_connections()
        if not each.raddr
    }
    assert listening == {("127.0.0.1", port) for port in vars(stack.ports).values()}


def test_stack_does_not_start_on_a_port_that_is_taken(tmp_path):
    stack = WatchedStack(tmp_path / "stack")
    taken = socket.create_server(("127.0.0.1", stack.ports.prometheus))
    with taken, pytest.raises(StackError, match=r"\(prometheus\) is taken"), stack:
        pass
