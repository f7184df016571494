"""A run of fullsend's counts once, whoever exports it."""

import json
import os
import re
import time
from pathlib import Path

import pytest

from support import fullsend

pytestmark = pytest.mark.stack


def as_if_just_now(text):
    """The rules count only the last 24 hours."""
    times = re.compile(r'(?<=UnixNano":")\d+')
    age = time.time_ns() - max(map(int, times.findall(text)))
    return times.sub(lambda match: str(int(match[0]) + age), text)


def test_fullsends_export_the_wrapped_run_and_its_import_are_one_run(stack, monkeypatch):
    path = fullsend.install([], copies="pass-second")["PATH"]
    monkeypatch.setenv("PATH", f"{path}{os.pathsep}{os.environ['PATH']}")
    recorded = fullsend.RECORDED / "pass-second/otlp.jsonl"

    def counts_once(sources):
        assert stack.spend() == pytest.approx({"fix": 0.5})
        assert stack.values("sum(agent_outcome:fullsend_runs:6h)") == {"": 1}
        assert stack.values('fullsend_spend_usd{span="run"}', by="source").keys() == sources

    for line in as_if_just_now(recorded.read_text()).splitlines():
        stack.send(json.loads(line))
    counts_once({"upstream"})

    run = "run", "--max-cost-usd", "1", "--export-timeout", "30", "--", *fullsend.COMMAND
    assert stack.command(*run).wait() == 0
    counts_once({"upstream", "fullsend-otel"})

    (trace,) = Path("output").glob("*/run-telemetry.jsonl")
    trace.write_text(as_if_just_now(trace.read_text()))
    assert stack.command("import", "output", "--output-dir", "imported").wait() == 0
    counts_once({"upstream", "fullsend-otel"})
