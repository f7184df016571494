"""A run's decisions: whether an iteration may start, what stops the run, and what to say of it."""

from __future__ import annotations

from msgspec.structs import replace

from fullsend_otel._core import announcements, explain
from fullsend_otel._core.announcements import Announcement
from fullsend_otel._core.contract import Rank, Stop, stop_before_iteration, stop_by_outer_run
from fullsend_otel._core.holds import Refusal
from fullsend_otel._core.limits import DOLLAR_METERS, METERS, reached
from fullsend_otel._core.meter import Meter
from fullsend_otel._core.order import STOPPED, Order
from fullsend_otel._core.state import Acknowledged, IterationState, RunStart, RunState, snapshot

_MAX_EVENTS = 100
# Only these kinds can repeat, so they are bounded and never crowd out the others.
_REPEATING = ("tool_denied", "action_replayed")


class Loop:
    """Pure: the caller brings the clock and the lock, and passes on what it finds in `news`."""

    def __init__(self, start: RunStart, state: RunState, meter: Meter) -> None:
        self.start, self.state, self._meter = start, state, meter
        self.current: IterationState | None = None
        self.last: IterationState | None = None
        self.news: list[Announcement] = []
        # A `for` loop and the command set this to 1 if the caller gave none.
        self.max_iterations = start.limits.max_iterations
        self._stops: dict[Rank, Stop] = {}
        # The words for two endings that have better ones than the usual.
        self._success, self._shared_budget_stop = Stop("verified"), Stop("shared_budget")
        self._tries_on_step = 0
        self._cap_announced = False
        # The stop reasons whose cause has been announced.
        self._explained: set[str] = set()

    @property
    def verified(self) -> bool:
        steps = self.start.steps
        return self.state.steps_done >= (1 if steps is None else len(steps))

    @property
    def barred(self) -> bool:
        """No further iteration can start."""
        return Rank.BARRED in self._stops

    def begin(self, span_id: str, now_ns: int) -> IterationState | Stop:
        """Open the next iteration, or say what bars it. The contract's one boundary."""
        if self.current:
            raise RuntimeError("an iteration is still open; parallel work goes inside one")
        if self.start.steps is None:
            self.state.steps_done = 0  # More work is wanted, so an earlier success was not the end.
        elif self.verified:
            raise RuntimeError("every step is done")
        if stop := self._stops.get(Rank.BARRED) or self._bar(now_ns):
            return stop
        self._tries_on_step += 1
        number, step = self.state.iterations + 1, self.state.steps_done
        is_retry = bool(self.last and not self.last.verified)
        self.current = IterationState(number, span_id, now_ns, step=step, is_retry=is_retry)
        self.last = self.current
        return self.current

    def judge(self, iteration: IterationState, verified: bool, how: str = "") -> None:
        """Also after the iteration's end: that is the contract's post-loop sweep."""
        if iteration is self.current and iteration.was_cut_short:
            verified = False  # a framework may have swallowed the refusal
        ahead = self.state.steps_done - iteration.step
        if verified and ahead == 0:
            self.state.steps_done += 1
        elif not verified and iteration.verified and ahead == 1:
            self.state.steps_done -= 1
        iteration.verified, self._success = verified, Stop("verified", how)

    def end(self, iteration: IterationState, timed_out: bool, now_ns: int) -> None:
        if timed_out:
            iteration.stopped_by = "timeout"
        if iteration.stopped_by and not iteration.verified:
            by_order = iteration.stopped_by == STOPPED
            iteration.error = "stopped" if by_order else f"stopped by {iteration.stopped_by}"
        self._announce_cap(now_ns)
        self.state.add(iteration)
        self.current = None

    def stop(self, stop: Stop) -> None:
        """The first stop of a rank stands. A limit's name counts as that limit being reached."""
        self._stops.setdefault(stop.rank, stop)

    def interrupt(self, iteration: IterationState, now_ns: int) -> str:
        """If a limit is reached, mark the iteration as cut short by it, and return its name."""
        meter = self._meter
        hit = meter.limits.hit(meter.counted)
        if not hit and meter.outer_room.reached:
            self.refuse(iteration, Refusal(meter.outer_room.reached, "", levels_up=1), now_ns)
            return meter.outer_room.reached
        if hit and not iteration.stopped_by and iteration is self.current:
            self.warn_if_near_cap(now_ns, hit[0])
            iteration.stopped_by, self.state.interrupted = hit[0], True
            news = Announcement("interrupting", f"interrupting iteration {iteration.number}")
            self.news.append(self._explaining(news, hit[0], self._limits_reached()))
        return hit[0] if hit else meter.room().reached

    def refuse(self, iteration: IterationState | None, refusal: Refusal, now_ns: int) -> None:
        """A request was refused, cut short or made the last, so no further iteration starts."""
        limit, detail, state = refusal.limit, refusal.detail, self.state
        self.stop(stop := (stop_by_outer_run if refusal.levels_up else Stop)(limit, detail))
        state.restart_usd = max(state.restart_usd, refusal.restart_usd)
        if limit not in METERS:
            self._meter.halted = self._meter.halted or refusal
        if not state.refused_by:
            is_used_up = not (refusal.levels_up or refusal.cannot_hold)
            self.warn_if_near_cap(now_ns, limit if is_used_up else "")
            state.refused_by, state.interrupted = limit, True
            self.news.append(self._explaining(Announcement("interrupting", ""), limit, stop.detail))
        if iteration and iteration is self.current:
            iteration.stopped_by = iteration.stopped_by or limit
            iteration.wrapped_up |= refusal.wraps_up
            iteration.refused |= not refusal.wraps_up

    def obey(self, order: Order, now_ns: int) -> None:
        """It outranks a limit that has been reached, as the agent may still be running."""
        self.state.stopped_by = order.person[:200] or "somebody"
        self._meter.halted = None
        self._stops.pop(Rank.PENDING, None)
        self.announce(announcements.stop_ordered(order), now_ns)
        self.refuse(self.current, order.refusal, now_ns)

    def outlive(self, acknowledged: Acknowledged) -> None:
        self.state.acknowledged = acknowledged

    def hold_to(self, usd: float | None, budget: str, stop: Stop) -> None:
        """Change what the shared budgets allow the run in all, and the words for using that up."""
        self._meter.limits = replace(self.start.limits, shared_budget=usd)
        self.start = replace(self.start, limits=self._meter.limits)
        self.state.shared_budget, self._shared_budget_stop = budget, stop

    def warn_if_near_cap(self, now_ns: int, stopping_at: str = "") -> None:
        """A large request can stop a run whose spend is still under `warn_at`."""
        limits, usage = self.start.limits, self._meter.usage
        is_near = limits.near_cap(usage) or (stopping_at in DOLLAR_METERS and limits.dollar_cap)
        if is_near and not self.state.near_cap:
            self.state.near_cap = True
            self.announce(announcements.budget_warning(limits, usage), now_ns)

    def announce(self, announcement: Announcement, now_ns: int) -> None:
        """Its event goes on the open iteration's span, or else on the run's."""
        events = (self.current or self.state).events
        has_room = len(events) < _MAX_EVENTS or announcement.name not in _REPEATING
        if announcement.details is not None and has_room:
            events.append(announcement.event(now_ns))
        self.news.append(announcement)

    def finish(self, limit: str, now_ns: int) -> None:
        """`limit` is the one that threw the caller out of its loop, if any."""
        state, limits = self.state, self.start.limits
        self._meter.keep_open_holds()
        state.unconfirmed_usd = self._meter.kept.spend_usd
        self._announce_cap(now_ns)
        if limit and not (self.verified or self._stops.keys() - {Rank.PENDING}):
            # The loop has ended, and with it any iteration that was still due.
            self.stop(self._bar(now_ns) or Stop(limit, rank=Rank.BARRED))
        state.stop_reason, state.detail, state.advice, _ = self.ending()
        state.end_ns = max(now_ns, self.last.end_ns if self.last else 0)
        if state.outcome == "degraded" and not state.over_budget:
            cause = f"the run stops: {explain.reason(self.start, state)}"
            self.news.append(
                self._explaining(Announcement("stopped", ""), state.stop_reason, cause)
            )
        elif self._cap_announced and "max_cost_usd" not in self._explained:
            self.news.append(announcements.ended_at_cap(limits, state.usage))
        granted = limits.shared_budget
        if granted is not None and not reached(granted, state.usage.spend_usd):
            self.news.append(announcements.overdrawn(limits, state.usage))

    def ending(self) -> Stop:
        """The stop that the run would end with now."""
        if self.verified and Rank.FINAL not in self._stops:
            return self._success
        stopped_by = self.last.stopped_by if self.last else ""
        stop = self._stops[max(self._stops)] if self._stops else Stop(stopped_by or "unverified")
        if stop.reason != "shared_budget" or stop.advice:
            return stop
        return self._shared_budget_stop._replace(
            detail=stop.detail or self._shared_budget_stop.detail
        )

    def snapshot(self, now_ns: int, stop: Stop | None = None) -> RunState:
        """A copy of the state that counts the open iteration, and ends with `stop` if given."""
        state = snapshot(self.state, self.current, self._meter.held.spend_usd, now_ns)
        if stop:
            state.stop_reason, state.detail, state.advice, _ = stop
        return state

    def _bar(self, now_ns: int) -> Stop | None:
        state = self.state
        if self.last and self.last.step != state.steps_done:
            self._tries_on_step = 0
        stop, over_budget = stop_before_iteration(
            self._meter,
            state,
            self.last,
            tries_used_up=0 < self.max_iterations <= self._tries_on_step,
            pending=self._stops.get(Rank.PENDING),
        )
        if stop is None:
            return None
        self.stop(stop := stop._replace(rank=Rank.BARRED))
        if over_budget:
            state.over_budget = True
            self._announce_cap(now_ns)
            cause = stop.detail or self._limits_reached()
            news = announcements.retry_suppressed(state.iterations + 1)
            self.announce(self._explaining(news, "max_cost_usd", cause), now_ns)
        return stop

    def _explaining(self, news: Announcement, reason: str, cause: str) -> Announcement:
        if reason in self._explained:
            return news
        self._explained.add(reason)
        return news._replace(cause=cause)

    def _limits_reached(self) -> str:
        meter = self._meter
        return explain.limits_reached(meter.limits, meter.counted, meter.kept.spend_usd)

    def _announce_cap(self, now_ns: int) -> None:
        limits, usage = self.start.limits, self._meter.usage
        cap = limits.max_cost_usd
        if cap and not self._cap_announced and reached(usage.spend_usd, cap):
            self._cap_announced = True
            self.announce(announcements.cap_reached(limits, usage), now_ns)
