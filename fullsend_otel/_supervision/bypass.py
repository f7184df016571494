"""Notices a process of the agent's that connects straight to a model host, past the proxy."""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from fullsend_otel._core.errors import ProxyError
from fullsend_otel._core.stop import Scope, Stop
from fullsend_otel._proxy.settings import Address, UserProxy, split_entry, user_proxy
from fullsend_otel._run.live import LiveRun
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._sources import RUNTIMES
from fullsend_otel._supervision.tree import ProcessTree

if TYPE_CHECKING:
    import psutil

# The pause between two checks grows with their cost, so that they keep to this share of a core.
_SHARE_OF_A_CORE = 0.004
_LEAST_PAUSE_SECONDS = 0.4
_MOST_PAUSE_SECONDS = 1.6
_LOOK_UP_SECONDS = 30
# For a host that was named with no port.
_USUAL_PORTS = (80, 443)
# By the kernel's name for a socket's protocol: psutil's name for the connections to list.
_KINDS = {b"TCP": "tcp4", b"TCPv6": "tcp6", b"": "tcp"}
_ADVICE = (
    "have {} use the proxy in $HTTPS_PROXY (Node needs version 24, aiohttp trust_env=True, and "
    "Java its own settings), or give --no-proxy to count only what the agent prints"
)


class BypassWatch:
    """Watches the connections of one iteration's processes, in a thread, until it is closed."""

    def __init__(self, run: LiveRun, iteration: LiveIteration, tree: ProcessTree) -> None:
        proxy = run.proxy
        assert proxy
        self._run = run
        self._iteration = iteration
        self._tree = tree
        self._proxy = proxy
        self._closed = threading.Event()
        # The sockets whose other end is known.
        self._examined: set[str] = set()
        # By host: when it is to be looked up again, and every address that it has had.
        self._addresses: dict[str, tuple[float, set[str]]] = {}
        threading.Thread(target=self._watch, name="fullsend-bypass", daemon=True).start()

    def close(self) -> None:
        """Tell the thread to stop watching, without waiting for it."""
        self._closed.set()

    def _watch(self) -> None:
        pause = _LEAST_PAUSE_SECONDS / 2
        while not self._closed.wait(pause):
            started = time.thread_time()
            if found := next(self._bypasses(), None):
                program, host = found
                self._report(program, host)
                return
            pause = (time.thread_time() - started) / _SHARE_OF_A_CORE
            pause = min(max(pause, _LEAST_PAUSE_SECONDS), _MOST_PAUSE_SECONDS)

    def _bypasses(self) -> Iterator[tuple[str, Address]]:
        """Yield the process's name and the host for each connection that goes past the proxy."""
        import psutil

        examined = self._examined
        self._examined = set()
        for process in self._tree.follow():
            with suppress(psutil.Error, OSError):
                for remote in self._new_connections(process, examined):
                    host = self._host_reached(remote, process)
                    if host and process.pid not in self._run.metering_pids:
                        yield process.name(), host

    def _new_connections(self, process: psutil.Process, examined: set[str]) -> list[Address]:
        """Return the remote addresses of a process's connections, some perhaps seen before."""
        kinds = {"tcp"}
        sockets: dict[int, str] = {}
        if hasattr(os, "getxattr"):
            # Linux takes milliseconds to list connections, so it is asked only about new sockets.
            sockets = _sockets_of(process.pid)
            self._examined |= examined.intersection(sockets.values())
            new = (fd for fd, name in sockets.items() if name not in examined)
            protocols = {fd: _protocol(process.pid, fd) for fd in new}
            self._examined |= {sockets[fd] for fd, each in protocols.items() if each not in _KINDS}
            kinds = {_KINDS[each] for each in protocols.values() if each in _KINDS}
        connections = [each for kind in kinds for each in process.net_connections(kind)]
        self._examined |= {sockets.get(each.fd, "") for each in connections}
        return [
            Address(each.raddr.ip.removeprefix("::ffff:"), each.raddr.port)
            for each in connections
            if each.raddr
        ]

    def _host_reached(self, remote: Address, process: psutil.Process) -> Address | None:
        """Return the model host, or the agent's other proxy, that a connection is to, if any."""
        for host in self._proxy.model_hosts | self._other_proxies(process):
            ports = (host.port,) if host.port else _USUAL_PORTS
            if remote.port in ports and remote.host in self._addresses_of(host.host):
                return None if self._is_shared(remote) else Address(host.host, remote.port)
        return None

    def _other_proxies(self, process: psutil.Process) -> set[Address]:
        """Return the proxies, ours aside, that a script or its settings give a known agent."""
        name = process.name().removesuffix(".exe")
        if name not in RUNTIMES:
            return set()
        proxies: list[UserProxy | None] = []
        if name == "claude" and (network := self._proxy.settings.claude_network):
            proxies += network.proxies.values()
        with suppress(ProxyError):
            env = process.environ()
            proxies += [user_proxy(scheme, env) for scheme in ("http", "https")]
        return {proxy.address for proxy in proxies if proxy and not proxy.is_ours}

    def _is_shared(self, remote: Address) -> bool:
        """Return whether a host that NO_PROXY lets clients reach directly has this address too."""
        entries = self._proxy.env["NO_PROXY"].split(",")
        names = {split_entry(entry)[0] for entry in entries if "/" not in entry} - {""}
        others = (name for name in names if not Address(name, 0).is_loopback)
        return any(remote.host in self._addresses_of(name) for name in others)

    def _addresses_of(self, host: str) -> set[str]:
        """Return every IP address that a host has been seen to have, looking it up when due."""
        due_at, addresses = self._addresses.get(host, (0.0, set()))
        if time.monotonic() >= due_at:
            with suppress(OSError, UnicodeError):
                found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
                addresses |= {str(each[4][0]) for each in found}
            self._addresses[host] = time.monotonic() + _LOOK_UP_SECONDS, addresses
        return addresses

    def _report(self, program: str, host: Address) -> None:
        """Mark the cost as a lower bound, and stop the agent if a limit on spend must hold."""
        run = self._run
        advice = _ADVICE.format(program)
        cause = f"{program} connected straight to {host}, past the proxy"
        run.note_uncounted(self._iteration, f"{cause}; {advice}")
        if limit := run.remaining().spend_limit:
            detail = f"{limit} cannot hold, as {cause}"
            run.stop(Stop(limit, detail, advice, scope=Scope.AGENT), self._iteration)


def _sockets_of(pid: int) -> dict[int, str]:
    """Return the kernel's name for each socket of a process, by its descriptor."""
    sockets = {}
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError):
            if (name := os.readlink(f"/proc/{pid}/fd/{fd}")).startswith("socket:"):
                sockets[int(fd)] = name
    return sockets


def _protocol(pid: int, fd: int) -> bytes:
    """Return the kernel's name for a socket's protocol, or nothing if it does not say."""
    with suppress(OSError):
        return os.getxattr(f"/proc/{pid}/fd/{fd}", "system.sockprotoname").rstrip(b"\0")
    return b""
