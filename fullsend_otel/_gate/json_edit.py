"""Sets values in a JSON document, leaving every other byte as it is."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping

from fullsend_otel._core.fields import LENIENT, KeyPath

_SPACE = re.compile(r"[\s,:]*", re.ASCII)


def with_values(document: bytes, values: Mapping[KeyPath, object]) -> bytes:
    """Return the document with each value set at its path.

    `document` must be a valid object. A key that it repeats is set in each place. An index past the
    end of a list adds to it.
    """
    start = document.index(b"{")  # after any BOM
    # In Latin-1 each byte is one character, and comes back as it was.
    return document[:start] + _edited(document[start:].decode("latin-1"), values).encode("latin-1")


def _edited(text: str, values: Mapping[KeyPath, object]) -> str:
    """Return the text of one JSON value, with `values` set at their paths within it."""
    if () in values:
        return json.dumps(values[()])
    below: dict[str | int, dict[KeyPath, object]] = {}
    for path, value in values.items():
        below.setdefault(path[0], {})[path[1:]] = value
    opening = "[" if int in map(type, below) else "{"
    if not text.startswith(opening):
        text = "{}"

    pieces = []
    missing = dict(below)
    copied = 0  # The text before this is in `pieces`.
    end = 1  # Where the last member ends, or the opening bracket if there is none.
    for key, start, end in _members(text):
        if key in below:
            pieces += [text[copied:start], _edited(text[start:end], below[key])]
            copied = end
            missing.pop(key, None)
    added = ",".join(_new_member(key, rest) for key, rest in missing.items())
    if added and end > 1:
        added = "," + added
    return "".join([*pieces, text[copied:end], added, text[end:]])


def _new_member(key: str | int, values: Mapping[KeyPath, object]) -> str:
    """Return the text of a member to add: a key and its value, or an item of a list."""
    value = _edited("", values)
    return f"{json.dumps(key)}:{value}" if type(key) is str else value


def _members(text: str) -> Iterator[tuple[str | int, int, int]]:
    """Yield each key or index of an object or list, and where its value starts and ends."""
    position = _skip(text, 1)
    index = 0
    while text[position] not in "]}":
        key: str | int = index
        if text[0] == "{":
            key, position = LENIENT.raw_decode(text, position)
        start = _skip(text, position)
        end = LENIENT.raw_decode(text, start)[1]
        yield key, start, end
        position = _skip(text, end)
        index += 1


def _skip(text: str, position: int) -> int:
    """Return the first position from here on that is not white space, a comma or a colon."""
    match = _SPACE.match(text, position)
    return match.end() if match else position
