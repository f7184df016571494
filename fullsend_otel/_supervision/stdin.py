"""Gives every iteration the same standard input, without waiting for ours to close."""

from __future__ import annotations

import fcntl
import os
import select
import sys
import tempfile
import termios
from contextlib import suppress
from typing import IO

from fullsend_otel._log import log

_STDIN = 0
_CHUNK = 2**16


def unread_bytes(pipe: int) -> int:
    """Return how many bytes are waiting to be read from a pipe."""
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


class Recording:
    """Our standard input, saved for later iterations and read only as fast as a child takes it."""

    def __init__(self, needed_again: bool) -> None:
        # A child that inherits it takes only what it wants, and leaves the rest to our caller.
        self.inherited = not needed_again or os.isatty(_STDIN)
        self.ended = self.inherited
        self._file = tempfile.SpooledTemporaryFile(16 * 2**20, buffering=0)  # noqa: SIM115
        self._saved_all = True

    def read_at(self, offset: int) -> bytes:
        """Return the next chunk of input from `offset`, or nothing if no more has come yet."""
        self._file.seek(offset)
        data = self._file.read(_CHUNK)
        if data or self.ended or not select.select([_STDIN], [], [], 0)[0]:
            return data
        try:
            data = os.read(_STDIN, _CHUNK)
        except BlockingIOError:
            return b""
        except OSError:
            data = b""
        self.ended = not data
        try:
            if self._saved_all:
                self._file.write(data)
        except OSError as error:
            self._saved_all = False
            log.warning(f"stdin cannot be saved: {error.strerror}; a retry gets only a part of it")
        return data


class Replay:
    """One child's pass over the recording, with feedback after all that has come so far."""

    def __init__(self, recording: Recording, feedback: bytes) -> None:
        self._recording = recording
        self._feedback = feedback
        self._offset = 0
        self._unsent = b""
        self._pipe: IO[bytes] | None = None
        self._read_end: int | None = None
        self._has_feedback = bool(feedback)
        # After `close`: the child left the feedback unread.
        self.feedback_lost = False

    def open(self) -> int | None:
        """Return the descriptor for the child's stdin, or None if it is to inherit ours."""
        if self._has_feedback or not self._recording.inherited:
            self._read_end, write_end = os.pipe()
            os.set_blocking(write_end, False)
            self._pipe = open(write_end, "wb", buffering=0)  # noqa: SIM115
        return self._read_end

    def advance(self) -> tuple[list[int], list[int]]:
        """Send what the child can take, and return the descriptors to wait on: (read, write)."""
        if self._pipe is None:
            return [], []
        if not self._unsent:
            self._unsent = self._recording.read_at(self._offset)
            self._offset += len(self._unsent)
        if not self._unsent:
            self._unsent = self._feedback
            self._feedback = b""
        if not self._unsent and not self._recording.ended:
            return [_STDIN], []
        if self._unsent:
            with suppress(BlockingIOError):
                self._unsent = self._unsent[os.write(self._pipe.fileno(), self._unsent) :]
            return [], [self._pipe.fileno()]
        self._end_input()
        return [], []

    def close(self) -> None:
        """Close the pipe, and set `feedback_lost` if the child left the feedback unread."""
        self._end_input()
        if self._read_end is not None:
            unread = unread_bytes(self._read_end)
            self.feedback_lost = self._has_feedback and bool(unread or self._feedback)
            os.close(self._read_end)
            self._read_end = None

    def _end_input(self) -> None:
        if self._pipe:
            self._pipe.close()
            self._pipe = None
