"""What may be kept of a tool's call and its result: names and sizes."""

from __future__ import annotations

import re

from fullsend_otel._core.bounded import drop_oldest
from fullsend_otel._core.fields import label, table

_TYPE_KEYS = ("subagent_type", "agent_type", "agent_name", "agent")
_REMEMBERED_CALLS = 1000


def subagent_type(tool: str, arguments: object) -> str:
    """Return the type of the subagent that a tool call starts, or else the tool's name.

    A model writes the type, so anything like a sentence is left out.
    """
    names = (*(label(table(arguments).get(key)) for key in _TYPE_KEYS), tool)
    return next((name for name in names if re.fullmatch(r"[\w.:-]{1,60}", name)), "")


def _text_bytes(content: object) -> int:
    """Return the UTF-8 size of all strings in a JSON value. Any other scalar counts as one byte."""
    size = 0
    values = [content]
    for value in values:  # The list grows as it is walked, so deep nesting needs no recursion.
        if type(value) is str:
            size += len(value if value.isascii() else value.encode(errors="replace"))
        elif type(value) is list:
            values += value
        elif type(value) is dict:
            values += value.values()
        else:
            size += 1
    return size


class ToolCalls:
    """Matches tool results to their calls, and keeps each one's tool name and size."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._waiting: dict[str, list[tuple[str, int]]] = {}

    def called(self, call_id: object, name: object) -> None:
        """Remember the tool's name, for when the call's result comes."""
        self._names[label(call_id)] = label(name)
        drop_oldest(self._names, _REMEMBERED_CALLS)

    def sized(self, call_id: object, content: object) -> tuple[str, int]:
        """Return the tool's name and the bytes of a call's result."""
        return self._names.get(label(call_id)) or "a tool", _text_bytes(content)

    def returned(self, call_id: object, content: object, conversation: str = "") -> None:
        """Keep a result's tool name and size for the conversation's next request."""
        waiting = self._waiting.setdefault(conversation, [])
        if len(waiting) < _REMEMBERED_CALLS:
            waiting.append(self.sized(call_id, content))

    def take(self, conversation: str = "") -> tuple[tuple[str, int], ...]:
        """Return and forget the results that the conversation's next request is first to carry."""
        return tuple(self._waiting.pop(conversation, ()))
