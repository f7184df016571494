"""The files of one run, and the list of live runs."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import StrEnum
from io import BufferedReader, FileIO
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from fullsend_otel._core.explain import UNCHECKED
from fullsend_otel._core.state import IterationState, RunStart, RunState
from fullsend_otel._log import log
from fullsend_otel._stores.files import (
    append_lines,
    open_private,
    replace_file,
    state_dir,
    try_lock,
    unlock,
)
from fullsend_otel._stores.run_record import FORMAT_VERSION, RunRecord, record_of

# --------------------------------------------------------------------------------------------------
# The files of one run. Every method lets `OSError` through; callers decide what that means.

METRICS = "metrics.json"
TELEMETRY = "run-telemetry.jsonl"
JOURNAL = "journal.jsonl"
BOOKING = "booking.json"
OUTPUT = "output.jsonl"
ITERATION = re.compile(r"iteration-([1-9][0-9]*)")
_LOCK = ".lock"
_DELIVERED = "delivered"
_JOURNAL_BYTES = 2**20
# The limit for a file that is read whole, and for one line of the trace.
_READ_BYTES = 64 * 2**20
_NEWER = "it was written by a newer fullsend-otel"


class Marker(StrEnum):
    """A flag on a run, kept as an empty file so that a full disk has room for it."""

    # A write has failed, so the journal may lack costs.
    BEHIND = "incomplete"
    # A collector has the whole trace, and so more than these files hold.
    EXPORTED = "exported"
    # A collector accepted the root span ahead of others, and would count it twice.
    ROOT_DELIVERED = "root-delivered"
    # The run is in a pack, so another machine may resume it.
    PACKED = "packed"


class DamagedRun(ValueError):
    """Raised when a run's files cannot be used. The message says why, in words for the user."""


class _Header(msgspec.Struct):
    """The journal's first line."""

    format_version: int
    start: RunStart


class Checkpoint(msgspec.Struct, omit_defaults=True):
    """A line of the journal: the run's state at one moment."""

    state: RunState
    # The iteration that is open or, if `state` counts it already, has just ended.
    iteration: IterationState | None = None
    time_ns: int = 0
    # The most that the requests in flight can cost.
    held_usd: float = 0.0
    # Set by the reader: a later checkpoint was written, but is damaged.
    outdated: bool = False


def run_id_for(name: str, unique: str) -> str:
    """Return a run's id, in upstream fullsend's form. `unique` is 12 hex digits."""
    letters = re.sub("[^a-z0-9]", "", name.lower())[:3] or "run"
    return f"fs-{letters.ljust(3, letters[-1])}-{unique}"


