"""One run as text: how it ended and why it cost what it did, then a tree of its steps."""

from __future__ import annotations

import json
from collections.abc import Iterator

import msgspec

from fullsend_otel._core.text import dollars, printable, spend_of_cap
from fullsend_otel._reports import words
from fullsend_otel._reports.explanation import Explanation
from fullsend_otel._reports.lookup import last_of_job
from fullsend_otel._reports.runs import LoadedRun, trace_of
from fullsend_otel._reports.summary import Total
from fullsend_otel._reports.timeline import Step, steps_of
from fullsend_otel._stores.metrics import Metrics
from fullsend_otel._stores.run_rows import concerns


def render(run: LoadedRun) -> str:
    """Return the text that `show` prints: the run's facts, and then the tree of its steps."""
    trace, _ = trace_of(run.directory)
    facts = _facts(run.summary, last_of_job(run).summary, Explanation(run.summary, trace))
    facts["Files"] = str(run.directory.path)
    lines = [
        f"{'' if place else name + ':':<11}{line}"
        for name, value in facts.items()
        for place, line in enumerate([value] if isinstance(value, str) else value)
        if line
    ]
    steps = steps_of(trace)
    lines += ["", *(_tree(steps) if steps else ["This run has no trace to draw."])]
    return "".join(f"{printable(line)}\n" for line in lines)


def render_json(run: LoadedRun) -> str:
    """Return the run's metrics.json with `why` added, in ASCII, which is safe for any terminal."""
    why = Explanation(run.summary, trace_of(run.directory)[0]).as_json()
    fields = json.loads(run.summary.as_json()) | {"why": msgspec.to_builtins(why)}
    return json.dumps(fields, indent=2) + "\n"


def _facts(run: Metrics, last: Metrics, why: Explanation) -> dict[str, str | list[str]]:
    """Return the text under each heading. `last` is the last run of the job that `run` is in."""
    spend = spend_of_cap(run.spend_usd, run.cost_source, run.unconfirmed_usd, run.max_cost_usd)
    if run.reported_usd and run.estimated_usd:
        spend += f": {words.parts(Total.of(run), dollars)}"
    causes, kinds = why.causes(), why.kinds()
    money = words.Money.of_steps([usd for usd, _ in (*causes, *kinds)])
    width = max((len(money(usd)) for usd, _ in causes), default=0)
    inside = ""
    if run.outer_run_id:
        inside = f"{run.outer_run_id}, whose spend includes this run's"
        if rest := run.after_outer_run:
            inside += f", but for the {dollars(rest.spend_usd)} that came after its end"
    return {
        "Run": run.run_id,
        "Inside": inside,
        "Agent": run.agent,
        "Work item": run.work_item_id if run.work_item_id != "unknown" else "",
        "Labels": ", ".join(f"{key}={value}" for key, value in run.labels.items()),
        "Started": f"{run.started_at:%Y-%m-%d %H:%M} UTC",
        "Outcome": f"{words.ending(run)}: {run.reason}" if run.reason else words.ending(run),
        "Spend": spend,
        "Why": [f"{money(usd):<{width}}  {cause}" for usd, cause in causes],
        "By kind": ", ".join(f"{money(usd)} {kind}" for usd, kind in kinds),
        "Not shown": why.gaps(),
        "Resumes": run.resumes,
        "Job": f"{words.job_spend(last)} in all, up to {last.run_id}" if last.resumes else "",
        "Attention": "; ".join(concerns(run).values()),
        "Next": run.next_step if last is run else "",
        "Trace": run.trace_id,
    }


def _branches(steps: list[Step]) -> Iterator[str]:
    """From the last step to the first."""
    with_later: set[int] = set()
    for step in reversed(steps):
        above = "".join("│   " if each in with_later else "    " for each in range(1, step.depth))
        yield above + ("├── " if step.depth in with_later else "└── ") * bool(step.depth)
        with_later = {step.depth, *(each for each in with_later if each < step.depth)}


def _tree(steps: list[Step]) -> list[str]:
    money, rows = words.Money.of_steps([step.spend_usd for step in steps]), []
    for step, branch in zip(steps, reversed(list(_branches(steps))), strict=True):
        title = branch + printable(step.title)
        time = words.duration((step.end_ns - step.start_ns) / 1e9)
        cost = step.cost_source and money(step.spend_usd, step.cost_source)
        rows.append((title[:70], time, cost, step.notes))
    title_width, time_width, cost_width = (max(len(row[n]) for row in rows) for n in range(3))
    return [
        f"{title:<{title_width}}  {time:>{time_width}}  {cost:<{cost_width}}  {notes}".rstrip()
        for title, time, cost, notes in rows
    ]
