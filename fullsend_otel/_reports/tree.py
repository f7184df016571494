"""One run as text: how it ended, then a tree of its steps with time and cost."""

from __future__ import annotations

from collections.abc import Iterator

from fullsend_otel._core.text import dollars, plural, printable, spend_text
from fullsend_otel._reports import words
from fullsend_otel._reports.runs import LoadedRun, RunMetrics
from fullsend_otel._reports.summary import concerns, total_of
from fullsend_otel._reports.timeline import Step


def render(run: LoadedRun) -> str:
    lines = [f"{name + ':':<11}{value}" for name, value in describe(run.metrics)]
    lines += [f"{'Files:':<11}{run.directory.path}", ""]
    if root := run.timeline():
        rows = [(title[:70], *rest) for title, *rest in _rows(root, "", "")]
        title_width, time_width, cost_width = (max(len(row[n]) for row in rows) for n in range(3))
        lines += [
            f"{title:<{title_width}}  {time:>{time_width}}  {cost:<{cost_width}}  {notes}".rstrip()
            for title, time, cost, notes in rows
        ]
    else:
        lines.append("This run has no trace to draw.")
    return "".join(f"{printable(line)}\n" for line in lines)


def describe(run: RunMetrics) -> list[tuple[str, str]]:
    spend = spend_text(run.spend_usd, run.cost_source)
    if run.max_cost_usd:
        spend += f" of a {dollars(run.max_cost_usd)} cap"
    if run.total_cost_usd and run.estimated_usd:
        spend += f": {words.parts(total_of(run))}"
    facts = {
        "Run": run.run_id,
        "Agent": run.agent,
        "Work item": run.work_item_id if run.work_item_id != "unknown" else "",
        "Labels": ", ".join(f"{key}={value}" for key, value in run.labels.items()),
        "Started": f"{words.started(run)} UTC",
        "Outcome": words.ending(run) + (run.reason and f": {run.reason}"),
        "Spend": spend,
        "Attention": "; ".join(concerns(run).values()),
        "Next": run.next_step,
        "Trace": run.trace_id,
    }
    return [(name, value) for name, value in facts.items() if value]


def cost(step: Step) -> str:
    return step.cost_source and words.spend(step.spend_usd, step.cost_source)


def notes(step: Step) -> str:
    said = [plural(step.tokens, "token") if step.tokens else "", step.error]
    said += dict.fromkeys(event.name.replace("_", " ") for event in step.events)
    return ", ".join(filter(None, said))


def _rows(step: Step, branch: str, indent: str) -> Iterator[tuple[str, str, str, str]]:
    time = words.duration((step.end_ns - step.start_ns) / 1e9)
    yield branch + printable(step.title), time, cost(step), notes(step)
    for place, child in enumerate(step.children, 1):
        fork, rail = ("└── ", "    ") if place == len(step.children) else ("├── ", "│   ")
        yield from _rows(child, indent + fork, indent + rail)
