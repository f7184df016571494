"""Adds up one iteration's usage from all of its sources, so that each request counts once."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from fullsend_otel._core import explain
from fullsend_otel._core.output_tally import (
    AMBIGUOUS_TOTAL,
    CrossCheck,
    OutputTally,
    spend_of,
    spread,
)
from fullsend_otel._core.usage import (
    CAUTIOUS,
    HTTP,
    INNER_RUN,
    MAX_CALLS,
    MAX_TOOLS,
    MISMATCH_FACTOR,
    NO_USAGE,
    OUTPUT,
    PROXY,
    RECORD,
    UNCOUNTED,
    WIRE,
    Billing,
    Call,
    CostSource,
    Counts,
    DedupKey,
    DoubtfulTotal,
    Failure,
    InnerUsage,
    Metered,
    MissingUsage,
    Notice,
    PlanUse,
    PlanWindow,
    PriceOf,
    Request,
    RunningTotal,
    SessionTotals,
    Tool,
    ToolEnd,
    ToolStart,
    Usage,
    UsageEvent,
    add_models,
    add_usage,
    reconcile,
    usage_of,
    with_readings,
)

# --------------------------------------------------------------------------------------------------
# Remembers a run's requests, so that one which several sources tell of is known to be one.

MAX_KEYS = 50_000
# Some gateways give every response the same id.
_MAX_PER_KEY = 32


class Seen(Struct, gc=False):
    """One request, and the sources that have told of it."""

    sources: tuple[str, ...]
    # The number of the tally that counts it.
    tally: int
    # The best that the sources other than the output have said of it.
    call: Call | None = None

    @property
    def by_agent(self) -> bool:
        """Whether the agent made the request, and not the caller's own code."""
        return OUTPUT in self.sources or PROXY in self.sources


class RequestIndex:
    """Finds a run's recent requests by response id, or by their counts of tokens."""

    def __init__(self) -> None:
        self._seen: OrderedDict[object, list[Seen]] = OrderedDict()

    def find(self, source: str, request: Request, tally: int) -> Seen | None:
        """Return the known request that `source` is telling of, if any, in tally `tally`."""
        if not (request.id or request.tokens.total):
            return None
        same_id = self._seen.get(request.id) or []
        if source == OUTPUT:
            # A replayed or cached output repeats its ids, so only this iteration's wire matches.
            matches = [seen for seen in same_id if seen.tally == tally or not seen.by_agent]
            return matches[-1] if matches else None
        if source in WIRE:  # whatever its id, a request that was sent is paid for
            matches = [seen for seen in same_id if seen.tally == tally]
            if source == HTTP:  # a caller can record a stream's usage before the stream has ended
                recorded = self._seen.get((_size(request), RECORD), ())
                matches += [s for s in recorded if s.call and s.call.end_ns >= request.start_ns]
            return next((seen for seen in matches if not {*WIRE} & {*seen.sources}), None)
        # Frameworks drop or rewrite ids, so a request on the wire is also known by its size.
        candidates = [*same_id, *self._seen.get(_size(request), ())]
        new_to_source = [seen for seen in candidates if source not in seen.sources]
        for seen in (*new_to_source, *same_id):
            if seen.call and _size(seen.call.usage) == _size(request):
                return seen
        return new_to_source[0] if new_to_source else None

    def add(self, source: str, request: Request, seen: Seen) -> None:
        """Remember a request by its id and, if it came from the wire or `record()`, by its size."""
        keys: list[object] = [request.id] if request.id else []
        if request.tokens.total and source in (*WIRE, RECORD):
            keys.append(_size(request) if source in WIRE else (_size(request), RECORD))
        for key in keys:
            known = self._seen.setdefault(key, [])
            known.append(seen)
            del known[:-_MAX_PER_KEY]
            if len(self._seen) > MAX_KEYS:
                self._seen.popitem(last=False)

    def output_told(self, request_id: str) -> bool:
        """Return whether an agent's output has shown a request with this id."""
        return any(OUTPUT in seen.sources for seen in self._seen.get(request_id, ()))


def _size(used: Request | Usage) -> tuple[int, int]:
    return used.tokens.prompt, used.tokens.output


# --------------------------------------------------------------------------------------------------
# Adds up what the runs inside one iteration report, by how else the iteration may hear of it.


