"""A run that has started. The library and the command both work through its public methods."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from fullsend_otel._config.prices import preload_prices
from fullsend_otel._core import explain, run_events
from fullsend_otel._core.counter import Allowance, CostEstimate, Hold, UsageCounter
from fullsend_otel._core.errors import BudgetExhausted
from fullsend_otel._core.limits import Limits, Remaining
from fullsend_otel._core.loop import Loop
from fullsend_otel._core.run_events import RunEvent
from fullsend_otel._core.state import Acknowledged, IterationState, RunStart, RunState
from fullsend_otel._core.status import Status
from fullsend_otel._core.stop import STOPPED, Rank, Scope, Stop, StopRequest, refusal
from fullsend_otel._core.usage import (
    NO_USAGE,
    OUTPUT,
    UNCOUNTED,
    WIRE,
    MissingUsage,
    Usage,
    UsageEvent,
)
from fullsend_otel._log import Warnings, log, log_announcement
from fullsend_otel._nesting.child import ChildUpdate
from fullsend_otel._nesting.ipc import ChildListener
from fullsend_otel._nesting.parent import ParentClient, Snapshot
from fullsend_otel._nesting.protocol import ParentInfo
from fullsend_otel._run.booking import Bookkeeper, settling, take_over
from fullsend_otel._run.live_iteration import CallSpans, LiveIteration, iteration_findings
from fullsend_otel._run.lock import ForkAware, RunLock, WaitQueue, once_unlocked
from fullsend_otel._run.notifier import Notifier
from fullsend_otel._run.options import Options
from fullsend_otel._run.progress import TICK_SECONDS, Progress, start_ticking
from fullsend_otel._run.recorder import Capture, Mailbox, Recorder
from fullsend_otel._run.result import RunResult, result_of
from fullsend_otel._run.status import refusal_text, status_of
from fullsend_otel._sources.stream import Stream
from fullsend_otel._telemetry import spans
from fullsend_otel._telemetry.tracing import Tracing
from fullsend_otel._waiting import SECONDS_ONCE_CANCELLED

if TYPE_CHECKING:
    from fullsend_otel._budgets.reservation import Reservation
    from fullsend_otel._gate.gate import Gate
    from fullsend_otel._proxy.server import Proxy

# How often a waiting request asks a parent again, whose holds end with no word to this run.
_PARENT_RECHECK_SECONDS = 0.05
_runs: set[LiveRun] = set()


def live_runs() -> list[LiveRun]:
    """Return every run that is going on in this process, or was when it was forked."""
    return list(_runs)


class LiveRun(ForkAware):
    """Joins the loop and the counter to a lock, a clock, a journal, and all that is around a run.

    Its methods may be called from any thread. A charge is on disk before the caller goes on.
    It calls the parts that it owns, and acts on their answers. They never call it.
    """

    def __init__(
        self,
        options: Options,
        start: RunStart,
        tracing: Tracing,
        warnings: Warnings,
        info: ParentInfo,
        *,
        parent: ParentClient | None = None,
        proxy: Proxy | None = None,
    ) -> None:
        """Make the run and its directory. Then call `open`, and at its end `finish` and `close`."""
        super().__init__()
        self.options = options
        self.tracing = tracing
        self.warnings = warnings
        self.info = info
        self.proxy = proxy
        self.state = RunState(metered=start.proxy)  # Others only read it.
        self.current: LiveIteration | None = None
        self.last: LiveIteration | None = None
        # The run and the iteration that its block is inside, if any.
        self.enclosing: tuple[LiveRun | None, LiveIteration | None] = None, None
        # The processes of runs inside it that read their own requests, and so need no proxy.
        self.metering_pids: set[int] = set()
        # A person is at the agent's terminal.
        self.is_attended = False
        self.ended = threading.Event()
        self.waiting = WaitQueue(_PARENT_RECHECK_SECONDS if parent else TICK_SECONDS)

        self._lock = RunLock()
        self._counter = UsageCounter(options.prices.find, start.limits)
        self._loop = Loop(start, self.state, self._counter)
        self._recorder = Recorder(start, options, tracing, warnings)
        self._calls = CallSpans(start, options.prices.find)
        self._progress = Progress(time.monotonic())
        self._parent = parent
        self._children = ChildListener(info)
        self._gate: Gate | None = None
        self._bookkeeper: Bookkeeper | None = None
        self._mailbox: Mailbox | None = None
        self._notifier: Notifier | None = None
        self._listeners: list[Callable[[RunEvent], object]] = []
        # What the readers of the agent's output remember from one iteration to the next.
        self._memory: dict[str, Any] = {}

    # What is known so far

    @property
    def start(self) -> RunStart:
        """What was fixed when the run started."""
        return self._loop.start

    @property
    def limits(self) -> Limits:
        """The run's limits, with what the shared budgets now allow it."""
        return self._counter.limits

    @property
    def directory(self) -> Path | None:
        """The run directory, if there is one."""
        return self._recorder.path

    @property
    def usage(self) -> Usage:
        """The run's total, the open iteration included."""
        with self._lock:
            return self._counter.usage

    @property
    def held(self) -> Usage:
        """The most that the requests in flight can use."""
        with self._lock:
            return self._counter.held

    @property
    def has_requests_in_flight(self) -> bool:
        """Whether any request has a hold."""
        return bool(self._counter.holds)

    @property
    def counts_estimates(self) -> str:
        """The dollar limit, if any, that tokens with no price would slip past."""
        return self._counter.counts_estimates

    @property
    def verified(self) -> bool:
        """Whether the work is done."""
        return self._loop.verified

    @property
    def barred(self) -> bool:
        """Whether it is settled that no further iteration starts."""
        return self._loop.barred

    @property
    def result(self) -> RunResult:
        """How the run ended, or how it would end now."""
        state = self.state if self.ended.is_set() else self.so_far(self._loop.ending())
        return result_of(self.start, state, self.options.steps or [], self.directory)

    def so_far(self, stop: Stop | None = None) -> RunState:
        """Copy the state, with the open iteration counted. It ends with `stop`, if given."""
        with nullcontext() if self.forked else self._lock:
            return self._loop.snapshot(self.current.now_ns() if self.current else 0, stop)

    def remaining_usd(self) -> float | None:
        """Return the dollars that are left right now, or None if there is no dollar limit."""
        self.poll()
        with nullcontext() if self.forked else self._lock:
            return self._counter.remaining_usd()

    def remaining(self) -> Remaining:
        """Return what the run's limits and its parent's leave."""
        with self._lock:
            return self._loop.remaining().within(self._counter.outer_remaining)

    def status(self) -> Status:
        """Return what is spent and left, by the budget store's figures of this moment."""
        self._refresh()
        with self._lock:
            return status_of(self._loop, self._counter, self._reservation)

    def refusal_text(self, stop: Stop) -> str:
        """Return the words with which to refuse a request of a person at a terminal."""
        self._refresh()
        with self._lock:
            return refusal_text(stop, self._loop, self._counter, self._reservation)

    def _refresh(self) -> None:
        if self._reservation and not self.ended.is_set():
            self._reservation.refresh()
        self.poll()

    @property
    def _reservation(self) -> Reservation | None:
        return self._bookkeeper.reservation if self._bookkeeper else None

    # The start and the end

    def open(self, reservation: Reservation | None) -> None:
        """Join the run to its shared budgets, its mailbox and its notifier, and start its clock."""
        options = self.options
        if reservation:
            self._start_booking(Bookkeeper(reservation, self._recorder))
        if options.notify:
            self._notifier = Notifier(options.notify, options.name, options.work_item_id)
            self.listen(self._notifier.notify)
        if self.directory:
            self._mailbox = Mailbox(self._recorder, self.directory)
            self.listen(self._mailbox.leave_budget_warning)
        _runs.add(self)
        start_ticking(self._tick, self.ended, self.warnings)
        with self._lock:
            self._publish()

    @property
    def is_waiting(self) -> bool:
        """Whether other runs' reservations keep the run from being admitted to its budgets."""
        return bool(self._reservation and self._reservation.is_waiting)

    def wait_for_admission(self) -> None:
        """Wait while the run `is_waiting`. Meanwhile `ps` lists it, and `stop` ends the wait."""
        if self._bookkeeper and self.is_waiting:
            self._bookkeeper.reservation.wait_for_admission(lambda: self.must_end(Scope.RUN))
        self.poll()

    def finish(self, *, limit: str = "", error: str = "") -> None:
        """End the run. `limit` or `error` is what threw the caller out of its loop, if anything."""
        try:
            if self.proxy:
                self.proxy.close()
            if self._gate:
                self._gate.close()
            self._children.catch_up()
            if current := self.current:
                self.end(current, error or limit)
            with self._lock:
                self._poll()
                self._calls.explain(self.state)
                self._loop.finish(limit, time.time_ns())
                self._publish()
                self._mark_ended()
                if self._parent:
                    self._parent.leave()
            if self._bookkeeper:
                self._bookkeeper.reservation.settle()
            else:  # The last booking may still add an event to the root span.
                self._recorder.finish(self.start, self.state)
        finally:
            self.tracing.leave()

    def close(self) -> None:
        """Wait, briefly, for what is still on its way over the network."""
        timeout = self.options.export_timeout
        if self.state.stop_reason == "cancelled":  # SIGKILL is on its way.
            timeout = min(timeout, SECONDS_ONCE_CANCELLED)
        try:
            if self._bookkeeper:
                self._bookkeeper.close()
                self._poll_budgets(self._bookkeeper)
                self.emit(*self._bookkeeper.spans())
        finally:
            if self._bookkeeper:
                self._recorder.finish(self.start, self.state)
            self._recorder.close(timeout)
            for part in (self._notifier, self._mailbox, self._children):
                if part:
                    part.close()

    def _mark_ended(self) -> None:
        self.ended.set()
        _runs.discard(self)
        self.waiting.changed(wake_all=True)

    def _require_open(self) -> None:
        if self.forked:
            raise RuntimeError("a forked process can only record(); leave the rest to its parent")
        if self.ended.is_set():
            raise RuntimeError("the run has ended; do this inside its `with` block")

    # Iterations

    def begin(self) -> LiveIteration:
        """Open the next iteration, or raise `BudgetExhausted`."""
        self._require_open()
        self.confirm_reservation()
        with self._lock:
            self._poll()
            state = self._loop.begin(spans.new_id(), time.time_ns())
            if isinstance(state, Stop):
                self._publish()
                raise self._exhausted(state)
            self.current = self.last = iteration = self._iteration(state)
        state.span_id = self.tracing.start("agent", state.start_ns, state.span_id)
        with self._lock:
            self._publish()
        return iteration

    def next_iteration(self) -> LiveIteration | None:
        """Open the next iteration, or return None once the work is verified or the run stops."""
        self._loop.max_iterations = self._loop.max_iterations or 1
        try:
            return None if self._loop.verified else self.begin()
        except BudgetExhausted:
            return None

    def judge(self, iteration: LiveIteration, verified: bool, unchecked_how: str = "") -> None:
        """Take in whether an iteration's work is verified, as `Loop.judge` does."""
        self._require_open()
        with self._lock:
            self._loop.judge(iteration.state, verified, unchecked_how)
            if self.options.steps is not None:
                self._publish()

    def end(
        self,
        iteration: LiveIteration,
        error: str = "",
        *,
        exit_code: int | None = None,
        timed_out: bool = False,
    ) -> None:
        """End an iteration, and emit its spans. Later calls do nothing.

        A process that was supervised has an `exit_code`, and was stopped if it was late.
        """
        if self.forked or iteration is not self.current:
            return
        if self._gate:
            self._gate.end_iteration(has_proxy=bool(self.proxy))
        self._children.catch_up()
        with self._lock:
            if iteration is not self.current:
                return
            state, limits = iteration.state, self.limits
            iteration.stop_clock()
            state.error = error or state.error
            state.exit_code = exit_code
            self._poll()
            if iteration.stream:
                self._charged(iteration, iteration.close_stream(), OUTPUT)
                if limits.hard_cap and iteration.runtime and iteration.runtime.out_of_budget:
                    self.interrupt(iteration)
            saw_all_spend = self._reservation and self._reservation.is_gated
            if iteration.never_started or (saw_all_spend and iteration.shows_no_spend):
                state.cost_source = "reported"
            if not iteration.never_started:
                for finding in iteration_findings(iteration, self.start, self.warnings):
                    self.announce(finding)
            late = exit_code is None and not state.verified and iteration.is_late(limits)
            self._loop.end(state, timed_out or late, time.time_ns())
            self._counter.close(iteration.tally)
            self.current = None
            self._publish(just_ended=state)
            own_span = spans.agent_span(self.start, self.state, state)
            self.emit(*self._calls.at_end(iteration), own_span)

    def note(self, *, upstream_run: str = "", skipped: bool = False, over: bool = False) -> None:
        """Take in what a wrapped fullsend knows of the run. `over` is its own `over_budget`."""
        with self._lock:
            self.state.upstream_run = upstream_run or self.state.upstream_run
            self.state.skipped |= skipped
            self.state.over_budget |= over

    def _iteration(self, state: IterationState) -> LiveIteration:
        return LiveIteration(state, self._counter, self.options.model, self.warnings.once)

    # Stopping

    def stop(self, stop: Stop, iteration: LiveIteration | None = None) -> None:
        """Stop the run, as far as the stop's scope goes. It cuts `iteration` short, if given."""
        with self._lock:
            if self.ended.is_set():
                return
            state = iteration.state if iteration else None
            self._loop.stop(stop, state, time.time_ns(), self.is_attended)
            if stop.scope > Scope.NEXT_ITERATION:
                self._publish(stop=stop)

    def must_end(self, scope: Scope) -> bool:
        """Return whether a stop has come that ends at least this much."""
        return self._loop.stop_reaching(scope) is not None

    def check(self, iteration: LiveIteration) -> None:
        """Raise `BudgetExhausted` if the iteration must not go on."""
        self._require_open()
        self.poll()
        if stop := self._loop.stop_reaching(Scope.ALL_REQUESTS):
            raise self._exhausted(replace(self._loop.ending(), reason=stop.reason))
        if iteration is self.current and iteration.is_late(self.limits):
            self._loop.time_out(iteration.state)
            raise self._exhausted(Stop("timeout"))
        if limit := self.interrupt(iteration):
            raise self._exhausted(Stop(limit))
        if self.state.refused_by:
            raise self._exhausted(replace(self._loop.ending(), reason=self.state.refused_by))

    def interrupt(self, iteration: LiveIteration) -> str:
        """If a limit is reached, mark the iteration as cut short by it, and return its name."""
        with self._lock:
            if limit := self._loop.interrupt(iteration.state, time.time_ns()):
                self._publish()
            return limit

    def _request_stop(self, stop_request: StopRequest) -> None:
        if not (self.state.stopped_by or self.ended.is_set()):
            self._loop.announce(run_events.stop_requested(stop_request), time.time_ns())
            self.stop(stop_request.stop, self.current)

    def _exhausted(self, stop: Stop) -> BudgetExhausted:
        reason = explain.reason(self.start, self.so_far(stop))
        return BudgetExhausted(reason, stop.reason, self.start.run_id)

    # Usage

    def open_stream(self, iteration: LiveIteration, argv: Sequence[str] = ()) -> Stream:
        """Return the reader of the iteration's output, which is made on first use."""
        if iteration.stream is None and not self.start.proxy:
            self.expect_ungated_spend()
        return iteration.open_stream(argv, self.start, self.options, self._memory)

    def feed(self, iteration: LiveIteration, chunk: bytes) -> None:
        """Read more of the agent's output."""
        self._require_open()
        with self._lock:
            if iteration is not self.current:
                raise RuntimeError("this iteration has ended, so its output cannot be read")
            self.charge(iteration, self.open_stream(iteration).feed(chunk))

    def charge(
        self, iteration: LiveIteration | None, events: Iterable[UsageEvent], source: str = OUTPUT
    ) -> None:
        """Count usage toward an iteration, which may have ended, or toward the run between two."""
        with self._lock:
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
            self._counter.close(late.tally)
            self.state.add_late(late.state, is_lower_bound=bool(late.tally.missing_usage))
            if late.tally.missing_usage:
                self.warnings.once(explain.lower_bound(late.tally.missing_usage))
            self._charged(late, events, source)
            self.emit(*self._calls.at_end(late))

    def note_uncounted(self, iteration: LiveIteration | None, cause: str) -> None:
        """Make the cost a lower bound, with a warning, as model traffic has passed unread."""
        with self._lock:
            if not self.ended.is_set():
                self.warnings.once(explain.lower_bound(cause))
                self.expect_ungated_spend()
                self.charge(iteration, [MissingUsage(cause)], UNCOUNTED)

    def _charged(self, iteration: LiveIteration, events: Sequence[UsageEvent], source: str) -> None:
        if not events:
            return
        state, limits = iteration.state, self.limits
        self._loop.warn_if_near_cap(time.time_ns())
        self._publish(source, events)
        if state.usage.unpriced_tokens and limits.watch_dollars and iteration is self.current:
            blind = explain.uncountable_iteration(state.number, state.models)
            self.warnings.once(blind, kind="unpriced")
        if iteration.tally.due_calls:
            self.emit(*self._calls.due(iteration))

    # Requests on the wire

    @property
    def gate(self) -> Gate:
        """The gate that the run's requests pass, which is made on first use."""
        if self._gate is None:
            from fullsend_otel._gate.gate import Gate

            with self._lock:
                self._gate = self._gate or Gate()
        return self._gate

    def hold(self, estimate: CostEstimate, hold: Hold) -> Allowance | Stop | None:
        """Admit a request under the run's limits, its budgets and its parent, in one step.

        What it may use is added to `hold`. None means to wait in `waiting`, and ask again.
        """
        with self._lock:
            if self.ended.is_set():
                return refusal("ended")
            self._poll()
            allowed = self._loop.stop_reaching(Scope.ALL_REQUESTS) or self._counter.allow(estimate)
            if self._bookkeeper:
                allowed = self._bookkeeper.admit(estimate, allowed, hold, self._loop.is_paused)
            if isinstance(allowed, Allowance) and self._parent:  # Last, as it holds what it allows.
                allowed = self._parent.allow(estimate, allowed)
                self._follow_parent(self._parent)
            if isinstance(allowed, Allowance):
                hold.most += estimate.usage(allowed.output)
                self._counter.holds.add(hold)
                if self._loop.may_go_on:
                    self._loop.go_on()
                    self.gate.go_on()
                self._publish(is_gated=True)
            elif allowed is None and not hold.waits_for_store:
                for other in list(self._counter.holds):
                    other.hurry()
            return allowed

    def settle(
        self,
        hold: Hold | None,
        iteration: LiveIteration | None,
        events: Sequence[UsageEvent],
        source: str,
        most: Usage | None = None,
    ) -> None:
        """Count a request's usage and end its hold. What `most` has beyond that is unconfirmed.

        A hold may be settled once more, which takes the place of what was unconfirmed.
        """
        counter = self._counter
        with self._lock, settling(self._bookkeeper, hold):
            if self.ended.is_set():
                return
            self.state.metered = True
            before = counter.usage
            if hold and hold.unconfirmed is not NO_USAGE:
                counter.add_unconfirmed(NO_USAGE - hold.unconfirmed)
            if hold and not most:
                counter.holds.discard(hold)
            # The hold stands until the unconfirmed part is known, should the run die in between.
            self.charge(iteration, events, source)
            if hold and most:
                counter.end_unconfirmed(hold, most, booked=counter.usage - before)
            if hold and (most or not events):
                self._publish(is_gated=True)

    def give_ticket(self, hold: Hold, ticket: str, is_used: bool) -> None:
        """Name a hold's request, so that a proxy on its way does not count it again."""
        with self._lock:
            self._counter.give_ticket(hold, ticket, is_used)
            if not self.ended.is_set():
                self._publish()

    def use_ticket(self, digest: Callable[[], str]) -> bool:
        """Return, once, whether the HTTP hook or an inner run has admitted this body."""
        with self._lock:
            return self._counter.use_ticket(digest)

    def leave_wrap_up_note(self) -> None:
        """Have the agent add the wrap-up note itself, if it can."""
        if self._mailbox:
            self._mailbox.leave_wrap_up_note()

    # Runs inside this one

    @property
    def info_for_children(self) -> ParentInfo:
        """What its children are told, with the address at which it listens, if it does."""
        return self._children.info

    def listen_for_children(self) -> dict[str, str]:
        """Let other processes reach the run, and return the variable that leads them to it."""
        with nullcontext() if self.forked else self._lock:
            if not (self.forked or self.ended.is_set() or self._children.is_listening):
                outer, enclosing = self.info.outer, self.enclosing[0]
                if enclosing and not enclosing.forked:  # Our children may outlive us.
                    enclosing.listen_for_children()
                    outer = enclosing.info_for_children
                try:
                    self._children.listen(self, outer, self.directory)
                except OSError as error:
                    self.warnings.once(f"runs inside this one cannot be counted: {error.strerror}")
            return self._children.environment()

    def take_child_update(self, update: ChildUpdate, iteration: LiveIteration | None) -> bool:
        """Count a change in an inner run, in one step. Return False if this run has ended."""
        with self._lock, settling(self._bookkeeper, update.hold):
            if self.ended.is_set():
                return False
            iteration = iteration or self.current
            self.metering_pids.update(update.metering_pids)
            self._counter.set_hold(update.hold, update.held, update.tickets)
            self._counter.add_unconfirmed(update.unconfirmed)
            for event, source in update.events:
                self.charge(iteration, [event], source)
            if not update.events:
                self._publish()
            if update.stop:
                self.stop(update.stop, iteration)
            return True

    def take_back_unconfirmed(self, usage: Usage) -> bool:
        """Lower what is unconfirmed by `usage`, and return True, if that much is unconfirmed."""
        with self._lock:
            if self.ended.is_set() or self._counter.unconfirmed.spend_usd <= usage.spend_usd - 1e-9:
                return False
            self._counter.add_unconfirmed(NO_USAGE - usage)
            self._publish()
            return True

    # The parent and the shared budgets

    def confirm_reservation(self) -> None:
        """Make sure, before an iteration, that a pause has not cost the run its reservation."""
        if self._bookkeeper:
            self._bookkeeper.reservation.confirm(self.remaining().reached == "shared_budget")
        if self._parent:
            with self._lock:
                self._parent.before_begin()
                self._follow_parent(self._parent)

    def expect_ungated_spend(self, waits: bool = False) -> None:
        """Reserve the rest of the cap, as the run may spend where no gate sees it first."""
        if self._bookkeeper and not self.forked:
            self._bookkeeper.reservation.stop_drawing(waits)

    def _follow_parent(self, parent: ParentClient) -> None:
        """Act on what the last call of the parent has found out."""
        if parent.is_alone and not (self.state.acknowledged or self.ended.is_set()):
            self._go_on_alone(parent)
        self._counter.outer_remaining = parent.remaining

    def _go_on_alone(self, parent: ParentClient) -> None:
        """Book and report the rest of the run's spend itself, as no outer run is left."""
        if parent.is_worker:
            log.warning("the run has ended, so this worker's usage is no longer counted")
            self._mark_ended()
            return
        total = parent.acknowledged
        self.state.acknowledged = Acknowledged(total.models, total.unconfirmed.spend_usd)
        log.info("the outer run has ended, so this run goes on as one of its own")
        if parent.info.booking:
            self._take_over_booking(parent)
        self._publish()

    def _take_over_booking(self, parent: ParentClient) -> None:
        parts = self.options, self.start, self._recorder, self._bookkeeper
        taken_over = take_over(self.info.booking, parent, *parts)
        if isinstance(taken_over, Stop):
            self.stop(taken_over)
        else:
            self._start_booking(taken_over)

    def _start_booking(self, bookkeeper: Bookkeeper) -> None:
        self._bookkeeper = bookkeeper
        self._keep_to_budgets(bookkeeper)
        bookkeeper.start(self.start, self.so_far(), self._counter.holds, self.waiting.changed)

    def _keep_to_budgets(self, bookkeeper: Bookkeeper, detail: str = "") -> bool:
        """Hold the run to the store's last answer, and return whether that has changed anything."""
        reservation = bookkeeper.reservation
        words = Stop("shared_budget", detail, reservation.advice)
        has_grown = (bookkeeper.allowed_usd or 0) > (self.limits.shared_budget or 0)
        if has_grown and self.is_attended and self._mailbox:
            self._mailbox.take_back_note(may_come_again=True)
        has_changed = self._loop.hold_to(bookkeeper.allowed_usd, reservation.budget_name, words)
        self._counter.obtainable_usd = reservation.obtainable_usd
        if reservation.refusal and not (self.barred or self.must_end(Scope.RUN)):
            self.stop(Stop("shared_budget", reservation.refusal, reservation.advice, Rank.BARRED))
        return has_changed

    def _poll_budgets(self, bookkeeper: Bookkeeper) -> None:
        if stop_request := bookkeeper.reservation.stop_request:
            self._request_stop(stop_request)
        detail = ""
        for event in bookkeeper.reservation.take_events():
            self.announce(event)
            if event.name == "shared_budget_reduced":
                detail = event.message
            elif not self.ended.is_set():  # The alert must not wait for the run's end.
                self.emit(*bookkeeper.spans(event))
        if not self.ended.is_set() and self._keep_to_budgets(bookkeeper, detail):
            self._publish()

    # What comes in unasked

    def poll(self) -> None:
        """Take in what has happened outside the run, and what the agent wrote to its own files."""
        with nullcontext() if self.forked else self._lock:
            if not (self.forked or self.ended.is_set()):
                self._poll()

    def _poll(self) -> None:
        if self._bookkeeper:
            self._poll_budgets(self._bookkeeper)
        if parent := self._parent:
            parent.report()
            self._follow_parent(parent)
            if parent.remaining.reached == STOPPED and not self.must_end(Scope.RUN):
                self.stop(refusal(STOPPED, levels_up=1), self.current)
        if self._mailbox:
            self._poll_mailbox(self._mailbox)
        if self.current and self.current.stream:
            self.charge(self.current, self.current.stream.poll())

    def _poll_mailbox(self, mailbox: Mailbox) -> None:
        for message in mailbox.collect():
            if isinstance(message, StopRequest):
                self._request_stop(message)
            else:
                self.announce(message)
        if self.current and mailbox.note_was_just_read():
            if self.is_attended:  # The person's next prompt must not bring it again.
                mailbox.take_back_note(may_come_again=False)
            self.stop(self._loop.stop_for_the_note(), self.current)

    def _tick(self, now: float) -> None:
        progress = self._progress
        with self._lock:
            if self.ended.is_set():
                return
            current, so_far = self.current, self.so_far()
            provisional_usd = current.tally.provisional_usd if current else 0.0
            progress.add(now, so_far.usage.spend_usd)
            self.state.spend_a_minute_ago = progress.spend_a_minute_ago
            if progress.heartbeat_is_due(now):
                self._publish()
            number = current.state.number if current else 0
            if name := progress.due_span(number, self._recorder.exports_spans):
                parent_id = (current.state if current else self.start).span_id
                self.emit(spans.progress_span(name, self.start, so_far, parent_id, time.time_ns()))
        self._recorder.tick(so_far, provisional_usd)
        self.poll()
        if current and current.stream:
            preload_prices()  # while the agent starts, so that its first cost need not wait

    # What goes out

    def listen(self, listener: Callable[[RunEvent], object]) -> None:
        """Have a function told of each of the run's events. It must not block."""
        self._listeners.append(listener)

    def announce(self, event: RunEvent) -> None:
        """Tell the user of an event: in the log, on the span and through the listeners."""
        if not self.forked:
            with self._lock:
                self._loop.announce(event, time.time_ns())
                self._pass_on_events()

    def emit(self, *ended: spans.Span) -> None:
        """Write and export spans that have ended."""
        once_unlocked(partial(self._recorder.emit, self.start, ended))

    def capture(self, iteration: LiveIteration, name: str) -> Capture:
        """Open a file in the iteration's folder, for a child's output."""
        return Capture(self._recorder, iteration.state.number, name)

    def _publish(
        self,
        source: str = "",
        events: Sequence[UsageEvent] = (),
        stop: Stop | None = None,
        just_ended: IterationState | None = None,
        is_gated: bool = False,
    ) -> None:
        """Pass a change on to the journal, the budgets, the parent and the requests that wait."""
        if self._loop.events:
            self._pass_on_events()
        counter, current = self._counter, self._loop.current
        self.state.unconfirmed_usd = counter.unconfirmed.spend_usd
        if self._recorder.directory:
            held_usd = counter.held.spend_usd
            self._recorder.checkpoint(self.start, self.state, just_ended or current, held_usd)
        if self._bookkeeper:
            is_gated = is_gated or source in WIRE
            self._bookkeeper.follow(self.start, self.so_far(), counter.holds, is_gated)
        if self._parent:
            snapshot = Snapshot.of(self._loop, counter, self.so_far(), self.metering_pids)
            self._parent.report(snapshot._replace(source=source, events=events, stop=stop))
            self._follow_parent(self._parent)
        self.waiting.changed()

    def _pass_on_events(self) -> None:
        events, self._loop.events = self._loop.events, []
        for event in events:
            log_announcement(event)
            if event.name == "budget_warning" and self.current:
                self._progress.note_warning(time.monotonic(), self.current.state.number)
            for listener in self._listeners:
                listener(event)
