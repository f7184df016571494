"""Measures the stack at so many runs a day: `make bench-stack`.

Today's runs go through the real Collector in one burst. The six days before are copies of the
series that this made, loaded with promtool.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from local_stack import program

from stack.grafana_queries import PANELS, ask
from stack.handmade import Trace, request
from stack.watched import WatchedStack, eventually

DAYS = 7
USD_A_RUN = 0.75
ROUNDS = 3


def send_runs(stack, count):
    """Three iterations each, with a label and a work item; one in twenty is over budget."""
    for number in range(count):
        trace = Trace(
            f"agent-{number % 10}",
            hours_ago=23 * number / count,
            work_item_id=f"item-{number // 2}",
            **{"label.repo": f"repo-{number % 50}"},
        )
        iterations = (trace.iteration(n, USD_A_RUN * n / 3) for n in (1, 2, 3))
        stack.send(request(*iterations, trace.root(USD_A_RUN, over_budget=number % 20 == 0)))
    stack.drain(seconds=600)


def add_history(stack):
    today = stack.api("query", query='last_over_time({__name__=~"fullsend_.*"}[1h])')["result"]
    stack.stop("prometheus")
    path = stack.directory / "day.txt"
    for day in range(1, DAYS):
        shift = day * 86400 + 1800
        with path.open("w") as file:
            file.writelines(_shifted(series, shift) for series in today)
            file.write("# EOF\n")
        load = ["tsdb", "create-blocks-from", "openmetrics", path, stack.directory / "prometheus"]
        subprocess.run([program("promtool"), *load], check=True, capture_output=True)
    stack.start("prometheus")
    return len(today)


def _shifted(series, seconds):
    labels, (when, value) = dict(series["metric"]), series["value"]
    name = labels.pop("__name__")
    for key in ("trace_id", "run_id"):
        labels[key] += f"-{seconds}"
    value = float(value) - (seconds if name == "fullsend_end_time_seconds" else 0)
    pairs = ",".join(f"{key}={json.dumps(text)}" for key, text in labels.items())
    return f"{name}{{{pairs}}} {value} {int(when) - seconds}\n"


def peak_mib(stack, component):
    status = Path(f"/proc/{stack.processes[component].pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def rule_seconds(stack):
    """Each group's median, as Prometheus itself timed it."""
    seen = {}

    def enough():
        for group in stack.rule_groups():
            if group["evaluationTime"]:
                seen.setdefault(group["name"], {})[group["lastEvaluation"]] = group[
                    "evaluationTime"
                ]
        time.sleep(1)
        return len(seen) == len(stack.configs["rules.yml"]["groups"]) and all(
            len(times) >= ROUNDS for times in seen.values()
        )

    eventually(enough, seconds=900)
    return {name: statistics.median(times.values()) for name, times in sorted(seen.items())}


def panel_seconds(stack, title):
    start = time.perf_counter()
    assert ask(stack, title, hours=DAYS * 24) or "shared budget" in title
    return time.perf_counter() - start


def measure(directory, runs):
    stack = WatchedStack(directory)
    for group in stack.configs["rules.yml"]["groups"]:
        group["interval"] = "15s"
    with stack:
        start = time.perf_counter()
        send_runs(stack, runs)
        yield "Runs taken in a second", f"{runs / (time.perf_counter() - start):.0f}"
        yield "Collector's peak memory", f"{peak_mib(stack, 'collector'):.0f} MiB"
        yield "Series a day", f"{add_history(stack):,}"
        for name, seconds in rule_seconds(stack).items():
            yield f"Rule group {name}", f"{seconds:.3f} s"
        assert sum(stack.values("agent:fullsend_spend_usd:24h").values()) == runs * USD_A_RUN
        yield "Prometheus's peak memory, rules only", f"{peak_mib(stack, 'prometheus'):.0f} MiB"
        times = {title: panel_seconds(stack, title) for title in PANELS}
        yield "Median panel", f"{statistics.median(times.values()):.1f} s"
        yield f"Slowest panel, {max(times, key=times.get)}", f"{max(times.values()):.1f} s"
        yield "Prometheus's peak memory, panels too", f"{peak_mib(stack, 'prometheus'):.0f} MiB"
        assert float(ask(stack, "Known spend")[0]["value"][1]) == DAYS * runs * USD_A_RUN


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=int, default=[1000, 10000], help="runs a day")
    for runs in parser.parse_args().runs:
        print(f"{runs:,} runs a day, {psutil.cpu_count()} cores, load {psutil.getloadavg()[0]:.1f}")
        with tempfile.TemporaryDirectory() as directory:
            for figure in measure(Path(directory), runs):
                print("  {:<45}{}".format(*figure), flush=True)
