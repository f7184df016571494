"""Takes in what others send: JSON of no promised shape, and no more than can be kept."""

from __future__ import annotations

import copy
import json
import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import msgspec

from fullsend_otel._core.text import valid_unicode

# --------------------------------------------------------------------------------------------------
# Reads fields of JSON whose shape nobody promises: a wrong type counts as absent.

Json = dict[str, Any]
KeyPath = tuple[str | int, ...]
_EMPTY: Json = {}
# The fast decoder refuses NaN, and the half of a surrogate pair that JavaScript prints when it
# cuts a string. This one takes both, so that the cost beside them still counts.
LENIENT = json.JSONDecoder(strict=False)


class MoreText(NamedTuple):
    """An edit that adds to the end of a string, where any other value would replace it."""

    text: str


def read_json(document: bytes) -> object:
    """Parse JSON, leniently if need be, so that all text in the result is valid Unicode.

    Raises `ValueError` or `RecursionError` if it cannot be read.
    """
    try:
        return msgspec.json.decode(document)
    except ValueError:
        value = LENIENT.decode(document.decode("utf-8-sig", "replace"))
        return LENIENT.decode(valid_unicode(json.dumps(value, ensure_ascii=False)))


def json_object(document: bytes) -> Json:
    """Parse a JSON object. Return an empty one if the document is damaged, or is no object."""
    try:
        return as_dict(read_json(document))
    except (ValueError, RecursionError):
        return {}


def as_dict(value: object) -> Json:
    """Return `value` if it is a JSON object, or else a shared empty one. Do not change that."""
    return value if type(value) is dict else _EMPTY


def as_list(value: object) -> Sequence[Any]:
    """Return `value` if it is a list, long or not, or else an empty one."""
    return value if type(value) is list or type(value) is LongList else []


def as_dicts(value: object) -> Sequence[Json]:
    """Return the objects in `value` if it is a list, or else none."""
    if type(value) is LongList:
        return value.objects()
    return [each for each in value if type(each) is dict] if type(value) is list else []


def last_dicts(value: object) -> list[Json]:
    """Return the objects in a list. Of a `LongList`, return only as many as can be kept."""
    if type(value) is LongList:
        objects = (each for each in reversed(value) if type(each) is dict)
        return list(islice(objects, _KEPT_ITEMS))[::-1]
    return list(as_dicts(value))


def as_count(value: object) -> int:
    """Return `value` as an int if it is a number above 0 and below 1e15, or else 0."""
    return int(value) if (type(value) is int or type(value) is float) and 0 < value < 1e15 else 0


def as_usd(value: object) -> float | None:
    """Return `value` as a float if it is a finite number that is not negative, or else None."""
    if (type(value) is int or type(value) is float) and 0 <= value < 1e300:
        return math.fabs(value)
    return None


def as_str(value: object) -> str:
    """Return `value` as valid Unicode of at most 200 characters if it is a string, or else ""."""
    if type(value) is not str:
        return ""
    return value[:200] if value.isascii() else valid_unicode(value[:200])


def value_at(value: object, path: KeyPath) -> object:
    """Follow a path of keys and list indexes into `value`. Return None if it leads nowhere."""
    for key in path:
        if type(key) is str:
            value = as_dict(value).get(key)
        elif int(key) < len(items := as_list(value)):
            value = items[int(key)]
        else:
            value = None
    return value


# --------------------------------------------------------------------------------------------------
# Reads JSON in memory that grows with its bytes, and not with its number of values.
#
# A decoded value takes about 100 bytes, though its text may be as short as two.

_BYTES_FOR_A_VALUE = 32
# How many values may be decoded at once from any document, and from one item of a long list.
_LEAST_VALUES, _ITEM_VALUES = 10_000, 500
_MAX_KEYS = 1000
_MAX_DEPTH = 32
_BATCH_BYTES = 2048
_KEPT_ITEMS = 100
_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_GAP = re.compile(rb"[\s,:]*+")
_SCALAR = re.compile(_STRING + rb'|[^\s,:"\[\]{}]++', re.S)
_TO_A_BRACKET = re.compile(rb'[^"\[\]{}]*+(?:' + _STRING + rb'[^"\[\]{}]*+)*+([\[\]{}])', re.S)


