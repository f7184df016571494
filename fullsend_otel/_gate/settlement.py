"""Turns what a reply has told into usage events."""

from __future__ import annotations

from typing import NamedTuple

from msgspec.structs import replace

from fullsend_otel._apis.base import ModelApi
from fullsend_otel._apis.registry import requests_of
from fullsend_otel._apis.reply import Reply
from fullsend_otel._apis.request import ModelRequest
from fullsend_otel._core.price import CAUTIOUS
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
# Many bytes to a token, as the figure is a floor.
_BYTES_TO_BOOK = 5
_MAX_MARKUP = 10.0


class Settlement(NamedTuple):
    events: list[UsageEvent]
    # The reply gave its final usage.
    is_final: bool = False
    # What it can have cost with the fees whose price is not known, if it has any.
    with_fees: Usage | None = None


class Settler:
    def __init__(
        self,
        account: Account,
        memory: Memory,
        api: ModelApi,
        request: ModelRequest,
        worst: WorstCase,
    ) -> None:
        self._account, self._memory, self._api = account, memory, api
        self._request, self._worst = request, worst

    def settle(self, reply: Reply, start_ns: int) -> Settlement:
        request, memory = self._request, self._memory
        told = requests_of(reply, request.base_url)
        if request.unknown and not any(each.tokens.total or each.cost_usd for each in told):
            return Settlement([_UNREAD])  # such as a batch, whose work is still to come
        is_final = bool(told and reply.complete)
        first, *others = told or [Request(reply.model, self._worst.bound.likely, reply.cost_usd)]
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
        tier, speed = given.service_tier or asked.service_tier, given.speed or asked.speed
        billing = Billing(asked.provider, tier, speed)
        # A reply names the model behind an alias.
        names = [first.model or request.model, request.model]
        names = names[::-1] if self._api.priced_as_asked else names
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
        return Settlement([*calls, *events], is_final, self._compare_with_list(calls))

    def failure(self, error: str, start_ns: int) -> Failure:
        failed = Request(self._request.model, turns=0, billing=self._worst.billing, error=error)
        return Failure(replace(failed, start_ns=start_ns, sent=self._sent("")))

    def _sent(self, answering_model: str) -> Sent:
        url, operation = self._request.url, self._api.operation
        port = url.port or (443 if url.scheme == "https" else 80)
        return Sent(operation, url.hostname or "", port, self._request.model, answering_model)

    def _context(self) -> Context | None:
        bound = self._worst.bound
        is_conversation = self._api.operation == "chat" and bound.outline.messages
        return (
            self._memory.conversations.context_of(self._request, bound) if is_conversation else None
        )

    def _compare_with_list(self, calls: list[Request]) -> Usage | None:
        first, request = calls[0], self._request
        prices = [self._account.price(call.model, call.billing) or CAUTIOUS for call in calls]
        listed = sum(price.of(call) for price, call in zip(prices, calls, strict=True))
        if first.cost_usd and listed and not request.tools:
            known = self._memory.markups.get(request.model, 1.0)
            self._memory.markups[request.model] = min(
                max(known, first.cost_usd / listed), _MAX_MARKUP
            )
        if first.cost_usd or not (lacking := prices[0].lacks(first)):
            return None
        fees = sum(first.details[unit] * prices[0].allowed_for(unit) for unit in lacking)
        return Usage(estimated_usd=listed + fees)
