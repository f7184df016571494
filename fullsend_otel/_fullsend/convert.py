"""Rebuilds an upstream run as the values and spans that a run of ours has."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from msgspec.structs import replace

from fullsend_otel._config.prices import Prices
from fullsend_otel._core import announcements
from fullsend_otel._core.calls import reconcile
from fullsend_otel._core.limits import Limits
from fullsend_otel._core.state import IterationState, RunStart, RunState
from fullsend_otel._fullsend.cut_short import OutputAndTranscripts, times_in_output
from fullsend_otel._fullsend.ending import ending
from fullsend_otel._fullsend.iterations import HALF_A_CENT, ImportedIteration, settle
from fullsend_otel._fullsend.upstream_run import UpstreamRun
from fullsend_otel._fullsend.upstream_trace import Recorded, recorded_in
from fullsend_otel._log import log
from fullsend_otel._run import review
from fullsend_otel._run.call_spans import CallSpans
from fullsend_otel._sources.base import Invocation
from fullsend_otel._stores.run_directory import DamagedRun, run_id_for
from fullsend_otel._telemetry import spans, tracing

MAX_ITERATIONS = 1000


@dataclass
class ImportSettings:
    """What the user knows, and upstream's files do not say."""

    limits: Limits
    prices: Prices
    model: str
    labels: dict[str, str]
    # The user gave a model or prices, which replace those of an earlier import.
    reprices: bool


@dataclass
class Converted:
    """An upstream run in the form of a run of ours, ready to be stored."""

    start: RunStart
    state: RunState = field(default_factory=RunState)
    spans: list[spans.Span] = field(default_factory=list)


def convert(upstream: UpstreamRun, settings: ImportSettings) -> Converted:
    """Rebuild a finished or killed upstream run. Raises `DamagedRun` if its files will not do."""
    if not (upstream.metrics or upstream.trace.root_id or upstream.outputs):
        raise DamagedRun("it has no usable metrics.json, run-telemetry.jsonl or iteration-N")
    root = recorded_in(upstream.trace.root)
    totals = upstream.metrics or root
    count = max(totals.iterations, *upstream.iterations, 0)
    if count > MAX_ITERATIONS:
        raise DamagedRun(f"it has more than {MAX_ITERATIONS:,} iterations")
    while count and upstream.never_started(count):
        count -= 1
    totals = replace(totals, iterations=count)
    start_ns, end_ns = upstream.times(int(totals.duration_seconds * 1e9))
    # An iteration that was killed, or not traced, has no span to give its time.
    printed = {
        number: times
        for number in upstream.outputs.keys() - upstream.trace.agents
        if (times := times_in_output(upstream, number))
    }
    if printed and not upstream.trace.root:
        moments = list(chain.from_iterable(printed.values()))
        if upstream.trace.spans:
            moments += [start_ns, end_ns]
        start_ns, end_ns = min(moments), max(moments)
    run = Converted(_start(upstream, settings, start_ns))
    iterations = _iterations(upstream, settings, totals, run.start, end_ns, printed)
    if iterations:
        settle(iterations, totals, tolerance=1e-9 if upstream.metrics else HALF_A_CENT)
    calls = CallSpans(run.start, settings.prices.find)
    for imported in iterations:
        _count(run, imported, calls)

    state = run.state
    state.iterations = max([totals.iterations, *(imported.state.number for imported in iterations)])
    if not (iterations or upstream.metrics or upstream.trace.root):
        state.unknown_cost_iterations = 1  # The agent may have run all the same.
    reported = state.usage.reported_usd
    state.usage = replace(
        state.usage,
        reported_usd=totals.cost_usd if math.isclose(reported, totals.cost_usd) else reported,
        # fullsend's totals lack the turns of an iteration that was cut short.
        turns=max(totals.turns, state.usage.turns),
        tool_calls=max(totals.tool_calls, state.usage.tool_calls),
    )
    state.duration_seconds = totals.duration_seconds or state.duration_seconds
    state.model = state.model or totals.model
    state.runtime = state.runtime or totals.runtime
    state.exit_code = root.exit_code or state.exit_code
    state.end_ns = end_ns
    state.over_budget = any(each.over_budget for each in (totals, root, upstream.stop) if each)
    state.skipped = upstream.trace.skipped
    state.upstream_run = upstream.identity
    last = iterations[-1] if iterations else None
    cut_short = bool(last and last.runtime and not last.runtime.finished)
    state.stop_reason, state.detail = ending(
        upstream, last.state if last else None, cut_short=cut_short
    )
    state.unchecked = bool(upstream.stop and upstream.stop.unchecked)
    if state.over_budget:
        state.events.append(announcements.retry_suppressed(state.iterations + 1).event(end_ns))
    calls.explain(state)
    run.spans = upstream.trace.merged_with([*run.spans, spans.run_span(run.start, state)])
    return run


