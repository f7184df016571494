"""Saves what `resume` needs to go on with a stopped run, finds it, and hands it to the new run."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.state import Resumed
from fullsend_otel._log import log
from fullsend_otel._run.environment import NOTIFY_VARIABLE
from fullsend_otel._run.live import LiveRun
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
    set_resumed_by,
)
from fullsend_otel._stores.run_record import RunRecord
from fullsend_otel._supervision.supervisor import Agent, Runner
from fullsend_otel._supervision.work_tree import current_commit

if TYPE_CHECKING:
    from fullsend_otel._budgets.database import Database
    from fullsend_otel._reports.loading import LoadedRun

# --------------------------------------------------------------------------------------------------
# Finds a run that can be resumed.

# A resume that ends in one of these ways was cut off, and says nothing of the job.
_CUT_OFF = ("cancelled", "killed", "error")


class Stopped(NamedTuple):
    """A run that can be resumed."""

    record: RunRecord
    command: StoppedCommand


def find_stopped(name: str, folder: Path | None) -> tuple[Stopped, RunDirectory]:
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


def _stopped(run: LoadedRun) -> tuple[Stopped, RunDirectory]:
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
    return Stopped(record, command), RunDirectory(run.directory.path.absolute())


def cannot_resume(record: RunRecord, cause: str) -> ConfigError:
    """Return the error that says why a run cannot be resumed."""
    return ConfigError(f"{record.run_id} cannot be resumed: {cause}")


def _obstacle(command: StoppedCommand) -> str:
    """Return why the command's own words keep it from being resumed, or ""."""
    runtime = runtime_of_command(command.argv)
    if runtime and (words := runtime.forbids_resuming(command.argv, command.session)):
        return f"{runtime.name} cannot go on with a conversation that was started with {words}"
    return ""


def enter(directory: str) -> None:
    """Change to a job's directory as a shell does, since some agents go by PWD."""
    try:
        os.chdir(directory)
    except OSError as error:
        raise ConfigError(f"cannot change to {directory}: {error.strerror}") from None
    os.environ["PWD"] = directory


# --------------------------------------------------------------------------------------------------
# Makes a new run the one that goes on from a stopped one.

_PROMPT = "The budget has been raised, so you may use tools again. Go on from where you stopped."


@dataclass
class Resumption:
    """What `resume` gives to `run`, beside the flags."""

    stopped: Stopped
    # The stopped run's directory, if it is on this machine.
    run_dir: Path | None = None
    # The budget store, if a pack lets other machines resume the same run.
    database: Database | None = None
    # Where the job worked, if it has come in a pack.
    former_directory: str = ""
    _new_run: LiveRun | None = None

    def apply(self, options: Options, agent: Agent) -> None:
        """Make the new run go on from the stopped one, in the same conversation."""
        record, command = self.stopped
        self.check_store(options.budgets.store_name if options.budgets else "")
        options.resumes = Resumed(
            run_id=record.run_id,
            trace_id=record.trace_id,
            span_id=command.root_span_id,
            job_spend_usd=record.job_spend_usd,
            job_spend_is_floor=record.job_spend_is_floor or record.cost_source == "unknown",
        )
        agent.session = command.session
        agent.resume_prompt = f"\n{_PROMPT}\n"
        if self.former_directory:
            agent.resume_prompt += (
                f"Your work in {self.former_directory} has been copied to a new checkout, and is "
                f"now in {command.directory}. Files that git ignores were not copied.\n"
            )
        if not command.session and (runtime := runtime_of_command(agent.argv)):
            log.warning(f"no conversation of {runtime.name}'s is known, so it starts a new one")

    def check_store(self, name: str) -> None:
        """Raise `ConfigError` if the budgets are in another store than the stopped run's were."""
        store = self.stopped.command.store
        if name and store not in ("", name):
            raise ConfigError(
                f"the run was under the budget store {store}; set FULLSEND_OTEL_STORE to it"
            )

    def check_claim(self) -> None:
        """Raise `ConfigError` if another run has resumed the stopped one."""
        later = resumed_by(RunDirectory(self.run_dir)) if self.run_dir else ""
        if later := later or self._claim_in_store(""):
            raise cannot_resume(self.stopped.record, f"it has been resumed as {later}")

    def begin(self, command: StoppedCommand, run: LiveRun) -> None:
        """Hand the job to the new run before it spends, so that it can be resumed if it is killed.

        Raises `ConfigError` if that fails.
        """
        self._new_run = run
        run_id = run.start.run_id
        if (later := self._claim_in_store(run_id)) not in ("", run_id):
            raise cannot_resume(self.stopped.record, f"it has been resumed as {later}")
        try:
            if run.directory:
                save_command(run.directory, replace(command, root_span_id=run.start.span_id))
            if self.run_dir:
                set_resumed_by(self.run_dir, run_id)
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}"
            raise cannot_resume(self.stopped.record, cause) from None

    @property
    def counts(self) -> bool:
        """Whether the new run has taken the job over. One that failed before it spent has not."""
        if not self._new_run:
            return False
        result = self._new_run.result
        if result.stop_reason == "cancelled" and result.cost_source == "unknown":
            return True  # It may have spent.
        return bool(result.spend_usd or result.unconfirmed_usd or result.outcome != "failed")

    def end(self) -> None:
        """Give the job back to the stopped run, for another try, unless the new run counts."""
        run = self._new_run
        if not run or self.counts:
            return
        try:
            if run.directory:
                drop_command(run.directory)
            if self.run_dir:
                set_resumed_by(self.run_dir, "")
            if database := self.database:
                from fullsend_otel._budgets.shared import release_resume

                with _using_the_store():
                    release_resume(database, self.stopped.record.run_id, run.start.run_id)
        except (OSError, ConfigError) as error:
            log.warning(f"{self.stopped.record.run_id} still counts as resumed: {error}")

    def _claim_in_store(self, run_id: str) -> str:
        if not self.database or (self.database.is_a_new_file and not run_id):
            return ""
        from fullsend_otel._budgets.shared import claim_resume

        with _using_the_store():
            return claim_resume(self.database, self.stopped.record.run_id, run_id)


