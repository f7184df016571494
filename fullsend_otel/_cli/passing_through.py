"""Runs an agent's subcommand that asks no model, as if fullsend-otel were not there."""

from __future__ import annotations

import errno
import signal
import subprocess
from collections.abc import Sequence

from fullsend_otel._log import log
from fullsend_otel._run.environment import child_environment


def pass_through(argv: Sequence[str]) -> int:
    """Returns its exit status, as a shell gives it. No run is recorded, and nothing is reserved."""
    try:
        process = subprocess.Popen(argv, env=child_environment())
    except OSError as error:
        log.error(f"cannot start {argv[0]}: {error.strerror}")
        return 127 if error.errno == errno.ENOENT else 126
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches it from the terminal.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: process.send_signal(received))
    status = process.wait()
    return 128 - status if status < 0 else status
