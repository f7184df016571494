"""Decodes a copy of a compressed body."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

# The encodings that have one meaning. Servers mean either of two formats by "deflate".
UNAMBIGUOUS = ("", "identity", "gzip", "br", "zstd")


def decoder(content_encoding: str, max_bytes: int) -> Callable[[bytes], bytes]:
    """Return a function that decodes a body's chunks, given in turn.

    That function raises `ValueError` if it cannot read a chunk, or if one decodes to more than
    `max_bytes`.
    """
    name = content_encoding.strip().lower()
    if name in ("", "identity"):
        return bytes
    decompress = _decompressor(name)

    def decode(chunk: bytes) -> bytes:
        if decompress is None:
            raise ValueError("its compression is not known")
        try:
            plain = decompress(chunk, max_bytes + 1)
        except Exception as error:  # each library has errors of its own
            raise ValueError("its compression is damaged") from error
        if len(plain) > max_bytes:
            raise ValueError(f"it is over {max_bytes >> 20} MiB")
        return plain

    return decode


def _decompressor(name: str) -> Callable[[bytes, int], bytes] | None:
    """Return a function of a chunk and the most bytes to give, or None for an unknown encoding."""
    if name == "br":
        import brotli

        stream = brotli.Decompressor()
        return lambda chunk, most: stream.process(chunk, output_buffer_limit=most)
    if name == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        return _frame_by_frame(zstd.ZstdDecompressor)
    if name in ("gzip", "deflate"):
        # With 32 added, zlib takes either header.
        return _frame_by_frame(partial(zlib.decompressobj, zlib.MAX_WBITS + 32))
    return None


def _frame_by_frame(start: Callable[[], Any]) -> Callable[[bytes, int], bytes]:
    """Return a function that decompresses a stream, with a new decompressor for each frame.

    A stream may be a series of whole frames, and a decompressor reads only one.
    """
    frame = start()

    def decompress(chunk: bytes, most: int) -> bytes:
        nonlocal frame
        plain = bytearray()
        while chunk and len(plain) < most:
            if frame.eof:
                frame = start()
            plain += frame.decompress(chunk, most - len(plain))
            chunk = frame.unused_data if frame.eof else b""
        return bytes(plain)

    return decompress
