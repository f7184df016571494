"""Rebuilds fullsend's finished runs as runs of ours, and stores each once and whole."""

from __future__ import annotations

import hashlib
import math
import os
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from fullsend_otel._config.prices import Prices
from fullsend_otel._core import run_events
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.limits import Limits, reached
from fullsend_otel._core.state import IterationState, RunStart, RunState
from fullsend_otel._core.text import dollars, spend_text
from fullsend_otel._core.usage import reconcile
from fullsend_otel._fullsend.iterations import (
    HALF_A_CENT,
    ImportedIteration,
    OutputAndTranscripts,
    settle,
    times_in_output,
)
from fullsend_otel._fullsend.upstream_run import (
    AlreadyOurs,
    Recorded,
    UpstreamRun,
    ending,
    recorded_in,
)
from fullsend_otel._log import log
from fullsend_otel._run.live_iteration import CallSpans, zero_cost
from fullsend_otel._sources.base import Invocation
from fullsend_otel._stores.files import write_all
from fullsend_otel._stores.run_directory import OUTPUT, DamagedRun, RunDirectory, run_id_for
from fullsend_otel._stores.run_record import RunRecord, record_of
from fullsend_otel._telemetry import spans, tracing
from fullsend_otel._telemetry.spans import encode_spans

# --------------------------------------------------------------------------------------------------
# Rebuilds an upstream run as the values and spans that a run of ours has.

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
        state.events.append(run_events.retry_suppressed(state.iterations + 1).event(end_ns))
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
        iteration.events.append(zero_cost(imported).event(iteration.end_ns))
    if mismatch := imported.tally.mismatch():
        reported, priced = mismatch
        event = run_events.cost_mismatch(iteration, reported, priced, report_counts=True)
        iteration.events.append(event.event(iteration.end_ns))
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


# --------------------------------------------------------------------------------------------------
# Stores converted runs, each once and whole.


class Importer:
    """Imports upstream runs into one output directory, and counts what became of them."""

    def __init__(
        self, output_dir: Path, settings: ImportSettings, upstream_runs: list[Path]
    ) -> None:
        real = Path(os.path.realpath(output_dir))
        if not {real, *real.parents}.isdisjoint(upstream_runs):
            raise ConfigError(f"--output-dir {output_dir} is inside a run that is to be imported")
        try:
            output_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"--output-dir {output_dir}: {error.strerror}") from None
        self.output_dir = output_dir
        self._settings = settings
        # How many were "imported", "updated", "already imported" or "skipped".
        self.counts: Counter[str] = Counter()
        self.past_cap = 0

    def add(self, path: Path) -> RunDirectory | None:
        """Import the run at `path`, and return its new directory, or None if it is left out."""
        try:
            upstream = UpstreamRun(path)
            run = convert(upstream, self._settings)
            directory = RunDirectory(self.output_dir / run.start.run_id)
            verdict = self._store(upstream, run, directory)
            stored = directory.read_metrics()
        except AlreadyOurs:
            log.info(f"{path} is a run of fullsend-otel's, and needs no import")
            return None
        except (OSError, DamagedRun) as error:
            log.warning(f"{path} is skipped: {error}")
            self.counts["skipped"] += 1
            return None
        self.counts[verdict] += 1
        self._describe(f"{path.name} ({run.start.name})", stored, verdict, run.state)
        return directory

    def _store(self, upstream: UpstreamRun, run: Converted, directory: RunDirectory) -> str:
        """Write the run unless as good an import is there, and return its key in `counts`."""
        existed = directory.path.exists()
        with suppress(DamagedRun):
            old = directory.read_metrics()
            new = record_of(run.start, run.state)
            same_report = old.total_cost_usd == new.total_cost_usd
            repriced = self._settings.reprices and same_report and old.spend_usd != new.spend_usd
            stored, offered = _completeness(old), _completeness(new)
            if stored > offered or (stored == offered and not repriced):
                return "already imported"
        # Readers skip hidden folders, so none of them sees half a run.
        with tempfile.TemporaryDirectory(prefix=".import-", dir=self.output_dir) as staging:
            draft = RunDirectory(Path(staging, "new"))
            draft.path.mkdir(mode=0o700)
            for number in filter(upstream.outputs.get, upstream.outputs):
                with draft.open_iteration_file(number, OUTPUT) as file:
                    for chunk in upstream.output(number):
                        write_all(file, chunk)
            if run.start.resource is not None:
                draft.append_telemetry(encode_spans(run.start, run.spans))
            draft.finish(run.start, run.state)
            if existed:
                directory.path.rename(Path(staging, "old"))
            try:
                draft.path.rename(directory.path)
            except OSError:
                if not directory.path.is_dir():
                    raise
                return "already imported"  # by another process, just now
        return "updated" if existed else "imported"

    def _describe(self, name: str, run: RunRecord, verdict: str, state: RunState) -> None:
        """Log what became of one run, and count it if it passed the cap."""
        cap = self._settings.limits.max_cost_usd
        unknown = run.cost_source == "unknown"
        spend = spend_text(run.spend_usd, run.cost_source)
        ending = "skipped" if run.skipped else f"{run.outcome} ({run.stop_reason})"
        log.info(f"{name}: {verdict} as {run.run_id}; {ending}, spent {spend}")
        for model, usage in state.models.items():
            if unknown and usage.unpriced_tokens:
                remedy = f"--prices for {model}" if model else "--model to name its model"
                log.warning(f"{name} has tokens with no known price; import it again with {remedy}")
        if cap and reached(run.spend_usd, cap):
            self.past_cap += 1
            log.warning(f"{name} passed the {dollars(cap)} cap: it spent {spend}")
        elif cap and unknown:
            log.warning(f"{name} cannot be checked against the cap: it spent {spend}")


def _completeness(run: RunRecord) -> tuple[object, ...]:
    """Return a key to compare two imports of one run.

    A later copy, or one with a price that was missing, has the higher key.
    """
    return (
        run.stop_reason != "killed",
        round(run.total_cost_usd, 2),
        run.spent.tokens,
        run.iterations,
        -run.unknown_cost_iterations,
        run.num_turns,
        run.skipped,
    )
