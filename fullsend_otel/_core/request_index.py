"""Remembers a run's requests, so that one which several sources tell of is known to be one."""

from __future__ import annotations

from collections import OrderedDict

from msgspec import Struct

from fullsend_otel._core.calls import Call
from fullsend_otel._core.usage import HTTP, OUTPUT, PROXY, RECORD, WIRE, Request, Usage

MAX_KEYS = 50_000
# Some gateways give every response the same id.
_MAX_PER_KEY = 32


class Seen(Struct, gc=False):
    """One request, and the sources that have told of it."""

    sources: tuple[str, ...]
    # The number of the tally that counts it.
    tally: int
    # The best that the sources other than the output have said of it.
    call: Call | None = None

    @property
    def by_agent(self) -> bool:
        """Whether the agent made the request, and not the caller's own code."""
        return OUTPUT in self.sources or PROXY in self.sources


class RequestIndex:
    """Finds a run's recent requests by response id, or by their counts of tokens."""

    def __init__(self) -> None:
        self._seen: OrderedDict[object, list[Seen]] = OrderedDict()

    def find(self, source: str, request: Request, tally: int) -> Seen | None:
        """Return the known request that `source` is telling of, if any, in tally `tally`."""
        if not (request.id or request.tokens.total):
            return None
        same_id = self._seen.get(request.id) or []
        if source == OUTPUT:
            # A replayed or cached output repeats its ids, so only this iteration's wire matches.
            matches = [seen for seen in same_id if seen.tally == tally or not seen.by_agent]
            return matches[-1] if matches else None
        if source in WIRE:  # whatever its id, a request that was sent is paid for
            matches = [seen for seen in same_id if seen.tally == tally]
            if source == HTTP:  # a caller can record a stream's usage before the stream has ended
                recorded = self._seen.get((_size(request), RECORD), ())
                matches += [s for s in recorded if s.call and s.call.end_ns >= request.start_ns]
            return next((seen for seen in matches if not {*WIRE} & {*seen.sources}), None)
        # Frameworks drop or rewrite ids, so a request on the wire is also known by its size.
        candidates = [*same_id, *self._seen.get(_size(request), ())]
        new_to_source = [seen for seen in candidates if source not in seen.sources]
        for seen in (*new_to_source, *same_id):
            if seen.call and _size(seen.call.usage) == _size(request):
                return seen
        return new_to_source[0] if new_to_source else None

    def add(self, source: str, request: Request, seen: Seen) -> None:
        """Remember a request by its id and, if it came from the wire or `record()`, by its size."""
        keys: list[object] = [request.id] if request.id else []
        if request.tokens.total and source in (*WIRE, RECORD):
            keys.append(_size(request) if source in WIRE else (_size(request), RECORD))
        for key in keys:
            known = self._seen.setdefault(key, [])
            known.append(seen)
            del known[:-_MAX_PER_KEY]
            if len(self._seen) > MAX_KEYS:
                self._seen.popitem(last=False)

    def output_told(self, request_id: str) -> bool:
        """Return whether an agent's output has shown a request with this id."""
        return any(OUTPUT in seen.sources for seen in self._seen.get(request_id, ()))


def _size(used: Request | Usage) -> tuple[int, int]:
    return used.tokens.prompt, used.tokens.output
