from __future__ import annotations

import re
import shutil
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click

from fullsend_otel._cli import flags
from fullsend_otel._cli.messages import log_to
from fullsend_otel._cli.output import deliver
from fullsend_otel._cli.progress import with_progress
from fullsend_otel._core.text import plural, valid_unicode
from fullsend_otel._log import log
from fullsend_otel._reports import data, markdown
from fullsend_otel._reports.runs import load_runs
from fullsend_otel._reports.summary import GROUPINGS, LABEL, Summary
from fullsend_otel._stores.locations import default_output_dir
from fullsend_otel._stores.run_directory import find_runs

_BY_SUFFIX = {".json": "json", ".csv": "csv", ".md": "markdown", ".html": "html", ".htm": "html"}
_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def _groupings(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> list[str]:
    for by in given:
        if by not in GROUPINGS and not (by.startswith(LABEL) and by != LABEL):
            raise click.BadParameter(f"{by!r} is not one of {', '.join(GROUPINGS)}, {LABEL}KEY.")
    return list(map(valid_unicode, given))


def _moment(ctx: click.Context, param: click.Parameter, given: str | None) -> datetime | None:
    if given is None:
        return None
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?)([mhdw])", given):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: float(age[1])})
        moment = datetime.fromisoformat(given)
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise click.BadParameter(
            f"{given!r} is neither an age like 12h, 7d or 2w, nor a date like 2026-03-01."
        ) from None


@click.command("report")
@click.argument("folders", metavar="[DIR]...", nargs=-1, type=flags.FOLDER)
@click.option(
    "--by",
    metavar="WHAT",
    multiple=True,
    callback=_groupings,
    help=f"Group by {', '.join(GROUPINGS)} or {LABEL}KEY. Repeatable.  [default: agent]",
)
@click.option(
    "--since",
    metavar="WHEN",
    callback=_moment,
    help="Only runs that started since an age (30m, 12h, 7d, 2w) or a date or time (UTC).",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "json", "csv", "markdown", "html"]),
    help="[default: by the ending of --output, or text]",
)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    help="Write to this file, not to stdout.",
)
def command(
    folders: tuple[Path, ...],
    by: list[str],
    since: datetime | None,
    form: str | None,
    output: Path | None,
) -> None:
    """Say what runs have cost, and which of them need attention.

    DIR is a run directory or a folder of them, by default the default output directory.

    \b
    Example:
      fullsend-otel report --since 7d --by model
      fullsend-otel report --since 30d -o spend.html
    """
    log_to()
    output = None if output == Path("-") else output
    folders = folders or (default_output_dir(),)
    runs, skipped = load_runs(with_progress(find_runs(folders), "reading runs"))
    if not runs:
        log.info(f"no runs are in {', '.join(map(str, folders))}; make some with run or import")
    summary = Summary(runs, skipped, since, by)
    form = form or _BY_SUFFIX.get(output.suffix.lower() if output else "", "text")
    deliver(_render(summary, form, to_terminal=not output and sys.stdout.isatty()), output)
    if output:
        log.info(f"wrote {plural(len(summary.runs), 'run')} to {output}")


def _render(summary: Summary, form: str, to_terminal: bool) -> str:
    if form == "html":
        from fullsend_otel._reports import page

        return page.render(summary, with_progress(summary.runs, "drawing runs", len(summary.runs)))
    if form == "text":
        from fullsend_otel._reports import terminal

        return terminal.render(summary, shutil.get_terminal_size().columns if to_terminal else None)
    renderers = {"json": data.render_json, "csv": data.render_csv, "markdown": markdown.render}
    return renderers[form](summary)
