"""Leaves the terminal to an interactive agent."""

from __future__ import annotations

import os
import subprocess
import termios
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from fullsend_otel._sources.launchers import with_words
from fullsend_otel._supervision.console import STDOUT, Console
from fullsend_otel._supervision.signals import Signals

_STDIN = 0


def at_terminal() -> bool:
    """Return whether our stdin and stdout are both a terminal."""
    return os.isatty(_STDIN) and os.isatty(STDOUT)


def with_flag_if_known(argv: Sequence[str], flag: str) -> Sequence[str]:
    """Add `flag` to a command, unless the command's `--help` runs and does not list it.

    An older release of the agent, or another of its subcommands, would refuse the flag.
    """
    if not flag:
        return argv
    with suppress(OSError, subprocess.TimeoutExpired):
        help_run = subprocess.run(
            with_words(argv, "--help"), input=b"", capture_output=True, timeout=20
        )
        if flag.encode() not in help_run.stdout:
            return argv
    return with_words(argv, flag)


@contextmanager
def handed_over(console: Console, signals: Signals) -> Iterator[None]:
    """Give the terminal to the agent for the block, and restore its modes afterwards.

    Ctrl-C is the agent's alone, and our own lines wait, as they would garble its screen.
    """
    with console.deferring_lines(), signals.ignoring_interrupts():
        modes = termios.tcgetattr(_STDIN)
        try:
            yield
        finally:
            with suppress(termios.error):  # An agent that is killed leaves the terminal raw.
                termios.tcsetattr(_STDIN, termios.TCSANOW, modes)
