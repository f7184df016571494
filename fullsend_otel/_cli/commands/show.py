"""`fullsend-otel show`: explains one run's cost, and draws the run as a tree."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import click

from fullsend_otel._cli import flags
from fullsend_otel._cli.messages import deliver, log_to, refusing_bad_configuration
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._reports import show
from fullsend_otel._reports.loading import look_up_anywhere, outermost


@click.command("show")
@click.argument("run", default="")
@flags.look_in
@click.option(
    "--format", "form", type=click.Choice(["text", "json"]), default="text", show_default=True
)
def command(run: str, output_dir: Path | None, form: str) -> None:
    """Say why one run cost what it did, and draw it as a tree. The default is the latest run.

    RUN is a run's id or the start of it, or else a trace id or a path, whose latest run is meant.

    \b
    Example:
      fullsend-otel show
      fullsend-otel show fs-cla-3f9a --format json
    """
    log_to()
    with refusing_bad_configuration():
        chosen = look_up_anywhere(run, output_dir)
    if not run:
        with suppress(ConfigError):  # The outer run may be in another folder.
            chosen = outermost(chosen)
    deliver(show.render_json(chosen) if form == "json" else show.render(chosen))
