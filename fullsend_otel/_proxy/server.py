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
from contextlib import suppress
from pathlib import Path
from typing import Any

from fullsend_otel._gate.exchange import Exchange
from fullsend_otel._gate.steps import Answer
from fullsend_otel._proxy.authority import Authority
from fullsend_otel._proxy.session import Session, Shared
from fullsend_otel._proxy.settings import ProxySettings
from fullsend_otel._proxy.upstream import Upstreams


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(
        self,
        settings: ProxySettings,
        open_exchange: Callable[[str, dict[str, str], bytes], Exchange | Answer | None],
        admit_unread: Callable[[str], bool],
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        login, authority = f"fullsend:{secrets.token_hex(16)}", Authority(settings.domains)
        authorization = b"Basic " + base64.b64encode(login.encode())
        self._shared = Shared(
            settings,
            authority,
            Upstreams(settings),
            authorization,
            open_exchange,
            admit_unread,
            warn,
        )
        self._connections: set[socket.socket] = set()
        self._closed = False

        url = f"http://{login}@127.0.0.1:{self.server_address[1]}"
        self.env = {"HTTPS_PROXY": url, "HTTP_PROXY": url, "NO_PROXY": settings.no_proxy()}
        self.env |= {name.lower(): value for name, value in self.env.items()}
        self.env["NODE_USE_ENV_PROXY"] = "1"  # Node's own fetch ignores the others without it
        # Only public certificates go here.
        self._folder = Path(tempfile.mkdtemp(prefix="fullsend-otel-"))
        files: dict[str, Path] = {}
        for name, bundle in settings.bundles.items():
            if bundle not in files:
                files[bundle] = self._folder / f"{name.lower()}.pem"
                files[bundle].write_text(bundle + authority.certificate, "latin-1")
            self.env[name] = str(files[bundle])
        threading.Thread(target=self._accept, name="fullsend-proxy", daemon=True).start()

    def close(self) -> None:
        """A process that outlives the run loses its connections, and cannot spend unmetered."""
        self._closed = True
        with suppress(OSError):
            socket.create_connection(self.socket.getsockname(), 1).close()  # ends `_accept`
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        shutil.rmtree(self._folder, ignore_errors=True)

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connections.add(request)
        try:
            if not self._closed:
                Session(self._shared, request.dup()).serve()  # TLS takes its socket over
        finally:
            self._connections.discard(request)

    def shutdown_request(self, request: Any) -> None:
        request.close()  # A shutdown would turn a reset into an empty reply.

    def handle_error(self, request: Any, client_address: Any) -> None:
        # Not the traceback, which can quote a request.
        self._shared.warn(f"the proxy dropped a connection after {type(sys.exception()).__name__}")

    def _accept(self) -> None:
        with self:
            while not self._closed:
                self.handle_request()
