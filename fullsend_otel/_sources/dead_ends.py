"""Recognises the failures of an agent that no retry can mend."""

from __future__ import annotations

import re
import time
from datetime import UTC, datetime
from typing import NamedTuple

# A limit that resets sooner than this is an ordinary rate limit, which a retry may get past.
_SHORT_WAIT_SECONDS = 120
_BAD_KEY = re.compile(
    r"(?:^|status |code\W{1,3}|Error: )401\b|authentication_(?:error|failed)|ProviderAuthError"
    r"|(?:invalid|incorrect|no)[ _](?:x-)?api[ _-]key|API[ _]key[ _](?:not valid|invalid|expired)"
    r"|not logged in|please run /login|oauth_org_not_allowed|(?:log|sign) in again",
    re.IGNORECASE,
)
_NO_CREDIT = re.compile(
    r"(?:^|status |code\W{1,3}|Error: )402\b|billing_error|credit balance|out of credits"
    r"|insufficient[ _](?:quota|credits|balance)|quota exceeded\. check your plan",
    re.IGNORECASE,
)
_USAGE_LIMIT = re.compile(
    r"usage[ _]limit|hit your (?:\w+ )?limit|(?:hour|weekly) limit|daily quota|quota will reset",
    re.IGNORECASE,
)
# Only words that tell a time are taken from the agent's text, as they reach a span.
_RESET = re.compile(
    r"(?:try again|resets?|regain access)((?:[ ,]+(?:at|in|on|after|[AP]M|UTC|days?|hours?|minutes?"
    r"|seconds?|(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
    r"|\d[\d:hms-]{0,10}(?:[ap]m|st|nd|rd|th)?|\([A-Za-z_/]{3,30}\))(?!\w)){1,8})",
    re.IGNORECASE,
)


class DeadEnd(NamedTuple):
    """A failure that no retry can mend: its cause, and what the user can do about it."""

    cause: str
    advice: str


def dead_end(error_text: str, resets_at: float = 0) -> DeadEnd | None:
    """Return the failure that an agent's error tells of, or None if a retry may get past it.

    `resets_at` is when the limit that the agent hit resets, in Unix time, or 0 if it is not known.
    """
    text = error_text[:4000].strip()
    if _BAD_KEY.search(text):
        return DeadEnd("its key or login was refused", "correct the key or log in, then run again")
    if _NO_CREDIT.search(text):
        return DeadEnd("its account has no credit left", "add credit, then run again")
    if time.time() + _SHORT_WAIT_SECONDS < resets_at < 1e11:
        when = f" at {datetime.fromtimestamp(resets_at, UTC):%Y-%m-%d %H:%M} UTC"
    elif _USAGE_LIMIT.search(text) and not resets_at:
        reset = _RESET.search(text)
        when = reset[1] if reset and re.search(r"\d", reset[1]) else ""
    else:
        return None
    cause = "it has reached a usage limit" + (f", which resets{when}" if when else "")
    return DeadEnd(cause, "run again once the limit has reset")
