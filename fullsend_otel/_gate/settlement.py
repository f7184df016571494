"""Turns what a reply has told into usage events."""

from __future__ import annotations

from typing import NamedTuple

from msgspec.structs import replace

from fullsend_otel._apis.base import ModelApi
from fullsend_otel._apis.registry import requests_of
from fullsend_otel._apis.reply import Reply
from fullsend_otel._apis.request import ModelRequest
from fullsend_otel._core.price import CAUTIOUS, Price
from fullsend_otel._core.usage import (
    Billing,
    Context,
    Counts,
    Failure,
    Request,
    Sent,
    Unseen,
    Usage,
    UsageEvent,
)
from fullsend_otel._gate.account import Account
from fullsend_otel._gate.memory import Memory
from fullsend_otel._gate.worst_case import WorstCase

NO_USAGE_CAME = Unseen("a model's reply ended before it gave its usage")
_UNREAD = Unseen("a request to a model host got a reply with no usage that can be priced")
# Many bytes to a token, as the figure is a lower bound.
_BYTES_TO_BOOK = 5
_MAX_MARKUP = 10.0


class Settlement(NamedTuple):
    """The usage events to book for one reply, and how sure they are."""

    events: list[UsageEvent]
    # The reply gave its final usage.
    is_final: bool = False
    # What it can have cost with the fees whose price is not known, if it has any.
    with_fees: Usage | None = None


class Settler:
    """Turns one request's reply, or its failure, into usage events."""

    def __init__(
        self,
        account: Account,
        memory: Memory,
        api: ModelApi,
        request: ModelRequest,
        worst: WorstCase,
    ) -> None:
        self._account = account
        self._memory = memory
        self._api = api
        self._request = request
        self._worst = worst

    def settle(self, reply: Reply, start_ns: int) -> Settlement:
        """Return what to book for a reply, and remember what it teaches about later requests.

        A reply that gave no final usage is booked at a lower bound.
        """
        request, memory = self._request, self._memory
        reported = requests_of(reply, request.base_url)
        if request.unknown and not any(each.tokens.total or each.cost_usd for each in reported):
            return Settlement([_UNREAD])  # such as a batch, whose work is still to come
        is_final = bool(reported and reply.complete)
        if not reported:
            likely = self._worst.bound.likely
            reported = [Request(model=reply.model, tokens=likely, cost_usd=reply.cost_usd)]
        first, *others = reported
        events: list[UsageEvent] = [Counts(tool_calls=reply.tool_calls)]
        if is_final:
            memory.bounds.remember(request, self._worst.bound, first)
            memory.longest_reply = max(memory.longest_reply, first.tokens.output)
        elif reply.cost_usd:
            is_final = True
        else:
            written = max(first.tokens.output, reply.written_bytes // _BYTES_TO_BOOK)
            first = replace(first, tokens=replace(first.tokens, output=written))
            events.append(NO_USAGE_CAME)

        asked, given = self._worst.billing, first.billing
        billing = Billing(
            provider=asked.provider,
            service_tier=given.service_tier or asked.service_tier,
            speed=given.speed or asked.speed,
        )
        # A reply names the model behind an alias.
        names = [first.model or request.model, request.model]
        if self._api.priced_as_asked:
            names.reverse()
        model = next((name for name in names if self._account.price(name, billing)), None)
        if not request.fallbacks:
            memory.answered_by[request.model] = model or request.model
        details = {**request.fees, **first.details}
        first = replace(
            first,
            model=model or names[0],
            details=details,
            sent=self._sent(reply.model),
            error="" if is_final else "incomplete",
            context=self._context(),
        )
        calls = [replace(each, billing=billing, start_ns=start_ns) for each in (first, *others)]
        prices = [self._account.price(call.model, call.billing) or CAUTIOUS for call in calls]
        listed_usd = sum(price.of(call) for price, call in zip(prices, calls, strict=True))
        self._learn_markup(calls[0], listed_usd)
        with_fees = _with_unpriced_fees(calls[0], prices[0], listed_usd)
        return Settlement([*calls, *events], is_final, with_fees)

    def failure(self, error: str, start_ns: int) -> Failure:
        """Return the event for a request that failed with this error and gave no usage."""
        failed = Request(self._request.model, turns=0, billing=self._worst.billing, error=error)
        return Failure(replace(failed, start_ns=start_ns, sent=self._sent("")))

    def _sent(self, answering_model: str) -> Sent:
        url = self._request.url
        port = url.port or (443 if url.scheme == "https" else 80)
        return Sent(
            operation=self._api.operation,
            host=url.hostname or "",
            port=port,
            asked_model=self._request.model,
            answering_model=answering_model,
        )

    def _context(self) -> Context | None:
        bound = self._worst.bound
        if self._api.operation != "chat" or not bound.outline.messages:
            return None
        return self._memory.conversations.context_of(self._request, bound)

    def _learn_markup(self, call: Request, listed_usd: float) -> None:
        """Remember how far above the list price a stated cost was, for later worst cases."""
        request, markups = self._request, self._memory.markups
        if call.cost_usd and listed_usd and not request.tools:
            highest = max(markups.get(request.model, 1.0), call.cost_usd / listed_usd)
            markups[request.model] = min(highest, _MAX_MARKUP)


def _with_unpriced_fees(call: Request, price: Price, listed_usd: float) -> Usage | None:
    """Return `listed_usd` plus an allowance for the call's fees that have no price, if any."""
    if call.cost_usd:  # A stated cost includes them.
        return None
    unpriced = price.lacks(call)
    if not unpriced:
        return None
    fees = sum(call.details[unit] * price.allowed_for(unit) for unit in unpriced)
    return Usage(estimated_usd=listed_usd + fees)
