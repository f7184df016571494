"""`fullsend-otel stop`: asks live runs to stop, on this machine or through the budget store."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

import click
import msgspec

from fullsend_otel._cli import budget_store, flags
from fullsend_otel._cli.messages import log_to, refusing_bad_configuration, require_a_person
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.stop import StopRequest
from fullsend_otel._core.text import spend_text
from fullsend_otel._log import log
from fullsend_otel._reports.loading import all_live_runs, live_runs_here
from fullsend_otel._stores.files import post_to_inbox
from fullsend_otel._stores.run_record import RunRecord

_ANSWER_TIMEOUT_SECONDS = 15


@click.command("stop")
@click.argument("names", metavar="[RUN]...", nargs=-1)
@flags.label
@budget_store.signed_reason
@budget_store.budgets_file(required=False)
def command(
    names: tuple[str, ...], labels: dict[str, str], signed: StopRequest, path: Path | None
) -> None:
    """Stop the runs that are named, and those that have all the labels.

    RUN is a run's id, or the start of it. A label may also be agent=NAME or work_item=ID.
    Exits 1 if no such run is going on, or if one does not answer.

    \b
    Example:
      fullsend-otel stop --label team=web --reason 'Runaway job'
    """
    log_to()
    with refusing_bad_configuration():
        require_a_person("stop")
        if not ((names or labels) and all(names)):
            raise ConfigError("give a run's id or --label; fullsend-otel ps lists the runs")
    with budget_store.open_budgets(path) if path else nullcontext() as shared:

        def running() -> list[RunRecord]:
            return all_live_runs(shared.live_runs() if shared else [])

        chosen, missed = _choose(running(), names, labels)
        for run, run_dir in live_runs_here():
            if run.run_id in chosen:
                _post(run_dir, signed)
        if shared and chosen:
            shared.stop(list(chosen), signed)
        silent = _wait_for_answers(set(chosen), running)
    for run in chosen.values():
        if run.run_id in silent:
            log.error(f"{run.run_id} has not answered; if it is paused, it stops when it wakes")
        else:
            spend = spend_text(run.spend_usd, run.cost_source)
            budget_store.say(f"stopped {run.run_id} ({run.agent}), which had spent {spend}")
    for problem in missed:
        log.error(problem + ("" if path else "; --budgets reaches the whole fleet"))
    raise SystemExit(1 if missed or silent else 0)


def _choose(
    runs: Sequence[RunRecord], names: Sequence[str], labels: Mapping[str, str]
) -> tuple[dict[str, RunRecord], list[str]]:
    """Return the chosen runs by id, and a message for each selector that chose no run."""
    chosen, missed = [], []
    for name in names:
        named = [run for run in runs if run.run_id.startswith(name)]
        if len(named) == 1:
            chosen += named
        else:
            missed.append(f"{len(named) or 'no'} live runs have an id that starts with {name}")
    if labels:
        labelled = [run for run in runs if _has_labels(run, labels)]
        chosen += labelled
        if not labelled:
            missed.append("no live run has those labels")
    return {run.run_id: run for run in chosen}, missed


def _has_labels(run: RunRecord, labels: Mapping[str, str]) -> bool:
    own = {"agent": run.agent, "work_item": run.work_item_id} | run.labels
    return labels.items() <= own.items()


def _post(run_dir: Path, signed: StopRequest) -> None:
    """Leave the stop request in the inbox of a run on this machine."""
    try:
        post_to_inbox(run_dir, {"stop": msgspec.to_builtins(signed)})
    except OSError as error:
        log.warning(f"cannot write to {run_dir}: {error.strerror}")


def _wait_for_answers(run_ids: set[str], running: Callable[[], list[RunRecord]]) -> set[str]:
    """Wait for the runs to end or to say that they are stopping, and return those that do not."""
    deadline = time.monotonic() + _ANSWER_TIMEOUT_SECONDS
    while run_ids and time.monotonic() < deadline:
        time.sleep(0.2)
        run_ids &= {run.run_id for run in running() if not run.stopped_by}
    return run_ids
