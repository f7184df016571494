"""Figures and names as the reports write them."""

from __future__ import annotations

from fullsend_otel._core.text import dollars, plural, printable, spend_text
from fullsend_otel._reports.runs import RunMetrics
from fullsend_otel._reports.summary import LABEL, Summary, Total

NOTHING = "-"


def visible(text: str) -> str:
    """One line with no control characters. Unlike `printable`, it leaves `a::b` as it is."""
    return ":".join(map(printable, text.split(":")))


def spend(spend_usd: float, cost_source: str) -> str:
    unknown = cost_source == "unknown" and not spend_usd
    return "unknown" if unknown else spend_text(spend_usd, cost_source)


def total_spend(total: Total) -> str:
    """For a place where the reported and the estimated part are shown beside it."""
    return spend(total.spend_usd, "unknown" if total.unknown_cost_runs else "reported")


def part(amount: float) -> str:
    return dollars(amount) if amount else NOTHING


def parts(total: Total) -> str:
    said = [f"{dollars(total.reported_usd)} reported"] if total.reported_usd else []
    if total.estimated_usd:
        said.append(f"{dollars(total.estimated_usd)} estimated from tokens")
    if total.unknown_cost_runs:
        said.append(f"{plural(total.unknown_cost_runs, 'run')} with unknown cost")
    return ", ".join(said)


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m {rest:02}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02}m"


def started(run: RunMetrics) -> str:
    return f"{run.started_at:%Y-%m-%d %H:%M}"


def ending(run: RunMetrics) -> str:
    return run.outcome + (
        f" ({run.stop_reason})" if run.stop_reason not in ("", "verified") else ""
    )


def grouping(by: str) -> str:
    return f"label {by.removeprefix(LABEL)}" if by.startswith(LABEL) else by.replace("-", " ")


def period(summary: Summary) -> str:
    if not summary.metrics:
        return "No runs" + (f" since {summary.since:%Y-%m-%d %H:%M} UTC" if summary.since else "")
    days = dict.fromkeys(f"{summary.metrics[end].started_at:%Y-%m-%d}" for end in (0, -1))
    return f"{plural(len(summary.metrics), 'run')}, {' to '.join(days)} (UTC)"


def skipped(summary: Summary) -> str:
    folders = plural(summary.skipped, "folder")
    return f"Not counted: {folders} that could not be read." if summary.skipped else ""
