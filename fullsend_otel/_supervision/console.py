"""Writes our stdout and stderr, so that a stalled reader never delays a deadline or a hard cap."""

from __future__ import annotations

import logging
import os
import select
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import FileIO

from fullsend_otel._log import log
from fullsend_otel._stores.files import write_all

STDOUT, STDERR = 1, 2
# Output that waits for its reader is kept in memory up to this size, and in a file beyond it.
_BACKLOG_BYTES = 4 * 2**20
_MEMORY_BYTES = 2 * _BACKLOG_BYTES
_CLEAR_LINE = b"\r\x1b[K"


class _Writer:
    """A queue of output that a thread of its own writes in order."""

    def __init__(self) -> None:
        self.backlog = 0
        # Each part is its bytes, or where they are in the overflow file.
        self._queue: deque[tuple[int, bytes | range]] = deque()
        self._overflow: FileIO | None = None
        self._changed = threading.Condition()
        self._broken: set[int] = set()
        self._has_lost_output = False
        threading.Thread(target=self._work, name="fullsend-output", daemon=True).start()

    def write(self, fd: int, data: bytes) -> OSError | None:
        """Queue bytes for a descriptor. Return the error the first time that output is lost."""
        with self._changed:
            try:
                part = data if self.backlog < _MEMORY_BYTES else self._spill_to_file(data)
            except OSError as error:
                if self._has_lost_output:
                    return None
                self._has_lost_output = True
                return error
            self._queue.append((fd, part))
            self.backlog += len(part)
            self._changed.notify_all()
        return None

    def _spill_to_file(self, data: bytes) -> range:
        """Append bytes to the overflow file, and return their place in it."""
        if self._overflow is None:
            self._overflow = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        start = self._overflow.tell()
        write_all(self._overflow, data)
        return range(start, start + len(data))

    def wait_below(self, size: int, timeout: float) -> bool:
        """Wait for the backlog to fall below `size` bytes, and return whether it did in time."""
        with self._changed:
            return self._changed.wait_for(lambda: self.backlog < size, timeout)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                fd, data = self._queue.popleft()
            if isinstance(data, range):
                assert self._overflow
                data = os.pread(self._overflow.fileno(), len(data), data.start)
            view = memoryview(data)
            while view and fd not in self._broken:
                try:
                    view = view[os.write(fd, view) :]
                except BlockingIOError:  # Node.js makes descriptors that we share non-blocking
                    select.select([], [fd], [])
                except OSError:  # as after `| head`: the run goes on, and is still recorded
                    self._broken.add(fd)
            with self._changed:
                self.backlog -= len(data)
                if self._overflow and not self.backlog:
                    self._overflow.close()
                    self._overflow = None
                self._changed.notify_all()


class HeldWarnings(logging.Filter):
    """Keeps the log quiet from a person's session on, so that leaving it takes two lines."""

    # The session or the last lines have told of these.
    _TOLD = (
        "budget_warning",
        "shared_budget_warning",
        "shared_budget_will_run_out",
        "interrupting",
        "stopped",
        "ended_at_cap",
    )

    def __init__(self) -> None:
        """Start to hold the log back."""
        super().__init__()
        self._warnings: list[str] = []
        log.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        """Keep a warning that is still news, and let only errors pass."""
        is_told = getattr(record, "fullsend_event", "") in self._TOLD
        if record.levelno == logging.WARNING and not is_told:
            self._warnings.append(record.getMessage())
        return record.levelno > logging.WARNING

    def release(self) -> list[str]:
        """Let the log through again, and return the warnings that were kept."""
        log.removeFilter(self)
        return [warning for warning in self._warnings if warning]


def _same_file(one: int, other: int) -> bool:
    try:
        return os.path.sameopenfile(one, other)
    except OSError:
        return False


class Console:
    """Our stdout and stderr: the children's output, our own lines, and a terminal's status line."""

    def __init__(self) -> None:
        # If one of the standard three is closed, the next pipe or file would take its place.
        while (spare := os.open(os.devnull, os.O_RDWR)) <= STDERR:
            os.set_inheritable(spare, True)
        os.close(spare)
        # Whether stderr is a terminal that can show a status line.
        self.live = os.isatty(STDERR) and os.environ.get("TERM") != "dumb"
        self._err = _Writer()
        self._out = self._err if _same_file(STDOUT, STDERR) else _Writer()
        self._lock = threading.Lock()
        # The status line that is wanted, and the one that is on the screen.
        self._status = ""
        self._drawn = ""
        self._at_line_start = True
        self._deferred: list[str] | None = None
        # Under a hard cap the agent's output must be read, however slow our own reader is.
        self.may_hold_back = True

    def write(self, fd: int, data: bytes) -> None:
        """Queue bytes for stdout or stderr, without waiting for their reader."""
        if fd == STDOUT and self._out is not self._err:
            error = self._out.write(fd, data)
        else:
            with self._lock:
                self._draw("")
                error = self._err.write(fd, data)
                self._at_line_start = data.endswith(b"\n")
                self._draw(self._status)
        if error:
            log.warning(
                f"output that its reader is too slow for cannot be kept, and is left out: "
                f"{error.strerror}"
            )

    @contextmanager
    def deferring_lines(self) -> Iterator[None]:
        """Hold back the lines given to `say` during the block, and write them after it."""
        deferred: list[str] = []
        self._deferred = deferred
        try:
            yield
        finally:
            self._deferred = None
            for line in deferred:
                self.say(line)

    def say(self, line: str) -> None:
        """Write a line of our own to stderr. It starts a new line, even after half of one."""
        if (deferred := self._deferred) is not None:
            deferred.append(line)
            return
        start = "" if self._at_line_start else "\n"
        self.write(STDERR, f"{start}{line}\n".encode(errors="replace"))

    def status(self, text: str) -> None:
        """Keep `text` on a terminal's last line, except while a child is halfway through one."""
        if self.live:
            with self._lock:
                self._status = text[: shutil.get_terminal_size().columns - 1]
                self._draw(self._status)

    def has_room(self, fd: int) -> bool:
        """Return whether to read more of a child's output for `fd`, given the backlog there."""
        backlog = (self._out if fd == STDOUT else self._err).backlog
        return backlog < _BACKLOG_BYTES or not self.may_hold_back

    def flush(self, give_up: Callable[[], bool]) -> None:
        """Wait until all queued output is written, or until `give_up` returns true."""
        for writer in (self._err, self._out):
            while not writer.wait_below(size=1, timeout=0.25) and not give_up():
                pass

    def _draw(self, text: str) -> None:
        """Replace the status line with `text`. The caller holds the lock."""
        if self._at_line_start and text != self._drawn:
            self._drawn = text
            self._err.write(STDERR, _CLEAR_LINE + text.encode(errors="replace"))
