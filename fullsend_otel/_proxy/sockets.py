"""The proxy's sockets: reads and writes HTTP/1.1 on them, tunnels them, and connects to hosts."""

from __future__ import annotations

import re
import selectors
import socket
import ssl
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import h11

from fullsend_otel._proxy.settings import Address, Network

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


class ClientGone(Exception):
    """The client hung up while we were waiting for, or passing on, its reply."""


class Peer:
    """A socket and its HTTP/1.1 parser. `role` is our own: `h11.CLIENT` or `h11.SERVER`."""

    def __init__(self, sock: socket.socket, role: Any) -> None:
        self.socket = sock
        self.http = h11.Connection(role)

    def send(self, *events: h11.Event) -> None:
        """Send HTTP events, and block until all their bytes are written."""
        self.socket.settimeout(None)
        self.socket.sendall(b"".join(self.http.send(event) or b"" for event in events))

    def receive(self, client: Peer | None = None, seconds: float | None = None) -> Any:
        """Return the next HTTP event, or None if nothing has come within `seconds`.

        Raises `ClientGone` if `client` hangs up in the meantime.
        """
        while (event := self.http.next_event()) is h11.NEED_DATA:
            if self.read_available() is None and not self._wait(client, seconds):
                return None
        return event

    def body(self, client: Peer | None = None) -> Iterator[bytes]:
        """Yield a message's body as it comes. Raises `ClientGone` if `client` hangs up."""
        while isinstance(event := self.receive(client), h11.Data):
            yield bytes(event.data)

    def whole_body(self, max_bytes: int) -> bytes | None:
        """Return a message's whole body, or None as soon as it is longer than `max_bytes`."""
        chunks = []
        while isinstance(event := self.receive(), h11.Data):
            chunks.append(event.data)
            max_bytes -= len(event.data)
            if max_bytes < 0:
                return None
        return b"".join(chunks)

    def read_available(self) -> bytes | None:
        """Give the parser the bytes that have come, without waiting, and return them.

        The result is None if nothing has come, and empty if the other end has closed.
        """
        self.socket.setblocking(False)
        try:
            data = self.socket.recv(_CHUNK_BYTES)
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return None
        except (ConnectionError, ssl.SSLEOFError):
            data = b""
        self.http.receive_data(data)
        return data

    def require_present(self) -> None:
        """Raise `ClientGone` if the other end has closed the connection."""
        if self.read_available() == b"":
            raise ClientGone

    def reset_on_close(self) -> None:
        """Make closing the socket send a TCP reset, in place of an orderly end."""
        with suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def start_next(self) -> bool:
        """Make the connection ready for another request, and return whether it can carry one."""
        reusable = self.http.our_state is h11.DONE and self.http.their_state is h11.DONE
        if reusable:
            self.http.start_next_cycle()
        return reusable

    def _wait(self, client: Peer | None, seconds: float | None) -> bool:
        """Wait for bytes from this peer or from `client`, and return whether any came in time."""
        with selectors.DefaultSelector() as selector:
            for peer in filter(None, (self, client)):
                selector.register(peer.socket, selectors.EVENT_READ)
            ready = selector.select(seconds)
        if client:
            client.require_present()
        return bool(ready)


def tunnel(one: socket.socket, other: socket.socket) -> None:
    """Copy bytes both ways until both ends have closed."""

    def copy(source: socket.socket, target: socket.socket) -> None:
        how = socket.SHUT_RDWR
        with suppress(OSError):
            while data := source.recv(_CHUNK_BYTES):
                target.sendall(data)
            how = socket.SHUT_WR
        with suppress(OSError):
            target.shutdown(how)

    one.settimeout(None)
    other.settimeout(None)
    back = threading.Thread(target=copy, args=(other, one), name="fullsend-proxy", daemon=True)
    back.start()
    copy(one, other)
    back.join()


# --------------------------------------------------------------------------------------------------
# Connects to the hosts that the agent asks for, through the user's own proxy if there is one.

_CONNECT_SECONDS = 30


class Upstreams:
    """Opens connections to hosts, with the proxies and certificates of one `Network`."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._trusted: dict[Address, bool] = {}

    def tunnel_to(self, address: Address) -> tuple[socket.socket, bytes]:
        """Return a TCP connection to a host, and any bytes that have come over it already."""
        if not (proxy := self.network.user_proxy("https", address)):
            return _connect(address), b""
        peer = Peer(_connect(proxy.address), h11.CLIENT)
        try:
            headers = [("Host", str(address)), *proxy.headers]
            request = h11.Request(method="CONNECT", target=str(address), headers=headers)
            peer.send(request, h11.EndOfMessage())
            if (status := peer.receive().status_code) != 200:
                raise OSError(0, f"the user's own proxy answered {status}")
        except BaseException:
            peer.socket.close()
            raise
        return peer.socket, peer.http.trailing_data[0]

    def open(self, scheme: str, address: Address) -> Peer:
        """Open an HTTP connection to a host, with TLS unless `scheme` is "http"."""
        if scheme == "http":
            proxy = self.network.user_proxy(scheme, address)
            return Peer(_connect(proxy.address if proxy else address), h11.CLIENT)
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
        for bundle in filter(None, set(self.network.bundles.values())):
            context.load_verify_locations(cadata=bundle)
        if folder := ssl.get_default_verify_paths().capath:
            context.load_verify_locations(capath=folder)
        if certificate := self.network.client_certificate:
            network = self.network
            with suppress(OSError):  # Only a host that wants one then fails.
                context.load_cert_chain(
                    certificate, network.client_key, network.client_key_password
                )
        return context


def _connect(address: Address) -> socket.socket:
    connection = socket.create_connection(address, _CONNECT_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
