"""Unruly children, signals and terminals."""

import os
import pty
import signal
import socket
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from support import COMMAND, cli, costing, metrics, python, root_span, run_dir, spans, wait_for

STUBBORN = """
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    in_own_session = subprocess.Popen(["sleep", "100"], start_new_session=True, env={})
    orphan = subprocess.check_output("setsid sleep 100 >/dev/null & echo $!", shell=True, text=True)
    open("pids", "w").write(f"{os.getpid()} {in_own_session.pid} {orphan}")
    cost(2)
    time.sleep(100)
"""


def gone():
    def running(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        return False

    return not any(map(running, Path("pids").read_text().split()))


def start(*args, **kwargs):
    kwargs = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, **kwargs}
    return subprocess.Popen([*COMMAND, "run", *map(str, args)], **kwargs)


def test_a_timeout_ends_the_whole_tree_and_the_run_unmarked():
    flags = ["--timeout-minutes", 0.05, "--soft-cap", "--max-cost-usd", 1, "--max-iterations", 3]
    assert cli("run", *flags, *python(STUBBORN)).returncode == 124
    assert gone()
    found = metrics()
    assert found["stop_reason"] == "timeout"
    assert found["iterations"] == 1
    assert found["total_cost_usd"] == 2
    assert "over_budget" not in found
    assert spans(name="agent")[0]["attributes"]["exit_code"] == -1


def test_work_that_was_done_before_a_hang_is_still_validated():
    agent = ["sh", "-c", "touch done; printf '{\"total_cost_usd\": 1}'; sleep 100"]
    done = cli("run", "--timeout-minutes", 0.02, "--validate", "test -f done", *agent)
    assert done.returncode == 0
    assert metrics()["total_cost_usd"] == 1


def test_an_agent_that_exits_0_at_its_timeout_is_not_verified():
    agent = ["sh", "-c", "trap 'exit 0' INT; sleep 100"]
    assert cli("run", "--timeout-minutes", 0.02, *agent).returncode == 124


def test_validation_has_a_timeout():
    flags = ["--validate", "trap 'exit 0' INT; sleep 100", "--validate-timeout-minutes", 0.01]
    assert cli("run", *flags, "true").returncode == 1
    assert spans(name="validation")[0]["status"]["message"] == "timed out"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_cancels_the_run(number, collector):
    flags = ["--max-cost-usd", 1, "--max-iterations", 3, "--validate", "touch validated"]
    # The tests themselves may run under nohup, and a child inherits an ignored SIGHUP.
    heed = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    env = os.environ | collector.env
    with start(*flags, *python(STUBBORN), env=env, preexec_fn=heed) as wrapper:
        wrapper.stdout.readline()
        wrapper.send_signal(number)
        assert wrapper.wait(60) == 128 + number
    assert gone()
    found = metrics()
    assert found["stop_reason"] == "cancelled"
    assert found["iterations"] == 1
    assert found["spend_usd"] == 2
    assert ("over_budget" in found) is False
    assert Path("validated").exists() is False
    assert cli("send", env=collector.env).returncode == 0
    ended = collector.named("agent") + collector.named("run")
    assert [span["status"]["message"] for span in ended] == ["cancelled"] * 2


def test_a_cancelled_agent_can_report_its_cost_first():
    agent = """
        try:
            print("working", flush=True)
            while True: time.sleep(0.01)
        except KeyboardInterrupt:
            cost(3)
    """
    with start(*python(agent)) as wrapper:
        wrapper.stdout.readline()
        wrapper.terminate()
        assert wrapper.wait(60) == 143
    assert metrics()["total_cost_usd"] == 3
    assert metrics()["outcome"] == "failed"


def test_a_signal_during_validation_starts_no_retry():
    done = cli("run", "--max-iterations", 3, "--validate", "kill $PPID; sleep 100", *costing(1))
    assert done.returncode == 143
    assert metrics()["iterations"] == 1


@pytest.mark.parametrize("whole_group", [False, True])
def test_the_agent_does_not_outlive_a_killed_wrapper(whole_group):
    behind_a_script = ["sh", "-c", '"$@"; true', "sh", *python(STUBBORN)]
    with start(*behind_a_script, start_new_session=True) as wrapper:
        wrapper.stdout.readline()
        assert not gone()
        (os.killpg if whole_group else os.kill)(wrapper.pid, signal.SIGKILL)
    wait_for(gone)


def test_a_background_process_that_holds_the_pipe_is_neither_awaited_nor_killed():
    done = cli("run", "sh", "-c", "sleep 100 2>/dev/null & echo $! > pids")
    assert done.returncode == 0
    assert gone() is False
    os.kill(int(Path("pids").read_text()), signal.SIGKILL)


def test_a_cost_that_comes_after_the_agents_exit_is_warned_of():
    late = '(until [ -f exited ]; do sleep 0.05; done; "$@") &'
    validation = "touch exited; until grep -q 'not counted' words; do sleep 0.05; done"
    flags = ["--validate", validation, "--validate-timeout-minutes", 0.5]
    with (
        open("words", "w") as words,
        start(*flags, "sh", "-c", late, "sh", *costing(2), stderr=words) as wrapper,
    ):
        assert wrapper.wait(60) == 0
    assert "printed after the agent had exited" in Path("words").read_text()


def test_a_signal_cuts_short_the_wait_for_a_collector():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        with start("--export-timeout", 1000, "true", env=os.environ | env) as wrapper:
            wait_for(lambda: list(Path("runs").glob("*/metrics.json")))
            wrapper.terminate()
            assert wrapper.wait(60) == 0


