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
    """Reads an agent's output, and completes it from the transcripts if it has no result.

    Claude Code's output gives its output tokens only at the end. Its transcripts have them.
    """

    def __init__(self, invocation: Invocation, transcripts: Callable[[], list[Path]]) -> None:
        super().__init__(invocation)
        self._transcripts = transcripts
        self._reported = False
        self._closed = False
        self._requests: dict[str, Request] = {}

    def feed(self, chunk: bytes) -> list[UsageEvent]:
        return self._remember(super().feed(chunk))

    def close(self) -> list[UsageEvent]:
        if self._closed:
            return []
        self._closed = True
        events = self._remember(super().close())
        if self._reported or not self.session:
            return events
        requests = self._requests
        confirmed = set()
        # Each content block repeats its message, and each iteration the earlier ones' files.
        for entry in chain.from_iterable(_objects(chunks(path)) for path in self._transcripts()):
            message = table(entry.get("message"))
            key = label(message.get("id"))
            tokens = anthropic_tokens(table(message.get("usage")))
            if entry.get("sessionId") == self.session and tokens.output > 1:  # 1 is a placeholder
                turns = 0 if entry.get("isSidechain") else 1
                new = Request(label(message.get("model")), turns=turns)
                known = requests.get(key, new)
                requests[key] = replace(known, tokens=known.tokens + tokens.beyond(known.tokens))
                confirmed.add(key)
        if not confirmed:
            return events
        if confirmed == requests.keys():
            events = [event for event in events if not isinstance(event, Unseen)]
        return [*events, _totals_of(list(requests.values()))]

    def _remember(self, events: list[UsageEvent]) -> list[UsageEvent]:
        """Keep the requests among `events`, note whether a result came, and return `events`."""
        for event in events:
            if isinstance(event, Mark) and not event.is_total:  # The agent was started again.
                self._requests = {}
                self._reported = False
            elif isinstance(event, Request) and event.id:
                self._requests[event.id] = event
            elif isinstance(event, Report):
                self._reported = True
        return events


def _totals_of(requests: list[Request]) -> Report:
    """Return totals that replace `requests`, as the agent's result would, but with no cost."""
    tokens: dict[str, Tokens] = {}
    for request in requests:
        tokens[request.model] = tokens.get(request.model, Tokens()) + request.tokens
    return Report(
        cost_usd=None,
        models={model: (used, 0.0) for model, used in tokens.items()},
        turns=sum(request.turns for request in requests),
        batches={request.batch for request in requests},
        billing=requests[0].billing,
    )


def times_in_output(upstream: UpstreamRun, number: int) -> tuple[int, int] | None:
    """Return the first and last time in an iteration's output, in nanoseconds, if it has any.

    The file's own date says nothing, as the file may be a copy.
    """
    seconds = []
    for event in _objects(upstream.output(number)):
        at = event.get("timestamp") or table(event.get("message")).get("timestamp")
        with suppress(ValueError, OverflowError):
            if type(at) is int:  # pi gives milliseconds
                seconds.append(at / 1e3)
            else:
                seconds.append(datetime.fromisoformat(str(at)).timestamp())
    seconds = [each for each in seconds if 0 < each < 2**32]
    return (int(min(seconds) * 1e9), int(max(seconds) * 1e9)) if seconds else None


def _objects(content: Iterable[bytes]) -> Iterator[Json]:
    """Yield each JSON object in a file's chunks."""
    found = chain.from_iterable(map(Documents().from_chunk, chain(content, [b"\n"])))
    return (each for each in found if isinstance(each, dict))
