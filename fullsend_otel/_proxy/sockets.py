"""The proxy's sockets: reads and writes HTTP/1.1 on them, tunnels them, and connects to hosts."""

from __future__ import annotations

import math
import re
import selectors
import socket
import ssl
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

import h11

from fullsend_otel._proxy import open_files_lock
from fullsend_otel._proxy.settings import Address, Network

# --------------------------------------------------------------------------------------------------
# Prepares each socket, so that it is quick and takes nothing from the process's other work.

# select() takes no descriptor from this number on.
_SELECT_LIMIT = 1024
# The most that every macOS allows.
_MOST_OPEN_FILES = 10240


def prepared(sock: socket.socket) -> socket.socket:
    """Return the socket to use in place of a new one."""
    with suppress(OSError):  # macOS refuses this once the other end has gone.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if sys.platform != "win32":
        with suppress(OSError, ValueError):
            return _renumbered(sock)
    return sock


def _renumbered(sock: socket.socket) -> socket.socket:
    """Move a socket above the descriptors that the process needs, once half of those are taken.

    The soft limit on open files bounds only the number of a new descriptor. So it is raised just
    for the move, and neither the caller's own code nor a child has to live with a higher one.
    """
    import fcntl
    import resource

    with open_files_lock:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        lowest = min(soft, _SELECT_LIMIT)
        if not 0 < lowest // 2 <= sock.fileno():
            return sock
        most = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
        try:
            number = fcntl.fcntl(sock, fcntl.F_DUPFD_CLOEXEC, lowest)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    with sock:
        return socket.socket(sock.family, sock.type, sock.proto, number)


def _acknowledge(sock: socket.socket) -> None:
    """Acknowledge at once what has come, where the system has a way to.

    Behind a proxy, urllib3 holds a body back until its head is acknowledged, as many servers do.
    Linux would let that wait 40 ms, and forgets this option after each use.
    """
    if hasattr(socket, "TCP_QUICKACK"):
        with suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


# --------------------------------------------------------------------------------------------------
# Tells from a client's first bytes what it speaks.

TLS_HANDSHAKE = b"\x16"
_HEADER_BYTES = 5
# TLS's extension 16 lists the protocols on offer, each after its length.
_OFFERS_HTTP2 = re.compile(rb"\x00\x10\x00.\x00.[\x01-~]{0,40}\x02h2", re.DOTALL)


def peek_opening(sock: socket.socket) -> bytes:
    """Return a client's first few bytes, or its whole first TLS record, and leave them unread."""
    flags = socket.MSG_PEEK | socket.MSG_WAITALL
    header = sock.recv(_HEADER_BYTES, flags)
    if not header.startswith(TLS_HANDSHAKE):
        return header
    return sock.recv(_HEADER_BYTES + int.from_bytes(header[3:]), flags)


def speaks_only_http2(opening: bytes) -> bool:
    """Return whether a client starts with HTTP/2, or offers it in TLS without HTTP/1.1."""
    return opening == b"PRI *" or (
        b"http/1.1" not in opening and bool(_OFFERS_HTTP2.search(opening))
    )


# --------------------------------------------------------------------------------------------------
# One end of an HTTP/1.1 connection, and tunnels between two.

_CHUNK_BYTES = 2**18
_DRAIN_SECONDS = 5
_NOTHING_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_ENDED = (ConnectionError, ssl.SSLEOFError)
# The default selector would take a descriptor for each wait.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
Response = h11.Response | h11.InformationalResponse


class ClientGone(Exception):
    """The client hung up while we were waiting for, or passing on, its reply."""