@pytest.mark.parametrize("closed", ["<&-", ">&-", "2>&-"])
def test_a_standard_descriptor_may_be_closed(closed):
    argv = [*COMMAND, "run", "--max-iterations", "2", "sh", "-c", 'cat; "$@"', "sh", *costing(1)]
    subprocess.run(["sh", "-c", f'"$@" {closed}', "sh", *argv], input=b"", timeout=60, check=True)
    assert metrics()["total_cost_usd"] == 1


def test_a_single_iteration_leaves_unread_input_to_the_caller():
    argv = ["sh", "-c", '"$@"; cat', "sh", *COMMAND, "run", "sleep", "0.2"]
    assert subprocess.check_output(argv, input=b"next line") == b"next line"


def test_both_pipes_flooding():
    agent = """
        for _ in range(300):
            sys.stdout.write("o" * 65536); sys.stderr.write("e" * 65536)
        print(); cost(1)
    """
    done = cli("run", "--no-proxy", *python(agent))
    assert done.stdout.startswith("o" * 300 * 65536 + "\n")
    assert done.stderr.startswith("e" * 300 * 65536 + "fullsend-otel")
    assert metrics()["total_cost_usd"] == 1


def test_a_reader_that_closes_early_loses_no_cost():
    with start(*python("print(('x' * 99 + '\\n') * 100_000); cost(1)")) as wrapper:
        wrapper.stdout.readline()
        wrapper.stdout.close()
    assert wrapper.returncode == 0
    assert metrics()["total_cost_usd"] == 1


def test_a_reader_that_stalls_does_not_stop_the_timeout():
    agent = python("cost(1)\nwhile True: print('x' * 1000)")
    with start("--timeout-minutes", 0.03, *agent, stderr=subprocess.STDOUT) as wrapper:
        assert wrapper.wait(60) == 124
    assert metrics()["total_cost_usd"] == 1


def test_a_20_mb_line_with_odd_characters_is_read():
    agent = r"""
        text = "x" * 20_000_000 + "\u2028\\ud83d"
        sys.stdout.buffer.write(('{"text": "%s", "total_cost_usd": 1.5}' % text).encode())
    """
    assert cli("run", "--quiet", *python(agent)).returncode == 0
    assert metrics()["total_cost_usd"] == 1.5


def test_a_line_past_the_limit_passes_unread_in_flat_memory():
    agent = "for _ in range(400): sys.stdout.write('x' * 2**20)\nprint(); cost(1)"
    with start(*python(agent), stderr=subprocess.PIPE) as wrapper:
        size = peak = 0
        while chunk := wrapper.stdout.read1(2**20):
            size += len(chunk)
            peak = max(peak, psutil.Process(wrapper.pid).memory_info().rss)
        assert b"over 64 MiB" in wrapper.stderr.read()
    assert (size > 400 * 2**20) is True
    assert (peak < 200 * 2**20) is True
    assert metrics()["total_cost_usd"] == 1
    (run_dir() / "iteration-1/output.jsonl").unlink()


def test_agent_text_cannot_inject_escapes_or_workflow_commands():
    agent = r"""
        model = "m\x1b[2J\n::error::x ##[error]y"
        usage = {"input_tokens": 5}
        print(json.dumps({"type": "assistant", "message": {"model": model, "usage": usage}}))
    """
    words = cli("run", "--max-cost-usd", 1, *python(agent)).stderr
    assert "has no known price" in words
    assert not any(danger in words for danger in ("\x1b", "::error", "##["))


class Terminal:
    """The command in the foreground of a pseudo-terminal."""

    def __init__(self, *args):
        self.fd, inner = pty.openpty()
        take_terminal = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
        argv = [COMMAND[0], "-c", take_terminal, *COMMAND, "run", *args]
        self.process = subprocess.Popen(argv, stdin=inner, env=os.environ | {"TERM": "xterm"})
        os.close(inner)
        self.screen = b""

    def read_until(self, text):
        while text not in self.screen:
            self.screen += os.read(self.fd, 4096)

    def finish(self):
        self.read_until(b"trace: ")
        status = self.process.wait(60)
        os.close(self.fd)
        return status


def test_a_child_reads_from_the_terminal_under_a_live_spend_line():
    agent = "cost(0.25); print('got', input(), open('/dev/tty').readline())"
    terminal = Terminal("--max-cost-usd", "2", *python(agent))
    terminal.read_until(b"$0.25 so far of a $2.00 cap")
    os.write(terminal.fd, b"one\ntwo\n")
    assert terminal.finish() == 0
    assert b"got one two" in terminal.screen


def test_ctrl_c_reaches_the_agent_once():
    agent = """
        seen = []
        signal.signal(signal.SIGINT, lambda *_: seen.append(1))
        print("ready", flush=True)
        while not seen: time.sleep(0.01)
        time.sleep(0.2)
        cost(len(seen))
    """
    terminal = Terminal(*python(agent))
    terminal.read_until(b"ready")
    os.write(terminal.fd, b"\x03")
    assert terminal.finish() == 130
    assert root_span()["attributes"]["total_cost_usd"] == 1


def test_our_line_starts_a_new_one_in_a_log_that_has_both_streams():
    with start("--no-proxy", "printf", "half a line", stderr=subprocess.STDOUT) as wrapper:
        assert wrapper.stdout.readline() == b"half a line\n"
