"""Finishes a killed run from its journal, and rebuilds a lost root span."""

from __future__ import annotations

import hashlib
from contextlib import suppress

from msgspec import convert
from msgspec.structs import asdict, replace

from fullsend_otel._core.limits import Limits
from fullsend_otel._core.state import Event, IterationState, RunStart, RunState, snapshot
from fullsend_otel._core.text import spend_text
from fullsend_otel._core.usage import Usage, reconcile
from fullsend_otel._log import log
from fullsend_otel._stores.run_directory import (
    JOURNAL,
    METRICS,
    TELEMETRY,
    DamagedRun,
    Marker,
    RunDirectory,
)
from fullsend_otel._stores.run_record import RunRecord
from fullsend_otel._telemetry import spans, tracing
from fullsend_otel._telemetry.spans import (
    Span,
    Trace,
    encode_spans,
    is_intact,
    read_trace,
    run_span,
)

# --------------------------------------------------------------------------------------------------
# Finishes a run whose process died, from its journal.


def last_state(directory: RunDirectory) -> tuple[RunStart, RunState, IterationState | None] | None:
    """Return a dead run's start, final state and last iteration, or None if it was finished.

    Changes nothing on disk.
    """
    journal = directory.read_journal()
    if journal is None:
        return None
    start, checkpoint = journal
    state, iteration = checkpoint.state, checkpoint.iteration
    died_ns = max(checkpoint.time_ns, iteration.start_ns if iteration else start.start_ns)
    if iteration and iteration.number > state.iterations:
        iteration.end_ns = died_ns
        iteration.error = "killed"
        iteration.exit_code = -1
        if start.limits.dollar_cap and not iteration.usage.reported_usd:
            iteration.events.append(Event("zero_cost", died_ns))
    state = snapshot(state, iteration, checkpoint.held_usd, died_ns)
    if not state.stop_reason:
        state.stop_reason, state.detail = "killed", ""
        if checkpoint.held_usd:
            state.unknown_cost_iterations = max(1, state.unknown_cost_iterations)
        if directory.has(Marker.BEHIND) or checkpoint.outdated:
            fault = "journal is damaged" if checkpoint.outdated else "files could not be written"
            state.unknown_cost_iterations = max(1, state.unknown_cost_iterations)
            state.detail = f"its {fault}, so its end and full cost are not known"
        state.end_ns = max(died_ns, iteration.end_ns if iteration else 0)
    return start, state, iteration


def missing_spans(
    directory: RunDirectory, start: RunStart, state: RunState, iteration: IterationState | None
) -> bytes:
    """Return the spans that an unfinished run has not written, as lines for its trace file."""
    if start.resource is None:
        return b""
    wanted = {start.span_id, iteration.span_id if iteration else ""}
    written = set()
    has_calls = False
    # The spans of the subagents that were at work, by the id that their calls name as parent.
    subagents: dict[str, spans.Span] = {}
    for line in directory.telemetry_lines():  # one at a time, as a trace can be very long
        for span in read_trace([line]).spans.values():
            written |= wanted & {span.span_id}
            subagents.pop(span.span_id, None)
            if iteration and spans.is_call(span) and "fullsend.subagent" in span.attributes:
                span_id = span.parent_id
                span.parent_id = iteration.span_id
                subagents[span_id] = spans.put_under_subagent(start, span, subagents.get(span_id))
            elif iteration and span.parent_id == iteration.span_id:
                has_calls |= "gen_ai.usage.input_tokens" in span.attributes
    missing = [replace(span, span_id=span_id) for span_id, span in subagents.items()]
    if iteration and iteration.span_id not in written:
        if not (has_calls or subagents):
            calls = reconcile([], iteration.models, {}, iteration.start_ns, iteration.end_ns)
            missing += [spans.call_span(start, iteration, call) for call in calls]
        missing.append(spans.agent_span(start, state, iteration))
    if start.span_id not in written:
        missing.append(spans.run_span(start, state))
    return encode_spans(start, missing)


def recover(directory: RunDirectory) -> bool:
    """Finish a killed run's trace and metrics.json, and return whether there was anything to do.

    The caller must hold the directory's lock. It is safe to repeat.
    """
    last = last_state(directory)
    if last is None:
        return False
    start, state, _ = last
    if lines := missing_spans(directory, *last):
        if not all(map(is_intact, lines.splitlines())):
            raise DamagedRun(f"{JOURNAL} holds a time or a number that cannot be right")
        directory.append_telemetry(lines)
    directory.finish(start, state)
    if state.cost_source == "unknown":
        spend = spend_text(state.usage.spend_usd, state.cost_source, state.unconfirmed_usd)
        log.warning(f"{directory.path} spent {spend}; its full cost was never recorded")
    return True


# --------------------------------------------------------------------------------------------------
# Rebuilds the root span of a finished run, which carries its spend, from metrics.json.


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
        if is_intact(line := encode_spans(start, [root])):
            return line
    raise DamagedRun(f"its root span is lost, and {METRICS} is damaged too")


def _root_span(run: RunRecord, trace: Trace) -> tuple[RunStart, Span]:
    last = next(reversed(trace.named("agent")), None)
    usage = Usage(
        tokens=run.token_usage.tokens,
        reported_usd=run.total_cost_usd,
        estimated_usd=run.spend_usd - run.total_cost_usd,
        # Any unpriced token makes the span's cost source "unknown", as the record's is.
        unpriced_tokens=1 if run.cost_source == "unknown" else 0,
        turns=run.num_turns,
        tool_calls=run.tool_calls,
        plan_usd=run.plan_usd,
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
