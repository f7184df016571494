"""A run's place under what is above it: the shared budgets, and the run that it is inside."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from fullsend_otel._config import price_list
from fullsend_otel._core.budget import NOTHING_LEFT
from fullsend_otel._core.contract import Stop
from fullsend_otel._core.usage import Usage
from fullsend_otel._log import log
from fullsend_otel._run.announce import Announcement
from fullsend_otel._run.options import Options
from fullsend_otel._run.outer_run import EnclosingRun, find_outer_run
from fullsend_otel._stores.run_directory import run_id_for
from fullsend_otel._telemetry.spans import Attributes, new_id, shared_budget_span

if TYPE_CHECKING:
    from fullsend_otel._budgets.reservation import Reservation
    from fullsend_otel._run.ambient import Place
    from fullsend_otel._run.live_run import LiveRun

_INNER_ADVICE = "raise the outer run's max_cost_usd, so that it reserves enough for both runs"


class Admission:
    """Making one is the slow part of starting a run, so async code does it in a thread."""

    _run: LiveRun

    def __init__(self, options: Options, enclosing: Place | None = None) -> None:
        self.run_id = run_id_for(options.name, new_id(6))
        self.budget_name = ""
        self.enclosing = enclosing
        self.outer = EnclosingRun(enclosing) if enclosing else find_outer_run()
        self.outer_run_id = self.outer.run_id if self.outer else ""
        self._reservation: Reservation | None = None
        # What the shared budgets allow the run in all, or None if they set no limit in dollars.
        self._allowed_usd: float | None = None
        self._reduction = ""
        if options.limits.hard_cap:
            price_list.preload()

        refusal = ""
        if self.outer and self.outer.is_under_budgets:
            # The outer run books this one's spend with its own, out of its own reservation.
            self._allowed_usd, self.budget_name = self.outer.usd_left(), self.outer.budget_name
            if self._allowed_usd == 0:
                refusal = f"the outer run has nothing left of shared budget {self.budget_name}"
            if options.budgets and not self.outer.uses(options.budgets.path):
                log.warning(f"{options.budgets.path} is not used: the outer run's budgets apply")
        elif reservation := options.budgets:
            reservation.reserve(self.run_id, options.limits.max_cost_usd)
            self._allowed_usd, refusal = reservation.granted_usd, reservation.refusal
            self._reservation, self.budget_name = reservation, reservation.budget_name
        self.limits = replace(options.limits, shared_budget=self._allowed_usd or 0.0)
        self.refusal = self.explained(Stop("shared_budget", refusal)) if refusal else None
        self.books = self._reservation is not None

    def started(self, run: LiveRun) -> None:
        self._run = run
        if self._reservation:
            if not self.refusal:
                run.recorder.leave_booking(self._reservation.booking())
            self._reservation.start_booking(run.metrics)

    def spent(self, usage: Usage) -> None:
        if self._reservation:
            self._reservation.spent(usage.spend_usd)

    def refresh(self) -> None:
        """Make sure of what the run may spend, before an iteration. The run's lock must be free."""
        if self._reservation:
            self._reservation.renew_if_lapsed()
        self.follow_outer_run()

    def follow_outer_run(self) -> None:
        """The outer run's agent, or another run inside it, may have spent of what was left."""
        if self.outer and not self._reservation and self._allowed_usd is not None:
            left = None if self.refusal else self.outer.usd_left()
            if left is not None:
                # It never rises, as the outer run may not yet have counted this one's latest spend.
                self._allowed_usd = min(self._allowed_usd, left + self._run.usage.spend_usd)

    def pass_on_news(self) -> None:
        """Tell the run what the store or the outer run has said. The run's lock must be held."""
        if self._reservation:
            for news in self._reservation.take_news():
                self._run.announce(Announcement(*news))
                if news.name == "shared_budget_reduced":
                    self._reduction = news.message
                    self._run.state.shared_budget = self._reservation.budget_name
                elif not self._run.state.stop_reason:  # The alert must not wait for the run's end.
                    self._emit(news.details)
            self._allowed_usd = self._reservation.granted_usd
        if self._allowed_usd is not None and not (self.refusal or self._run.state.stop_reason):
            allowed = self._allowed_usd or NOTHING_LEFT
            if allowed != self._run.limits.shared_budget:
                self._run.hold_to(allowed)

    def explained(self, stop: Stop) -> Stop:
        if stop.reason != "shared_budget" or stop.advice:
            return stop
        advice = self._reservation.advice if self._reservation else _INNER_ADVICE
        return stop._replace(detail=stop.detail or self._reduction, advice=advice)

    def give_up(self) -> None:
        """The run will not start after all."""
        if self._reservation:
            self._reservation.withdraw()

    def ended(self, hurried: bool) -> None:
        recorder, unknown = self._run.recorder, self._run.state.cost_source == "unknown"
        if self.outer:
            self.outer.tell_ended(unknown)
        if self._reservation:
            if cause := self._reservation.close(unknown, hurried):
                log.warning(f"this run's spend is not booked: {cause}; {recorder.remedy}")
            else:
                recorder.drop_booking()
            self.pass_on_news()
            self._emit(*self._reservation.readings())

    def _emit(self, *readings: Attributes) -> None:
        start, now_ns = self._run.start, self._run.state.end_ns or time.time_ns()
        if readings:
            self._run.emit(*(shared_budget_span(start, each, now_ns) for each in readings))
