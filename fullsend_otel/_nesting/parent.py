"""A run as the child of another: it asks that one before each request, and reports its usage."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from fullsend_otel._core.counter import Allowance, CostEstimate, UsageCounter
from fullsend_otel._core.limits import Remaining
from fullsend_otel._core.loop import Loop
from fullsend_otel._core.state import RunStart, RunState
from fullsend_otel._core.stop import Stop
from fullsend_otel._core.usage import (
    NO_USAGE,
    OUTPUT,
    PROXY,
    DedupKey,
    InnerUsage,
    Request,
    Usage,
    UsageEvent,
    add_usage,
)
from fullsend_otel._nesting.protocol import (
    InnerTotal,
    Parent,
    ParentGone,
    ParentInfo,
    ParentSilent,
    StandInParent,
)


class Snapshot(NamedTuple):
    """A run at one moment, as its parent is to hear of it."""

    start: RunStart
    # As it would be found if the run died now.
    state: RunState
    # The open iteration's cost source, or empty if none is open.
    open_iteration: str
    unconfirmed: Usage
    held: Usage
    tickets: list[str]
    metering_pids: Collection[int]
    # What has just happened, if it is one of these.
    source: str = ""
    events: Sequence[UsageEvent] = ()
    stop: Stop | None = None

    @classmethod
    def of(
        cls, loop: Loop, counter: UsageCounter, state: RunState, metering_pids: Collection[int]
    ) -> Snapshot:
        """Make the snapshot of a run in which nothing has just happened."""
        return cls(
            start=loop.start,
            state=state,
            open_iteration=loop.current.cost_source if loop.current else "",
            unconfirmed=counter.unconfirmed,
            held=counter.held,
            tickets=[ticket for hold in counter.holds for ticket in hold.tickets],
            metering_pids=metering_pids,
        )


class ParentClient:
    """A run's link to its parent. Its owner calls it with the run's lock held.

    If the parent goes, the next run further out takes its place, until none is left.
    """

    def __init__(
        self,
        parent: tuple[Parent, ParentInfo],
        further_out: Iterator[tuple[Parent, ParentInfo]],
        *,
        prints: bool = False,
        is_worker: bool = False,
    ) -> None:
        """Link to `parent`. A run that `prints` has a stdout which its parent may read."""
        self._parent: Parent | None = parent[0]
        # That of the parent, or of the last one that the run had.
        self.info = parent[1]
        # It stands for a run in one of that run's worker processes, and is no run of its own.
        self.is_worker = is_worker
        # What the parent has left.
        self.remaining = Remaining()
        # No run is left around this one.
        self.is_alone = False
        # The last total that a parent has counted.
        self.acknowledged = InnerTotal()
        # The last total that was made, and the last that an earlier parent had.
        self._total = self._passed_on = self.acknowledged
        self._further_out = further_out
        self._prints = prints
        # It limits the run while the parent is silent, and once no parent or budget is left.
        self._stand_in: StandInParent | None = None
        self._output_name = ""
        self._marks: dict[type, str] = {}

    def report(self, run: Snapshot | None = None) -> None:
        """Tell the parent the run's total, or the last one again, and learn what it has left."""
        if run:
            self._total = self._total_of(run)
        while self._parent:
            try:
                self.remaining = self._parent.report(self._total.beyond(self._passed_on))
                self.acknowledged = self._total
                self._stand_in = None
                return
            except ParentSilent:
                self._use_stand_in()
                break
            except ParentGone:
                self._replace_parent()
        if self._stand_in:
            self.remaining = self._stand_in.report(self._total)

    def allow(self, estimate: CostEstimate, allowance: Allowance) -> Allowance | Stop | None:
        """Ask the parent for what the run's own limits have allowed. None means to wait."""
        above = self._parent or self._stand_in
        if not above:
            return allowance
        try:
            outer = above.allow(replace(estimate, most=allowance.output))
        except ParentSilent:
            # Other runs inside it may be spending too, so under a limit it must answer.
            return None if self.remaining.spend_limit else allowance
        except ParentGone:
            self._replace_parent()
            return None
        if outer is None:
            return None
        if isinstance(outer, Stop):
            return _one_level_up(outer)
        if outer.output < allowance.output:
            return Allowance(outer.output, _one_level_up(outer.if_cut) if outer.if_cut else None)
        return allowance

    def before_begin(self) -> None:
        """Have the parent make sure of its reservation."""
        try:
            if self._parent:
                self._parent.before_begin()
        except ParentSilent:
            pass
        except ParentGone:
            self._replace_parent()

    def forget_remaining(self) -> None:
        """Stop keeping to what the last parent left, as the run has a reservation of its own."""
        self._stand_in = None
        self.remaining = Remaining()

    def leave(self) -> None:
        """Tell the parent that the run has ended."""
        if self._parent:
            self._parent.leave()
            self._parent = None

    def _total_of(self, run: Snapshot) -> InnerTotal:
        state = run.state
        models = dict(state.models)
        rest = state.usage - sum(models.values(), NO_USAGE)
        if rest.unpriced_tokens or rest.turns or rest.tool_calls:
            counts = Usage(
                unpriced_tokens=rest.unpriced_tokens, turns=rest.turns, tool_calls=rest.tool_calls
            )
            add_usage(models, "", counts)
        # The state counts the open iteration as if it had ended.
        ended, ended_unknown = state.iterations, state.unknown_cost_iterations
        if run.open_iteration:
            ended -= 1
        if run.open_iteration == "unknown":
            ended_unknown -= 1
        stop = None
        if run.stop and run.stop.levels_up:
            stop = replace(run.stop, levels_up=run.stop.levels_up - 1)
        own_pid = [os.getpid()] if state.metered else []
        return InnerTotal(
            models,
            unconfirmed=run.unconfirmed,
            held=run.held,
            tickets=run.tickets,
            iterations=ended,
            is_lower_bound=ended_unknown > 0,
            is_lower_bound_if_lost=state.unknown_cost_iterations > 0,
            metered=state.metered,
            metering_pids=[*own_pid, *run.metering_pids],
            latest=self._latest(run),
            stop=stop,
        )

    def _latest(self, run: Snapshot) -> InnerUsage:
        """Describe the new usage, so that the parent knows it if another source tells of it too."""
        inner = next((each for each in run.events if isinstance(each, InnerUsage)), InnerUsage())
        requests = [each for each in run.events if isinstance(each, Request)]
        name = f"{run.start.run_id} {run.state.iterations}"
        if name != self._output_name:
            self._output_name, self._marks = name, {}
        for event in run.events if run.source == OUTPUT else ():
            # Another program may print the same total, but not the same id.
            is_total = isinstance(event, DedupKey) and event.is_total
            if (
                isinstance(event, Request | DedupKey)
                and event.id
                and (self._prints or not is_total)
            ):
                self._marks.setdefault(type(event), event.id)
        of_agent = run.source in (OUTPUT, PROXY)
        return InnerUsage(
            source=inner.source or run.source,
            request=inner.request or (requests[0] if requests and run.source != OUTPUT else None),
            from_output=(run.source == OUTPUT or inner.from_output) and not run.start.proxy,
            may_be_in_a_total=self._prints,
            output_name=name if of_agent else inner.output_name,
            marks=list(self._marks.values()) if of_agent else inner.marks,
            traced=inner.traced and not self.is_worker,
        )

    def _use_stand_in(self) -> None:
        self._stand_in = self._stand_in or StandInParent(self.remaining, self.acknowledged.counted)

    def _replace_parent(self) -> None:
        """Link to the nearest run that is still around this one, if that has the same budgets."""
        self._use_stand_in()
        self._parent = None
        for parent, info in self._further_out:
            if info.booking != self.info.booking:
                parent.leave()
                break
            self._parent, self.info = parent, info
            # The parent that has gone has passed on all that it acknowledged, holds included.
            self._passed_on = self.acknowledged
            return
        self.is_alone = True


def _one_level_up(stop: Stop) -> Stop:
    """Turn a parent's stop into the child's. Its rank and its person stay with the parent."""
    return Stop(
        stop.reason,
        stop.detail if stop.levels_up else f"in the outer run, {stop.detail}",
        scope=stop.scope,
        levels_up=stop.levels_up + 1,
        restart_usd=stop.restart_usd,
    )
