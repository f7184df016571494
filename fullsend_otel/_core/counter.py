"""Counts a run's usage from all of its sources, and admits a request before it is sent."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from msgspec import Struct
from msgspec.structs import replace

from fullsend_otel._core import explain
from fullsend_otel._core.limits import DOLLAR_LIMITS, PLAN_LIMIT, Limits, Remaining, reached
from fullsend_otel._core.stop import Stop, refusal
from fullsend_otel._core.tally import RequestIndex, Tally
from fullsend_otel._core.usage import (
    NO_USAGE,
    PlanWindow,
    PriceOf,
    Tokens,
    Usage,
    UsageEvent,
    with_readings,
)

# --------------------------------------------------------------------------------------------------
# What a request asks of the limits before it is sent, and what they answer.

# A request whose limit cannot be lowered is sent only if its input and this much output fit.
ALLOWANCE_TOKENS = 4096


class CostEstimate(Struct, frozen=True):
    """A request's worst case. The output counts are of tokens in each of its answers."""

    # What it can use whatever its output limit is.
    input: Usage
    usd_per_output_token: float
    answers: int
    # It is refused unless this much output fits.
    least: int
    # The most output that it can have if its limit is not lowered.
    most: int
    # The highest output limit that may be written into it.
    highest_limit: int
    # The least that a share of what is left must come to. At 0 it cannot do with a share.
    least_share: int = 0
    # It set no output limit of its own, and gets a share of what is left.
    open_ended: bool = False
    # The part of `input` that is for tools on the server. It does not come out of a share.
    tools_usd: float = 0.0
    # The reserve for the last requests, which must be left beside it but is not held.
    wrap_up_reserve: Usage = NO_USAGE
    # It leads to an agent's last answer, so `max_plan_percent` does not refuse it.
    is_wrapping_up: bool = False

    def usage(self, output: int) -> Usage:
        """Return the most that the request can use if it is allowed this much output."""
        written = output * self.answers
        usd = written * self.usd_per_output_token
        return self.input + Usage(Tokens(output=written), estimated_usd=usd)

    def output_within(self, usd: float, tokens: float) -> tuple[float, float]:
        """Return how much output fits in those dollars, and how much in those tokens."""
        price = self.usd_per_output_token * self.answers
        by_usd = (usd - self.input.spend_usd) / price if price else math.inf
        return by_usd, (tokens - self.input.tokens.total) / self.answers


class Allowance(Struct, frozen=True):
    """How many output tokens a request may have in each of its answers."""

    output: int
    # Set if `output` is all that a limit leaves: the stop for a reply that is cut there.
    if_cut: Stop | None = None


class Hold:
    """The most that a request in flight can use, or all those of an inner run."""

    def __init__(self, most: Usage = NO_USAGE) -> None:
        self.most = most
        # When a shared budget covered it, which decides the window that it counts in.
        self.admitted_at = 0.0
        # It has not been given, only as the budget store has yet to answer.
        self.waits_for_store = False
        # The part that stays unconfirmed, if it has ended without its final usage.
        self.unconfirmed = NO_USAGE
        # Called when another request waits for it. It must not block.
        self.hurry: Callable[[], object] = lambda: None
        # Its client has left, and the reply is being read all the same.
        self.abandoned = False
        # A ticket names a body that was sent, so that a proxy further out does not count it again.
        self.tickets: list[str] = []


# --------------------------------------------------------------------------------------------------
# Counts a run's usage from all of its sources, and admits a request before it is sent.

# A share is this part of what no request holds, and at least that part of all that is left.
_SHARE_OF_FREE, _SHARE_OF_LEFT = 1 / 2, 1 / 10
_NO_PLAN_FIGURE = (
    "max_plan_percent cannot stop this run unless a reply says how much of a plan is used, and the "
    "first did not; that takes a Claude or ChatGPT subscription"
)


