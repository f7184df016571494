"""Adds runs up. Every format shows these figures, and computes none of its own."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from fullsend_otel._core.budget import reached
from fullsend_otel._core.text import dollars, plural
from fullsend_otel._core.usage import CostSource
from fullsend_otel._reports.runs import RUNNING, LoadedRun, RunMetrics

NONE = "(none)"
LABEL = "label:"
_KEYS: dict[str, Callable[[RunMetrics], str]] = {
    "agent": lambda run: run.agent,
    "model": lambda run: run.model,
    "work-item": lambda run: run.work_item_id,
    "day": lambda run: run.started_at.date().isoformat(),
    "outcome": lambda run: run.outcome,
}
GROUPINGS = tuple(_KEYS)


@dataclass(slots=True)
class Total:
    runs: int = 0
    reported_usd: float = 0.0
    estimated_usd: float = 0.0
    # These spent more than the two amounts say.
    unknown_cost_runs: int = 0
    # It stands for all the groups that did not fit.
    folded: bool = False

    @property
    def spend_usd(self) -> float:
        return self.reported_usd + self.estimated_usd

    @property
    def cost_source(self) -> CostSource:
        if self.unknown_cost_runs:
            return "unknown"
        return "estimated" if self.estimated_usd else "reported"

    def add(self, other: Total) -> None:
        self.runs += other.runs
        self.reported_usd += other.reported_usd
        self.estimated_usd += other.estimated_usd
        self.unknown_cost_runs += other.unknown_cost_runs


def total_of(run: RunMetrics) -> Total:
    return Total(1, run.total_cost_usd, run.estimated_usd, int(run.cost_source == "unknown"))


class Summary:
    def __init__(
        self, runs: list[LoadedRun], skipped: int, since: datetime | None, by: Sequence[str]
    ) -> None:
        self.runs = [run for run in runs if since is None or run.metrics.started_at >= since]
        self.metrics = [run.metrics for run in self.runs]
        self.skipped = skipped
        self.since = since
        # Empty if the user asked for no grouping.
        self.by = list(dict.fromkeys(by))
        self.total = Total()
        for run in self.metrics:
            self.total.add(total_of(run))

    def groups(self, by: str, most: int = 0) -> dict[str, Total]:
        """Days in order, and all else costliest first. Those past `most` become one."""
        groups: dict[str, Total] = defaultdict(Total)
        for run in self.metrics:
            for name, share in _shares(run, by):
                groups[name or NONE].add(share)
        if by == "day":
            return dict(groups)
        ranked = sorted(groups.items(), key=lambda group: (-group[1].spend_usd, group[0]))
        if most and len(ranked) > most:
            others = Total(folded=True)
            for _, total in ranked[most - 1 :]:
                others.add(total)
            ranked[most - 1 :] = [(f"({len(ranked) - most + 1:,} others)", others)]
        return dict(ranked)

    def costliest(self, most: int) -> list[RunMetrics]:
        spenders = (run for run in self.metrics if run.spend_usd)
        return heapq.nlargest(most, spenders, key=lambda run: run.spend_usd)

    def needing_attention(self) -> list[RunMetrics]:
        """Those that a cap stopped first, and then the costliest."""
        runs = [run for run in self.metrics if concerns(run)]
        return sorted(runs, key=lambda run: (not run.over_budget, -run.spend_usd))


def concerns(run: RunMetrics) -> dict[str, str]:
    """What needs attention in a run, by kind."""
    found = {}
    if run.over_budget:
        found["over_budget"] = "over budget: the cap suppressed a retry"
    elif run.max_cost_usd and reached(run.spend_usd, run.max_cost_usd):
        found["passed_cap"] = f"passed its {dollars(run.max_cost_usd)} cap"
    if run.stop_reason == "shared_budget":
        found["shared_budget"] = "refused or stopped by a shared budget"
    elif run.reserved_usd and not reached(run.reserved_usd, run.spend_usd):
        found["shared_budget"] = f"passed the {dollars(run.reserved_usd)} that it had reserved"
    if run.cost_source == "unknown" and run.outcome != RUNNING:
        iterations = plural(run.unknown_cost_iterations or 1, "iteration")
        found["unknown_cost"] = f"unknown cost in {iterations}"
    if run.mismatch_iterations:
        found["cost_mismatch"] = "cost mismatch: what was reported is far from its tokens' price"
    if run.stop_reason == "killed":
        found["killed"] = "killed before it ended"
    return found


def _shares(run: RunMetrics, by: str) -> Iterator[tuple[str, Total]]:
    if by.startswith(LABEL):
        yield run.labels.get(by.removeprefix(LABEL), ""), total_of(run)
    elif by == "model" and run.per_model_usage:
        yield from _model_shares(run).items()
    else:
        yield _KEYS[by](run), total_of(run)


def _model_shares(run: RunMetrics) -> dict[str, Total]:
    shares = {
        model: Total(
            1, each.cost_usd, max(0.0, each.spend_usd - each.cost_usd), each.unpriced_tokens > 0
        )
        for model, each in run.per_model_usage.items()
    }
    # What no model was named for still has to be in some row.
    reported = run.total_cost_usd - sum(share.reported_usd for share in shares.values())
    estimated = run.estimated_usd - sum(share.estimated_usd for share in shares.values())
    unknown = run.cost_source == "unknown" and not any(
        share.unknown_cost_runs for share in shares.values()
    )
    if unknown or max(reported, estimated) > 1e-9 * run.spend_usd:
        shares[NONE] = Total(1, max(0.0, reported), max(0.0, estimated), int(unknown))
    return shares
