"""Books a run's spend in the shared budgets, and holds the run to what they allow."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from fullsend_otel._core.contract import Rank, Stop
from fullsend_otel._core.limits import NOTHING_LEFT
from fullsend_otel._log import log
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.observer import Observer, Snapshot
from fullsend_otel._stores.metrics import metrics_of
from fullsend_otel._telemetry.spans import Attributes, shared_budget_span

if TYPE_CHECKING:
    from fullsend_otel._budgets.reservation import Reservation


class Bookkeeper(Observer):
    delays_root_span = True

    def __init__(self, run: LiveRun, reservation: Reservation) -> None:
        self._run, self._reservation = run, reservation
        self._allowed_usd = reservation.granted_usd
        stop = Stop("shared_budget", advice=reservation.advice)
        run.loop.hold_to(self._allowed_usd or 0.0, reservation.budget_name, stop)
        if reservation.refusal:
            run.stop(stop._replace(detail=reservation.refusal, rank=Rank.BARRED))
        else:
            run.recorder.leave_booking(reservation.booking())
        self._latest = Snapshot(run.start, run.loop.snapshot(0))
        reservation.start_booking(lambda: metrics_of(self._latest.start, self._latest.state))

    def poll(self) -> None:
        run, reservation = self._run, self._reservation
        for news in reservation.take_news():
            run.announce(news)
            if run.ended.is_set():
                continue
            if news.name == "shared_budget_reduced":
                stop = Stop("shared_budget", news.message, reservation.advice)
                allowed = reservation.granted_usd or NOTHING_LEFT
                run.loop.hold_to(allowed, reservation.budget_name, stop)
                run.publish()
            else:  # The alert must not wait for the run's end.
                self._emit(news.details or {})

    def changed(self, run: Snapshot) -> None:
        self._latest = run

    def before_begin(self) -> None:
        self._reservation.renew_if_lapsed()

    def closed(self, run: Snapshot) -> None:
        recorder = self._run.recorder
        if cause := self._reservation.close(hurried=run.state.stop_reason == "cancelled"):
            log.warning(f"this run's spend is not booked: {cause}; {recorder.remedy}")
        else:
            recorder.drop_booking()
        self.poll()
        self._emit(*self._reservation.readings())

    def _emit(self, *readings: Attributes) -> None:
        start, now_ns = self._run.start, self._run.state.end_ns or time.time_ns()
        if readings:
            self._run.emit(*(shared_budget_span(start, each, now_ns) for each in readings))
