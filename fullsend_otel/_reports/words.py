"""Figures and names as the reports write them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import datetime

from fullsend_otel._core.text import has_part_of_a_cent, plural, printable, rounded, spend_text
from fullsend_otel._reports.summary import LABEL, NONE, Summary, Total
from fullsend_otel._stores.run_record import RunRecord, beyond

NOTHING = "-"


def visible(text: str) -> str:
    """Return `text` as one line with no control characters.

    Unlike `printable`, it leaves `a::b` as it is.
    """
    if text.isprintable() and "##" not in text:  # most text, and this is many times quicker
        return text
    return ":".join(map(printable, text.split(":")))


def spend(spend_usd: float, cost_source: str, unconfirmed_usd: float) -> str:
    """Return an amount in words that say how well it is known, or `unknown` if not at all."""
    unknown = cost_source == "unknown" and not (spend_usd or unconfirmed_usd)
    return "unknown" if unknown else spend_text(spend_usd, cost_source, unconfirmed_usd)


def job_spend(run: RunRecord) -> str:
    """Return in words the spend of `run` together with the runs that it resumes."""
    return spend(run.job_spend_usd, lower_bound_if(run.job_spend_is_floor), 0)


def job(last: RunRecord) -> str:
    """Return in words the spend and the outcome of the job whose last run is `last`."""
    outcome = "verified" if last.verified else ending(last)
    return f"{job_spend(last)} in all, up to {last.run_id}: {outcome}"


class Money:
    """Writes amounts with the same number of decimals."""

    def __init__(self, shows_parts_of_a_cent: bool) -> None:
        self.decimals = 4 if shows_parts_of_a_cent else 2

    @classmethod
    def of_report(cls, summary: Summary) -> Money:
        """Return a report's format, which shows parts of a cent only if its runs are cheap."""
        total, most = summary.total.spend_usd, summary.costliest_run_usd
        return cls((total < 1 or most < 0.1) and any(map(has_part_of_a_cent, (total, most))))

    @classmethod
    def of_steps(cls, amounts: Sequence[float]) -> Money:
        """Return the format for `amounts`, which shows parts of a cent if a small one has any."""
        return cls(any(usd < 0.1 and has_part_of_a_cent(usd) for usd in amounts))

    def __call__(self, usd: float | None, cost_source: str = "reported") -> str:
        """Return an amount in words, marked if it is estimated or only a lower bound."""
        least = 10.0**-self.decimals
        if usd is None or (cost_source == "unknown" and usd < least / 2):
            return "unknown"
        if not usd:
            text = "$0.00"
        elif usd < least / 2:
            text = f"<{rounded(least, self.decimals)}"
        else:
            text = rounded(max(usd, least), self.decimals)
        if cost_source == "unknown":
            return f"at least {text}"
        return f"{text} (estimated)" if cost_source == "estimated" else text

    def part(self, usd: float) -> str:
        """Return a part of a total in words, or a dash if it is 0."""
        return self(usd) if usd else NOTHING


def lower_bound_if(unknown_cost_runs: int) -> str:
    """Return the cost source to show a sum with: a lower bound if any run's cost is unknown.

    A sum does not say that a part of it is estimated.
    """
    return "unknown" if unknown_cost_runs else "reported"


def parts(total: Total, money: Callable[[float], str]) -> str:
    """Return in words how much of a total is reported, estimated and unknown."""
    said = [f"{money(total.reported_usd)} reported"] if total.reported_usd else []
    if total.estimated_usd:
        said.append(f"{money(total.estimated_usd)} estimated from tokens")
    if total.unknown_cost_runs:
        said.append(f"{plural(total.unknown_cost_runs, 'run')} with unknown cost")
    return ", ".join(said)


def plan_and_bill(plan_usd: float, spend_usd: float, money: Callable[[float], str]) -> str:
    """Return in words how much of a spend subscriptions have paid for, and how much is billed."""
    billed_usd = beyond(spend_usd, plan_usd)
    return f"{money(plan_usd)} is paid by a subscription, and {money(billed_usd)} is billed"


def duration(seconds: float) -> str:
    """Return a length of time such as `4.2s`, `3m 05s` or `1h 20m`."""
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m {rest:02}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02}m"


def ending(run: RunRecord) -> str:
    """Return a run's outcome, with its stop reason in brackets if that says more."""
    said_already = run.skipped or run.stop_reason in ("", "verified")
    return run.reported_outcome if said_already else f"{run.outcome} ({run.stop_reason})"


def work_item(run: RunRecord) -> str:
    """Return the id of a run's work item, or `(none)`."""
    return NONE if run.work_item_id == "unknown" else run.work_item_id


def grouping(key: str) -> str:
    """Return a key of `--by` as words for a heading."""
    return f"label {key.removeprefix(LABEL)}" if key.startswith(LABEL) else key.replace("-", " ")


def moment(summary: Summary, at: datetime) -> str:
    """Return a time to the minute, in the report's zone."""
    return f"{summary.local(at):%Y-%m-%d %H:%M} {summary.zone}"


def period(summary: Summary) -> str:
    """Return the report's first line: how many runs it covers, and which days."""
    only = " stopped by a budget" if summary.selection.stopped_by_budget else ""
    if summary.total.runs:
        days = " to ".join(summary.days)
        return f"{plural(summary.total.runs, 'run')}{only}, {days} ({summary.zone})"
    ends = {"since": summary.selection.since, "before": summary.selection.until}
    return f"No runs{only}" + "".join(
        f" {word} {moment(summary, at)}" for word, at in ends.items() if at
    )


def change(now: Total, before: Total) -> str:
    """Return how spend has moved, such as `up 12%`, or nothing if that cannot be told."""
    if not before.spend_usd or now.unknown_cost_runs or before.unknown_cost_runs:
        return ""
    percent = int(abs(now.spend_usd / before.spend_usd - 1) * 100 + 0.5)
    if not percent:
        return "no change"
    return f"{'up' if now.spend_usd > before.spend_usd else 'down'} {percent:,}%"


def outlook(summary: Summary) -> list[str]:
    """Return a line on the last seven days, and one on the month."""
    if not (ahead := summary.outlook):
        return []
    money = Money.of_report(summary)
    week, before, month = (
        money(total.spend_usd, lower_bound_if(total.unknown_cost_runs))
        for total in (ahead.week, ahead.week_before, ahead.month_so_far)
    )
    title = "Last 7 days"
    if summary.as_of < summary.now:
        title = f"7 days before {summary.as_of:%Y-%m-%d %H:%M}".removesuffix(" 00:00")
    weeks = f"{title}: {week}, against {before} in the 7 before"
    if moved := change(ahead.week, ahead.week_before):
        weeks += f" ({moved})"
    if ahead.month_is_over:
        return [weeks, f"Month {ahead.month}: {month}"]
    to_come = "too little data for a forecast"
    if ahead.forecast_usd is not None:
        usd = money(ahead.forecast_usd, lower_bound_if(ahead.forecast_is_floor))
        to_come = f"forecast {usd} by its end"
    return [weeks, f"Month so far ({ahead.month}): {month}; {to_come}"]


def left_out(summary: Summary) -> list[str]:
    """Return a sentence for each kind of run that the report does not count by itself."""
    said = []
    if folders := summary.unreadable_folders:
        said.append(f"Not counted: {plural(folders, 'folder')} that could not be read.")
    if inner := summary.inner_runs:
        said.append(f"Counted as part of the runs that started them: {plural(inner, 'inner run')}.")
    return said
