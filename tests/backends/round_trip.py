"""What the round trips share. The Makefile gives each a network of its own, so ports are free."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

# Claude Code with a subagent: several requests, tool calls, and cache reads and writes.
AGENT = ["/bin/cat", Path(__file__).parents[1] / "recordings/claude/subagent.jsonl"]
WHOLE_TREE = {
    (None, "run"),
    ("run", "agent"),
    ("run", "validation"),
    ("agent", "chat"),
    ("agent", "execute_tool"),
}


def eventually(attempt, seconds=600):
    """Backends store spans a moment after they accept them."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return attempt()
        except (OSError, AssertionError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def fetch(url, body=None):
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"content-type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        return reply.read()


@contextmanager
def serving(argv, env, health_url):
    with tempfile.TemporaryDirectory() as home:
        env = {"PATH": os.environ["PATH"], "HOME": home, **env}
        with subprocess.Popen(argv, cwd=home, env=env, start_new_session=True) as server:
            try:
                eventually(lambda: server.poll() is None and fetch(health_url))
                assert server.poll() is None, "the server exited"
                yield
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGTERM)


def run(agent, **settings):
    """Export a run of two iterations. Returns its metrics.json, and how many spans it has."""
    flags = ["-q", "--export-timeout", "60", "--max-iterations", "2", "--validate", "false"]
    env = {f"OTEL_EXPORTER_OTLP_{name.upper()}": value for name, value in settings.items()}
    with tempfile.TemporaryDirectory() as folder:
        argv = [sys.argv[1], "run", *flags, "--output-dir", folder, *agent]
        subprocess.run(argv, env=env, stdin=subprocess.DEVNULL)
        (directory,) = Path(folder).iterdir()
        lines = (directory / "run-telemetry.jsonl").read_bytes().splitlines()
        return json.loads((directory / "metrics.json").read_text()), len(lines)


def check_tree(spans, count):
    """`spans` are the id, the parent's id and the name of each."""
    assert len(spans) == count
    kinds = {span_id: name.split()[0] for span_id, _, name in spans}
    assert {(kinds.get(parent), kinds[span_id]) for span_id, parent, _ in spans} == WHOLE_TREE
