"""Shortens a validation's output, for the agent's next prompt."""

from __future__ import annotations

_FEEDBACK_HALF = 5 * 1024


class Excerpt:
    """The start and the end of a long output: a test runner's verdict comes last."""

    def __init__(self) -> None:
        self._head = self._tail = b""
        self._size = 0

    def add(self, data: bytes) -> None:
        """Take in the next bytes of the output."""
        room = _FEEDBACK_HALF - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-_FEEDBACK_HALF:]
        self._size += len(data)

    def text(self) -> str:
        """Return the start and the end, with a note of how many bytes are left out between them."""
        left_out = self._size - len(self._head) - len(self._tail)
        gap = f"\n[{left_out} bytes left out]\n".encode() if left_out else b""
        return (self._head + gap + self._tail).decode(errors="replace")
