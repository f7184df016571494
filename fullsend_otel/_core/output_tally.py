"""Adds up what an agent's output says, and finds what it shows that the wire has missed."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from fullsend_otel._core.fields import drop_oldest
from fullsend_otel._core.usage import (
    CAUTIOUS,
    MAX_CALLS,
    NO_TOKENS,
    NO_USAGE,
    STANDARD,
    Call,
    PriceOf,
    Request,
    RunningTotal,
    SessionTotals,
    Tokens,
    Usage,
    add_usage,
    split,
    usage_of,
)

# --------------------------------------------------------------------------------------------------
# Adds up what an agent's output says in one iteration: requests, and totals that replace them.

# Parallel subagents interleave their requests, so more than the last one can still be revised.
_REVISABLE = 32
# A stated cost may be rounded to cents.
ROUNDING_USD = 0.005
AMBIGUOUS_TOTAL = (
    "a total_cost_usd line is larger than the cost that the agent reported before it, and is "
    "taken to include that cost; if it does not, print the sum of the two"
)


class OutputTally:
    """The usage that one iteration's output shows. Its memory is bounded, however long that is."""

    def __init__(self, price_of: PriceOf) -> None:
        self.calls: list[Call] = []
        # A running total has stood in for the agent's own events.
        self.total_covers = False
        # The last running total.
        self.total_usd = 0.0
        # What was reported, and what the same tokens cost at their price.
        self.compared_reported_usd = 0.0
        self.compared_priced_usd = 0.0
        self._price_of = price_of
        self._settled: dict[str, Usage] = {}
        # Both by batch, and then by model or by request id.
        self._awaiting_report: dict[tuple[str, str], Usage] = {}
        self._revisable: dict[tuple[str, str], Call] = {}
        self._turns = 0
        # What prices have changed of reported costs. A running total does not undo that.
        self._corrections_usd = 0.0
        # The usage when the last running total came, and the usage that the totals include.
        self._at_last_total = NO_USAGE
        self._covered = NO_USAGE

    @property
    def stated_usd(self) -> float:
        """The spend for which the agent has given a figure. The rest is only an estimate."""
        usage, _ = self.read("")
        return usage.reported_usd + self._corrections_usd

    def read(self, default_model: str) -> tuple[Usage, dict[str, Usage]]:
        """Return the total usage, and its split by model."""
        models = self._models()
        usage = sum(models.values(), NO_USAGE)
        if self._turns:
            usage += Usage(turns=self._turns)
        if self.total_usd:
            covered = self._covered
            usage = replace(
                usage,
                reported_usd=max(self.total_usd, covered.reported_usd)
                + (usage.reported_usd - covered.reported_usd),
                estimated_usd=self._corrections_usd
                + max(0.0, usage.estimated_usd - self._corrections_usd - covered.estimated_usd),
                unpriced_tokens=max(0, usage.unpriced_tokens - covered.unpriced_tokens),
            )
            models = spread(usage, models or {default_model: NO_USAGE})
        return usage, models

    def add_request(self, request: Request, call: Call) -> None:
        """Count a request, or revise a recent one with its id. `call` is the request, priced."""
        self.total_covers = False
        if earlier := self._revisable.pop((request.batch, request.id), None):
            earlier.model, earlier.usage, earlier.end_ns = call.model, call.usage, call.end_ns
            call = earlier
        elif request.tokens.total and len(self.calls) < MAX_CALLS:
            self.calls.append(call)
        if not request.provisional:
            self._settle(call.model, call.usage)
            return
        self._revisable[request.batch, request.id] = call
        if len(self._revisable) > _REVISABLE:
            self._stop_revising(next(iter(self._revisable)))

    def add_report(self, report: SessionTotals, default_model: str) -> None:
        """Replace the provisional requests of the report's batches with the agent's own totals."""
        for key in [key for key in self._revisable if key[0] in report.batches]:
            self._stop_revising(key)
        seen: dict[str, Usage] = {}
        for key in [key for key in self._awaiting_report if key[0] in report.batches]:
            add_usage(seen, key[1], self._awaiting_report.pop(key))
        if report.turns is None:
            self._turns += sum(usage.turns for usage in seen.values())
        else:
            self._turns += report.turns

        # Each model's tokens and cost: as the report has them, or else as the requests did.
        shares = {
            model or default_model: (tokens, cost)
            for model, (tokens, cost) in report.models.items()
            if tokens.total
        }
        shares = shares or {model: (u.tokens, u.estimated_usd) for model, u in seen.items()}
        shares = shares or {default_model: (NO_TOKENS, 0.0)}
        weights = [cost for _, cost in shares.values()]
        if not any(weights):
            weights = [tokens.total for tokens, _ in shares.values()]
        costs = split(report.cost_usd or 0.0, weights)
        # A report may have the name that was asked for, where the requests had that of the reply.
        asked, answered = shares.keys() - seen.keys(), seen.keys() - shares.keys()
        renamed = report
        if len(asked) == len(answered) == 1:
            renamed = replace(report, billing=replace(report.billing, names=(*asked, *answered)))
        for (model, (tokens, _)), cost in zip(shares.items(), costs, strict=True):
            if tokens.total or cost:
                totals = renamed if model in asked else report
                usage = self._share(totals, model, tokens, cost, seen.get(model, NO_USAGE))
                self._settle(model, usage)

    def add_total(self, total: RunningTotal) -> str:
        """Count a running total, and return a warning if it can be read in two ways, or else "".

        A program that runs an agent prints a total that includes the agent's cost. A total that is
        too small for that is another program's, and adds to it.
        """
        if not total.cost_usd:
            return ""
        now = sum(self._models().values(), NO_USAGE) - Usage(estimated_usd=self._corrections_usd)
        since = now - self._at_last_total
        growth = total.cost_usd - self.total_usd
        self._at_last_total = now
        self.total_usd = total.cost_usd
        # An estimate may be well off, so a third of it is enough.
        least = since.spend_usd - ROUNDING_USD if since.reported_usd else since.spend_usd / 3
        self.total_covers = total.covers_all or growth >= least
        if not self.total_covers:
            return ""
        self._covered += since
        ambiguous = since.reported_usd and growth > since.reported_usd + 0.005
        return AMBIGUOUS_TOTAL if ambiguous and not total.covers_all else ""

    def _settle(self, model: str, usage: Usage) -> None:
        """Count usage that no later request or report will replace."""
        add_usage(self._settled, model, usage)
        if usage.reported_usd:
            self._corrections_usd += usage.estimated_usd

    def _share(
        self, report: SessionTotals, model: str, tokens: Tokens, cost: float, seen: Usage
    ) -> Usage:
        """Return one model's part of a report. `seen` is what its requests have shown."""
        if not tokens.covers(seen.tokens):
            seen = NO_USAGE
        if report.cost_usd and not cost:
            return Usage(tokens, requests=seen.requests)  # the other models' shares pay for it
        priced = None
        overrules = False
        if tokens.total and (price := self._price_of(model, report.billing)):
            priced = seen.estimated_usd + price.of_tokens(tokens.beyond(seen.tokens), summed=True)
            priced += report.web_searches.get(model, 0) * price.units.get("web_searches", 0.0)
            overrules = bool(report.models) and (price.is_own or model in report.guessed)
            # Streamed counts lack most output, so they say nothing of a wrong report.
            if cost and report.models and model not in report.guessed:
                self.compared_reported_usd += cost
                self.compared_priced_usd += priced
        return usage_of(tokens, cost, priced, overrules, requests=seen.requests)

    def _models(self) -> dict[str, Usage]:
        models = dict(self._settled)
        for (_, model), usage in self._awaiting_report.items():
            add_usage(models, model, usage)
        for call in self._revisable.values():
            add_usage(models, call.model, call.usage)
        return models

    def _stop_revising(self, key: tuple[str, str]) -> None:
        call = self._revisable.pop(key)
        add_usage(self._awaiting_report, (key[0], call.model), call.usage)


