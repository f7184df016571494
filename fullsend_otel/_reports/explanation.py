"""Why one run cost what it did, from the facts on its calls' spans."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fullsend_otel._core.call_facts import CallFacts
from fullsend_otel._core.text import dollars
from fullsend_otel._core.why import TOKEN_KINDS, Why
from fullsend_otel._stores.metrics import Metrics, beyond
from fullsend_otel._telemetry.call_facts import facts_of
from fullsend_otel._telemetry.reading import Trace
from fullsend_otel._telemetry.spans import is_call

KINDS = TOKEN_KINDS | {"unknown": "not split"}
_MOST_CAUSES = 8
# Less of the spend than this is not worth a line.
_LEAST_SHARE = 0.01


class Explanation:
    """Breaks one run's spend down by kind of token and by cause, from its trace."""

    def __init__(self, run: Metrics, trace: Trace) -> None:
        self._run = run
        self._why = Why()
        # In the order in which they were written, which is the order in which they were read.
        self.calls: list[CallFacts] = [facts_of(s) for s in trace.spans.values() if is_call(s)]
        for call in self.calls:
            self._why.add(call)
        # A run's record has these only once it has ended.
        self._known_kinds = run.usd_by_token_kind or self._why.by_kind
        self._is_metered = any(span.attributes.get("server.port") for span in trace.spans.values())

    @property
    def by_token_kind(self) -> dict[str, float]:
        """The dollars for each kind of token, with any rest of the spend as `unknown`."""
        amounts = [self._known_kinds.get(kind, 0.0) for kind in TOKEN_KINDS]
        return with_the_rest(amounts, self._run.spend_usd)

    def kinds(self) -> list[tuple[float, str]]:
        """Return the dollars and the name of each kind of token, costliest first."""
        return kinds(self._known_kinds, self._run.spend_usd)

    def causes(self) -> list[tuple[float, str]]:
        """Return the dollars and the description of the main causes of the spend."""
        least = self._run.spend_usd * _LEAST_SHARE
        causes = self._why.causes(self._run.retry_usd)
        # A failed request is told of even if it was free.
        return [each for each in causes if each[0] >= least or not each[0]][:_MOST_CAUSES]

    def gaps(self) -> list[str]:
        """Return a phrase for each thing that the run's source of usage did not show."""
        gaps = []
        spend_usd = self._run.spend_usd
        unfollowed = spend_usd - self._why.followed_usd
        if unfollowed > 5 * _LEAST_SHARE * spend_usd:
            gaps.append(
                f"subagents, cache misses and tool results in {dollars(unfollowed)} of the spend, "
                "which was not seen request by request"
            )
        if not self._is_metered and any(miss.cause == "unknown" for miss in self._why.misses()):
            gaps.append("a changed system prompt or tool list, which only --proxy sees")
        return gaps

    def as_json(self) -> dict[str, Any]:
        """Return the value of the key `why` in the JSON that `show` prints."""
        why = self._why
        return {
            "by_token_kind": self.by_token_kind,
            "by_subagent": why.subagents(),
            "cache_misses": why.misses(),
            "tool_results": why.tool_results(),
            "retries": {
                "iterations_usd": self._run.retry_usd,
                "failed_requests": why.failed_requests,
                "failed_requests_usd": why.failed_usd,
            },
            "requests": why.requests,
            "not_shown": self.gaps(),
        }


def kinds(known: Mapping[str, float], spend_usd: float) -> list[tuple[float, str]]:
    """Return the dollars and the name of each kind of token, costliest first.

    Spend beyond the `known` amounts is listed as not split. If none is known, the list is empty.
    """
    found = [(usd, KINDS.get(kind, kind)) for kind, usd in known.items() if usd]
    if not found:
        return []
    if rest := beyond(spend_usd, sum(known.values())):
        found.append((rest, KINDS["unknown"]))
    return sorted(found, reverse=True)


def with_the_rest(amounts: list[float], spend_usd: float) -> dict[str, float]:
    """Return the `amounts` by kind of token, with any rest of the spend as `unknown`."""
    rest = beyond(spend_usd, sum(amounts))
    return dict(zip(TOKEN_KINDS, amounts, strict=True)) | ({"unknown": rest} if rest else {})
