"""Runs of the real command, around an agent that only prints what it is told to."""

import json
import os
from pathlib import Path

NEVER_PASSES = ("--max-iterations", "5", "--validate", "false")


def claude_message(output_tokens):
    """A line of Claude Code's stream, priced at $15 a million output tokens."""
    usage = {"input_tokens": 0, "output_tokens": output_tokens}
    message = {"id": "m1", "model": "claude-sonnet-4-5", "usage": usage, "content": []}
    return json.dumps({"type": "assistant", "message": message, "session_id": "s"})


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
