"""Lists an iteration's model calls so that their tokens and dollars add up to its totals."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from fullsend_otel._core.tally import MAX_DETAILS, Call, split
from fullsend_otel._core.usage import NO_USAGE, Usage


def reconcile(
    calls: Sequence[Call],
    models: Mapping[str, Usage],
    traced: Mapping[str, Usage],
    start_ns: int,
    end_ns: int,
) -> list[Call]:
    """At most `MAX_DETAILS` calls: those seen, and per model one for what they leave out."""
    by_model: dict[str, list[Call]] = {}
    for call in calls[: max(0, MAX_DETAILS - len(models))]:
        by_model.setdefault(call.model, []).append(replace(call))
    listed: list[Call] = []
    for model, total in models.items():
        elsewhere = traced.get(model, NO_USAGE)
        tokens = total.tokens.beyond(elsewhere.tokens)
        if not tokens.total:
            continue
        own = by_model.get(model, [])
        seen = sum((call.usage for call in own), NO_USAGE)
        if not tokens.covers(seen.tokens):
            own, seen = [], NO_USAGE
        spend = max(0.0, total.spend_usd - elsewhere.spend_usd)
        rest = Usage(tokens.beyond(seen.tokens), estimated_usd=max(0.0, spend - seen.spend_usd))
        if rest.tokens.prompt or not own:
            own.append(Call(model, rest, own[-1].end_ns if own else start_ns, end_ns, True))
        elif rest.tokens.output or rest.tokens.reasoning:
            # No request is missing, only output counts that came too late to be told apart.
            own[-1].usage += rest
            own[-1].remainder = True
        weights = [
            call.usage.spend_usd if seen.spend_usd else call.usage.tokens.total for call in own
        ]
        for call, cost in zip(own, split(spend, weights), strict=True):
            call.usage = Usage(call.usage.tokens, cost, unpriced_tokens=total.unpriced_tokens)
        listed += own
    if len(listed) > MAX_DETAILS:
        rest = sum((call.usage for call in listed[MAX_DETAILS - 1 :]), NO_USAGE)
        listed[MAX_DETAILS - 1 :] = [Call("", rest, start_ns, end_ns, True)]
    return sorted(listed, key=lambda call: call.start_ns)
