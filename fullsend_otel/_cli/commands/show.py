from __future__ import annotations

import os
import re
from pathlib import Path

import click

from fullsend_otel._cli import flags
from fullsend_otel._cli.messages import log_to, refusing_bad_configuration
from fullsend_otel._cli.output import deliver
from fullsend_otel._cli.progress import with_progress
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._reports import tree
from fullsend_otel._reports.runs import LoadedRun, load_runs
from fullsend_otel._stores.locations import default_output_dir
from fullsend_otel._stores.run_directory import find_runs


@click.command("show")
@click.argument("run", default="")
@click.option(
    "--output-dir", type=flags.FOLDER, help="Where to look for runs.  [env: FULLSEND_OTEL_DIR]"
)
def command(run: str, output_dir: Path | None) -> None:
    """Draw one run as a tree with time and cost, by default the latest.

    RUN is a run's id or the start of it, or else a trace id or a path, whose latest run is meant.

    \b
    Example:
      fullsend-otel show
      fullsend-otel show fs-cla-3f9a
    """
    log_to()
    with refusing_bad_configuration():
        if os.path.exists(run):
            chosen = _choose(Path(run) if os.path.isdir(run) else Path(run).parent, "")
        else:
            chosen = _choose(output_dir or default_output_dir(), run)
    deliver(tree.render(chosen))


def _choose(folder: Path, prefix: str) -> LoadedRun:
    by_trace = re.fullmatch("[0-9a-f]{32}", prefix)
    named = (each for each in find_runs([folder]) if by_trace or each.path.name.startswith(prefix))
    runs, _ = load_runs(with_progress(named, "reading runs"))
    if by_trace:  # runs under one TRACEPARENT share it
        runs = [run for run in runs if run.metrics.trace_id == prefix][-1:]
    if not runs:
        raise ConfigError(f"no readable run{prefix and f' named {prefix}'} is in {folder}")
    if prefix and len(runs) > 1:
        some = ", ".join(run.metrics.run_id for run in runs[-3:])
        raise ConfigError(f"{prefix} is the start of {len(runs):,} runs' ids, such as {some}")
    return runs[-1]
