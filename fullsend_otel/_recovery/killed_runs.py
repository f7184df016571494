"""Finishes a run whose process died, from its journal."""

from __future__ import annotations

from msgspec.structs import replace

from fullsend_otel._core.calls import reconcile
from fullsend_otel._core.state import Event, IterationState, RunStart, RunState, snapshot
from fullsend_otel._core.text import spend_text
from fullsend_otel._log import log
from fullsend_otel._stores.run_directory import JOURNAL, DamagedRun, Marker, RunDirectory
from fullsend_otel._telemetry import otlp, spans
from fullsend_otel._telemetry.reading import is_intact, read_trace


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
    return otlp.encode(start, missing)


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
