"""A run inside another run tells the outer run what it spends."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fullsend_otel._core.budget import Limits
from fullsend_otel._core.state import RunStart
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
from fullsend_otel._run.lock import once_unlocked
from fullsend_otel._stores.run_directory import BOOKING, Checkpoint, DamagedRun, RunDirectory

if TYPE_CHECKING:
    from fullsend_otel._run.ambient import Place

# A run reads its inbox four times a second.
_COUNTING_SECONDS = 1


def find_outer_run() -> OuterProcess | None:
    if not (path := os.environ.get("FULLSEND_RUN_DIR")):
        return None
    try:
        return OuterProcess(RunDirectory(Path(path)))
    except (DamagedRun, OSError, LookupError):  # A run that has ended left the variable.
        return None


class OuterRun:
    def __init__(self, start: RunStart, budget_name: str) -> None:
        self.run_id, self.budget_name = start.run_id, budget_name
        self.is_under_budgets = bool(budget_name or start.limits.shared_budget)
        # Its proxy reads this run's requests itself.
        self._proxied = False
        self._iteration: LiveIteration | None = None
        self._told: dict[str, Usage] = {}
        self._first_id = ""

    def tell(self, iteration: LiveIteration, output: Sequence[UsageEvent], printed: bool) -> None:
        """Post what the iteration has used since the last call."""
        if iteration.state.number == 0:  # This usage came late, and is told only once.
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

    def tell_ended(self, unknown_cost: bool) -> None:
        if unknown_cost and not self._proxied:
            self._post([Unseen()])

    def _post(self, events: Sequence[UsageEvent]) -> None:
        raise NotImplementedError


class EnclosingRun(OuterRun):
    """An outer run in this process."""

    def __init__(self, place: Place) -> None:
        super().__init__(place.run.start, place.run.state.shared_budget)
        self._run, self._its_iteration = place

    def usd_left(self) -> float | None:
        return Limits(shared_budget=self._run.limits.shared_budget).remaining_usd(self._run.usage)

    def uses(self, budgets_file: Path) -> bool:
        return not (own := self._run.options.budgets) or own.path == budgets_file

    def _post(self, events: Sequence[UsageEvent]) -> None:
        once_unlocked(partial(self._run.settle, None, self._its_iteration, events, INNER_RUN))


class OuterProcess(OuterRun):
    """An outer run that is reached through its directory."""

    def __init__(self, directory: RunDirectory) -> None:
        if not (directory.is_alive() and (journal := directory.read_journal())):
            raise LookupError
        super().__init__(journal[0], journal[1].state.shared_budget)
        self._directory, self._proxied = directory, journal[0].proxy
        self._left, self._saved_ns, self._posted_ns = _usd_left(*journal), 0, 0
        self._inbox = Inbox(directory.path)
        self._warnings = Warnings()

    def usd_left(self) -> float | None:
        """What the outer run has left of its shared budgets, or None if they limit no dollars."""
        with suppress(DamagedRun, OSError):
            if journal := self._directory.read_journal():
                self._left, self._saved_ns = _usd_left(*journal), journal[1].time_ns
        return self._left

    def uses(self, budgets_file: Path) -> bool:
        with suppress(DamagedRun, OSError, ValueError, LookupError, TypeError):
            return budgets_file.samefile(json.loads(self._directory.read(BOOKING))["budgets_file"])
        return True

    def tell_ended(self, unknown_cost: bool) -> None:
        """Waits briefly until the outer run has counted it all, so that the next run knows."""
        super().tell_ended(unknown_cost)
        deadline = time.monotonic() + _COUNTING_SECONDS
        while self.usd_left() and self._saved_ns < self._posted_ns and time.monotonic() < deadline:
            time.sleep(0.02)

    def _post(self, events: Sequence[UsageEvent]) -> None:
        if events:
            self._posted_ns = time.time_ns()
        try:
            self._inbox.post(INNER_RUN, events)
        except OSError as error:
            self._warnings.once(f"the outer run cannot count this one's spend: {error.strerror}")


def _usd_left(start: RunStart, checkpoint: Checkpoint) -> float | None:
    usage, iteration = checkpoint.state.usage, checkpoint.iteration
    if iteration and iteration.number > checkpoint.state.iterations:
        usage += iteration.usage
    return Limits(shared_budget=start.limits.shared_budget).remaining_usd(usage)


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
