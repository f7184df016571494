"""A live run's accounts: every charge comes in here, and is on disk before the caller goes on."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from fullsend_otel._config import prices
from fullsend_otel._core.budget import Limits
from fullsend_otel._core.state import IterationState, RunStart, RunState
from fullsend_otel._core.usage import Usage, UsageEvent
from fullsend_otel._log import Warnings
from fullsend_otel._run import announce
from fullsend_otel._run.attempt import Attempt
from fullsend_otel._run.inbox import Inbox, Letter
from fullsend_otel._run.options import Options, storable
from fullsend_otel._run.recorder import Recorder
from fullsend_otel._sources.base import Invocation
from fullsend_otel._sources.stream import Stream
from fullsend_otel._telemetry import spans, tracing

_TICK_SECONDS = 0.25
# The journal is written at least this often, so that it tells how long a killed run lived.
_HEARTBEAT_SECONDS = 5
# An iteration that ends sooner than this after the budget warning carries the news itself.
_WARNING_SPAN_DELAY_NS = 10**9
_open: set[Books] = set()


def open_books() -> list[Books]:
    """Those of every run that is going on in this process."""
    return list(_open)


class Books:
    """Its methods may be called from any thread. It decides nothing: that is the `Engine`'s job."""

    def __init__(
        self,
        options: Options,
        run_id: str,
        limits: Limits,
        on_spend: Callable[[float], None] | None,
    ) -> None:
        self.limits = limits
        self.state = RunState()
        self.current: Attempt | None = None
        self.last: Attempt | None = None
        self.lock = threading.RLock()
        self.warnings = Warnings()
        self.closed = threading.Event()
        self._options = options
        self._on_spend = on_spend
        self._watches_dollars = limits.hard_cap and bool(limits.dollar_cap)
        self._pid = os.getpid()
        self._warned_ns = 0
        self._conversations: dict[str, Any] = {}

        start_ns = time.time_ns()
        self.tracing = tracing.Tracing(options.tracer_provider, start_ns, self, self.warnings)
        self.start = RunStart(
            run_id,
            options.name,
            start_ns,
            self.tracing.trace_id,
            self.tracing.span_id,
            self.tracing.parent_id,
            self.tracing.remote_parent,
            None if tracing.disabled() else tracing.resource(self.tracing.provider),
            options.work_item_id,
            options.labels,
            limits,
            None if options.steps is None else [storable(step) for step in options.steps],
        )
        self.recorder = Recorder(self.start, options.output_dir, self.tracing, self.warnings)
        self._inbox = Inbox(self.recorder.path)
        self.save()
        _open.add(self)
        threading.Thread(target=self._keep_up, name="fullsend-run", daemon=True).start()

    @property
    def forked(self) -> bool:
        """This is a worker's copy of its parent's run, whose lock and files it must not touch."""
        return os.getpid() != self._pid

    @property
    def usage(self) -> Usage:
        """The run's total, the open iteration included."""
        if self.forked:
            return self._total()
        with self.lock:
            return self._total()

    def require_open(self) -> None:
        """To be called before the lock is taken."""
        if self.forked:
            raise RuntimeError("a forked process can only record(); leave the rest to its parent")
        if self.closed.is_set():
            raise RuntimeError("the run has ended; do this inside its `with` block")

    def open_iteration(self) -> Attempt:
        start_ns = time.time_ns()
        span_id = self.tracing.start("agent", start_ns)
        attempt = self._attempt(IterationState(self.state.iterations + 1, span_id, start_ns))
        attempt.step_index = self.state.steps_done
        self.current = self.last = attempt
        self.save()
        return attempt

    def open_stream(self, attempt: Attempt, argv: Sequence[str] = ()) -> Stream:
        if attempt.stream is None:
            start_ns, watched = attempt.state.start_ns, self._watches_dollars
            invocation = Invocation(argv, os.environ, start_ns, self._conversations, watched)
            attempt.stream = Stream(invocation, self._options.runtime)
        return attempt.stream

    def record(self, attempt: Attempt | None, letter: Letter) -> None:
        if self.forked:
            self._inbox.post(letter)
            return
        with self.lock:
            self.require_open()
            self._deliver(attempt, letter)

    def feed(self, attempt: Attempt, chunk: bytes) -> None:
        self.require_open()
        with self.lock:
            if attempt is not self.current:
                raise RuntimeError("this iteration has ended, so its output cannot be read")
            self._charge(attempt, self.open_stream(attempt).feed(chunk))

    def poll(self) -> None:
        """Take in what did not come by `record` or `feed`."""
        if self.forked:
            return
        with self.lock:
            if self.closed.is_set():
                return
            for letter in self._inbox.collect():
                self._deliver(self.current, letter)
            if self.current and self.current.stream:
                self._charge(self.current, self.current.stream.poll())

    def settle_iteration(self, attempt: Attempt) -> None:
        """Take in the last of an iteration's charges."""
        self.poll()
        if attempt.close_stream():
            self._after_charge()

    def close_iteration(self, attempt: Attempt) -> None:
        state = attempt.state
        self.state.add(state)
        self.current, self._warned_ns = None, 0
        self.recorder.checkpoint(self.state, state)
        self.recorder.emit(
            [*attempt.child_spans(), spans.agent_span(self.start, self.state, state)]
        )

    def close(self) -> None:
        self.closed.set()
        _open.discard(self)
        self.recorder.finish(self.state, spans.run_span(self.start, self.state))

    def announce(self, announcement: announce.Announcement) -> None:
        if not self.forked:
            with self.lock:
                owner = self.current.state if self.current else self.state
                announcement.make(owner.events, time.time_ns())

    def emit(self, span: spans.Span) -> None:
        with self.lock:
            self.recorder.emit([span])

    def save(self) -> None:
        self.recorder.checkpoint(self.state, self.current.state if self.current else None)

    def _total(self) -> Usage:
        return self.state.usage + self.current.state.usage if self.current else self.state.usage

    def _attempt(self, state: IterationState) -> Attempt:
        return Attempt(state, self._options.prices, self._options.model, self.warnings.once)

    def _deliver(self, attempt: Attempt | None, letter: Letter) -> None:
        if letter.denied_by:
            self.announce(announce.tool_denied(letter.denied_tool[:200], letter.denied_by[:20]))
        elif attempt and attempt is self.current:
            self._charge(attempt, letter.events())
        else:
            self._charge_late(attempt or self.last, letter.events())

    def _charge(self, attempt: Attempt, events: Iterable[UsageEvent]) -> None:
        if attempt.add(events):
            self._after_charge()

    def _charge_late(self, attempt: Attempt | None, events: Iterable[UsageEvent]) -> None:
        """Its iteration's span has ended, but the money still counts toward the run."""
        span_id = attempt.state.span_id if attempt else self.start.span_id
        late = self._attempt(IterationState(0, span_id, time.time_ns()))
        late.add(events)
        late.state.end_ns = late.now_ns()
        self.state.add_usage(late.state.usage, late.state.models)
        self._after_charge()
        self.recorder.emit(late.child_spans())

    def _after_charge(self) -> None:
        usage = self._total()
        if not self.state.near_cap and self.limits.near_cap(usage):
            self.state.near_cap, self._warned_ns = True, time.time_ns()
            warning = announce.budget_warning(self.limits, usage)
            self.announce(warning)
            self.recorder.leave_budget_warning(warning.message)
        if self.current and self.current.state.usage.unpriced_tokens and self._watches_dollars:
            blind = announce.blind_cap(self.current.state.number, self.current.state.models)
            self.warnings.once(f"in flight, {blind}", kind="unpriced")
        self.save()
        if self._on_spend:
            self._on_spend(usage.spend_usd)

    def _keep_up(self) -> None:
        ticks = 0
        while not self.closed.wait(_TICK_SECONDS):
            self.poll()
            ticks += 1
            with self.lock:
                if not (ticks % (_HEARTBEAT_SECONDS / _TICK_SECONDS) or self.closed.is_set()):
                    self.save()
                current, now_ns = self.current, time.time_ns()
                if current and 0 < self._warned_ns < now_ns - _WARNING_SPAN_DELAY_NS:
                    self._warned_ns = 0
                    so_far = replace(self.state, usage=self._total())
                    self.emit(spans.warning_span(self.start, so_far, current.state, now_ns))
            self.recorder.sync()
            if current and current.stream:
                prices.preload()  # while the agent starts, so that its first cost need not wait
