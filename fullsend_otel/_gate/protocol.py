"""The interface of an exchange: its commands and events, and what it needs of a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import msgspec

from fullsend_otel._core.counter import Allowance, CostEstimate, Hold
from fullsend_otel._core.errors import NOT_SENT, NOT_SENT_HEADER
from fullsend_otel._core.limits import Remaining
from fullsend_otel._core.stop import Stop
from fullsend_otel._core.usage import Billing, Price, Usage, UsageEvent

# Commands for I/O


class Count(NamedTuple):
    """Post this to the request's host, with its headers. The result is the reply's plain body.

    That is empty if the host cannot be reached.
    """

    # The path and the query.
    target: str
    body: bytes


class Wait(NamedTuple):
    """Wait to be woken. The result is False if that did not come in time, or cannot be awaited."""

    seconds: float
    # Takes the function that wakes the waiter, and returns one that cancels the call.
    on_change: Callable[[Callable[[], object]], Callable[[], object]]
    # Only the budget store's answer is awaited, which comes whatever this thread does.
    for_store: bool = False


class Send(NamedTuple):
    """Send the request with this body. The result is the `Head` of its reply."""

    body: bytes
    # It asks for a stream, which ends if its client leaves.
    streams: bool = False


class Read(NamedTuple):
    """Read more of the reply. The result is a part of its body, which is empty at the end.

    It is the `Head` if that has not come yet, and may be None after `seconds` of silence.
    """

    seconds: float


# Commands for the client. They have no result.


class Answer(NamedTuple):
    """Give the client our own reply, in a shape that the clients of every API read."""

    status: int
    # It has figures only for a person: some clients retry when they see 500 or 429 in a message.
    message: str
    by_a_limit: bool = False
    # The client shows a person the whole body, so that is the message alone.
    is_plain: bool = False

    @property
    def headers(self) -> list[tuple[str, str]]:
        """The reply's headers, less its length."""
        retry = "true" if self.status == 502 else "false"  # a network fault may pass
        mark = [(NOT_SENT_HEADER, "true")] if self.by_a_limit else []
        kind = "text/plain; charset=utf-8" if self.is_plain else "application/json"
        return [("content-type", kind), ("x-should-retry", retry), *mark]

    @property
    def body(self) -> bytes:
        """The reply's JSON, or its plain text."""
        message = f"{NOT_SENT}: {self.message}"
        if self.is_plain:
            return message.encode(errors="replace")
        error = {"type": "invalid_request_error", "code": str(self.status), "message": message}
        return msgspec.json.encode({"type": "error", "error": error, "message": message})


class StartReply(NamedTuple):
    """Give the client the head of the host's reply."""

    # The headers to leave out, as they are not true of the body that the client will get.
    stale_headers: tuple[str, ...] = ()


class Relay(NamedTuple):
    """Give the client this part of the reply's body."""

    data: bytes


class Cut(Exception):
    """Close both connections: the reply has used up what was held for it. This one is raised."""


# Events


class Head(NamedTuple):
    """The status of a reply, and its headers by their lower-case names."""

    status: int
    headers: Mapping[str, str]


class ClientLeft(Exception):
    """The client has given up, and the reply could still be read."""


class Failed(Exception):
    """No more of the reply can be had. Unless the request was `sent`, it has cost nothing."""

    def __init__(self, sent: bool = True) -> None:
        self.sent = sent


Command = Count | Wait | Send | Read | Answer | StartReply | Relay
Event = Head | bytes | bool | ClientLeft | Failed | None


# --------------------------------------------------------------------------------------------------
# What the gate and the proxy need of a run.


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
