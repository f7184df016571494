"""A run as the child of another: it asks that one for room, and reports all that it uses."""

from __future__ import annotations

from msgspec.structs import replace

from fullsend_otel._core.contract import Rank, Stop
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.holds import Allowance, Claim, Refusal, Room
from fullsend_otel._core.state import Acknowledged
from fullsend_otel._core.usage import (
    NO_USAGE,
    OUTPUT,
    PROXY,
    InnerUsage,
    Printing,
    Request,
    Usage,
    add_usage,
)
from fullsend_otel._log import log
from fullsend_otel._run.booking import Bookkeeper
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.observer import Observer, Snapshot
from fullsend_otel._run.parent import InnerTotal, Parent, ParentGone


class Nesting(Observer):
    follows_changes = True

    def __init__(
        self, run: LiveRun, parent: Parent, booking: str, printing: Printing, traced: bool = True
    ) -> None:
        """`booking` is the parent's. A forked worker is not `traced`, and is no run of its own."""
        self._run, self._booking = run, booking
        self._parent: Parent | None = parent
        self._printing, self._traced = printing, traced
        self._acknowledged = InnerTotal()
        self._output_name = self._first_id = ""

    def poll(self) -> None:
        self._report(self._acknowledged)

    def before_begin(self) -> None:
        self._run.poll()  # If the parent has gone, this run's own booking must come first.

    def changed(self, run: Snapshot) -> None:
        state = run.state
        models = dict(state.models)
        listed = sum(models.values(), NO_USAGE)
        rest = state.usage - listed
        if rest.unpriced_tokens or rest.turns or rest.tool_calls:
            counts = rest.unpriced_tokens, 0, rest.turns, rest.tool_calls
            add_usage(models, "", Usage(NO_USAGE.tokens, 0.0, 0.0, *counts))
        refusal = run.refusal if run.refusal and run.refusal.levels_up else None
        total = InnerTotal(
            models,
            run.kept,
            run.held,
            list(run.tickets),
            state.iterations - bool(run.open_iteration),
            state.unknown_cost_iterations > (run.open_iteration == "unknown"),
            state.unknown_cost_iterations > 0,
            state.metered,
            self._latest(run),
            replace(refusal, levels_up=refusal.levels_up - 1) if refusal else None,
        )
        self._report(total)

    def allow(self, claim: Claim, allowance: Allowance) -> Allowance | Refusal | None:
        try:
            if not self._parent:
                return allowance
            outer = self._parent.allow(replace(claim, most=allowance.output))
        except ParentGone:
            self._go_on_alone()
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
        name = f"{run.start.run_id} {run.state.iterations}"
        if name != self._output_name:
            self._output_name, self._first_id = name, ""
        if run.source == OUTPUT and self._printing != "never":
            self._first_id = self._first_id or next((each.id for each in requests if each.id), "")
        of_agent = run.source in (OUTPUT, PROXY) or bool(inner.output_name)
        is_apart = of_agent and (self._first_id or self._printing == "always")
        return InnerUsage(
            source=inner.source or run.source,
            request=inner.request or (requests[0] if requests and run.source != OUTPUT else None),
            from_output=(run.source == OUTPUT or inner.from_output) and not run.start.proxy,
            printing=self._printing if of_agent or self._printing == "never" else "maybe",
            output_name=name if is_apart else "",
            first_id=self._first_id if is_apart else "",
            traced=self._traced and inner.traced,
        )

    def _report(self, total: InnerTotal) -> None:
        try:
            if self._parent:
                self._run.meter.outer_room = self._parent.report(total)
                self._acknowledged = total
        except ParentGone:
            self._go_on_alone()

    def _go_on_alone(self) -> None:
        """From here on the run books and reports its spend itself."""
        run, total = self._run, self._acknowledged
        self._parent, run.meter.outer_room = None, Room()
        if not self._traced:
            log.warning("the run has ended, so this forked worker's usage is no longer counted")
            run.ended.set()
            return
        run.loop.outlive(Acknowledged(total.models, total.kept.spend_usd))
        log.info("the outer run has ended, so this run goes on as one of its own")
        if self._booking:
            self._book_the_rest(sum(usage.spend_usd for usage in total.models.values()))
        run.publish()

    def _book_the_rest(self, acknowledged_usd: float) -> None:
        from fullsend_otel._budgets.reservation import Reservation

        run, cap = self._run, self._run.limits.max_cost_usd
        try:
            reservation = Reservation.inherited(self._booking)
        except ConfigError as error:
            detail = f"the outer run has ended, and this one cannot book its own spend: {error}"
            log.warning(detail)
            run.stop(Stop("shared_budget", detail, rank=Rank.BARRED))
            return
        reservation.take_over(run.start.run_id, cap and max(cap - acknowledged_usd, 1e-9))
        kept_usd = self._acknowledged.kept.spend_usd
        run.observers.append(Bookkeeper(run, reservation, acknowledged_usd + kept_usd))


def _one_level_up(refusal: Refusal) -> Refusal:
    detail = refusal.detail if refusal.levels_up else f"in the outer run, {refusal.detail}"
    return Refusal(refusal.limit, detail, refusal.levels_up + 1)
