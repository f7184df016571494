"""Hands each event of an agent's output to the runtime that printed it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import PurePath

from fullsend_otel._core.usage import Notice, RunningTotal, UsageEvent
from fullsend_otel._sources import RUNTIMES
from fullsend_otel._sources.base import Invocation, Runtime
from fullsend_otel._sources.documents import MAX_LINE_BYTES, Documents
from fullsend_otel._sources.fields import Json, money

_LONG_LINE = Notice(
    f"a line of the agent's output is over {MAX_LINE_BYTES >> 20} MiB and was not read; "
    "any cost in it is not counted"
)
_NOT_AN_AMOUNT = Notice("the agent printed a total_cost_usd that is not an amount; it is ignored")
_RESTARTED = Notice(
    "the agent's total_cost_usd went down; it should be a running total, so the earlier figure "
    "is counted as well"
)


def runtime_of_command(argv: Sequence[str]) -> type[Runtime] | None:
    return RUNTIMES.get(PurePath(argv[0]).name) if argv else None


class Stream:
    def __init__(self, invocation: Invocation, forced: str | None = None) -> None:
        self.invocation = invocation
        self.runtime = RUNTIMES[forced](invocation) if forced else None
        self._candidates = [] if forced else list(RUNTIMES.values())
        # A script may run several agents in turn.
        self._readers = {self.runtime.name: self.runtime} if self.runtime else {}
        self._documents = Documents()
        self._earlier_totals = self._running_total = 0.0
        self.recognised = False

    @property
    def error(self) -> str:
        return self.runtime.error if self.runtime and self.recognised else ""

    def feed(self, chunk: bytes) -> Iterator[UsageEvent]:
        for event in self._documents.from_chunk(chunk):
            kind = event.get("type")
            if type(kind) is not str:
                kind = ""
            runtime = self.runtime
            # Only Claude Code's `result` means something else by this key.
            plain = kind != "result" and "total_cost_usd" in event
            if not plain and (
                (runtime and runtime.recognises(kind, event))
                or (runtime := self._switch(kind, event))
            ):
                self.recognised = True
                yield from runtime.read(kind, event)
            elif "total_cost_usd" in event:
                yield from self._plain_total(money(event["total_cost_usd"]))
            elif self.runtime:
                yield from self.runtime.read(kind, event)
        if self._documents.skipped_long_line:
            self._documents.skipped_long_line = False
            yield _LONG_LINE

    def poll(self) -> Iterator[UsageEvent]:
        for runtime in self._readers.values():
            yield from runtime.poll()

    def close(self) -> Iterator[UsageEvent]:
        yield from self.feed(b"\n")
        if self.recognised:
            for runtime in self._readers.values():
                yield from runtime.close()

    def _switch(self, kind: str, event: Json) -> Runtime | None:
        for candidate in self._candidates:
            if candidate.recognises(kind, event):
                if candidate.name not in self._readers:
                    self._readers[candidate.name] = candidate(self.invocation)
                self.runtime = self._readers[candidate.name]
                return self.runtime
        return None

    def _plain_total(self, total: float | None) -> Iterator[UsageEvent]:
        if total is None:
            yield _NOT_AN_AMOUNT
            return
        if total < self._running_total:
            self._earlier_totals += self._running_total
            yield _RESTARTED
        self._running_total = total
        yield RunningTotal(self._earlier_totals + total)
