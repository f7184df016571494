"""Tells the user when an agent is set up so that money would be spent unseen or for nothing."""

from __future__ import annotations

from collections.abc import Sequence

from fullsend_otel._core.stop import Stop
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._sources.base import Runtime
from fullsend_otel._sources.launchers import launched
from fullsend_otel._sources.stream import background_mode, hiding_usage

FEEDBACK_FILE = "FULLSEND_FEEDBACK_FILE"


def warn_if_usage_is_hidden(run: LiveRun, argv: Sequence[str]) -> None:
    """Warn if a known agent will not print its usage, and no proxy is there to count it."""
    already_warned = run.options.proxy_fault or background_mode(argv)
    if not (run.start.proxy or already_warned) and (runtime := hiding_usage(argv)):
        run.warnings.once(
            f"{runtime.name} will not print its usage, so its spend cannot be counted; "
            f"{_how_to_show(run, runtime)}"
        )


def stop_if_usage_was_hidden(run: LiveRun, iteration: LiveIteration, argv: Sequence[str]) -> None:
    """Stop the run if a cap could not count an iteration, as the agent printed no usage.

    Under a hard cap or a shared budget, each retry would get the whole remainder again.
    """
    state = iteration.state
    limit = run.counts_estimates
    runtime = hiding_usage(argv)
    seen = state.usage.spend_usd or state.usage.tokens.total or iteration.tally.metered_by
    # An agent that fails before its first request has not gone round the proxy.
    if limit and runtime and not seen and not (run.start.proxy and state.exit_code):
        cause = f"{runtime.name} did not print its usage"
        detail = f"the cap cannot count iteration {state.number}: {cause}"
        run.stop(Stop(limit, detail, f"{_how_to_show(run, runtime)}, then run again"))


def warn_of_denied_tools(run: LiveRun, iteration: LiveIteration, failed_validation: bool) -> None:
    """Warn if the agent was denied tools, or failed its validation while it could not write."""
    if not (runtime := iteration.runtime):
        return
    advice = f"to permit that, run it with {runtime.permission_flags}"
    if runtime.denied:
        tools = ", ".join(sorted(runtime.denied)[:5])
        run.warnings.once(f"{runtime.name} was denied its tools ({tools}); {advice}", kind="denied")
    elif runtime.read_only and failed_validation:
        run.warnings.once(f"{runtime.name} may not write any file; {advice}", kind="denied")


def warn_of_lost_feedback(run: LiveRun, argv: Sequence[str]) -> None:
    """Warn that the agent left its feedback unread, unless its command names the feedback file."""
    if any(FEEDBACK_FILE in word for word in argv):
        return
    advice = f'have it read stdin, or put "$(cat "${FEEDBACK_FILE}")" in the prompt of a script'
    if launched(argv)[0] == "codex":
        advice = "`codex exec resume` reads stdin only if its prompt is -"
    run.warnings.once(f"the agent did not read the feedback on its stdin; {advice}")


def _how_to_show(run: LiveRun, runtime: type[Runtime]) -> str:
    """Return advice on how to have this agent's usage counted."""
    other = "name its host with --proxy-host" if run.start.proxy else "give fullsend-otel --proxy"
    return f"run {runtime.name} with {runtime.output_flags}, or {other}"
