from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from fullsend_otel._run.recorder import Recorder
from fullsend_otel._stores.files import write_all

_FEEDBACK_HALF = 5 * 1024


class Capture:
    """Saves a child's output in the run directory, for as long as the disk lets it."""

    def __init__(self, recorder: Recorder, number: int, name: str) -> None:
        self._recorder = recorder
        self._file = recorder.open_iteration_file(number, name)
        self.path = Path(str(self._file.name)) if self._file else None

    def write(self, data: bytes) -> None:
        if self._file:
            try:
                write_all(self._file, data)
            except OSError as error:
                self._recorder.disk_fault(error)
                self.close()

    def close(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
            self._file = None


class Excerpt:
    """The start and the end of a long output: a test runner's verdict comes last."""

    def __init__(self) -> None:
        self._head = self._tail = b""
        self._size = 0

    def add(self, data: bytes) -> None:
        room = _FEEDBACK_HALF - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-_FEEDBACK_HALF:]
        self._size += len(data)

    def text(self) -> str:
        left_out = self._size - len(self._head) - len(self._tail)
        gap = f"\n[{left_out} bytes left out]\n".encode() if left_out else b""
        return (self._head + gap + self._tail).decode(errors="replace")
