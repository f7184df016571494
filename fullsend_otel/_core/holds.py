"""What a request asks of the limits before it is sent, and what they answer."""

from __future__ import annotations

import math
from collections.abc import Callable

from msgspec import Struct

from fullsend_otel._core.stop import Stop
from fullsend_otel._core.usage import NO_USAGE, Tokens, Usage

# A request whose limit cannot be lowered is sent only if its input and this much output fit.
ALLOWANCE_TOKENS = 4096


class Room(Struct, frozen=True):
    """What is left under the limits that are checked before a request. Holds are not taken off."""

    usd: float = math.inf
    tokens: float = math.inf
    # The limit that leaves the fewest dollars, if there is one.
    dollar_limit: str = ""
    # A limit that leaves nothing, if there is one.
    reached: str = ""

    @property
    def spend_limit(self) -> str:
        """The name of a limit on dollars or tokens, if there is one."""
        return self.dollar_limit or ("max_tokens" if self.tokens < math.inf else "")

    def within(self, other: Room) -> Room:
        """Return what is left under both these limits and the `other` ones."""
        tighter = self if self.usd <= other.usd else other
        tokens = min(self.tokens, other.tokens)
        return Room(
            usd=tighter.usd,
            tokens=tokens,
            dollar_limit=tighter.dollar_limit,
            reached=self.reached or other.reached,
        )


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
