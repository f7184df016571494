"""Counts a run's usage from all of its sources, and admits a request before it is sent."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from fullsend_otel._core import explain
from fullsend_otel._core.holds import Allowance, Claim, Hold, Room
from fullsend_otel._core.limits import DOLLAR_METERS, Limits, reached
from fullsend_otel._core.price import PriceOf
from fullsend_otel._core.request_index import RequestIndex
from fullsend_otel._core.stop import Stop, refusal
from fullsend_otel._core.tally import Tally
from fullsend_otel._core.usage import NO_USAGE, Usage, UsageEvent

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