def spread(usage: Usage, models: dict[str, Usage]) -> dict[str, Usage]:
    """Return `models` with costs scaled to add up to `usage`, a total that was stated apart."""
    weights = [each.spend_usd for each in models.values()]
    reported = split(usage.reported_usd, weights)
    estimated = split(usage.estimated_usd, weights)
    return {
        model: replace(
            each,
            reported_usd=reported[index],
            estimated_usd=estimated[index],
            unpriced_tokens=min(each.unpriced_tokens, usage.unpriced_tokens),
        )
        for index, (model, each) in enumerate(models.items())
    }


# --------------------------------------------------------------------------------------------------
# Compares an agent's output with its requests on the wire, to find what the wire has missed.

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
        growth_usd = min(self._idle_growth_usd, self._total_usd - spend_of(wire))
        if growth_usd > ROUNDING_USD:
            findings.append({default_model: Usage(reported_usd=growth_usd)})
        if self._has_unknown_ids:
            findings.append(self._unmatched_models)
        if not self.totals_are_in_doubt:
            findings.append(self._by_totals(output, wire, default_model))
        return dict(max(findings, key=lambda found: (spend_of(found), _tokens(found).total)))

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


def spend_of(models: Models) -> float:
    """Return the spend of all the models together."""
    return sum(usage.spend_usd for usage in models.values())
