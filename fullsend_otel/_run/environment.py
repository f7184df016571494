"""The one place that says which variables a child process gets."""

from __future__ import annotations

import os
from collections.abc import Sequence
from decimal import Decimal

from fullsend_otel._run.children import PARENT_VARIABLE, Children
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._sources.base import BehindProxy, Launch
from fullsend_otel._sources.claude_launch import launch_script
from fullsend_otel._sources.stream import runtime_of_command

# The store's URL holds a password, and the run books all that its children spend.
_SHARED_BUDGETS = ("FULLSEND_OTEL_STORE", "FULLSEND_OTEL_BUDGETS")
_SECRETS = (*_SHARED_BUDGETS, "FULLSEND_OTEL_NOTIFY")
_OF_AN_OUTER_RUN = ("FULLSEND_RUN_DIR", "FULLSEND_REMAINING_USD", PARENT_VARIABLE)


def child_environment(
    run: LiveRun | None = None, iteration: LiveIteration | None = None, *, proxied: bool = True
) -> dict[str, str]:
    """For a program that the command starts."""
    env = dict(os.environ) | (run_variables(run, iteration, proxied=proxied) if run else {})
    for name in (*_SECRETS, *(name for name in _OF_AN_OUTER_RUN if not env.get(name))):
        env.pop(name, None)
    return env


def run_variables(
    run: LiveRun, iteration: LiveIteration | None, *, proxied: bool = True
) -> dict[str, str]:
    """What to lay over the environment. A variable that a child must not inherit is made empty."""
    env = {name: "" for name in (*_SHARED_BUDGETS, *_OF_AN_OUTER_RUN) if name in os.environ}
    span_id = iteration.state.span_id if iteration else run.start.span_id
    env["TRACEPARENT"] = run.tracing.traceparent(span_id)
    if run.recorder.path:
        env["FULLSEND_RUN_DIR"] = str(run.recorder.path)
    if iteration:
        env["FULLSEND_ITERATION"] = str(iteration.state.number)
    if iteration and (remaining := run.remaining_usd()) is not None:
        env["FULLSEND_REMAINING_USD"] = f"{Decimal(f'{remaining:.12g}'):f}"
    if not run.forked:
        run.observer(Children)
    return env | (_of_observers(run) if proxied else run.observer(Children).environment())


def agent_launch(run: LiveRun, argv: Sequence[str] = ()) -> Launch:
    """What the program needs beside those variables, if this run or one around it has a proxy."""
    owner: LiveRun | None = run
    while owner and (not owner.start.proxy or owner.ended.is_set()):
        owner = owner.enclosing[0]
    if not owner or run.forked:
        return Launch(argv, {})
    from fullsend_otel._run.wire import Wire

    proxy, room, used = owner.observer(Wire).proxy, run.room(), run.usage
    assert proxy
    behind = BehindProxy(
        proxy.env,
        proxy.folder,
        usd=room.usd + used.spend_usd,
        tokens=room.tokens + used.tokens.total,
        price_of=run.options.prices.find,
        wraps_up=run.options.wrap_up and bool(run.recorder.path),
    )
    runtime = runtime_of_command(argv)
    return runtime.behind_proxy(argv, behind) if runtime else launch_script(argv, behind)


def _of_observers(run: LiveRun | None) -> dict[str, str]:
    """A proxy of a run further out is the child's too."""
    env = _of_observers(run.enclosing[0]) if run else {}
    for observer in run.observers if run and not run.ended.is_set() else ():
        env |= observer.environment()
    return env
