"""What other processes leave for a run: forked workers, inner runs and the hook."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import astuple

from fullsend_otel._core import announcements
from fullsend_otel._core.usage import (
    NO_USAGE,
    OUTPUT,
    PROXY,
    RECORD,
    Counts,
    InnerUsage,
    Request,
    Unseen,
    UsageEvent,
)
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.observer import Observer
from fullsend_otel._stores import inbox

# In our words and not the sender's, since the agent can write to the inbox too.
_UNSEEN = Unseen("a run or process inside this one did not learn all of its cost")


class Message(msgspec.Struct, omit_defaults=True):
    source: str = RECORD
    request: Request | None = None
    inner: InnerUsage | None = None
    tool_calls: int = 0
    unseen: bool = False
    denied_tool: str = ""
    denied_by: str = ""

    def events(self) -> list[UsageEvent]:
        counts = self.tool_calls and Counts(tool_calls=self.tool_calls)
        return [
            each for each in (self.request, self.inner, counts, self.unseen and _UNSEEN) if each
        ]

    def only_adds(self) -> bool:
        """The agent must not be able to win back budget."""
        request, inner = self.request or Request(), self.inner.usage if self.inner else NO_USAGE
        figures = [*astuple(request.tokens), request.cost_usd or 0, request.turns, self.tool_calls]
        figures += [request.web_searches, request.file_searches, *astuple(inner.tokens)]
        figures += [inner.reported_usd, inner.spend_usd + 1e-12, *astuple(inner)[3:]]
        return min(figures) >= 0 and self.source not in (OUTPUT, PROXY)


class Inbox:
    def __init__(self, run_dir: Path | None) -> None:
        self._run_dir = run_dir
        self._offset = 0

    def post(self, source: str, events: Iterable[UsageEvent]) -> None:
        if self._run_dir is None:
            raise RuntimeError(
                "a forked process reports through the run directory, and this run has none; "
                "return the cost to the parent and record it there"
            )
        for event in events:
            message = Message(
                source,
                event if isinstance(event, Request) else None,
                event if isinstance(event, InnerUsage) else None,
                event.tool_calls if isinstance(event, Counts) else 0,
                isinstance(event, Unseen),
            )
            inbox.post(self._run_dir, msgspec.to_builtins(message))

    def collect(self) -> Iterator[Message]:
        if self._run_dir is None:
            return
        lines, self._offset = inbox.collect(self._run_dir, self._offset)
        for line in lines:
            with suppress(ValueError, RecursionError):
                message = msgspec.json.decode(line, type=Message)
                if message.only_adds():
                    yield message


class InboxReader(Observer):
    def __init__(self, run: LiveRun) -> None:
        self._run, self._inbox = run, Inbox(run.recorder.path)

    def poll(self) -> None:
        for message in self._inbox.collect():
            if message.denied_by:
                tool, limit = message.denied_tool[:200], message.denied_by[:20]
                self._run.announce(announcements.tool_denied(tool, limit))
            else:
                self._run.charge(self._run.current, message.events(), message.source)
