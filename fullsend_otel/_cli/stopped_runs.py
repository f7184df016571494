"""Stores the command of a run that a limit stops, without its secrets, and finds it again."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._log import log
from fullsend_otel._run.environment import NOTIFY_VARIABLE
from fullsend_otel._run.options import Options
from fullsend_otel._sources.launchers import script_without_values, without_values
from fullsend_otel._sources.stream import runtime_of_command
from fullsend_otel._stores.files import default_output_dir
from fullsend_otel._stores.run_directory import (
    DamagedRun,
    RunDirectory,
    StoppedCommand,
    drop_command,
    read_command,
    resumed_by,
    runs_with_commands,
    save_command,
)
from fullsend_otel._stores.run_record import RunRecord
from fullsend_otel._supervision.supervisor import Runner
from fullsend_otel._supervision.work_tree import current_commit

if TYPE_CHECKING:
    from fullsend_otel._reports.loading import LoadedRun

# --------------------------------------------------------------------------------------------------
# Finds a run that can be resumed.

# A resume that ends in one of these ways was cut off, and says nothing of the job.
_CUT_OFF = ("cancelled", "killed", "error")


class StoppedRun(NamedTuple):
    """A run that can be resumed."""

    record: RunRecord
    command: StoppedCommand


def find_stopped(name: str, folder: Path | None) -> tuple[StoppedRun, RunDirectory]:
    """Return the run that `name` gives, or with no name the latest that can be resumed.

    Raises `ConfigError` if it cannot be resumed.
    """
    from fullsend_otel._reports.loading import load, look_up_anywhere, outermost

    if not name:
        runs = filter(None, map(load, runs_with_commands(folder or default_output_dir())))
        for run in sorted(runs, key=lambda run: run.summary.started_at, reverse=True):
            if not run.summary.outer_run_id:
                with suppress(ConfigError):
                    return _stopped(run)
    run = look_up_anywhere(name, folder)
    return _stopped(run if name else outermost(run))


def _stopped(run: LoadedRun) -> tuple[StoppedRun, RunDirectory]:
    record = run.summary
    try:
        if run.directory.is_alive():
            raise DamagedRun("it is still running")
        if later := resumed_by(run.directory):
            raise DamagedRun(f"it has been resumed as {later}")
        if record.outcome != "degraded" and not (record.resumes and record.stop_reason in _CUT_OFF):
            raise DamagedRun(f"no limit stopped it; its outcome is {record.outcome}")
        command = read_command(run.directory)
        os.stat(command.directory)
        if obstacle := _obstacle(command):
            raise DamagedRun(obstacle)
    except OSError as error:
        raise cannot_resume(record, f"{error.filename}: {error.strerror}") from None
    except DamagedRun as error:
        raise cannot_resume(record, str(error)) from None
    return StoppedRun(record, command), RunDirectory(run.directory.path.absolute())


def cannot_resume(record: RunRecord, cause: str) -> ConfigError:
    """Return the error that says why a run cannot be resumed."""
    return ConfigError(f"{record.run_id} cannot be resumed: {cause}")


def _obstacle(command: StoppedCommand) -> str:
    """Return why the command's own words keep it from being resumed, or ""."""
    runtime = runtime_of_command(command.argv)
    if runtime and (words := runtime.forbids_resuming(command.argv, command.session)):
        return f"{runtime.name} cannot go on with a conversation that was started with {words}"
    return ""


# --------------------------------------------------------------------------------------------------
# Stores a run's command without its secrets, and says how to go on.

_HEADROOM = 1.5
_SCRIPT_FLAGS = ("--validate", "--retry-command")


class ResumeAdvice(NamedTuple):
    """How a run that has ended can be resumed, if it can."""

    command: str = ""
    # An amount that is enough to go on.
    usd: float = 0.0
    # What must be set first, or why it cannot be resumed.
    note: str = ""


def command_to_store(
    flags: Sequence[str], argv: Sequence[str], options: Options, resumes: StoppedRun | None
) -> StoppedCommand:
    """Return the command of a run that is about to start, as far as it is known by then."""
    # These may have come from the environment, which is not stored.
    flags = [*flags, f"--work-item-id={options.work_item_id}"]
    flags.append("--hard-cap" if options.limits.hard_cap else "--soft-cap")
    if budgets := options.budgets:
        flags.append(f"--budgets={budgets.path.absolute()}")
    directory = ""
    with suppress(OSError):  # It may have been deleted.
        directory = os.getcwd()
    if resumes:
        known = resumes.command
    else:
        known = StoppedCommand([], [], directory, root_span_id="", base=current_commit())
    store = budgets.store_name if budgets else ""
    return without_secrets(replace(known, flags=flags, argv=list(argv), store=store))


def without_secrets(command: StoppedCommand) -> StoppedCommand:
    """Return the command without its --notify URLs, and without the values of its variables."""
    argv, names = without_values(command.argv)
    notifies = command.notifies
    flags = []
    words = iter(command.flags)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag in ("--notify", *_SCRIPT_FLAGS) and not equals:
            value = next(words, "")
        if flag == "--notify":
            notifies = True
        elif flag in _SCRIPT_FLAGS:
            script, in_script = script_without_values(value)
            flags.append(f"{flag}={script}")
            names += in_script
        else:
            flags.append(word)
    variables = sorted({*command.variables, *names})
    return replace(command, flags=flags, argv=argv, variables=variables, notifies=notifies)


def variables_note(command: StoppedCommand) -> str:
    """Return the advice to set the variables that the stored command lacks, or ""."""
    names = [*command.variables, NOTIFY_VARIABLE] if command.notifies else command.variables
    return f"before you resume, set what is not stored: {', '.join(names)}" if names else ""


def save_for_resume(
    runner: Runner, command: StoppedCommand, *, resumed: bool, took_the_job: bool
) -> ResumeAdvice:
    """Save the command of a run that can be resumed, and return what to tell the user.

    A run that has `resumed` another `took_the_job`, unless it failed before it spent anything.
    """
    run = runner.live_run
    run_dir = run.directory
    if not run_dir:
        return ResumeAdvice()
    was_cut_off = took_the_job and run.state.stop_reason in _CUT_OFF
    if run.state.outcome != "degraded" and not was_cut_off:
        with suppress(OSError):
            drop_command(run_dir)
        return ResumeAdvice()
    command = replace(command, root_span_id=run.start.span_id, session=runner.session)
    try:
        save_command(run_dir, command)
    except OSError as error:
        log.warning(f"this run cannot be resumed, as its command was not saved: {error.strerror}")
        return ResumeAdvice()
    # One that did no work can simply be started again, and an inner run goes on with its outer one.
    if run.start.outer_run_id or not (run.state.iterations or resumed):
        return ResumeAdvice()
    if obstacle := _obstacle(command):
        return ResumeAdvice(note=f"this run cannot be resumed: {obstacle}")
    usd = max(run.limits.dollar_cap or run.usage.spend_usd, run.state.restart_usd * _HEADROOM)
    usd = (math.ceil(round(usd * 100, 6)) or 100) / 100
    name = run_dir.name if run_dir.parent == default_output_dir().absolute() else str(run_dir)
    advice = f"fullsend-otel resume {shlex.quote(name)} --usd {usd:.2f}"
    return ResumeAdvice(advice, usd, variables_note(command))