def read_sparingly(document: bytes) -> object:
    """Parse JSON as `read_json` does. If it has very many values, leave most of them as text.

    A list may then be a `LongList`, and an object a `msgspec.Raw`. `to_json` encodes both.
    """
    # Counting in all of it would take as long as parsing it. No rhythm of items fools both steps.
    values = max(step * _most_values(document[::step]) for step in (29, 31))
    if values <= max(_LEAST_VALUES, len(document) // _BYTES_FOR_A_VALUE):
        return read_json(document)
    start = _skip_gap(document, 3 if document.startswith(b"\xef\xbb\xbf") else 0)
    return _value(document, start, len(document), _LEAST_VALUES, depth=0)


def to_json(value: object) -> bytes:
    """Encode what `read_sparingly` has given."""
    return msgspec.json.encode(value, enc_hook=lambda items: msgspec.Raw(items.text))


class LongList(Sequence[Any]):
    """A JSON list that stays text. Its items are decoded a batch at a time, at each use."""

    def __init__(self, document: bytes, start: int, end: int, depth: int) -> None:
        self.text = memoryview(document)[start:end]
        self._document = document
        self._depth = depth
        # Where each batch starts and ends, and how many items come before it.
        self._batches: list[tuple[int, int]] = []
        self._before: list[int] = []
        self._length = 0
        self.only_objects = False
        # The start and value of the last item that filled a batch, which is slow to read again.
        self._large: tuple[int, object] = 0, None
        for _, first, last in members(document, start):
            if self._batches and last - self._batches[-1][0] <= _BATCH_BYTES:
                self._batches[-1] = self._batches[-1][0], last
            else:
                self._batches.append((first, last))
                self._before.append(self._length)
            self._length += 1

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        index = range(self._length)[index]
        number = bisect_right(self._before, index) - 1
        return self._items(self._batches[number])[index - self._before[number]]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(map(self._items, self._batches))

    def __reversed__(self) -> Iterator[Any]:
        return chain.from_iterable(map(reversed, map(self._items, reversed(self._batches))))

    def objects(self) -> Sequence[Json]:
        """Return the list with an empty object in place of each item that is no object."""
        objects = copy.copy(self)
        objects.only_objects = True
        return objects

    def _items(self, batch: tuple[int, int]) -> Sequence[Any]:
        start, end = batch
        if end - start <= _BATCH_BYTES:
            items = as_list(read_json(b"[%b]" % self._document[start:end]))
        else:
            large = self._large
            if large[0] != start:
                large = start, _value(self._document, start, end, _ITEM_VALUES, self._depth + 1)
                self._large = large
            items = [large[1]]
        return list(map(as_dict, items)) if self.only_objects else items


def members(
    document: bytes, start: int, is_whole: bool = False
) -> Iterator[tuple[str | int, int, int]]:
    """Yield each key or index of the object or list at `start`, with its value's start and end.

    `is_whole` says that this is the document's own object, whose values are quicker to find.
    Raises `ValueError` if the text breaks off.
    """
    is_object = document.startswith(b"{", start)
    position = _skip_gap(document, start + 1)
    index = 0
    known = _top_level_values(document) if is_whole else {}
    while not document.startswith((b"]", b"}"), position):
        key: str | int = index
        if is_object:
            end = _end_of(document, position)
            key = str(read_json(document[position:end]))
            position = _skip_gap(document, end)
        text = known.get(key, b"")
        # A repeated key may have another value here. No list or object is the start of another.
        if text[:1] in (b"[", b"{") and document.startswith(text, position):
            end = position + len(text)
        else:
            end = _end_of(document, position)
        yield key, position, end
        position = _skip_gap(document, end)
        index += 1


def _top_level_values(document: bytes) -> dict[str | int, memoryview]:
    """Return the text of each key's value, or nothing if the fast decoder refuses the document."""
    try:
        values = msgspec.json.decode(document, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return {}
    return {key: memoryview(text) for key, text in values.items()}


def _value(document: bytes, start: int, end: int, room: int, depth: int) -> object:
    """Decode the value between `start` and `end`, to no more than about `room` values."""
    is_scalar = not document.startswith((b"[", b"{"), start)
    if is_scalar or _most_values(document, start, end) <= room:
        return read_json(document[start:end])
    if depth > _MAX_DEPTH:
        raise RecursionError
    if document.startswith(b"[", start):
        return LongList(document, start, end, depth)
    found = list(islice(members(document, start), _MAX_KEYS + 1))
    if len(found) > min(room, _MAX_KEYS):
        return msgspec.Raw(memoryview(document)[start:end])
    share = room // (len(found) + 1)
    return {key: _value(document, first, last, share, depth + 1) for key, first, last in found}


def _most_values(text: bytes, start: int = 0, end: int | None = None) -> int:
    """Return the most values that can be within a part of a document."""
    return sum(text.count(mark, start, end) for mark in b",[{")


def _end_of(document: bytes, position: int) -> int:
    """Return where the value at `position` ends."""
    if scalar := _SCALAR.match(document, position):
        return scalar.end()
    depth = 0
    while bracket := _TO_A_BRACKET.match(document, position):
        position = bracket.end()
        depth += 1 if bracket[1] in b"[{" else -1
        if depth <= 0:
            return position
    raise ValueError("it is not whole")


def _skip_gap(document: bytes, position: int) -> int:
    """Return the first position from here on that is not white space, a comma or a colon."""
    match = _GAP.match(document, position)
    return match.end() if match else position


# --------------------------------------------------------------------------------------------------
# Keeps what a long run remembers within a bound.


def drop_oldest(entries: dict[Any, Any], keep: int) -> None:
    """Delete the entries that were inserted first, until at most `keep` are left."""
    while len(entries) > keep:
        del entries[next(iter(entries))]
