"""The package's one logger. Whatever passes through it is a single harmless line."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from fullsend_otel._core.text import one_line

if TYPE_CHECKING:
    from fullsend_otel._core.run_events import RunEvent


def _disarm(record: logging.LogRecord) -> bool:
    record.msg, record.args = one_line(record.getMessage()), ()
    return True


# It has no NullHandler: a host that sets up no logging must still see budget warnings.
log = logging.getLogger("fullsend_otel")
log.addFilter(_disarm)


def log_announcement(event: RunEvent) -> None:
    """Log a run's event, if it has any words."""
    if event.text:
        level = logging.WARNING if event.is_warning else logging.INFO
        extra = {"fullsend_event": event.name, "without_cause": event.message}
        log.log(level, event.text, extra=extra)


class Warnings:
    """Gives each kind of warning once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def once(self, message: str, *, kind: str = "") -> None:
        """Log a warning, unless the same one, or one of this `kind`, has been given."""
        if self.is_first(kind or message):
            log.warning(message)

    def is_first(self, kind: str) -> bool:
        """Return whether this kind has not been given yet, and count it as given."""
        first = kind not in self._given
        self._given.add(kind)
        return first
