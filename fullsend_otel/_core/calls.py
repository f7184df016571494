"""An iteration's model calls and tool calls, one by one, as its spans show them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from fullsend_otel._core.price import split
from fullsend_otel._core.usage import NO_USAGE, Request, Usage

# How many of an iteration's calls are kept for spans of their own.
MAX_CALLS = 10_000
MAX_TOOLS = 1024


class Call(Struct, gc=False):
    """A priced model call with its times, from which a span is made."""

    model: str
    usage: Usage
    start_ns: int
    end_ns: int
    # It carries tokens that the runtime reported only as a total.
    remainder: bool = False
    # It has a span already.
    traced: bool = False
    request: Request = Request()

    def merged(self, other: Call) -> Call:
        """Return this call, completed with what another source knows of it."""
        model = other.model if self.usage.unpriced_tokens else self.model
        usage = self.usage.best(other.usage)
        traced = self.traced or other.traced
        request = other.request if other.request.sent else self.request
        return replace(self, model=model, usage=usage, traced=traced, request=request)


class Tool(Struct, gc=False):
    """A tool call with its times, from which a span is made. `end_ns` is 0 until it ends."""

    name: str
    start_ns: int
    end_ns: int = 0
    failed: bool = False


def reconcile(
    calls: Sequence[Call],
    models: Mapping[str, Usage],
    traced: Mapping[str, Usage],
    start_ns: int,
    end_ns: int,
) -> list[Call]:
    """Return calls that add up to the totals in `models`, less the usage that is `traced` already.

    They are copies of `calls` with their costs scaled to fit, and for each model one more call for
    the tokens that those leave out.
    """
    by_model: dict[str, list[Call]] = {}
    for call in calls[: max(0, MAX_CALLS - len(models))]:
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
        if len(own) == 1 and not rest.tokens.prompt:
            own[0].usage += rest  # output counts that came late, and can only be this call's
        elif rest.tokens.total:
            rest_start_ns = own[-1].end_ns if own else start_ns
            own.append(Call(model, rest, rest_start_ns, end_ns, remainder=True))
        weights = [
            call.usage.spend_usd if seen.spend_usd else call.usage.tokens.total for call in own
        ]
        for call, cost in zip(own, split(spend, weights), strict=True):
            call.usage = Usage(
                call.usage.tokens, reported_usd=cost, unpriced_tokens=total.unpriced_tokens
            )
        listed += own
    if len(listed) > MAX_CALLS:
        rest = sum((call.usage for call in listed[MAX_CALLS - 1 :]), NO_USAGE)
        listed[MAX_CALLS - 1 :] = [Call("", rest, start_ns, end_ns, remainder=True)]
    return sorted(listed, key=lambda call: call.start_ns)
