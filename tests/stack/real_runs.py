"""Runs of the real command, around an agent that only prints what it is told to."""

import json
import os
from pathlib import Path

NEVER_PASSES = ("--max-iterations", "5", "--validate", "false")


def start(stack, name, script, *flags, grpc=False):
    common = ("--name", name, "--quiet", "--export-timeout", "30")
    return stack.command("run", *common, *flags, "--", "sh", "-c", script, grpc=grpc)


def run(stack, name, cost, *flags, grpc=False):
    """Returns its metrics.json."""
    script = "true" if cost is None else f"""echo '{{"total_cost_usd": {cost}}}'"""
    start(stack, name, script, *flags, grpc=grpc).wait()
    return metrics(name)


def metrics(name):
    files = Path(os.environ["FULLSEND_OTEL_DIR"]).glob("*/metrics.json")
    (found,) = (each for path in files if (each := json.loads(path.read_text()))["agent"] == name)
    return found


def send_all_again(stack):
    markers = list(Path(os.environ["FULLSEND_OTEL_DIR"]).glob("*/delivered"))
    assert markers
    for marker in markers:
        marker.unlink()
    assert stack.command("send").wait() == 0
