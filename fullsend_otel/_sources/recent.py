from __future__ import annotations

from collections.abc import Hashable

_GENERATION = 50_000


class Recent:
    """Counts how often each of the latest keys has been seen, in bounded memory."""

    def __init__(self) -> None:
        self._new: dict[int, int] = {}
        self._old: dict[int, int] = {}

    def count(self, key: Hashable) -> int:
        """Adds one sighting, and returns how many there have been."""
        digest = hash(key)
        seen = self._new[digest] = (self._new.get(digest) or self._old.get(digest, 0)) + 1
        if len(self._new) > _GENERATION:
            self._new, self._old = {}, self._new
        return seen
