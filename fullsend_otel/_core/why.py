"""Adds the facts of a run's calls up to the reasons why it cost what it did."""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

from msgspec import Struct

from fullsend_otel._core.call_facts import CallFacts, ToolResult
from fullsend_otel._core.text import dollars, plural

TOKEN_KINDS = {
    "input": "input",
    "cache_read": "cache reads",
    "cache_write": "cache writes",
    "output": "output",
    "reasoning": "reasoning",
    "fees": "fees",
}
MISS_CAUSES = {
    "model": "another model",
    "tools": "a changed tool list",
    "system_prompt": "a changed system prompt",
    "pause": "a pause longer than the cache lives",
    "unknown": "cause not known",
}
_MOST_RESULTS, _MOST_MISSES, _OPEN_CONVERSATIONS = 20, 10_000, 1000
# With less of the spend than this, a cause says less than the largest kind of token does.
_TELLING_SHARE = 0.2


class Subagent(Struct):
    name: str
    spend_usd: float = 0.0
    requests: int = 0


class Miss(Struct):
    # The place of the request among the run's, from 1.
    request: int
    extra_usd: float
    tokens: int
    cause: str
    subagent: str


class CarriedResult(Struct):
    tool: str
    spend_usd: float
    bytes: int
    tokens: int
    # How many carried it.
    requests: int
    subagent: str


class _Carried:
    """One conversation's tool results. A request adds to the cost of all of them in one step."""

    def __init__(self, subagent: str) -> None:
        self._subagent, self._requests = subagent, 0
        # Each with the number of requests before it, and the place in the prompt where it begins.
        self._results: list[tuple[ToolResult, int]] = []
        self._starts: list[int] = []
        # By how much a token of each result has cost more than one of the result before it.
        self._steps = [0.0]

    def add(self, call: CallFacts) -> None:
        tokens, usd = call.tokens, call.usd_by_kind
        start = tokens.prompt - sum(result.tokens for result in call.results)
        for result in call.results:
            self._results.append((result, self._requests))
            self._starts.append(start)
            self._steps.append(0.0)
            start += result.tokens
        self._requests += 1
        read = usd.get("cache_read", 0.0) / max(1, tokens.cache_read)
        fresh = usd.get("input", 0.0) + usd.get("cache_write", 0.0)
        fresh /= max(1, tokens.prompt - tokens.cache_read)
        # The cache holds the start of a prompt.
        old = len(self._results) - len(call.results)
        self._steps[0] += read
        self._steps[bisect_right(self._starts, tokens.cache_read - 1, 0, old)] += fresh - read
        self._steps[-1] -= fresh

    def results(self) -> Iterator[CarriedResult]:
        for (result, earlier), usd in zip(self._results, accumulate(self._steps), strict=False):
            sizes = result.bytes, result.tokens, self._requests - earlier
            yield CarriedResult(result.tool, usd * result.tokens, *sizes, self._subagent)


class Why:
    def __init__(self) -> None:
        self.by_kind: Counter[str] = Counter()
        self.requests = self.failed_requests = self.cache_misses = 0
        self.failed_usd = self.cache_miss_usd = 0.0
        # The spend of the calls whose conversation is known.
        self.followed_usd = 0.0
        self._subagents: dict[str, Subagent] = {}
        self._misses: list[Miss] = []
        self._carried: dict[int, _Carried] = {}
        self._closed_results: list[CarriedResult] = []

    def add(self, call: CallFacts) -> None:
        self.requests += 1
        self.by_kind.update(call.usd_by_kind)
        if call.failed:
            self.failed_requests += 1
            self.failed_usd += call.spend_usd
        if name := call.subagent:
            subagent = self._subagents.setdefault(name, Subagent(name))
            subagent.spend_usd += call.spend_usd
            subagent.requests += 1
        if miss := call.miss:
            self.cache_misses += 1
            self.cache_miss_usd += miss.extra_usd
            if len(self._misses) < _MOST_MISSES:
                self._misses.append(
                    Miss(self.requests, miss.extra_usd, miss.tokens, miss.cause, name)
                )
        if call.conversation:
            self.followed_usd += call.spend_usd
            self._carry(call)

    def subagents(self) -> list[Subagent]:
        return sorted(self._subagents.values(), key=lambda each: -each.spend_usd)

    def misses(self) -> list[Miss]:
        return sorted(self._misses, key=lambda each: -each.extra_usd)

    def tool_results(self) -> list[CarriedResult]:
        carried = (result for each in self._carried.values() for result in each.results())
        return _costliest([*self._closed_results, *carried])

    def causes(self, retry_usd: float) -> list[tuple[float, str]]:
        """Costliest first. They overlap, as a subagent may have had a cache miss."""
        found = [
            (each.spend_usd, f"subagent {each.name}, {plural(each.requests, 'request')}")
            for each in self.subagents()
        ]
        by_cause: dict[str, list[Miss]] = {}
        for miss in self._misses:
            by_cause.setdefault(miss.cause, []).append(miss)
        for cause, misses in by_cause.items():
            what = (
                f"{len(misses):,} cache misses"
                if misses[1:]
                else f"cache miss at request {misses[0].request:,}"
            )
            usd = sum(miss.extra_usd for miss in misses)
            found.append((usd, f"{what}, beyond a hit: {MISS_CAUSES.get(cause, cause)}"))
        for result in self.tool_results():
            what = f"a {result.bytes / 1000:,.0f} kB result of {result.tool}"
            found.append((result.spend_usd, f"{what}, in {plural(result.requests, 'request')}"))
        if retry_usd:
            found.append((retry_usd, "retries after a failed iteration"))
        if self.failed_requests:
            found.append(
                (self.failed_usd, f"retries: {plural(self.failed_requests, 'failed request')}")
            )
        return sorted(found, key=lambda cause: -cause[0])

    def largest(self, by_kind: Mapping[str, float], retry_usd: float, spend_usd: float) -> str:
        causes = [each for each in self.causes(retry_usd) if each[0] >= spend_usd * _TELLING_SHARE]
        causes = causes or [(usd, TOKEN_KINDS[kind]) for kind, usd in by_kind.items()]
        usd, what = max(causes, default=(0.0, ""))
        return f"{dollars(usd)} for {what}" if usd else ""

    def _carry(self, call: CallFacts) -> None:
        carried = self._carried.pop(call.conversation, None)
        if carried or call.results:
            self._carried[call.conversation] = carried = carried or _Carried(call.subagent)
            carried.add(call)
        if len(self._carried) > _OPEN_CONVERSATIONS:
            oldest = self._carried.pop(next(iter(self._carried)))
            self._closed_results = _costliest([*self._closed_results, *oldest.results()])


def _costliest(results: list[CarriedResult]) -> list[CarriedResult]:
    return heapq.nlargest(_MOST_RESULTS, results, key=lambda result: result.spend_usd)
