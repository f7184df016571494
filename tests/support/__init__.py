"""What the tests share: the command, agents to wrap, and traces in a form that reads well."""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
RECORDINGS = ROOT / "tests/recordings"
STORED = ROOT / "tests/stored/v1"
COMMAND = [sys.executable, "-m", "fullsend_otel"]
_FORKED = str(Path(__file__).with_name("forked.py"))
# Python reads these as it starts.
_START_UP_VARIABLES = ("PYTHON", "LC_", "LANG", "TZ")
_ENVIRONMENT, _starting = dict(os.environ), threading.Lock()


@functools.cache
def _fork_server():
    address = f"{tempfile.mkdtemp(dir='/tmp')}/socket"
    argv, pipe = [sys.executable, "-P", _FORKED, "serve", address], subprocess.PIPE
    server = subprocess.Popen(argv, stdin=pipe, stdout=pipe, env=_ENVIRONMENT, cwd=ROOT)
    assert server.stdout.readline()
    return server, address


def forked_command():
    """As `COMMAND`, but quick to start, and out of the reach of signals."""
    with _starting:
        return [sys.executable, "-IS", _FORKED, "call", _fork_server()[1]]


def cli(*args, env=None, **kwargs):
    """Run the command to its end. Its output is text unless `text=False`."""
    if "input" not in kwargs:
        kwargs.setdefault("stdin", subprocess.DEVNULL)
    kwargs = {"text": True, "capture_output": True, "timeout": 90, **kwargs}
    fresh = "preexec_fn" in kwargs or any(key.startswith(_START_UP_VARIABLES) for key in env or ())
    command = COMMAND if fresh else forked_command()
    return subprocess.run([*command, *map(str, args)], env={**os.environ, **(env or {})}, **kwargs)


def python(source):
    """The command line of a Python program that has `cost(usd)` and some modules at hand."""
    prelude = (
        "import json, os, signal, subprocess, sys, time\n"
        "def cost(usd): print(json.dumps({'total_cost_usd': usd}), flush=True)\n"
    )
    return [sys.executable, "-c", prelude + textwrap.dedent(source)]


def costing(usd):
    return ["echo", json.dumps({"total_cost_usd": usd})]


def example(page, language, having=""):
    """The only block of this language, and with these words, on a page of the manual."""
    text = (ROOT / "docs" / page).read_text()
    blocks = re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    (code,) = (block for block in blocks if having in block)
    return code


def run_dirs(folder=None):
    return sorted(Path(folder or os.environ["FULLSEND_OTEL_DIR"]).glob("fs-*"))


def run_dir(folder=None):
    (only,) = run_dirs(folder)
    return only


def metrics(directory=None):
    return json.loads(((directory or run_dir()) / "metrics.json").read_text())


def attributes(key_values):
    def plain(value):
        ((kind, content),) = value.items()
        return int(content) if kind == "intValue" else content

    return {pair["key"]: plain(pair["value"]) for pair in key_values}


def flatten(request):
    """The spans of an OTLP JSON request, with their attributes and resource as plain dicts."""
    return [
        {
            **span,
            "attributes": attributes(span.get("attributes", [])),
            "resource": attributes(resource["resource"].get("attributes", [])),
            "events": [
                {**event, "attributes": attributes(event.get("attributes", []))}
                for event in span.get("events", [])
            ],
        }
        for resource in request["resourceSpans"]
        for scope in resource["scopeSpans"]
        for span in scope["spans"]
    ]


def spans(directory=None, name=""):
    lines = ((directory or run_dir()) / "run-telemetry.jsonl").read_bytes().splitlines()
    found = [span for line in lines for span in flatten(json.loads(line))]
    return [span for span in found if span["name"].startswith(name)]


def root_span(directory=None):
    (only,) = spans(directory, "run")
    return only


def events(directory=None):
    return [event["name"] for span in spans(directory) for event in span["events"]]


def wait_for(condition, seconds=30):
    """Poll until `condition()` is true. The deadline only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.02)
    return value
