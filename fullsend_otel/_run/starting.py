"""Starts a run: finds what is above it, and gives it its observers."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opentelemetry.trace import NoOpTracerProvider

from fullsend_otel._config import ci
from fullsend_otel._core.errors import ProxyError
from fullsend_otel._core.limits import Limits
from fullsend_otel._core.state import RunStart
from fullsend_otel._log import Warnings, log
from fullsend_otel._run.agent_note import AgentNote
from fullsend_otel._run.booking import Bookkeeper
from fullsend_otel._run.children import Children, inherited_terms
from fullsend_otel._run.inbox import Inbox
from fullsend_otel._run.inner_run import InnerRun
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.nesting import Nesting
from fullsend_otel._run.notifier import Notifier
from fullsend_otel._run.options import Options, storable
from fullsend_otel._run.parent import Parent, ParentGone, Terms
from fullsend_otel._run.ticker import Ticker, live_runs
from fullsend_otel._stores.run_directory import RunDirectory, run_id_for
from fullsend_otel._telemetry import tracing
from fullsend_otel._telemetry.spans import new_id

if TYPE_CHECKING:
    from fullsend_otel._proxy.server import Proxy

_RECONNECTIONS = 3


def _listen_for_workers() -> None:
    for run in live_runs():
        if not run.forked:
            run.observer(Children).listen()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_listen_for_workers)


class Admission:
    """Making one is the slow part of starting a run, so async code does it in a thread."""

    def __init__(self, options: Options) -> None:
        self.run_id = run_id_for(options.name, new_id(6))
        self.enclosing = run, iteration = tracing.current_run()
        inherited = inherited_terms()
        self.parents = _parents(run, iteration, inherited)
        self.parent = next(self.parents, None)
        # Of a run that has ended, its budgets still apply.
        nearest = run.terms if run else inherited or Terms("")
        self.terms = self.parent[1] if self.parent else Terms("", store=nearest.store)
        if not (run or self.parent):
            _warn_if_out_of_reach(nearest)

        self.reservation = reservation = options.budgets
        if reservation and nearest.store and not os.environ.get("FULLSEND_OTEL_STORE"):
            reservation.use_store(nearest.store)
        if reservation and self.terms.booking:
            # The outer run books this one's spend with its own, out of its own reservation.
            self.reservation = reservation.beyond(self.terms.booking)
        elif nearest.booking and not (reservation or self.terms.booking):
            from fullsend_otel._budgets.reservation import Reservation

            self.reservation = Reservation.inherited(nearest.booking)
        if self.reservation:
            self.reservation.reserve(self.run_id, options.limits.max_cost_usd)

    def give_up(self) -> None:
        """The run will not start after all."""
        if self.reservation:
            self.reservation.withdraw()


def start_run(options: Options, admission: Admission) -> LiveRun:
    """Makes the run's span the caller's current one."""
    try:
        proxy = _open_proxy(options)
    except BaseException:
        admission.give_up()
        raise
    warnings, start_ns = Warnings(), time.time_ns()
    trace = tracing.Tracing(options.tracer_provider, start_ns, warnings)
    terms, reservation = admission.terms, admission.reservation
    enclosing = admission.enclosing[0]
    if enclosing and not options.prices.has_own:
        options.prices = enclosing.options.prices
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
        outer_run_id=terms.run_id,
        proxy=bool(proxy),
        resumes=options.resumes,
        host=ci.host(),
        job_url=ci.job_url(),
    )
    run = LiveRun(options, start, trace, warnings)
    booking = reservation.booking_for_children(terms.booking) if reservation else terms.booking
    run.terms = Terms(
        start.run_id,
        booking,
        terms.store,
        proxied=start.proxy or terms.proxied,
        has_hard_limit=options.has_hard_limit or terms.has_hard_limit,
        outer=terms if admission.parent else None,
    )
    run.enclosing = admission.enclosing
    if reservation:
        run.observers.append(Bookkeeper(run, reservation))
    if parent := admission.parent:  # It holds what it allows, so it comes after those that refuse.
        prints = options.prints and not enclosing
        run.observers.append(Nesting(run, parent, admission.parents, prints=prints))
    if options.notify:
        run.observers.append(Notifier(options.notify, options.name, options.work_item_id))
    if run.recorder.path:
        run.observer(Inbox)
        if options.wrap_up:
            run.observer(AgentNote)
    run.observer(Ticker)
    with run.lock:
        run.publish()
    trace.enter_run(run)
    if proxy:
        from fullsend_otel._run.wire import Wire

        run.observers.append(Wire(run, proxy))
    return run


def _open_proxy(options: Options) -> Proxy | None:
    """The run's proxy, if it is to have one. Raises `ProxyError` if one that it needs fails."""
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
    """They can be pickled, and hold no secret."""
    nothing: dict[str, Any] = dict.fromkeys(
        ("output_dir", "proxy", "budgets", "steps", "tracer_provider", "meter_provider")
    )
    return dataclasses.replace(run.options, limits=Limits(), notify=[], **nothing)


def start_worker(options: Options, terms: Terms) -> LiveRun:
    """What stands for a run in one of its worker processes. It has no files and no spans."""
    trace = tracing.Tracing(NoOpTracerProvider(), 0, warnings := Warnings())
    worker = LiveRun(options, RunStart(terms.run_id, "", 0), trace, warnings)
    worker.terms = terms
    parents = _parents(None, None, terms)
    if parent := next(parents, None):
        worker.observers.append(Nesting(worker, parent, parents, is_worker=True))
    else:
        worker.ended.set()
    return worker


def terms_for_children(run: LiveRun) -> Terms:
    """With the address at which the run listens, if it does."""
    return next((each.terms for each in run.observers if isinstance(each, Children)), run.terms)


def _parents(
    run: LiveRun | None, iteration: LiveIteration | None, inherited: Terms | None
) -> Iterator[tuple[Parent, Terms]]:
    """The live runs around the caller, nearest first: its blocks, then those that started it."""
    terms = inherited
    while run and not run.forked:
        if not run.ended.is_set():
            yield InnerRun(run, iteration), run.terms
        run, iteration = run.enclosing
    if run:
        terms = terms_for_children(run)
    while terms:
        from fullsend_otel._run.remote import RemoteParent

        with suppress(ParentGone):
            for _ in range(1 + _RECONNECTIONS):  # A connection can be lost while both runs live.
                (parent := RemoteParent(terms.address)).first_report()
                yield parent, terms
        terms = terms.outer


def _warn_if_out_of_reach(terms: Terms) -> None:
    with suppress(OSError, KeyError):
        if terms.address and RunDirectory(Path(os.environ["FULLSEND_RUN_DIR"])).is_alive():
            log.warning(f"the outer run is out of reach at {terms.address}, so this one runs apart")
