"""Kills runs at seeded random moments while the collector comes and goes, then checks `send`."""

import json
import os
import random
import signal
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import COMMAND, cli, wait_for
from support.collector import HttpCollector

# Each cost is noted, with the time, only after it has been printed.
AGENT = """
    echo started >> "$0"
    for total in 0.25 0.5 0.75 1; do
        echo "{\\"total_cost_usd\\": $total}"
        date +%s.%N >> "$0"
        sleep 0.15
    done
    exit 1
"""


def kill_runs(count, seed, folder):
    rng = random.Random(seed)
    plans = [
        (f"run-{number}", rng.uniform(0, 4), rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM]))
        for number in range(count)
    ]
    with HttpCollector() as collector:
        env = {**collector.env, "FULLSEND_OTEL_DIR": str(folder / "runs")}
        over = threading.Event()
        flapping = threading.Thread(target=flap, args=(collector, rng, over))
        flapping.start()
        with ThreadPoolExecutor(4) as pool:
            deaths = list(pool.map(lambda plan: run_and_kill(*plan, folder, env), plans))
        over.set()
        flapping.join()
        faults = [] if cli("send", env=env).returncode == 0 else ["send failed"]

    outcome = {"runs": count, "started": 0, "killed": 0, "usd_due": 0, "usd_delivered": 0}
    for (name, _, _), died in zip(plans, deaths, strict=True):
        if not (folder / name).exists():
            continue
        printed = [line for line in (folder / name).read_text().split() if line != "started"]
        due = 0.25 * sum(float(moment) < died - 1 for moment in printed)
        roots = [s for s in collector.named("run") if s["attributes"]["fullsend.agent"] == name]
        if len({root["spanId"] for root in roots}) != 1:
            faults.append(f"{name} has {len(roots)} roots")
            continue
        delivered = roots[0]["attributes"]["total_cost_usd"]
        if not due <= delivered <= 0.25 * (len(printed) + 1):
            faults.append(f"{name} has ${delivered} of ${due}")
        outcome["started"] += 1
        outcome["killed"] += roots[0]["attributes"]["fullsend.stop_reason"] == "killed"
        outcome["usd_due"] += due
        outcome["usd_delivered"] += delivered
    return {**outcome, "faults": faults}


def flap(collector, rng, over):
    while not over.wait(rng.uniform(0.2, 1)):
        collector.mode = rng.choice(["ok", "ok", "503"])
        collector.stop()
        over.wait(rng.uniform(0, 1))
        collector.start()
    collector.mode = "ok"


def run_and_kill(name, delay, number, folder, env):
    flags = ["--name", name, "--max-iterations", "99", "--quiet"]
    with subprocess.Popen(
        [*COMMAND, "run", *flags, "sh", "-c", AGENT, folder / name],
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        if delay < 1:  # while the command starts
            time.sleep(delay)
        else:  # while the agent works, however slow the start was
            wait_for((folder / name).exists)
            time.sleep(delay - 1)
        died = time.time()
        process.send_signal(number)
    return died


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        result = kill_runs(100, 1, Path(scratch))
    print(json.dumps(result, indent=2))
    raise SystemExit(bool(result["faults"]))
