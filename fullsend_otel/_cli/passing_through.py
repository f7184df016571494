"""Runs an agent's subcommand that asks no model, as if fullsend-otel were not there."""

from __future__ import annotations

import signal
import subprocess
from collections.abc import Sequence

from fullsend_otel._run.environment import child_environment
from fullsend_otel._supervision.process import report_failed_start, shell_status


def pass_through(argv: Sequence[str]) -> int:
    """Run the command with no record or reservation, and return its exit status."""
    try:
        process = subprocess.Popen(argv, env=child_environment())
    except OSError as error:
        return report_failed_start(argv[0], error)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches it from the terminal.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: process.send_signal(received))
    return shell_status(process.wait())
