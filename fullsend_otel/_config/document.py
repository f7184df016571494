"""Reads YAML, with numbers as upstream's Go parser reads them, and errors that name the field."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import yaml

from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.limits import amount
from fullsend_otel._core.text import valid_unicode

MAX_BYTES = 2**20
MAX_DEPTH = 50
_TAG = "tag:yaml.org,2002:"
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_OCTAL = re.compile(r"[-+]?0[0-7]+")
_PREFIXED = re.compile(r"[-+]?0[xXoObB][0-9a-fA-F]+")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")


class _Composer(yaml.SafeLoader):
    """A YAML loader that refuses duplicate keys and deep nesting."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Compose and check one node, and mark a scalar tagged `!!str` as quoted."""
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} deep")
        event = self.peek_event()  # type: ignore[no-untyped-call]
        node = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(node, yaml.MappingNode) and not isinstance(event, yaml.AliasEvent):
            seen = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        problem = f"duplicate key {key.value}"
                        raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                    seen.add(key.value)
        elif isinstance(node, yaml.ScalarNode) and getattr(event, "tag", None) == f"{_TAG}str":
            node.style = '"'  # `!!str 5` is text, just as "5" is
        return node


def read_bytes(path: Path) -> bytes:
    """Return a file's bytes, up to one more than `MAX_BYTES`, so that too large a file shows."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None


def load(path: Path) -> Field:
    """Read a YAML file, and return its top level. Raises `ConfigError`."""
    return parse(read_bytes(path), str(path))


def parse(content: bytes, source: str) -> Field:
    """Parse one YAML document, and return its top level. `source` names it in a `ConfigError`."""
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{source}: is larger than {MAX_BYTES >> 20} MiB")
    try:
        nodes = [node for node in yaml.compose_all(content, _Composer) if node.tag != f"{_TAG}null"]
    except yaml.MarkedYAMLError as error:
        # Not str(error), which quotes the line, and a line may hold a password.
        line = f" line {error.problem_mark.line + 1}:" if error.problem_mark else ""
        raise ConfigError(f"{source}:{line} not valid YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{source}: not UTF-8 text (at byte {error.position})") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{source}: {error}") from None
    if len(nodes) > 1:
        raise ConfigError(f"{source}: holds several YAML documents; remove the --- between them")
    return Field(nodes[0] if nodes else None, source, "")


def key_hint(key: str, known: Collection[str]) -> str:
    """Suggest the known key that is nearest to a wrong one, or else list them all."""
    close = difflib.get_close_matches(key, known, 1)
    return f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"


def amount_of_text(name: str, text: str) -> float:
    """Return the decimal number in `text`, which must be finite and not negative."""
    if not _FLOAT.fullmatch(text.strip()):
        raise ConfigError(f"{name} must be a plain number such as 2.5, not {text[:40]!r}")
    return amount(name, float(text))


class Field:
    """A value in a YAML document, with the names of its file and its key for error messages.

    It is false if absent or null. Reading it as a type that it is not raises `ConfigError`.
    """

    def __init__(self, node: yaml.Node | None, source: str, name: str) -> None:
        self._node = None if node is None or node.tag == f"{_TAG}null" else node
        self._entries: dict[str, Field] | None = None
        self.source = source
        self.name = name

    def __bool__(self) -> bool:
        return self._node is not None

    def __getitem__(self, key: str) -> Field:
        return self.entries().get(key) or self._child(None, key)

    def fail(self, cause: str) -> NoReturn:
        """Raise a `ConfigError` that names the file and this field, followed by `cause`."""
        raise ConfigError(f"{self.source}: {self.name or 'the file'} {cause}")

    def entries(self) -> dict[str, Field]:
        """Return a mapping's fields by key, with those that `<<` merges in. Empty if absent."""
        if self._entries is None:
            self._entries = {}
            if self._node:
                for key, node in self._pairs(self._node, set()):
                    self._entries.setdefault(key, self._child(node, key))
        return self._entries

    def items(self) -> list[Field]:
        """Return a list's fields. Empty if absent."""
        if self._node is None:
            return []
        if not isinstance(self._node, yaml.SequenceNode):
            self.fail("must be a list")
        return [Field(n, self.source, f"{self.name}[{i}]") for i, n in enumerate(self._node.value)]

    def keys_below(self, depth: int) -> Iterator[tuple[str, str]]:
        """Yield each key down to `depth` levels inside this field, with its full name.

        What an alias repeats is given once.
        """
        level = [(self.name, self._node)]
        seen = set()
        for _ in range(depth):
            level, above = [], level
            for name, node in above:
                if isinstance(node, yaml.CollectionNode) and id(node) not in seen:
                    seen.add(id(node))
                    for index, item in enumerate(node.value):
                        if isinstance(node, yaml.SequenceNode):
                            level.append((f"{name}[{index}]", item))
                        elif isinstance(item[0], yaml.ScalarNode):
                            key, value = item
                            full_name = f"{name}.{key.value[:60]}".lstrip(".")
                            level.append((full_name, value))
                            yield key.value, full_name

    def only(self, known: Collection[str]) -> None:
        """Fail at the first key that is not `known`, and suggest the nearest one that is."""
        for key, field in self.entries().items():
            if key not in known:
                field.fail(f"is not a known key; {key_hint(key, known)}")

    def text(self) -> str:
        """Return a scalar as it is written, or "" if it is absent."""
        if self._node is not None and not isinstance(self._node, yaml.ScalarNode):
            self.fail("must be text")
        return valid_unicode(self._node.value) if self._node else ""

    def choice(self, *choices: str) -> str:
        """Return the text, which must be one of `choices` unless the field is absent."""
        if self and self.text() not in choices:
            self.fail(f"must be one of {', '.join(choices)}, not {self.text()[:40]!r}")
        return self.text()

    def number(self) -> float:
        """Return an unquoted number, as Go's YAML parser reads it. It may be infinite or NaN."""
        node = self._node
        if not isinstance(node, yaml.ScalarNode):
            self.fail("must be a number" if node else "has no value")
        if node.style:
            self.fail(f"must be a number, but {node.value[:40]!r} is quoted text")
        if _NOT_FINITE.fullmatch(node.value):
            return float(node.value.replace(".", ""))
        digits = node.value.replace("_", "") if node.value[:1] != "_" else ""
        with suppress(ValueError, OverflowError):
            if _OCTAL.fullmatch(digits) or _PREFIXED.fullmatch(digits):
                return float(int(digits, 8 if _OCTAL.fullmatch(digits) else 0))
            if _FLOAT.fullmatch(digits) and math.isfinite(float(digits)):
                return float(digits)
        return self.fail(f"must be a plain number such as 2.5, not {node.value[:40]!r}")

    def amount(self) -> float:
        """Return a number that must be finite and not negative."""
        return amount(f"{self.source}: {self.name}", self.number())

    def amount_quoted_or_not(self) -> float:
        """Return an amount that may be in quotes, as templates and JSON exports write numbers.

        It is for our own files. A harness is read as upstream reads it, with `amount`.
        """
        if isinstance(self._node, yaml.ScalarNode) and self._node.style:
            return amount_of_text(f"{self.source}: {self.name}", self._node.value)
        return self.amount()

    def _child(self, node: yaml.Node | None, key: str) -> Field:
        return Field(node, self.source, f"{self.name}.{key}" if self.name else key)

    def _pairs(self, node: yaml.Node, seen: set[int]) -> Iterator[tuple[str, yaml.Node]]:
        """Yield the mapping's own entries first, then those that `<<` merges in."""
        if not isinstance(node, yaml.MappingNode):
            self.fail("must be a mapping of keys to values")
        if id(node) in seen:
            return
        seen.add(id(node))
        if len(seen) > MAX_DEPTH:
            self.fail(f"merges more than {MAX_DEPTH} mappings")
        merged: list[yaml.Node] = []
        for key, value in node.value:
            if key.tag == f"{_TAG}merge":
                merged += value.value if isinstance(value, yaml.SequenceNode) else [value]
            elif isinstance(key, yaml.ScalarNode):
                yield key.value, value
        for other in merged:
            yield from self._pairs(other, seen)
