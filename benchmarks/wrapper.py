"""What the wrapper costs, beside baselines from the same run. Arguments choose benchmarks."""

import json
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

from measure import COMMAND, interleaved, peak_megabytes, process, python, row

RECORDINGS = Path(__file__).parents[1] / "tests/recordings"
SDK = "import opentelemetry.sdk.trace"
TEE = """
import json, subprocess, sys
agent = subprocess.Popen(sys.argv[2:], stdout=subprocess.PIPE)
with agent, open(sys.argv[1], "wb") as file:
    for line in agent.stdout:
        file.write(line)
        sys.stdout.buffer.write(line)
        json.loads(line)
"""
LOOP = """
import sys
from fullsend_otel import Run
with Run(max_cost_usd=1e9, max_iterations=int(sys.argv[1])) as run:
    for iteration in run:
        iteration.record(cost_usd=0.01)
"""


def start(folder):
    times = interleaved(
        20,
        ours=process(COMMAND, "run", "--no-proxy", "--", "true"),
        proxied=process(COMMAND, "run", "--max-cost-usd", 1, "--", "true"),
        sdk=python(f"{SDK}, opentelemetry.exporter.otlp.proto.http.trace_exporter"),
        logfire=python("import logfire"),
    )
    row("run --no-proxy -- true / importing the SDK and exporter", times["ours"], times["sdk"], 1.2)
    row("  with a cap and the proxy", times["proxied"], times["sdk"], 1.3)
    row("  importing logfire", times["logfire"], times["sdk"])


def iteration(folder):
    import logfire
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    from fullsend_otel import Run

    def loop(count, **arguments):
        with Run(max_cost_usd=1e9, max_iterations=count, **arguments) as run:
            for each in run:
                each.record(cost_usd=0.01)

    def spans(open_span):
        for _ in range(count):
            with open_span():
                pass

    sample, exporter = TracerProvider(), InMemorySpanExporter()
    sample.add_span_processor(SimpleSpanProcessor(exporter))
    loop(1, output_dir=False, tracer_provider=sample)
    attributes = dict(exporter.get_finished_spans()[0].attributes)
    count, provider = 2000, TracerProvider()
    tracer = provider.get_tracer("bare")
    other = logfire.configure(local=True, send_to_logfire=False, console=False, metrics=False)
    times = interleaved(
        31,
        sdk=lambda: spans(lambda: tracer.start_as_current_span("agent", attributes=attributes)),
        off=lambda: loop(count, output_dir=False, tracer_provider=provider),
        on=lambda: loop(count, tracer_provider=provider),
        logfire=lambda: spans(lambda: other.span("agent", **attributes)),
    )
    each = {name: seconds / count for name, seconds in times.items()}
    row("an iteration, directory off / a bare SDK span", each["off"], each["sdk"], 3)
    row("  directory on", each["on"], each["sdk"])
    row("  a logfire span", each["logfire"], each["sdk"])


def agent_output(path, megabytes):
    """A recorded Claude Code session, over and over, whose tools return 0.1 to 8 kB of code."""
    events = [json.loads(line) for line in (RECORDINGS / "claude/success.jsonl").open()]
    code = Path(json.decoder.__file__).read_text()
    results = [event for event in events if event["type"] == "user"]
    for event, size in zip(results, (100, 8000, 1500), strict=True):
        event["message"]["content"][0]["content"] = code[:size]
    first, *middle, last = (json.dumps(event, separators=(",", ":")) + "\n" for event in events)
    with path.open("w") as file:
        file.write(first)
        while (position := file.tell()) < megabytes * 10**6:
            file.write("".join(middle).replace("_mock_", f"_{position}_"))
        file.write(last)


def stream(folder):
    def ours():
        process(COMMAND, "run", "--", "cat", source)()
        shutil.rmtree(folder / "runs")

    def tee():
        python(TEE, folder / "tee", "cat", source)()
        (folder / "tee").unlink()

    source, peaks = folder / "output.jsonl", []
    for megabytes in (100, 1000):
        agent_output(source, megabytes)
        peaks.append(peak_megabytes(COMMAND, "run", "--", "cat", source))
    times = interleaved(7, ours=ours, tee=tee)
    row("1 GB of output / tee and json.loads", times["ours"], times["tee"], 1)
    print(f"  peak memory: {peaks[0]:.0f} MB at 100 MB, {peaks[1]:.0f} MB at 1 GB (target 150 MB)")


def hook(folder):
    flags = ["--max-tool-calls", 1000, "--rate", "1000/60"]
    ours = process(COMMAND, "hook", *flags, stdin=b'{"session_id": "one"}')
    times = interleaved(30, ours=ours, sdk=python(SDK))
    row("hook / importing the SDK", times["ours"], times["sdk"], 1)


def long_run(folder):
    times = interleaved(3, short=python(LOOP, 10_000), long=python(LOOP, 100_000))
    row("100,000 iterations / 10,000", times["long"], times["short"], 11)
    peaks = [peak_megabytes(sys.executable, "-c", LOOP, count) for count in (10_000, 100_000)]
    print(f"  peak memory: {peaks[0]:.0f} MB at 10,000, {peaks[1]:.0f} MB at 100,000")


if __name__ == "__main__":
    logging.disable()
    for name in list(os.environ):
        # These would measure another setup: an exporter, no bytecode cache, or unbuffered output.
        if name.startswith(("OTEL_", "FULLSEND_", "PYTHONDONTWRITE", "PYTHONUNBUFFERED")):
            del os.environ[name]
    for benchmark in (start, iteration, stream, hook, long_run):
        if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                os.environ |= {"XDG_STATE_HOME": scratch, "FULLSEND_OTEL_DIR": f"{scratch}/runs"}
                benchmark(Path(scratch))
