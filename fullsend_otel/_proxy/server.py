"""Listens on loopback for one run, and tells the run's children how to reach it."""

from __future__ import annotations

import base64
import os
import secrets
import shutil
import socket
import socketserver
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fullsend_otel._log import log
from fullsend_otel._proxy.certificates import CertificateAuthority
from fullsend_otel._proxy.settings import RUN_USER, Address, ProxySettings

if TYPE_CHECKING:
    from fullsend_otel._gate.gate import Gate
    from fullsend_otel._gate.protocol import Limiter
    from fullsend_otel._proxy.connection import Connections

    # Returns the run's gate, and what makes a limiter for each request.
    OpenGate = Callable[[], tuple[Gate, Callable[[], Limiter]]]

# The agent's helpers, such as its MCP servers, take a moment to exit after it.
_EXIT_SECONDS = 0.5
# By this time the agent has been launched.
_LAUNCH_SECONDS = 0.05


class Proxy(socketserver.ThreadingTCPServer):
    """One run's proxy: its port, its certificates, and a thread for each connection."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, settings: ProxySettings) -> None:
        """Take a port and write the certificates. Raises `OSError` if that cannot be done."""
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.settings = settings
        self._authority = CertificateAuthority(settings.domains)
        self._login = f"{RUN_USER}:{secrets.token_hex(16)}"
        self._connections: Connections | None = None
        self._closed = False
        self._earlier_processes = _processes()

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

    def serve(self, open_gate: OpenGate, load_now: bool) -> None:
        """Start to take connections, in a thread.

        Unless `load_now`, the code that serves them is imported while the agent starts up. That is
        safe only in a process that does not fork, as a child would inherit the import's lock.
        """
        self._open_gate = open_gate
        if load_now:
            self._load()
        else:
            self.timeout = _LAUNCH_SECONDS
        threading.Thread(target=self._accept, name="fullsend-proxy", daemon=True).start()

    @property
    def model_hosts(self) -> set[Address]:
        """The model hosts that the run has a key or an address for, or has used."""
        used = self._connections.used_hosts if self._connections else set()
        return self.settings.own_hosts | used

    def variables(self, for_known_agent: bool) -> dict[str, str]:
        """Return a program's variables. A known agent gets none that outranks a tool's setting."""
        left_out = self.settings.network.trust.outranking if for_known_agent else ()
        return {name: value for name, value in self.env.items() if name not in left_out}

    def close(self) -> None:
        """Close every connection, so that a process which outlives the run cannot spend unseen."""
        self._closed = True
        with suppress(OSError), socket.socket() as client:
            client.settimeout(1)
            client.connect(self.socket.getsockname())  # This ends `_accept`.
        if self._connections:
            self._connections.close()
        if not (survivors := self._survivors()):
            shutil.rmtree(self.folder, ignore_errors=True)
            return
        log.warning(
            f"still running after the run: {', '.join(survivors[:5])}. The proxy in their "
            "variables has ended, so what they send through it fails; start them again outside "
            f"the run. Their certificate files stay in {self.folder}"
        )
        with suppress(OSError):
            for path in self.folder.iterdir():
                if path.suffix != ".pem":
                    path.unlink()

    def handle_timeout(self) -> None:
        """Get ready for the first connection. socketserver calls this if none came in time."""
        self._load()

    def get_request(self) -> tuple[socket.socket, Any]:
        """Accept a connection. socketserver tries again after an `OSError`."""
        if self._closed:
            raise ConnectionAbortedError
        return self._load().accept(self.socket)

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Serve one client's connection to its end. socketserver calls this in a new thread."""
        if not self._closed:
            self._load().serve(request)

    def shutdown_request(self, request: Any) -> None:
        """Close a connection, without the shutdown that socketserver would do first."""
        request.close()  # A shutdown would turn a reset into an empty reply.

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Warn that a connection was dropped after an unexpected exception."""
        # Only the type is told, as a traceback can quote a request.
        cause = type(sys.exception()).__name__
        self._load().limiter().warn(f"the proxy dropped a connection after {cause}")

    def _load(self) -> Connections:
        """Return what serves the connections, made on first use."""
        if not self._connections:
            from fullsend_otel._proxy.connection import Connections

            authorization = b"Basic " + base64.b64encode(self._login.encode())
            gate, limiter = self._open_gate()
            self._connections = Connections(
                self.settings, self._authority, authorization, gate, limiter
            )
            self.timeout = None
        return self._connections

    def _write_certificates(self) -> None:
        """Write each CA bundle with this run's CA added, and point its variable at the file."""
        trust = self.settings.network.trust
        files = {trust.roots: self.folder / "roots.pem"}
        for name, bundle in trust.bundles.items():
            file = files.setdefault(bundle, self.folder / f"bundle-{len(files)}.pem")
            self.env[name] = str(file)
        for bundle, file in files.items():
            file.write_text(bundle + self._authority.certificate, "latin-1")
        self.env |= self.settings.tool_variables(files[trust.roots])

    def _survivors(self) -> list[str]:
        """Name the processes that still have this proxy in their environment, after a moment."""
        if self._earlier_processes and _processes() <= self._earlier_processes:
            return []  # Only a process that started after the proxy can have its variables.

        import psutil

        def uses_us(process: psutil.Process) -> bool:
            with suppress(psutil.Error, OSError):
                return any(self._login in value for value in process.environ().values())
            return False

        found = list(filter(uses_us, psutil.process_iter()))
        deadline = time.monotonic() + _EXIT_SECONDS
        while found and time.monotonic() < deadline:
            time.sleep(0.02)
            # Every process is looked at again, as a daemon may be forking.
            found = list(filter(uses_us, psutil.process_iter()))
        names = []
        for process in found:
            with suppress(psutil.Error):
                names.append(f"{process.name()} (pid {process.pid})")
        return names

    def _accept(self) -> None:
        with self:
            while not self._closed:
                self.handle_request()


def _processes() -> set[tuple[str, int]]:
    """Return the id and /proc inode of each process, or nothing on a system without /proc.

    The inode tells a new process from an old one that had the same id.
    """
    with suppress(OSError), os.scandir("/proc") as entries:
        return {(entry.name, entry.inode()) for entry in entries if entry.name.isdecimal()}
    return set()
