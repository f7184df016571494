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
    start: RunStart
    state: RunState = field(default_factory=RunState)
    spans: list[spans.Span] = field(default_factory=list)


def convert(upstream: UpstreamRun, settings: ImportSettings) -> Converted:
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
        moments = [*chain(*printed.values()), *((start_ns, end_ns) if upstream.trace.spans else ())]
        start_ns, end_ns = min(moments), max(moments)
    run = Converted(_start(upstream, settings, start_ns))
    iterations = _iterations(upstream, settings, totals, run.start, end_ns, printed)
    if iterations:
        settle(iterations, totals, 1e-9 if upstream.metrics else HALF_A_CENT)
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
    state.model, state.runtime = state.model or totals.model, state.runtime or totals.runtime
    state.exit_code = root.exit_code or state.exit_code
    state.end_ns = end_ns
    state.over_budget = any(told and told.over_budget for told in (totals, root, upstream.stop))
    state.skipped, state.upstream_run = upstream.trace.skipped, upstream.identity
    last = iterations[-1] if iterations else None
    cut_short = bool(last and last.runtime and not last.runtime.finished)
    state.stop_reason, state.detail = ending(
        upstream, last.state if last else None, None, cut_short
    )
    if state.over_budget:
        state.events.append(announcements.retry_suppressed(state.iterations + 1).event(end_ns))
    calls.explain(state)
    run.spans = upstream.trace.merged_with([*run.spans, spans.run_span(run.start, state)])
    return run


def _start(upstream: UpstreamRun, settings: ImportSettings, start_ns: int) -> RunStart:
    trace, root, fingerprint = upstream.trace, upstream.trace.root, upstream.fingerprint()
    return RunStart(
        run_id_for(upstream.agent_name, fingerprint[:12]),
        upstream.agent_name,
        start_ns,
        trace.trace_id or fingerprint[16:48],
        trace.root_id or fingerprint[48:],
        root.parent_id if root else "",
        bool(root and root.kind == spans.CONSUMER),
        None if tracing.disabled() else tracing.resource() | trace.resource,
        trace.work_item_id or "unknown",
        settings.labels,
        settings.limits,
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
    """One for each iteration that left a span or output, and one for all that left neither."""
    agents = upstream.trace.agents
    used = bool(totals.cost_usd or totals.tokens.total or totals.models)
    count = totals.iterations or int(used)
    numbers = [n for n in range(1, count + 1) if n in agents or upstream.outputs.get(n)]
    missing = [number for number in range(1, count + 1) if number not in numbers]
    # Several cannot be told apart, so they are booked to the run itself, as number 0.
    order = sorted([*numbers, *(missing if len(missing) < 2 else [0])])
    # With no spans, the iterations share the run's time evenly.
    length = 0 if upstream.trace.spans else (end_ns - start.start_ns) // max(1, count)

    def warn(message: str) -> None:
        log.warning(f"{upstream.path}: {message}")

    iterations, clock = [], start.start_ns if length else end_ns
    invocation = Invocation(env=None)  # Shared, as iterations may resume one conversation.
    for number in order:
        if span := agents.get(number):
            state = IterationState(number, span.span_id, span.start_ns, span.end_ns)
        elif number:
            begun = clock + (number - 1) * length
            times = printed.get(number, (begun, begun + length))
            state = IterationState(number, _span_id(start.span_id, number), *times)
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
    iteration, limits = imported.state, run.start.limits
    if limits.max_cost_usd and not iteration.usage.reported_usd:
        iteration.events.append(review.zero_cost(imported).event(iteration.end_ns))
    if mismatch := imported.tally.mismatch():
        announcement = announcements.cost_mismatch(iteration, *mismatch, report_counts=True)
        iteration.events.append(announcement.event(iteration.end_ns))
    iteration.is_retry = iteration.number > 1
    run.state.add(iteration)
    # Recorded output does not say when each request was made, so each model has one span.
    for call in reconcile([], iteration.models, {}, iteration.start_ns, iteration.end_ns):
        (chat,) = calls.of(imported, [call])
        run.spans.append(replace(chat, span_id=_span_id(iteration.span_id, call.model)))
    if iteration.number:
        run.spans.append(spans.agent_span(run.start, run.state, iteration))
    else:
        run.state.duration_seconds -= iteration.duration_seconds  # That is the whole run's time.


def _span_id(parent_id: str, child: int | str) -> str:
    """The same at every import, so that a backend keeps one copy."""
    return hashlib.sha256(f"{parent_id} {child!r}".encode()).hexdigest()[:16]
