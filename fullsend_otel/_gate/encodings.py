"""Decodes a copy of a compressed body."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable

KNOWN = ("", "identity", "gzip", "deflate", "br", "zstd")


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
        return zstd.ZstdDecompressor().decompress
    # With 32 added, zlib takes either header.
    return (
        zlib.decompressobj(zlib.MAX_WBITS + 32).decompress if name in ("gzip", "deflate") else None
    )
