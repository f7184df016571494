"""Listens on loopback for one run, and tells the run's children how to reach it."""

from __future__ import annotations

import base64
import secrets
import shutil
import socket
import socketserver
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from fullsend_otel._gate.gate import Gate
from fullsend_otel._gate.limiter import Limiter
from fullsend_otel._proxy.certificates import CertificateAuthority
from fullsend_otel._proxy.connection import Connection, Shared
from fullsend_otel._proxy.settings import RUN_USER, Address, ProxySettings
from fullsend_otel._proxy.sockets import Upstreams


class Proxy(socketserver.ThreadingTCPServer):
    """One run's proxy: its port, its certificates, and a thread for each connection."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, settings: ProxySettings) -> None:
        """Take a port and write the certificates. Raises `OSError` if that cannot be done."""
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.settings = settings
        self._authority = CertificateAuthority(settings.domains)
        self._login = f"{RUN_USER}:{secrets.token_hex(16)}"
        self._upstreams = Upstreams(settings.network)
        self._claude_upstreams: Upstreams | None = None
        if settings.claude_network:
            self._claude_upstreams = Upstreams(settings.claude_network)
        self._connections: set[socket.socket] = set()
        self._closed = False

        url = f"http://{self._login}@127.0.0.1:{self.server_address[1]}"
        self.env = {"HTTPS_PROXY": url, "HTTP_PROXY": url, "NO_PROXY": settings.no_proxy()}
        self.env |= {name.lower(): value for name, value in self.env.items()}
        self.env["NODE_USE_ENV_PROXY"] = "1"  # Node's own fetch ignores the others without it
        with ExitStack() as on_failure:
            on_failure.callback(self.server_close)
            # No private key is ever written to this folder.
            self.folder = Path(tempfile.mkdtemp(prefix="fullsend-otel-"))
            on_failure.callback(shutil.rmtree, self.folder, ignore_errors=True)
            self._write_certificates()
            on_failure.pop_all()

    def serve(self, gate: Gate, limiter: Callable[[], Limiter]) -> None:
        """Start to take connections, in a thread. `limiter` makes one for each request."""
        authorization = b"Basic " + base64.b64encode(self._login.encode())
        self._shared = Shared(
            settings=self.settings,
            authority=self._authority,
            authorization=authorization,
            gate=gate,
            limiter=limiter,
        )
        threading.Thread(target=self._accept, name="fullsend-proxy", daemon=True).start()

    @property
    def model_hosts(self) -> set[Address]:
        """The model hosts that the run has a key or an address for, or has used."""
        return self.settings.own_hosts | self._shared.used_hosts

    def close(self) -> None:
        """Close every connection, so that a process which outlives the run cannot spend unseen."""
        self._closed = True
        with suppress(OSError):
            socket.create_connection(self.socket.getsockname(), 1).close()  # ends `_accept`
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        shutil.rmtree(self.folder, ignore_errors=True)

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Serve one client's connection to its end. socketserver calls this in a new thread."""
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connections.add(request)
        try:
            if not self._closed:
                # The session gets a duplicate, as TLS takes over the socket that it is given.
                Connection(self._shared, self._choose_upstreams(), request.dup()).serve()
        finally:
            self._connections.discard(request)

    def shutdown_request(self, request: Any) -> None:
        """Close a connection, without the shutdown that socketserver would do first."""
        request.close()  # A shutdown would turn a reset into an empty reply.

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Warn that a connection was dropped after an unexpected exception."""
        # Only the type is told, as a traceback can quote a request.
        cause = type(sys.exception()).__name__
        self._shared.limiter().warn(f"the proxy dropped a connection after {cause}")

    def _write_certificates(self) -> None:
        """Write each CA bundle with this run's CA added, and point its variable at the file."""
        files: dict[str, Path] = {}
        for name, bundle in self.settings.network.bundles.items():
            if bundle not in files:
                files[bundle] = self.folder / f"{name.lower()}.pem"
                files[bundle].write_text(bundle + self._authority.certificate, "latin-1")
            self.env[name] = str(files[bundle])

    def _choose_upstreams(self) -> Upstreams:
        """Use Claude Code's network settings while a script has it running, and else the run's."""
        if self._claude_upstreams:
            import psutil

            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if process.name().removesuffix(".exe") == "claude":
                        return self._claude_upstreams
        return self._upstreams

    def _accept(self) -> None:
        with self:
            while not self._closed:
                self.handle_request()
