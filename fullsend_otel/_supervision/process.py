"""Runs one process to its end, or ends it: its signals, its standard input and its watchdog."""

from __future__ import annotations

import errno
import fcntl
import math
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import IO, NamedTuple

import msgspec

from fullsend_otel import _waiting
from fullsend_otel._core.stop import Rank, Stop
from fullsend_otel._log import Warnings, log
from fullsend_otel._proxy import open_files_lock
from fullsend_otel._run.environment import child_environment
from fullsend_otel._supervision import tree
from fullsend_otel._supervision.console import STDERR, STDOUT, Console
from fullsend_otel._supervision.tree import MARK, ProcessTree

# --------------------------------------------------------------------------------------------------
# Catches the signals that cancel a run, and wakes the loop that waits for a child.


class Signals:
    """Turns the signals that cancel a run, and a child's exit, into a readable descriptor."""

    def __init__(self) -> None:
        # The number of the first signal that cancelled the run, or 0.
        self.received = 0
        self.fd, write_end = os.pipe()
        os.set_blocking(self.fd, False)
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        signal.signal(signal.SIGINT, self._cancel)
        signal.signal(signal.SIGTERM, self._cancel)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(signal.SIGHUP, self._cancel)

    def cancellation(self) -> Stop:
        """Return the stop that names the signal received. Call it only once there is one."""
        detail = f"cancelled by {signal.Signals(self.received).name}"
        return Stop("cancelled", detail, rank=Rank.FINAL)

    @contextmanager
    def ignoring_interrupts(self) -> Iterator[None]:
        """Keep Ctrl-C from cancelling the run during the block."""
        signal.signal(signal.SIGINT, lambda number, frame: None)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, self._cancel)

    def drain(self) -> None:
        """Read the pending wake-ups from `fd`, so that the next wait on it blocks."""
        with suppress(BlockingIOError):
            os.read(self.fd, 4096)

    def _cancel(self, number: int, frame: FrameType | None) -> None:
        if not self.received:
            self.received = number
            _waiting.cancel()


# --------------------------------------------------------------------------------------------------
# A watchdog process that ends the running child if this process is killed.

# A shell waits, at almost no cost, for our end of the pipe to close. Python starts only if the
# last line by then names a child. PR_SET_PDEATHSIG would miss an agent behind a script.
_SCRIPT = 'while read -r line; do child=$line; done; [ -z "$child" ] || exec "$0" -P "$1" $child'


