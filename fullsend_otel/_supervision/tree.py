"""Finds and ends all that a child has started, in whatever process group or session.

Run as a script, it is the guard that does so for a wrapper which has been killed.
"""

from __future__ import annotations

import math
import os
import signal
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

# A variable that every descendant inherits, so that an orphan can still be traced to its run.
MARK = "FULLSEND_OTEL_TREE"
# macOS hides the environment of its own programs, such as its shells, and so their mark.
_HIDES_MARKS = sys.platform == "darwin"
_TRACKING_SECONDS = 0.25


class ProcessTree:
    """A child and all its descendants, known by parent, process group or an inherited mark.

    One whose environment is hidden or empty is also known by a session that it shares with them.

    A `pid` of 0 means that the child's id is not known.
    """

    def __init__(self, pid: int, mark: str) -> None:
        self._pid = pid
        self._mark = mark
        self._known: set[psutil.Process] = set()
        # For `follow`: every process that it has looked at, and the members among them.
        self._examined: set[int] = set()
        self._members: dict[int, psutil.Process] = {}
        self._tracked_at = 0.0
        # When the oldest member that has been seen was started.
        self._started_at = math.inf

    def keep_track(self) -> None:
        """Record new members before their parents exit, on a system that may hide their marks."""
        if _HIDES_MARKS and time.monotonic() - self._tracked_at >= _TRACKING_SECONDS:
            self._tracked_at = time.monotonic()
            self._remember(self.follow())
            self._known = {each for each in self._known if each.pid in self._examined}

    def remember_descendants(self) -> None:
        """Record the child and its present descendants as members.

        This is quick, and is to be done before a signal breaks the chain of parents.
        """
        import psutil

        with suppress(psutil.Error):
            child = psutil.Process(self._pid)
            self._remember([child, *child.children(recursive=True)])

    def is_busy(self) -> bool:
        """Return whether a member is running or waiting for a disk, and so waits for no answer."""
        import psutil

        self.remember_descendants()
        for process in self._known:
            with suppress(psutil.Error):
                if process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                    return True
        return False

    def alive(self) -> list[psutil.Process]:
        """Return the living members, by a look at every process on the machine."""
        import psutil

        children: dict[int, list[psutil.Process]] = {}
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.status() != psutil.STATUS_ZOMBIE:
                    children.setdefault(process.ppid(), []).append(process)
                    if self._is_member(process):
                        found.append(process)
        self._remember(found)
        living = [each for some in children.values() for each in some]
        found += self._unmarked_beside(found, living)
        for process in found:
            found += children.pop(process.pid, [])
        self._known.update(found)
        return list(set(found))

    def follow(self) -> list[psutil.Process]:
        """Return the members, by a look at only the processes that are new since the last call."""
        import psutil

        pids = set(psutil.pids())
        self._members = {pid: each for pid, each in self._members.items() if pid in pids}
        for pid in sorted(pids - self._examined):
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process.ppid() in self._members or self._is_member(process):
                    self._members[pid] = process
        self._examined = pids
        return list(self._members.values())

    def send(self, number: signal.Signals, *, only_group: int | None = None) -> None:
        """Send a signal to every member, or to those in the process group `only_group`."""
        import psutil

        for process in self.alive():
            with suppress(psutil.Error, OSError):
                if only_group in (None, os.getpgid(process.pid)):
                    process.send_signal(number)

    def end(self, grace_seconds: float) -> None:
        """Send SIGTERM to every member, and SIGKILL to those left after `grace_seconds`."""
        self.send(signal.SIGTERM)
        deadline = time.monotonic() + grace_seconds
        while self.alive() and time.monotonic() < deadline:
            time.sleep(0.02)
        # More than once, as one may fork between being found and being killed.
        for _ in range(20):
            if not self.alive():
                return
            self.send(signal.SIGKILL)
            time.sleep(0.01)

    def _remember(self, members: list[psutil.Process]) -> None:
        import psutil

        self._known.update(members)
        for member in members:
            with suppress(psutil.Error):
                self._started_at = min(self._started_at, member.create_time())

    def _unmarked_beside(
        self, members: list[psutil.Process], living: list[psutil.Process]
    ) -> list[psutil.Process]:
        """Return the processes that show no environment, in the sessions that members have begun.

        A session with a process that is older than the tree, such as ours, is somebody else's.
        """
        import psutil

        sessions: dict[int, list[psutil.Process]] = {}
        for process in living if members else ():
            with suppress(OSError):
                sessions.setdefault(os.getsid(process.pid), []).append(process)
        sessions.pop(os.getsid(0), None)
        found = []
        for session in sessions.values():
            with suppress(psutil.Error, OSError):
                has_a_member = not set(members).isdisjoint(session)
                if has_a_member and all(it.create_time() >= self._started_at for it in session):
                    found += [process for process in session if not process.environ()]
        return found

    def _is_member(self, process: psutil.Process) -> bool:
        return (
            process in self._known
            or (self._pid > 0 and process.pid == self._pid)
            or (self._pid > 0 and os.getpgid(process.pid) == self._pid)
            or self._mark in process.environ().get(MARK, "").split()
        )


def _end_orphans(mark: str, pid: str = "0") -> None:
    tree = ProcessTree(int(pid), mark)
    if int(pid):
        tree.remember_descendants()
    tree.end(grace_seconds=1)


if __name__ == "__main__":
    _end_orphans(*sys.argv[1:])
