"""The command's own messages, which go to stderr as single lines that are safe to print."""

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
    """A log handler that writes each record as one line, after the command's name."""

    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__()
        self._say = say
        self._prefix = "fullsend-otel"
        if os.environ.get("FULLSEND_OTEL_PARENT"):
            # An inner run's lines may be mixed with those of the run around it.
            self._prefix += " (inner)"

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        if message := one_line(getattr(record, "without_cause", record.getMessage())):
            self._say(f"{self._prefix}: {level}{printable(message)}")


def log_to(say: Callable[[str], None] = lambda line: click.echo(line, err=True)) -> None:
    """Send the log to `say`, by default stderr, in place of where an earlier call sent it."""
    log.handlers = [handler for handler in log.handlers if not isinstance(handler, _Lines)]
    log.addHandler(_Lines(say))
    log.setLevel(logging.INFO)
    log.propagate = False


@contextmanager
def refusing_bad_configuration() -> Iterator[None]:
    """Turn a `ConfigError` in the block into an error message and exit status 2."""
    try:
        yield
    except ConfigError as error:
        log_to()
        log.error(str(error))
        raise SystemExit(2) from None


def require_a_person(command: str) -> None:
    """Raise a `ConfigError` if `command` is called from inside a run.

    A refusal names the command that lifts it, and an agent that read it would follow that advice.
    """
    if os.environ.get("FULLSEND_RUN_DIR") or os.environ.get("FULLSEND_OTEL_PARENT"):
        raise ConfigError(f"{command} is for a person, and does not work inside a run")
