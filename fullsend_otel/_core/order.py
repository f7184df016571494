"""A person's order to stop a run, or to freeze a shared budget."""

from __future__ import annotations

from datetime import datetime

from msgspec import Struct

from fullsend_otel._core.holds import Refusal

STOPPED = "stopped"


class Order(Struct, frozen=True):
    person: str
    given_at: datetime
    reason: str
    # The budget or the account that it freezes, if it does.
    frozen: str = ""

    @property
    def refusal(self) -> Refusal:
        return Refusal(STOPPED, str(self))

    def __str__(self) -> str:
        act = f"froze shared budget {self.frozen}" if self.frozen else "stopped the run"
        return f"{self.person[:200]} {act}: {self.reason[:500]}"
