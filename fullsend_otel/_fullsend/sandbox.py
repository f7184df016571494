"""Controls fullsend's sandbox: answers an `openshell` of ours on PATH, and deletes the sandbox."""

from __future__ import annotations

import os
import select
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fullsend_otel._log import log
from fullsend_otel._supervision.process import start_cleanup_script

# For the calls that matter, the script asks us what to run. If we have been killed it gets no
# answer, so no agent starts and no work leaves the sandbox.
_OPENSHELL = """#!/bin/sh
case "$*" in
"sandbox create "*|"sandbox download "*|"sandbox exec "*) ;;
*) exec {real} "$@";;
esac
answer=$({python} -IS -c {ask} {socket} "$@" 2>/dev/null)
eval "${{answer:-echo 'fullsend-otel: refused, as the run has been stopped' >&2; exit 1}}"
"""
_ASK = r"""import os, socket, sys
gate = socket.socket(socket.AF_UNIX); gate.connect(sys.argv[1])
gate.sendall(os.fsencode("\0".join(sys.argv[2:]))); gate.shutdown(socket.SHUT_WR)
sys.stdout.buffer.write(gate.makefile("rb").read())"""
_STILL_THERE = 2
# Once its input closes, as it does if we are killed, this deletes the sandbox on the last line.
_DELETE = f"""while read -r line; do name=$line; done; [ -n "$name" ] || exit 0
for try in 1 2 3; do "$0" sandbox delete "$name" && exit 0; sleep 0.5; done
"$0" sandbox get "$name" && exit {_STILL_THERE}; exit 1"""


class Sandbox:
    """Intercepts fullsend's calls of `openshell`, and deletes the sandbox when it must stop.

    A watchdog process deletes it even if we are killed.
    """

    def __init__(self, folder: Path) -> None:
        """Put our `openshell` in `folder`, which is private and goes first on fullsend's PATH."""
        self.name = ""
        self.deleting = False
        # fullsend goes through our `openshell`.
        self.has_asked = False
        self._folder = folder
        self._copy: Path | None = None
        self._deletion: subprocess.Popen[bytes] | None = None
        real = shutil.which("openshell")
        self._real = os.path.abspath(real) if real else "openshell"
        self._watchdog = self._start_deleter()
        self._socket = socket.socket(socket.AF_UNIX)
        self._listening: list[socket.socket] = []
        with suppress(OSError):  # The follower warns when an agent starts without asking.
            self._socket.bind(str(folder / "socket"))
            self._socket.listen()
            self._listening.append(self._socket)
            if real:
                script = _OPENSHELL.format(
                    real=shlex.quote(self._real),
                    python=shlex.quote(sys.executable),
                    ask=shlex.quote(_ASK),
                    socket=shlex.quote(str(folder / "socket")),
                )
                (folder / "openshell").write_bytes(os.fsencode(script))
                (folder / "openshell").chmod(0o700)

    def wait_for_call(self, seconds: float) -> bool:
        """Wait up to `seconds` for a call of our `openshell`, and return whether one came."""
        return bool(select.select(self._listening, [], [], seconds)[0])

    def answer(self, decide: Callable[[list[str]], list[str] | None]) -> None:
        """Answer one call of our `openshell` with the shell command that it is to run.

        `decide` gives the arguments for the real `openshell`, or None to refuse the call.
        """
        with self._socket.accept()[0] as caller, caller.makefile("rb") as file:
            call = os.fsdecode(file.read()).split("\0")
            self.has_asked = True
            if "--name" in call[:-1]:
                self.named(call[call.index("--name") + 1])
            arguments = decide(call) if len(call) >= 2 else None
            if not arguments:
                return
            text = f"exec {shlex.join([self._real, *arguments])}"
            if self._copy:
                copy = shlex.quote(str(self._copy))
                self._copy = None
                text = f"mkfifo {copy}.pipe; tee {copy} <{copy}.pipe & {text} >{copy}.pipe"
            with suppress(OSError):  # A signal has ended the caller.
                caller.sendall(os.fsencode(text))

    def copy_output(self) -> Path:
        """Have the call that is being decided write its output to the returned file too."""
        self._copy = self._folder / os.urandom(8).hex()
        self._copy.touch()
        return self._copy

    def named(self, name: str) -> None:
        """Note the sandbox's name, and give it to the watchdog.

        Only the first name counts, because a later one may come from an agent or a script.
        """
        if not self.name:
            self.name = name
            _send_name(self._watchdog, name)

    def delete(self) -> None:
        """Start to delete the sandbox, without waiting.

        Only this stops the agent, which outlives its `openshell` client.
        """
        self.deleting = True
        if self.name and not self._deletion:
            self._deletion = self._start_deleter()
            _send_name(self._deletion, self.name, last=True)

    @property
    def delete_ended(self) -> bool:
        """Whether a deletion was asked for and is not in progress. It may have failed."""
        return self.deleting and (not self._deletion or self._deletion.poll() is not None)

    def close(self, delete: bool, seconds: float) -> None:
        """Stop answering calls, and delete the sandbox if `delete` is set or a deletion is due.

        Waits up to `seconds` for the deletion, which then goes on without us.
        """
        self._socket.close()
        # An earlier deletion may have failed, or come before the sandbox was there.
        again = (delete or self.deleting) and not (self._deletion and self._deletion.poll() == 0)
        _send_name(self._watchdog, self.name if again else "", last=True)
        with suppress(subprocess.TimeoutExpired):
            if self._watchdog.wait(seconds) == _STILL_THERE:
                log.error(f"the sandbox is still there; run: openshell sandbox delete {self.name}")

    def _start_deleter(self) -> subprocess.Popen[bytes]:
        """Start a process that, once its input closes, deletes the sandbox last named there."""
        return start_cleanup_script(_DELETE, self._real)


def _send_name(deleter: subprocess.Popen[bytes], name: str, last: bool = False) -> None:
    """Give a deleter the sandbox's name, or "" for none. The `last` name sets it off."""
    assert deleter.stdin
    with suppress(OSError, ValueError):  # It has ended, or has had its last line.
        deleter.stdin.write(os.fsencode(f"{name}\n"))
    if last:
        deleter.stdin.close()
