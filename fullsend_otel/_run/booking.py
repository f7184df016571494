"""Books a run's spend in the shared budgets, and says what they allow it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fullsend_otel._core.state import RunStart, RunState
from fullsend_otel._core.stop import Stop, refusal
from fullsend_otel._log import log
from fullsend_otel._run.recorder import Recorder
from fullsend_otel._stores.run_record import record_of

if TYPE_CHECKING:
    from fullsend_otel._budgets.reservation import Reservation


class Bookkeeper:
    """Gives a run's figures to its reservation, whose thread takes them to the store."""

    def __init__(
        self, reservation: Reservation, recorder: Recorder, acknowledged_usd: float = 0.0
    ) -> None:
        """Book on `reservation`, beyond the `acknowledged_usd` that an outer run has booked."""
        self.reservation = reservation
        self._recorder = recorder
        self._acknowledged_usd = acknowledged_usd

    @property
    def allowed_usd(self) -> float | None:
        """What the run may spend in all, if the budgets limit dollars."""
        granted = self.reservation.granted_usd
        return None if granted is None else granted + self._acknowledged_usd

    @property
    def refusal(self) -> Stop | None:
        """The stop for any request, once the reservation has lapsed and cannot be renewed."""
        if cause := self.reservation.lost:
            detail = f"the next request was not sent: the run's reservation has lapsed, and {cause}"
            return refusal("shared_budget", detail)
        return None

    def start(self, start: RunStart, state: RunState) -> None:
        """Start booking, and leave a file from which `send` can do so if the run is killed."""
        if not self.reservation.refusal:
            self._recorder.leave_booking(self.reservation.booking())
        self.follow(start, state)
        self.reservation.start_booking(lambda: record_of(*self._latest))

    def follow(self, start: RunStart, state: RunState) -> None:
        """Take in the run's figures. `state` must be a copy, as another thread reads it."""
        self._latest = start, state

    def hand_over(self) -> None:
        """Settle now, as another reservation will book the rest of the run."""
        if cause := self.reservation.close(hurried=False, summarise=False):
            log.warning(f"this run's spend so far is not booked in full: {cause}")

    def close(self, hurried: bool) -> None:
        """Book the run's total, and release the rest of its reservation."""
        if cause := self.reservation.close(hurried=hurried):
            log.warning(f"this run's spend is not booked: {cause}; {self._recorder.remedy}")
        else:
            self._recorder.drop_booking()
