"""Settles what each of fullsend's iterations cost, from its output, transcripts, span and the run's
totals.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from fullsend_otel._apis.anthropic import anthropic_tokens
from fullsend_otel._config.prices import Prices
from fullsend_otel._core.counter import UsageCounter
from fullsend_otel._core.fields import Json, as_dict, as_str
from fullsend_otel._core.limits import Limits
from fullsend_otel._core.state import IterationState, RunState
from fullsend_otel._core.usage import (
    NO_TOKENS,
    Counts,
    DedupKey,
    MissingUsage,
    Request,
    RunningTotal,
    SessionTotals,
    Tokens,
    Usage,
    UsageEvent,
    split,
)
from fullsend_otel._fullsend.upstream_run import (
    Recorded,
    UpstreamRun,
    chunks,
    recorded_in,
    stopped_by,
)
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._sources.base import Invocation
from fullsend_otel._sources.stream import JsonScanner, Stream
from fullsend_otel._telemetry.spans import Span

# --------------------------------------------------------------------------------------------------
# Recovers what fullsend does not record of an iteration that was cut short.


class OutputAndTranscripts(Stream):
    """Reads an agent's output, and completes it from the transcripts if it has no result.

    Claude Code's output gives its output tokens only at the end. Its transcripts have them.
    """

    def __init__(self, invocation: Invocation, transcripts: Callable[[], list[Path]]) -> None:
        super().__init__(invocation)
        self._transcripts = transcripts
        self._reported = False
        self._closed = False
        self._requests: dict[str, Request] = {}

    def feed(self, chunk: bytes) -> list[UsageEvent]:
        return self._remember(super().feed(chunk))

    def close(self) -> list[UsageEvent]:
        if self._closed:
            return []
        self._closed = True
        events = self._remember(super().close())
        if self._reported or not self.session:
            return events
        requests = self._requests
        confirmed = set()
        # Each content block repeats its message, and each iteration the earlier ones' files.
        for entry in chain.from_iterable(_objects(chunks(path)) for path in self._transcripts()):
            message = as_dict(entry.get("message"))
            key = as_str(message.get("id"))
            tokens = anthropic_tokens(as_dict(message.get("usage")))
            if entry.get("sessionId") == self.session and tokens.output > 1:  # 1 is a placeholder
                turns = 0 if entry.get("isSidechain") else 1
                new = Request(as_str(message.get("model")), turns=turns)
                known = requests.get(key, new)
                requests[key] = replace(known, tokens=known.tokens + tokens.beyond(known.tokens))
                confirmed.add(key)
        if not confirmed:
            return events
        if confirmed == requests.keys():
            events = [event for event in events if not isinstance(event, MissingUsage)]
        return [*events, _totals_of(list(requests.values()))]

    def _remember(self, events: list[UsageEvent]) -> list[UsageEvent]:
        """Keep the requests among `events`, note whether a result came, and return `events`."""
        for event in events:
            if isinstance(event, DedupKey) and not event.is_total:  # The agent was started again.
                self._requests = {}
                self._reported = False
            elif isinstance(event, Request) and event.id:
                self._requests[event.id] = event
            elif isinstance(event, SessionTotals):
                self._reported = True
        return events


def _totals_of(requests: list[Request]) -> SessionTotals:
    """Return totals that replace `requests`, as the agent's result would, but with no cost."""
    tokens: dict[str, Tokens] = {}
    for request in requests:
        tokens[request.model] = tokens.get(request.model, Tokens()) + request.tokens
    return SessionTotals(
        cost_usd=None,
        models={model: (used, 0.0) for model, used in tokens.items()},
        turns=sum(request.turns for request in requests),
        batches={request.batch for request in requests},
        billing=requests[0].billing,
    )


