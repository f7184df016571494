"""A run that has started. The library and the command both work through its public methods."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from fullsend_otel._config import price_list
from fullsend_otel._core import explain
from fullsend_otel._core.contract import Stop, stop_before_iteration
from fullsend_otel._core.errors import BudgetExhausted
from fullsend_otel._core.meter import Hold, Meter
from fullsend_otel._core.price import CAUTIOUS, Price
from fullsend_otel._core.state import IterationState, RunStart, RunState
from fullsend_otel._core.usage import OUTPUT, PROXY, Billing, Usage, UsageEvent
from fullsend_otel._log import Warnings
from fullsend_otel._notify import Notifier
from fullsend_otel._run import announce, review
from fullsend_otel._run.admission import Admission
from fullsend_otel._run.inbox import Inbox, Message
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._run.lock import RunLock, once_unlocked
from fullsend_otel._run.options import Options, storable
from fullsend_otel._run.recorder import Recorder
from fullsend_otel._run.result import RunResult, result_of
from fullsend_otel._sources.base import Invocation
from fullsend_otel._sources.stream import Stream
from fullsend_otel._stores.metrics import metrics_of
from fullsend_otel._telemetry import spans, tracing
from fullsend_otel._waiting import SECONDS_ONCE_CANCELLED

if TYPE_CHECKING:
    from fullsend_otel._run.wire import Wire

_TICK_SECONDS = 0.25
# The journal is written at least this often, so that it tells how long a killed run lived.
_HEARTBEAT_SECONDS = 5
# An iteration that ends sooner than this after the budget warning carries the news itself.
_WARNING_SPAN_DELAY_NS = 10**9
_live: set[LiveRun] = set()


def live_runs() -> list[LiveRun]:
    """Every run that is going on in this process."""
    return list(_live)


class LiveRun:
    """Its methods may be called from any thread. A charge is on disk before the caller goes on."""

    def __init__(self, options: Options, admission: Admission | None = None) -> None:
        """Makes the run's span the caller's current one. End it with `finish`, then `close`."""
        self._admission = admission = admission or Admission(options)
        self.options = options
        self.enclosing = admission.enclosing
        self.state = RunState(shared_budget=admission.budget_name, metered=bool(options.proxy))
        self.current: LiveIteration | None = None
        self.last: LiveIteration | None = None
        self.warnings = Warnings()
        # A `for` loop and the command set this to 1 if the caller gave none.
        self.max_iterations = options.limits.max_iterations
        # The agent's output is passed on to our own stdout, where an outer run may read it.
        self.prints_output = True
        self.limits = admission.limits
        self._meter = Meter(self._price, self.limits)
        self._wire: Wire | None = None
        self._lock = RunLock()
        self._closed = threading.Event()
        self._pid = os.getpid()
        self._tries_on_step = self._warned_ns = 0
        self._cap_announced = False
        self._notifier = Notifier(options.notify, options.name, options.work_item_id)
        self._conversations: dict[str, Any] = {}
        # The stop that has barred an iteration, the one that will, and one that outranks both.
        self._stop: Stop | None = admission.refusal
        self._asked: Stop | None = None
        self._aborted: Stop | None = None

        if options.proxy:
            self.wire()
        start_ns = time.time_ns()
        self.tracing = tracing.Tracing(options.tracer_provider, start_ns, self, self.warnings)
        self.start = RunStart(
            admission.run_id,
            options.name,
            start_ns,
            self.tracing.trace_id,
            self.tracing.span_id,
            self.tracing.parent_id,
            self.tracing.remote_parent,
            None if tracing.disabled() else tracing.resource(self.tracing.provider),
            options.work_item_id,
            options.labels,
            self.limits,
            None if options.steps is None else [storable(step) for step in options.steps],
            outer_run_id=admission.outer_run_id,
            proxy=bool(options.proxy),
        )
        self.recorder = Recorder(self.start, options.output_dir, self.tracing, self.warnings)
        self._inbox = Inbox(self.recorder.path)
        self._save()
        admission.started(self)
        _live.add(self)
        threading.Thread(target=self._keep_up, name="fullsend-run", daemon=True).start()

    # What is known so far

    @property
    def forked(self) -> bool:
        """This is a worker's copy of its parent's run, whose lock and files it must not touch."""
        return os.getpid() != self._pid

    @property
    def usage(self) -> Usage:
        """The run's total, the open iteration included."""
        if self.forked:
            return self._meter.usage
        with self._lock:
            return self._meter.usage

    @property
    def ended(self) -> bool:
        return self._closed.is_set()

    @property
    def verified(self) -> bool:
        steps = self.options.steps
        return self.state.steps_done >= (1 if steps is None else len(steps))

    @property
    def barred(self) -> bool:
        """No further iteration can start. From the start, if a shared budget refused the run."""
        return self._stop is not None

    @property
    def result(self) -> RunResult:
        """How the run ended, or how it would end now."""
        state = self.state
        if not self._closed.is_set():
            state = self._so_far(Stop("verified") if self.verified else self._likely_stop())
        return result_of(self.start, state, self.options.steps or [], self.recorder.path)

    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json, with the open iteration counted as if it ended now."""
        with self._lock:
            state = replace(self.state, models=dict(self.state.models))
            if current := self.current:
                state.add(replace(current.state, end_ns=current.now_ns()))
            return metrics_of(self.start, state)

    def remaining_usd(self) -> float | None:
        self.poll()
        return self.limits.remaining_usd(self.usage)

    def env(self, iteration: LiveIteration) -> dict[str, str]:
        """The variables for a process that the iteration starts."""
        env = {
            "TRACEPARENT": self.tracing.traceparent(iteration.state.span_id),
            "FULLSEND_ITERATION": str(iteration.state.number),
        }
        if self.recorder.path:
            env["FULLSEND_RUN_DIR"] = str(self.recorder.path)
        if (remaining := self.remaining_usd()) is not None:
            env["FULLSEND_REMAINING_USD"] = f"{Decimal(f'{remaining:.12g}'):f}"
        return env | self._wire.env if self._wire else env

    # The loop

    def begin(self) -> LiveIteration:
        """Open the next iteration, or raise `BudgetExhausted`. The contract's one boundary."""
        self._require_open()
        self._admission.refresh()
        with self._lock:
            if self.current:
                raise RuntimeError("an iteration is still open; parallel work goes inside one")
            if self.options.steps is None:
                # More work is wanted, so an earlier success was not the end.
                self.state.steps_done = 0
            elif self.verified:
                raise RuntimeError("every step is done")
            if stop := self._stop or self._stop_before_iteration():
                raise self._exhausted(stop)
            self._tries_on_step += 1
            state = IterationState(self.state.iterations + 1, spans.new_id(), time.time_ns())
            self.current = self.last = iteration = self._iteration(state)
            iteration.step_index = self.state.steps_done
        state.span_id = self.tracing.start("agent", state.start_ns, state.span_id)
        if self.recorder.directory:
            with self._lock:
                self._save()
        return iteration

    def next_iteration(self) -> LiveIteration | None:
        """As `begin`, for a loop that ends once the work is verified or a limit stops it."""
        self.max_iterations = self.max_iterations or 1
        try:
            return None if self.verified else self.begin()
        except BudgetExhausted:
            return None

    def check(self, iteration: LiveIteration) -> None:
        self._require_open()
        self.poll()
        if iteration is self.current and self._is_late(iteration):
            iteration.state.stopped_by = "timeout"
            raise self._exhausted(Stop("timeout"))
        if limit := self.interrupt(iteration):
            raise self._exhausted(Stop(limit))
        if self.state.refused_by:
            raise self._exhausted(self._likely_stop())

    def interrupt(self, iteration: LiveIteration) -> str:
        """If a limit is reached, mark the iteration as cut short by it, and return its name."""
        with self._lock:
            hit = self.limits.hit(self._meter.usage)
            if hit and not iteration.state.stopped_by and iteration is self.current:
                iteration.state.stopped_by, self.state.interrupted = hit[0], True
                message = announce.interrupting(iteration.state, self.limits, self._meter.usage)
                self._notifier.tell("interrupting", message)
            return hit[0] if hit else ""

    def judge(self, iteration: LiveIteration, verified: bool) -> None:
        """Also after its end: that is the contract's post-loop sweep."""
        self._require_open()
        with self._lock:
            if iteration is self.current and iteration.refused_at:
                verified = False  # a framework may have swallowed the refusal
            ahead = self.state.steps_done - iteration.step_index
            if verified and ahead == 0:
                self.state.steps_done += 1
            elif not verified and iteration.verified and ahead == 1:
                self.state.steps_done -= 1
            iteration.verified = verified
            if self.options.steps is not None:
                self._save()

    def end(
        self,
        iteration: LiveIteration,
        error: str = "",
        *,
        exit_code: int | None = None,
        timed_out: bool = False,
    ) -> None:
        """A process that was supervised has an `exit_code`, and was stopped if it was late."""
        if self.forked:
            return
        if self._wire and iteration is self.current:
            self._wire.let_requests_settle()
        with self._lock:
            if iteration is not self.current:
                return
            state = iteration.state
            state.end_ns = state.end_ns or iteration.now_ns()
            state.error, state.exit_code = error or state.error, exit_code
            self._poll()
            self._charged(iteration, iteration.close_stream())
            if self.limits.hard_cap and iteration.runtime and iteration.runtime.out_of_budget:
                self.interrupt(iteration)
            late = exit_code is None and not iteration.verified and self._is_late(iteration)
            if timed_out or late:
                state.stopped_by = "timeout"
            if state.stopped_by and not iteration.verified:
                state.error = f"stopped by {state.stopped_by}"
            if iteration.never_started:
                state.cost_source = "reported"
            else:
                for announcement in review.findings(
                    iteration, self.start, self.limits, self.warnings
                ):
                    self.announce(announcement)
                self._announce_cap()
            self._meter.close(iteration.tally)
            self.state.add(state)
            self.current, self._warned_ns = None, 0
            self.recorder.checkpoint(self.state, state)
            self.emit(*iteration.child_spans(), spans.agent_span(self.start, self.state, state))

    def stop(self, stop_reason: str, detail: str = "", advice: str = "") -> None:
        """Bar further iterations. A limit's name counts as that limit being reached."""
        self._asked = self._asked or Stop(stop_reason, detail, advice)

    def hold_to(self, shared_usd: float) -> None:
        """Change what the shared budgets allow this run in all."""
        with self._lock:
            self.limits = self._meter.limits = replace(self.limits, shared_budget=shared_usd)
            self.start = self.recorder.start = replace(self.start, limits=self.limits)
            self._save()

    def abort(self, stop_reason: str, detail: str = "", advice: str = "") -> None:
        """Have the run end with this reason, even if its work was verified."""
        self._aborted = Stop(stop_reason, detail, advice)

    def finish(self, *, limit: str = "") -> None:
        """End the run. `limit` is the one that threw the caller out of its loop, if any."""
        aborted, state = self._aborted, self.state
        try:
            if self._wire:
                self._wire.close()
            with self._lock:
                if self.current:
                    self.end(self.current, (aborted.detail or aborted.reason) if aborted else limit)
                self.poll()
                self._announce_cap()
                stop = aborted or (Stop("verified") if self.verified else self._stop)
                if not stop and limit:
                    # The loop has ended, and with it any iteration that was still due.
                    stop = self._stop_before_iteration() or Stop(limit)
                stop = self._admission.explained(stop or self._likely_stop())
                state.stop_reason, state.detail, state.advice, _ = stop
                state.end_ns = max(time.time_ns(), self.last.state.end_ns if self.last else 0)
                if state.outcome == "degraded" and not state.over_budget:
                    self._notifier.tell("stopped", announce.stopped(self.start, state))
                announce.overdrawn(self.limits, state)
                self._closed.set()
                _live.discard(self)
                if self._admission.books:  # The last booking may add a warning to the root span.
                    self._save()
                else:
                    once_unlocked(self._record_end)
        finally:
            self.tracing.leave()

    def close(self) -> None:
        """Wait, briefly, for what is still on its way over the network."""
        timeout = self.options.export_timeout
        hurried = self.state.stop_reason == "cancelled"  # SIGKILL is on its way
        try:
            self._admission.ended(hurried)
        finally:
            if self._admission.books:
                self._record_end()
            self.recorder.close(min(timeout, SECONDS_ONCE_CANCELLED) if hurried else timeout)
            self._notifier.finish()

    # Usage coming in

    def open_stream(self, iteration: LiveIteration, argv: Sequence[str] = ()) -> Stream:
        if iteration.stream is None:
            start_ns, watched = iteration.state.start_ns, self._watches_dollars
            watched &= not self.options.proxy  # its limits hold without the output
            invocation = Invocation(argv, os.environ, start_ns, self._conversations, watched)
            iteration.stream = Stream(invocation, self.options.runtime)
        return iteration.stream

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
        """To an iteration, which may have ended, or to the run between two."""
        if self.forked:
            self._inbox.post(source, events)
            return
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
            late.state.end_ns = late.now_ns()
            self._meter.close(late.tally)
            self.state.add_usage(late.state.usage, late.state.models)
            if late.tally.unseen:
                self.state.unknown_cost_iterations = self.state.unknown_cost_iterations or 1
                self.warnings.once(explain.floor(late.tally.unseen))
            self._charged(late, events, source)
            self.emit(*late.child_spans())

    def poll(self) -> None:
        """Take in what other processes have left, and what the agent wrote to its own files."""
        if not self.forked:
            with self._lock:
                if not self._closed.is_set():
                    self._poll()

    # Requests on the wire

    def wire(self) -> Wire:
        if self._wire is None:
            from fullsend_otel._run.wire import Wire

            with nullcontext() if self.forked else self._lock:
                self._wire = self._wire or Wire(self)
        return self._wire

    @contextmanager
    def locked_meter(self) -> Iterator[Meter]:
        with self._lock:
            yield self._meter

    def settle(
        self,
        hold: Hold | None,
        iteration: LiveIteration | None,
        events: Sequence[UsageEvent],
        source: str,
    ) -> None:
        """Replace a request's hold by its usage, in one step."""
        with nullcontext() if self.forked else self._lock:
            if hold:
                self._meter.release(hold)
            if events and not self._closed.is_set():
                self.charge(iteration, events, source)

    def refuse(self, iteration: LiveIteration | None, limit: str, detail: str) -> None:
        """A limit has refused a request or cut its reply, so no further iteration starts."""
        with self._lock:
            if not self.state.refused_by:
                self._notifier.tell("interrupting", announce.refused(detail))
            self.state.refused_by, self.state.interrupted = self.state.refused_by or limit, True
            self.stop(limit, detail)
            if iteration and iteration is self.current:
                iteration.state.stopped_by = iteration.state.stopped_by or limit
                iteration.refused_at = iteration.refused_at or time.monotonic()

    # Telemetry going out

    def announce(self, announcement: announce.Announcement) -> None:
        """Add an event to the open iteration's span, or else to the run's, and log it."""
        if not self.forked:
            with self._lock:
                owner = self.current.state if self.current else self.state
                announcement.make(owner.events, time.time_ns())
                self._notifier.tell(announcement.name, announcement.message)

    def emit(self, *ended: spans.Span) -> None:
        once_unlocked(partial(self.recorder.emit, ended))

    @property
    def _watches_dollars(self) -> bool:
        return self.limits.hard_cap and bool(self.limits.dollar_cap)

    def _price(self, model: str, billing: Billing) -> Price | None:
        # The output of a proxied agent is priced as its requests are, so that the two compare.
        return self.options.prices.find(model, billing) or (
            CAUTIOUS if self.options.proxy else None
        )

    def _require_open(self) -> None:
        if self.forked:
            raise RuntimeError("a forked process can only record(); leave the rest to its parent")
        if self._closed.is_set():
            raise RuntimeError("the run has ended; do this inside its `with` block")

    def _iteration(self, state: IterationState) -> LiveIteration:
        return LiveIteration(state, self._meter, self.options.model, self.warnings.once)

    def _is_late(self, iteration: LiveIteration) -> bool:
        elapsed_ns = (iteration.state.end_ns or iteration.now_ns()) - iteration.state.start_ns
        return 0 < self.limits.timeout_minutes * 60e9 <= elapsed_ns

    def _stop_before_iteration(self) -> Stop | None:
        last = self.last
        if last and last.step_index != self.state.steps_done:
            self._tries_on_step = 0
        self._poll()
        self._stop = stop = stop_before_iteration(
            self.limits,
            self.state,
            last.state if last else None,
            last_verified=bool(last and last.verified),
            tries_used_up=0 < self.max_iterations <= self._tries_on_step,
            asked=self._asked,
        )
        if stop and stop.over_budget:
            self.state.over_budget = True
            cause = stop.detail or explain.limits_reached(self.limits, self.state.usage)
            self._announce_cap()
            self.announce(announce.retry_suppressed(self.state.iterations + 1, cause))
            self._save()
        return stop

    def _likely_stop(self) -> Stop:
        stopped_by = self.last.state.stopped_by if self.last else ""
        return self._stop or self._asked or Stop(stopped_by or "unverified")

    def _so_far(self, stop: Stop) -> RunState:
        state = replace(self.state, usage=self.usage)
        state.stop_reason, state.detail, state.advice, _ = stop
        if current := self.current:
            state.iterations += 1
            state.unknown_cost_iterations += current.state.cost_source == "unknown"
        return state

    def _exhausted(self, stop: Stop) -> BudgetExhausted:
        reason = explain.reason(self.start, self._so_far(stop))
        return BudgetExhausted(reason, stop.reason, self.start.run_id)

    def _announce_cap(self) -> None:
        if not self._cap_announced and "max_cost_usd" in self.limits.hit(self._meter.usage):
            self._cap_announced = True
            self.announce(announce.cap_reached(self.limits, self._meter.usage))

    def _poll(self) -> None:
        self._admission.pass_on_news()
        for message in self._inbox.collect():
            self._deliver(message)
        if self.current and self.current.stream:
            self.charge(self.current, self.current.stream.poll())

    def _deliver(self, message: Message) -> None:
        if message.denied_by:
            self.announce(announce.tool_denied(message.denied_tool[:200], message.denied_by[:20]))
        else:
            self.charge(self.current, message.events(), message.source)

    def _charged(
        self, iteration: LiveIteration, events: Sequence[UsageEvent], source: str = OUTPUT
    ) -> None:
        if not events:
            return
        usage, state = self._meter.usage, iteration.state
        if not self.state.near_cap and self.limits.near_cap(usage):
            self.state.near_cap, self._warned_ns = True, time.time_ns()
            warning = announce.budget_warning(self.limits, usage)
            self.announce(warning)
            self.recorder.leave_budget_warning(warning.message)
        if state.usage.unpriced_tokens and self._watches_dollars and iteration is self.current:
            blind = explain.blind_cap(state.number, state.models)
            self.warnings.once(f"in flight, {blind}", kind="unpriced")
        self._save()
        if source == PROXY:
            self.emit(*iteration.proxied_spans())
        self._admission.spent(usage)
        if outer := self._admission.outer:
            outer.tell(iteration, events if source == OUTPUT else (), self.prints_output)

    def _record_end(self) -> None:
        self.recorder.finish(self.state, spans.run_span(self.start, self.state))

    def _save(self) -> None:
        self.recorder.checkpoint(self.state, self.current.state if self.current else None)

    def _keep_up(self) -> None:
        ticks = 0
        while not self._closed.wait(_TICK_SECONDS):
            self._admission.follow_outer_run()
            self.poll()
            ticks += 1
            with self._lock:
                if not (ticks % (_HEARTBEAT_SECONDS / _TICK_SECONDS) or self._closed.is_set()):
                    self._save()
                current, now_ns = self.current, time.time_ns()
                if current and 0 < self._warned_ns < now_ns - _WARNING_SPAN_DELAY_NS:
                    self._warned_ns = 0
                    so_far = replace(self.state, usage=self._meter.usage)
                    self.emit(spans.warning_span(self.start, so_far, current.state, now_ns))
            self.recorder.sync()
            if current and current.stream:
                price_list.preload()  # while the agent starts, so that its first cost need not wait
