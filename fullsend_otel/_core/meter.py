"""Counts a run's usage from all of its sources, and admits a request before it is sent."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from fullsend_otel._core.limits import DOLLAR_METERS, Limits
from fullsend_otel._core.price import PriceOf
from fullsend_otel._core.request_index import RequestIndex
from fullsend_otel._core.tally import Tally
from fullsend_otel._core.usage import NO_USAGE, Usage, UsageEvent


class Room(NamedTuple):
    """What the limits that hold before a request leave for it. Others' holds are not taken off."""

    usd: float = math.inf
    tokens: float = math.inf
    # The limit that leaves the fewest dollars.
    dollar_limit: str = "max_cost_usd"


class Hold:
    """The most that a request in flight can use."""

    def __init__(self, most: Usage) -> None:
        self.most = most


class Refused(NamedTuple):
    limit: str


class Meter:
    """Pure arithmetic: the caller brings the clock and the lock."""

    def __init__(self, price_of: PriceOf, limits: Limits) -> None:
        self.limits = limits
        self.price_of = price_of
        self._index = RequestIndex()
        self._tallies = 0
        self._open: list[Tally] = []
        self._closed = NO_USAGE
        self._holds: set[Hold] = set()
        self._written_off = NO_USAGE

    @property
    def usage(self) -> Usage:
        usage = self._closed
        for tally in self._open:
            usage += tally.usage
        return usage

    def open(self, model: str, start_ns: int) -> Tally:
        """Start counting an iteration, or usage that came after its iteration had ended."""
        self._tallies += 1
        self._open.append(Tally(self._tallies, self._index, self.price_of, model, start_ns))
        return self._open[-1]

    def add(
        self, tally: Tally, source: str, events: Iterable[UsageEvent], now_ns: int
    ) -> list[str]:
        """Returns warnings for the user."""
        warnings = [warning for event in events if (warning := tally.add(source, event, now_ns))]
        tally.update()
        return warnings

    def close(self, tally: Tally) -> None:
        self._open.remove(tally)
        self._closed += tally.usage

    def room(self) -> Room:
        usage = self.usage + self._written_off
        left = {name: limit - used for name, used, limit in self.limits.held(usage)}
        tightest = min(DOLLAR_METERS, key=lambda name: left.get(name, math.inf))
        return Room(left.get(tightest, math.inf), left.get("max_tokens", math.inf), tightest)

    def hold(self, most: Usage) -> Hold | Refused | None:
        """None means that only others' holds are in the way: ask again when one has ended."""
        usage = self.usage + self._written_off
        if limit := self.limits.passed_by(usage, most):
            return Refused(limit)
        if self.limits.passed_by(sum((hold.most for hold in self._holds), usage), most):
            return None
        self._holds.add(hold := Hold(most))
        return hold

    def settle(
        self, hold: Hold, tally: Tally, source: str, events: Iterable[UsageEvent], now_ns: int
    ) -> list[str]:
        """Replace a hold by what its request used."""
        self.release(hold)
        return self.add(tally, source, events, now_ns)

    def write_off(self, most: Usage) -> None:
        """Admit no more requests against what a request whose end we will not see may use."""
        self._written_off += most

    def release(self, hold: Hold) -> None:
        self._holds.discard(hold)
