"""Breaks a run's cost down by cause: kinds of token, subagents, cache misses and tool results."""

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
_MOST_RESULTS = 20
_MOST_MISSES = 10_000
_OPEN_CONVERSATIONS = 1000
# With less of the spend than this, a cause says less than the largest kind of token does.
_TELLING_SHARE = 0.2


class Subagent(Struct):
    """What one subagent has spent."""

    name: str
    spend_usd: float = 0.0
    requests: int = 0


class Miss(Struct):
    """One cache miss of a run, and what it cost beyond a hit."""

    # The place of the request among the run's, from 1.
    request: int
    extra_usd: float
    tokens: int
    cause: str
    subagent: str


class CarriedResult(Struct):
    """A tool result, and what it has cost in all the prompts that carried it."""

    tool: str
    spend_usd: float
    bytes: int
    tokens: int
    # How many requests had it in their prompt.
    requests: int
    subagent: str


class _Carried:
    """One conversation's tool results. A request adds to the cost of all of them in one step."""

    def __init__(self, subagent: str) -> None:
        self._subagent = subagent
        self._requests = 0
        # Each result, with the number of requests before it.
        self._results: list[tuple[ToolResult, int]] = []
        # The place in the prompt, in tokens, where each result begins.
        self._starts: list[int] = []
        # By how much a token of each result has cost more than one of the result before it.
        self._steps = [0.0]

    def add(self, call: CallFacts) -> None:
        """Take in the conversation's next call: its new results, and what it paid for each."""
        tokens, usd = call.tokens, call.usd_by_kind
        start = tokens.prompt - sum(result.tokens for result in call.results)
        for result in call.results:
            self._results.append((result, self._requests))
            self._starts.append(start)
            self._steps.append(0.0)
            start += result.tokens
        self._requests += 1
        # What this call paid for one token from the cache, and for one that was not in it.
        read = usd.get("cache_read", 0.0) / max(1, tokens.cache_read)
        fresh = usd.get("input", 0.0) + usd.get("cache_write", 0.0)
        fresh /= max(1, tokens.prompt - tokens.cache_read)
        # The cache holds the start of a prompt.
        old = len(self._results) - len(call.results)
        first_uncached = bisect_right(self._starts, tokens.cache_read - 1, hi=old)
        self._steps[0] += read
        self._steps[first_uncached] += fresh - read
        self._steps[-1] -= fresh

    def results(self) -> Iterator[CarriedResult]:
        """Yield each result with its cost so far."""
        for (result, earlier), usd in zip(self._results, accumulate(self._steps), strict=False):
            yield CarriedResult(
                tool=result.tool,
                spend_usd=usd * result.tokens,
                bytes=result.bytes,
                tokens=result.tokens,
                requests=self._requests - earlier,
                subagent=self._subagent,
            )


class Why:
    """A run's cost by cause, added up from the facts of its calls."""

    def __init__(self) -> None:
        self.by_kind: Counter[str] = Counter()
        self.requests = 0
        self.failed_requests = 0
        self.failed_usd = 0.0
        self.cache_misses = 0
        self.cache_miss_usd = 0.0
        # The spend of the calls whose conversation is known.
        self.followed_usd = 0.0
        self._subagents: dict[str, Subagent] = {}
        self._misses: list[Miss] = []
        self._carried: dict[int, _Carried] = {}
        self._closed_results: list[CarriedResult] = []

    def add(self, call: CallFacts) -> None:
        """Count the run's next call."""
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
                    Miss(
                        request=self.requests,
                        extra_usd=miss.extra_usd,
                        tokens=miss.tokens,
                        cause=miss.cause,
                        subagent=name,
                    )
                )
        if call.conversation:
            self.followed_usd += call.spend_usd
            self._carry(call)

    def subagents(self) -> list[Subagent]:
        """Return the subagents, the costliest first."""
        return sorted(self._subagents.values(), key=lambda each: -each.spend_usd)

    def misses(self) -> list[Miss]:
        """Return the cache misses, the costliest first."""
        return sorted(self._misses, key=lambda each: -each.extra_usd)

    def tool_results(self) -> list[CarriedResult]:
        """Return the twenty costliest tool results, in that order."""
        carried = (result for each in self._carried.values() for result in each.results())
        return _costliest([*self._closed_results, *carried])

    def causes(self, retry_usd: float) -> list[tuple[float, str]]:
        """Return the dollars and a description of each cause, the costliest first.

        They overlap, as a subagent may have had a cache miss.
        """
        found = [
            (each.spend_usd, f"subagent {each.name}, {plural(each.requests, 'request')}")
            for each in self.subagents()
        ]
        by_cause: dict[str, list[Miss]] = {}
        for miss in self._misses:
            by_cause.setdefault(miss.cause, []).append(miss)
        for cause, misses in by_cause.items():
            if len(misses) > 1:
                what = f"{len(misses):,} cache misses"
            else:
                what = f"cache miss at request {misses[0].request:,}"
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
        """Describe the largest cause or, if none stands out, the costliest kind of token."""
        causes = [each for each in self.causes(retry_usd) if each[0] >= spend_usd * _TELLING_SHARE]
        causes = causes or [(usd, TOKEN_KINDS[kind]) for kind, usd in by_kind.items()]
        usd, what = max(causes, default=(0.0, ""))
        return f"{dollars(usd)} for {what}" if usd else ""

    def _carry(self, call: CallFacts) -> None:
        """Charge a call to the tool results that its conversation carries."""
        carried = self._carried.pop(call.conversation, None)
        if carried or call.results:
            carried = carried or _Carried(call.subagent)
            self._carried[call.conversation] = carried
            carried.add(call)
        if len(self._carried) > _OPEN_CONVERSATIONS:
            oldest = self._carried.pop(next(iter(self._carried)))
            self._closed_results = _costliest([*self._closed_results, *oldest.results()])


def _costliest(results: list[CarriedResult]) -> list[CarriedResult]:
    return heapq.nlargest(_MOST_RESULTS, results, key=lambda result: result.spend_usd)
