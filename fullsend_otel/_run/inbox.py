"""What other processes leave in a run's inbox."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from fullsend_otel._core.usage import Counts, Request, UsageEvent
from fullsend_otel._stores import inbox


class Letter(msgspec.Struct, omit_defaults=True):
    request: Request | None = None
    tool_calls: int = 0
    denied_tool: str = ""
    denied_by: str = ""
    witness: str = ""

    def events(self) -> list[UsageEvent]:
        events: list[UsageEvent] = [self.request] if self.request else []
        if self.tool_calls:
            events.append(Counts(tool_calls=self.tool_calls, witness=self.witness))
        return events

    def only_adds(self) -> bool:
        """The agent can write to the inbox too, and must not be able to win back budget."""
        request = self.request or Request()
        tokens = msgspec.structs.astuple(request.tokens)
        return min(*tokens, request.cost_usd or 0, request.turns, self.tool_calls) >= 0


class Inbox:
    def __init__(self, run_dir: Path | None) -> None:
        self._run_dir = run_dir
        self._offset = 0

    def post(self, letter: Letter) -> None:
        if self._run_dir is None:
            raise RuntimeError(
                "a forked process reports through the run directory, and this run has none; "
                "return the cost to the parent and record it there"
            )
        inbox.post(self._run_dir, msgspec.to_builtins(letter))

    def collect(self) -> Iterator[Letter]:
        if self._run_dir is None:
            return
        lines, self._offset = inbox.collect(self._run_dir, self._offset)
        for line in lines:
            with suppress(ValueError, RecursionError):
                letter = msgspec.json.decode(line, type=Letter)
                if letter.only_adds():
                    yield letter
