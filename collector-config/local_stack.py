"""Runs the Collector, Prometheus and Alertmanager on loopback, from the configs beside it."""

from __future__ import annotations

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests
import yaml
from alert_webhook import AlertWebhook

CONFIG = Path(__file__).resolve().parent
TOOLS = CONFIG.parent / ".tools"
COMPONENTS = ("alertmanager", "prometheus", "collector")
PLACEHOLDER_WEBHOOK = "http://webhook.invalid/"

http = requests.Session()
http.trust_env = False  # no proxy for loopback


class StackError(Exception):
    pass


@dataclass(frozen=True)
class Ports:
    otlp_grpc: int = 4317
    otlp_http: int = 4318
    relay: int = 4319
    collector: int = 8888
    prometheus: int = 9090
    alertmanager: int = 9093


def program(*names: str) -> str:
    for name in names:
        if found := shutil.which(name):
            return found
    raise StackError(
        f"{names[0]} is missing; run `make collector`, and install Debian's "
        "prometheus and prometheus-alertmanager"
    )


class Stack:
    """Keeps data and logs in `directory`. Change `configs` and flags before it starts."""

    def __init__(
        self, directory: Path, ports: Ports, webhook: str, settings: Mapping[str, str] = {}
    ) -> None:
        self.directory = directory
        self.ports = ports
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._settings = settings
        self.prometheus_flags = [
            "--storage.tsdb.retention.time=90d",
            "--web.enable-remote-write-receiver",
            "--web.cors.origin=^$",  # by default any web page may read the spend
        ]
        self.configs: dict[str, Any] = {
            name: yaml.safe_load(
                (CONFIG / name)
                .read_text()
                .replace("collector:8888", f"127.0.0.1:{ports.collector}")
                .replace("alertmanager:9093", f"127.0.0.1:{ports.alertmanager}")
                .replace(PLACEHOLDER_WEBHOOK, webhook)
            )
            for name in ("prometheus.yml", "rules.yml", "alertmanager.yml")
        }

    def url(self, port: str) -> str:
        return f"http://127.0.0.1:{getattr(self.ports, port)}"

    def __enter__(self) -> Stack:
        # Or another program's answers would be taken for ours.
        for name, port in vars(self.ports).items():
            try:
                socket.create_server(("127.0.0.1", port)).close()
            except OSError as error:
                raise StackError(f"port {port} ({name}) is taken; stop what is using it") from error
        self.directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        for name, config in self.configs.items():
            (self.directory / name).write_text(yaml.safe_dump(config))
        try:
            for component in COMPONENTS:
                self.start(component)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for component in reversed(list(self.processes)):
            self.stop(component)

    def start(self, component: str) -> None:
        argv = getattr(self, f"_{component}_command")()
        with self.log(component).open("ab") as log:
            self.processes[component] = subprocess.Popen(
                argv, env=self._environment(), cwd=self.directory, stdout=log, stderr=log
            )
        deadline = time.monotonic() + 120
        while not self._answers(component):
            self.check()
            if time.monotonic() > deadline:
                raise StackError(f"{component} is not ready; see {self.log(component)}")
            time.sleep(0.05)

    def stop(self, component: str, how: signal.Signals = signal.SIGTERM) -> None:
        process = self.processes.pop(component)
        process.send_signal(how)
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    def check(self) -> None:
        for component, process in self.processes.items():
            if process.poll() is not None:
                tail = self.log(component).read_text(errors="replace")[-2000:]
                raise StackError(f"{component} exited with status {process.returncode}:\n{tail}")

    def log(self, component: str) -> Path:
        return self.directory / f"{component}.log"

    def _answers(self, component: str) -> bool:
        with suppress(requests.RequestException):
            if component == "collector":
                return http.post(f"{self.url('otlp_http')}/v1/traces", json={}, timeout=5).ok
            return http.get(f"{self.url(component)}/-/ready", timeout=5).ok
        return False

    def _environment(self) -> dict[str, str]:
        return {
            **self._settings,
            "FULLSEND_QUEUE_DIR": str(self.directory / "queue"),
            "FULLSEND_OTLP_GRPC_ADDRESS": f"127.0.0.1:{self.ports.otlp_grpc}",
            "FULLSEND_OTLP_HTTP_ADDRESS": f"127.0.0.1:{self.ports.otlp_http}",
            "FULLSEND_RELAY_PORT": str(self.ports.relay),
            "FULLSEND_TELEMETRY_HOST": "127.0.0.1",
            "FULLSEND_TELEMETRY_PORT": str(self.ports.collector),
            "FULLSEND_REMOTE_WRITE_URL": f"{self.url('prometheus')}/api/v1/write",
        }

    def _collector_command(self) -> list[str]:
        configs = ["collector.yaml"]
        if self._settings.get("FULLSEND_BACKEND_ENDPOINT"):
            configs.append(
                f"backend-{self._settings.get('FULLSEND_BACKEND_PROTOCOL', 'http')}.yaml"
            )
        return [
            program(str(TOOLS / "collector" / "fullsend-otelcol")),
            *(f"--config={CONFIG / name}" for name in configs),
        ]

    def _prometheus_command(self) -> list[str]:
        return [
            program("prometheus"),
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=prometheus",
            f"--web.listen-address=127.0.0.1:{self.ports.prometheus}",
            f"--web.external-url={self.url('prometheus')}",
            *self.prometheus_flags,
        ]

    def _alertmanager_command(self) -> list[str]:
        return [
            program("alertmanager", "prometheus-alertmanager"),
            "--config.file=alertmanager.yml",
            "--storage.path=alertmanager",
            f"--web.listen-address=127.0.0.1:{self.ports.alertmanager}",
            f"--web.external-url={self.url('alertmanager')}",
            "--cluster.listen-address=",  # by default it gossips on every interface
        ]


def _print_alerts(message: dict[str, Any]) -> None:
    for alert in message["alerts"]:
        notes = alert["annotations"]
        line = (
            f"[{alert['status']}] {alert['labels']['alertname']}: "
            f"{notes.get('description', '')} {notes.get('runbook_url', '')}"
        )
        print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), flush=True)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            AlertWebhook(_print_alerts) as webhook,
            Stack(TOOLS / "stack", Ports(), webhook.url, os.environ) as stack,
        ):
            print(
                f"export OTEL_EXPORTER_OTLP_ENDPOINT={stack.url('otlp_http')}\n"
                f"Prometheus is at {stack.url('prometheus')}, "
                f"Alertmanager at {stack.url('alertmanager')}.\n"
                f"Data and logs are in {stack.directory}. Ctrl-C stops the stack.\n"
                "Alerts appear below, unless alertmanager.yml names a receiver of yours.",
                flush=True,
            )
            while True:
                time.sleep(1)
                stack.check()
    except KeyboardInterrupt:
        pass
    except StackError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
