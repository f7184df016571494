"""A run's decisions: whether an iteration may start, what stops the run, and what to say of it."""

from __future__ import annotations

from msgspec.structs import replace

from fullsend_otel._core import explain, run_events
from fullsend_otel._core.counter import UsageCounter
from fullsend_otel._core.limits import DOLLAR_LIMITS, LIMITS, PLAN_LIMIT, Remaining, reached
from fullsend_otel._core.run_events import RunEvent
from fullsend_otel._core.state import IterationState, RunStart, RunState, snapshot
from fullsend_otel._core.stop import STOPPED, Rank, Scope, Stop, by_outer_run, refusal

_MAX_EVENTS = 100
# Only these kinds can repeat, so they are bounded and never crowd out the others.
_REPEATING = ("tool_denied", "action_replayed")
_VERIFIED = Stop("verified", rank=Rank.VERIFIED)


class Loop:
    """Makes a run's decisions, and is the one owner of its stop.

    It has no I/O. The caller brings the clock and the lock, and passes on the new `events`.
    The state's stored flags, such as `refused_by`, are views of the stop, and are set only here.
    """

    def __init__(self, start: RunStart, state: RunState, counter: UsageCounter) -> None:
        self.start = start
        self.state = state
        self.current: IterationState | None = None
        self.last: IterationState | None = None
        self.events: list[RunEvent] = []
        # A `for` loop and the command set this to 1 if the caller gave none.
        self.max_iterations = start.limits.max_iterations
        # The stop with the widest scope, which says what must end now.
        self.widest_stop: Stop | None = None
        # The stop with the highest rank, which says why the run ends.
        self._stop: Stop | None = None
        self._counter = counter
        # The words for two endings that have better ones than the usual.
        self._success = _VERIFIED
        self._shared_budget_words = Stop("shared_budget")
        self._tries_on_step = 0
        self._cap_announced = False
        # The stop reasons whose cause has been announced.
        self._explained: set[str] = set()
        # The least that the shared budgets have allowed since they stopped a person's session.
        self._paused_at_usd: float | None = None
        self._has_other_stop = False

    @property
    def verified(self) -> bool:
        """Whether the work is done: every step of it, if it has steps."""
        steps = self.start.steps
        return self.state.steps_done >= (1 if steps is None else len(steps))

    @property
    def barred(self) -> bool:
        """Whether it is settled that no further iteration starts."""
        return self._stop is not None and self._stop.rank >= Rank.BARRED

    def stop_reaching(self, scope: Scope) -> Stop | None:
        """Return the stop that ends at least this much, if there is one."""
        stop = self.widest_stop
        return stop if stop and stop.scope >= scope else None

    def remaining(self) -> Remaining:
        """Return what the run's own limits leave. A stop of all requests counts as one reached."""
        remaining = self._counter.remaining()
        if stop := self.stop_reaching(Scope.ALL_REQUESTS):
            return replace(remaining, reached=stop.reason)
        return remaining

    # Iterations

    def begin(self, span_id: str, now_ns: int) -> IterationState | Stop:
        """Open the next iteration, or say what bars it. This is the contract's one boundary."""
        if self.current:
            raise RuntimeError("an iteration is still open; parallel work goes inside one")
        if self.start.steps is None:
            self.state.steps_done = 0  # More work is wanted, so an earlier success was not the end.
        elif self.verified:
            raise RuntimeError("every step is done")
        if stop := self._stop if self.barred else self._bar(now_ns):
            return stop
        self._tries_on_step += 1
        self.current = self.last = IterationState(
            self.state.iterations + 1,
            span_id,
            now_ns,
            step=self.state.steps_done,
            is_retry=bool(self.last and not self.last.verified),
        )
        return self.current

    def judge(self, iteration: IterationState, verified: bool, unchecked_how: str = "") -> None:
        """Take in whether an iteration's work is verified.

        It may come after the iteration's end: that is the contract's post-loop sweep. If nothing
        has checked the work, `unchecked_how` says why it counts as done.
        """
        if iteration is self.current and iteration.was_cut_short:
            verified = False  # a framework may have swallowed the refusal
        ahead = self.state.steps_done - iteration.step
        if verified and ahead == 0:
            self.state.steps_done += 1
        elif not verified and iteration.verified and ahead == 1:
            self.state.steps_done -= 1
        iteration.verified = verified
        self._success = _VERIFIED
        if unchecked_how:
            detail = unchecked_how + explain.UNCHECKED
            self._success = replace(_VERIFIED, detail=detail, unchecked=True)

    def time_out(self, iteration: IterationState) -> None:
        """Mark an iteration as having run past `timeout_minutes`."""
        iteration.stopped_by = "timeout"

    def interrupt(self, iteration: IterationState, now_ns: int) -> str:
        """If a limit is reached, mark the iteration as cut short by it, and return its name.

        That ends only this iteration, as an estimate may yet be lowered. `begin` looks again.
        """
        counter = self._counter
        hit = counter.limits.hit(counter.counted)
        if not hit and counter.outer_remaining.reached:
            self.stop(refusal(counter.outer_remaining.reached, levels_up=1), iteration, now_ns)
            return counter.outer_remaining.reached
        if not hit:
            return self.remaining().reached
        if not iteration.stopped_by and iteration is self.current:
            self.warn_if_near_cap(now_ns, hit[0])
            iteration.stopped_by = hit[0]
            self.state.interrupted = True
            event = RunEvent("interrupting", f"interrupting iteration {iteration.number}")
            self.events.append(self._with_cause(event, hit[0], self._limits_reached()))
        return hit[0]

    def end(self, iteration: IterationState, timed_out: bool, now_ns: int) -> None:
        """Close the open iteration, and add it to the run's totals."""
        if timed_out:
            self.time_out(iteration)
        if iteration.stopped_by and not iteration.verified:
            by_a_person = iteration.stopped_by == STOPPED
            iteration.error = "stopped" if by_a_person else f"stopped by {iteration.stopped_by}"
        self._announce_cap(now_ns)
        self.state.add(iteration)
        self.current = None

    # The stop

    def stop(
        self,
        stop: Stop,
        iteration: IterationState | None = None,
        now_ns: int = 0,
        is_attended: bool = False,
    ) -> None:
        """Take in a stop. `iteration` is the one whose work it cuts short, if any.

        A limit's name as the reason counts as that limit being reached. If a person is at the
        agent's terminal, a shared budget's stop is only a pause, which `go_on` can end.
        """
        if stop.levels_up:
            stop = by_outer_run(stop)
        is_a_pause = stop.reason == "shared_budget" and not stop.levels_up
        if is_a_pause and is_attended and Scope.WRAP_UP <= stop.scope <= Scope.REQUEST:
            self._paused_at_usd = self.start.limits.shared_budget
        else:
            self._has_other_stop = True
        if not self._stop or stop.rank > self._stop.rank:
            self._stop = stop
        if not self.stop_reaching(stop.scope):
            self.widest_stop = stop
        if stop.scope > Scope.NEXT_ITERATION:
            self._cut_work_short(stop, iteration, now_ns)

    @property
    def is_paused(self) -> bool:
        """Whether all that has stopped a person's session is a shared budget."""
        return self._paused_at_usd is not None and not (self._has_other_stop or self.barred)

    @property
    def may_go_on(self) -> bool:
        """Whether it `is_paused`, and the budgets allow more than they did."""
        allowed_usd = self.start.limits.shared_budget or 0
        return self.is_paused and not reached(self._paused_at_usd or 0, allowed_usd)

    def go_on(self) -> None:
        """Lift a session's stop as if it had never come. Check `may_go_on` first."""
        self._stop = self.widest_stop = self._paused_at_usd = None
        self._explained.discard("shared_budget")
        state = self.state
        state.refused_by, state.interrupted, state.restart_usd = "", False, 0.0
        if iteration := self.current:
            iteration.stopped_by = ""
            iteration.refused = iteration.wrapped_up = False

    def stop_for_the_note(self) -> Stop:
        """Return the stop of a run whose agent has added the wrap-up note itself."""
        own = self.remaining()
        remaining = own.within(self._counter.outer_remaining)
        limit = remaining.spend_limit
        stop = Stop(limit, explain.wrapped_up(limit), scope=Scope.WRAP_UP, note_was_sent=True)
        return replace(stop, levels_up=0 if remaining == own else 1)

    def ending(self) -> Stop:
        """Return the stop that the run would end with now."""
        stop = self._stop
        if self.verified and not (stop and stop.rank > Rank.VERIFIED):
            return self._success
        if stop is None:
            stopped_by = self.last.stopped_by if self.last else ""
            stop = Stop(stopped_by or "unverified")
        if stop.reason != "shared_budget" or stop.advice:
            return stop
        words = self._shared_budget_words
        return replace(stop, detail=stop.detail or words.detail, advice=words.advice)

    def finish(self, limit: str, now_ns: int) -> None:
        """End the run. `limit` is the one that threw the caller out of its loop, if any."""
        state, limits = self.state, self.start.limits
        self._counter.leave_holds_unconfirmed()
        state.unconfirmed_usd = self._counter.unconfirmed.spend_usd
        self._announce_cap(now_ns)
        if limit and not (self.verified or self.barred):
            # The loop has ended, and with it any iteration that was still due.
            self.stop(self._bar(now_ns) or Stop(limit, rank=Rank.BARRED))
        _end_with(state, self.ending())
        state.end_ns = max(now_ns, self.last.end_ns if self.last else 0)
        if state.outcome == "degraded" and not state.over_budget:
            cause = f"the run stops: {explain.reason(self.start, state)}"
            self.events.append(self._with_cause(RunEvent("stopped", ""), state.stop_reason, cause))
        elif self._cap_announced and "max_cost_usd" not in self._explained:
            self.events.append(run_events.ended_at_cap(limits, state.usage))
        granted = limits.shared_budget
        if granted is not None and not reached(granted, state.usage.spend_usd):
            self.events.append(run_events.overdrawn(limits, state.usage))

    def snapshot(self, now_ns: int, stop: Stop | None = None) -> RunState:
        """Copy the state, with the open iteration counted. It ends with `stop`, if given."""
        state = snapshot(self.state, self.current, self._counter.held.spend_usd, now_ns)
        if stop:
            _end_with(state, stop)
        return state

    def _cut_work_short(self, stop: Stop, iteration: IterationState | None, now_ns: int) -> None:
        """Set the stored flags for a stop that acts while work is going on, and announce it."""
        state = self.state
        state.stopped_by = state.stopped_by or stop.by
        state.restart_usd = max(state.restart_usd, stop.restart_usd)
        if not state.refused_by:
            is_used_up = stop.scope <= Scope.REQUEST and not stop.levels_up
            is_wrapping_up = stop.scope is Scope.WRAP_UP
            self.warn_if_near_cap(now_ns, stop.reason if is_used_up else "", is_wrapping_up)
            state.refused_by = stop.reason
            state.interrupted = True
            event = RunEvent("interrupting", "")
            self.events.append(self._with_cause(event, stop.reason, stop.detail))
        if iteration and iteration is self.current:
            iteration.stopped_by = iteration.stopped_by or stop.reason
            if stop.scope == Scope.WRAP_UP:
                iteration.wrapped_up = True
            else:
                iteration.refused = True

    # The budget contract

    def _bar(self, now_ns: int) -> Stop | None:
        """Bar the next iteration if the contract says so, and return the stop that does."""
        state = self.state
        if self.last and self.last.step != state.steps_done:
            self._tries_on_step = 0
        stop, over_budget = self._stop_before_iteration()
        if stop is None:
            return None
        self._stop = stop = replace(stop, rank=Rank.BARRED)
        if over_budget:
            state.over_budget = True
            self._announce_cap(now_ns)
            cause = stop.detail or self._limits_reached()
            event = run_events.retry_suppressed(state.iterations + 1)
            self.announce(self._with_cause(event, "max_cost_usd", cause), now_ns)
        return stop

    def _stop_before_iteration(self) -> tuple[Stop | None, bool]:
        """Return the stop, if any, and `over_budget`: the cap suppresses a due iteration."""
        counter, last, pending = self._counter, self.last, self._stop
        if last and last.stopped_by == "timeout" and not last.verified:
            return Stop("timeout"), False
        if pending and pending.reason not in LIMITS:
            return pending, False
        if last and 0 < self.max_iterations <= self._tries_on_step:
            reason = last.stopped_by or "max_iterations"
            return pending if pending and pending.reason == reason else Stop(reason), False

        # From here on, the iteration is otherwise due.
        if hit := counter.limits.hit(counter.counted):
            return Stop(hit[0]), "max_cost_usd" in hit
        if not pending and counter.plan_is_used_up:
            return Stop(PLAN_LIMIT), False
        if not pending and last and self.state.usage.unpriced_tokens and counter.counts_estimates:
            detail = explain.uncountable_iteration(last.number, self.state.models)
            pending = Stop(counter.counts_estimates, detail, explain.GIVE_A_PRICE)
        if not pending and counter.outer_remaining.reached:
            pending = by_outer_run(Stop(counter.outer_remaining.reached))
        return pending, bool(pending and pending.reason == "max_cost_usd")

    # Limits and events

    def hold_to(self, usd: float | None, budget: str, words: Stop) -> bool:
        """Set what the shared budgets allow the run in all, and the words for using that up.

        Return whether the amount has changed.
        """
        has_changed = usd != self.start.limits.shared_budget
        if self._paused_at_usd is not None and usd is not None:
            self._paused_at_usd = min(self._paused_at_usd, usd)
        if has_changed:
            self._counter.limits = replace(self.start.limits, shared_budget=usd)
            self.start = replace(self.start, limits=self._counter.limits)
        else:
            words = replace(words, detail=words.detail or self._shared_budget_words.detail)
        self.state.shared_budget = budget
        self._shared_budget_words = words
        return has_changed

    def warn_if_near_cap(
        self, now_ns: int, stopping_at: str = "", is_wrapping_up: bool = False
    ) -> None:
        """Give the budget warning, once, when the spend passes `warn_at`.

        It comes early if the run is `stopping_at` a dollar limit, as a large request can make it.
        """
        limits, usage = self.start.limits, self._counter.usage
        is_near = limits.near_cap(usage) or (stopping_at in DOLLAR_LIMITS and limits.dollar_cap)
        if is_near and not self.state.near_cap:
            self.state.near_cap = True
            self.announce(run_events.budget_warning(limits, usage, is_wrapping_up), now_ns)

    def announce(self, event: RunEvent, now_ns: int) -> None:
        """Queue an event for the user. It goes on the open iteration's span, or else the run's."""
        events = (self.current or self.state).events
        has_room = len(events) < _MAX_EVENTS or event.name not in _REPEATING
        if event.details is not None and has_room:
            events.append(event.event(now_ns))
        self.events.append(event)

    def _with_cause(self, event: RunEvent, reason: str, cause: str) -> RunEvent:
        """Add the amounts to a stop's event, and the cause unless an earlier event has given it."""
        # A request in flight is left out: its hold is not money that may have been lost.
        so_far = snapshot(self.state, self.current, held_usd=0.0, now_ns=0)
        event = event._replace(amounts=run_events.amounts(self.start.limits, so_far))
        if reason in self._explained:
            return event
        self._explained.add(reason)
        return event._replace(cause=cause)

    def _limits_reached(self) -> str:
        counter = self._counter
        return explain.limits_reached(
            counter.limits, counter.counted, counter.unconfirmed.spend_usd
        )

    def _announce_cap(self, now_ns: int) -> None:
        limits, usage = self.start.limits, self._counter.usage
        cap = limits.max_cost_usd
        if cap and not self._cap_announced and reached(usage.spend_usd, cap):
            self._cap_announced = True
            self.announce(run_events.cap_reached(limits, usage), now_ns)


def _end_with(state: RunState, stop: Stop) -> None:
    state.stop_reason = stop.reason
    state.detail = stop.detail
    state.advice = stop.advice
    state.unchecked = stop.unchecked
