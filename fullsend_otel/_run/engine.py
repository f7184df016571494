"""The budget contract: when an iteration may start, and how a run ends."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from fullsend_otel._config import prices
from fullsend_otel._core import explain
from fullsend_otel._core.errors import BudgetExhausted
from fullsend_otel._core.state import IterationState, RunStart, RunState
from fullsend_otel._core.usage import Usage, UsageEvent
from fullsend_otel._log import Warnings, log
from fullsend_otel._run import announce
from fullsend_otel._run.attempt import Attempt
from fullsend_otel._run.letters import Inbox, Letter
from fullsend_otel._run.options import Options, storable
from fullsend_otel._run.recorder import Recorder
from fullsend_otel._runtimes.base import Invocation
from fullsend_otel._runtimes.stream import Stream
from fullsend_otel._stores.run_directory import run_id_for
from fullsend_otel._telemetry import spans, tracing

_TICK_SECONDS = 0.25
# An iteration that ends sooner than this after the budget warning carries the news itself.
_WARNING_SPAN_DELAY_NS = 10**9


class Engine:
    """A run that has started. Its methods may be called from any thread."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.limits = options.limits
        self.state = RunState()
        self.current: Attempt | None = None
        self.warnings = Warnings()
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._last: Attempt | None = None
        self._tries_on_step = 0
        self._refusal = ""
        self._aborted: tuple[str, str] | None = None
        self._cap_announced = False
        self._warned_ns = 0
        self._conversations: dict[str, Any] = {}
        self._ended = threading.Event()

        start_ns = time.time_ns()
        run_id = run_id_for(options.name, spans.new_id(6))
        if self.limits.hard_cap:
            prices.preload()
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
            self.limits,
            None if options.steps is None else [storable(step) for step in options.steps],
        )
        self.recorder = Recorder(self.start, options.output_dir, self.tracing, self.warnings)
        self._inbox = Inbox(self.recorder.path)
        self._save()
        threading.Thread(target=self._keep_up, name="fullsend-run", daemon=True).start()

    @property
    def forked(self) -> bool:
        """This is a worker's copy of its parent's run, whose lock and files it must not touch."""
        return os.getpid() != self._pid

    @property
    def usage(self) -> Usage:
        if self.forked:
            return self._usage()
        with self._lock:
            self._collect_letters()
            return self._usage()

    @property
    def verified(self) -> bool:
        return self.state.steps_done >= (
            1 if self.options.steps is None else len(self.options.steps)
        )

    # Starting an iteration

    def begin(self, max_iterations: int) -> Attempt:
        """Open the next iteration, or raise `BudgetExhausted`. The contract's one boundary."""
        if self.forked:
            raise RuntimeError("a forked process cannot start iterations; give it a Run of its own")
        with self._lock:
            self._require_running()
            if self.current:
                raise RuntimeError(
                    "an iteration is still open; work in parallel inside it, or in runs of its own"
                )
            if self.options.steps is None:
                self.state.steps_done = (
                    0  # more work is wanted, so the earlier success was not the end
                )
            elif self.verified:
                raise RuntimeError("every step is done")
            elif self._last and self._last.step_index != self.state.steps_done:
                self._tries_on_step = 0
            self._refusal = self._refusal or self._refuse(max_iterations)
            if self._refusal:
                raise self._exhausted(self._refusal)

            start_ns = time.time_ns()
            span_id = self.tracing.start("agent", start_ns)
            attempt = self._attempt(IterationState(self.state.iterations + 1, span_id, start_ns))
            attempt.step_index = self.state.steps_done
            self.current = self._last = attempt
            self._tries_on_step += 1
            self._save()
            return attempt

    def _refuse(self, max_iterations: int) -> str:
        """The stop reason that bars the next iteration, if there is one."""
        last = self._last.state if self._last else None
        if self._timed_out():
            return "timeout"
        if max_iterations and self._tries_on_step >= max_iterations:
            return (last and last.stopped_by) or "max_iterations"
        # From here on the iteration is otherwise due.
        self._collect_letters()
        hit = self.limits.hit(self.state.usage)
        if not hit and last and last.usage.unpriced_tokens and self._counts_estimates():
            hit = [
                "max_cost_usd"
                if self.limits.hard_cap and self.limits.max_cost_usd
                else "shared_budget"
            ]
            self.state.detail = (
                f"the cap cannot count iteration {last.number}: {announce.unpriced(last)}"
            )
        if "max_cost_usd" in hit:
            self._suppress_retry()
        return hit[0] if hit else ""

    def _timed_out(self) -> bool:
        last = self._last
        return last is not None and last.state.stopped_by == "timeout" and not last.verified

    def _counts_estimates(self) -> bool:
        return bool(
            self.limits.shared_budget or (self.limits.hard_cap and self.limits.max_cost_usd)
        )

    def _suppress_retry(self) -> None:
        self.state.over_budget = True
        cause = self.state.detail or explain.limits_reached(self.limits, self.state.usage)
        self._announce(announce.retry_suppressed(self.state.iterations + 1, cause))
        self._save()

    def _exhausted(self, stop_reason: str) -> BudgetExhausted:
        state = replace(self.state, stop_reason=stop_reason, usage=self._usage())
        return BudgetExhausted(explain.reason(self.start, state), stop_reason, self.start.run_id)

    def _attempt(self, state: IterationState) -> Attempt:
        return Attempt(state, self.options.prices, self.options.model, self.warnings.once)

    # While an iteration runs

    def record(self, attempt: Attempt | None, letter: Letter) -> None:
        if self.forked:
            self._inbox.post(letter)
            return
        with self._lock:
            self._require_running()
            self._deliver(attempt, letter)

    def open_stream(self, attempt: Attempt, argv: Sequence[str] = ()) -> Stream:
        if attempt.stream is None:
            invocation = Invocation(argv, os.environ, attempt.state.start_ns, self._conversations)
            attempt.stream = Stream(invocation, self.options.runtime)
        return attempt.stream

    def feed(self, attempt: Attempt, chunk: bytes) -> None:
        if self.forked or attempt is not self.current:
            raise RuntimeError(
                "output can be fed only to the open iteration, in the run's own process"
            )
        with self._lock:
            self._charge(attempt, self.open_stream(attempt).feed(chunk))

    def poll(self) -> None:
        """Take in what did not come by `record` or `feed`."""
        with self._lock:
            self._collect_letters()
            if self.current and self.current.stream:
                self._charge(self.current, self.current.stream.poll())

    def interrupt(self, attempt: Attempt) -> str:
        """If a limit is reached, mark the iteration as cut short by it, and return its name."""
        with self._lock:
            hit = self.limits.hit(self._usage())
            if hit and not attempt.state.stopped_by and attempt is self.current:
                attempt.state.stopped_by, self.state.interrupted = hit[0], True
                announce.interrupting(attempt.state, self.limits, self._usage())
            return hit[0] if hit else ""

    def check(self, attempt: Attempt) -> None:
        if self.forked:
            raise RuntimeError("a forked process does not see the run's spend; check in the parent")
        self.poll()
        if self.is_late(attempt):
            attempt.state.stopped_by = "timeout"
            raise self._exhausted("timeout")
        if limit := self.interrupt(attempt):
            raise self._exhausted(limit)

    def is_late(self, attempt: Attempt) -> bool:
        timeout, state = self.limits.timeout_minutes, attempt.state
        return (
            bool(timeout) and (state.end_ns or attempt.now_ns()) - state.start_ns >= timeout * 60e9
        )

    def judge(self, attempt: Attempt, verified: bool) -> None:
        """Also after its end: that is the contract's post-loop sweep."""
        if self.forked:
            raise RuntimeError("a forked process cannot judge an iteration; do it in the parent")
        with self._lock:
            self._require_running()
            if verified and attempt.step_index == self.state.steps_done:
                self.state.steps_done += 1
            elif (
                not verified
                and attempt.verified
                and attempt.step_index + 1 == self.state.steps_done
            ):
                self.state.steps_done -= 1
            attempt.verified = verified
            if self.options.steps is not None:
                self._save()

    def note(self, announcement: announce.Announcement) -> None:
        if not self.forked:
            with self._lock:
                self._announce(announcement)

    def emit(self, span: spans.Span) -> None:
        with self._lock:
            self.recorder.emit([span])

    def _deliver(self, attempt: Attempt | None, letter: Letter) -> None:
        if letter.denied_by:
            self._announce(announce.tool_denied(letter.denied_tool[:200], letter.denied_by[:20]))
        elif attempt and attempt is self.current:
            self._charge(attempt, letter.events())
        else:
            self._charge_late(attempt or self._last, letter.events())

    def _charge(self, attempt: Attempt, events: Iterable[UsageEvent]) -> None:
        if attempt.add(events):
            self._after_charge()

    def _charge_late(self, attempt: Attempt | None, events: Iterable[UsageEvent]) -> None:
        """Its iteration's span has ended, but the money still counts toward the run."""
        now_ns = time.time_ns()
        span_id = attempt.state.span_id if attempt else self.start.span_id
        late = self._attempt(IterationState(0, span_id, now_ns))
        late.add(events)
        late.state.end_ns = late.now_ns()
        self.state.add_usage(late.state.usage, late.state.models)
        self._after_charge()
        self.recorder.emit(late.child_spans())

    def _after_charge(self) -> None:
        if not self.state.near_cap and self.limits.near_cap(usage := self._usage()):
            self.state.near_cap, self._warned_ns = True, time.time_ns()
            warning = announce.budget_warning(self.limits, usage)
            self._announce(warning)
            self.recorder.leave_budget_warning(warning.message)
        self._save()

    def _collect_letters(self) -> None:
        for letter in self._inbox.collect():
            self._deliver(self.current, letter)

    def _keep_up(self) -> None:
        while not self._ended.wait(_TICK_SECONDS):
            with self._lock:
                if self._ended.is_set():
                    return
                self.poll()
                now_ns = time.time_ns()
                if self.current and 0 < self._warned_ns < now_ns - _WARNING_SPAN_DELAY_NS:
                    self._warned_ns = 0
                    so_far = replace(self.state, usage=self._usage())
                    self.recorder.emit(
                        [spans.warning_span(self.start, so_far, self.current.state, now_ns)]
                    )
            self.recorder.sync()
            if (current := self.current) and current.stream:
                prices.preload()  # while the agent starts, so that its first cost need not wait

    # Ending

    def end(self, attempt: Attempt, error: str = "") -> None:
        if self.forked:
            return
        with self._lock:
            if attempt is not self.current:
                return
            state = attempt.state
            state.error = error or state.error
            self._collect_letters()
            if attempt.close_stream():
                self._after_charge()
            state.end_ns = state.end_ns or attempt.now_ns()
            state.model = state.model or self.options.model
            runtime = attempt.stream and attempt.stream.runtime
            if self.limits.hard_cap and runtime and runtime.out_of_budget:
                self.interrupt(attempt)
            if state.exit_code is None and not attempt.verified and self.is_late(attempt):
                state.stopped_by = "timeout"
            if state.stopped_by and not attempt.verified:
                state.error = f"stopped by {state.stopped_by}"
            self._review(attempt)
            self.state.add(state)
            self.current, self._warned_ns = None, 0
            self.recorder.checkpoint(self.state, state)
            self.recorder.emit(
                [*attempt.child_spans(), spans.agent_span(self.start, self.state, state)]
            )

    def _review(self, attempt: Attempt) -> None:
        state, limits = attempt.state, self.limits
        if attempt.never_started:
            state.cost_source = "reported"
            return
        if limits.dollar_cap and not state.usage.reported_usd:
            self._announce(announce.zero_cost(attempt, limits))
        if mismatch := attempt.tally.mismatch():
            self._announce(announce.cost_mismatch(state, *mismatch))
        for meter in announce.blind_meters(attempt, limits):
            self.warnings.once(
                f"{meter} cannot count an iteration that does not report that figure"
            )
        self._announce_cap()

    def _announce_cap(self) -> None:
        if not self._cap_announced and "max_cost_usd" in self.limits.hit(usage := self._usage()):
            self._cap_announced = True
            self._announce(announce.cap_reached(self.limits, usage))

    def abort(self, stop_reason: str, detail: str) -> None:
        """Have the run end as `error` or `cancelled`, though no exception leaves its block."""
        self._aborted = stop_reason, detail

    def finish(self, stop_reason: str = "", detail: str = "", max_iterations: int = 0) -> None:
        """End the run. `stop_reason` is what threw the caller out of its loop, if anything."""
        with self._lock:
            stop_reason, detail = self._aborted or (stop_reason, detail)
            if self.current:
                self.end(self.current, detail or stop_reason)
            self._collect_letters()
            self._announce_cap()
            if stop_reason in ("error", "cancelled"):
                self.state.detail = detail
            elif self.verified:
                stop_reason, self.state.detail = "verified", ""
            elif stop_reason:
                # `check()` has ended the loop, and with it any iteration that was still due.
                stop_reason = self._refusal or self._refuse(max_iterations) or stop_reason
            else:
                stop_reason = self._stop_reason()
            self.state.stop_reason, self.state.end_ns = stop_reason, time.time_ns()
            if self._last:
                self.state.end_ns = max(self.state.end_ns, self._last.state.end_ns)
            self._ended.set()
            if self.state.outcome == "degraded" and not self.state.over_budget:
                message = f"the run stops: {explain.reason(self.start, self.state)}"
                log.warning(message, extra={"fullsend_event": "stopped"})
            self.recorder.finish(self.state, spans.run_span(self.start, self.state))

    def close(self) -> None:
        """Wait, briefly, for what is still on its way over the network."""
        hurried = self.state.stop_reason == "cancelled"  # SIGKILL is on its way
        self.recorder.close(min(self.options.export_timeout, 2 if hurried else math.inf))

    def snapshot(self) -> RunState:
        """The state as it would be if the run ended now."""
        if self._ended.is_set():
            return self.state
        state = replace(self.state, usage=self.usage, models={})
        state.stop_reason = "verified" if self.verified else self._stop_reason()
        state.iterations += self.current is not None
        return state

    def _stop_reason(self) -> str:
        return self._refusal or (self._last and self._last.state.stopped_by) or "unverified"

    def _usage(self) -> Usage:
        return self.state.usage + self.current.state.usage if self.current else self.state.usage

    def _announce(self, announcement: announce.Announcement) -> None:
        announcement.make(
            (self.current.state if self.current else self.state).events, time.time_ns()
        )

    def _save(self) -> None:
        self.recorder.checkpoint(self.state, self.current.state if self.current else None)

    def _require_running(self) -> None:
        if self._ended.is_set():
            raise RuntimeError("the run has ended; do this inside its `with` block")
