"""Makes other people's text safe to store and to show, and puts amounts into words."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datetime import datetime, tzinfo

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# GitHub Actions and Azure Pipelines obey these anywhere in a line.
_CI_COMMAND = re.compile(r"##(?=(vso)?\[)")


def valid_unicode(text: str) -> str:
    """Replace lone surrogates, which is also how Python hands over bytes that are not UTF-8."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def one_line(text: str) -> str:
    """Return `text` as one line, with its control characters escaped."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable(text: str) -> str:
    """Return `text` as one line for the command's output, which no CI runner will obey."""
    return _CI_COMMAND.sub("## ", one_line(text)).replace("::", ": :")


def dollars(amount: float) -> str:
    """Format an amount to the cent, or finer where cents would hide most of a small amount."""
    if 0 < amount < 0.00005:
        return "<$0.0001"
    return rounded(amount, 4 if amount < 1 and has_part_of_a_cent(amount) else 2)


def has_part_of_a_cent(usd: float) -> bool:
    """Return whether an amount, to four decimals, is not a whole number of cents."""
    return not rounded(usd, 4).endswith("00")


def rounded(usd: float, decimals: int) -> str:
    """Format dollars with halves rounded up, although the float 2.675 is just below its half."""
    return f"${usd + 1e-9:,.{decimals}f}"


def spend_text(spend_usd: float, cost_source: str, unconfirmed_usd: float = 0.0) -> str:
    """Format a spend with how well it is known. An unknown one is never shown as $0."""
    if unconfirmed_usd:
        return spend_range(dollars(spend_usd), dollars(unconfirmed_usd))
    if cost_source == "unknown":
        return f"at least {dollars(spend_usd)}" if spend_usd else "an unknown amount"
    return dollars(spend_usd) + (" (estimated)" if cost_source == "estimated" else "")


def spend_range(spend: str, unconfirmed: str) -> str:
    """Put a confirmed and an unconfirmed amount, both formatted already, into one phrase."""
    return f"at least {spend}, and up to {unconfirmed} more"


def spend_of_cap(spend_usd: float, cost_source: str, unconfirmed_usd: float, cap_usd: float) -> str:
    """Format a spend as `spend_text` does, followed by the cap if there is one."""
    spend = spend_text(spend_usd, cost_source, unconfirmed_usd)
    if not cap_usd:
        return spend
    comma = "," if unconfirmed_usd else ""
    return f"{spend}{comma} of a {dollars(cap_usd)} cap"


def on_a_plan(plan_usd: float, spend_usd: float) -> str:
    """Return a clause on how much of a spend a subscription has paid for, or "" if none of it."""
    if not plan_usd:
        return ""
    part = "all" if dollars(plan_usd) == dollars(spend_usd) else f"{dollars(plan_usd)} of the spend"
    return f", {part} paid by a plan"


def plural(number: int, noun: str) -> str:
    """Return the number and the noun, as in "1 run" or "2,000 runs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def iso_time(moment: datetime, zone: tzinfo, timespec: str = "seconds") -> str:
    """Return a time in ISO 8601, in this zone. UTC is written as `Z`."""
    return moment.astimezone(zone).isoformat(timespec=timespec).replace("+00:00", "Z")
