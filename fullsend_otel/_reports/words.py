"""Figures and names as the reports write them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fullsend_otel._core.text import has_part_of_a_cent, plural, printable, rounded, spend_text
from fullsend_otel._reports.summary import LABEL, NONE, Summary, Total
from fullsend_otel._stores.metrics import Metrics

NOTHING = "-"


def visible(text: str) -> str:
    """One line with no control characters. Unlike `printable`, it leaves `a::b` as it is."""
    if text.isprintable() and "##" not in text:  # most text, and this is many times quicker
        return text
    return ":".join(map(printable, text.split(":")))


def spend(spend_usd: float, cost_source: str, unconfirmed_usd: float) -> str:
    unknown = cost_source == "unknown" and not (spend_usd or unconfirmed_usd)
    return "unknown" if unknown else spend_text(spend_usd, cost_source, unconfirmed_usd)


def job_spend(run: Metrics) -> str:
    return spend(run.job_spend_usd, floor_if(run.job_spend_is_floor), 0)


class Money:
    """Writes amounts with the same number of decimals."""

    def __init__(self, shows_parts_of_a_cent: bool) -> None:
        self.decimals = 4 if shows_parts_of_a_cent else 2

    @classmethod
    def of_report(cls, summary: Summary) -> Money:
        total, most = summary.total.spend_usd, summary.costliest_run_usd
        return cls((total < 1 or most < 0.1) and any(map(has_part_of_a_cent, (total, most))))

    @classmethod
    def of_steps(cls, amounts: Sequence[float]) -> Money:
        return cls(any(usd < 0.1 and has_part_of_a_cent(usd) for usd in amounts))

    def __call__(self, usd: float | None, cost_source: str = "reported") -> str:
        least = 10.0**-self.decimals
        if usd is None or (cost_source == "unknown" and usd < least / 2):
            return "unknown"
        text = "<" * (usd < least / 2) + rounded(max(usd, least), self.decimals) if usd else "$0.00"
        if cost_source == "unknown":
            return f"at least {text}"
        return f"{text} (estimated)" if cost_source == "estimated" else text

    def part(self, usd: float) -> str:
        return self(usd) if usd else NOTHING


def floor_if(unknown_cost_runs: int) -> str:
    """The cost source for a sum, which does not say that a part of it is estimated."""
    return "unknown" if unknown_cost_runs else "reported"


def parts(total: Total, money: Callable[[float], str]) -> str:
    said = [f"{money(total.reported_usd)} reported"] if total.reported_usd else []
    if total.estimated_usd:
        said.append(f"{money(total.estimated_usd)} estimated from tokens")
    if total.unknown_cost_runs:
        said.append(f"{plural(total.unknown_cost_runs, 'run')} with unknown cost")
    return ", ".join(said)


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m {rest:02}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02}m"


def ending(run: Metrics) -> str:
    said_already = run.skipped or run.stop_reason in ("", "verified")
    return run.reported_outcome if said_already else f"{run.outcome} ({run.stop_reason})"


def work_item(run: Metrics) -> str:
    return NONE if run.work_item_id == "unknown" else run.work_item_id


def grouping(key: str) -> str:
    return f"label {key.removeprefix(LABEL)}" if key.startswith(LABEL) else key.replace("-", " ")


def period(summary: Summary) -> str:
    only = " stopped by a budget" * summary.selection.stopped_by_budget
    if summary.total.runs:
        return f"{plural(summary.total.runs, 'run')}{only}, {' to '.join(summary.days)} (UTC)"
    ends = {"since": summary.selection.since, "before": summary.selection.until}
    return f"No runs{only}" + "".join(
        f" {word} {at:%Y-%m-%d %H:%M} UTC" for word, at in ends.items() if at
    )


def left_out(summary: Summary) -> list[str]:
    said = []
    if folders := summary.unreadable_folders:
        said.append(f"Not counted: {plural(folders, 'folder')} that could not be read.")
    if inner := summary.inner_runs:
        said.append(f"Counted as part of the runs that started them: {plural(inner, 'inner run')}.")
    return said
