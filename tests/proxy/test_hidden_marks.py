"""Processes whose environment shows no mark, as is so of the system's shells on macOS."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from fullsend_otel._supervision import tree

from support import wait_for


@pytest.mark.parametrize("sign", ["it was seen before its parent left", "its child has the mark"])
def test_a_detached_shell_is_still_a_member(sign, monkeypatch):
    monkeypatch.setattr(tree, "_HIDES_MARKS", True)
    monkeypatch.setattr(tree, "_TRACKING_SECONDS", 0)
    has_marked_child = "mark" in sign
    mark = os.urandom(8).hex()
    variable = f"{tree.MARK}={mark}" if has_marked_child else ""
    Path("loop").write_text(f"{variable} sleep 60 & echo $! >child; wait")
    script = "read line; env -i setsid sh -c 'env -i sh loop & echo $! >shell; read line'"
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, bufsize=0) as agent:
        members = tree.ProcessTree(agent.pid, mark)
        members.keep_track()
        agent.stdin.write(b"\n")
        files = Path("shell"), Path("child")
        wait_for(lambda: all(file.exists() and file.read_text() for file in files))
        shell, child = (psutil.Process(int(file.read_text())) for file in files)
        wait_for(lambda: child.name() == "sleep")
        if not has_marked_child:
            members.keep_track()
    try:
        assert set(members.alive()) == {shell, child}
    finally:
        for process in (shell, child):
            with suppress(psutil.Error):
                process.kill()


def test_a_shell_that_is_older_than_the_run_is_no_member_for_starting_a_marked_process():
    mark = os.urandom(8).hex()
    script = f"read line; {tree.MARK}={mark} sleep 60 & echo $!; wait"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(
        ["/bin/sh", "-c", script], env={}, start_new_session=True, **pipes
    ) as old:
        subprocess.run(["sleep", "0.05"], check=True)  # Start times are kept in hundredths.
        old.stdin.write(b"\n")
        marked = psutil.Process(int(old.stdout.readline()))
        try:
            assert wait_for(tree.ProcessTree(0, mark).alive) == [marked]
        finally:
            marked.kill()
