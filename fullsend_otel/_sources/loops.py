"""Notices an agent that makes the same tool call, and gets the same result, again and again."""

from __future__ import annotations

import json
import re
from collections.abc import Hashable

from fullsend_otel._core.fields import drop_oldest
from fullsend_otel._core.stop import refusal

_TIMES = 5
LOOP = refusal("stuck", f"the same tool call gave the same result {_TIMES} times in a row")
_REMEMBERED_CONVERSATIONS = 100
# The text that Claude Code, Codex and Gemini CLI add to a result, which differs each time. The
# pattern is for the result as JSON.
_VOLATILE = re.compile(
    r"(\\n)*<system-reminder>[^<]*(<(?!/?system-reminder>)[^<]*)*</system-reminder>(\\n)*"
    r"|(Chunk ID|Wall time|Process Group PGID|Background PIDs):[ \w.,]*"
)


def digest(value: object) -> int:
    """Hash a tool's call or result, without the parts that differ each time."""
    return hash(_VOLATILE.sub("", json.dumps(value, sort_keys=True)))


class LoopDetector:
    """Detects a loop of identical tool calls in any conversation. It keeps only hashes."""

    def __init__(self) -> None:
        self.is_looping = False
        # By conversation: its last call and result, and how many times in a row they have come.
        self._last: dict[Hashable, tuple[tuple[int, int], int]] = {}

    def add(self, conversation: Hashable, call: int, result: int) -> None:
        """Note the digests of a conversation's next tool call and of its result."""
        use, times = self._last.pop(conversation, (None, 0))
        times = times + 1 if use == (call, result) else 1
        self._last[conversation] = (call, result), times
        self.is_looping |= times >= _TIMES
        drop_oldest(self._last, _REMEMBERED_CONVERSATIONS)
