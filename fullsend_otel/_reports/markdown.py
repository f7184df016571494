"""GitHub-flavoured Markdown in which a name can be neither markup, a link nor a mention."""

from __future__ import annotations

import html
import re

from fullsend_otel._reports.outline import FIGURES, Section, headlines, sections
from fullsend_otel._reports.summary import Summary
from fullsend_otel._reports.words import visible

# An underscore inside a word is no emphasis, and `max_cost_usd` should stay easy to search for.
_MARKUP = re.compile(r"[\\`*\[\]~$|]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)


def escape(text: str) -> str:
    """Return `text` as one line that GitHub shows literally."""
    text = _MARKUP.sub(r"\\\g<0>", html.escape(visible(text), quote=False))
    return text.replace("@", "@&#8288;")  # a word joiner, which is not seen


def table(section: Section) -> str:
    """Return a section as a heading, a table and its note."""
    rule = ["--:" if name in FIGURES else "---" for name in section.columns]
    rows = [[escape(cell) for cell in row] for row in (section.columns, *section.rows)]
    rows.insert(1, rule)
    body = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    note = f"\n{section.note}\n" if section.note else ""
    return f"### {escape(section.title)}\n\n{body}{note}"


def bullets(lines: list[str]) -> str:
    """Return the lines, escaped, as a bulleted list."""
    return "".join(f"- {escape(line)}\n" for line in lines)


def render(summary: Summary) -> str:
    """Return the whole report as Markdown."""
    parts = ["## Agent spend\n", bullets(headlines(summary)), *map(table, sections(summary))]
    return "\n".join(parts)
