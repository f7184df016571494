"""What an inner run and the run around it say to each other, whether by call or by socket."""

from __future__ import annotations

from typing import Protocol

from msgspec import Struct

from fullsend_otel._core.holds import Allowance, Claim, Refusal, Room
from fullsend_otel._core.usage import NO_USAGE, InnerUsage, Usage


class Terms(Struct, frozen=True):
    """What a run tells the runs inside it. It holds no password."""

    run_id: str
    # Its booking.json, if it is under shared budgets.
    booking: str = ""
    # The store that its children's environment would have named.
    store: str = ""
    # It has a proxy, or a run around it has.
    proxied: bool = False
    # Where other processes reach it.
    address: str = ""
    format_version: int = 1


class InnerTotal(Struct, frozen=True):
    """All that an inner run has used so far."""

    # What belongs to no model, such as tool calls, is under "".
    models: dict[str, Usage] = {}
    kept: Usage = NO_USAGE
    held: Usage = NO_USAGE
    tickets: list[str] = []
    iterations: int = 0
    # It has missed some spend; and it will have if it dies now.
    is_floor: bool = False
    is_floor_if_lost: bool = False
    # It reads its own requests on the wire.
    metered: bool = False
    # What is known of the usage that is new in this total. The parent fills in the amounts.
    latest: InnerUsage = InnerUsage()
    # A limit of the parent's, or of a run further out, has stopped one of its requests.
    refusal: Refusal | None = None


class ParentGone(Exception):
    """The outer run has ended or died, and has not counted what it was just told."""


class Parent(Protocol):
    def report(self, total: InnerTotal) -> Room:
        """To return is to acknowledge: the total is then in the parent's journal."""

    def allow(self, claim: Claim) -> Allowance | Refusal | None:
        """As `Meter.allow`. The parent holds what it allows, until the next report."""

    def leave(self) -> None:
        """The inner run has ended or died."""