def times_in_output(upstream: UpstreamRun, number: int) -> tuple[int, int] | None:
    """Return the first and last time in an iteration's output, in nanoseconds, if it has any.

    The file's own date says nothing, as the file may be a copy.
    """
    seconds = []
    for event in _objects(upstream.output(number)):
        at = event.get("timestamp") or as_dict(event.get("message")).get("timestamp")
        with suppress(ValueError, OverflowError):
            if type(at) is int:  # pi gives milliseconds
                seconds.append(at / 1e3)
            else:
                seconds.append(datetime.fromisoformat(str(at)).timestamp())
    seconds = [each for each in seconds if 0 < each < 2**32]
    return (int(min(seconds) * 1e9), int(max(seconds) * 1e9)) if seconds else None


def _objects(content: Iterable[bytes]) -> Iterator[Json]:
    """Yield each JSON object in a file's chunks."""
    found = chain.from_iterable(map(JsonScanner().from_chunk, chain(content, [b"\n"])))
    return (each for each in found if isinstance(each, dict))


# --------------------------------------------------------------------------------------------------
# Settles what each iteration cost, from its output, its span and the run's totals.
#
# The output is exact, a span is rounded to cents, and the totals say nothing of iterations. Each
# adds only what the ones before it lack, so nothing counts twice. Following and importing both read
# an iteration here.

HALF_A_CENT = 0.005


def complete(
    iteration: LiveIteration,
    span: Span | None,
    add: Callable[[list[UsageEvent]], object],
    rounding: float = 2 * HALF_A_CENT,
) -> None:
    """Add what an iteration's transcripts and span have beyond its output, which has been fed.

    `add` counts the events. A cost that is no more than `rounding` above the output's is ignored.
    """
    state = iteration.state
    recorded = recorded_in(span)
    add(iteration.stream.close() if iteration.stream else [])
    iteration.close_stream()
    state.runtime = state.runtime or recorded.runtime
    state.provider = state.provider or recorded.provider
    add(unshown(recorded, state.usage, state, rounding, reported_usd=state.usage.reported_usd))
    if span:
        state.exit_code = recorded.exit_code
        state.stream_error |= recorded.stream_error
        if span.error:
            state.error = stopped_by(span) or state.error or "failed"
        else:
            state.error = ""


def unshown(
    recorded: Recorded,
    counted: Usage,
    state: IterationState | RunState,
    rounding: float,
    reported_usd: float = 0.0,
) -> list[UsageEvent]:
    """Return events for what fullsend recorded beyond what is `counted`.

    `reported_usd` is the reported cost that the tally which gets them has already.
    """
    events: list[UsageEvent] = []
    tokens = in_our_terms(recorded.tokens, state.runtime).beyond(counted.tokens)
    if tokens.total and not counted.reported_usd:
        events.append(Request(state.model or recorded.model, tokens, turns=0, summed=True))
    if (cost_usd := recorded.cost_usd - counted.reported_usd) > rounding:
        events.append(RunningTotal(reported_usd + cost_usd, covers_all=True))
    if (tool_calls := recorded.tool_calls - counted.tool_calls) > 0:
        events.append(Counts(tool_calls=tool_calls))
    return events


