"""Lets an object know that it is a forked worker's copy, with no system call."""

from __future__ import annotations

import os
from weakref import WeakSet

_all: WeakSet[ForkAware] = WeakSet()


class ForkAware:
    """A base class whose `forked` turns true in a forked child's copy of the object."""

    def __init__(self) -> None:
        # A copy must not touch the lock and the files of the process that it was forked from.
        self.forked = False
        _all.add(self)


def _mark_forked() -> None:
    for each in _all:
        each.forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mark_forked)
