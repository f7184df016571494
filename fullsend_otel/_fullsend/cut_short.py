"""Recovers what fullsend does not record of an iteration that was cut short."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from fullsend_otel._apis.anthropic import anthropic_tokens
from fullsend_otel._core.fields import Json, label, table
from fullsend_otel._core.usage import Mark, Report, Request, Tokens, Unseen, UsageEvent
from fullsend_otel._fullsend.upstream_run import UpstreamRun, chunks
from fullsend_otel._sources.base import Invocation
from fullsend_otel._sources.documents import Documents
from fullsend_otel._sources.stream import Stream


class OutputAndTranscripts(Stream):
    """Claude Code's output gives its output tokens only at the end. Its transcripts have them."""

    def __init__(self, invocation: Invocation, transcripts: Callable[[], list[Path]]) -> None:
        super().__init__(invocation)
        self._transcripts, self._reported, self._closed = transcripts, False, False
        self._requests: dict[str, Request] = {}

    def feed(self, chunk: bytes) -> list[UsageEvent]:
        return self._noted(super().feed(chunk))

    def close(self) -> list[UsageEvent]:
        if self._closed:
            return []
        self._closed, events = True, self._noted(super().close())
        if self._reported or not self.session:
            return events
        requests, confirmed = self._requests, set()
        # Each content block repeats its message, and each iteration the earlier ones' files.
        for entry in chain.from_iterable(_objects(chunks(path)) for path in self._transcripts()):
            message = table(entry.get("message"))
            key, tokens = label(message.get("id")), anthropic_tokens(table(message.get("usage")))
            if entry.get("sessionId") == self.session and tokens.output > 1:  # 1 is a placeholder
                new = Request(label(message.get("model")), turns=int(not entry.get("isSidechain")))
                known = requests.get(key, new)
                requests[key] = replace(known, tokens=known.tokens + tokens.beyond(known.tokens))
                confirmed.add(key)
        if not confirmed:
            return events
        if confirmed == requests.keys():
            events = [event for event in events if not isinstance(event, Unseen)]
        listed, models = list(requests.values()), {each.model for each in requests.values()}
        used = {m: (sum((r.tokens for r in listed if r.model == m), Tokens()), 0.0) for m in models}
        turns, batches = sum(each.turns for each in listed), {each.batch for each in listed}
        return [*events, Report(None, used, turns, batches, billing=listed[0].billing)]

    def _noted(self, events: list[UsageEvent]) -> list[UsageEvent]:
        for event in events:
            if isinstance(event, Mark) and not event.is_total:  # The agent was started again.
                self._requests, self._reported = {}, False
            elif isinstance(event, Request) and event.id:
                self._requests[event.id] = event
            self._reported |= isinstance(event, Report)
        return events


def times_in_output(upstream: UpstreamRun, number: int) -> tuple[int, int] | None:
    """The first and last time that the agent printed. A copied file's own date says nothing."""
    seconds = []
    for event in _objects(upstream.output(number)):
        at = event.get("timestamp") or table(event.get("message")).get("timestamp")
        with suppress(ValueError, OverflowError):  # pi gives milliseconds
            seconds += [
                at / 1e3 if type(at) is int else datetime.fromisoformat(str(at)).timestamp()
            ]
    seconds = [each for each in seconds if 0 < each < 2**32]
    return (int(min(seconds) * 1e9), int(max(seconds) * 1e9)) if seconds else None


def _objects(content: Iterable[bytes]) -> Iterator[Json]:
    found = chain.from_iterable(map(Documents().from_chunk, chain(content, [b"\n"])))
    return (each for each in found if isinstance(each, dict))
