"""Reads and sets one value in a JSON document, leaving every other byte as it is."""

from __future__ import annotations

import re
from collections.abc import Sequence

import msgspec

from fullsend_otel._sources.fields import table

_UP_TO_VALUE = re.compile(rb'\s*[{,]\s*"(?:[^"\\]|\\.)*"\s*:\s*')
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def value_at(value: object, path: Sequence[str]) -> object:
    for key in path:
        value = table(value).get(key)
    return value


def with_value(document: bytes, path: Sequence[str], value: object) -> bytes:
    """Raises `ValueError` if the document repeats a key, as it then has two readings."""
    if not path:
        return msgspec.json.encode(value)
    document = document if document.lstrip().startswith(b"{") else b"{}"
    members, end = _MEMBERS.decode(document), 0
    found = None
    for key, raw in members.items():
        match = _UP_TO_VALUE.match(document, end)
        if not (match and document.startswith(bytes(raw), match.end())):
            raise ValueError("a key is repeated")
        end = match.end() + len(raw)
        found = (match.end(), end) if key == path[0] else found
    if members and document[end:].strip() != b"}":
        raise ValueError("a key is repeated")
    start, end = found or (document.rindex(b"}"),) * 2
    name = b"" if found else b"," * bool(members) + msgspec.json.encode(path[0]) + b":"
    return (
        document[:start] + name + with_value(document[start:end], path[1:], value) + document[end:]
    )