def start_cleanup_script(script: str, *arguments: str) -> subprocess.Popen[bytes]:
    """Start a shell script that outlives this process, and whose stdin closes when this ends."""
    return subprocess.Popen(
        ["/bin/sh", "-c", script, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        env=child_environment(),
        start_new_session=True,
    )


class Watchdog:
    """A process that outlives a SIGKILL of ours, to end the child that was running."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._process = start_cleanup_script(_SCRIPT, sys.executable, tree.__file__)
        except OSError as error:
            log.warning(
                f"if this process is killed, the agent will go on: /bin/sh: {error.strerror}"
            )

    def watch(self, mark: str = "", pid: int = 0) -> None:
        """Name the child to end, by its tree's mark and its id. With no mark, there is none."""
        if self._process and self._process.stdin:
            with suppress(OSError):
                self._process.stdin.write(f"{mark} {pid or ''}\n".encode())

    def close(self) -> None:
        """Tell the watchdog that the run is over, and wait for it to exit."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
            self._process.wait()


# --------------------------------------------------------------------------------------------------
# Gives every iteration the same standard input, without waiting for ours to close.

_STDIN = 0
_STDIN_CHUNK_BYTES = 2**16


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
        data = self._file.read(_STDIN_CHUNK_BYTES)
        if data or self.ended or not select.select([_STDIN], [], [], 0)[0]:
            return data
        try:
            data = os.read(_STDIN, _STDIN_CHUNK_BYTES)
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


# --------------------------------------------------------------------------------------------------
# Runs one process to its end, or ends it.

# SIGINT lets an agent report its cost. With the export, all fits in the 7.5 s that CI allows.
_SECONDS_TO_SIGTERM = 2.0
_SECONDS_TO_SIGKILL = 3.0
# How long to read on after the exit, for output that passes through another process like `tee`.
_LINGER_SECONDS = 0.3
_CHUNK = 2**20
# A Node.js program that exits right after a large write loses what does not fit in the pipe.
# Linux allows the first of these sizes to root only.
_PIPE_SIZES = 2**24, 2**20
_USAGE = re.compile(rb'"(total_cost_usd|usage|tokens|input_tokens)":')


class Exit(NamedTuple):
    """How a child ended: its exit status, and why we stopped it if we did."""

    # As a shell gives it: 128 plus the number of a fatal signal.
    status: int
    # "cancelled", "timeout", "limit", "idle", or empty if it ended by itself.
    stopped: str


class ChildContext(msgspec.Struct):
    """What all children of one run share."""

    console: Console
    signals: Signals
    watchdog: Watchdog
    # Goes into each child's environment, to tell this run's processes from others.
    mark: str = msgspec.field(default_factory=lambda: os.urandom(8).hex())

    def flush(self, timed_out: bool) -> None:
        """Wait for the readers of our output, as any program does, unless the job is ending."""
        deadline = time.monotonic() + (2 if timed_out else math.inf)
        self.console.flush(lambda: bool(self.signals.received) or time.monotonic() > deadline)


def shell_status(returncode: int) -> int:
    """Return the exit status that a shell gives: for a fatal signal, 128 plus its number."""
    return 128 - returncode if returncode < 0 else returncode


def report_failed_start(program: str, error: OSError) -> int:
    """Log why a program could not be started, and return the exit status that a shell gives."""
    log.error(f"cannot start {program}: {error.strerror}")
    return 127 if error.errno == errno.ENOENT else 126


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _large_pipe() -> tuple[int, int]:
    read_end, write_end = os.pipe()
    for size in _PIPE_SIZES:
        with suppress(OSError, AttributeError):  # only Linux can resize a pipe
            fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, size)
            break
    return read_end, write_end


class Child:
    """A running agent or validation, with its pipes and all the processes that it starts."""

    def __init__(
        self,
        context: ChildContext,
        argv: Sequence[str],
        env: Mapping[str, str],
        stdin: Replay | None,
        interactive: bool = False,
    ) -> None:
        """Start the command. Raises `OSError` if it cannot be run.

        With no `stdin` it is a validation: it reads nothing, and its stderr joins its stdout. An
        `interactive` one writes to our terminal, so none of its output is read.
        """
        self._context = context
        self._stdin = stdin
        # A shell gives the terminal, Ctrl-Z and `fg` to our process group only.
        self._shares_group = _has_terminal()
        mark = context.mark
        context.watchdog.watch(mark)
        read_end, write_end = _large_pipe()
        self._stdout = open(read_end, "rb", buffering=0)  # noqa: SIM115
        stderr: int | None = None
        if not stdin:
            stderr = write_end
        elif context.console.live and not interactive:
            stderr = subprocess.PIPE  # It goes through the console, which has a status line.
        try:
            with open_files_lock:
                self._process = subprocess.Popen(
                    argv,
                    env={**env, MARK: f"{env.get(MARK, '')} {mark}".strip()},
                    bufsize=0,
                    stdin=stdin.open() if stdin else subprocess.DEVNULL,
                    stdout=None if interactive else write_end,
                    stderr=stderr,
                    process_group=None if self._shares_group else 0,
                )
        except OSError:
            self._stdout.close()
            if stdin:
                stdin.close()
            raise
        finally:
            os.close(write_end)
        context.watchdog.watch(mark, self._process.pid)
        self._tree = ProcessTree(self._process.pid, mark)
        self._stopped = ""
        self._due_signals: list[tuple[float, signal.Signals]] = []

    def wait(
        self,
        on_output: Callable[[bytes], None],
        timeout_seconds: float,
        must_stop: Callable[[], bool | str] = lambda: False,
        pause: Callable[[], float] = lambda: 0.25,
    ) -> Exit:
        """Pass the child's output to `on_output` until it exits or is stopped, and say how.

        A `timeout_seconds` of 0 means no timeout. `must_stop` returns a cause to stop the child, or
        True for "limit". It is asked after output, and after `pause()` seconds without any.
        """
        process = self._process
        console = self._context.console
        # Each pipe with what takes its bytes, and where those end up.
        pipes = {self._stdout.fileno(): (on_output, STDOUT if self._stdin else STDERR)}
        if process.stderr:
            pipes[process.stderr.fileno()] = (lambda data: console.write(STDERR, data), STDERR)
        deadline = time.monotonic() + (timeout_seconds or math.inf)
        try:
            while process.poll() is None:
                self._tree.keep_track()
                self._stop_if_due(deadline, must_stop)
                pause_seconds = pause()
                longest_wait = 0.05 if self._stopped else deadline - time.monotonic()
                self._pump(pipes, min(pause_seconds, longest_wait))
            if self._context.signals.received and not self._stopped:
                self._stop("cancelled")  # Ctrl-C reached it first, but maybe not its tools
            # Whatever holds the pipes open, the child's exit is the end. All that it wrote is read.
            for _ in range(math.ceil(unread_bytes(self._stdout.fileno()) / _CHUNK) + 1):
                self._pump(pipes, 0, draining=True)
            linger = time.monotonic() + _LINGER_SECONDS
            while pipes and (left := linger - time.monotonic()) > 0:
                self._pump(pipes, left, draining=True)
        finally:
            if self._stopped or process.poll() is None:
                self._end_tree()
            self._context.watchdog.watch()
            if self._stdin:
                self._stdin.close()
            self._release(pipes)
        status = process.wait()
        return Exit(shell_status(status), self._stopped)

    @property
    def pid(self) -> int:
        """The child's process id."""
        return self._process.pid

    def may_be_exiting(self) -> bool:
        """Return whether the child has exited, or is busy and so may be on its way out."""
        return self._tree.is_busy() or self._process.poll() is not None

    def _pump(
        self,
        pipes: dict[int, tuple[Callable[[bytes], None], int]],
        timeout: float,
        draining: bool = False,
    ) -> None:
        """Wait up to `timeout`, and move one round of input and output.

        When `draining`, the child has exited: it gets no input, and its output is read however slow
        our own reader is.
        """
        console = self._context.console
        signals = self._context.signals
        to_read: list[int] = []
        to_write: list[int] = []
        if self._stdin and not draining:
            to_read, to_write = self._stdin.advance()
        open_pipes = [fd for fd, (_, sink) in pipes.items() if draining or console.has_room(sink)]
        if len(open_pipes) < len(pipes):
            timeout = min(timeout, 0.005)
        ready = select.select([signals.fd, *open_pipes, *to_read], to_write, [], max(0, timeout))[0]
        for fd in ready:
            if fd == signals.fd:
                signals.drain()
            elif fd in pipes:
                if data := os.read(fd, _CHUNK):
                    on_data, _ = pipes[fd]
                    on_data(data)
                else:
                    del pipes[fd]

    def _stop_if_due(self, deadline: float, must_stop: Callable[[], bool | str]) -> None:
        """Begin to stop the child if there is a cause, and send the signals that are due."""
        if not self._stopped:
            if self._context.signals.received:
                self._stop("cancelled")
            elif time.monotonic() >= deadline:
                self._stop("timeout")
            elif cause := must_stop():
                self._stop("limit" if cause is True else cause)
        while self._due_signals and self._due_signals[0][0] <= time.monotonic():
            _, number = self._due_signals.pop(0)
            self._send(number)

    def _stop(self, why: str) -> None:
        """Record why the child is stopped, and schedule SIGINT, SIGTERM and SIGKILL."""
        self._stopped = why
        now = time.monotonic()
        if self._process.returncode is None:
            self._tree.remember_descendants()
        # Ctrl-C has reached the whole group, and a second one makes agents quit without a report.
        by_ctrl_c = self._shares_group and self._context.signals.received == signal.SIGINT
        self._due_signals = [
            (now + (1 if by_ctrl_c else 0), signal.SIGINT),
            (now + _SECONDS_TO_SIGTERM, signal.SIGTERM),
            (now + _SECONDS_TO_SIGKILL, signal.SIGKILL),
        ]

    def _send(self, number: signal.Signals) -> None:
        if number != signal.SIGINT:
            self._tree.send(number)
            return
        if self._shares_group:
            self._tree.send(number, only_group=os.getpgrp())
        with suppress(OSError):  # `timeout` makes a group of its own, even on a terminal
            os.killpg(self._process.pid, number)

    def _end_tree(self) -> None:
        """End whatever is left of the child and its descendants, after a moment's grace."""
        if self._process.returncode is None:
            self._tree.remember_descendants()
        self._tree.end(grace_seconds=0.5)

    def _release(self, still_open: Mapping[int, object]) -> None:
        """Close the child's pipes, but go on reading those that another process still holds."""
        for pipe in (self._stdout, self._process.stderr):
            if pipe and pipe.fileno() in still_open:
                # A server that the child left running would die of SIGPIPE at its next log line.
                threading.Thread(target=_discard, args=(pipe,), daemon=True).start()
            elif pipe:
                pipe.close()


def _discard(pipe: IO[bytes]) -> None:
    """Read a pipe to its end, and warn if usage comes through it, as that is not counted."""
    warnings = Warnings()
    with pipe:
        while data := pipe.read(_CHUNK):
            if _USAGE.search(data):
                warnings.once(
                    "usage that was printed after the agent had exited is not counted; "
                    "have the agent's script wait for what it starts"
                )


def pass_through(argv: Sequence[str]) -> int:
    """Run an agent's subcommand that asks no model, unrecorded, and return its exit status."""
    try:
        process = subprocess.Popen(argv, env=child_environment())
    except OSError as error:
        return report_failed_start(argv[0], error)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches it from the terminal.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: process.send_signal(received))
    return shell_status(process.wait())
