"""A run that has started. The library and the command both work through its public methods."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

from fullsend_otel._core import explain
from fullsend_otel._core.announcements import Announcement
from fullsend_otel._core.contract import Stop
from fullsend_otel._core.errors import BudgetExhausted
from fullsend_otel._core.holds import Allowance, Claim, Refusal, Room
from fullsend_otel._core.limits import Limits
from fullsend_otel._core.loop import Loop
from fullsend_otel._core.meter import Meter
from fullsend_otel._core.order import Order
from fullsend_otel._core.state import IterationState, RunStart, RunState
from fullsend_otel._core.usage import OUTPUT, UNCOUNTED, Unseen, Usage, UsageEvent
from fullsend_otel._log import Warnings, log_announcement
from fullsend_otel._run import review
from fullsend_otel._run.call_spans import CallSpans
from fullsend_otel._run.forks import ForkAware
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._run.lock import RunLock, once_unlocked
from fullsend_otel._run.observer import Observer, Snapshot
from fullsend_otel._run.options import Options
from fullsend_otel._run.parent import Terms
from fullsend_otel._run.recorder import Recorder
from fullsend_otel._run.result import RunResult, result_of
from fullsend_otel._sources.base import Invocation
from fullsend_otel._sources.stream import Stream
from fullsend_otel._telemetry import spans
from fullsend_otel._telemetry.tracing import Tracing
from fullsend_otel._waiting import SECONDS_ONCE_CANCELLED

_Kind = TypeVar("_Kind", bound=Observer)


class LiveRun(ForkAware):
    """Joins the loop and the meter to a lock, a clock, a journal and observers.

    Its methods may be called from any thread. A charge is on disk before the caller goes on.
    """

    def __init__(
        self, options: Options, start: RunStart, tracing: Tracing, warnings: Warnings
    ) -> None:
        """End it with `finish`, then `close`."""
        super().__init__()
        self.options, self.tracing, self.warnings = options, tracing, warnings
        self.lock = RunLock()
        self.meter = Meter(options.prices.find, start.limits)
        self.state = RunState(metered=start.proxy)  # Others only read it.
        self.loop = Loop(start, self.state, self.meter)
        self.recorder = Recorder(start, options, tracing, warnings)
        self.current: LiveIteration | None = None
        self.last: LiveIteration | None = None
        self.observers: list[Observer] = []
        self.terms = Terms(start.run_id)
        # The run and the iteration that its block is inside, if any.
        self.enclosing: tuple[LiveRun | None, LiveIteration | None] = None, None
        # The processes of runs inside it that read their own requests, and so need no proxy.
        self.metering_pids: set[int] = set()
        self.ended = threading.Event()
        self._calls = CallSpans(start, options.prices.find)
        self._memory: dict[str, Any] = {}

    # What is known so far

    @property
    def start(self) -> RunStart:
        return self.loop.start

    @property
    def limits(self) -> Limits:
        return self.meter.limits

    @property
    def usage(self) -> Usage:
        """The run's total, the open iteration included."""
        with self.lock:
            return self.meter.usage

    @property
    def result(self) -> RunResult:
        """How the run ended, or how it would end now."""
        state = self.state if self.ended.is_set() else self.so_far(self.loop.ending())
        return result_of(self.start, state, self.options.steps or [], self.recorder.path)

    def so_far(self, stop: Stop | None = None) -> RunState:
        with nullcontext() if self.forked else self.lock:
            return self.loop.snapshot(self.current.now_ns() if self.current else 0, stop)

    def remaining_usd(self) -> float | None:
        self.poll()
        with nullcontext() if self.forked else self.lock:
            return self.meter.remaining_usd()

    def room(self) -> Room:
        with self.lock:
            return self.meter.room().within(self.meter.outer_room)

    def observer(self, make: Callable[[LiveRun], _Kind]) -> _Kind:
        """The observer of this class, which is made on first use."""
        with self.lock:
            found: Any = next((each for each in self.observers if type(each) is make), None)
            if found is None:
                self.observers.append(found := make(self))
            return found  # type: ignore[no-any-return]

    # The loop

    def begin(self) -> LiveIteration:
        """Open the next iteration, or raise `BudgetExhausted`."""
        self._require_open()
        for observer in self.observers:
            observer.before_begin()
        with self.lock:
            self._poll()
            state = self.loop.begin(spans.new_id(), time.time_ns())
            if isinstance(state, Stop):
                self.publish()
                raise self._exhausted(state)
            self.current = self.last = iteration = self._iteration(state)
        state.span_id = self.tracing.start("agent", state.start_ns, state.span_id)
        with self.lock:
            self.publish()
        return iteration

    def next_iteration(self) -> LiveIteration | None:
        """As `begin`, for a loop that ends once the work is verified or a limit stops it."""
        self.loop.max_iterations = self.loop.max_iterations or 1
        try:
            return None if self.loop.verified else self.begin()
        except BudgetExhausted:
            return None

    def check(self, iteration: LiveIteration) -> None:
        self._require_open()
        self.poll()
        if halted := self.meter.halted:
            raise self._exhausted(self.loop.ending()._replace(reason=halted.limit))
        if iteration is self.current and iteration.is_late(self.limits):
            iteration.state.stopped_by = "timeout"
            raise self._exhausted(Stop("timeout"))
        if limit := self.interrupt(iteration):
            raise self._exhausted(Stop(limit))
        if self.state.refused_by:
            raise self._exhausted(self.loop.ending()._replace(reason=self.state.refused_by))

    def interrupt(self, iteration: LiveIteration) -> str:
        """If a limit is reached, mark the iteration as cut short by it, and return its name."""
        with self.lock:
            if limit := self.loop.interrupt(iteration.state, time.time_ns()):
                self.publish()
            return limit

    def judge(self, iteration: LiveIteration, verified: bool, how: str = "") -> None:
        self._require_open()
        with self.lock:
            self.loop.judge(iteration.state, verified, how)
            if self.options.steps is not None:
                self.publish()

    def end(
        self,
        iteration: LiveIteration,
        error: str = "",
        *,
        exit_code: int | None = None,
        timed_out: bool = False,
    ) -> None:
        """A process that was supervised has an `exit_code`, and was stopped if it was late."""
        if self.forked or iteration is not self.current:
            return
        for observer in self.observers:
            observer.before_end()
        with self.lock:
            if iteration is not self.current:
                return
            state, limits = iteration.state, self.limits
            iteration.stop_clock()
            state.error, state.exit_code = error or state.error, exit_code
            self._poll()
            if iteration.stream:
                self._charged(iteration, iteration.close_stream(), OUTPUT)
                if limits.hard_cap and iteration.runtime and iteration.runtime.out_of_budget:
                    self.interrupt(iteration)
            if iteration.never_started:
                state.cost_source = "reported"
            else:
                for finding in review.findings(iteration, self.start, self.warnings):
                    self.announce(finding)
            late = exit_code is None and not state.verified and iteration.is_late(limits)
            self.loop.end(state, timed_out or late, time.time_ns())
            self.meter.close(iteration.tally)
            self.current = None
            self.publish(just_ended=state)
            own_span = spans.agent_span(self.start, self.state, state)
            self.emit(*self._calls.at_end(iteration), own_span)

    def stop(self, stop: Stop) -> None:
        with self.lock:
            self.loop.stop(stop)

    def note(self, *, upstream_run: str = "", skipped: bool = False, over: bool = False) -> None:
        """Take in what a wrapped fullsend knows of the run. `over` is its own `over_budget`."""
        with self.lock:
            self.state.upstream_run = upstream_run or self.state.upstream_run
            self.state.skipped |= skipped
            self.state.over_budget |= over

    def finish(self, *, limit: str = "", error: str = "") -> None:
        """End the run. `limit` or `error` is what threw the caller out of its loop, if anything."""
        try:
            for observer in self.observers:
                observer.before_finish()
            if current := self.current:
                self.end(current, error or limit)
            with self.lock:
                self._poll()
                self._calls.explain(self.state)
                self.loop.finish(limit, time.time_ns())
                self.publish()
                self.ended.set()
                for observer in self.observers:
                    observer.finished()
            if not any(observer.delays_root_span for observer in self.observers):
                self.recorder.finish(self.start, self.state)
        finally:
            self.tracing.leave()

    def close(self) -> None:
        """Wait, briefly, for what is still on its way over the network."""
        timeout, final = self.options.export_timeout, Snapshot(self.start, self.state)
        if self.state.stop_reason == "cancelled":  # SIGKILL is on its way.
            timeout = min(timeout, SECONDS_ONCE_CANCELLED)
        early = [observer for observer in self.observers if observer.delays_root_span]
        try:
            for observer in early:
                observer.closed(final)
        finally:
            if early:
                self.recorder.finish(self.start, self.state)
            self.recorder.close(timeout)
            for observer in self.observers:
                if observer not in early:
                    observer.closed(final)

    # Usage coming in

    def open_stream(self, iteration: LiveIteration, argv: Sequence[str] = ()) -> Stream:
        if iteration.stream is None:
            # A proxied run's limits hold without the output.
            start_ns, proxied = iteration.state.start_ns, self.start.proxy
            watched = self.limits.watch_dollars and not proxied
            invocation = Invocation(argv, os.environ, start_ns, self._memory, watched, proxied)
            iteration.stream = Stream(invocation, self.options.runtime, self.options.stops_loops)
        return iteration.stream

    def feed(self, iteration: LiveIteration, chunk: bytes) -> None:
        """Read more of the agent's output."""
        self._require_open()
        with self.lock:
            if iteration is not self.current:
                raise RuntimeError("this iteration has ended, so its output cannot be read")
            self.charge(iteration, self.open_stream(iteration).feed(chunk))

    def charge(
        self, iteration: LiveIteration | None, events: Iterable[UsageEvent], source: str = OUTPUT
    ) -> None:
        """To an iteration, which may have ended, or to the run between two."""
        with self.lock:
            self._require_open()
            if iteration and iteration is self.current:
                self._charged(iteration, iteration.add(events, source), source)
                return
            # Its iteration's span has ended, but the money still counts toward the run.
            iteration = iteration or self.last
            span_id = iteration.state.span_id if iteration else self.start.span_id
            late = self._iteration(IterationState(0, span_id, time.time_ns()))
            events = late.add(events, source)
            late.stop_clock()
            self.meter.close(late.tally)
            self.state.add_late(late.state, is_floor=bool(late.tally.unseen))
            if late.tally.unseen:
                self.warnings.once(explain.floor(late.tally.unseen))
            self._charged(late, events, source)
            self.emit(*self._calls.at_end(late))

    def note_uncounted(self, iteration: LiveIteration | None, cause: str) -> None:
        """Make the cost a floor, with a warning, as model traffic has passed that was not read."""
        with self.lock:
            if not self.ended.is_set():
                self.warnings.once(explain.floor(cause))
                self.charge(iteration, [Unseen(cause)], UNCOUNTED)

    def allow(self, claim: Claim) -> Allowance | Refusal | None:
        """As `Meter.allow`, and under all that is above the run. Needs the lock."""
        self._poll()
        allowed = self.meter.allow(claim)
        for observer in self.observers:
            if isinstance(allowed, Allowance):
                allowed = observer.allow(claim, allowed)
        for hold in list(self.meter.holds) if allowed is None else ():
            hold.hurry()
        return allowed

    def refuse(self, iteration: LiveIteration | None, refusal: Refusal) -> None:
        with self.lock:
            if not self.ended.is_set():
                self.loop.refuse(iteration.state if iteration else None, refusal, time.time_ns())
                self.publish(refusal=refusal)

    def obey(self, order: Order) -> None:
        """Needs the lock."""
        if not (self.state.stopped_by or self.ended.is_set()):
            self.loop.obey(order, time.time_ns())
            self.publish()

    def poll(self) -> None:
        """Take in what has happened outside the run, and what the agent wrote to its own files."""
        with nullcontext() if self.forked else self.lock:
            if not (self.forked or self.ended.is_set()):
                self._poll()

    # News going out

    def announce(self, announcement: Announcement) -> None:
        if not self.forked:
            with self.lock:
                self.loop.announce(announcement, time.time_ns())
                self._pass_on_news()

    def emit(self, *ended: spans.Span) -> None:
        once_unlocked(partial(self.recorder.emit, self.start, ended))

    def publish(
        self,
        source: str = "",
        events: Sequence[UsageEvent] = (),
        refusal: Refusal | None = None,
        just_ended: IterationState | None = None,
    ) -> None:
        """The run has changed: journal it, and tell the observers. Needs the lock."""
        if self.loop.news:
            self._pass_on_news()
        meter, current = self.meter, self.loop.current
        self.state.unconfirmed_usd = meter.kept.spend_usd
        if self.recorder.directory:
            held_usd = meter.held.spend_usd
            self.recorder.checkpoint(self.start, self.state, just_ended or current, held_usd)
        run = None
        for observer in self.observers:
            if observer.follows_changes:
                if run is None:
                    tickets = [ticket for hold in meter.holds for ticket in hold.tickets]
                    cost = current.cost_source if current else "", meter.kept, meter.held
                    change = source, events, refusal
                    run = Snapshot(self.start, self.so_far(), *cost, tickets, *change)
                observer.changed(run)

    def _pass_on_news(self) -> None:
        news, self.loop.news = self.loop.news, []
        for announcement in news:
            log_announcement(announcement)
            for observer in self.observers:
                observer.announced(announcement)

    def _require_open(self) -> None:
        if self.forked:
            raise RuntimeError("a forked process can only record(); leave the rest to its parent")
        if self.ended.is_set():
            raise RuntimeError("the run has ended; do this inside its `with` block")

    def _iteration(self, state: IterationState) -> LiveIteration:
        return LiveIteration(state, self.meter, self.options.model, self.warnings.once)

    def _exhausted(self, stop: Stop) -> BudgetExhausted:
        reason = explain.reason(self.start, self.so_far(stop))
        return BudgetExhausted(reason, stop.reason, self.start.run_id)

    def _poll(self) -> None:
        for observer in self.observers:
            observer.poll()
        if self.current and self.current.stream:
            self.charge(self.current, self.current.stream.poll())

    def _charged(self, iteration: LiveIteration, events: Sequence[UsageEvent], source: str) -> None:
        if not events:
            return
        state, limits = iteration.state, self.limits
        self.loop.warn_if_near_cap(time.time_ns())
        self.publish(source, events)
        if state.usage.unpriced_tokens and limits.watch_dollars and iteration is self.current:
            blind = explain.blind_cap(state.number, state.models)
            self.warnings.once(f"in flight, {blind}", kind="unpriced")
        if iteration.tally.due_calls:
            self.emit(*self._calls.due(iteration))
