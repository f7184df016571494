"""Reads fields of JSON whose shape nobody promises: a wrong type counts as absent."""

import json
import math
from typing import Any

import msgspec

from fullsend_otel._core.text import valid_unicode

Json = dict[str, Any]
KeyPath = tuple[str | int, ...]
_EMPTY: Json = {}
# The fast decoder refuses NaN, and the half of a surrogate pair that JavaScript prints when it
# cuts a string. This one takes both, so that the cost beside them still counts.
LENIENT = json.JSONDecoder(strict=False)


def read_json(document: bytes) -> object:
    """Raises `ValueError` or `RecursionError`. The result's text is valid Unicode."""
    try:
        return msgspec.json.decode(document)
    except ValueError:
        value = LENIENT.decode(document.decode("utf-8-sig", "replace"))
        return LENIENT.decode(valid_unicode(json.dumps(value, ensure_ascii=False)))


def json_object(document: bytes) -> Json:
    """Empty if the document is damaged, or is no object."""
    try:
        return table(read_json(document))
    except (ValueError, RecursionError):
        return {}


def table(value: object) -> Json:
    return value if type(value) is dict else _EMPTY


def tables(value: object) -> list[Json]:
    return [each for each in value if type(each) is dict] if type(value) is list else []


def count(value: object) -> int:
    return int(value) if (type(value) is int or type(value) is float) and 0 < value < 1e15 else 0


def money(value: object) -> float | None:
    if (type(value) is int or type(value) is float) and 0 <= value < 1e300:
        return math.fabs(value)
    return None


def label(value: object) -> str:
    if type(value) is not str:
        return ""
    return value[:200] if value.isascii() else valid_unicode(value[:200])


def value_at(value: object, path: KeyPath) -> object:
    for key in path:
        if type(key) is str:
            value = table(value).get(key)
        else:
            value = value[int(key)] if type(value) is list and int(key) < len(value) else None
    return value
