"""Recovers what fullsend does not record of an iteration that was cut short."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import chain

from fullsend_otel._core.state import IterationState
from fullsend_otel._core.usage import NO_USAGE, Counts, Request, Usage, UsageEvent, add_usage
from fullsend_otel._fullsend.source import Source, chunks
from fullsend_otel._sources.documents import Documents
from fullsend_otel._sources.fields import Json, label, table, tables
from fullsend_otel._sources.responses import anthropic_tokens

_SESSION = re.compile(rb'"session_id": ?"([\w-]+)"')


def usage_in_transcripts(source: Source, iteration: IterationState) -> list[UsageEvent]:
    """What Claude Code's transcripts have beyond `iteration`: chiefly its output tokens."""
    session = _SESSION.search(next(source.output(iteration.number), b""))
    messages: dict[str, tuple[str, Usage]] = {}
    tools = set()
    for path in source.transcripts(iteration.number) if session else ():
        for entry in _objects(chunks(path)):
            message = table(entry.get("message"))
            tokens = anthropic_tokens(table(message.get("usage")))
            if session and entry.get("sessionId") == session[1].decode() and tokens.total:
                # Each content block repeats its message, and each iteration the earlier files.
                key = label(message.get("id"))
                if key not in messages or tokens.covers(messages[key][1].tokens):
                    usage = Usage(tokens, turns=int(not entry.get("isSidechain")))
                    messages[key] = label(message.get("model")), usage
                blocks = tables(message.get("content"))
                tools |= {label(b.get("id")) for b in blocks if b.get("type") == "tool_use"}
    models: dict[str, Usage] = {}
    for model, usage in messages.values():
        add_usage(models, model, usage)
    turns, counted = sum(usage.turns for usage in models.values()), iteration.usage
    return [
        Counts(max(0, turns - counted.turns), max(0, len(tools) - counted.tool_calls)),
        *(
            Request(model, missed, turns=0, summed=True)
            for model, usage in models.items()
            if (missed := usage.tokens.beyond(iteration.models.get(model, NO_USAGE).tokens)).total
        ),
    ]


def times_in_output(source: Source, number: int) -> tuple[int, int] | None:
    """The first and last time that the agent printed. A copied file's own date says nothing."""
    seconds = []
    for event in _objects(source.output(number)):
        moment = event.get("timestamp") or table(event.get("message")).get("timestamp")
        with suppress(ValueError, OverflowError):  # pi gives milliseconds
            seconds.append(
                moment / 1e3
                if type(moment) is int
                else datetime.fromisoformat(str(moment)).timestamp()
            )
    seconds = [each for each in seconds if 0 < each < 2**32]
    return (int(min(seconds) * 1e9), int(max(seconds) * 1e9)) if seconds else None


def _objects(content: Iterable[bytes]) -> Iterator[Json]:
    return chain.from_iterable(map(Documents().from_chunk, chain(content, [b"\n"])))
