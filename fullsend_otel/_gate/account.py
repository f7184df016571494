"""What the gate needs of a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from fullsend_otel._core.holds import Allowance, Claim, Hold, Refusal, Room
from fullsend_otel._core.price import Price
from fullsend_otel._core.usage import Billing, Usage, UsageEvent


class Account(Protocol):
    """A run's meter, as one request sees it."""

    # The run wants a last answer before a limit stops it, and wants a loop of tool calls stopped.
    wraps_up: bool
    stops_loops: bool

    def price(self, model: str, billing: Billing) -> Price | None: ...

    def room(self) -> Room: ...

    def now_ns(self) -> int:
        """By the clock that the run's other sources are timed with, as the times are compared."""

    def hold(self, claim: Claim) -> tuple[Hold, Allowance] | Refusal | None:
        """Read the room and take the hold, in one step. None is to wait, and ask again."""

    def sending(self, hold: Hold, body: bytes) -> None: ...

    def end(
        self, hold: Hold | None, events: Sequence[UsageEvent], most: Usage | None = None
    ) -> None:
        """Settle a hold, or with no usage release it. What `most` has beyond them is kept.

        A hold that was kept may be ended once more, which takes the place of what was kept.
        """

    def refuse(self, refusal: Refusal) -> None: ...

    def leave_note(self) -> None:
        """Have the agent add the wrap-up note itself, if it can."""
