"""Finds one run among many, and reads as few of the others as it can."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._reports.runs import LoadedRun, load
from fullsend_otel._stores.locations import default_output_dir
from fullsend_otel._stores.run_directory import RunDirectory, find_runs
from fullsend_otel._stores.stopped_command import resumed_by

_RUN_ID = re.compile(r"fs-[a-z0-9]{3}-[0-9a-f]{12}")
_TRACE_ID = re.compile("[0-9a-f]{32}")
# Some file systems keep times to two seconds only.
_CLOCK_SLACK_SECONDS = 2


def look_up_anywhere(name: str, folder: Path | None) -> LoadedRun:
    """Find a run as `look_up` does or, if `name` is a path, the latest run there."""
    if os.path.exists(name):
        return look_up(Path(name) if os.path.isdir(name) else Path(name).parent, "")
    return look_up(folder or default_output_dir(), name)


def outermost(run: LoadedRun) -> LoadedRun:
    """Return the outermost run that `run` is inside, or `run` itself if it is inside none.

    Raises `ConfigError` if an outer run is not in the same folder.
    """
    while run.summary.outer_run_id:
        run = look_up(run.directory.path.parent, run.summary.outer_run_id)
    return run


def last_of_job(run: LoadedRun) -> LoadedRun:
    """Return the last run in the chain that resumed `run`, or `run` itself if none did."""
    seen = set()
    while _RUN_ID.fullmatch(later := resumed_by(run.directory)) and later not in seen:
        seen.add(later)
        path = run.directory.path.with_name(later)
        if path.is_dir():
            run = load(RunDirectory(path)) or run
    return run


def look_up(folder: Path, name: str) -> LoadedRun:
    """Find one run in or below `folder`, or raise `ConfigError`.

    `name` is a run's id or the start of it, a trace's id, or empty for the latest run.
    """
    if not name or _TRACE_ID.fullmatch(name):
        run = _latest(folder, name)
    elif _RUN_ID.fullmatch(name) and os.path.isdir(folder / name):
        run = load(RunDirectory(folder / name))
    else:
        paths = list(_run_paths(folder, name))
        ids = sorted(set(map(os.path.basename, paths)))
        if len(ids) > 1:
            some = ", ".join(ids[:3])
            raise ConfigError(f"{name} is the start of {len(ids):,} runs' ids, such as {some}")
        copies = filter(None, (load(RunDirectory(Path(path))) for path in paths))
        run = max(copies, key=lambda copy: copy.rank, default=None)
    if run is None:
        named = f" named {name}" if name else ""
        raise ConfigError(f"no readable run{named} is in {folder}")
    return run


def _latest(folder: Path, trace_id: str) -> LoadedRun | None:
    """Return the run that started last, in the trace `trace_id` if one is given.

    A run started before its directory last changed, so older directories need no reading.
    """
    changes = []
    for path in _run_paths(folder, ""):
        with suppress(OSError):
            changes.append((os.stat(path).st_ctime, path))
    latest = None
    for changed, path in sorted(changes, reverse=True):
        if latest and changed + _CLOCK_SLACK_SECONDS < latest.summary.started_at.timestamp():
            break
        run = load(RunDirectory(Path(path)))
        if run and trace_id in ("", run.summary.trace_id):
            latest = max(latest or run, run, key=lambda each: (each.summary.started_at, each.rank))
    return latest


def _run_paths(folder: Path, prefix: str) -> Iterator[str]:
    """Yield the path of each run in or below `folder` whose name starts with `prefix`.

    A folder with a run's id for its name is taken for a run without a look inside.
    """
    names: list[str] = []
    with suppress(OSError):
        names = os.listdir(folder)
    named = set(filter(_RUN_ID.fullmatch, names))
    yield from (f"{folder}{os.sep}{name}" for name in named if name.startswith(prefix))
    others = (folder / name for name in names if name not in named and name[0] != ".")
    for run in find_runs(filter(os.path.isdir, others) if named else [folder]):
        if run.path.name.startswith(prefix):
            yield str(run.path)