class _Kind(NamedTuple):
    """A class of inner usage, by which of the iteration's other sources may tell of it too."""

    from_output: bool
    may_be_in_a_total: bool = False
    output_name: str = ""
    # The iteration's agent has printed a total that includes it.
    covered: bool = False


class Accounts(Struct):
    """An iteration's usage by model, in three parts that overlap its output in different ways."""

    # No other source tells of this, so it adds to the agent's usage.
    own: dict[str, Usage]
    # The agent's requests as other sources saw them, which its output may show too.
    agent: dict[str, Usage]
    # This comes from an inner run's output, and the iteration's proxy may have read it too.
    inner_output: dict[str, Usage]


class InnerTally:
    """The usage of the runs inside one iteration, kept apart so that none of it counts twice."""

    def __init__(self, output_has: Callable[[str], bool]) -> None:
        """Start empty. `output_has` says whether the iteration's own output has a given mark."""
        self._output_has = output_has
        self._marks: dict[str, list[str]] = {}
        self._usage: dict[_Kind, dict[str, Usage]] = {}

    def add(self, event: InnerUsage, models: Mapping[str, Usage]) -> None:
        """Count `models`, the part of the event's usage that is new to the iteration."""
        if event.marks:
            self._marks[event.output_name] = event.marks
        kind = _Kind(event.from_output, event.may_be_in_a_total, event.output_name)
        add_models(self._usage.setdefault(kind, {}), models)

    def cover(self, usd: float) -> bool:
        """Take a printed total's growth of `usd` to include the inner runs, if it is that large.

        Returns whether it is taken to include them, though it is larger than their spend.
        """
        kinds = [
            kind for kind in self._usage if kind.may_be_in_a_total and not self._is_shown(kind)
        ]
        spend = sum(usage.spend_usd for kind in kinds for usage in self._usage[kind].values())
        if not spend or usd < spend - 0.005:  # It may be rounded to cents.
            return False
        for kind in kinds:
            covered = self._usage.setdefault(_Kind(kind.from_output, covered=True), {})
            add_models(covered, self._usage.pop(kind))
        return usd > spend + 0.005

    def add_to(self, accounts: Accounts, proxied: bool) -> None:
        """Add each kind of inner usage to the part of `accounts` where it belongs."""
        for kind, models in self._usage.items():
            shown = self._is_shown(kind)
            if not (proxied and kind.from_output):
                add_models(accounts.agent if shown else accounts.own, models)
            elif not shown:
                add_models(accounts.inner_output, models)

    def firm_usd(self, proxied: bool) -> float:
        """Return the spend that nothing can lower. Under the proxy, no output's is sure."""
        firm_usd = 0.0
        for kind, models in self._usage.items():
            if not kind.from_output:
                firm_usd += spend_of(models)
            elif not proxied:
                usage = sum(models.values(), NO_USAGE)
                firm_usd += min(usage.reported_usd, usage.spend_usd)
        return firm_usd

    def _is_shown(self, kind: _Kind) -> bool:
        """Return whether the iteration's own output includes this usage."""
        return kind.covered or any(map(self._output_has, self._marks.get(kind.output_name, ())))


# --------------------------------------------------------------------------------------------------
# One iteration's part of the usage counter: the only place where its sources of usage meet.

_REPEATED = (
    "record() was given the same response twice, and counts it once; if these were two requests, "
    "give their token counts in place of the response"
)


