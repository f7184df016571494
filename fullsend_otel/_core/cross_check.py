"""Compares an agent's output with its requests on the wire, to find what the wire has missed."""

from __future__ import annotations

from collections.abc import Mapping

from fullsend_otel._core.bounded import drop_oldest
from fullsend_otel._core.calls import MAX_CALLS, Call
from fullsend_otel._core.output_tally import ROUNDING_USD
from fullsend_otel._core.price import CAUTIOUS, PriceOf
from fullsend_otel._core.usage import (
    NO_TOKENS,
    NO_USAGE,
    STANDARD,
    Request,
    Tokens,
    Usage,
    add_usage,
)

# Usage by model.
Models = Mapping[str, Usage]


class CrossCheck:
    """Finds the usage that only the output shows. It ignores a difference in price."""

    def __init__(self, price_of: PriceOf) -> None:
        # The output's totals may include an earlier conversation, so their size shows nothing.
        self.totals_are_in_doubt = False
        # A reply on the wire had no id, so an id that the wire lacks shows nothing.
        self.ids_are_in_doubt = False
        self._price_of = price_of
        self._has_begun = False
        self._before_the_wire: Models = {}
        self._has_a_match = False
        # The models that the wire's requests asked for, or that answered them.
        self._wire_models: set[str] = set()
        # The last printed total, and how much it has grown while the wire saw no request.
        self._total_usd = 0.0
        self._idle_growth_usd = 0.0
        self._wire_was_idle = False
        # The output's requests whose ids no reply on the wire had, and their sum by model.
        self._unmatched: dict[str, tuple[str, Usage]] = {}
        self._unmatched_models: dict[str, Usage] = {}

    def note_request(self, call: Call, is_on_the_wire: bool) -> None:
        """Take in a request of the output. It may be noted again, as more is learnt of it."""
        if earlier := self._unmatched.pop(call.request.id, None):
            model, usage = earlier
            add_usage(self._unmatched_models, model, NO_USAGE - usage)
        if is_on_the_wire:
            self._has_a_match = True
        elif call.request.has_providers_id:
            self._unmatched[call.request.id] = call.model, call.usage
            add_usage(self._unmatched_models, call.model, call.usage)
            drop_oldest(self._unmatched, MAX_CALLS)

    def begin(self, output: Models, total_usd: float) -> None:
        """Take in what the output has shown when the first request comes to the wire."""
        self._before_the_wire = output
        self._total_usd = total_usd
        self._has_begun = True

    def note_wire_request(self, request: Request) -> None:
        """Take in a request that was seen on the wire, and the models that it names."""
        self._wire_was_idle = False
        if sent := request.sent:
            self._wire_models.update(filter(None, (sent.asked_model, sent.answering_model)))

    def note_total(self, total_usd: float) -> None:
        """Take in a running total that a program has printed."""
        if self._wire_was_idle:
            self._idle_growth_usd += max(0.0, total_usd - self._total_usd)
        self._total_usd = total_usd
        self._wire_was_idle = self._has_begun

    def missed(self, output: Models, wire: Models, default_model: str) -> Models:
        """Return the most usage that the wire can be shown to have missed.

        No request may be in flight. `default_model` is the name that the output's requests got if
        they gave none.
        """
        findings = [self._before_the_wire]
        # A total can be printed late, so its growth counts only as far as it is above the wire.
        growth_usd = min(self._idle_growth_usd, self._total_usd - _spend_usd(wire))
        if growth_usd > ROUNDING_USD:
            findings.append({default_model: Usage(reported_usd=growth_usd)})
        if self._has_unknown_ids:
            findings.append(self._unmatched_models)
        if not self.totals_are_in_doubt:
            findings.append(self._by_totals(output, wire, default_model))
        return dict(max(findings, key=lambda found: (_spend_usd(found), _tokens(found).total)))

    @property
    def _has_unknown_ids(self) -> bool:
        return bool(self._unmatched) and not self.ids_are_in_doubt

    def _by_totals(self, output: Models, wire: Models, default_model: str) -> Models:
        """Return all that the output shows of other models, and its extra tokens of the wire's."""
        if not wire or (self._has_unknown_ids and not self._has_a_match):
            return output  # The two have no work in common.
        other_models = {
            model: usage
            for model, usage in output.items()
            if model != default_model and self._is_other_model(model, wire)
        }
        rest = {model: usage for model, usage in output.items() if model not in other_models}
        return {**other_models, **self._by_tokens(rest, wire)}

    def _is_other_model(self, model: str, wire: Models) -> bool:
        """Return whether this is a listed model, unlike all on the wire in name and price."""
        if model in wire or not (price := self._price_of(model, STANDARD)):
            return False
        for name in {*wire, *self._wire_models}:
            other = self._price_of(name, STANDARD)
            if model in name or name in model or (other and other.base == price.base):
                return False
        return True

    def _by_tokens(self, output: Models, wire: Models) -> Models:
        """Return, by model, the output's usage for the tokens that it has beyond the wire's."""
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
        """Return those `tokens` of `usage`, with their share of its cost."""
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


def _spend_usd(models: Models) -> float:
    return sum(usage.spend_usd for usage in models.values())
