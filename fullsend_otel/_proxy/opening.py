"""Tells from a client's first bytes what it speaks."""

from __future__ import annotations

import re
import socket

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
