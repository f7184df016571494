"""Our stdout and stderr. A reader that stalls never holds back a deadline or a hard cap."""

from __future__ import annotations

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
    """Writes in order, from a thread of its own."""

    def __init__(self) -> None:
        self.backlog = 0
        # Each part is its bytes, or where they are in the overflow file.
        self._queue: deque[tuple[int, bytes | range]] = deque()
        self._overflow: FileIO | None = None
        self._changed = threading.Condition()
        self._broken: set[int] = set()
        self._losing = False
        threading.Thread(target=self._work, name="fullsend-output", daemon=True).start()

    def write(self, fd: int, data: bytes) -> OSError | None:
        """Returns an error the first time that output is lost."""
        with self._changed:
            try:
                part = data if self.backlog < _MEMORY_BYTES else self._set_aside(data)
            except OSError as error:
                first, self._losing = not self._losing, True
                return error if first else None
            self._queue.append((fd, part))
            self.backlog += len(part)
            self._changed.notify_all()
        return None

    def _set_aside(self, data: bytes) -> range:
        self._overflow = self._overflow or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        start = self._overflow.tell()
        write_all(self._overflow, data)
        return range(start, start + len(data))

    def wait_below(self, size: int, timeout: float) -> bool:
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


def _same_file(one: int, other: int) -> bool:
    try:
        return os.path.sameopenfile(one, other)
    except OSError:
        return False


class Console:
    def __init__(self) -> None:
        # If one of the standard three is closed, the next pipe or file would take its place.
        while (spare := os.open(os.devnull, os.O_RDWR)) <= STDERR:
            os.set_inheritable(spare, True)
        os.close(spare)
        self.live = os.isatty(STDERR) and os.environ.get("TERM") != "dumb"
        self._err = _Writer()
        self._out = self._err if _same_file(STDOUT, STDERR) else _Writer()
        self._lock = threading.Lock()
        self._status = self._drawn = ""
        self._at_line_start = True
        self._kept: list[str] | None = None
        # Under a hard cap the agent's output must be read, however slow our own reader is.
        self.may_hold_back = True

    def write(self, fd: int, data: bytes) -> None:
        """Pass on a child's bytes."""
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
    def keeping_lines(self) -> Iterator[None]:
        """What is said in the block is written after it."""
        kept: list[str] = []
        self._kept = kept
        try:
            yield
        finally:
            self._kept = None
            for line in kept:
                self.say(line)

    def say(self, line: str) -> None:
        if (kept := self._kept) is not None:
            kept.append(line)
            return
        start = "\n" if self.live and not self._at_line_start else ""
        self.write(STDERR, f"{start}{line}\n".encode(errors="replace"))

    def status(self, text: str) -> None:
        """Keep `text` on a terminal's last line, except while a child is halfway through one."""
        if self.live:
            with self._lock:
                self._status = text[: shutil.get_terminal_size().columns - 1]
                self._draw(self._status)

    def has_room(self, fd: int) -> bool:
        backlog = (self._out if fd == STDOUT else self._err).backlog
        return backlog < _BACKLOG_BYTES or not self.may_hold_back

    def flush(self, give_up: Callable[[], bool]) -> None:
        for writer in (self._err, self._out):
            while not writer.wait_below(1, 0.25) and not give_up():
                pass

    def _draw(self, text: str) -> None:
        if self._at_line_start and text != self._drawn:
            self._drawn = text
            self._err.write(STDERR, _CLEAR_LINE + text.encode(errors="replace"))
