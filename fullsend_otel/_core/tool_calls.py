"""What may be kept of a tool's call and its result: names and sizes."""

from __future__ import annotations

import re

from fullsend_otel._core.bounded import drop_oldest
from fullsend_otel._core.fields import label, table

_TYPE_KEYS = ("subagent_type", "agent_type", "agent_name", "agent")
_REMEMBERED_CALLS = 1000


def subagent_type(tool: str, arguments: object) -> str:
    """If the call starts one. A model writes the type, so anything like a sentence is left out."""
    names = (*(label(table(arguments).get(key)) for key in _TYPE_KEYS), tool)
    return next((name for name in names if re.fullmatch(r"[\w.:-]{1,60}", name)), "")


def _text_bytes(content: object) -> int:
    size, values = 0, [content]
    for value in values:
        if type(value) is str:
            size += len(value if value.isascii() else value.encode(errors="replace"))
        elif type(value) is list or type(value) is dict:
            values += value.values() if type(value) is dict else value
        else:
            size += 1
    return size


class ToolCalls:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._waiting: dict[str, list[tuple[str, int]]] = {}

    def called(self, call_id: object, name: object) -> None:
        self._names[label(call_id)] = label(name)
        drop_oldest(self._names, _REMEMBERED_CALLS)

    def sized(self, call_id: object, content: object) -> tuple[str, int]:
        return self._names.get(label(call_id)) or "a tool", _text_bytes(content)

    def returned(self, call_id: object, content: object, conversation: str = "") -> None:
        if len(waiting := self._waiting.setdefault(conversation, [])) < _REMEMBERED_CALLS:
            waiting.append(self.sized(call_id, content))

    def take(self, conversation: str = "") -> tuple[tuple[str, int], ...]:
        """The results that its next request is the first to carry."""
        return tuple(self._waiting.pop(conversation, ()))
