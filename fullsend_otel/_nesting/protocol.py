"""What an inner run and the run around it say to each other, whether by call or by socket."""

from __future__ import annotations

import math
from typing import Protocol

from msgspec import Struct
from msgspec.structs import astuple, replace

from fullsend_otel._core.counter import Allowance, CostEstimate, Hold, UsageCounter
from fullsend_otel._core.limits import Limits, Remaining
from fullsend_otel._core.stop import Stop, refusal
from fullsend_otel._core.usage import NO_USAGE, InnerUsage, OwnPrice, Usage


class ParentInfo(Struct, frozen=True):
    """What a run tells the runs inside it. It holds no password."""

    run_id: str
    # Its booking.json, if it is under shared budgets.
    booking: str = ""
    # The store that its children's environment would have named.
    store: str = ""
    # It has a proxy, or a run around it has.
    proxied: bool = False
    # It has a hard limit on dollars or tokens, or a run around it has.
    has_hard_limit: bool = False
    # Where other processes reach it.
    address: str = ""
    # Those of the run around it.
    outer: ParentInfo | None = None
    format_version: int = 1
    # The user's own prices, for an inner run that is given none.
    prices: dict[str, OwnPrice] = {}


class InnerTotal(Struct, frozen=True):
    """All that an inner run has used so far."""

    # What belongs to no model, such as tool calls, is under "".
    models: dict[str, Usage] = {}
    unconfirmed: Usage = NO_USAGE
    held: Usage = NO_USAGE
    tickets: list[str] = []
    # What an earlier parent left unconfirmed for requests that the inner run now counts itself.
    taken_over: Usage = NO_USAGE
    iterations: int = 0
    # The inner run has missed some spend.
    is_lower_bound: bool = False
    # It would have missed some if it died now, as its open iteration has shown no cost yet.
    is_lower_bound_if_lost: bool = False
    # It reads its own requests on the wire.
    metered: bool = False
    # The processes that do so, its own and those of runs inside it.
    metering_pids: list[int] = []
    # What is known of the usage that is new in this total. The parent fills in the amounts.
    latest: InnerUsage = InnerUsage()
    # A limit of the parent's, or of a run further out, has stopped one of its requests.
    stop: Stop | None = None

    def beyond(self, known: InnerTotal) -> InnerTotal:
        """Leave out what an earlier parent has counted. An estimate of its is not taken back."""
        if not (known.models or known.unconfirmed.spend_usd or known.held.spend_usd):
            return self
        rest = {name: use - known.models.get(name, NO_USAGE) for name, use in self.models.items()}
        models = {name: use for name, use in rest.items() if is_sound(use)}
        return replace(
            self,
            models=models,
            unconfirmed=self.unconfirmed - known.unconfirmed,
            taken_over=known.held,
        )

    @property
    def counted(self) -> Usage:
        """What a limit counts of it: the usage, and what is unconfirmed."""
        return sum(self.models.values(), self.unconfirmed)


def is_sound(usage: Usage) -> bool:
    """Check that no amount is below zero or absurd, as an agent can pose as an inner run."""
    amounts = *astuple(usage.tokens), usage.reported_usd, usage.spend_usd
    return all(-1e-9 < amount < 1e300 for amount in amounts)


class ParentGone(Exception):
    """The outer run has ended or died, and has not counted what it was just told."""


class ParentSilent(Exception):
    """The outer run has not answered in time, as when it is paused. It may yet do so."""


class Parent(Protocol):
    """The run around an inner run, in this process or in another."""

    def report(self, total: InnerTotal) -> Remaining:
        """Tell the parent the total, and return what it has left.

        On return the total is acknowledged: it is in the parent's journal.
        """

    def allow(self, estimate: CostEstimate) -> Allowance | Stop | None:
        """Ask as `UsageCounter.allow` does. What is allowed is held until the next report."""

    def before_begin(self) -> None:
        """Have the parent make sure of its reservation, as an iteration is to start."""

    def leave(self) -> None:
        """Tell the parent that the inner run has ended or died."""


class StandInParent:
    """Stands in for a parent that is silent or gone, with what it last had left."""

    def __init__(self, remaining: Remaining, counted: Usage) -> None:
        """Keep to `remaining`, which was given when the inner run had used `counted`."""
        self._remaining, self._counted_then = remaining, counted
        limits = Limits(
            # A limit of 0 would be none.
            max_cost_usd=max(remaining.usd, 1e-12) if remaining.dollar_limit else 0.0,
            max_tokens=max(int(remaining.tokens), 1) if remaining.tokens < math.inf else 0,
            hard_cap=True,
        )
        self._counter = UsageCounter(lambda model, billing: None, limits)

    def report(self, total: InnerTotal) -> Remaining:
        """Return what is left, now that the inner run has used this much."""
        self._counter.unconfirmed = total.counted - self._counted_then
        self._counter.holds = {Hold(total.held)}
        left = self._counter.remaining()
        return replace(left, reached=self._remaining.reached or left.reached)

    def allow(self, estimate: CostEstimate) -> Allowance | Stop | None:
        """Answer as the parent would, from what it last had left."""
        if limit := self._remaining.reached:
            return refusal(limit, f"the next request was not sent, as {limit} was reached")
        return self._counter.allow(estimate)
