"""What the gate and the proxy need of a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from fullsend_otel._core.counter import Allowance, CostEstimate, Hold
from fullsend_otel._core.limits import Remaining
from fullsend_otel._core.stop import Stop
from fullsend_otel._core.usage import Billing, Price, Usage, UsageEvent


class Admitted(NamedTuple):
    """The hold of a request that may be sent, and the output that it covers."""

    hold: Hold
    allowance: Allowance


class Limiter(Protocol):
    """A run and its limits, as one request sees them."""

    # The run wants a last answer before a limit stops it, and wants a loop of tool calls stopped.
    wraps_up: bool
    stops_loops: bool
    # A person is at the agent's terminal, reads a refusal, and may go on after it.
    is_attended: bool = False
    # The last `hold` found nothing in its way but that the budget store has yet to answer.
    waits_for_store: bool = False

    def price(self, model: str, billing: Billing) -> Price | None:
        """Look up a model's price, the user's own first."""

    def remaining(self) -> Remaining:
        """Return what the limits leave."""

    def now_ns(self) -> int:
        """Return the time, by the clock that the run's other sources are timed with."""

    def hold(self, estimate: CostEstimate) -> Admitted | Stop | None:
        """See what is left and take the hold, in one step. None means that holds are in the way."""

    def on_change(self, wake: Callable[[], object]) -> Callable[[], object]:
        """Have `wake` called once, when it is worth asking for the hold again.

        A change since the last `hold` counts. The function that is returned cancels the call.
        """

    def sending(self, hold: Hold, body: bytes) -> None:
        """Give the body a ticket, if it may pass a proxy of ours that must not count it again."""

    def use_ticket(self, body: bytes) -> bool:
        """Return whether the HTTP hook or an inner run has admitted this body. It passes once."""

    def settle(
        self, hold: Hold | None, events: Sequence[UsageEvent], most: Usage | None = None
    ) -> None:
        """Settle a hold, or with no usage release it. What `most` has beyond that is unconfirmed.

        Such a hold may be settled once more, which takes the place of what was unconfirmed.
        """

    def stop(self, stop: Stop) -> None:
        """Stop the run, and mark the request's iteration as cut short."""

    def refusal_text(self, stop: Stop) -> str:
        """Tell a person which limit has refused a request, with its figures and what to do."""

    def leave_note(self) -> None:
        """Have the agent add the wrap-up note itself, if it can."""

    def mark_metered(self) -> None:
        """Note that a model request has come. If it is refused, its cost is a known nothing."""

    def note_session(self, headers: Mapping[str, str]) -> None:
        """Learn the id of the agent's conversation from its first request, for `resume`."""

    def note_uncounted(self, cause: str) -> None:
        """Make the cost a lower bound, as model traffic passes unread."""

    def warn(self, message: str) -> None:
        """Warn the user, once."""