def walk(
    folders: Iterable[Path], unreadable: Callable[[OSError], None]
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Walk `folders` as `os.walk` does, but yield each folder once and skip hidden ones.

    It does not go below a run directory, as the agent's own files there are not runs.
    """
    seen = set()
    for folder in folders:
        for path, subfolders, files in os.walk(os.path.realpath(folder), onerror=unreadable):
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            if path not in seen:
                seen.add(path)
                yield path, subfolders, files
            # Not by metrics.json alone: other programs leave files of that name too.
            if JOURNAL in files or TELEMETRY in files or any(map(ITERATION.fullmatch, subfolders)):
                subfolders.clear()


def find_runs(folders: Iterable[Path]) -> Iterator[RunDirectory]:
    """Yield each run directory that is one of `folders` or somewhere below one, once."""
    unreadable_runs = set()

    def unreadable(error: OSError) -> None:
        if os.path.basename(error.filename).startswith("fs-"):
            unreadable_runs.add(error.filename)  # the caller will count it among the damaged runs
        elif not isinstance(error, FileNotFoundError):
            log.warning(f"{error.filename} is skipped: {error.strerror}")

    for path, _, files in walk(folders, unreadable):
        if METRICS in files or JOURNAL in files or TELEMETRY in files:
            yield RunDirectory(Path(path))
    yield from (RunDirectory(Path(path)) for path in sorted(unreadable_runs))


class RunDirectory:
    """Reads and writes the files of one run, which docs/reference/storage.md lists."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: FileIO | None = None
        # What the journal's first line holds, and how many bytes follow it.
        self._start: RunStart | None = None
        self._journal_size = 0
        self._synced = True

    def create(self) -> None:
        """Make the directory, which must not exist yet, and lock it."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700)
        self._start = None
        self.lock()

    def lock(self) -> bool:
        """Become the one writer. Returns False if the run is alive, or another is writing."""
        self._lock = try_lock(self.path / _LOCK)
        return self._lock is not None

    def unlock(self) -> None:
        """Release the lock, if this object holds it."""
        if self._lock:
            unlock(self._lock)
            self._lock = None

    def is_ours(self) -> bool:
        """Return whether fullsend-otel wrote this run.

        Upstream fullsend's directories have the same files, but no format version.
        """
        return (self.path / JOURNAL).exists() or "format_version" in self._metrics_document()

    def read(self, name: str) -> str:
        """Return the text of one of the run's files. Raises `DamagedRun` if it is too large."""
        with open_private(self.path / name, "r") as file:
            if os.fstat(file.fileno()).st_size > _READ_BYTES:
                raise DamagedRun(f"{name} is over {_READ_BYTES >> 20} MiB")
            return file.readall().decode("utf-8-sig", "replace")

    def read_metrics(self) -> RunRecord:
        """Return a finished run's record. Raises `DamagedRun` if it has no usable one."""
        if "format_version" not in (document := self._metrics_document()):
            raise DamagedRun("it is not a run of ours; see fullsend-otel import")
        try:
            return msgspec.convert(document, RunRecord)
        except (msgspec.ValidationError, OverflowError) as error:
            raise DamagedRun(f"{METRICS} is damaged: {error}") from None

    def _metrics_document(self) -> dict[str, Any]:
        try:
            metrics = msgspec.json.decode(self.read(METRICS), type=dict[str, Any])
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedRun(f"it has no {METRICS}") from None
        except (msgspec.DecodeError, RecursionError):
            raise DamagedRun(f"{METRICS} is not a JSON object") from None
        if metrics.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise DamagedRun(_NEWER)
        return metrics

    def is_alive(self) -> bool:
        """Return whether a process holds the run's lock."""
        try:
            lock = try_lock(self.path / _LOCK, shared=True)
        except FileNotFoundError:  # CI artifacts leave hidden files out
            return False
        if lock:
            lock.close()
        return lock is None

    def open_iteration_file(self, number: int, name: str) -> FileIO:
        """Open a file for writing in the folder of iteration `number`."""
        folder = self.path / f"iteration-{number}"
        folder.mkdir(mode=0o700, exist_ok=True)
        return open_private(folder / name, "w")

    def write_checkpoint(self, start: RunStart, checkpoint: Checkpoint) -> None:
        """Add a checkpoint to the journal, without waiting for the disk.

        Only the last whole line counts, so a long journal is begun afresh.
        """
        line = msgspec.json.encode(checkpoint) + b"\n"
        self._synced = False
        if start is self._start and self._journal_size < _JOURNAL_BYTES:
            append_lines(self.path / JOURNAL, line)
            self._journal_size += len(line)
            return
        header = msgspec.json.encode(_Header(FORMAT_VERSION, start)) + b"\n"
        replace_file(self.path / JOURNAL, header + line, sync=False)
        self._start, self._journal_size = start, len(line)

    def sync_journal(self) -> None:
        """Flush the journal to the disk, if it has changed since the last flush."""
        if not self._synced:
            self._synced = True
            with suppress(FileNotFoundError), FileIO(self.path / JOURNAL, "r+") as file:
                os.fsync(file.fileno())

    def read_journal(self) -> tuple[RunStart, Checkpoint] | None:
        """Return the run's start and last whole checkpoint, or None if it has been finished."""
        try:
            first, *lines = self.read(JOURNAL).split("\n")
        except FileNotFoundError:
            return None
        try:
            header = msgspec.json.decode(first, type=_Header)
        except (ValueError, RecursionError):
            raise DamagedRun(f"the first line of {JOURNAL} is damaged") from None
        if header.format_version > FORMAT_VERSION:
            raise DamagedRun(_NEWER)
        limits = replace(
            header.start.limits, shared_budget=header.start.limits.shared_budget or None
        )
        start = replace(header.start, limits=limits)  # In a journal, 0 may also stand for none.
        for skipped, line in enumerate(filter(str.strip, reversed(lines))):
            with suppress(ValueError, RecursionError):
                checkpoint = msgspec.json.decode(line, type=Checkpoint)
                checkpoint.outdated = skipped > 0
                # An older journal lacks the field.
                checkpoint.state.unchecked |= checkpoint.state.detail.endswith(UNCHECKED)
                return start, checkpoint
        return start, Checkpoint(RunState(), outdated=True)

    def finish(self, start: RunStart, state: RunState) -> None:
        """Write metrics.json, and remove the journal once that is whole.

        Nothing else writes metrics.json.
        """
        content = msgspec.json.format(record_of(start, state).as_json()) + b"\n"
        replace_file(self.path / METRICS, content)
        (self.path / JOURNAL).unlink(missing_ok=True)

    def drop_booking(self) -> None:
        """Remove booking.json, once the shared budgets have booked all of the spend."""
        (self.path / BOOKING).unlink(missing_ok=True)

    def append_telemetry(self, lines: bytes) -> int:
        """Append lines to the trace file, and return its new size."""
        return append_lines(self.path / TELEMETRY, lines)

    def telemetry_lines(self, offset: int = 0) -> Iterator[bytes]:
        """Yield the trace file's lines from byte `offset` on, or none if there is no file."""
        with suppress(FileNotFoundError), open_private(self.path / TELEMETRY, "r") as file:
            file.seek(offset)
            buffered = BufferedReader(file)
            yield from iter(lambda: buffered.readline(_READ_BYTES), b"")

    def delivered(self) -> int:
        """Return how many bytes of the trace a collector has answered for.

        A stored count that is damaged, or is not at the end of a line, is taken for 0.
        """
        with suppress(OSError, ValueError, OverflowError):
            size = int(self.read(_DELIVERED))
            if len(next(self.telemetry_lines(size - 1), b"")) == 1:
                return size
        return 0

    def mark_delivered(self, size: int) -> None:
        """Record that a collector has answered for the first `size` bytes of the trace."""
        replace_file(self.path / _DELIVERED, str(size).encode(), sync=False)

    def mark(self, marker: Marker) -> None:
        """Set a marker by creating its file."""
        open_private(self.path / marker, "w").close()

    def has(self, marker: Marker) -> bool:
        """Return whether a marker is set."""
        return (self.path / marker).exists()

    def unmark(self, marker: Marker) -> None:
        """Clear a marker, if it is set."""
        (self.path / marker).unlink(missing_ok=True)


# --------------------------------------------------------------------------------------------------
# Stores what `resume` needs of a stopped run, and which run has resumed it.
#
# The command can hold a prompt, so no message may quote it.

_COMMAND = "command.json"
# Has the id of the run that went on from this one, from that run's start.
_RESUMED = "resumed"
_RESUME_LOCK = ".resume.lock"
_FORMAT_VERSION = 2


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
    # The variables whose values were taken out of the command, and whether --notify was.
    variables: list[str] = []
    notifies: bool = False
    # The commit at which the job began: empty if there was none, and None if it is not known.
    base: str | None = None
    format_version: int = _FORMAT_VERSION


def encode_command(command: StoppedCommand) -> bytes:
    """Return the content of command.json."""
    # Only `json` keeps an argument that is not valid Unicode.
    fields = msgspec.structs.asdict(command) | {"format_version": _FORMAT_VERSION}
    return json.dumps(fields).encode()


def decode_command(content: str | bytes) -> StoppedCommand:
    """Return the command that `encode_command` wrote. Raises `DamagedRun` if it cannot be used."""
    try:
        command = msgspec.convert(json.loads(content), StoppedCommand)
    except (ValueError, RecursionError):
        raise DamagedRun(f"{_COMMAND} is damaged") from None
    if command.format_version > _FORMAT_VERSION:
        raise DamagedRun(_NEWER)
    return command


def save_command(run_dir: Path, command: StoppedCommand) -> None:
    """Write the run's command.json."""
    replace_file(run_dir / _COMMAND, encode_command(command))


def drop_command(run_dir: Path) -> None:
    """Remove the run's command.json, if it has one."""
    (run_dir / _COMMAND).unlink(missing_ok=True)


def read_command(directory: RunDirectory) -> StoppedCommand:
    """Return the run's stored command. Raises `DamagedRun` if there is none that can be used."""
    try:
        return decode_command(directory.read(_COMMAND))
    except FileNotFoundError:
        raise DamagedRun("it has no stored command, as only fullsend-otel run leaves one") from None


def runs_with_commands(folder: Path) -> Iterator[RunDirectory]:
    """Yield the runs in or below `folder` that have a stored command."""
    return (run for run in find_runs([folder]) if os.path.exists(run.path / _COMMAND))


def lock_for_resuming(run_dir: Path) -> FileIO | None:
    """Take the sole right to resume the run, until the file is closed. None if it is taken."""
    return try_lock(run_dir / _RESUME_LOCK)


def set_resumed_by(run_dir: Path, run_id: str) -> None:
    """Record which run resumes this one. An empty id undoes that, for another try."""
    if run_id:
        replace_file(run_dir / _RESUMED, run_id.encode())
    else:
        (run_dir / _RESUMED).unlink(missing_ok=True)


def resumed_by(directory: RunDirectory) -> str:
    """Return the id of the run that resumed this one, or an empty string if none is known."""
    try:
        return directory.read(_RESUMED).strip()
    except (OSError, DamagedRun):
        return ""


# --------------------------------------------------------------------------------------------------
# Lists this user's live runs, whatever their output directories.


def list_as_live(run_dir: Path) -> Path:
    """List a run as live, and return the file to delete when it has ended."""
    folder = state_dir() / "live"
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    replace_file(folder / run_dir.name, os.fsencode(run_dir), sync=False)
    return folder / run_dir.name


def live_directories() -> Iterator[RunDirectory]:
    """Yield the directory of each live run, and remove the entries of runs that have died."""
    for entry in (state_dir() / "live").glob("fs-*"):
        with suppress(OSError, ValueError), open_private(entry, "r") as file:
            directory = RunDirectory(Path(os.fsdecode(file.read(2**16))))
            if directory.is_alive():
                yield directory
            elif directory.path.exists():  # If not, the run may be in a container of this user's.
                entry.unlink()
