"""The commands that an exchange gives, and the events that it gets back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec

from fullsend_otel._core.errors import NOT_SENT, NOT_SENT_HEADER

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
