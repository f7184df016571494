"""Lists this user's live runs, whatever their output directories."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fullsend_otel._stores.files import open_private, replace_file
from fullsend_otel._stores.locations import state_dir
from fullsend_otel._stores.run_directory import RunDirectory


def add(run_dir: Path) -> Path:
    """List a run as live, and return the file to delete when it has ended."""
    folder = state_dir() / "live"
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    replace_file(folder / run_dir.name, os.fsencode(run_dir), sync=False)
    return folder / run_dir.name


def find() -> Iterator[RunDirectory]:
    """Yield the directory of each live run, and remove the entries of runs that have died."""
    for entry in (state_dir() / "live").glob("fs-*"):
        with suppress(OSError, ValueError), open_private(entry, "r") as file:
            directory = RunDirectory(Path(os.fsdecode(file.read(2**16))))
            if directory.is_alive():
                yield directory
            elif directory.path.exists():  # If not, the run may be in a container of this user's.
                entry.unlink()
