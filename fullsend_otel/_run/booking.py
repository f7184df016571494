"""Books a run's spend in the shared budgets, and says what they allow it."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fullsend_otel._core.counter import Allowance, CostEstimate, Hold
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.run_events import RunEvent
from fullsend_otel._core.state import RunStart, RunState
from fullsend_otel._core.stop import Rank, Stop, refusal
from fullsend_otel._log import log
from fullsend_otel._nesting.parent import ParentClient
from fullsend_otel._run.options import Options
from fullsend_otel._run.recorder import Recorder
from fullsend_otel._stores.run_record import record_of
from fullsend_otel._telemetry.spans import Span, shared_budget_span

if TYPE_CHECKING:
    from fullsend_otel._budgets.reservation import Reservation

# Less than this is rounding.
_LEAST_USD = 1e-7


class Bookkeeper:
    """Stands between a run and its reservation. The run calls it with its lock held."""

    def __init__(
        self, reservation: Reservation, recorder: Recorder, acknowledged_usd: float = 0.0
    ) -> None:
        """Book on `reservation`, beyond the `acknowledged_usd` that an outer run has booked."""
        self.reservation = reservation
        self._recorder = recorder
        self._acknowledged_usd = acknowledged_usd
        # What the run has spent or may spend with the requests that it has admitted.
        self._committed_usd = 0.0
        # The hold whose request is being counted, if any.
        self.settling: Hold | None = None
        self._accounts_on_disk: object = None

    @property
    def allowed_usd(self) -> float | None:
        """What the run may spend in all, if the budgets limit dollars."""
        ceiling = self.reservation.ceiling_usd
        return None if ceiling is None else ceiling + self._acknowledged_usd

    def start(
        self,
        start: RunStart,
        state: RunState,
        holds: Collection[Hold],
        on_answer: Callable[[], object],
    ) -> None:
        """Start booking. Another thread calls `on_answer` whenever the store has answered."""
        self.follow(start, state, holds, is_gated=True)
        self.reservation.start_booking(lambda: record_of(*self._latest), on_answer)

    def follow(
        self, start: RunStart, state: RunState, holds: Collection[Hold], is_gated: bool
    ) -> None:
        """Take in the run's figures. `state` must be a copy, as another thread reads it.

        A change that `is_gated` is a request's admission or its usage.
        """
        self._latest = start, state
        reservation = self.reservation
        own = (state.after_outer_run() if reservation.took_over else None) or state
        in_flight = [(hold.admitted_at, hold.most.spend_usd) for hold in holds]
        reservation.follow(
            max(0.0, own.usage.spend_usd),
            max(0.0, own.unconfirmed_usd - sum(usd for _, usd in in_flight)),
            in_flight,
            self.settling.admitted_at if self.settling else time.time(),
            unknown_cost=state.cost_source == "unknown",
            stopped_by=state.stopped_by,
        )
        committed_usd = own.usage.spend_usd + own.unconfirmed_usd
        if committed_usd > self._committed_usd + _LEAST_USD and not is_gated:
            if reservation.draws and start.proxy:
                log.warning(
                    "this run has spend that its proxy did not see first, so runs like it can "
                    "overdraw a shared budget; give it --no-proxy, and its cap is reserved first"
                )
            reservation.stop_drawing()
        self._committed_usd = committed_usd
        self.save_booking()

    def admit(
        self, estimate: CostEstimate, allowed: Allowance | Stop | None, hold: Hold, is_paused: bool
    ) -> Allowance | Stop | None:
        """Let the limits' answer stand, if it is up to date and money is drawn for it.

        A run that `is_paused` by its budgets must hear of a grant, whatever the answer is.
        """
        reservation = self.reservation
        hold.waits_for_store = False
        if allowed is None:
            return None
        if cause := reservation.lost:
            detail = f"the next request was not sent: the run's reservation has lapsed, and {cause}"
            return refusal("shared_budget", detail)
        stop = allowed if isinstance(allowed, Stop) else allowed.if_cut
        is_in_doubt = is_paused or (stop and stop.reason == "shared_budget")
        if is_in_doubt and reservation.refresh_if_stale():
            hold.waits_for_store = True
            return None
        if isinstance(allowed, Stop):
            return allowed
        now = time.time()
        usd = estimate.usage(allowed.output).spend_usd
        if not reservation.cover(usd, now):
            hold.waits_for_store = not reservation.awaits_other_runs
            return None
        hold.admitted_at = now
        return allowed

    def spans(self, warning: RunEvent | None = None) -> list[Span]:
        """Return a span that says how full each account is, or only the one for a `warning`."""
        start, state = self._latest
        readings = [warning.details or {}] if warning else self.reservation.readings()
        now_ns = state.end_ns or time.time_ns()
        return [shared_budget_span(start, reading, now_ns) for reading in readings]

    def save_booking(self) -> None:
        """Keep the file up to date from which `send` books the spend if the run is killed."""
        reservation = self.reservation
        if reservation.refusal or reservation.is_waiting or not self._recorder.path:
            return
        if self._accounts_on_disk != reservation.accounts:
            self._accounts_on_disk = reservation.accounts
            self._recorder.save_booking(reservation.booking())

    def close(self) -> None:
        """Wait until the run's total is booked, and the rest of its reservation released."""
        if cause := self.reservation.close():
            log.warning(f"this run's spend is not booked: {cause}; {self._recorder.remedy}")
        else:
            self._recorder.drop_booking()


@contextmanager
def settling(bookkeeper: Bookkeeper | None, hold: Hold | None) -> Iterator[None]:
    """Book what is counted inside the block to the window that admitted the hold's request."""
    if bookkeeper and hold and hold.most.spend_usd:
        bookkeeper.settling = hold
    try:
        yield
    finally:
        if bookkeeper:
            bookkeeper.settling = None


def take_over(
    booking: str,
    parent: ParentClient,
    options: Options,
    start: RunStart,
    recorder: Recorder,
    earlier: Bookkeeper | None,
) -> Bookkeeper | Stop:
    """Make the bookkeeper for the rest of a run whose outer run has ended, or else its stop.

    It also takes over from an `earlier` one, which had the budgets that the outer run lacked.
    """
    from fullsend_otel._budgets.reservation import Reservation

    try:
        reservation = Reservation.inherited(booking)
    except ConfigError as error:
        detail = f"the outer run has ended, and this one cannot book its own spend: {error}"
        log.warning(detail)
        return Stop("shared_budget", detail, rank=Rank.BARRED)
    parent.forget_remaining()
    if earlier:
        earlier.reservation.settle(summarise=False)
        if cause := earlier.reservation.close():
            log.warning(f"this run's spend so far is not booked in full: {cause}")
    total, cap = parent.acknowledged, start.limits.max_cost_usd
    spent_usd = sum(usage.spend_usd for usage in total.models.values())
    left = max(cap - spent_usd, 1e-9) if cap else 0.0
    reservation.take_over(
        start.run_id, left, options.is_gated, parent.info.booking, total.held.spend_usd
    )
    return Bookkeeper(reservation, recorder, spent_usd + total.unconfirmed.spend_usd)
