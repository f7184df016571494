"""Adds up one iteration's usage events, in memory that does not grow with their number."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from fullsend_otel._core.price import Price
from fullsend_otel._core.usage import (
    NO_TOKENS,
    NO_USAGE,
    CostSource,
    Counts,
    Report,
    Request,
    RunningTotal,
    ToolEnd,
    ToolStart,
    Unseen,
    Usage,
    UsageEvent,
    add_usage,
)

MAX_DETAILS = 1024
# Parallel subagents interleave their requests, so more than the last one can still be revised.
_REVISABLE = 32


class Call(Struct, gc=False):
    model: str
    usage: Usage
    start_ns: int
    end_ns: int
    # It carries tokens that the runtime reported only as a total.
    remainder: bool = False


class Tool(Struct, gc=False):
    name: str
    start_ns: int
    end_ns: int = 0
    failed: bool = False


class Tally:
    def __init__(self, price_of: Callable[[str], Price | None], model: str, start_ns: int) -> None:
        # For requests that name none.
        self.model = model
        self.last_model = ""
        self.calls: list[Call] = []
        self.tools: dict[str, Tool] = {}
        self.traced: dict[str, Usage] = {}
        self._price_of = price_of
        self._idle_since_ns = start_ns
        self._settled: dict[str, Usage] = {}
        # Both by batch, and then by model or by request id.
        self._awaiting_report: dict[tuple[str, str], Usage] = {}
        self._revisable: dict[tuple[str, str], Call] = {}
        self._witnessed: dict[str, int] = {}
        self._seen_ids: dict[str, bool] = {}
        self._turns = self._tool_calls = 0
        self._cost_stated = self._part_unseen = False
        self._running_total: tuple[float, Usage] | None = None
        self._compared_reported = self._compared_priced = 0.0

    def add(self, event: UsageEvent, now_ns: int) -> None:
        if isinstance(event, Request):
            self._add_request(event, now_ns)
        elif isinstance(event, ToolStart):
            self._tool_calls += 1
            if len(self.tools) < MAX_DETAILS:
                key = f"{event.id}#{self._tool_calls}" if event.id in self.tools else event.id
                self.tools[key] = Tool(event.name, now_ns)
        elif isinstance(event, ToolEnd):
            if (tool := self.tools.get(event.id)) and not tool.end_ns:
                tool.end_ns, tool.failed = now_ns, event.failed
        elif isinstance(event, Report):
            self._add_report(event)
        elif isinstance(event, RunningTotal):
            self._cost_stated = True
            if event.cost_usd:
                self._running_total = event.cost_usd, sum(self._models().values(), NO_USAGE)
        elif isinstance(event, Counts) and event.witness:
            self._witnessed[event.witness] = (
                self._witnessed.get(event.witness, 0) + event.tool_calls
            )
        elif isinstance(event, Counts):
            self._turns += event.turns
            self._tool_calls += event.tool_calls
        elif isinstance(event, Unseen):
            self._part_unseen = True
        self._idle_since_ns = now_ns

    def read(self) -> tuple[Usage, dict[str, Usage], CostSource]:
        """The total, its split by model, and how well its cost is known."""
        models = self._models()
        usage = sum(models.values(), NO_USAGE)
        if self._turns or self._tool_calls or self._witnessed:
            tool_calls = max([self._tool_calls, *self._witnessed.values()])
            usage += Usage(turns=self._turns, tool_calls=tool_calls)
        if self._running_total:
            # It covers what came before it, such as the stream of an agent that the program ran.
            total, covered = self._running_total
            usage = replace(
                usage,
                reported_usd=max(total, covered.reported_usd)
                + (usage.reported_usd - covered.reported_usd),
                estimated_usd=max(0.0, usage.estimated_usd - covered.estimated_usd),
                unpriced_tokens=max(0, usage.unpriced_tokens - covered.unpriced_tokens),
            )
            models = _spread(usage, models or {self.model: NO_USAGE})
        source: CostSource = "reported" if self._cost_stated else "unknown"
        if usage.unpriced_tokens or (self._part_unseen and not self._running_total):
            source = "unknown"
        elif usage.estimated_usd or (usage.tokens.total and not usage.reported_usd):
            source = "estimated"
        return usage, models, source

    def mismatch(self) -> tuple[float, float] | None:
        """The reported and the token-priced cost, if they are too far apart to both be right."""
        low, high = sorted((self._compared_reported, self._compared_priced))
        if high > 3 * low and high - low > 0.05:
            return self._compared_reported, self._compared_priced
        return None

    def _models(self) -> dict[str, Usage]:
        models = dict(self._settled)
        for (_, model), usage in self._awaiting_report.items():
            add_usage(models, model, usage)
        for call in self._revisable.values():
            add_usage(models, call.model, call.usage)
        return models

    def _add_request(self, request: Request, now_ns: int) -> None:
        call = self._revisable.pop((request.batch, request.id), None)
        if request.id and not request.provisional and self._is_repeat(request):
            return
        model = self.last_model = request.model or self.model
        tokens = request.tokens
        price = self._price_of(model) if tokens.total else None
        priced = price.of(tokens, summed=request.summed) if price else None
        usage = self._charge(
            Usage(tokens, requests=int(bool(tokens.total)), turns=request.turns),
            request.cost_usd,
            priced,
        )
        if call:
            call.model, call.usage, call.end_ns = model, usage, now_ns
        else:
            call = Call(model, usage, self._idle_since_ns, now_ns, request.summed)
            if request.traced:
                add_usage(self.traced, model, usage)
            elif tokens.total and len(self.calls) < MAX_DETAILS:
                self.calls.append(call)
        if not request.provisional:
            add_usage(self._settled, model, usage)
            return
        self._revisable[request.batch, request.id] = call
        if len(self._revisable) > _REVISABLE:
            self._stop_revising(next(iter(self._revisable)))

    def _stop_revising(self, key: tuple[str, str]) -> None:
        call = self._revisable.pop(key)
        add_usage(self._awaiting_report, (key[0], call.model), call.usage)

    def _is_repeat(self, request: Request) -> bool:
        """Whether both the caller and its instrumentation have told us of this response."""
        if self._seen_ids.pop(request.id, request.traced) != request.traced:
            return True
        self._seen_ids[request.id] = request.traced
        if len(self._seen_ids) > MAX_DETAILS:
            del self._seen_ids[next(iter(self._seen_ids))]
        return False

    def _add_report(self, report: Report) -> None:
        for key in [key for key in self._revisable if key[0] in report.batches]:
            self._stop_revising(key)
        seen: dict[str, Usage] = {}
        for key in [key for key in self._awaiting_report if key[0] in report.batches]:
            add_usage(seen, key[1], self._awaiting_report.pop(key))
        self._cost_stated |= report.cost_usd is not None
        self._turns += sum(u.turns for u in seen.values()) if report.turns is None else report.turns

        shares = {model or self.model: s for model, s in report.models.items() if s[0].total}
        shares = shares or {model: (u.tokens, u.estimated_usd) for model, u in seen.items()}
        shares = shares or {self.model: (NO_TOKENS, 0.0)}
        weights = [cost for _, cost in shares.values()]
        if not any(weights):
            weights = [tokens.total for tokens, _ in shares.values()]
        costs = split(report.cost_usd or 0.0, weights)
        for (model, (tokens, _)), cost in zip(shares.items(), costs, strict=True):
            known = seen.get(model, NO_USAGE)
            if not tokens.covers(known.tokens):
                known = NO_USAGE
            usage = Usage(tokens, requests=known.requests)
            price = self._price_of(model) if tokens.total else None
            priced = None
            if price:
                priced = known.estimated_usd + price.of(tokens.beyond(known.tokens), summed=True)
            if report.cost_usd and not cost:
                add_usage(self._settled, model, usage)  # the other models' shares pay for it
            elif tokens.total or cost:
                # Streamed counts lack most output, so they say nothing of a wrong report.
                comparable = priced if report.models or not cost else None
                add_usage(self._settled, model, self._charge(usage, cost or None, comparable))

    def _charge(self, usage: Usage, reported: float | None, priced: float | None) -> Usage:
        self._cost_stated |= reported is not None
        if reported:
            if priced is not None:
                self._compared_reported += reported
                self._compared_priced += priced
            return replace(usage, reported_usd=reported)
        # Tokens for $0 mean that the runtime has no price, not that they were free.
        if priced is None:
            return replace(usage, unpriced_tokens=usage.tokens.total)
        return replace(usage, estimated_usd=priced)


def split(total: float, weights: list[float]) -> list[float]:
    """`total` in proportion to `weights`; all to the last if there is no weight."""
    weight = sum(weights)
    shares = [total * (each / weight) if weight else 0.0 for each in weights[:-1]]
    return [*shares, max(0.0, total - sum(shares))]


def _spread(usage: Usage, models: dict[str, Usage]) -> dict[str, Usage]:
    """Make the models' costs add up to a total that was stated apart from them."""
    weights = [each.spend_usd for each in models.values()]
    reported, estimated = split(usage.reported_usd, weights), split(usage.estimated_usd, weights)
    return {
        model: replace(
            each,
            reported_usd=reported[index],
            estimated_usd=estimated[index],
            unpriced_tokens=min(each.unpriced_tokens, usage.unpriced_tokens),
        )
        for index, (model, each) in enumerate(models.items())
    }