@contextmanager
def _using_the_store() -> Iterator[None]:
    from fullsend_otel._budgets.database import StoreError

    try:
        yield
    except StoreError as error:
        raise ConfigError(f"the store must tell whether it has been resumed: {error}") from None


# --------------------------------------------------------------------------------------------------
# Stores a run's command without its secrets, and says how to go on.

_HEADROOM = 1.5
_SCRIPT_FLAGS = ("--validate", "--retry-command")


class WayOn(NamedTuple):
    """How a run that has ended can be resumed, if it can."""

    command: str = ""
    # An amount that is enough to go on.
    usd: float = 0.0
    # What must be set first, or why it cannot be resumed.
    note: str = ""


def command_to_store(
    flags: Sequence[str], argv: Sequence[str], options: Options, resumption: Resumption | None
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
    if resumption:
        known = resumption.stopped.command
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


def leave_resumable(runner: Runner, command: StoppedCommand, resumed: Resumption | None) -> WayOn:
    """Save the command of a run that can be resumed, and return what to tell the user."""
    run = runner.live_run
    run_dir = run.directory
    if not run_dir:
        return WayOn()
    was_cut_off = resumed and resumed.counts and run.state.stop_reason in _CUT_OFF
    if run.state.outcome != "degraded" and not was_cut_off:
        with suppress(OSError):
            drop_command(run_dir)
        return WayOn()
    command = replace(command, root_span_id=run.start.span_id, session=runner.session)
    try:
        save_command(run_dir, command)
    except OSError as error:
        log.warning(f"this run cannot be resumed, as its command was not saved: {error.strerror}")
        return WayOn()
    # One that did no work can simply be started again, and an inner run goes on with its outer one.
    if run.start.outer_run_id or not (run.state.iterations or resumed):
        return WayOn()
    if obstacle := _obstacle(command):
        return WayOn(note=f"this run cannot be resumed: {obstacle}")
    usd = max(run.limits.dollar_cap or run.usage.spend_usd, run.state.restart_usd * _HEADROOM)
    usd = (math.ceil(round(usd * 100, 6)) or 100) / 100
    name = run_dir.name if run_dir.parent == default_output_dir().absolute() else str(run_dir)
    advice = f"fullsend-otel resume {shlex.quote(name)} --usd {usd:.2f}"
    return WayOn(advice, usd, variables_note(command))
