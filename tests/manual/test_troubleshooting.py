"""The messages that the manual tells a user to look for are ones that the package gives."""

import ast
import re
from functools import cache

import pytest

from support import ROOT

VARYING = "..."


def quoted(page, pattern):
    return re.findall(pattern, (ROOT / "docs" / page).read_text(), re.MULTILINE)


HEADINGS = quoted("troubleshooting.md", r"^### (.*)")
FRAGMENTS = [
    *(heading.strip("`") for heading in HEADINGS),
    *quoted("guides/prices.md", r"^\| `(.+?)` \|"),
]


def strings(node):
    """Each string in this code but the docstrings. An f-string has VARYING for its values."""
    if isinstance(node, ast.JoinedStr):
        parts = node.values
        yield "".join(part.value if isinstance(part, ast.Constant) else VARYING for part in parts)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings(child)


@cache
def source_strings():
    files = (ROOT / "fullsend_otel").rglob("*.py")
    return [text for file in files for text in strings(ast.parse(file.read_text()))]


def test_each_entry_is_headed_by_a_message():
    assert HEADINGS
    assert [heading for heading in HEADINGS if not re.fullmatch("`[^`]+`", heading)] == []


@pytest.mark.parametrize("fragment", FRAGMENTS)
def test_a_quoted_message_is_in_the_source(fragment):
    pattern = re.compile(".+".join(map(re.escape, fragment.split(VARYING))))
    is_given = any(map(pattern.search, source_strings()))
    assert is_given, f"no message has the words {fragment!r}"
