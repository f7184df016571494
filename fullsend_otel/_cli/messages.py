"""What the commands write: messages and progress to stderr, and results to stdout or a file."""

from __future__ import annotations

import logging
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from io import BytesIO
from pathlib import Path
from typing import IO, TypeVar

import click

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.text import one_line, printable
from fullsend_otel._log import log

# --------------------------------------------------------------------------------------------------
# The command's own messages, which go to stderr as single lines that are safe to print.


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


# --------------------------------------------------------------------------------------------------
# Says that long work is going on, in lines that suit a terminal and a CI log alike.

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


# --------------------------------------------------------------------------------------------------
# Writes a command's result to a file or to stdout, in UTF-8 whatever the locale.


def deliver(content: str | IO[bytes], path: Path | None = None) -> None:
    """Write `content` to `path`, or else to stdout. Exit with 1 if that fails."""
    source = BytesIO(content.encode(errors="replace")) if isinstance(content, str) else content
    try:
        with path.open("wb") if path else nullcontext(sys.stdout.buffer) as target:
            shutil.copyfileobj(source, target)
            target.flush()
    except BrokenPipeError:
        raise  # as after `| head`; click exits quietly
    except OSError as error:
        log.error(f"cannot write {path or 'stdout'}: {error.strerror}")
        raise SystemExit(1) from None