class UsageCounter:
    """Adds up a run's usage and holds, and says what fits. The caller brings clock and lock."""

    def __init__(self, price_of: PriceOf, limits: Limits) -> None:
        self.limits = limits
        self.price_of = price_of
        self.holds: set[Hold] = set()
        # The most that requests whose end was not seen can have used, less what was booked.
        self.unconfirmed = NO_USAGE
        # What the run's parent last said that it has left.
        self.outer_remaining = Remaining()
        # What the run can get of its shared budgets, while busy runs keep it from getting more.
        self.obtainable_usd = math.inf
        self.plan_windows: tuple[PlanWindow, ...] = ()
        self._used_tickets: set[str] = set()
        self._index = RequestIndex()
        self._tallies = 0
        self._open: list[Tally] = []
        self._closed = NO_USAGE

    @property
    def usage(self) -> Usage:
        """All that the run is known to have used."""
        usage = self._closed
        for tally in self._open:
            usage += tally.usage
        return usage

    @property
    def counted(self) -> Usage:
        """What the limits count: the usage, and what is unconfirmed."""
        if self.unconfirmed is NO_USAGE:
            return self.usage
        dollars_only = Usage(estimated_usd=self.unconfirmed.spend_usd)
        return self.usage + (self.unconfirmed if self.limits.hard_cap else dollars_only)

    @property
    def held(self) -> Usage:
        """The most that the requests in flight can use."""
        return sum((hold.most for hold in self.holds), NO_USAGE)

    @property
    def counts_estimates(self) -> str:
        """The dollar limit, if any, that tokens with no price would slip past."""
        return self.limits.counts_estimates or self.outer_remaining.dollar_limit

    @property
    def plan_is_used_up(self) -> bool:
        """Whether a window of the plan has reached `max_plan_percent`."""
        return bool(self.limits.full_windows(self.plan_windows))

    def open(self, model: str, start_ns: int) -> Tally:
        """Start counting an iteration, or usage that came after its iteration had ended."""
        self._tallies += 1
        limits_dollars = bool(self.limits.max_cost_usd or self.counts_estimates)
        tally = Tally(self._tallies, self._index, self.price_of, model, start_ns, limits_dollars)
        self._open.append(tally)
        return tally

    def add(
        self, tally: Tally, source: str, events: Iterable[UsageEvent], now_ns: int
    ) -> list[str]:
        """Count what a source has told, and return any warnings for the user."""
        warnings = [warning for event in events if (warning := tally.add(source, event, now_ns))]
        tally.update(requests_in_flight=bool(self.holds))
        if tally.plan_windows:
            self.plan_windows = with_readings(self.plan_windows, tally.plan_windows)
        elif self.limits.max_plan_percent and tally.has_seen_a_reply and not self.plan_windows:
            warnings.append(_NO_PLAN_FIGURE)
        return warnings

    def close(self, tally: Tally) -> None:
        """Stop counting an iteration, and keep its total."""
        self._open.remove(tally)
        self._closed += tally.usage

    def remaining_usd(self) -> float | None:
        """Return the dollars that are left, or None if there is no dollar limit."""
        abandoned = sum(hold.most.spend_usd for hold in self.holds if hold.abandoned)
        own = self.limits.remaining_usd(self.counted + Usage(estimated_usd=abandoned))
        least = min(math.inf if own is None else own, self.outer_remaining.usd)
        return None if least == math.inf else least

    def remaining(self) -> Remaining:
        """Return what this run's own limits leave."""
        held = self.limits.held(self.counted)
        left = {name: 0.0 if reached(used, limit) else limit - used for name, used, limit in held}
        tightest = min(filter(left.__contains__, DOLLAR_LIMITS), key=left.__getitem__, default="")
        gone = next((name for name, amount in left.items() if not amount), "")
        return Remaining(
            usd=left.get(tightest, math.inf),
            tokens=left.get("max_tokens", math.inf),
            dollar_limit=tightest,
            reached=gone,
            plan_percent=self._plan_percent_left(),
        )

    def allow(self, estimate: CostEstimate) -> Allowance | Stop | None:
        """Say how much output a request may have. Take its hold before letting go of the lock.

        Only spend refuses. None means that holds are in the way: ask again when one has ended.
        """
        estimate = replace(estimate, input=estimate.input + estimate.wrap_up_reserve)
        counted, held, remaining = self.counted, self.held, self.remaining()
        if not (remaining.plan_percent or estimate.is_wrapping_up):
            return refusal(PLAN_LIMIT, explain.plan_used_up(self.limits, self.plan_windows))
        by_usd, by_tokens = estimate.output_within(remaining.usd, remaining.tokens)
        least = min(estimate.most, estimate.least)
        if limit := self.limits.passed_by(counted, estimate.usage(least)):
            detail = explain.refusal(
                limit, estimate.usage(least), remaining, self.unconfirmed.spend_usd
            )
            return refusal(limit, detail)
        output = fits = int(min(estimate.most, max(least, min(by_usd, by_tokens))))
        # An abandoned request may never end, so nobody waits for it who can do with less.
        # Nor does a request wait for long on other runs, which may never stop drawing.
        may_never_fit = self.obtainable_usd < math.inf or any(h.abandoned for h in self.holds)
        if estimate.least_share and (estimate.open_ended or may_never_fit):
            output = int(min(fits, self._share(estimate, remaining, held)))
        # A limit that is lower than it need be is worse than a hold that is larger than a share.
        if (highest := max(least, estimate.highest_limit)) < output < estimate.most:
            needs_none = not self.limits.passed_by(counted + held, estimate.usage(estimate.most))
            output = estimate.most if needs_none else highest
        if self.limits.passed_by(counted + held, estimate.usage(output)):
            return None
        if output < fits or output == estimate.most:
            return Allowance(output)
        limit = "max_tokens" if by_tokens < by_usd else remaining.dollar_limit
        return Allowance(output, refusal(limit, explain.cut(limit, self.unconfirmed.spend_usd)))

    def add_unconfirmed(self, most: Usage) -> None:
        """Add to what is unconfirmed. A negative amount takes some back."""
        self.unconfirmed += replace(most, turns=0)
        if self.unconfirmed.spend_usd < 1e-12 and not self.unconfirmed.tokens.total:
            self.unconfirmed = NO_USAGE

    def end_unconfirmed(self, hold: Hold, most: Usage, booked: Usage) -> None:
        """End a hold, and leave unconfirmed what `most` has beyond the usage that was `booked`."""
        usd = max(0.0, most.spend_usd - max(0.0, booked.spend_usd))
        self.holds.discard(hold)
        hold.unconfirmed = Usage(most.tokens.beyond(booked.tokens), estimated_usd=usd)
        self.add_unconfirmed(hold.unconfirmed)

    def leave_holds_unconfirmed(self) -> None:
        """Make every hold unconfirmed, as the run ends before those requests do."""
        if self.holds:
            self.add_unconfirmed(self.held)
        self.holds.clear()

    def set_hold(self, hold: Hold, most: Usage, tickets: list[str]) -> None:
        """Change the hold that stands for all of an inner run's requests in flight."""
        hold.most, hold.tickets = most, tickets
        if most == NO_USAGE:
            self.holds.discard(hold)
        else:
            self.holds.add(hold)

    def give_ticket(self, hold: Hold, ticket: str, is_used: bool) -> None:
        """Name a hold's request. A ticket that `is_used` is only for a proxy further out."""
        hold.tickets = [ticket]
        if is_used:
            self._used_tickets.add(ticket)

    def use_ticket(self, digest: Callable[[], str]) -> bool:
        """Use up a ticket for the body with this digest, and return whether there was one."""
        tickets = {ticket for hold in self.holds for ticket in hold.tickets}
        self._used_tickets &= tickets
        if unused := tickets - self._used_tickets:
            prefix = digest()
            for ticket in unused:
                if ticket.startswith(prefix):
                    self._used_tickets.add(ticket)
                    return True
        return False

    def _plan_percent_left(self) -> float:
        limits = self.limits
        if not (limits.hard_cap and limits.max_plan_percent):
            return math.inf
        used = max((window.percent for window in self.plan_windows), default=0.0)
        return 0.0 if self.plan_is_used_up else limits.max_plan_percent - used

    def _share(self, estimate: CostEstimate, remaining: Remaining, held: Usage) -> float:
        def within(part: float, usd: float, tokens: float) -> float:
            return min(estimate.output_within(usd * part + estimate.tools_usd, tokens * part))

        free_usd = min(remaining.usd - held.spend_usd, self.obtainable_usd)
        return max(
            estimate.least_share,
            within(_SHARE_OF_FREE, free_usd, remaining.tokens - held.tokens.total),
            within(_SHARE_OF_LEFT, remaining.usd, remaining.tokens),
        )
