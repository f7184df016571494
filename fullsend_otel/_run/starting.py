"""Starts a run: finds what is above it, and gives it its observers."""

from __future__ import annotations

import threading
import time

from fullsend_otel._config import price_list
from fullsend_otel._core.state import RunStart
from fullsend_otel._log import Warnings, log
from fullsend_otel._run.ambient import Place, live_runs
from fullsend_otel._run.booking import Bookkeeper
from fullsend_otel._run.inbox import InboxReader
from fullsend_otel._run.live_run import TICK_SECONDS, LiveRun
from fullsend_otel._run.notifier import Notifier
from fullsend_otel._run.options import Options, storable
from fullsend_otel._run.outer_run import EnclosingRun, find_outer_run
from fullsend_otel._stores.run_directory import run_id_for
from fullsend_otel._telemetry import tracing
from fullsend_otel._telemetry.spans import new_id


class Admission:
    """Making one is the slow part of starting a run, so async code does it in a thread."""

    def __init__(self, options: Options, enclosing: Place | None = None) -> None:
        self.run_id = run_id_for(options.name, new_id(6))
        self.outer = EnclosingRun(enclosing) if enclosing else find_outer_run()
        self.reservation = options.budgets
        if options.limits.hard_cap:
            price_list.preload()
        if self.outer and self.outer.is_under_budgets:
            # The outer run books this one's spend with its own, out of its own reservation.
            self.reservation = None
            if options.budgets and not self.outer.uses(options.budgets.path):
                log.warning(f"{options.budgets.path} is not used: the outer run's budgets apply")
        elif self.reservation:
            self.reservation.reserve(self.run_id, options.limits.max_cost_usd)

    def give_up(self) -> None:
        """The run will not start after all."""
        if self.reservation:
            self.reservation.withdraw()


def start_run(options: Options, admission: Admission) -> LiveRun:
    """Makes the run's span the caller's current one."""
    warnings, start_ns = Warnings(), time.time_ns()
    trace = tracing.Tracing(options.tracer_provider, start_ns, warnings)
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
        outer_run_id=admission.outer.run_id if admission.outer else "",
        proxy=bool(options.proxy),
    )
    run = LiveRun(options, start, trace, warnings)
    if options.proxy:
        from fullsend_otel._run.wire import Wire

        run.observer(Wire)
    if admission.reservation:
        run.observers.append(Bookkeeper(run, admission.reservation))
    if admission.outer:
        run.observers.append(admission.outer.watching(run))
    if options.notify:
        run.observers.append(Notifier(options.notify, options.name, options.work_item_id))
    if run.recorder.path:
        run.observer(InboxReader)
    run.publish()
    trace.enter_run(run)
    live_runs.add(run)
    threading.Thread(target=_keep_up, args=(run,), name="fullsend-run", daemon=True).start()
    return run


def _keep_up(run: LiveRun) -> None:
    while not run.ended.wait(TICK_SECONDS):
        run.tick()
    live_runs.discard(run)
