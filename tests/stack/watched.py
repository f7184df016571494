"""The local stack on free ports, with the means to feed it and to ask what it did."""

import atexit
import os
import random
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import fields
from datetime import UTC, datetime

from alert_webhook import AlertWebhook
from local_stack import Ports, Stack, http

_claims = ExitStack()
atexit.register(_claims.close)


def free_ports(count):
    """From below the ephemeral range, where no outgoing connection takes one in the meantime.

    This process keeps the UDP port of each number, so that no other worker picks the same one
    before its server has started, or while that restarts.
    """
    found = []
    while len(found) < count:
        address = "127.0.0.1", random.SystemRandom().randrange(12000, 32000)
        with socket.socket() as probe, suppress(OSError):
            _claims.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(address)
            probe.bind(address)
            found.append(address[1])
    return found


def eventually(look, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found


class WatchedStack(Stack):
    def __init__(self, directory, **settings):
        self.messages = []
        self.webhook = AlertWebhook(self.messages.append)
        ports = Ports(*free_ports(len(fields(Ports))))
        super().__init__(directory, ports, self.webhook.url, settings)

    def hurried(self):
        self.configs["prometheus.yml"]["global"]["scrape_interval"] = "1s"
        for group in self.configs["rules.yml"]["groups"]:
            group["interval"] = "1s"
        self.configs["alertmanager.yml"]["route"] |= {"group_wait": "1s", "group_interval": "1s"}
        self.prometheus_flags.append("--rules.alert.resend-delay=5s")
        return self

    def __enter__(self):
        self.webhook.__enter__()
        return super().__enter__()

    def __exit__(self, *_):
        super().__exit__()
        self.webhook.__exit__()

    def command(self, *arguments, grpc=False):
        """Start fullsend-otel, exporting to this stack."""
        environment = os.environ | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.url("otlp_grpc" if grpc else "otlp_http"),
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc" if grpc else "http/protobuf",
        }
        return subprocess.Popen(
            [sys.executable, "-m", "fullsend_otel", *arguments], env=environment
        )

    def send(self, request):
        http.post(f"{self.url('otlp_http')}/v1/traces", json=request, timeout=60).raise_for_status()

    def queued_bytes(self, exporter="otlp_http/relay"):
        page = http.get(f"{self.url('collector')}/metrics", timeout=60).text
        return float(re.search(rf'otelcol_exporter_queue_size.*"{exporter}".* (\S+)', page)[1])

    def drain(self, seconds=90):
        eventually(lambda: not self.queued_bytes(), seconds)

    def settle(self):
        """Wait until every rule has seen all that was sent, and the rules that it depends on."""
        self.drain()
        for _ in range(2):
            since = time.time()
            eventually(lambda since=since: self._evaluated_since(since))
        assert [r for g in self.rule_groups() for r in g["rules"] if r["health"] != "ok"] == []

    def _evaluated_since(self, moment):
        times = [datetime.fromisoformat(g["lastEvaluation"]) for g in self.rule_groups()]
        return min(times) > datetime.fromtimestamp(moment, UTC)

    def rule_groups(self):
        return self.api("rules")["groups"]

    def api(self, path, **parameters):
        reply = http.get(f"{self.url('prometheus')}/api/v1/{path}", params=parameters, timeout=180)
        assert reply.ok, reply.text
        return reply.json()["data"]

    def values(self, query, by="agent"):
        result = self.api("query", query=query)["result"]
        return {series["metric"].get(by, ""): float(series["value"][1]) for series in result}

    def spend(self):
        self.settle()
        return self.values("agent:fullsend_spend_usd:24h")

    def firing(self):
        """Each alert's name and agent, as Prometheus has them now."""
        self.settle()
        alerts = [
            each["labels"] for each in self.api("alerts")["alerts"] if each["state"] == "firing"
        ]
        return sorted((labels["alertname"], labels.get("agent", "")) for labels in alerts)

    def told(self, name=None, status="firing", **labels):
        """The alerts that have reached the webhook."""
        wanted = labels | ({"alertname": name} if name else {})
        return [
            alert
            for message in self.messages
            for alert in message["alerts"]
            if alert["status"] == status and wanted.items() <= alert["labels"].items()
        ]

    def description(self, name, **labels):
        """Wait for an alert to reach the webhook."""
        return eventually(lambda: self.told(name, **labels))[-1]["annotations"]["description"]

    def muted(self):
        url = f"{self.url('alertmanager')}/api/v2/alerts"
        return http.get(url, params={"active": "false"}, timeout=60).json()