class ImportedIteration(LiveIteration):
    """An iteration of a finished upstream run, which is counted from that run's files."""

    def __init__(
        self,
        state: IterationState,
        span: Span | None,
        prices: Prices,
        model: str,
        warn: Callable[[str], None],
    ) -> None:
        recorded = recorded_in(span)
        super().__init__(state, UsageCounter(prices.find, Limits()), recorded.model or model, warn)
        self.span = span
        self.span_cost = recorded.cost_usd

    @property
    def tokens(self) -> Tokens:
        """The tokens that are counted for it so far."""
        return self.state.usage.tokens

    def may_have_reported(self, cost_usd: float) -> bool:
        """Return whether its agent may have reported `cost_usd`, though no file shows it.

        The cost must fit both its output and its span, which rounds to cents.
        """
        if self.span_cost or (self.stream and self.stream.recognised):
            return False
        return self.span is None or max(cost_usd, self.state.usage.spend_usd) < 2 * HALF_A_CENT

    def read(self, output: Iterable[bytes], stream: Stream) -> None:
        """Count the recorded `output` with `stream`, and then what its span has beyond that."""
        self.stream = stream
        for chunk in output:
            self.add(stream.feed(chunk))
        # The span's cost is left to `settle`, which knows the exact total.
        complete(self, self.span, self.add, rounding=math.inf)
        self.state.stopped_by = "timeout" if stopped_by(self.span) == "timeout" else ""

    def add_tokens(self, tokens: Tokens, model: str = "", cost_usd: float = 0.0) -> None:
        """Count tokens that are known only as a total, with their cost if that is known."""
        if tokens.total or cost_usd:
            model = model or self.state.model
            self.add([Request(model, tokens, cost_usd=cost_usd or None, turns=0, summed=True)])

    def add_reported(self, cost_usd: float) -> None:
        """Add a cost that the runtime reported, which pays for all of the iteration's tokens."""
        if cost_usd:
            self.add([RunningTotal(self.state.usage.reported_usd + cost_usd, covers_all=True)])


def in_our_terms(tokens: Tokens, runtime: str) -> Tokens:
    """Return upstream's token counts with reasoning as a part of the output.

    Upstream takes Codex's reasoning out of its output, though both are paid for.
    """
    if runtime == "codex":
        return replace(tokens, output=tokens.output + tokens.reasoning)
    return tokens


def settle(iterations: list[ImportedIteration], totals: Recorded, tolerance: float) -> None:
    """Book what the run's `totals` have beyond the iterations' own figures."""
    if len(iterations) == 1 and not iterations[0].tokens.total:
        for model, (tokens, cost) in totals.models.items():
            iterations[0].add_tokens(tokens, model, cost)

    unpaid = [imported for imported in iterations if not imported.state.usage.reported_usd]
    shares = _shares(iterations, unpaid, totals.cost_usd, tolerance)
    counted = sum((imported.tokens for imported in iterations), NO_TOKENS)
    left_over = in_our_terms(totals.tokens, iterations[-1].state.runtime).beyond(counted)
    # Tokens that a reported cost may have paid for must not be priced on top of it.
    candidates = (
        [imported for imported in shares if not imported.tokens.total]
        or [imported for imported in unpaid if not imported.tokens.total]
        or unpaid
        or list(shares)
    )
    if candidates:
        candidates[-1].add_tokens(left_over)
    for imported, cost in shares.items():
        imported.add_reported(cost)


def _shares(
    iterations: list[ImportedIteration],
    unpaid: list[ImportedIteration],
    total: float,
    tolerance: float,
) -> dict[ImportedIteration, float]:
    """Share out among the iterations the part of `total` that no output states."""
    rest = total - sum(imported.state.usage.reported_usd for imported in iterations)
    by_spans = {imported: imported.span_cost for imported in unpaid if imported.span_cost}
    if rest <= tolerance:
        return by_spans
    beyond_spans = rest - sum(by_spans.values())
    unseen = [imported for imported in unpaid if imported.may_have_reported(beyond_spans)]
    if by_spans and not (unseen and beyond_spans > HALF_A_CENT * len(by_spans)):
        return _split(rest, by_spans)
    # Subagents' cost is in the total, but not in the output of the iteration that ran them.
    payers = unseen or [each for each in iterations if each.state.usage.reported_usd] or iterations
    weights = {imported: imported.state.usage.spend_usd or HALF_A_CENT for imported in payers}
    return by_spans | _split(beyond_spans, weights)


def _split(total: float, weights: dict[ImportedIteration, float]) -> dict[ImportedIteration, float]:
    """Divide `total` among the iterations, in proportion to their weights."""
    return dict(zip(weights, split(total, list(weights.values())), strict=True))
