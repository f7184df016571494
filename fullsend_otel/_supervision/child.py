"""Runs one process to its end, or ends it."""

from __future__ import annotations

import errno
import fcntl
import math
import os
import re
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from fullsend_otel._log import Warnings, log
from fullsend_otel._supervision.console import STDERR, STDOUT, Console
from fullsend_otel._supervision.guard import Guard
from fullsend_otel._supervision.signals import Signals
from fullsend_otel._supervision.stdin import Replay, unread_bytes
from fullsend_otel._supervision.tree import MARK, Tree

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


@dataclass
class ChildContext:
    """What all children of one run share."""

    console: Console
    signals: Signals
    guard: Guard
    # Goes into each child's environment, to tell this run's processes from others.
    mark: str = field(default_factory=lambda: os.urandom(8).hex())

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
        context.guard.watch(mark)
        read_end, write_end = _large_pipe()
        self._stdout = open(read_end, "rb", buffering=0)  # noqa: SIM115
        stderr: int | None = None
        if not stdin:
            stderr = write_end
        elif context.console.live and not interactive:
            stderr = subprocess.PIPE  # It goes through the console, which has a status line.
        try:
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
        context.guard.watch(mark, self._process.pid)
        self._tree = Tree(self._process.pid, mark)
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
            self._context.guard.watch()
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