class Peer:
    """A socket and its HTTP/1.1 parser. `role` is our own: `h11.CLIENT` or `h11.SERVER`."""

    def __init__(self, sock: socket.socket, role: Any) -> None:
        self.socket = sock
        self.http = h11.Connection(role, max_incomplete_event_size=_CHUNK_BYTES)

    def send(self, *events: h11.Event) -> None:
        """Send HTTP events, and block until all their bytes are written."""
        self.write(b"".join(self.http.send(event) or b"" for event in events))

    def write(self, data: bytes | memoryview) -> None:
        """Send bytes that the parser is not to know of, and block until all are written."""
        self.socket.settimeout(None)
        self.socket.sendall(data)

    def write_head(self, response: Response) -> None:
        """Send a reply's head as its host wrote it. The parser would change its framing."""
        status = b"HTTP/%b %d %b" % (response.http_version, response.status_code, response.reason)
        fields = (b"%b: %b" % pair for pair in response.headers.raw_items())
        self.write(b"\r\n".join([status, *fields, b"", b""]))

    def receive(self, client: Peer | None = None, seconds: float | None = None) -> Any:
        """Return the next HTTP event, or None if nothing has come within `seconds`.

        Raises `ClientGone` if `client` hangs up in the meantime.
        """
        while (event := self.http.next_event()) is h11.NEED_DATA:
            if self.read_available() is None and not self.wait(client, seconds):
                return None
        return event

    def body(self, client: Peer | None = None) -> Iterator[bytes]:
        """Yield a message's body as it comes. Raises `ClientGone` if a client hangs up."""
        try:
            while isinstance(event := self.receive(client), h11.Data):
                yield bytes(event.data)
        except (OSError, h11.ProtocolError):
            if self.http.our_role is h11.SERVER:
                raise ClientGone from None
            raise

    def read_available(self) -> bytes | None:
        """Give the parser the bytes that have come, without waiting, and return them.

        The result is None if nothing has come, and empty if the other end has closed.
        """
        self.socket.setblocking(False)
        try:
            data = self.socket.recv(_CHUNK_BYTES)
        except _NOTHING_YET:
            return None
        except _ENDED:
            data = b""
        self.http.receive_data(data)
        return data

    def read_into(self, buffer: bytearray, client: Peer) -> int:
        """Wait for bytes that the parser is not to see, and return their number, or 0 at the end.

        Raises `ClientGone` if `client` hangs up in the meantime.
        """
        while True:
            try:
                self.socket.setblocking(False)
                return self.socket.recv_into(buffer)
            except _NOTHING_YET:
                self.wait(client, None)
            except _ENDED:
                return 0

    def require_present(self) -> None:
        """Raise `ClientGone` if the other end has closed the connection."""
        if self.read_available() == b"":
            raise ClientGone

    @property
    def was_reset(self) -> bool:
        """Whether the other end has reset the connection. TLS may report that as a plain end."""
        try:
            self.socket.getpeername()
        except OSError:
            return True
        return False

    def start_next(self) -> bool:
        """Make the connection ready for another request, and return whether it can carry one."""
        if self.http.our_state is h11.DONE and self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return self.http.our_state is h11.IDLE and self.http.their_state is h11.IDLE

    def restart(self, unread: bytes) -> None:
        """Start a new parser at these bytes, after a reply that the old one has not seen."""
        self.http = h11.Connection(self.http.our_role, max_incomplete_event_size=_CHUNK_BYTES)
        if unread:
            self.http.receive_data(unread)

    def wait(self, client: Peer | None, seconds: float | None) -> bool:
        """Wait for bytes from this peer or from `client`, and return whether any came in time."""
        _acknowledge(self.socket)
        with _Selector() as selector:
            for peer in filter(None, (self, client)):
                selector.register(peer.socket, selectors.EVENT_READ)
            ready = selector.select(seconds)
        if client and any(key.fileobj is client.socket for key, _ in ready):
            client.require_present()
        return bool(ready)


