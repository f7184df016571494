"""Saves what `resume` needs to go on with a stopped run, and hands it to the new run."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.state import Resumed
from fullsend_otel._log import log
from fullsend_otel._run.options import Options
from fullsend_otel._run.result import RunResult
from fullsend_otel._sources.stream import runtime_of_command
from fullsend_otel._stores.files import default_output_dir
from fullsend_otel._stores.run_directory import StoppedCommand, save_command
from fullsend_otel._supervision.supervisor import Agent, Runner

_HEADROOM = 1.5


@dataclass
class Resumption:
    """What `resume` gives to `run`, beside the flags."""

    of: Resumed
    session: str
    store: str
    # Of the new run, once it has ended.
    result: RunResult | None = None

    def apply(self, options: Options, agent: Agent) -> None:
        """Make the new run go on from the stopped one, in the same conversation.

        Raises `ConfigError` if its shared budgets are in another store than the stopped run's.
        """
        if options.budgets and self.store not in ("", options.budgets.store_name):
            raise ConfigError(
                f"the run was under the budget store {self.store}; set FULLSEND_OTEL_STORE to it"
            )
        options.resumes = self.of
        agent.session = self.session
        if not self.session and (runtime := runtime_of_command(agent.argv)):
            log.warning(f"no conversation of {runtime.name}'s is known, so it starts a new one")


def leave_resumable(runner: Runner, flags: Sequence[str], argv: Sequence[str]) -> str:
    """Save the command of a run that a limit stopped, so that it can be resumed.

    Returns the `resume` command to suggest to the user, or "" if there is none.
    """
    run = runner.live_run
    options = run.options
    run_dir = run.directory
    if run.state.outcome != "degraded" or not run_dir:
        return ""
    # These may have come from the environment, which is not stored.
    flags = [*flags, f"--work-item-id={options.work_item_id}", f"--output-dir={run_dir.parent}"]
    flags.append("--hard-cap" if options.limits.hard_cap else "--soft-cap")
    if budgets := options.budgets:
        flags.append(f"--budgets={budgets.path.absolute()}")
    session = runner.session
    store = budgets.store_name if budgets else ""
    try:
        command = StoppedCommand(
            flags=flags,
            argv=list(argv),
            directory=os.getcwd(),
            root_span_id=run.start.span_id,
            session=session,
            store=store,
        )
        save_command(run_dir, command)
    except OSError as error:
        log.warning(f"this run cannot be resumed, as its command was not saved: {error.strerror}")
        return ""
    # One that did no work can simply be started again, and an inner run goes on with its outer one.
    if run.start.outer_run_id or not (run.state.iterations or options.resumes):
        return ""
    usd = max(run.limits.dollar_cap or run.usage.spend_usd, run.state.restart_usd * _HEADROOM)
    name = run_dir.name if run_dir.parent == default_output_dir().absolute() else str(run_dir)
    cents = math.ceil(round(usd * 100, 6)) or 100
    return f"fullsend-otel resume {shlex.quote(name)} --usd {cents / 100:.2f}"
