"""Keeps what a long run remembers within a bound."""

from __future__ import annotations

from typing import Any


def drop_oldest(entries: dict[Any, Any], keep: int) -> None:
    """Delete the entries that were inserted first, until at most `keep` are left."""
    while len(entries) > keep:
        del entries[next(iter(entries))]