def _start(upstream: UpstreamRun, settings: ImportSettings, start_ns: int) -> RunStart:
    """Return the run's start, with ids that are the same at every import of it."""
    trace = upstream.trace
    root = trace.root
    fingerprint = upstream.fingerprint()
    return RunStart(
        run_id=run_id_for(upstream.agent_name, fingerprint[:12]),
        name=upstream.agent_name,
        start_ns=start_ns,
        trace_id=trace.trace_id or fingerprint[16:48],
        span_id=trace.root_id or fingerprint[48:],
        parent_span_id=root.parent_id if root else "",
        remote_parent=bool(root and root.kind == spans.CONSUMER),
        resource=None if tracing.disabled() else tracing.resource() | trace.resource,
        work_item_id=trace.work_item_id or "unknown",
        labels=settings.labels,
        limits=settings.limits,
        imported=True,
    )


def _iterations(
    upstream: UpstreamRun,
    settings: ImportSettings,
    totals: Recorded,
    start: RunStart,
    end_ns: int,
    printed: dict[int, tuple[int, int]],
) -> list[ImportedIteration]:
    """Read each iteration that left a span or output, and make one for all that left neither.

    `printed` has the first and last time in the output of each iteration that has no span.
    """
    agents = upstream.trace.agents
    count = totals.iterations
    if not count and (totals.cost_usd or totals.tokens.total or totals.models):
        count = 1
    numbers = [n for n in range(1, count + 1) if n in agents or upstream.outputs.get(n)]
    missing = [number for number in range(1, count + 1) if number not in numbers]
    if len(missing) > 1:
        missing = [0]  # Several cannot be told apart, so they are booked to the run itself.
    # With no spans, the iterations share the run's time evenly.
    length = 0 if upstream.trace.spans else (end_ns - start.start_ns) // max(1, count)

    def warn(message: str) -> None:
        log.warning(f"{upstream.path}: {message}")

    iterations = []
    first_start_ns = start.start_ns if length else end_ns
    invocation = Invocation(env=None)  # Shared, as iterations may resume one conversation.
    for number in sorted(numbers + missing):
        if span := agents.get(number):
            state = IterationState(number, span.span_id, span.start_ns, span.end_ns)
        elif number:
            guessed_ns = first_start_ns + (number - 1) * length
            began_ns, ended_ns = printed.get(number, (guessed_ns, guessed_ns + length))
            span_id = _span_id(start.span_id, number)
            state = IterationState(number, span_id, start_ns=began_ns, end_ns=ended_ns)
        else:
            state = IterationState(0, start.span_id, start.start_ns, end_ns)
        state.runtime = recorded_in(span).runtime or totals.runtime
        model = totals.model or settings.model
        imported = ImportedIteration(state, span, settings.prices, model, warn)
        stream = OutputAndTranscripts(invocation, partial(upstream.transcripts, number))
        imported.read(upstream.output(number), stream)
        iterations.append(imported)
    return iterations


def _count(run: Converted, imported: ImportedIteration, calls: CallSpans) -> None:
    """Add an iteration's usage, events and spans to `run`."""
    iteration = imported.state
    if run.start.limits.max_cost_usd and not iteration.usage.reported_usd:
        iteration.events.append(review.zero_cost(imported).event(iteration.end_ns))
    if mismatch := imported.tally.mismatch():
        reported, priced = mismatch
        announcement = announcements.cost_mismatch(iteration, reported, priced, report_counts=True)
        iteration.events.append(announcement.event(iteration.end_ns))
    iteration.is_retry = iteration.number > 1
    run.state.add(iteration)
    # Recorded output does not say when each request was made, so each model has one span.
    per_model = reconcile(
        calls=[],
        models=iteration.models,
        traced={},
        start_ns=iteration.start_ns,
        end_ns=iteration.end_ns,
    )
    for call in per_model:
        (chat,) = calls.of(imported, [call])
        run.spans.append(replace(chat, span_id=_span_id(iteration.span_id, call.model)))
    if iteration.number:
        run.spans.append(spans.agent_span(run.start, run.state, iteration))
    else:
        run.state.duration_seconds -= iteration.duration_seconds  # That is the whole run's time.


def _span_id(parent_id: str, child: int | str) -> str:
    """Derive a span id that is the same at every import, so that a backend keeps one copy."""
    return hashlib.sha256(f"{parent_id} {child!r}".encode()).hexdigest()[:16]