def reset_on_close(sock: socket.socket) -> None:
    """Make closing a socket send a TCP reset, in place of an orderly end."""
    with suppress(OSError):
        if sys.platform == "linux":  # The reset would drop what the other end has yet to take.
            import fcntl
            import termios

            deadline = time.monotonic() + _DRAIN_SECONDS
            while any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4))):
                sock.getpeername()  # This raises if the other end has gone too.
                if time.monotonic() > deadline:
                    return
                time.sleep(0.01)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def tunnel(one: socket.socket, other: socket.socket) -> None:
    """Copy bytes both ways until both ends have closed."""

    def copy(source: socket.socket, target: socket.socket) -> None:
        how = socket.SHUT_WR
        try:
            while data := source.recv(_CHUNK_BYTES):
                _acknowledge(source)
                target.sendall(data)
        except OSError:
            reset_on_close(target)
            how = socket.SHUT_RD  # This only ends the other copy.
        with suppress(OSError):
            target.shutdown(how)

    one.settimeout(None)
    other.settimeout(None)
    back = threading.Thread(target=copy, args=(other, one), name="fullsend-proxy", daemon=True)
    back.start()
    copy(one, other)
    back.join()


# --------------------------------------------------------------------------------------------------
# Relays a reply that is not read, byte for byte. A parser would slow a download down.

# The buffer starts small, and grows while the host fills it.
_LEAST_BUFFER_BYTES, _MOST_BUFFER_BYTES = 2**15, 2**20
_CHUNK_SIZE = re.compile(rb"[0-9a-fA-F]{1,16}")


class _BodyEnd:
    """Finds where the body of a reply ends, and looks at no more of it than the chunks' sizes."""

    def __init__(self, method: bytes, response: Response) -> None:
        headers = dict(response.headers)
        is_empty = method == b"HEAD" or response.status_code in (204, 304)
        self._has_lines = b"transfer-encoding" in headers and not is_empty
        self._in_trailers = False
        self._line = b""
        # How many bytes are sure to come before the next line or the end.
        self._ahead: float = 0
        if not (is_empty or self._has_lines):
            length = headers.get(b"content-length")
            self._ahead = int(length) if length else math.inf

    @property
    def is_reached(self) -> bool:
        return not (self._ahead or self._has_lines)

    def take(self, data: bytes | bytearray, size: int) -> int:
        """Take in the first `size` of these bytes, and return how many belong to the body."""
        position = 0
        while self._has_lines and position + self._ahead < size:
            position += int(self._ahead)
            end = data.find(b"\n", position, size) + 1 or size
            self._take_line(data[position:end])
            position = end
        skipped = int(min(self._ahead, size - position))
        self._ahead -= skipped
        return position + skipped

    def _take_line(self, part: bytes | bytearray) -> None:
        line = self._line + part
        self._line, self._ahead = b"", 0
        if len(line) > _CHUNK_BYTES:
            raise h11.RemoteProtocolError("a line is too long")
        if not line.endswith(b"\n"):
            self._line = line
        elif self._in_trailers:
            self._has_lines = bool(line.strip())
        elif not (digits := _CHUNK_SIZE.match(line)):
            raise h11.RemoteProtocolError("a chunk has no size")
        elif size := int(digits[0], 16):
            self._ahead = size + len(b"\r\n")
        else:
            self._in_trailers = True


def relay_reply(method: bytes, response: Response, host: Peer, client: Peer) -> None:
    """Relay a reply whose head has been read, and keep both connections if they can be used again.

    Raises `ClientGone` if the client hangs up.
    """
    client.write_head(response)
    end = _BodyEnd(method, response)
    buffer = bytearray(host.http.trailing_data[0])
    size = len(buffer)
    while True:
        length = end.take(buffer, size)
        client.write(memoryview(buffer)[:length])
        if end.is_reached:
            break
        if size == len(buffer) < _MOST_BUFFER_BYTES:
            buffer = bytearray(min(max(2 * size, _LEAST_BUFFER_BYTES), _MOST_BUFFER_BYTES))
        if not (size := host.read_into(buffer, client)):
            if host.was_reset:
                reset_on_close(client.socket)
            return
    if host.http.our_state is h11.DONE and client.http.their_state is h11.DONE:
        client.restart(client.http.trailing_data[0])
        if length == size:  # A host that has sent more than its reply is not asked again.
            host.restart(b"")


