"""Takes in what others send: JSON of no promised shape, and no more than can be kept."""

from __future__ import annotations

import json
import math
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


def as_dicts(value: object) -> list[Json]:
    """Return the objects in `value` if it is a list, or else none."""
    return [each for each in value if type(each) is dict] if type(value) is list else []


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
        elif type(value) is list and int(key) < len(value):
            value = value[int(key)]
        else:
            value = None
    return value


# --------------------------------------------------------------------------------------------------
# Keeps what a long run remembers within a bound.


def drop_oldest(entries: dict[Any, Any], keep: int) -> None:
    """Delete the entries that were inserted first, until at most `keep` are left."""
    while len(entries) > keep:
        del entries[next(iter(entries))]
