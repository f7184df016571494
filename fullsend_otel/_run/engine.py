"""The budget contract: when an iteration may start, and how a run ends."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from fullsend_otel._config import prices
from fullsend_otel._core import explain
from fullsend_otel._core.errors import BudgetExhausted
from fullsend_otel._core.state import RunState
from fullsend_otel._log import log
from fullsend_otel._run import announce
from fullsend_otel._run.attempt import Attempt
from fullsend_otel._run.books import Books
from fullsend_otel._run.options import Options
from fullsend_otel._stores.run_directory import run_id_for
from fullsend_otel._telemetry.spans import new_id
from fullsend_otel._waiting import SECONDS_ONCE_CANCELLED

if TYPE_CHECKING:
    from fullsend_otel._budgets.reservation import Reservation


class Engine:
    """A run that has started. Its methods may be called from any thread."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.limits = options.limits
        # A `for` loop sets this to 1 if the caller gave none.
        self.max_iterations = options.limits.max_iterations
        self._tries_on_step = 0
        self._refusal = ""
        self._aborted: tuple[str, str] | None = None
        self._cap_announced = False
        self._reservation: Reservation | None = None

        run_id = run_id_for(options.name, new_id(6))
        if self.limits.hard_cap:
            prices.preload()
        if options.budgets:
            self._reservation = options.budgets.reserve(run_id, self.limits.max_cost_usd)
            self.limits = replace(self.limits, shared_budget=self._reservation.granted_usd)
        reservation = self._reservation
        self.books = Books(options, run_id, self.limits, reservation.spent if reservation else None)
        self.state = self.books.state
        if reservation:
            self.state.shared_budget = reservation.budget_name
            if reservation.refusal:
                self._refusal, self.state.detail = "shared_budget", reservation.refusal
            else:
                self.books.recorder.leave_booking(reservation.booking())

    @property
    def verified(self) -> bool:
        steps = self.options.steps
        return self.state.steps_done >= (1 if steps is None else len(steps))

    def remaining_usd(self) -> float | None:
        self.books.poll()
        return self.limits.remaining_usd(self.books.usage)

    def begin(self) -> Attempt:
        """Open the next iteration, or raise `BudgetExhausted`. The contract's one boundary."""
        self.books.require_open()
        with self.books.lock:
            if self.books.current:
                raise RuntimeError("an iteration is still open; parallel work goes inside one")
            if self.options.steps is None:
                # More work is wanted, so an earlier success was not the end.
                self.state.steps_done = 0
            elif self.verified:
                raise RuntimeError("every step is done")
            self._refusal = self._refusal or self._refuse()
            if self._refusal:
                raise self._exhausted(self._refusal)
            self._tries_on_step += 1
            return self.books.open_iteration()

    def _refuse(self) -> str:
        """The stop reason that bars the next iteration, if there is one."""
        limits, last = self.limits, self.books.last
        if last and last.step_index != self.state.steps_done:
            self._tries_on_step = 0
        if last and last.state.stopped_by == "timeout" and not last.verified:
            return "timeout"
        if last and 0 < self.max_iterations <= self._tries_on_step:
            return last.state.stopped_by or "max_iterations"

        # From here on, the iteration is otherwise due.
        self.books.poll()
        hit = limits.hit(self.state.usage)
        if not hit and last and self.state.usage.unpriced_tokens and limits.counts_estimates:
            hit = [limits.counts_estimates]
            self.state.detail = announce.blind_cap(last.state.number, self.state.models)
        if "max_cost_usd" in hit:
            self.state.over_budget = True
            cause = self.state.detail or explain.limits_reached(limits, self.state.usage)
            self._announce_cap()
            self.books.announce(announce.retry_suppressed(self.state.iterations + 1, cause))
            self.books.save()
        return hit[0] if hit else ""

    def _exhausted(self, stop_reason: str) -> BudgetExhausted:
        start = self.books.start
        state = replace(self.state, stop_reason=stop_reason, usage=self.books.usage)
        state.iterations += self.books.current is not None
        return BudgetExhausted(explain.reason(start, state), stop_reason, start.run_id)

    def check(self, attempt: Attempt) -> None:
        self.books.require_open()
        self.books.poll()
        if attempt is self.books.current and self._is_late(attempt):
            attempt.state.stopped_by = "timeout"
            raise self._exhausted("timeout")
        if limit := self.interrupt(attempt):
            raise self._exhausted(limit)

    def interrupt(self, attempt: Attempt) -> str:
        """If a limit is reached, mark the iteration as cut short by it, and return its name."""
        with self.books.lock:
            hit = self.limits.hit(self.books.usage)
            if hit and not attempt.state.stopped_by and attempt is self.books.current:
                attempt.state.stopped_by, self.state.interrupted = hit[0], True
                announce.interrupting(attempt.state, self.limits, self.books.usage)
            return hit[0] if hit else ""

    def _is_late(self, attempt: Attempt) -> bool:
        elapsed_ns = (attempt.state.end_ns or attempt.now_ns()) - attempt.state.start_ns
        return 0 < self.limits.timeout_minutes * 60e9 <= elapsed_ns

    def judge(self, attempt: Attempt, verified: bool) -> None:
        """Also after its end: that is the contract's post-loop sweep."""
        self.books.require_open()
        with self.books.lock:
            ahead = self.state.steps_done - attempt.step_index
            if verified and ahead == 0:
                self.state.steps_done += 1
            elif not verified and attempt.verified and ahead == 1:
                self.state.steps_done -= 1
            attempt.verified = verified
            if self.options.steps is not None:
                self.books.save()

    def end(self, attempt: Attempt, error: str = "") -> None:
        if self.books.forked:
            return
        with self.books.lock:
            if attempt is not self.books.current:
                return
            state = attempt.state
            state.end_ns = state.end_ns or attempt.now_ns()
            state.error = error or state.error
            self.books.settle_iteration(attempt)
            runtime = attempt.stream and attempt.stream.runtime
            if self.limits.hard_cap and runtime and runtime.out_of_budget:
                self.interrupt(attempt)
            # A process that was supervised has an exit code, and was stopped if it was late.
            if state.exit_code is None and not attempt.verified and self._is_late(attempt):
                state.stopped_by = "timeout"
            if state.stopped_by and not attempt.verified:
                state.error = f"stopped by {state.stopped_by}"
            if attempt.never_started:
                state.cost_source = "reported"
            else:
                self._review(attempt)
            self.books.close_iteration(attempt)

    def _review(self, attempt: Attempt) -> None:
        if self.limits.dollar_cap and not attempt.state.usage.reported_usd:
            self.books.announce(announce.zero_cost(attempt, self.limits))
        elif self.limits.dollar_cap:
            announce.partly_counted(attempt.state, self.limits)
        if mismatch := attempt.tally.mismatch():
            self.books.announce(announce.cost_mismatch(attempt.state, *mismatch))
        for meter in announce.blind_meters(attempt, self.limits):
            self.books.warnings.once(f"{meter} cannot count an iteration that does not report it")
        self._announce_cap()

    def _announce_cap(self) -> None:
        if not self._cap_announced and "max_cost_usd" in self.limits.hit(self.books.usage):
            self._cap_announced = True
            self.books.announce(announce.cap_reached(self.limits, self.books.usage))

    def abort(self, stop_reason: str, detail: str) -> None:
        """Have the run end as `error` or `cancelled`, though no exception leaves its block."""
        self._aborted = stop_reason, detail

    def finish(self, stop_reason: str = "", detail: str = "") -> None:
        """End the run. `stop_reason` is what threw the caller out of its loop, if anything."""
        books, state = self.books, self.state
        with books.lock:
            stop_reason, detail = self._aborted or (stop_reason, detail)
            if books.current:
                self.end(books.current, detail or stop_reason)
            books.poll()
            self._announce_cap()
            if stop_reason in ("error", "cancelled"):
                state.detail = detail
            elif self.verified:
                stop_reason, state.detail = "verified", ""
            elif stop_reason:
                # `check()` has ended the loop, and with it any iteration that was still due.
                stop_reason = self._refusal or self._refuse() or stop_reason
            state.stop_reason = stop_reason or self._stop_reason()
            state.end_ns = max(time.time_ns(), books.last.state.end_ns if books.last else 0)
            if state.outcome == "degraded" and not state.over_budget:
                announce.stopped(books.start, state)
            announce.overdrawn(self.limits, state)
            books.close()

    def close(self) -> None:
        """Wait, briefly, for what is still on its way over the network."""
        recorder, timeout = self.books.recorder, self.options.export_timeout
        hurried = self.state.stop_reason == "cancelled"  # SIGKILL is on its way
        try:
            if self._reservation and not self._reservation.refusal:
                if cause := self._reservation.close(self.state.cost_source == "unknown", hurried):
                    log.warning(f"this run's spend is not booked: {cause}; {recorder.remedy}")
                else:
                    recorder.drop_booking()
        finally:
            recorder.close(min(timeout, SECONDS_ONCE_CANCELLED) if hurried else timeout)

    def snapshot(self) -> RunState:
        """The state as it would be if the run ended now."""
        if self.books.closed.is_set():
            return self.state
        state = replace(self.state, usage=self.books.usage, models={})
        if current := self.books.current:
            state.iterations += 1
            state.unknown_cost_iterations += current.state.cost_source == "unknown"
        state.stop_reason = "verified" if self.verified else self._stop_reason()
        return state

    def _stop_reason(self) -> str:
        last = self.books.last
        return self._refusal or (last and last.state.stopped_by) or "unverified"
