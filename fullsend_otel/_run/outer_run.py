"""A run inside another run tells the outer run what it spends."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from fullsend_otel._core.contract import Rank, Stop
from fullsend_otel._core.limits import NOTHING_LEFT, Limits
from fullsend_otel._core.state import RunStart, snapshot
from fullsend_otel._core.usage import (
    INNER_RUN,
    NO_USAGE,
    OUTPUT,
    InnerUsage,
    Request,
    Unseen,
    Usage,
    UsageEvent,
    add_usage,
)
from fullsend_otel._log import Warnings
from fullsend_otel._run.ambient import Place
from fullsend_otel._run.inbox import Inbox
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.observer import Observer, Snapshot
from fullsend_otel._stores.run_directory import BOOKING, Checkpoint, DamagedRun, RunDirectory

_ADVICE = "raise the outer run's max_cost_usd, so that it reserves enough for both runs"
# A run reads its inbox four times a second.
_COUNTING_SECONDS = 1


def find_outer_run() -> OuterProcess | None:
    if not (path := os.environ.get("FULLSEND_RUN_DIR")):
        return None
    try:
        return OuterProcess(RunDirectory(Path(path)))
    except (DamagedRun, OSError, LookupError):  # A run that has ended left the variable.
        return None


class OuterRun(Observer):
    enclosing: Place | None = None

    def __init__(self, start: RunStart, budget_name: str) -> None:
        self.run_id, self.budget_name = start.run_id, budget_name
        self.is_under_budgets = bool(budget_name or start.limits.shared_budget)
        # Its proxy reads this run's requests itself.
        self._proxied = False
        self._told: dict[str, Usage] = {}
        self._first_id, self._iterations = "", 0
        self._allowed_usd: float | None = None
        self._stop = Stop("shared_budget", advice=_ADVICE)

    def watching(self, run: LiveRun) -> Self:
        self._inner = run
        if self.is_under_budgets:
            self._allowed_usd = self.usd_left()
            run.loop.hold_to(self._allowed_usd or 0.0, self.budget_name, self._stop)
        if self._allowed_usd == 0:
            refusal = f"the outer run has nothing left of shared budget {self.budget_name}"
            run.stop(Stop("shared_budget", refusal, _ADVICE, Rank.BARRED))
        return self

    def poll(self) -> None:
        """The outer run's agent, or another run inside it, may have spent of what was left."""
        if self._allowed_usd and (left := self.usd_left()) is not None:
            # It never rises, as the outer run may not yet have counted this one's latest spend.
            allowed = left + self._inner.usage.spend_usd or NOTHING_LEFT
            if allowed < self._allowed_usd:
                self._allowed_usd = allowed
                self._inner.loop.hold_to(allowed, self.budget_name, self._stop)

    def changed(self, run: Snapshot) -> None:
        if run.state.iterations != self._iterations:
            self._first_id, self._iterations = "", run.state.iterations
        ids = (event.id for event in run.events if isinstance(event, Request) and event.id)
        self._first_id = self._first_id or (next(ids, "") if run.source == OUTPUT else "")
        printed_id = self._first_id if self._inner.options.prints_output else None
        if not (self._proxied and run.state.usage.tokens.total):
            self._post(_growth(run.state.models, self._told, printed_id))

    def closed(self, run: Snapshot) -> None:
        if run.state.cost_source == "unknown" and not self._proxied:
            self._post([Unseen()])

    def usd_left(self) -> float | None:
        raise NotImplementedError

    def _post(self, events: Sequence[UsageEvent]) -> None:
        raise NotImplementedError


class EnclosingRun(OuterRun):
    """An outer run in this process."""

    def __init__(self, place: Place) -> None:
        super().__init__(place.run.start, place.run.state.shared_budget)
        self._run, self._its_iteration = self.enclosing = place

    def usd_left(self) -> float | None:
        return Limits(shared_budget=self._run.limits.shared_budget).remaining_usd(self._run.usage)

    def uses(self, budgets_file: Path) -> bool:
        return not (own := self._run.options.budgets) or own.path == budgets_file

    def _post(self, events: Sequence[UsageEvent]) -> None:
        with self._run.lock:
            if events and not self._run.ended.is_set():
                self._run.charge(self._its_iteration, events, INNER_RUN)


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

    def closed(self, run: Snapshot) -> None:
        """Waits briefly until the outer run has counted it all, so that the next run knows."""
        super().closed(run)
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
    usage = snapshot(checkpoint.state, checkpoint.iteration, 0).usage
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
