"""A run inside another run's agent or validation tells the outer run what it spends."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from fullsend_otel._core.usage import (
    INNER_RUN,
    NO_USAGE,
    InnerUsage,
    Request,
    Unseen,
    Usage,
    UsageEvent,
    add_usage,
)
from fullsend_otel._log import Warnings
from fullsend_otel._run.inbox import Inbox
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._stores.run_directory import DamagedRun, RunDirectory


def find_outer_run() -> OuterRun | None:
    if not (path := os.environ.get("FULLSEND_RUN_DIR")):
        return None
    try:
        return OuterRun(RunDirectory(Path(path)))
    except (DamagedRun, OSError, LookupError):  # the variable was left by a run that has ended
        return None


class OuterRun:
    def __init__(self, directory: RunDirectory) -> None:
        if not (directory.is_alive() and (journal := directory.read_journal())):
            raise LookupError
        start, state, iteration = journal[0], journal[1].state, journal[1].iteration
        self.run_id, self.budget_name = start.run_id, state.shared_budget
        spent = state.usage.spend_usd
        if iteration and iteration.number > state.iterations:
            spent += iteration.usage.spend_usd
        granted = start.limits.shared_budget
        # None if the outer run is under no shared budget.
        self.shared_usd_left = max(0.0, granted - spent) if granted else None
        # Its proxy reads this run's requests itself.
        self._proxied = start.proxy
        self._inbox = Inbox(directory.path)
        self._warnings = Warnings()
        self._iteration: LiveIteration | None = None
        self._told: dict[str, Usage] = {}
        self._first_id = ""

    def tell(self, iteration: LiveIteration, output: Sequence[UsageEvent], printed: bool) -> None:
        """Post what the iteration has used since the last call."""
        if iteration.state.number == 0:  # usage that came late, and is told only once
            self._post(_growth(iteration.state.models, {}, None))
            return
        if iteration is not self._iteration:
            self._iteration, self._told, self._first_id = iteration, {}, ""
        ids = (event.id for event in output if isinstance(event, Request) and event.id)
        self._first_id = self._first_id or next(ids, "")
        printed_id = self._first_id if printed else None
        if self._proxied and iteration.state.usage.tokens.total:
            return
        self._post(_growth(iteration.state.models, self._told, printed_id))

    def tell_cost_unknown(self) -> None:
        if not self._proxied:
            self._post([Unseen()])

    def _post(self, events: Sequence[UsageEvent]) -> None:
        try:
            self._inbox.post(INNER_RUN, events)
        except OSError as error:
            self._warnings.once(f"the outer run cannot count this one's spend: {error.strerror}")


def _growth(
    models: dict[str, Usage], told: dict[str, Usage], printed_id: str | None
) -> list[InnerUsage]:
    """What `models` have beyond `told`, which is updated. An inbox takes nothing back."""
    events = []
    for model, now in models.items():
        before = told.get(model, NO_USAGE)
        reported = max(0.0, now.reported_usd - before.reported_usd)
        spend = max(0.0, now.spend_usd - before.spend_usd)
        more = Usage(now.tokens.beyond(before.tokens), reported, spend - reported)
        if more.tokens.total or reported or spend:
            add_usage(told, model, more)
            events.append(InnerUsage(model, more, printed_id))
    return events
