"""Starts a run: finds what is above it, and gives it its observers."""

from __future__ import annotations

import dataclasses
import os
import time
from contextlib import suppress
from pathlib import Path

from opentelemetry.trace import NoOpTracerProvider

from fullsend_otel._config import price_list
from fullsend_otel._core.contract import Rank, Stop
from fullsend_otel._core.limits import Limits
from fullsend_otel._core.state import RunStart
from fullsend_otel._core.usage import Printing
from fullsend_otel._log import Warnings, log
from fullsend_otel._run.booking import Bookkeeper
from fullsend_otel._run.children import Children, inherited_terms
from fullsend_otel._run.inbox import Inbox
from fullsend_otel._run.inner_run import InnerRun
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.nesting import Nesting
from fullsend_otel._run.notifier import Notifier
from fullsend_otel._run.options import Options, storable
from fullsend_otel._run.parent import InnerTotal, Parent, ParentGone, Terms
from fullsend_otel._run.ticker import Ticker, live_runs
from fullsend_otel._stores.run_directory import RunDirectory, run_id_for
from fullsend_otel._telemetry import tracing
from fullsend_otel._telemetry.spans import new_id


def _listen_for_workers() -> None:
    for run in live_runs():
        run.observer(Children).listen()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_listen_for_workers)


class Admission:
    """Making one is the slow part of starting a run, so async code does it in a thread."""

    def __init__(self, options: Options) -> None:
        self.run_id = run_id_for(options.name, new_id(6))
        self.printing: Printing = options.printing
        self.parent: Parent | None = None
        self.terms = self._find_parent(*tracing.current_run()) or Terms("")
        self.reservation, terms = options.budgets, self.terms
        if options.limits.hard_cap:
            price_list.preload()
        if terms.booking and self.parent:
            # The outer run books this one's spend with its own, out of its own reservation.
            if self.reservation and not self.reservation.is_within(terms.booking):
                log.warning(f"{self.reservation.path} is not used: the outer run's budgets apply")
            self.reservation = None
        elif terms.booking and not self.reservation:
            from fullsend_otel._budgets.reservation import Reservation

            self.reservation = Reservation.inherited(terms.booking)
        elif self.reservation and terms.store and not os.environ.get("FULLSEND_OTEL_STORE"):
            self.reservation.use_store(terms.store)
        if self.reservation:
            self.reservation.reserve(self.run_id, options.limits.max_cost_usd)

    def give_up(self) -> None:
        """The run will not start after all."""
        if self.reservation:
            self.reservation.withdraw()

    def _find_parent(self, run: LiveRun | None, iteration: LiveIteration | None) -> Terms | None:
        """The block that the caller is in, or else the run that started this process."""
        if run and not (run.ended.is_set() or run.forked):
            self.parent, self.printing = InnerRun(run, iteration), "never"
            return run.terms
        if run and run.forked and (parent := _reach(_address_of(run))):
            self.parent, self.printing = parent, "never"
            return run.terms
        if terms := inherited_terms():
            self.parent = _reach(terms.address)
            run_dir = os.environ.get("FULLSEND_RUN_DIR")
            with suppress(OSError):
                if not self.parent and run_dir and RunDirectory(Path(run_dir)).is_alive():
                    log.warning(
                        f"the outer run cannot be reached at {terms.address}, so this run does not "
                        "count toward it"
                    )
        # A task that outlives its run is still under that run's budgets.
        return run.terms if run and not self.parent else terms


def start_run(options: Options, admission: Admission) -> LiveRun:
    """Makes the run's span the caller's current one."""
    warnings, start_ns = Warnings(), time.time_ns()
    trace = tracing.Tracing(options.tracer_provider, start_ns, warnings)
    parent, terms = admission.parent, admission.terms
    start = RunStart(
        admission.run_id,
        options.name,
        start_ns,
        trace.trace_id,
        trace.span_id,
        trace.parent_id,
        trace.remote_parent,
        None if tracing.disabled() else tracing.resource(trace.provider),
        options.work_item_id,
        options.labels,
        options.limits,
        None if options.steps is None else [storable(step) for step in options.steps],
        outer_run_id=terms.run_id if parent else "",
        proxy=bool(options.proxy),
    )
    run = LiveRun(options, start, trace, warnings)
    inherited = terms if parent else Terms("")
    run.terms = Terms(
        start.run_id,
        admission.reservation.booking() if admission.reservation else inherited.booking,
        store=terms.store,
        proxied=start.proxy or inherited.proxied,
    )
    if admission.reservation:
        run.observers.append(Bookkeeper(run, admission.reservation))
    if parent:  # It comes after those that may refuse a request, as it holds what it allows.
        run.observers.append(Nesting(run, parent, terms.booking, admission.printing))
    if options.notify:
        run.observers.append(Notifier(options.notify, options.name, options.work_item_id))
    if run.recorder.path:
        run.observer(Inbox)
    run.observer(Ticker)
    run.publish()
    trace.enter_run(run)
    if options.proxy:
        from fullsend_otel._run.wire import Wire

        try:
            run.observer(Wire)
        except BaseException:
            run.stop(Stop("error", "the proxy could not be started", rank=Rank.FINAL))
            run.finish()
            run.close()
            raise
    return run


def start_worker(forked: LiveRun) -> LiveRun:
    """What stands for a run in a process that was forked from it. It has no files and no spans."""
    options = dataclasses.replace(forked.options, limits=Limits(), output_dir=None, proxy=None)
    trace = tracing.Tracing(NoOpTracerProvider(), 0, warnings := Warnings())
    worker = LiveRun(options, RunStart(forked.start.run_id, "", 0), trace, warnings)
    worker.terms = forked.terms
    if parent := _reach(_address_of(forked), is_worker=True):
        worker.observers.append(Nesting(worker, parent, "", "never", traced=False))
    else:
        worker.ended.set()
    return worker


def _address_of(forked: LiveRun) -> str:
    return next((each.address for each in forked.observers if isinstance(each, Children)), "")


def _reach(address: str, is_worker: bool = False) -> Parent | None:
    from fullsend_otel._run.remote import RemoteParent

    with suppress(ParentGone):
        (parent := RemoteParent(address, is_worker)).report(InnerTotal())
        return parent
    return None
