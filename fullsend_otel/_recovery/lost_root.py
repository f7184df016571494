"""Rebuilds the root span of a finished run, which carries its spend, from metrics.json."""

from __future__ import annotations

import hashlib
from datetime import datetime
from typing import Any

from msgspec import convert

from fullsend_otel._core.state import RunStart, RunState
from fullsend_otel._log import log
from fullsend_otel._stores.run_directory import METRICS, TELEMETRY, DamagedRun, RunDirectory
from fullsend_otel._telemetry import otlp, tracing
from fullsend_otel._telemetry.reading import Trace, is_intact, read_trace
from fullsend_otel._telemetry.spans import run_span


def restore_root(directory: RunDirectory) -> None:
    """Needs the directory's lock. A run with no trace file was made with telemetry off."""
    likely = (line for line in directory.telemetry_lines() if b'"run"' in line and is_intact(line))
    if (directory.path / TELEMETRY).exists() and not read_trace(likely).named("run"):
        trace = read_trace(directory.telemetry_lines())
        directory.append_telemetry(root_line(directory.read_metrics(), trace))
        log.warning(f"the root span of {directory.path} was lost, and is rebuilt from {METRICS}")


def root_line(metrics: dict[str, Any], trace: Trace) -> bytes:
    """It lacks the events and the parent of the lost span. `trace` has the run's other spans."""
    last = next(reversed(trace.named("agent")), None)
    try:
        start_ns, end_ns = (
            round(datetime.fromisoformat(metrics[key]).timestamp() * 1e6) * 1000
            for key in ("started_at", "ended_at")
        )
        made_up_id = hashlib.sha256(str(metrics["run_id"]).encode()).hexdigest()[:16]
        tokens, reported = metrics["token_usage"], metrics["total_cost_usd"]
        # Most keys of metrics.json are named as these values' fields. Here are the others.
        fields = metrics | {
            "name": metrics["agent"],
            "start_ns": start_ns,
            "end_ns": end_ns,
            "span_id": last.parent_id if last else made_up_id,
            "resource": trace.resource or tracing.resource(),
            "limits": {key: metrics[key] for key in ("max_cost_usd", "hard_cap") if key in metrics},
            "steps": metrics["done"] + metrics["remaining"] if "done" in metrics else None,
            "steps_done": len(metrics.get("done", ())),
            "usage": metrics["spent"]
            | {
                "tokens": tokens | {"cache_write": tokens["cache_creation"]},
                "reported_usd": reported,
                "estimated_usd": metrics["spend_usd"] - reported,
                "unpriced_tokens": int(metrics["cost_source"] == "unknown"),
            },
        }
        if last:
            fields["exit_code"] = last.attributes.get("exit_code", 0)
            for key in ("near_cap", "interrupted"):
                fields[key] = last.attributes.get(f"fullsend.{key}", False)
        start = convert(fields, RunStart)
        root = run_span(start, convert(fields, RunState))
        if metrics["limits_hit"]:
            root.attributes["fullsend.limits_hit"] = ",".join(metrics["limits_hit"])
        if not is_intact(line := otlp.encode(start, [root])):
            raise ValueError
    except (KeyError, TypeError, ValueError, OverflowError):
        raise DamagedRun(f"its root span is lost, and {METRICS} is damaged too") from None
    return line
