"""The one place that says which variables a child process gets."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from decimal import Decimal

from fullsend_otel._nesting.ipc import PARENT_VARIABLE
from fullsend_otel._run.live import LiveRun
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._sources.base import BehindProxy, Launch
from fullsend_otel._sources.claude_launch import launch_script
from fullsend_otel._sources.stream import runtime_of_command

# The store's URL holds a password, and the run books all that its children spend.
_SHARED_BUDGETS = ("FULLSEND_OTEL_STORE", "FULLSEND_OTEL_BUDGETS")
PACK_KEY = "FULLSEND_OTEL_PACK_KEY"
NOTIFY_VARIABLE = "FULLSEND_OTEL_NOTIFY"
_HIDDEN = (*_SHARED_BUDGETS, PACK_KEY)
_SECRETS = (*_HIDDEN, NOTIFY_VARIABLE)
_OF_AN_OUTER_RUN = ("FULLSEND_RUN_DIR", "FULLSEND_REMAINING_USD", PARENT_VARIABLE)


def child_environment(
    run: LiveRun | None = None,
    iteration: LiveIteration | None = None,
    *,
    proxied: bool = True,
    argv: Sequence[str] = (),
) -> dict[str, str]:
    """Make the whole environment of a program that the command starts."""
    env = dict(os.environ)
    if run:
        env |= run_variables(run, iteration, proxied=proxied, argv=argv)
    for name in (*_SECRETS, *(name for name in _OF_AN_OUTER_RUN if not env.get(name))):
        env.pop(name, None)
    return env


def run_variables(
    run: LiveRun,
    iteration: LiveIteration | None,
    *,
    proxied: bool = True,
    argv: Sequence[str] = (),
) -> dict[str, str]:
    """Return the variables to lay over a child's environment. Those to hide are made empty."""
    if not (run.start.proxy or run.info.proxied):  # The child's requests will pass no gate.
        run.expect_ungated_spend(waits=True)
    env = {name: "" for name in (*_HIDDEN, *_OF_AN_OUTER_RUN) if name in os.environ}
    span_id = iteration.state.span_id if iteration else run.start.span_id
    env["TRACEPARENT"] = run.tracing.traceparent(span_id)
    if run.directory:
        env["FULLSEND_RUN_DIR"] = str(run.directory)
    if iteration:
        env["FULLSEND_ITERATION"] = str(iteration.state.number)
    if iteration and (remaining := run.remaining_usd()) is not None:
        env["FULLSEND_REMAINING_USD"] = f"{Decimal(f'{remaining:.12g}'):f}"
    is_known_agent = bool(runtime_of_command(argv))
    return env | (_addresses(run, is_known_agent) if proxied else run.listen_for_children())


def agent_launch(run: LiveRun, argv: Sequence[str] = ()) -> Launch:
    """Return what else an agent needs to use the proxy of this run, or of one around it."""
    owner: LiveRun | None = run
    while owner and (not owner.proxy or owner.ended.is_set()):
        owner = owner.enclosing[0]
    if not owner or run.forked:
        return Launch(argv, {})
    proxy, remaining, used = owner.proxy, run.remaining(), run.usage
    assert proxy
    runtime = runtime_of_command(argv)
    behind = BehindProxy(
        proxy.variables(for_known_agent=bool(runtime)),
        proxy.folder,
        usd=remaining.usd + used.spend_usd,
        tokens=remaining.tokens + used.tokens.total,
        price_of=run.options.prices.find,
        wraps_up=run.options.wrap_up and bool(run.directory),
        shows_status=run.is_attended and bool(remaining.spend_limit or run.limits.dollar_cap),
        limits_plan=remaining.plan_percent < math.inf,
    )
    return runtime.behind_proxy(argv, behind) if runtime else launch_script(argv, behind)


def _addresses(run: LiveRun | None, for_known_agent: bool) -> dict[str, str]:
    """Return the variables that lead to the nearest live run, and to the nearest proxy."""
    if run is None:
        return {}
    env = _addresses(run.enclosing[0], for_known_agent)
    if not run.ended.is_set():
        env |= run.proxy.variables(for_known_agent) if run.proxy else {}
        env |= run.listen_for_children()
    return env
