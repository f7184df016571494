"""Flags, and kinds of flag value, that several commands take."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import click


class _Amount(click.FloatRange):
    """A number in a range, which may not be NaN or infinite."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


AMOUNT = _Amount(min=0)
POSITIVE = _Amount(min=0, min_open=True)
SHARE = _Amount(min=0, max=1, min_open=True)
PERCENT = _Amount(min=0, max=100)
COUNT = click.IntRange(min=0)
PATH = click.Path(path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


def _labels(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    pairs = [label.partition("=") for label in given]
    if not all(key and equals for key, equals, _ in pairs):
        raise click.BadParameter("it must be KEY=VALUE.")
    return {key: value for key, _, value in pairs}


label = click.option(
    "--label",
    "labels",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_labels,
    help="A label of the run, such as team=web. Repeatable.",
)
output_dir = click.option(
    "--output-dir", type=PATH, help="Where to save runs.  [env: FULLSEND_OTEL_DIR]"
)
look_in = click.option(
    "--output-dir", type=FOLDER, help="Where to look for runs.  [env: FULLSEND_OTEL_DIR]"
)
prices = click.option("--prices", type=PATH, help="A file with your own prices for models.")
