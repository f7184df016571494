"""A run as the parent of one run inside it."""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from fullsend_otel._core import explain
from fullsend_otel._core.counter import Allowance, CostEstimate, Hold
from fullsend_otel._core.limits import LIMITS, Remaining
from fullsend_otel._core.status import Status
from fullsend_otel._core.stop import Scope, Stop
from fullsend_otel._core.usage import INNER_RUN, NO_USAGE, OUTPUT, InnerUsage, MissingUsage, Usage
from fullsend_otel._nesting.protocol import InnerTotal, ParentGone, is_sound

# These are in our words and not the sender's, since an agent can pose as an inner run.
_LOWER_BOUND = MissingUsage("a run or process inside this one did not learn all of its cost")
_REFUSED = "a request inside this run was not sent, or was cut short, for what was left of {}"


class ChildUpdate(NamedTuple):
    """What has changed in an inner run since its last report."""

    # Stands for all its requests in flight, which can now use this much and have these tickets.
    hold: Hold
    held: Usage
    tickets: list[str]
    # How much more is unconfirmed. It may be negative.
    unconfirmed: Usage
    metering_pids: list[int]
    # Each event with its source.
    events: list[tuple[InnerUsage | MissingUsage, str]]
    stop: Stop | None


class OuterRun(Protocol):
    """What an inner run's handler needs of the run around it."""

    ended: threading.Event

    def hold(self, estimate: CostEstimate, hold: Hold) -> Allowance | Stop | None:
        """Admit a request, and add what it may use to `hold`."""

    def take_child_update(self, update: ChildUpdate, iteration: Any) -> bool:
        """Count a change in the inner run. Return False if the outer run has ended."""

    def take_back_unconfirmed(self, usage: Usage) -> bool:
        """Lower what is unconfirmed by `usage`, and return whether that was done."""

    def confirm_reservation(self) -> None:
        """Make sure that a pause has not cost the run its reservation."""

    def status(self) -> Status:
        """Return what is spent and left."""

    def poll(self) -> None:
        """Take in what has happened outside the run."""

    def remaining(self) -> Remaining:
        """Return what the limits leave."""


class ChildHandler:
    """The `Parent` of one inner run: turns its reports into changes of the outer run."""

    def __init__(self, run: OuterRun, iteration: Any = None) -> None:
        """Count toward `iteration` of `run` or, without one, toward whichever is open."""
        self._run = run
        self._iteration = iteration
        self._hold = Hold()
        self._total = InnerTotal()
        self._has_taken_over = False

    def report(self, total: InnerTotal) -> Remaining:
        """Count the inner run's new total, and return what is left.

        Raises `ValueError` for a total that would win back what others have spent.
        """
        run, before = self._run, self._total
        if total is not before and not _is_sound(total):
            raise ValueError("an inner run's total is below zero")
        self._require_open()
        # It may have been allowed a request, and been interrupted before it heard so.
        if total != before or total.held != self._hold.most:
            self._total = total
            if not run.take_child_update(self._update(total, before), self._iteration):
                raise ParentGone
        if total.taken_over.spend_usd and not self._has_taken_over:
            # An earlier parent held this for requests that the inner run now counts itself.
            self._has_taken_over = run.take_back_unconfirmed(total.taken_over)
        run.poll()
        return run.remaining()

    def allow(self, estimate: CostEstimate) -> Allowance | Stop | None:
        """Admit one of the inner run's requests, and hold what it is allowed."""
        allowed = self._run.hold(estimate, self._hold)
        if not isinstance(allowed, Allowance):
            self._require_open()
        return allowed

    def before_begin(self) -> None:
        """Have the outer run make sure of its reservation."""
        self._require_open()
        self._run.confirm_reservation()

    def leave(self) -> None:
        """Take in the inner run's end. What it still held becomes unconfirmed."""
        total, held = self._total, self._hold.most
        last = replace(
            total,
            unconfirmed=total.unconfirmed + replace(held, turns=0),
            held=NO_USAGE,
            tickets=[],
            is_lower_bound=total.is_lower_bound
            or total.is_lower_bound_if_lost
            or bool(held.spend_usd),
        )
        with suppress(ParentGone):
            self.report(last)

    def _update(self, total: InnerTotal, before: InnerTotal) -> ChildUpdate:
        growth = {
            model: total.models.get(model, NO_USAGE) - before.models.get(model, NO_USAGE)
            for model in total.models.keys() | before.models.keys()
            if total.models.get(model) != before.models.get(model)
        }
        events: list[tuple[InnerUsage | MissingUsage, str]] = []
        # A cost of nothing is known too, and a mark may come after the usage that it names.
        ended_one = total.iterations > before.iterations and not total.is_lower_bound
        if growth or ended_one or total.latest.marks not in ([], before.latest.marks):
            events.append((replace(total.latest, models=growth), INNER_RUN))
        if total.is_lower_bound and not before.is_lower_bound:
            # Our proxy makes up for what an inner run's agent did not print, as for our own.
            events.append((_LOWER_BOUND, INNER_RUN if total.metered else OUTPUT))
        stop = None
        if total.stop and total.stop != before.stop and total.stop.reason in LIMITS:
            stop = _in_our_words(total.stop)
        return ChildUpdate(
            hold=self._hold,
            held=total.held,
            tickets=total.tickets,
            unconfirmed=total.unconfirmed - before.unconfirmed,
            metering_pids=total.metering_pids,
            events=events,
            stop=stop,
        )

    def _require_open(self) -> None:
        if self._run.ended.is_set():
            raise ParentGone


def _in_our_words(stop: Stop) -> Stop:
    """Make the outer run's stop for a request that its limit has stopped in the inner run."""
    return Stop(
        stop.reason,
        explain.wrapped_up(stop.reason) if stop.note_was_sent else _REFUSED.format(stop.reason),
        scope=Scope.WRAP_UP if stop.scope == Scope.WRAP_UP else Scope.REQUEST,
        levels_up=stop.levels_up,
        restart_usd=stop.restart_usd,
        note_was_sent=stop.note_was_sent,
    )


def _is_sound(total: InnerTotal) -> bool:
    used = sum(total.models.values(), NO_USAGE)
    counts = used.unpriced_tokens, used.requests, used.turns, used.tool_calls
    amounts = total.unconfirmed, total.held, total.taken_over, *total.models.values()
    return all(map(is_sound, amounts)) and min(counts) >= 0
