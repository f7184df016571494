"""Decodes a copy of a compressed body."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

# Servers mean either of two formats by "deflate".
UNAMBIGUOUS = ("", "identity", "gzip", "br", "zstd")


def decoder(content_encoding: str, max_bytes: int) -> Callable[[bytes], bytes]:
    """The result takes the body's chunks in turn. It raises `ValueError` if it cannot read one."""
    name = content_encoding.strip().lower()
    if name in ("", "identity"):
        return bytes
    decompress = _decompressor(name)

    def decode(chunk: bytes) -> bytes:
        try:
            if decompress and len(plain := decompress(chunk, max_bytes + 1)) <= max_bytes:
                return plain
        except Exception as error:  # each library has errors of its own
            raise ValueError("its compression is damaged") from error
        raise ValueError(
            f"it is over {max_bytes >> 20} MiB" if decompress else "its compression is not known"
        )

    return decode


def _decompressor(name: str) -> Callable[[bytes, int], bytes] | None:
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
    # With 32 added, zlib takes either header.
    either = partial(zlib.decompressobj, zlib.MAX_WBITS + 32)
    return _frame_by_frame(either) if name in ("gzip", "deflate") else None


def _frame_by_frame(start: Callable[[], Any]) -> Callable[[bytes, int], bytes]:
    """A stream may be a series of whole frames, and a decompressor reads only one."""
    frame = start()

    def decompress(chunk: bytes, most: int) -> bytes:
        nonlocal frame
        plain = bytearray()
        while chunk and len(plain) < most:
            frame = start() if frame.eof else frame
            plain += frame.decompress(chunk, most - len(plain))
            chunk = frame.unused_data if frame.eof else b""
        return bytes(plain)

    return decompress
