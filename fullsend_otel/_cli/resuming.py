"""Hands the job of a stopped run to the new run that resumes it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from fullsend_otel._cli.stopped_runs import StoppedRun, cannot_resume
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.state import Resumed
from fullsend_otel._log import log
from fullsend_otel._run.live import LiveRun
from fullsend_otel._run.options import Options
from fullsend_otel._sources.stream import runtime_of_command
from fullsend_otel._stores.run_directory import (
    RunDirectory,
    StoppedCommand,
    drop_command,
    resumed_by,
    save_command,
    set_resumed_by,
)
from fullsend_otel._supervision.supervisor import Agent

if TYPE_CHECKING:
    from fullsend_otel._budgets.database import Database


_PROMPT = "The budget has been raised, so you may use tools again. Go on from where you stopped."


class Resumption(msgspec.Struct):
    """What `resume` gives to `run`, beside the flags."""

    stopped: StoppedRun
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
        """Whether the new run has taken the job over, and did not fail before it spent."""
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
                from fullsend_otel._budgets.orders import release_resume

                with _using_the_store():
                    release_resume(database, self.stopped.record.run_id, run.start.run_id)
        except (OSError, ConfigError) as error:
            log.warning(f"{self.stopped.record.run_id} still counts as resumed: {error}")

    def _claim_in_store(self, run_id: str) -> str:
        if not self.database or (self.database.is_a_new_file and not run_id):
            return ""
        from fullsend_otel._budgets.orders import claim_resume

        with _using_the_store():
            return claim_resume(self.database, self.stopped.record.run_id, run_id)


@contextmanager
def _using_the_store() -> Iterator[None]:
    from fullsend_otel._budgets.database import StoreError

    try:
        yield
    except StoreError as error:
        raise ConfigError(f"the store must tell whether it has been resumed: {error}") from None


def enter(directory: str) -> None:
    """Change to a job's directory as a shell does, since some agents go by PWD."""
    try:
        os.chdir(directory)
    except OSError as error:
        raise ConfigError(f"cannot change to {directory}: {error.strerror}") from None
    os.environ["PWD"] = directory
