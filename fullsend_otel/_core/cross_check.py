"""Compares an agent's output with its requests on the wire, to find what the wire has missed."""

from __future__ import annotations

from collections.abc import Mapping

from fullsend_otel._core.bounded import drop_oldest
from fullsend_otel._core.calls import MAX_CALLS, Call
from fullsend_otel._core.price import CAUTIOUS, PriceOf
from fullsend_otel._core.usage import (
    NO_TOKENS,
    NO_USAGE,
    STANDARD,
    Tokens,
    Usage,
    add_usage,
)

# Usage by model.
Models = Mapping[str, Usage]


class CrossCheck:
    """Finds the usage that only the output shows. A difference in price is no such usage."""

    def __init__(self, price_of: PriceOf) -> None:
        # The output's totals may include an earlier conversation, so their size shows nothing.
        self.totals_are_in_doubt = False
        # A reply on the wire had no id, so an id that the wire lacks shows nothing.
        self.ids_are_in_doubt = False
        # What the output had shown by the time that the first request came to the wire.
        self.before_the_wire: Models = {}
        self._price_of = price_of
        self._has_a_match = False
        # The output's requests whose ids no reply on the wire had, and their sum by model.
        self._unmatched: dict[str, tuple[str, Usage]] = {}
        self._unmatched_models: dict[str, Usage] = {}

    def note_request(self, call: Call, is_on_the_wire: bool) -> None:
        """Take in a request of the output. It may be noted again, as more is learnt of it."""
        if earlier := self._unmatched.pop(call.request.id, None):
            add_usage(self._unmatched_models, earlier[0], NO_USAGE - earlier[1])
        if is_on_the_wire:
            self._has_a_match = True
        elif call.request.has_providers_id:
            self._unmatched[call.request.id] = call.model, call.usage
            add_usage(self._unmatched_models, call.model, call.usage)
            drop_oldest(self._unmatched, MAX_CALLS)

    def missed(self, output: Models, wire: Models) -> Models:
        """The most that the wire can be shown to have missed. No request may be in flight."""
        findings = [self.before_the_wire]
        has_unknown_ids = bool(self._unmatched) and not self.ids_are_in_doubt
        if has_unknown_ids:
            findings.append(self._unmatched_models)
        if not self.totals_are_in_doubt:
            is_other_work = not wire or (has_unknown_ids and not self._has_a_match)
            findings.append(output if is_other_work else self._by_tokens(output, wire))
        return dict(max(findings, key=_size))

    def _by_tokens(self, output: Models, wire: Models) -> Models:
        if _tokens(output).total <= _tokens(wire).total:
            return {}
        # The two may have different names for one model, as behind an alias.
        spare = NO_TOKENS
        for model, usage in wire.items():
            spare += usage.tokens.beyond(output.get(model, NO_USAGE).tokens)
        missed = {}
        for model, usage in output.items():
            more = usage.tokens.beyond(wire.get(model, NO_USAGE).tokens)
            more, spare = more.beyond(spare), spare.beyond(more)
            if more.total:
                missed[model] = self._part_of(model, usage, more)
        return missed

    def _part_of(self, model: str, usage: Usage, tokens: Tokens) -> Usage:
        """Those tokens of `usage`, with their share of its cost."""
        price = self._price_of(model, STANDARD) or CAUTIOUS
        whole = price.of_tokens(usage.tokens, summed=True)
        share = price.of_tokens(tokens, summed=True) / whole if whole else 0.0
        return Usage(
            tokens,
            reported_usd=usage.reported_usd * share,
            estimated_usd=usage.estimated_usd * share,
            unpriced_tokens=min(usage.unpriced_tokens, tokens.total),
        )


def _tokens(models: Models) -> Tokens:
    return sum((usage.tokens for usage in models.values()), NO_TOKENS)


def _size(models: Models) -> tuple[float, int]:
    return sum(usage.spend_usd for usage in models.values()), _tokens(models).total
