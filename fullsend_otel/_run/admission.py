"""A run's place under what is above it: the shared budgets, and the run that it is inside."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from fullsend_otel._config import price_list
from fullsend_otel._core.contract import Stop
from fullsend_otel._core.state import RunState
from fullsend_otel._core.usage import Usage
from fullsend_otel._log import log
from fullsend_otel._run.options import Options
from fullsend_otel._run.outer_run import find_outer_run
from fullsend_otel._run.recorder import Recorder
from fullsend_otel._stores.run_directory import run_id_for
from fullsend_otel._telemetry.spans import new_id

if TYPE_CHECKING:
    from fullsend_otel._budgets.reservation import Reservation


class Admission:
    """Making one is the slow part of starting a run, so async code does it in a thread."""

    def __init__(self, options: Options) -> None:
        self.run_id = run_id_for(options.name, new_id(6))
        self.refusal: Stop | None = None
        self.budget_name = ""
        self.outer = find_outer_run()
        self.outer_run_id = self.outer.run_id if self.outer else ""
        self._reservation: Reservation | None = None
        if options.limits.hard_cap:
            price_list.preload()

        granted_usd, refusal = 0.0, ""
        if self.outer and self.outer.shared_usd_left is not None:
            # The outer run books this one's spend with its own, out of its own reservation.
            granted_usd, self.budget_name = self.outer.shared_usd_left, self.outer.budget_name
            if not granted_usd:
                refusal = f"the outer run has nothing left of shared budget {self.budget_name}"
        elif options.budgets:
            reservation = options.budgets.reserve(self.run_id, options.limits.max_cost_usd)
            granted_usd, refusal = reservation.granted_usd, reservation.refusal
            self.budget_name = reservation.budget_name
            self._reservation = None if refusal else reservation
        self.limits = replace(options.limits, shared_budget=granted_usd)
        if refusal:
            self.refusal = Stop("shared_budget", refusal)

    def started(self, recorder: Recorder) -> None:
        if self._reservation:
            recorder.leave_booking(self._reservation.booking())

    def spent(self, usage: Usage) -> None:
        if self._reservation:
            self._reservation.spent(usage.spend_usd)

    def give_up(self) -> None:
        """The run will not start after all."""
        if self._reservation:
            self._reservation.close(False, True)

    def ended(self, state: RunState, recorder: Recorder, hurried: bool) -> None:
        unknown = state.cost_source == "unknown"
        if self.outer and unknown:
            self.outer.tell_cost_unknown()
        if self._reservation:
            if cause := self._reservation.close(unknown, hurried):
                log.warning(f"this run's spend is not booked: {cause}; {recorder.remedy}")
            else:
                recorder.drop_booking()
