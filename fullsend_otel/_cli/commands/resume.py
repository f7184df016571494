"""`fullsend-otel resume`: starts a stopped run's saved command again, with a new cap."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

import click

from fullsend_otel._cli import flags
from fullsend_otel._cli.commands import run as run_command
from fullsend_otel._cli.messages import log_to, refusing_bad_configuration, require_a_person
from fullsend_otel._cli.resuming import Resumption
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.state import Resumed
from fullsend_otel._reports.loading import LoadedRun, look_up_anywhere, outermost
from fullsend_otel._stores.run_directory import (
    DamagedRun,
    StoppedCommand,
    claim_command,
    read_command,
    resumed_by,
    settle_claim,
)


@click.command("resume")
@click.argument("run", default="")
@click.option("--usd", type=flags.POSITIVE, required=True, help="How many more dollars it gets.")
@click.option("--max-plan-percent", type=flags.PERCENT, help="A new limit on the use of the plan.")
@flags.look_in
def command(run: str, usd: float, max_plan_percent: float | None, output_dir: Path | None) -> None:
    """Go on with a run that a limit stopped, by default the latest.

    It has the same command, flags and directory, and a known agent has the same conversation.
    RUN is as for show. The exit status is as for run.

    \b
    Example:
      fullsend-otel resume --usd 2
    """
    log_to()
    with refusing_bad_configuration():
        require_a_person("resume")
        stopped = look_up_anywhere(run, output_dir)
        if not run:
            stopped = outermost(stopped)
        earlier = stopped.summary
        run_dir = stopped.directory.path.absolute()
        stored = _claim(stopped)
    resumed = Resumed(
        run_id=earlier.run_id,
        trace_id=earlier.trace_id,
        span_id=stored.root_span_id,
        job_spend_usd=earlier.job_spend_usd,
        job_spend_is_floor=earlier.job_spend_is_floor or earlier.cost_source == "unknown",
    )
    if max_plan_percent is not None:
        stored.flags.append(f"--max-plan-percent={max_plan_percent!r}")
    arguments = [*stored.flags, f"--max-cost-usd={usd!r}", "--", *stored.argv]
    resumption = Resumption(of=resumed, session=stored.session, store=stored.store)
    try:
        with run_command.command.make_context("run", arguments, obj=resumption) as ctx:
            run_command.command.invoke(ctx)
    finally:
        # If the new run failed before it spent, as for want of a key, `resume` may be tried again.
        new = resumption.result
        resumed_as = ""
        if new and (new.spend_usd or new.outcome != "failed"):
            resumed_as = new.run_id
        with suppress(OSError):
            settle_claim(run_dir, resumed_as)


def _claim(run: LoadedRun) -> StoppedCommand:
    """Claim the right to resume `run`, change to its working directory, and return its command.

    Raises `ConfigError` if it cannot be resumed, or has been already.
    """
    summary = run.summary
    run_dir = run.directory.path.absolute()
    try:
        if run.directory.is_alive():
            raise DamagedRun("it is still running")
        if summary.outcome != "degraded":
            raise DamagedRun(f"no limit stopped it; its outcome is {summary.outcome}")
        stored = read_command(run.directory)
        later = resumed_by(run.directory)
        os.chdir(stored.directory)
        claim_command(run_dir)
    except FileExistsError:
        cause = f"it has been resumed as {later}" if later else "it has been resumed"
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}"
    except DamagedRun as error:
        cause = str(error)
    else:
        return stored
    raise ConfigError(f"{summary.run_id} cannot be resumed: {cause}")
