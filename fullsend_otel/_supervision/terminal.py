"""Leaves the terminal to an interactive agent."""

from __future__ import annotations

import os
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fullsend_otel._supervision.console import STDOUT, Console
from fullsend_otel._supervision.signals import Signals

_STDIN = 0


def at_terminal() -> bool:
    return os.isatty(_STDIN) and os.isatty(STDOUT)


@contextmanager
def handed_over(console: Console, signals: Signals) -> Iterator[None]:
    """Ctrl-C is the agent's alone, and our lines wait, as they would garble its screen."""
    with console.keeping_lines(), signals.ignoring_interrupts():
        modes = termios.tcgetattr(_STDIN)
        try:
            yield
        finally:
            with suppress(termios.error):  # An agent that is killed leaves the terminal raw.
                termios.tcsetattr(_STDIN, termios.TCSANOW, modes)
