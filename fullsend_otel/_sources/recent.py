"""A bounded count of recent keys, by which readers drop events that are printed twice."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import islice

_REMEMBERED = 20_000


class Recent:
    """Counts how often each of the latest keys has been seen, in bounded memory."""

    def __init__(self) -> None:
        self._seen: dict[int, int] = {}

    def count(self, key: Hashable) -> int:
        """Count `key` once more, and return how often it has been seen."""
        digest = hash(key)
        seen = self._seen[digest] = self._seen.get(digest, 0) + 1
        if len(self._seen) > 2 * _REMEMBERED:
            self._seen = dict(islice(self._seen.items(), _REMEMBERED, None))
        return seen
