"""`fullsend-otel show`: explains one run's cost, and draws the run as a tree."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path

import click
import msgspec

from fullsend_otel._cli import flags
from fullsend_otel._cli.messages import deliver, log_to, refusing_bad_configuration
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.text import dollars, printable, spend_of_cap
from fullsend_otel._reports import words
from fullsend_otel._reports.explanation import Explanation, Step, steps_of
from fullsend_otel._reports.loading import (
    LoadedRun,
    last_of_job,
    look_up_anywhere,
    outermost,
    trace_of,
)
from fullsend_otel._reports.summary import Total, open_concerns
from fullsend_otel._stores.run_record import RunRecord


@click.command("show")
@click.argument("run", default="")
@flags.look_in
@click.option(
    "--format", "form", type=click.Choice(["text", "json"]), default="text", show_default=True
)
def command(run: str, output_dir: Path | None, form: str) -> None:
    """Say why one run cost what it did, and draw it as a tree. The default is the latest run.

    RUN is a run's id or the start of it, or else a trace id or a path, whose latest run is meant.

    \b
    Example:
      fullsend-otel show
      fullsend-otel show fs-cla-3f9a --format json
    """
    log_to()
    with refusing_bad_configuration():
        chosen = look_up_anywhere(run, output_dir)
    if not run:
        with suppress(ConfigError):  # The outer run may be in another folder.
            chosen = outermost(chosen)
    deliver(render_json(chosen) if form == "json" else render(chosen))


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


def _facts(run: RunRecord, last: RunRecord, why: Explanation) -> dict[str, str | list[str]]:
    """Return the text under each heading. `last` is the last run of the job that `run` is in."""
    spend = spend_of_cap(run.spend_usd, run.cost_source, run.unconfirmed_usd, run.max_cost_usd)
    if run.reported_usd and run.estimated_usd:
        spend += f": {words.parts(Total.of(run), dollars)}"
    causes, kinds = why.causes(), why.kinds()
    money = words.Money.of_steps([usd for usd, _ in (*causes, *kinds)])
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
        "Plan": words.plan_and_bill(run.plan_usd, run.spend_usd, dollars) if run.plan_usd else "",
        "Why": _causes(causes, money),
        "By kind": ", ".join(f"{money(usd)} {kind}" for usd, kind in kinds),
        "Not shown": why.gaps(),
        "Resumes": run.resumes,
        "Job": words.job(last) if last.resumes else "",
        "Attention": "; ".join(open_concerns(run, is_resumed=last is not run).values()),
        "Next": run.next_step if last is run else "",
        "Trace": run.trace_id,
    }


def _causes(causes: list[tuple[float, str]], money: words.Money) -> list[str]:
    from fullsend_otel._reports import terminal  # rich is slow to load, and JSON needs none of it

    amounts = terminal.column([money(usd) for usd, _ in causes])
    return terminal.align([amounts], ends=[cause for _, cause in causes])


def _tree(steps: list[Step]) -> list[str]:
    from fullsend_otel._reports import terminal

    money = words.Money.of_steps([step.spend_usd for step in steps])
    titles = [(step.depth, step.title) for step in steps]
    times = [words.duration((step.end_ns - step.start_ns) / 1e9) for step in steps]
    costs = [money(step.spend_usd, step.cost_source) if step.cost_source else "" for step in steps]
    columns = terminal.tree(titles), terminal.column(times, "right"), terminal.column(costs)
    return terminal.align(columns, ends=[step.notes for step in steps])
