"""How long the command can hold up a job when something else has failed. The worst of five."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from measure import COMMAND
from support import wait_for
from support.collector import GrpcCollector, HttpCollector

STUBBORN_AGENT = ["sh", "-c", "trap '' INT TERM; echo $$; exec sleep 60"]
PROTOCOLS = {HttpCollector: "HTTP", GrpcCollector: "gRPC"}
FAULTS = {"closed": "refuses the connection", "hang": "hangs", "503": "is always busy"}


def start(*arguments, env):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([COMMAND, "run", *arguments], env=os.environ | env, **pipes)


def seconds(job):
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def whole_run(*flags, env):
    return seconds(lambda: start(*flags, "true", env=env).communicate())


def cancel(env):
    with start(*STUBBORN_AGENT, env=env) as wrapper:
        wrapper.stdout.readline()
        wrapper.terminate()
        return seconds(wrapper.wait)


def orphan():
    def gone():
        try:
            return agent.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    with start(*STUBBORN_AGENT, env={}) as wrapper:
        agent = psutil.Process(int(wrapper.stdout.readline()))
        wrapper.send_signal(signal.SIGKILL)
        return seconds(lambda: wait_for(gone))


def show(what, limit, measure):
    worst = max(measure() for _ in range(5))
    verdict = "met" if worst <= limit else "MISSED"
    print(f"{what:<64}{worst:5.2f} s  limit {limit} s: {verdict}", flush=True)


def dead_collector(kind, mode):
    with kind() as collector:
        collector.mode, env = mode, collector.env
        if mode == "closed":
            collector.stop()
        what = f"added to exit by a collector that {FAULTS[mode]}, {PROTOCOLS[kind]}"
        show(
            what, 0.5 if mode == "closed" else 10.5, lambda: whole_run(env=env) - whole_run(env={})
        )
        if mode == "hang":
            show("  SIGTERM to exit, with an agent that ignores signals", 7, lambda: cancel(env))


def silent_store(budgets):
    budgets.write_text("budgets: [{name: all, max_cost_usd: 1}]")
    with socket.create_server(("127.0.0.1", 0)) as server:
        env = {"FULLSEND_OTEL_STORE": f"postgresql://127.0.0.1:{server.getsockname()[1]}/budgets"}
        what = "refusal when the budget store never answers"
        show(what, 5, lambda: whole_run("--budgets", budgets, env=env))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"FULLSEND_OTEL_DIR": scratch, "no_proxy": "127.0.0.1"}
        for kind in PROTOCOLS:
            for mode in FAULTS:
                dead_collector(kind, mode)
        show("SIGKILL of the wrapper to the agent's death", 5, orphan)
        silent_store(Path(scratch, "budgets.yaml"))
