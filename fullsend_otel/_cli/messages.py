"""Our own words, which go to stderr, one harmless line at a time."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.text import one_line, printable
from fullsend_otel._log import log


class _Lines(logging.Handler):
    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__()
        self._say = say
        # An inner run's lines may be mixed with those of the run around it.
        self._speaker = "fullsend-otel" + " (inner)" * bool(os.environ.get("FULLSEND_OTEL_PARENT"))

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        if message := one_line(getattr(record, "without_cause", record.getMessage())):
            self._say(f"{self._speaker}: {level}{printable(message)}")


def log_to(say: Callable[[str], None] = lambda line: click.echo(line, err=True)) -> None:
    log.handlers = [handler for handler in log.handlers if not isinstance(handler, _Lines)]
    log.addHandler(_Lines(say))
    log.setLevel(logging.INFO)
    log.propagate = False


@contextmanager
def refusing_bad_configuration() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        log_to()
        log.error(str(error))
        raise SystemExit(2) from None


def require_a_person(command: str) -> None:
    """An agent that reads a refusal would otherwise follow its advice."""
    if os.environ.get("FULLSEND_RUN_DIR") or os.environ.get("FULLSEND_OTEL_PARENT"):
        raise ConfigError(f"{command} is for a person, and does not work inside a run")
