"""One end of an HTTP/1.1 connection, and tunnels between two."""

from __future__ import annotations

import selectors
import socket
import ssl
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import h11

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
