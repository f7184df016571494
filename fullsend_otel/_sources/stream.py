"""Hands each event of an agent's output to the runtime that printed it."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence

from fullsend_otel._core.usage import Notice, RunningTotal, Unseen, UsageEvent
from fullsend_otel._sources import RUNTIMES
from fullsend_otel._sources.base import Invocation, Runtime, Said
from fullsend_otel._sources.documents import Documents, Found, Inline, Torn
from fullsend_otel._sources.fields import Json, money
from fullsend_otel._sources.launchers import launched
from fullsend_otel._sources.recent import Recent

_TOTAL = "total_cost_usd"
# Beside an agent's output, a total with any other field is taken for data that an answer quotes.
_FIELDS_OF_A_TOTAL = frozenset(
    {_TOTAL, "type", "model", "usage", "num_turns", "session_id", "duration_ms", "timestamp"}
)
_TORN = Unseen("a line of the agent's output that held usage is torn, and could not be read")
_QUOTED = Notice(
    "the output has a total_cost_usd that looks like quoted data, and it is not counted; to report "
    'a cost, print {"total_cost_usd": N} alone on a line'
)
_NOT_AN_AMOUNT = Notice("the agent printed a total_cost_usd that is not an amount; it is ignored")
_RESTARTED = Notice(
    "the agent's total_cost_usd went down; it should be a running total, so the earlier figure "
    "is counted as well"
)


def runtime_of_command(argv: Sequence[str]) -> type[Runtime] | None:
    """The agent that the command line runs, unless it is behind a script."""
    return RUNTIMES.get(launched(argv)[0])


class Stream:
    def __init__(self, invocation: Invocation, forced: str | None = None) -> None:
        self.invocation = invocation
        self.runtime = RUNTIMES[forced](invocation) if forced else None
        self.recognised = False
        self._candidates = [] if forced else list(RUNTIMES.values())
        # A script may run several agents in turn.
        self._readers = {self.runtime.name: self.runtime} if self.runtime else {}
        self._documents = Documents()
        self._seen = Recent()
        self._said: list[Said] | None = None
        self._earlier_totals = self._running_total = 0.0

    @property
    def error(self) -> str:
        return self.runtime.error if self.runtime and self.recognised else ""

    def narrate(self) -> list[Said]:
        """From now on, what the output says is added to this list, for the caller to empty."""
        self._said, self._documents.keep_text = [], True
        return self._said

    def feed(self, chunk: bytes) -> list[UsageEvent]:
        return self._read(self._documents.from_chunk(chunk))

    def poll(self) -> list[UsageEvent]:
        events = self._read(self._documents.overdue())
        return events + [event for runtime in self._readers.values() for event in runtime.poll()]

    def close(self) -> list[UsageEvent]:
        events = self._read(self._documents.close())
        for runtime in self._readers.values() if self.recognised else ():
            events += runtime.close()
        return events

    def _read(self, found: Iterable[Found]) -> list[UsageEvent]:
        events: list[UsageEvent] = []
        for each in found:
            if isinstance(each, dict):
                events += self._event(each)
            elif isinstance(each, Inline):
                events += self._event(each.event, inline=True, in_sentence=each.in_sentence)
            elif isinstance(each, Torn):
                events += [_TORN] if self.runtime or each.names_a_total else []
            elif not isinstance(each, str):
                events.append(each)
            elif self._said is not None:
                self._said.append(Said("text", each))
        return events

    def _event(
        self, event: Json, inline: bool = False, in_sentence: bool = False
    ) -> Iterable[UsageEvent]:
        kind = event.get("type")
        if type(kind) is not str:
            kind = ""
        # Only Claude Code's `result` means something else by this key.
        if _TOTAL in event and kind != "result":
            doubtful = inline or self.runtime or runtime_of_command(self.invocation.argv)
            if in_sentence or (doubtful and not _FIELDS_OF_A_TOTAL.issuperset(event)):
                return [_QUOTED]
            return self._plain_total(money(event[_TOTAL]))
        runtime = self.runtime
        known = runtime is not None and runtime.recognises(kind, event)
        if not known and (other := self._reader_of(kind, event)):
            runtime, known = other, True
        if not known and _TOTAL in event:
            return self._plain_total(money(event[_TOTAL]))
        if runtime is None:
            if self._said is not None:
                self._said.append(Said("text", json.dumps(event)))
            return ()
        identity = runtime.identity(kind, event)
        # Progress text can look like a sentence too, so an event with an id of its own counts.
        if in_sentence and identity is None and not self._expected(runtime):
            return [_QUOTED] if _TOTAL in event else []
        if identity is not None and self._seen.count(identity) > 1:
            return ()
        if known:
            self.runtime = self._readers[runtime.name] = runtime
            self.recognised = True
        if self._said is not None:
            self._said += runtime.narrate(kind, event)
        return runtime.read(kind, event)

    def _expected(self, runtime: Runtime) -> bool:
        return runtime is self.runtime and self.recognised and not runtime.finished

    def _reader_of(self, kind: str, event: Json) -> Runtime | None:
        for candidate in self._candidates:
            if candidate.recognises(kind, event):
                return self._readers.get(candidate.name) or candidate(self.invocation)
        return None

    def _plain_total(self, total: float | None) -> list[UsageEvent]:
        if total is None:
            return [_NOT_AN_AMOUNT]
        before, notices = self._running_total, []
        if total < before and _is_rounding(before, total):
            total = before
        elif total < before:
            self._earlier_totals += before
            notices.append(_RESTARTED)
        self._running_total = total
        return [*notices, RunningTotal(self._earlier_totals + total)]


def _is_rounding(before: float, after: float) -> bool:
    """Whether `after` is `before` summed in another order, or cut to cents or finer."""
    return math.isclose(before, after, rel_tol=1e-4) or (
        after > 0.9 * before
        and any(
            after == round(after, places) and before - after < 10**-places for places in range(2, 7)
        )
    )