# --------------------------------------------------------------------------------------------------
# Connects to the hosts that the agent asks for, through the user's own proxy if there is one.

_CONNECT_SECONDS = 30


class TunnelRefused(OSError):
    """The user's own proxy would not open a tunnel."""

    def __init__(self, response: Response) -> None:
        super().__init__(0, f"the proxy in your settings answered {response.status_code}")
        self.response = response


class Upstreams:
    """Opens connections to hosts, with the proxies and certificates of one `Network`."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._trusted: dict[Address, bool] = {}

    def tunnel_to(self, address: Address) -> tuple[socket.socket, bytes]:
        """Return a TCP connection to a host, and any bytes that have come over it already."""
        if not (proxy := self.network.user_proxy("https", address)):
            return _connect(address), b""
        peer = Peer(_connect_to_proxy(proxy.address), h11.CLIENT)
        try:
            headers = [("Host", str(address)), *proxy.headers]
            request = h11.Request(method="CONNECT", target=str(address), headers=headers)
            peer.send(request, h11.EndOfMessage())
            while (response := peer.receive()).status_code < 200:
                pass
            if response.status_code >= 300:
                raise TunnelRefused(response)
        except BaseException:
            peer.socket.close()
            raise
        return peer.socket, peer.http.trailing_data[0]

    def open(self, scheme: str, address: Address) -> Peer:
        """Open an HTTP connection to a host, with TLS unless `scheme` is "http"."""
        if scheme == "http":
            proxy = self.network.user_proxy(scheme, address)
            sock = _connect_to_proxy(proxy.address) if proxy else _connect(address)
            return Peer(sock, h11.CLIENT)
        plain = self.tunnel_to(address)[0]
        plain.settimeout(_CONNECT_SECONDS)
        return Peer(self._tls.wrap_socket(plain, server_hostname=address.host), h11.CLIENT)

    def trusts(self, address: Address) -> bool:
        """Return whether nothing is known against a host's certificate, connecting once to see."""
        if address not in self._trusted:
            try:
                self.open("https", address).socket.close()
                self._trusted[address] = True
            except ssl.SSLCertVerificationError:
                self._trusted[address] = False
            except (OSError, h11.ProtocolError):
                return True  # The client's own request will find the fault.
        return self._trusted[address]

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """The TLS context for hosts, which trusts what any of the agent's own clients would."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # OpenSSL 3 would answer an end with no goodbye with an alert, which brings a reset.
        context.options |= getattr(ssl, "OP_IGNORE_UNEXPECTED_EOF", 0)
        context.load_verify_locations(cadata=self.network.trust.roots)
        if certificate := self.network.client_certificate:
            network = self.network
            with suppress(OSError):  # Only a host that wants one then fails.
                context.load_cert_chain(
                    certificate, network.client_key, network.client_key_password
                )
        return context


def _connect_to_proxy(address: Address) -> socket.socket:
    try:
        return _connect(address)
    except OSError as error:
        raise OSError(0, f"the proxy in your settings, {address}: {error.strerror}") from None


def _connect(address: Address) -> socket.socket:
    """Connect to the first of a host's addresses that answers. An error has a `strerror`."""
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except UnicodeError:
        found = []
    failure = OSError(0, "its name is not valid")
    for family, kind, protocol, _, target in found:
        try:
            with ExitStack() as on_failure:
                sock = on_failure.enter_context(prepared(socket.socket(family, kind, protocol)))
                sock.settimeout(_CONNECT_SECONDS)
                sock.connect(target)
                on_failure.pop_all()
                return sock
        except OSError as error:
            failure = error if error.strerror else OSError(0, "Connection timed out")
    raise failure
