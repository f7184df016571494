"""Rebuilds the root span of a finished run, which carries its spend, from metrics.json."""

from __future__ import annotations

import hashlib
from contextlib import suppress

from msgspec import convert
from msgspec.structs import asdict

from fullsend_otel._core.limits import Limits
from fullsend_otel._core.state import RunStart, RunState
from fullsend_otel._core.usage import Tokens, Usage
from fullsend_otel._log import log
from fullsend_otel._stores.metrics import Metrics
from fullsend_otel._stores.run_directory import METRICS, TELEMETRY, DamagedRun, RunDirectory
from fullsend_otel._telemetry import otlp, tracing
from fullsend_otel._telemetry.reading import Trace, is_intact, read_trace
from fullsend_otel._telemetry.spans import Span, run_span


def is_root(line: bytes) -> bool:
    """Return whether a line of the trace file is an intact root span."""
    return b'"run"' in line and is_intact(line) and bool(read_trace([line]).named("run"))


def restore_root(directory: RunDirectory) -> None:
    """Append a rebuilt root span to the trace file, if it has lost its own.

    The caller must hold the directory's lock. A run with no trace file was made with telemetry off,
    and is left alone.
    """
    if (directory.path / TELEMETRY).exists() and not any(map(is_root, directory.telemetry_lines())):
        trace = read_trace(directory.telemetry_lines())
        directory.append_telemetry(root_line(directory, trace))
        log.warning(f"the root span of {directory.path} was lost, and is rebuilt from {METRICS}")


def root_line(directory: RunDirectory, trace: Trace) -> bytes:
    """Return a root span that is rebuilt from metrics.json, as a line for the trace file.

    It lacks the lost span's events, link and parent. `trace` has the run's other spans.
    """
    with suppress(DamagedRun):
        start, root = _root_span(directory.read_metrics(), trace)
        if is_intact(line := otlp.encode(start, [root])):
            return line
    raise DamagedRun(f"its root span is lost, and {METRICS} is damaged too")


def _root_span(run: Metrics, trace: Trace) -> tuple[RunStart, Span]:
    last = next(reversed(trace.named("agent")), None)
    used = run.token_usage
    usage = Usage(
        tokens=Tokens(
            input=used.input,
            output=used.output,
            cache_read=used.cache_read,
            cache_write=used.cache_creation,
            reasoning=used.reasoning,
        ),
        reported_usd=run.total_cost_usd,
        estimated_usd=run.spend_usd - run.total_cost_usd,
        # Any unpriced token makes the span's cost source "unknown", as the record's is.
        unpriced_tokens=1 if run.cost_source == "unknown" else 0,
        turns=run.num_turns,
        tool_calls=run.tool_calls,
    )
    # Most of the record's fields are named as those of a run's start and state. Here is the rest.
    fields = asdict(run) | {
        "name": run.agent,
        "resumes": None,
        "start_ns": round(run.started_at.timestamp() * 1e6) * 1000,
        "end_ns": round((run.ended_at or run.started_at).timestamp() * 1e6) * 1000,
        "span_id": last.parent_id if last else hashlib.sha256(run.run_id.encode()).hexdigest()[:16],
        "resource": trace.resource or tracing.resource(),
        "limits": Limits(run.max_cost_usd, hard_cap=run.hard_cap),
        "steps": None if run.done is None else run.done + (run.remaining or []),
        "steps_done": len(run.done or ()),
        "usage": usage,
    }
    start, state = convert(fields, RunStart), convert(fields, RunState)
    if last:
        code = last.attributes.get("exit_code")
        state.exit_code = code if type(code) is int else 0
        state.near_cap = bool(last.attributes.get("fullsend.near_cap"))
        state.interrupted = bool(last.attributes.get("fullsend.interrupted"))
    root = run_span(start, state)
    if run.resumes:
        root.attributes["fullsend.resumes"] = run.resumes
        root.attributes["fullsend.job_spend_usd"] = run.job_spend_usd
    if run.limits_hit:
        root.attributes["fullsend.limits_hit"] = ",".join(run.limits_hit)
    return start, root
