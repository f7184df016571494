"""Counts a run's usage from all of its sources, and admits a request before it is sent."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from msgspec import Struct
from msgspec.structs import replace

from fullsend_otel._core import explain
from fullsend_otel._core.limits import DOLLAR_METERS, Limits, Room, reached
from fullsend_otel._core.stop import Stop, refusal
from fullsend_otel._core.tally import RequestIndex, Tally
from fullsend_otel._core.usage import NO_USAGE, PriceOf, Tokens, Usage, UsageEvent

# --------------------------------------------------------------------------------------------------
# What a request asks of the limits before it is sent, and what they answer.

# A request whose limit cannot be lowered is sent only if its input and this much output fit.
ALLOWANCE_TOKENS = 4096


class Claim(Struct, frozen=True):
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
    keep_back: Usage = NO_USAGE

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
        # The part that stays unconfirmed, if it has ended without its final usage.
        self.kept = NO_USAGE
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


class Meter:
    """Adds up a run's usage and holds, and says what fits. The caller brings clock and lock."""

    def __init__(self, price_of: PriceOf, limits: Limits) -> None:
        self.limits = limits
        self.price_of = price_of
        self.holds: set[Hold] = set()
        # The most that requests whose end was not seen can have used, less what was booked.
        self.kept = NO_USAGE
        # What the run's parent last said that it has left.
        self.outer_room = Room()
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
        if self.kept is NO_USAGE:
            return self.usage
        dollars_only = Usage(estimated_usd=self.kept.spend_usd)
        return self.usage + (self.kept if self.limits.hard_cap else dollars_only)

    @property
    def held(self) -> Usage:
        """The most that the requests in flight can use."""
        return sum((hold.most for hold in self.holds), NO_USAGE)

    @property
    def counts_estimates(self) -> str:
        """The dollar limit, if any, that tokens with no price would slip past."""
        return self.limits.counts_estimates or self.outer_room.dollar_limit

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
        return [*warnings, *map(explain.cautious_rate, tally.cautiously_priced)]

    def close(self, tally: Tally) -> None:
        """Stop counting an iteration, and keep its total."""
        self._open.remove(tally)
        self._closed += tally.usage

    def remaining_usd(self) -> float | None:
        """Return the dollars that are left, or None if there is no dollar limit."""
        abandoned = sum(hold.most.spend_usd for hold in self.holds if hold.abandoned)
        own = self.limits.remaining_usd(self.counted + Usage(estimated_usd=abandoned))
        least = min(math.inf if own is None else own, self.outer_room.usd)
        return None if least == math.inf else least

    def room(self) -> Room:
        """Return what this run's own limits leave."""
        held = self.limits.held(self.counted)
        left = {name: 0.0 if reached(used, limit) else limit - used for name, used, limit in held}
        tightest = min(filter(left.__contains__, DOLLAR_METERS), key=left.__getitem__, default="")
        gone = next((name for name, amount in left.items() if not amount), "")
        return Room(
            usd=left.get(tightest, math.inf),
            tokens=left.get("max_tokens", math.inf),
            dollar_limit=tightest,
            reached=gone,
        )

    def allow(self, claim: Claim) -> Allowance | Stop | None:
        """Say how much output a request may have. Take its hold before letting go of the lock.

        Only spend refuses. None means that holds are in the way: ask again when one has ended.
        """
        claim = replace(claim, input=claim.input + claim.keep_back)
        counted, held, room = self.counted, self.held, self.room()
        by_usd, by_tokens = claim.output_within(room.usd, room.tokens)
        least = min(claim.most, claim.least)
        if limit := self.limits.passed_by(counted, claim.usage(least)):
            detail = explain.refusal(limit, claim.usage(least), room, self.kept.spend_usd)
            return refusal(limit, detail)
        output = fits = int(min(claim.most, max(least, min(by_usd, by_tokens))))
        # An abandoned request may never end, so nobody waits for it who can do with less.
        if claim.least_share and (claim.open_ended or any(h.abandoned for h in self.holds)):
            output = int(min(fits, self._share(claim, room, held)))
        # A limit that is lower than it need be is worse than a hold that is larger than a share.
        if (highest := max(least, claim.highest_limit)) < output < claim.most:
            needs_none = not self.limits.passed_by(counted + held, claim.usage(claim.most))
            output = claim.most if needs_none else highest
        if self.limits.passed_by(counted + held, claim.usage(output)):
            return None
        if output < fits or output == claim.most:
            return Allowance(output)
        limit = "max_tokens" if by_tokens < by_usd else room.dollar_limit
        return Allowance(output, refusal(limit, explain.cut(limit, self.kept.spend_usd)))

    def keep(self, most: Usage) -> None:
        """Add to what is unconfirmed. A negative amount takes some back."""
        self.kept += replace(most, turns=0)
        if self.kept.spend_usd < 1e-12 and not self.kept.tokens.total:
            self.kept = NO_USAGE

    def keep_open_holds(self) -> None:
        """Make every hold unconfirmed, as the run ends before those requests do."""
        if self.holds:
            self.keep(self.held)
        self.holds.clear()

    def set_hold(self, hold: Hold, most: Usage, tickets: list[str]) -> None:
        """Change the hold that stands for all of an inner run's requests in flight."""
        hold.most, hold.tickets = most, tickets
        if most is NO_USAGE:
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

    def _share(self, claim: Claim, room: Room, held: Usage) -> float:
        def within(part: float, usd: float, tokens: float) -> float:
            return min(claim.output_within(usd * part + claim.tools_usd, tokens * part))

        return max(
            claim.least_share,
            within(_SHARE_OF_FREE, room.usd - held.spend_usd, room.tokens - held.tokens.total),
            within(_SHARE_OF_LEFT, room.usd, room.tokens),
        )
