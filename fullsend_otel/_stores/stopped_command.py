"""Stores what `resume` needs of a stopped run, and which run has resumed it.

The command can hold a prompt, so no message may quote it.
"""

from __future__ import annotations

import json
from pathlib import Path

import msgspec

from fullsend_otel._stores.files import open_private, replace_file
from fullsend_otel._stores.run_directory import DamagedRun, RunDirectory

_COMMAND = "command.json"
# Has the id of the run that went on from this one, once that has ended.
_RESUMED = "resumed"
_FORMAT_VERSION = 1


class StoppedCommand(msgspec.Struct, frozen=True):
    """The content of command.json: how a stopped run was started."""

    # The flags that `fullsend-otel run` was given, and the agent's command line.
    flags: list[str]
    argv: list[str]
    directory: str
    root_span_id: str
    session: str = ""
    # The budget store, without its password.
    store: str = ""
    format_version: int = _FORMAT_VERSION


def save(run_dir: Path, command: StoppedCommand) -> None:
    """Write the run's command.json."""
    # Only `json` keeps an argument that is not valid Unicode.
    replace_file(run_dir / _COMMAND, json.dumps(msgspec.structs.asdict(command)).encode())


def read(directory: RunDirectory) -> StoppedCommand:
    """Return the run's stored command. Raises `DamagedRun` if there is none that can be used."""
    try:
        command = msgspec.convert(json.loads(directory.read(_COMMAND)), StoppedCommand)
    except FileNotFoundError:
        raise DamagedRun("it has no stored command, as only fullsend-otel run leaves one") from None
    except (ValueError, RecursionError):
        raise DamagedRun(f"{_COMMAND} is damaged") from None
    if command.format_version != _FORMAT_VERSION:
        raise DamagedRun("it was written by a newer fullsend-otel")
    return command


def claim(run_dir: Path) -> None:
    """Take the sole right to resume the run. Raises `FileExistsError` if it is taken."""
    open_private(run_dir / _RESUMED, "x").close()


def settle_claim(run_dir: Path, resumed_by: str) -> None:
    """Record which run resumed this one. An empty id gives the claim up, for another try."""
    if resumed_by:
        replace_file(run_dir / _RESUMED, resumed_by.encode())
    else:
        (run_dir / _RESUMED).unlink()


def resumed_by(directory: RunDirectory) -> str:
    """Return the id of the run that resumed this one, or an empty string if none is known."""
    try:
        return directory.read(_RESUMED).strip()
    except (OSError, DamagedRun):
        return ""
