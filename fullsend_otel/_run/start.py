"""Starts a run: finds what is above it, and joins it to that."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opentelemetry.trace import NoOpTracerProvider

from fullsend_otel._config import ci
from fullsend_otel._config.prices import Prices
from fullsend_otel._core.errors import ProxyError
from fullsend_otel._core.limits import Limits
from fullsend_otel._core.state import RunStart
from fullsend_otel._log import Warnings, log
from fullsend_otel._nesting.child import ChildHandler
from fullsend_otel._nesting.ipc import inherited_info
from fullsend_otel._nesting.parent import ParentClient
from fullsend_otel._nesting.protocol import Parent, ParentGone, ParentInfo
from fullsend_otel._run.live import LiveRun, live_runs
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._run.options import Options, storable
from fullsend_otel._stores.run_directory import RunDirectory, run_id_for
from fullsend_otel._telemetry import tracing
from fullsend_otel._telemetry.spans import new_id

if TYPE_CHECKING:
    from fullsend_otel._gate.gate import Gate
    from fullsend_otel._gate.protocol import Limiter
    from fullsend_otel._proxy.server import Proxy

_RECONNECTIONS = 3


def _listen_for_workers() -> None:
    for run in live_runs():
        run.listen_for_children()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_listen_for_workers)


class Admission:
    """Finds a new run's parent, and reserves its money in the shared budgets.

    Making one is the slow part of starting a run, so async code does it in a thread.
    """

    def __init__(self, options: Options) -> None:
        self.run_id = run_id_for(options.name, new_id(6))
        self.enclosing = run, iteration = tracing.current_run()
        inherited = inherited_info()
        self.parents = _parents(run, iteration, inherited)
        self.parent = next(self.parents, None)
        # Of a run that has ended, its budgets still apply.
        nearest = run.info if run else inherited or ParentInfo("")
        self.info = self.parent[1] if self.parent else ParentInfo("", store=nearest.store)
        self.outer_prices = nearest.prices
        if not (run or self.parent):
            _warn_if_out_of_reach(nearest)

        self.reservation = reservation = options.budgets
        if reservation and nearest.store and not os.environ.get("FULLSEND_OTEL_STORE"):
            reservation.use_store(nearest.store)
        if reservation and self.info.booking:
            # The outer run books this one's spend with its own, out of its own reservation.
            self.reservation = reservation.beyond(self.info.booking)
        elif nearest.booking and not (reservation or self.info.booking):
            from fullsend_otel._budgets.reservation import Reservation

            self.reservation = Reservation.inherited(nearest.booking)
        if self.reservation:
            self.reservation.reserve(self.run_id, options.limits.max_cost_usd, options.is_gated)

    @staticmethod
    def may_block(options: Options) -> bool:
        """Return whether making a run may have to wait, for a store or for another process."""
        return bool(options.budgets or tracing.current_run()[0] or inherited_info())

    def give_up(self) -> None:
        """Give the reserved money back, as the run will not start after all."""
        if self.reservation:
            self.reservation.withdraw()


def start_run(options: Options, admission: Admission) -> LiveRun:
    """Start a run, and make its span the caller's current one."""
    try:
        proxy = _open_proxy(options)
    except BaseException:
        admission.give_up()
        raise
    warnings, start_ns = Warnings(), time.time_ns()
    trace = tracing.Tracing(options.tracer_provider, start_ns, warnings)
    info, reservation = admission.info, admission.reservation
    enclosing = admission.enclosing[0]
    if not options.prices.own:
        options.prices = enclosing.options.prices if enclosing else Prices(admission.outer_prices)
    start = RunStart(
        run_id=admission.run_id,
        name=options.name,
        start_ns=start_ns,
        trace_id=trace.trace_id,
        span_id=trace.span_id,
        parent_span_id=trace.parent_id,
        remote_parent=trace.remote_parent,
        resource=None if tracing.disabled() else tracing.resource(trace.provider),
        work_item_id=options.work_item_id,
        labels=options.labels,
        limits=options.limits,
        steps=None if options.steps is None else [storable(step) for step in options.steps],
        outer_run_id=info.run_id,
        proxy=bool(proxy),
        resumes=options.resumes,
        host=ci.host(),
        job_url=ci.job_url(),
    )
    own_info = ParentInfo(
        start.run_id,
        booking=reservation.booking_for_children(info.booking) if reservation else info.booking,
        store=info.store,
        proxied=start.proxy or info.proxied,
        has_hard_limit=options.has_hard_limit or info.has_hard_limit,
        outer=info if admission.parent else None,
        prices=options.prices.own,
    )
    parent = None
    if admission.parent:
        prints = options.prints and not enclosing
        parent = ParentClient(admission.parent, admission.parents, prints=prints)
    run = LiveRun(options, start, trace, warnings, own_info, parent=parent, proxy=proxy)
    run.enclosing = admission.enclosing
    if reservation and options.proxy and not proxy:
        reservation.stop_drawing()
    run.open(reservation)
    trace.enter_run(run)
    if proxy:
        proxy.serve(partial(_open_gate, run), load_now=options.may_fork)
    return run


