"""`fullsend-otel report`: sums up many runs, from their directories or a shared budget's store."""

from __future__ import annotations

import re
import shutil
import sqlite3
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any
from zoneinfo import ZoneInfo

import click

from fullsend_otel._cli import flags
from fullsend_otel._cli.messages import deliver, log_to, with_progress
from fullsend_otel._core.text import plural, valid_unicode
from fullsend_otel._log import log
from fullsend_otel._reports import json_csv, outline
from fullsend_otel._reports.outline import render_markdown
from fullsend_otel._reports.scratch import Scratch
from fullsend_otel._reports.summary import GROUPINGS, LABEL, URGENT_FIRST, Selection, Summary
from fullsend_otel._stores.files import default_output_dir
from fullsend_otel._stores.run_directory import find_runs

_BY_SUFFIX = {".json": "json", ".csv": "csv", ".md": "markdown", ".html": "html", ".htm": "html"}
_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_MOST_KEYS = 8
_ROWS_AT_ONCE = 2000
_BYTES_IN_MEMORY = 2**22


def _groupings(
    ctx: click.Context, param: click.Parameter, given: tuple[str, ...]
) -> list[tuple[str, ...]]:
    return list(dict.fromkeys(map(_keys, given)))


def _keys(by: str) -> tuple[str, ...]:
    """Split one `--by` into its keys, without repeats."""
    keys: list[str] = []
    for key in valid_unicode(by).split(","):
        if key in GROUPINGS or (key.startswith(LABEL) and key != LABEL):
            keys.append(key)
        elif keys and keys[-1].startswith(LABEL):  # a label's name may have a comma
            keys[-1] += f",{key}"
        else:
            raise click.BadParameter(f"{key!r} is not one of {', '.join(GROUPINGS)}, {LABEL}KEY.")
    if len(keys) > _MOST_KEYS:
        raise click.BadParameter(f"{by!r} has more than {_MOST_KEYS} keys.")
    return tuple(dict.fromkeys(keys))


def _moment(ctx: click.Context, param: click.Parameter, given: str | None) -> datetime | None:
    """Parse an age such as `7d`, or an ISO date or time. One that names no zone is left without."""
    if given is None:
        return None
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?)([mhdw])", given):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: float(age[1])})
        moment = datetime.fromisoformat(given)
        return moment.astimezone(UTC) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        raise click.BadParameter(
            f"{given!r} is neither an age like 12h, 7d or 2w, nor a date like 2026-03-01."
        ) from None


def _zone(ctx: click.Context, param: click.Parameter, given: str | None) -> tzinfo | None:
    if given is None:
        return None
    try:
        return UTC if given.upper() == "UTC" else ZoneInfo(given)
    except (KeyError, ValueError, OSError):
        raise click.BadParameter(f"{given!r} is not a time zone like Europe/Berlin.") from None


def _in_zone(selection: Selection, zone: tzinfo) -> Selection:
    """Return the selection with its times in UTC. One that names no zone is taken for `zone`'s."""
    try:
        since, until = (
            moment.replace(tzinfo=moment.tzinfo or zone).astimezone(UTC) if moment else None
            for moment in (selection.since, selection.until)
        )
    except OverflowError:
        raise click.UsageError("--since or --until is beyond the calendar.") from None
    if since and until and until <= since:
        raise click.UsageError("--until must be later than --since.")
    return selection._replace(since=since, until=until)


