"""The report as aligned text. Names go in as `Text`, which rich never reads as markup."""

from __future__ import annotations

from collections.abc import Sequence
from io import StringIO

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fullsend_otel._core.text import printable
from fullsend_otel._reports.outline import FIGURES, Section


def render(lines: Sequence[str], sections: Sequence[Section], columns: int | None = None) -> str:
    """Return the lines and then the tables as text for a terminal that is `columns` wide.

    Without a width, nothing is wrapped or styled.
    """
    page = StringIO()
    console = Console(file=page, width=columns or 10_000, height=25, force_terminal=bool(columns))
    for line in lines:
        console.print(Text(printable(line)))
    for section in sections:
        if section.title:
            console.print(Text(f"\n{printable(section.title)}", "bold"))
        console.print(_table(section))
        if section.note:
            console.print(Text(section.note))
    return "".join(f"{line.rstrip()}\n" for line in page.getvalue().splitlines())


def _table(section: Section) -> Table:
    columns = [
        Column(
            Text(printable(name)),
            justify="right" if name in FIGURES else "left",
            overflow="fold",
            no_wrap=name == "Run",  # so that it can be copied for `show`
        )
        for name in section.columns
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="")
    for row in section.rows:
        table.add_row(*(Text(printable(cell[:200])) for cell in row))
    return table