def _open_gate(run: LiveRun) -> tuple[Gate, Callable[[], Limiter]]:
    from fullsend_otel._run.run_limiter import RunLimiter

    return run.gate, partial(RunLimiter.for_proxy, run)


def _open_proxy(options: Options) -> Proxy | None:
    """Open the run's proxy, if it is to have one. Raises `ProxyError` if a needed one fails."""
    if options.proxy:
        from fullsend_otel._proxy.server import Proxy

        try:
            return Proxy(options.proxy)
        except OSError as error:
            options.proxy_fault = error.strerror or str(error)
            if not options.proxy_is_optional:
                raise ProxyError(options.proxy_fault) from None
    if options.proxy_fault:
        log.warning(
            f"the proxy cannot start: {options.proxy_fault}. The run goes on, and only the usage "
            "that the agent prints is counted, once it is spent"
        )
    return None


def worker_options(run: LiveRun) -> Options:
    """Make the options for a run's worker processes. They can be pickled, and hold no secret."""
    nothing: dict[str, Any] = dict.fromkeys(
        ("output_dir", "proxy", "budgets", "steps", "tracer_provider", "meter_provider")
    )
    return dataclasses.replace(run.options, limits=Limits(), notify=[], **nothing)


def start_worker(options: Options, info: ParentInfo) -> LiveRun:
    """Start what stands for a run in one of its worker processes. It has no files and no spans."""
    warnings = Warnings()
    trace = tracing.Tracing(NoOpTracerProvider(), 0, warnings)
    parents = _parents(None, None, info)
    nearest = next(parents, None)
    parent = ParentClient(nearest, parents, is_worker=True) if nearest else None
    start = RunStart(info.run_id, name="", start_ns=0)
    worker = LiveRun(options, start, trace, warnings, info, parent=parent)
    if not parent:
        worker.ended.set()
    return worker


def _parents(
    run: LiveRun | None, iteration: LiveIteration | None, inherited: ParentInfo | None
) -> Iterator[tuple[Parent, ParentInfo]]:
    """Yield the live runs around the caller, nearest first: its blocks, then other processes."""
    info = inherited
    while run and not run.forked:
        if not run.ended.is_set():
            yield ChildHandler(run, iteration), run.info
        run, iteration = run.enclosing
    if run:
        info = run.info_for_children
    while info:
        from fullsend_otel._nesting.ipc import RemoteParent

        with suppress(ParentGone):
            for _ in range(1 + _RECONNECTIONS):  # A connection can be lost while both runs live.
                (parent := RemoteParent(info.address)).first_report()
                yield parent, info
        info = info.outer


def _warn_if_out_of_reach(info: ParentInfo) -> None:
    with suppress(OSError, KeyError):
        if info.address and RunDirectory(Path(os.environ["FULLSEND_RUN_DIR"])).is_alive():
            log.warning(f"the outer run is out of reach at {info.address}, so this one runs apart")
