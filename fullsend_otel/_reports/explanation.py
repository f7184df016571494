"""Explains one run from its spans: its causes of cost and its steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from fullsend_otel._breakdown import (
    MISS_CAUSES,
    TOKEN_KINDS,
    TOOL_RESULT,
    CallFacts,
    CostBreakdown,
    facts_of,
)
from fullsend_otel._core.text import dollars, plural
from fullsend_otel._stores.run_record import RunRecord, beyond
from fullsend_otel._telemetry.spans import Span, Trace, is_call, number_attribute, text_attribute

# --------------------------------------------------------------------------------------------------
# Why one run cost what it did, from the facts on its calls' spans.

KINDS = TOKEN_KINDS | {"unknown": "not split"}
_MOST_CAUSES = 8
# Less of the spend than this is not worth a line.
_LEAST_SHARE = 0.01


class Explanation:
    """Breaks one run's spend down by kind of token and by cause, from its trace."""

    def __init__(self, run: RunRecord, trace: Trace) -> None:
        self._run = run
        self._why = CostBreakdown()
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


# --------------------------------------------------------------------------------------------------
# A run's spans as a tree of what took the time and what cost the money.

# These spans carry events for alerts, and stand for no work.
_NOT_STEPS = ("progress", "budget_warning", "shared_budget")
_REMAINDER = "fullsend.usage.remainder"
_LEAST_USD = 1e-10
# Other events are shown by their names. The first would contradict an estimate beside it.
_EVENTS = {"zero_cost": "no cost reported", TOOL_RESULT: ""}


class Step(Struct, gc=False):
    """One row of a run's tree: the run, an iteration, a validation, a subagent or a call."""

    # 0 for the run, 1 for an iteration or a validation, 2 for a call, and 3 for a subagent's call.
    depth: int
    # The first word of its span's name, such as agent or execute_tool. Any model call is chat.
    kind: str
    title: str
    start_ns: int
    end_ns: int
    failed: bool
    spend_usd: float = 0.0
    # Empty for a step that costs nothing by itself.
    cost_source: str = ""
    notes: str = ""


def steps_of(trace: Trace) -> list[Step]:
    """Return the trace's steps, each followed by those inside it, or none if it has no root."""
    below: dict[str, list[Span]] = defaultdict(list)
    for span in sorted(trace.spans.values(), key=lambda span: span.start_ns):
        if span.name not in _NOT_STEPS:
            below[span.parent_id].append(span)
    steps = []
    for root in trace.named("run")[:1]:
        steps.append(_step(root, 0))
        for span in below[root.span_id]:
            steps.append(_step(span, 1))
            if span.span_id in below:
                steps += _calls(span, below, steps[-1].cost_source)
    return steps


def _calls(iteration: Span, below: dict[str, list[Span]], cost_source: str) -> Iterator[Step]:
    """Yield the steps inside an iteration: its calls, and each subagent with its own.

    A remainder holds usage that the agent gave only as a total, so it is not shown as a request.
    Some of it may belong to any other request to that model, whose figures are then lower bounds.
    """
    groups = [(span, below.get(span.span_id, [])) for span in below[iteration.span_id]]
    spans = [each for span, inside in groups for each in (span, *inside)]
    with_remainder = {span.name for span in spans if span.attributes.get(_REMAINDER)}
    with_requests = {span.name for span in spans if not span.attributes.get(_REMAINDER)}

    def call(span: Span, depth: int) -> Step:
        remainder = span.attributes.get(_REMAINDER)
        is_lower_bound = span.name in with_remainder and not remainder
        step = _step(span, depth, "at least " if is_lower_bound else "")
        if step.kind == "chat":
            usd = span.attributes.get("fullsend.request.spend_usd")
            step.spend_usd = _usd(span, "fullsend.request.spend_usd")
            step.cost_source = "unknown" if is_lower_bound or usd is None else cost_source
        if step.failed and not step.spend_usd:
            step.cost_source = ""
        if remainder and span.name in with_requests:
            step.kind = "remainder"
            step.title = f"rest of {span.name[len('chat ') :] or 'the usage'}"
            step.notes += ", not known for each request"
        elif remainder:
            step.title += ", all requests"
        return step

    for span, inside in groups:
        step = call(span, depth=2)
        requests = [call(each, depth=3) for each in inside]
        if requests:
            step.title = f"subagent {text_attribute(span.attributes, 'fullsend.subagent')}"
            step.spend_usd = sum(each.spend_usd for each in requests)
            is_lower_bound = any(each.cost_source == "unknown" for each in requests)
            step.cost_source = "unknown" if is_lower_bound else cost_source
            step.notes = plural(len(requests), "request")
        yield from (step, *requests)


def _step(span: Span, depth: int, at_least: str = "") -> Step:
    kind = "chat" if is_call(span) else span.name.partition(" ")[0]
    facts = span.attributes
    step = Step(
        depth=depth,
        kind=kind,
        title=span.name,
        start_ns=span.start_ns,
        end_ns=span.end_ns,
        failed=bool(span.error),
    )
    if kind in ("run", "agent"):
        key = "fullsend.spend_usd" if kind == "run" else "fullsend.iteration.spend_usd"
        step.spend_usd = _usd(span, key)
        step.cost_source = text_attribute(facts, "fullsend.cost_source") or "unknown"
    if kind == "agent":
        step.title = f"agent, iteration {number_attribute(facts, 'iteration')}"
    usage = "gen_ai.usage" if kind == "chat" else "fullsend.usage"
    tokens = int(
        number_attribute(facts, f"{usage}.input_tokens")
        + number_attribute(facts, f"{usage}.output_tokens")
    )
    notes = [at_least + plural(tokens, "token") if tokens else "", span.error]
    if extra_usd := number_attribute(facts, "fullsend.cache_miss.extra_usd"):
        cause = text_attribute(facts, "fullsend.cache_miss.cause")
        notes.append(f"cache miss, {dollars(extra_usd)} extra: {MISS_CAUSES.get(cause, cause)}")
    notes += dict.fromkeys(
        _EVENTS.get(each.name, each.name.replace("_", " ")) for each in span.events
    )
    step.notes = ", ".join(filter(None, notes))
    return step


def _usd(span: Span, key: str) -> float:
    usd = number_attribute(span.attributes, key)
    return usd if usd > _LEAST_USD else 0.0  # less is the residue of a subtraction
