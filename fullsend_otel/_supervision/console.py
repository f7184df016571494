"""Our stdout and stderr. A reader that stalls holds back the agent, but not our deadlines."""

from __future__ import annotations

import os
import select
import shutil
import threading
from collections import deque
from collections.abc import Callable

STDOUT, STDERR = 1, 2
_BACKLOG_BYTES = 4 * 2**20
_CLEAR_LINE = b"\r\x1b[K"


class _Writer:
    """Writes in order, from a thread of its own."""

    def __init__(self) -> None:
        self.backlog = 0
        self._queue: deque[tuple[int, bytes]] = deque()
        self._changed = threading.Condition()
        self._broken: set[int] = set()
        threading.Thread(target=self._work, name="fullsend-output", daemon=True).start()

    def write(self, fd: int, data: bytes) -> None:
        with self._changed:
            self._queue.append((fd, data))
            self.backlog += len(data)
            self._changed.notify_all()

    def wait_below(self, size: int, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.backlog < size, timeout)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                fd, data = self._queue.popleft()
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

    def write(self, fd: int, data: bytes) -> None:
        """Pass on a child's bytes."""
        if fd == STDOUT and self._out is not self._err:
            self._out.write(fd, data)
            return
        with self._lock:
            self._draw("")
            self._err.write(fd, data)
            self._at_line_start = data.endswith(b"\n")
            self._draw(self._status)

    def say(self, line: str) -> None:
        start = "\n" if self.live and not self._at_line_start else ""
        self.write(STDERR, f"{start}{line}\n".encode(errors="replace"))

    def status(self, text: str) -> None:
        """Keep `text` on a terminal's last line, except while a child is halfway through one."""
        if self.live:
            with self._lock:
                self._status = text[: shutil.get_terminal_size().columns - 1]
                self._draw(self._status)

    def has_room(self, fd: int) -> bool:
        return (self._out if fd == STDOUT else self._err).backlog < _BACKLOG_BYTES

    def flush(self, give_up: Callable[[], bool]) -> None:
        for writer in (self._err, self._out):
            while not writer.wait_below(1, 0.25) and not give_up():
                pass

    def _draw(self, text: str) -> None:
        if self._at_line_start and text != self._drawn:
            self._drawn = text
            self._err.write(STDERR, _CLEAR_LINE + text.encode(errors="replace"))
