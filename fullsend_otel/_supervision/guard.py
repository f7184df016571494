"""A watchdog process that ends the running child if this process is killed."""

from __future__ import annotations

import subprocess
import sys
from contextlib import suppress

from fullsend_otel._log import log
from fullsend_otel._run.environment import child_environment
from fullsend_otel._supervision import tree

# A shell waits, at almost no cost, for our end of the pipe to close. Python starts only if the
# last line by then names a child. PR_SET_PDEATHSIG would miss an agent behind a script.
_SCRIPT = 'while read -r line; do child=$line; done; [ -z "$child" ] || exec "$0" -P "$1" $child'


class Guard:
    """A process that outlives a SIGKILL of ours, to end the child that was running."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT, sys.executable, tree.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                env=child_environment(),
                start_new_session=True,
            )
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
