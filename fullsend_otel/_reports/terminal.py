"""Draws tables and trees with rich. Names go in as `Text`, which it never reads as markup."""

from __future__ import annotations

from collections.abc import Sequence
from io import StringIO
from typing import Literal

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text
from rich.tree import Tree

from fullsend_otel._core.text import printable
from fullsend_otel._reports.outline import FIGURES, Section

# A width at which nothing is wrapped.
_UNLIMITED = 10_000
# A tree's titles are cut to this many characters, counting the four of each level's branch.
_TITLE_LENGTH = 70


def render(lines: Sequence[str], sections: Sequence[Section], columns: int | None = None) -> str:
    """Return the lines and then the tables as text for a terminal that is `columns` wide.

    Without a width, nothing is wrapped or styled.
    """
    page = StringIO()
    console = Console(
        file=page, width=columns or _UNLIMITED, height=25, force_terminal=bool(columns)
    )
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
            no_wrap=name in ("Run", "Largest in"),  # so that it can be copied for `show`
        )
        for name in section.columns
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="")
    for row in section.rows:
        table.add_row(*(Text(printable(cell[:200])) for cell in row))
    return table


def column(cells: Sequence[str], justify: Literal["left", "right"] = "left") -> Text:
    """Return a column for `align`, with a line for each cell."""
    return Text("\n".join(map(printable, cells)), justify=justify, no_wrap=True)


def tree(titles: Sequence[tuple[int, str]]) -> Tree:
    """Return a tree as a column for `align`, from each node's depth and title, root first."""
    ancestors: list[Tree] = []
    for depth, title in titles:
        # With no room for a label, rich would leave the node's line out.
        label = Text(printable(title)[: _TITLE_LENGTH - 4 * depth] or " ", no_wrap=True)
        del ancestors[depth:]
        ancestors.append(ancestors[-1].add(label) if ancestors else Tree(label))
    return ancestors[0]


def align(columns: Sequence[RenderableType], ends: Sequence[str]) -> list[str]:
    """Return the columns side by side as plain lines, each followed by its text from `ends`.

    Those texts stay out of the grid, which would cut a very long one and pad every line to it.
    """
    if not ends:
        return []
    grid = Table.grid(padding=(0, 2))
    grid.add_row(*columns)  # One row of tall cells is far quicker than thousands of rows.
    console = Console(file=StringIO(), width=_UNLIMITED, height=25, legacy_windows=False)
    lines = ("".join(part.text for part in line) for line in console.render_lines(grid, pad=False))
    return [f"{line}  {end}".rstrip() for line, end in zip(lines, ends, strict=True)]
