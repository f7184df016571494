"""A run as the child of another: it asks that one for room, and reports all that it uses."""

from __future__ import annotations

import os
from collections.abc import Iterator

from msgspec.structs import replace

from fullsend_otel._core.contract import Rank, Stop
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.holds import Allowance, Claim, Refusal, Room
from fullsend_otel._core.order import STOPPED
from fullsend_otel._core.state import Acknowledged
from fullsend_otel._core.usage import (
    NO_USAGE,
    OUTPUT,
    PROXY,
    InnerUsage,
    Mark,
    Request,
    Usage,
    add_usage,
)
from fullsend_otel._log import log
from fullsend_otel._run.booking import Bookkeeper
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.observer import Observer, Snapshot
from fullsend_otel._run.parent import InnerTotal, LastRoom, Parent, ParentGone, ParentSilent, Terms


class Nesting(Observer):
    follows_changes = True

    def __init__(
        self,
        run: LiveRun,
        parent: tuple[Parent, Terms],
        further_out: Iterator[tuple[Parent, Terms]],
        *,
        prints: bool = False,
        is_worker: bool = False,
    ) -> None:
        """A run that `prints` has a stdout which its parent may read. A worker is no run."""
        self._run, self._terms, self._further_out = run, parent[1], further_out
        self._parent: Parent | None = parent[0]
        self._prints, self._is_worker = prints, is_worker
        # The last total that was made, that was acknowledged, and that an earlier parent had.
        self._total = self._acknowledged = self._passed_on = InnerTotal()
        # It limits the run while the parent is silent, and once no parent or budget is left.
        self._last_room: LastRoom | None = None
        self._output_name, self._marks = "", dict[type, str]()

    def poll(self) -> None:
        self._report(self._total)
        run = self._run
        if run.meter.outer_room.reached == STOPPED and not run.meter.halted:
            run.refuse(run.current, Refusal(STOPPED, "", levels_up=1))

    def before_begin(self) -> None:
        with self._run.lock:
            try:
                if self._parent:
                    self._parent.before_begin()
            except ParentSilent:
                pass
            except ParentGone:
                self._replace_parent()

    def changed(self, run: Snapshot) -> None:
        state = run.state
        models = dict(state.models)
        rest = state.usage - sum(models.values(), NO_USAGE)
        if rest.unpriced_tokens or rest.turns or rest.tool_calls:
            counts = rest.unpriced_tokens, 0, rest.turns, rest.tool_calls
            add_usage(models, "", Usage(NO_USAGE.tokens, 0.0, 0.0, *counts))
        refusal = run.refusal if run.refusal and run.refusal.levels_up else None
        own_pid = [os.getpid()] if state.metered else []
        total = InnerTotal(
            models,
            kept=run.kept,
            held=run.held,
            tickets=list(run.tickets),
            iterations=state.iterations - bool(run.open_iteration),
            is_floor=state.unknown_cost_iterations > (run.open_iteration == "unknown"),
            is_floor_if_lost=state.unknown_cost_iterations > 0,
            metered=state.metered,
            metering_pids=[*own_pid, *self._run.metering_pids],
            latest=self._latest(run),
            refusal=replace(refusal, levels_up=refusal.levels_up - 1) if refusal else None,
        )
        self._report(total)

    def allow(self, claim: Claim, allowance: Allowance) -> Allowance | Refusal | None:
        try:
            if not (above := self._parent or self._last_room):
                return allowance
            outer = above.allow(replace(claim, most=allowance.output))
        except ParentSilent:
            # Other runs inside it may be drawing on the same room, so under a limit it must answer.
            return None if self._run.meter.outer_room.spend_limit else allowance
        except ParentGone:
            self._replace_parent()
            return None
        if isinstance(outer, Allowance) and outer.output < allowance.output:
            return Allowance(outer.output, outer.if_cut and _one_level_up(outer.if_cut))
        return _one_level_up(outer) if isinstance(outer, Refusal) else outer and allowance

    def finished(self) -> None:
        if self._parent:
            self._parent.leave()
            self._parent = None

    def _latest(self, run: Snapshot) -> InnerUsage:
        """What lets the parent know the new usage, should it hear of that by another way too."""
        inner = next((each for each in run.events if isinstance(each, InnerUsage)), InnerUsage())
        requests = [each for each in run.events if isinstance(each, Request)]
        if (name := f"{run.start.run_id} {run.state.iterations}") != self._output_name:
            self._output_name, self._marks = name, {}
        for event in run.events if run.source == OUTPUT else ():
            # Another program may print the same total, but not the same id.
            is_total = isinstance(event, Mark) and event.is_total
            if isinstance(event, Request | Mark) and event.id and (self._prints or not is_total):
                self._marks.setdefault(type(event), event.id)
        of_agent = run.source in (OUTPUT, PROXY)
        return InnerUsage(
            source=inner.source or run.source,
            request=inner.request or (requests[0] if requests and run.source != OUTPUT else None),
            from_output=(run.source == OUTPUT or inner.from_output) and not run.start.proxy,
            may_be_in_a_total=self._prints,
            output_name=name if of_agent else inner.output_name,
            marks=list(self._marks.values()) if of_agent else inner.marks,
            traced=inner.traced and not self._is_worker,
        )

    def _report(self, total: InnerTotal) -> None:
        self._total, meter = total, self._run.meter
        while self._parent:
            try:
                meter.outer_room = self._parent.report(total.beyond(self._passed_on))
                self._acknowledged, self._last_room = total, None
                return
            except ParentSilent:
                self._keep_to_last_room()
                break
            except ParentGone:
                self._replace_parent()
        if self._last_room:
            meter.outer_room = self._last_room.report(self._total)

    def _keep_to_last_room(self) -> None:
        room, counted = self._run.meter.outer_room, self._acknowledged.counted
        self._last_room = self._last_room or LastRoom(room, counted)

    def _replace_parent(self) -> None:
        """By the nearest run that is still around this one, if that has the same budgets."""
        self._keep_to_last_room()
        self._parent = None
        for parent, terms in self._further_out:
            if terms.booking != self._terms.booking:
                parent.leave()
                break
            self._parent, self._terms = parent, terms
            # The parent that has gone has passed on all that it acknowledged, holds included.
            self._passed_on = self._acknowledged
            return
        self._go_on_alone()

    def _go_on_alone(self) -> None:
        """From here on the run books and reports its spend itself."""
        run, total = self._run, self._acknowledged
        if self._is_worker:
            log.warning("the run has ended, so this worker's usage is no longer counted")
            run.ended.set()
            return
        run.loop.outlive(Acknowledged(total.models, total.kept.spend_usd))
        log.info("the outer run has ended, so this run goes on as one of its own")
        if self._terms.booking:  # Its own reservation takes the place of the outer run's room.
            self._last_room, run.meter.outer_room = None, Room()
            self._book_the_rest(sum(usage.spend_usd for usage in total.models.values()))
        run.publish()

    def _book_the_rest(self, acknowledged_usd: float) -> None:
        from fullsend_otel._budgets.reservation import Reservation

        run, cap = self._run, self._run.limits.max_cost_usd
        try:
            reservation = Reservation.inherited(run.terms.booking)
        except ConfigError as error:
            detail = f"the outer run has ended, and this one cannot book its own spend: {error}"
            log.warning(detail)
            run.stop(Stop("shared_budget", detail, rank=Rank.BARRED))
            return
        for observer in run.observers:
            if isinstance(observer, Bookkeeper):  # It has the budgets that the outer run lacked.
                observer.hand_over()
        left = cap and max(cap - acknowledged_usd, 1e-9)
        held_usd = self._acknowledged.held.spend_usd
        reservation.take_over(run.start.run_id, left, self._terms.booking, held_usd)
        kept_usd = self._acknowledged.kept.spend_usd
        run.observers.append(Bookkeeper(run, reservation, acknowledged_usd + kept_usd))


def _one_level_up(refusal: Refusal) -> Refusal:
    detail = refusal.detail if refusal.levels_up else f"in the outer run, {refusal.detail}"
    return replace(refusal, detail=detail, levels_up=refusal.levels_up + 1)