@click.command("report")
@click.argument("folders", metavar="[DIR]...", nargs=-1, type=flags.FOLDER)
@click.option(
    "--budgets",
    metavar="FILE",
    type=flags.PATH,
    help="Report on every machine's runs, from the store of this shared budgets file.",
)
@click.option(
    "--by",
    metavar="WHAT",
    multiple=True,
    callback=_groupings,
    help=f"Group by {', '.join(GROUPINGS)} or {LABEL}KEY, or by several with commas between. "
    "Repeatable.  [default: agent]",
)
@click.option(
    "--since",
    metavar="WHEN",
    callback=_moment,
    help="Only runs that started since an age (30m, 12h, 7d, 2w) or a date or time.",
)
@click.option(
    "--until", metavar="WHEN", callback=_moment, help="Only runs that started before that time."
)
@click.option(
    "--timezone",
    "zone",
    metavar="ZONE",
    callback=_zone,
    help="The zone of days, weeks, months and dates, such as Europe/Berlin.  "
    "[default: that of --budgets, or UTC]",
)
@click.option("--stopped-by-budget", is_flag=True, help="Only runs that a budget stopped.")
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
    budgets: Path | None,
    by: list[tuple[str, ...]],
    since: datetime | None,
    until: datetime | None,
    zone: tzinfo | None,
    stopped_by_budget: bool,
    form: str | None,
    output: Path | None,
) -> None:
    """Say what runs have cost, where the month is heading, and what would save the most.

    DIR is a run directory or a folder of them, by default the default output directory.

    \b
    Example:
      fullsend-otel report --since 7d --by model
      fullsend-otel report --by month,label:team --format csv
      fullsend-otel report --since 30d -o spend.html
    """
    log_to()
    if folders and budgets:
        raise click.UsageError("give either DIR or --budgets, not both.")
    selection = Selection(since, until, stopped_by_budget)
    output = None if output == Path("-") else output
    form = form or _BY_SUFFIX.get(output.suffix.lower() if output else "", "text")
    # The report is made in full before it is handed over, so a slow reader holds no database.
    with SpooledTemporaryFile(_BYTES_IN_MEMORY) as report:
        folders = folders or (default_output_dir(),)
        try:
            if budgets:
                source = _from_store(budgets, selection, by, zone)
            else:
                source = _from_directories(
                    folders, selection, by, zone or UTC, whole_metrics=form == "json"
                )
            with source as summary:
                for label in summary.missing_labels():
                    log.warning(f"no run has the label {label}")
                for text in _render(summary, form, to_terminal=not output and sys.stdout.isatty()):
                    report.write(text.encode(errors="replace"))
        except (OSError, sqlite3.OperationalError) as error:
            log.error(f"cannot write a temporary file for the report (see TMPDIR): {error}")
            raise SystemExit(1) from None
        if not (summary.total.runs or any(selection) or budgets):
            log.info(
                f"no runs are in {', '.join(map(str, folders))}; make some with run or import, "
                "or read a shared budget's store with --budgets"
            )
        report.seek(0)
        deliver(report, output)
    if output:
        log.info(f"wrote {plural(summary.total.runs, 'run')} to {output}")


@contextmanager
def _from_directories(
    folders: tuple[Path, ...],
    selection: Selection,
    by: list[tuple[str, ...]],
    zone: tzinfo,
    whole_metrics: bool,
) -> Iterator[Summary]:
    """Yield a summary of the runs in `folders`, which are read into a temporary database."""
    selection = _in_zone(selection, zone)
    scratch = Scratch(whole_metrics)
    with closing(scratch.db):
        unreadable = scratch.read(with_progress(find_runs(folders), "reading runs"))
        if any("provider" in keys for keys in by):
            scratch.name_providers()
        yield Summary(scratch.db.execute, selection, by, unreadable_folders=unreadable, zone=zone)


@contextmanager
def _from_store(
    path: Path, selection: Selection, by: list[tuple[str, ...]], zone: tzinfo | None
) -> Iterator[Summary]:
    """Yield a summary of the runs in the store of the shared budgets file at `path`."""
    import sqlalchemy as sa

    from fullsend_otel._cli.budget_store import open_budgets

    with open_budgets(path) as shared, shared.snapshot() as db:
        db.execution_options(stream_results=True)

        def query(sql: str, values: dict[str, Any]) -> Iterator[Any]:
            return chain.from_iterable(db.execute(sa.text(sql), values).partitions(_ROWS_AT_ONCE))

        zone = zone or shared.file.timezone
        yield Summary(
            query,
            _in_zone(selection, zone),
            by,
            has_directories=False,
            zone=zone,
        )


def _render(summary: Summary, form: str, to_terminal: bool) -> Iterable[str]:
    """Return the report in the format `form`, in pieces. Heavy renderers load only if used."""
    if form == "html":
        from fullsend_otel._reports import page

        runs = with_progress(summary.runs(URGENT_FIRST), "drawing runs", summary.total.runs)
        return page.render(summary, runs)
    if form == "text":
        from fullsend_otel._reports import terminal

        width = shutil.get_terminal_size()[0] if to_terminal else None
        return [terminal.render(outline.headlines(summary), outline.sections(summary), width)]
    if form == "markdown":
        return [render_markdown(summary)]
    return json_csv.render_json(summary) if form == "json" else json_csv.render_csv(summary)
