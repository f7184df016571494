"""Books a run's spend in the shared budgets, and holds the run to what they allow."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from fullsend_otel._core.contract import Rank, Stop
from fullsend_otel._core.holds import Allowance, Claim, Refusal
from fullsend_otel._log import log
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.observer import Observer, Snapshot
from fullsend_otel._stores.metrics import metrics_of
from fullsend_otel._telemetry.spans import Attributes, shared_budget_span

if TYPE_CHECKING:
    from fullsend_otel._budgets.reservation import Reservation


class Bookkeeper(Observer):
    delays_root_span = follows_changes = True

    def __init__(
        self, run: LiveRun, reservation: Reservation, acknowledged_usd: float = 0.0
    ) -> None:
        """`acknowledged_usd` is what an outer run has booked, if this run has outlived one."""
        self._run, self._reservation, self._acknowledged_usd = run, reservation, acknowledged_usd
        self._hold_to_grant(stop := Stop("shared_budget", advice=reservation.advice))
        if reservation.refusal:
            run.stop(stop._replace(detail=reservation.refusal, rank=Rank.BARRED))
        else:
            run.recorder.leave_booking(reservation.booking())
        self._latest = Snapshot(run.start, run.loop.snapshot(time.time_ns()))
        reservation.start_booking(lambda: metrics_of(self._latest.start, self._latest.state))

    def poll(self) -> None:
        run, reservation = self._run, self._reservation
        if reservation.order:
            run.obey(reservation.order)
        for news in reservation.take_news():
            run.announce(news)
            if run.ended.is_set():
                continue
            if news.name == "shared_budget_reduced":
                self._hold_to_grant(Stop("shared_budget", news.message, reservation.advice))
                run.publish()
            else:  # The alert must not wait for the run's end.
                self._emit(news.details or {})

    def changed(self, run: Snapshot) -> None:
        self._latest = run

    def allow(self, claim: Claim, allowance: Allowance) -> Allowance | Refusal | None:
        if cause := self._reservation.lost:
            detail = f"the next request was not sent: the run's reservation has lapsed, and {cause}"
            return Refusal("shared_budget", detail)
        # In this order, so that a renewal which has just lowered the grant is not missed.
        lapsed, limits = self._reservation.lapsed, self._run.limits
        self.poll()
        return (
            None
            if lapsed or limits is not self._run.limits or self._run.meter.halted
            else allowance
        )

    def before_begin(self) -> None:
        self._reservation.renew_if_lapsed()

    def hand_over(self) -> None:
        """Settle now, as another reservation will book the rest of the run."""
        self._run.observers[self._run.observers.index(self)] = Observer()
        if cause := self._reservation.close(hurried=False, summarise=False):
            log.warning(f"this run's spend so far is not booked in full: {cause}")

    def closed(self, run: Snapshot) -> None:
        recorder = self._run.recorder
        if cause := self._reservation.close(hurried=run.state.stop_reason == "cancelled"):
            log.warning(f"this run's spend is not booked: {cause}; {recorder.remedy}")
        else:
            recorder.drop_booking()
        self.poll()
        self._emit(*self._reservation.readings())

    def _hold_to_grant(self, stop: Stop) -> None:
        granted = self._reservation.granted_usd
        allowed = None if granted is None else granted + self._acknowledged_usd
        self._run.loop.hold_to(allowed, self._reservation.budget_name, stop)

    def _emit(self, *readings: Attributes) -> None:
        start, now_ns = self._run.start, self._run.state.end_ns or time.time_ns()
        if readings:
            self._run.emit(*(shared_budget_span(start, each, now_ns) for each in readings))