class Tally:
    """Adds up an iteration's usage: the caller's own requests, and one account of the agent's.

    That account is the wire, once the proxy has seen a request. The output then adds only what
    the wire can be shown to have missed. Without the proxy, the output is the account.
    """

    def __init__(
        self,
        number: int,
        index: RequestIndex,
        price_of: PriceOf,
        model: str,
        start_ns: int,
        limits_dollars: bool,
    ) -> None:
        # The model of the requests that name none.
        self.model = model
        self.last_model = ""
        # How each model was last billed.
        self.billing: dict[str, Billing] = {}
        self.tools: dict[str, Tool] = {}
        self.usage = NO_USAGE
        self.models: dict[str, Usage] = {}
        self.cost_source: CostSource = "unknown"
        # The sign that some spend was missed, if there is one.
        self.missing_usage = ""
        # The sources on the wire that have seen a request, even one that cost nothing.
        self.metered_by: set[str] = set()
        # The models that were charged the cautious rate.
        self.cautiously_priced: set[str] = set()
        # The calls that get their spans at once. Whoever makes the spans empties the list.
        self.due_calls: list[Call] = []
        # By model: what the output shows, and the proxy did not see.
        self.missed_by_proxy: Mapping[str, Usage] = {}
        # The last readings of a subscription's windows, and whether a reply could have had any.
        self.plan_windows: tuple[PlanWindow, ...] = ()
        self.has_seen_a_reply = False
        self._number = number
        self._index = index
        self._price_of = price_of
        # A made-up price keeps a limit safe. With no limit it would only be a wrong figure.
        self._unlisted_price = CAUTIOUS if limits_dollars else None
        self._idle_since_ns = start_ns
        self._output: OutputTally | None = None
        self._cost_stated = False
        # What the output has said of who pays. Once it is False, it stays so.
        self._output_is_on_plan: bool | None = None
        self._marks: set[str] = set()
        # Each by model: the caller's own requests, the agent's, and those that have spans.
        self._own: dict[str, Usage] = {}
        self._agent: dict[str, Usage] = {}
        self._traced: dict[str, Usage] = {}
        self._inner: InnerTally | None = None
        self._requests: list[Seen] = []
        # Each by source: its first sign of missed spend, and how many tool calls it has seen.
        self._unseen: dict[str, str] = {}
        self._tool_calls: dict[str, int] = {}
        self._turns = 0
        # Sums over the requests that have both a reported cost and a price, for `mismatch`.
        self._compared_reported_usd = 0.0
        self._compared_priced_usd = 0.0
        # The same two sums, over the requests that were billed far above the user's own price.
        self.billed_above_own_price: tuple[float, float] | None = None

    @property
    def is_proxied(self) -> bool:
        """Whether the proxy has seen a request, which makes the wire the account."""
        return PROXY in self.metered_by

    @property
    def has_uncounted_traffic(self) -> bool:
        """Whether model traffic was seen to pass that could not be read."""
        return UNCOUNTED in self._unseen

    @property
    def printed_usd(self) -> float:
        """The last `total_cost_usd` that a program printed on a line of its own."""
        return self._output.total_usd if self._output else 0.0

    @property
    def provisional_usd(self) -> float:
        """The part of the spend that may be lowered before the iteration ends.

        That is an output's estimate, which the agent's own figure replaces, and whatever two
        accounts of the agent's work may turn out to have in common.
        """
        accounts = [spend_of(self._agent)]
        if self._inner:
            accounts.append(self._inner.firm_usd(self.is_proxied))
        if self._output and not self.is_proxied:
            accounts.append(self._output.stated_usd)
        return max(0.0, self.usage.spend_usd - spend_of(self._own) - max(accounts))

    def add(self, source: str, event: UsageEvent, now_ns: int) -> str:
        """Count one event from `source`, and return a warning for the user or "".

        Call `update` before reading the totals.
        """
        warning = ""
        if isinstance(event, Request):
            warning = self._add_request(source, event, now_ns)
        elif isinstance(event, Failure) and not (source == OUTPUT and self.is_proxied):
            failed = event.request
            self._note_plan(failed)
            self.due_calls.append(
                Call(failed.model, NO_USAGE, failed.start_ns or now_ns, now_ns, request=failed)
            )
        elif isinstance(event, ToolStart):
            count = self._tool_calls[source] = self._tool_calls.get(source, 0) + 1
            if len(self.tools) < MAX_TOOLS:
                key = f"{event.id}#{count}" if event.id in self.tools else event.id
                self.tools[key] = Tool(event.name, now_ns)
        elif isinstance(event, ToolEnd):
            if (tool := self.tools.get(event.id)) and not tool.end_ns:
                tool.end_ns, tool.failed = now_ns, event.failed
        elif isinstance(event, SessionTotals):
            self._cost_stated |= event.cost_usd is not None
            self.billing |= dict.fromkeys(event.models, event.billing)
            self._output_tally().add_report(event, self.model)
        elif isinstance(event, RunningTotal):
            self._cost_stated = True
            self._cross_check.note_total(event.cost_usd)
            warning = self._add_total(event)
        elif isinstance(event, Metered):
            self._cost_stated = True
            if source == PROXY and not self.is_proxied:
                # What an inner run has printed is counted as that run's.
                shown: dict[str, Usage] = {}
                if self._output and not self._inner:
                    _, shown = self._output.read(self.model)
                self._cross_check.begin(shown, self.printed_usd)
            self.metered_by.add(source)
        elif isinstance(event, Counts):
            self._turns += event.turns
            self._tool_calls[source] = self._tool_calls.get(source, 0) + event.tool_calls
        elif isinstance(event, InnerUsage):
            self._cost_stated = True
            self._add_inner(event, now_ns)
        elif isinstance(event, MissingUsage):
            self._unseen.setdefault(source, event.cause)
            if event.after_totals and self._output:
                self._output.total_covers = False
        elif isinstance(event, DedupKey):
            if len(self._marks) < MAX_KEYS:
                self._marks.add(event.id)
            return ""
        elif isinstance(event, Notice):
            return event.text
        elif isinstance(event, PlanUse):
            # The output does not say which requests were extra usage, so then all count as billed.
            self._output_is_on_plan = event.pays and self._output_is_on_plan is not False
            return ""
        elif isinstance(event, DoubtfulTotal):
            self._cross_check.totals_are_in_doubt = True
            return "" if self.is_proxied else event.warning
        self._idle_since_ns = now_ns
        return warning

    def update(self, requests_in_flight: bool = False) -> None:
        """Work out `usage`, `models`, `unseen` and `cost_source` from the events so far.

        While `requests_in_flight`, the output is not compared with the wire again, as it may show a
        request before the wire does.
        """
        accounts = Accounts(own=dict(self._own), agent=dict(self._agent), inner_output={})
        if self._inner:
            self._inner.add_to(accounts, self.is_proxied)
        models = accounts.own
        usage = sum(models.values(), NO_USAGE)
        tool_calls = self._count_tool_calls() if self._tool_calls else 0
        if self._output or accounts.agent or accounts.inner_output:
            agent_usage, agent_models = self._agent_usage(accounts, requests_in_flight)
            usage += replace(agent_usage, tool_calls=0)
            tool_calls = max(tool_calls, agent_usage.tool_calls)
            add_models(models, agent_models)
        if self._turns or tool_calls:
            usage += Usage(turns=self._turns, tool_calls=tool_calls)
        self.usage, self.models = usage, models
        self.missing_usage = self._first_unseen() if self._unseen else ""
        if usage.unpriced_tokens or self.missing_usage:
            self.cost_source = "unknown"
        elif usage.is_estimated or (usage.tokens.total and not usage.reported_usd):
            self.cost_source = "estimated"
        else:
            self.cost_source = "reported" if self._cost_stated else "unknown"

    def mismatch(self) -> tuple[float, float] | None:
        """Return the reported and the token-priced cost, if too far apart to both be right."""
        reported, priced = self._compared_reported_usd, self._compared_priced_usd
        if self._output:
            reported += self._output.compared_reported_usd
            priced += self._output.compared_priced_usd
        low, high = sorted((reported, priced))
        return (reported, priced) if high > MISMATCH_FACTOR * low and high - low > 0.05 else None

    def untraced_calls(self, start_ns: int, end_ns: int) -> list[Call]:
        """Return the model calls that have no span yet, with costs that add up to the totals."""
        calls = [seen.call for seen in self._requests if seen.call and not seen.call.traced]
        if self._output and not self._agent:
            calls += self._output.calls
        return reconcile(calls, self.models, self._traced, start_ns, end_ns)

    @cached_property
    def _cross_check(self) -> CrossCheck:
        return CrossCheck(self._price_of)

    def _note_plan(self, request: Request) -> None:
        """Take in what a request's reply has told of a subscription's windows."""
        self.has_seen_a_reply |= bool(request.sent and request.tokens.total)
        if request.plan:
            self.plan_windows = with_readings(self.plan_windows, request.plan.windows)

    def _add_total(self, total: RunningTotal) -> str:
        """Count a printed total, which may include inner runs. Return a warning or ""."""
        output = self._output_tally()
        if not self._inner:
            return output.add_total(total)
        before = output.read(self.model)[0].spend_usd
        warning = output.add_total(total)
        in_doubt = self._inner.cover(output.read(self.model)[0].spend_usd - before)
        return AMBIGUOUS_TOTAL if in_doubt else warning

    def _add_inner(self, event: InnerUsage, now_ns: int) -> None:
        """Count an inner run's usage, less what another source has told of the same request."""
        models, request = event.models, event.request
        # An inner run that reads the wire compares those ids with the output itself.
        self._cross_check.ids_are_in_doubt |= event.source in WIRE
        self._cross_check.note_wire_request(request or Request())
        self._note_plan(request or Request())
        if request and models:
            # Whatever its id, a request that the inner run sent is paid for.
            sent = (event.source,) if event.source in WIRE else ()
            seen = None if sent else self._index.find(INNER_RUN, request, self._number)
            if seen and seen.call and INNER_RUN not in seen.sources:
                seen.sources += (INNER_RUN,)
                known = seen.call.usage
                inner_usage = sum(models.values(), NO_USAGE)
                inner_call = Call(seen.call.model, inner_usage, now_ns, now_ns)
                models = {seen.call.model: seen.call.merged(inner_call).usage - known}
            else:
                seen = Seen(sources=(INNER_RUN, *sent), tally=self._number)
                self._index.add(event.source, request, seen)
        for model, usage in models.items():
            if event.traced:
                add_usage(self._traced, model, usage)
            elif usage.tokens.total > 0 and len(self._requests) < MAX_CALLS:
                start_ns = request.start_ns if request and request.start_ns else self._idle_since_ns
                call = Call(model, usage, start_ns, now_ns, request=request or Request())
                self._requests.append(Seen(sources=(), tally=self._number, call=call))
        self._inner = self._inner or InnerTally(self._output_has)
        self._inner.add(event, models)

    def _add_request(self, source: str, request: Request, now_ns: int) -> str:
        """Count a request once, however many sources tell of it. Return a warning or ""."""
        self._note_plan(request)
        seen = self._index.find(source, request, self._number)
        call = self._priced(source, request, now_ns, is_new=not (seen and seen.call))
        if source == PROXY:
            self.metered_by.add(PROXY)
            self.due_calls.append(call)
            self._cross_check.note_wire_request(request)
        if source == OUTPUT:
            self._output_tally().add_request(request, call)
        self._compare_ids(source, call, seen)
        if seen is None:
            seen = Seen(sources=(), tally=self._number)
            self._index.add(source, request, seen)
        elif source in seen.sources:
            return _REPEATED if source == RECORD else ""
        elif (seen.tally != self._number and OUTPUT in seen.sources) or (
            INNER_RUN in seen.sources and not seen.call
        ):
            seen.sources += (source,)
            return ""  # An earlier iteration's output has counted it, or an inner run.

        # Take back what was counted for this request, and count what is now known of it.
        if seen.call:
            self._count(seen, seen.call, NO_USAGE - seen.call.usage)
        elif source != OUTPUT and request.tokens.total and len(self._requests) < MAX_CALLS:
            self._requests.append(seen)
        seen.sources += (source,)
        if source == OUTPUT:
            seen.tally = self._number
        else:
            seen.call = seen.call.merged(call) if seen.call else call
        if seen.call:
            self._count(seen, seen.call, seen.call.usage)
        return ""

    def _compare_ids(self, source: str, call: Call, seen: Seen | None) -> None:
        """Tell the cross-check whether the output and the wire agree on this request's id."""
        if source == OUTPUT:
            is_on_the_wire = seen is not None and any(each != OUTPUT for each in seen.sources)
            self._cross_check.note_request(call, is_on_the_wire)
        elif seen and OUTPUT in seen.sources:
            self._cross_check.note_request(call, is_on_the_wire=True)
        elif source == PROXY and not call.request.id:
            self._cross_check.ids_are_in_doubt = True

    def _count(self, seen: Seen, call: Call, usage: Usage) -> None:
        """Add `usage`, which may be negative, to the agent's account or to the caller's own."""
        here = seen.tally == self._number
        add_usage(self._agent if here and seen.by_agent else self._own, call.model, usage)
        if call.traced and here:
            add_usage(self._traced, call.model, usage)

    def _priced(self, source: str, request: Request, now_ns: int, is_new: bool) -> Call:
        """Return `request` as a call with its cost, and note what pricing it has shown."""
        model = self.last_model = request.model or self.model
        tokens = request.tokens
        reported = request.cost_usd
        priced = None
        is_own = False
        if tokens.total or request.details:
            price = self._price_of(model, request.billing)
            if not price and source in WIRE:
                price = self._unlisted_price
                if price and not reported:
                    self.cautiously_priced.add(model)
            if price:
                priced = price.of(request)
                is_own = price.overrules(request, priced)
                if is_new and reported and price.is_own and not is_own:
                    billed_usd, own_usd = self.billed_above_own_price or (0.0, 0.0)
                    self.billed_above_own_price = billed_usd + reported, own_usd + priced
            self.billing[model] = request.billing
            is_final = request.details and not (reported or request.provisional)
            if price and is_final and (lacking := price.lacks(request)):
                self._unseen.setdefault(source, explain.unpriced_units(model, lacking))
            elif reported and priced is not None and price is not CAUTIOUS:
                self._compared_reported_usd += reported
                self._compared_priced_usd += priced
        self._cost_stated |= reported is not None
        requests = 1 if tokens.total else 0
        usage = usage_of(
            tokens, reported, priced, overrules=is_own, requests=requests, turns=request.turns
        )
        if request.plan and request.plan.pays:
            usage = usage.on_plan()
        start_ns = request.start_ns or self._idle_since_ns
        traced = request.traced or source == PROXY
        return Call(
            model,
            usage,
            start_ns,
            now_ns,
            remainder=request.summed,
            traced=traced,
            request=request,
            has_own_price=is_own,
        )

    def _agent_usage(
        self, accounts: Accounts, requests_in_flight: bool
    ) -> tuple[Usage, dict[str, Usage]]:
        """Return the agent's part of the total, and its split by model."""
        printed, printed_models = self._output.read(self.model) if self._output else (NO_USAGE, {})
        if self._output_is_on_plan and not self.is_proxied:
            printed = printed.on_plan()
            printed_models = {model: usage.on_plan() for model, usage in printed_models.items()}
        for model, usage in accounts.inner_output.items():
            printed += usage
            add_usage(printed_models, model, usage)
        models = accounts.agent
        if not (self.is_proxied or models):
            return printed, printed_models

        requests = sum(models.values(), NO_USAGE)
        if self.is_proxied:
            if not requests_in_flight:
                self.missed_by_proxy = self._cross_check.missed(printed_models, models, self.model)
            add_models(models, self.missed_by_proxy)
            usage = sum(models.values(), NO_USAGE)
            if usage.unpriced_tokens and printed.spend_usd > usage.spend_usd:
                # The program knows a price that the list lacks.
                usage = replace(usage.best(printed), tokens=usage.tokens)
            usage = usage.with_reported(max(usage.reported_usd, printed.reported_usd))
        else:  # The caller or an inner run has told of some of the output's requests too.
            usage = printed.best(requests)
            if printed.tokens.total > requests.tokens.total:
                usage = replace(usage, unpriced_tokens=printed.unpriced_tokens)
                models = printed_models
        usage = replace(
            usage,
            turns=printed.turns or requests.turns,
            tool_calls=max(printed.tool_calls, requests.tool_calls),
        )
        if not models:
            models = {self.model: NO_USAGE} if usage.reported_usd else {}
        return usage, spread(usage, models)

    def _output_has(self, mark: str) -> bool:
        return mark in self._marks or self._index.output_told(mark)

    def _count_tool_calls(self) -> int:
        # The output's and `record()`'s add up. Other sources only watch, and may see the same ones.
        direct = self._tool_calls.get(OUTPUT, 0) + self._tool_calls.get(RECORD, 0)
        return max([direct, *self._tool_calls.values()])

    def _first_unseen(self) -> str:
        """Return the first sign of missed spend that the proxy or a total has not made up for."""
        covered = (self.is_proxied and not self.missed_by_proxy) or (
            self._output and self._output.total_covers
        )
        causes = (why for source, why in self._unseen.items() if source != OUTPUT or not covered)
        return next(causes, "")

    def _output_tally(self) -> OutputTally:
        self._output = self._output or OutputTally(self._price_of)
        return self._output
