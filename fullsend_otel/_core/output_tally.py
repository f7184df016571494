"""Adds up what an agent's output says in one iteration: requests, and totals that replace them."""

from __future__ import annotations

from msgspec.structs import replace

from fullsend_otel._core.calls import MAX_CALLS, Call
from fullsend_otel._core.price import PriceOf, split, usage_of
from fullsend_otel._core.usage import (
    NO_TOKENS,
    NO_USAGE,
    Report,
    Request,
    RunningTotal,
    Tokens,
    Usage,
    add_usage,
)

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

    def add_report(self, report: Report, default_model: str) -> None:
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
        for (model, (tokens, _)), cost in zip(shares.items(), costs, strict=True):
            if tokens.total or cost:
                usage = self._share(report, model, tokens, cost, seen.get(model, NO_USAGE))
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

    def _share(self, report: Report, model: str, tokens: Tokens, cost: float, seen: Usage) -> Usage:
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
