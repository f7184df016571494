"""Makes other people's text safe to store and to show."""

import re

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# GitHub Actions and Azure Pipelines obey these anywhere in a line.
_CI_COMMAND = re.compile(r"##(?=(vso)?\[)")


def valid_unicode(text: str) -> str:
    """Replace lone surrogates, which is also how Python hands over bytes that are not UTF-8."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def one_line(text: str) -> str:
    """One line with no control characters."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable(text: str) -> str:
    """For the command's output: one line that no CI runner takes for a command."""
    return _CI_COMMAND.sub("## ", one_line(text)).replace("::", ": :")


def dollars(amount: float) -> str:
    """To the cent, or finer where cents would hide most of a small amount."""
    if 0 < amount < 0.00005:
        return "<$0.0001"
    return rounded(amount, 4 if amount < 1 and has_part_of_a_cent(amount) else 2)


def has_part_of_a_cent(usd: float) -> bool:
    return not rounded(usd, 4).endswith("00")


def rounded(usd: float, decimals: int) -> str:
    """Halves go up. As a float, $2.675 is a little less than that."""
    return f"${usd + 1e-9:,.{decimals}f}"


def spend_text(spend_usd: float, cost_source: str, unconfirmed_usd: float = 0.0) -> str:
    """An amount that says how well it is known. Unknown is never shown as $0."""
    if unconfirmed_usd:
        return spend_range(dollars(spend_usd), dollars(unconfirmed_usd))
    if cost_source == "unknown":
        return f"at least {dollars(spend_usd)}" if spend_usd else "an unknown amount"
    return dollars(spend_usd) + (" (estimated)" if cost_source == "estimated" else "")


def spend_range(spend: str, unconfirmed: str) -> str:
    return f"at least {spend}, and up to {unconfirmed} more"


def spend_of_cap(spend_usd: float, cost_source: str, unconfirmed_usd: float, cap_usd: float) -> str:
    of_cap = f"{',' * bool(unconfirmed_usd)} of a {dollars(cap_usd)} cap" if cap_usd else ""
    return spend_text(spend_usd, cost_source, unconfirmed_usd) + of_cap


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
