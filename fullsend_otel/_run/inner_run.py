"""A run as the parent of one run inside it."""

from __future__ import annotations

from msgspec.structs import astuple, replace

from fullsend_otel._core import explain
from fullsend_otel._core.holds import Allowance, Claim, Hold, Refusal, Room
from fullsend_otel._core.limits import METERS
from fullsend_otel._core.usage import INNER_RUN, NO_USAGE, OUTPUT, Unseen, Usage, UsageEvent
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.parent import InnerTotal, ParentGone, is_sound

# These are in our words and not the sender's, since an agent can pose as an inner run.
_FLOOR = Unseen("a run or process inside this one did not learn all of its cost")
_REFUSED = "a request inside this run was not sent, or was cut short, for what was left of {}"


class InnerRun:
    def __init__(self, run: LiveRun, iteration: LiveIteration | None = None) -> None:
        """Without an `iteration`, usage goes to whichever is open."""
        self._run, self._its_iteration = run, iteration
        self._hold = Hold()
        self._total = InnerTotal()
        self._has_taken_over = False

    def report(self, total: InnerTotal) -> Room:
        """Raises `ValueError` for a total that would win back what others have spent."""
        run, before = self._run, self._total
        if total is not before and not _is_sound(total):
            raise ValueError("an inner run's total is below zero")
        with run.lock:
            self._require_open()
            # It may have been allowed a request, and been interrupted before it heard so.
            if total != before or total.held != self._hold.most:
                self._total = total
                self._take(total, before)
            self._hand_back(total.taken_over)
            run.poll()
            return run.room()

    def allow(self, claim: Claim) -> Allowance | Refusal | None:
        run = self._run
        with run.lock:
            self._require_open()
            if isinstance(allowed := run.allow(claim), Allowance):
                self._hold.most += claim.usage(allowed.output)
                run.meter.holds.add(self._hold)
                run.publish()
            return allowed

    def before_begin(self) -> None:
        self._require_open()
        for observer in self._run.observers:
            observer.before_begin()

    def leave(self) -> None:
        with self._run.lock:
            if not self._run.ended.is_set():
                total, held = self._total, self._hold.most
                lost = total.is_floor or total.is_floor_if_lost or bool(held.spend_usd)
                kept = total.kept + replace(held, turns=0)
                self.report(replace(total, kept=kept, held=NO_USAGE, tickets=[], is_floor=lost))

    def _take(self, total: InnerTotal, before: InnerTotal) -> None:
        run, iteration = self._run, self._its_iteration or self._run.current
        self._hold.most, self._hold.tickets = total.held, total.tickets
        run.metering_pids.update(total.metering_pids)
        if total.held == NO_USAGE:
            self._hold.most = NO_USAGE
            run.meter.holds.discard(self._hold)
        else:
            run.meter.holds.add(self._hold)
        if total.kept != before.kept:
            run.meter.keep(total.kept - before.kept)
        growth = {
            model: total.models.get(model, NO_USAGE) - before.models.get(model, NO_USAGE)
            for model in total.models.keys() | before.models.keys()
            if total.models.get(model) != before.models.get(model)
        }
        events: list[UsageEvent] = []
        # A cost of nothing is known too, and a mark may come after the usage that it names.
        ended_one = total.iterations > before.iterations and not total.is_floor
        if growth or ended_one or total.latest.marks not in ([], before.latest.marks):
            events.append(replace(total.latest, models=growth))
        if events:
            run.charge(iteration, events, INNER_RUN)
        else:
            run.publish()
        if total.is_floor and not before.is_floor:
            # Our proxy makes up for what an inner run's agent did not print, as for our own.
            run.charge(iteration, [_FLOOR], INNER_RUN if total.metered else OUTPUT)
        if (refusal := total.refusal) and refusal != before.refusal and refusal.limit in METERS:
            limit = refusal.limit
            detail = explain.wrapped_up(limit) if refusal.wraps_up else _REFUSED.format(limit)
            run.refuse(iteration, replace(refusal, detail=detail))

    def _hand_back(self, held: Usage) -> None:
        """Stop keeping what an earlier parent held for requests that this inner run now counts."""
        meter = self._run.meter
        is_kept = meter.kept.spend_usd > held.spend_usd - 1e-9
        if held.spend_usd and is_kept and not self._has_taken_over:
            self._has_taken_over = True
            meter.keep(NO_USAGE - held)
            self._run.publish()

    def _require_open(self) -> None:
        if self._run.ended.is_set():
            raise ParentGone


def _is_sound(total: InnerTotal) -> bool:
    counts = astuple(sum(total.models.values(), NO_USAGE))[3:]
    amounts = total.kept, total.held, total.taken_over, *total.models.values()
    return all(map(is_sound, amounts)) and min(counts) >= 0
