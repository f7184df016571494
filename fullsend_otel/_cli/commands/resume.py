"""`fullsend-otel resume`: starts a stopped run's saved command again, with a new cap."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path

import click
from msgspec.structs import replace

from fullsend_otel._cli import flags
from fullsend_otel._cli.commands import run as run_command
from fullsend_otel._cli.messages import log_to, refusing_bad_configuration, require_a_person
from fullsend_otel._cli.resuming import Resumption, enter
from fullsend_otel._cli.stopped_runs import StoppedRun, cannot_resume, find_stopped
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._log import log
from fullsend_otel._run.environment import NOTIFY_VARIABLE, PACK_KEY
from fullsend_otel._sources.launchers import flag_value, with_values
from fullsend_otel._stores.files import default_output_dir
from fullsend_otel._stores.run_directory import Marker, lock_for_resuming

_SQLITE = "sqlite:///"


@click.command("resume")
@click.argument("run", default="")
@click.option("--usd", type=flags.POSITIVE, required=True, help="How many more dollars it gets.")
@click.option("--max-plan-percent", type=flags.PERCENT, help="A new limit on the use of the plan.")
@click.option(
    "--from",
    "pack",
    metavar="FILE",
    type=flags.PATH,
    help=f"Go on from this pack, in the current checkout. Its key is in {PACK_KEY}.",
)
@click.option(
    "--output-dir",
    type=flags.PATH,
    help="Where to look for runs, and where the new one goes.  [env: FULLSEND_OTEL_DIR]",
)
def command(
    run: str, usd: float, max_plan_percent: float | None, pack: Path | None, output_dir: Path | None
) -> None:
    """Go on with a run that a limit stopped, by default the latest that can be resumed.

    It has the same command, flags and directory, and a known agent has the same conversation.
    RUN is as for show. The exit status is as for run.

    \b
    Example:
      fullsend-otel resume --usd 2
    """
    log_to()
    folder = (output_dir or default_output_dir()).expanduser().absolute()
    with ExitStack() as stack:
        with refusing_bad_configuration():
            require_a_person("resume")
            if pack and run:
                raise ConfigError("a pack holds one run, so give RUN or --from, and not both")
            if pack:
                resumption = _from_pack(pack, folder, stack)
            else:
                resumption = _from_this_machine(run, folder, stack)
                folder = resumption.run_dir.parent if resumption.run_dir else folder
        stack.callback(resumption.end)
        record, stored = resumption.stopped
        log.info(f"resuming {record.run_id} in {stored.directory}")
        argv = with_values(stored.argv, {name: os.environ[name] for name in stored.variables})
        own = [*stored.flags, f"--max-cost-usd={usd!r}", f"--output-dir={folder}"]
        if max_plan_percent is not None:
            own.append(f"--max-plan-percent={max_plan_percent!r}")
        with run_command.command.make_context("run", [*own, "--", *argv], obj=resumption) as ctx:
            run_command.command.invoke(ctx)


def _from_this_machine(name: str, folder: Path, stack: ExitStack) -> Resumption:
    """Return the resumption of a run that is here, and change to the run's working directory."""
    stopped, directory = find_stopped(name, folder)
    resumption = Resumption(stopped, run_dir=directory.path)
    _check_variables(stopped)
    enter(stopped.command.directory)
    if directory.has(Marker.PACKED):
        _connect(resumption)
    _claim(resumption, stack)
    return resumption


def _from_pack(path: Path, folder: Path, stack: ExitStack) -> Resumption:
    """Return the resumption of a pack, which is unpacked only once all checks have passed."""
    from fullsend_otel._cli import packs

    unpacker = packs.Unpacker(packs.read_pack(path, packs.take_secret(for_a_new_pack=False)))
    stopped = _under_budgets_here(unpacker.stopped)
    resumption = Resumption(stopped, former_directory=unpacker.former_directory)
    if (folder / stopped.record.run_id).is_dir():
        resumption.run_dir = folder / stopped.record.run_id
    _check_variables(stopped)
    _connect(resumption)
    _claim(resumption, stack)
    unpacker.check(stopped.command.flags)
    unpacker.unpack()
    return resumption


def _check_variables(stopped: StoppedRun) -> None:
    """Raise `ConfigError` unless the variables that the stored command lacks are set."""
    record, stored = stopped
    if missing := [name for name in stored.variables if name not in os.environ]:
        cause = f"its command needs variables whose values are not stored; set {', '.join(missing)}"
        raise cannot_resume(record, cause)
    if stored.notifies and not os.environ.get(NOTIFY_VARIABLE):
        log.warning(f"nobody is notified, as --notify is not stored; set {NOTIFY_VARIABLE}")


def _under_budgets_here(stopped: StoppedRun) -> StoppedRun:
    """Return a packed run without the budgets file and the store that stayed on its machine."""
    record, stored = stopped
    path = flag_value(stored.flags, "--budgets")
    if path and not os.path.exists(path) and (here := os.environ.get("FULLSEND_OTEL_BUDGETS")):
        stored = replace(stored, flags=[*stored.flags, f"--budgets={os.path.abspath(here)}"])
    if stored.store.startswith(_SQLITE) and not os.path.exists(stored.store.removeprefix(_SQLITE)):
        log.warning(f"the budget store {stored.store} is not here, so what it counted is not known")
        stored = replace(stored, store="")
    return StoppedRun(record, stored)


def _connect(resumption: Resumption) -> None:
    """Give the resumption the store of its shared budgets, if it has any."""
    stored = resumption.stopped.command
    path = Path(flag_value(stored.flags, "--budgets") or "")
    if not (stored.store or path.is_file()):
        return
    from fullsend_otel._budgets.database import database_at
    from fullsend_otel._budgets.shared import SharedBudgets

    if path.is_file():
        resumption.database = SharedBudgets(path).database
    else:  # The file may be a part of the work that is yet to be unpacked.
        resumption.database = database_at(os.environ.get("FULLSEND_OTEL_STORE") or stored.store)
    resumption.check_store(resumption.database.name)


def _claim(resumption: Resumption, stack: ExitStack) -> None:
    """Keep other resumes on this machine out, or raise `ConfigError` if one came first."""
    record = resumption.stopped.record
    if resumption.run_dir:
        try:
            lock = lock_for_resuming(resumption.run_dir)
        except OSError as error:
            raise cannot_resume(record, f"{error.filename}: {error.strerror}") from None
        if not lock:
            raise cannot_resume(record, "it is being resumed")
        stack.enter_context(lock)
    resumption.check_claim()
