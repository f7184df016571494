"""Says that long work is going on, in lines that suit a terminal and a CI log alike."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

from fullsend_otel._log import log

T = TypeVar("T")
_SECONDS = 2.0


def with_progress(items: Iterable[T], doing: str, total: int = 0) -> Iterator[T]:
    """Yield `items`, and log every two seconds how many of them are done."""
    done = 0
    finished = threading.Event()

    def log_progress() -> None:
        while not finished.wait(_SECONDS):
            log.info(f"{doing}: {done:,} " + (f"of {total:,}" if total else "so far"))

    # A thread, as one item can be a gigabyte of output.
    threading.Thread(target=log_progress, name="fullsend-progress", daemon=True).start()
    try:
        for item in items:
            yield item
            done += 1
    finally:
        finished.set()
