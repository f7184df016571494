"""What a run of each agent usually costs, and the cap that follows from it."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context

from fullsend_otel._reports.summary import NONE, Summary

LEAST_COMPLETED_RUNS = 10
HEADROOM = 0.2


@dataclass
class AgentCosts:
    """What one agent's runs cost, and the cap that is suggested for it.

    Its fields are keys of the JSON report. An amount that cannot be told is None.
    """

    agent: str
    ended_runs: int
    verified_runs: int
    # They are complete, but nothing checked their work.
    unchecked_runs: int
    # Each of these two amounts is a lower bound if the count before it is not 0.
    unknown_cost_runs: int
    usd_per_verified_run: float | None
    incomplete_unknown_cost_runs: int
    incomplete_usd: float | None
    # The rest comes from the runs whose cost is known.
    median_usd: float | None = None
    p95_usd: float | None = None
    suggested_max_cost_usd: float | None = None
    would_save_usd: float | None = None
    would_cut_verified_runs: int | None = None
    would_cut_unchecked_runs: int | None = None
    no_suggestion_because: str | None = None


@dataclass
class _Spends:
    """The spend of each of some runs, with exact amounts apart from lower bounds."""

    known: list[float] = field(default_factory=list)
    lower_bounds: list[float] = field(default_factory=list)

    @property
    def amounts(self) -> list[float]:
        """The spend of every run, exact or not."""
        return self.known + self.lower_bounds

    def __add__(self, other: _Spends) -> _Spends:
        return _Spends(self.known + other.known, self.lower_bounds + other.lower_bounds)


def agent_costs(summary: Summary) -> list[AgentCosts]:
    """Return each agent's costs and suggested cap, with the costliest agent first."""
    verified: dict[str, _Spends] = defaultdict(_Spends)
    unchecked: dict[str, _Spends] = defaultdict(_Spends)
    incomplete: dict[str, _Spends] = defaultdict(_Spends)
    for agent, outcome, is_verified, usd, unknown_cost in summary.spends():
        if is_verified:
            spends = verified[agent]
        elif outcome == "complete":
            spends = unchecked[agent]
        else:
            spends = incomplete[agent]
        if unknown_cost:
            spends.lower_bounds.append(usd)
        else:
            spends.known.append(usd)
    spend = {
        agent: math.fsum((verified[agent] + unchecked[agent] + incomplete[agent]).amounts)
        for agent in {*verified, *unchecked, *incomplete}
    }
    return [
        _costs(agent or NONE, verified[agent], unchecked[agent], incomplete[agent])
        for agent in sorted(spend, key=lambda agent: (-spend[agent], agent))
    ]


def _costs(agent: str, verified: _Spends, unchecked: _Spends, incomplete: _Spends) -> AgentCosts:
    completed = verified + unchecked
    every = completed + incomplete
    tries = verified + incomplete
    tries_usd = math.fsum(tries.amounts)
    incomplete_usd = math.fsum(incomplete.amounts)
    # A lower bound of $0 tells nothing, so such an amount is None.
    usd_per_verified_run = None
    if verified.amounts and (tries_usd or not tries.lower_bounds):
        usd_per_verified_run = tries_usd / len(verified.amounts)
    costs = AgentCosts(
        agent=agent,
        ended_runs=len(every.amounts),
        verified_runs=len(verified.amounts),
        unchecked_runs=len(unchecked.amounts),
        unknown_cost_runs=len(every.lower_bounds),
        usd_per_verified_run=usd_per_verified_run,
        incomplete_unknown_cost_runs=len(incomplete.lower_bounds),
        incomplete_usd=incomplete_usd if incomplete_usd or not incomplete.lower_bounds else None,
    )
    if every.known:
        costs.median_usd = statistics.median(every.known)
        costs.p95_usd = _p95(every.known)
    if len(completed.known) < LEAST_COMPLETED_RUNS:
        costs.no_suggestion_because = "too few runs"
    elif not (usual := _p95(completed.known)):
        costs.no_suggestion_because = "no spend"  # and a cap of 0 would mean no cap
    else:
        cap = costs.suggested_max_cost_usd = _round_up(usual * (1 + HEADROOM))
        costs.would_save_usd = math.fsum(each - cap for each in every.amounts if each > cap)
        costs.would_cut_verified_runs = sum(each > cap for each in verified.amounts)
        costs.would_cut_unchecked_runs = sum(each > cap for each in unchecked.amounts)
    return costs


def _p95(amounts: list[float]) -> float:
    """Return the 95th percentile by nearest rank, so that it is what a real run cost."""
    return sorted(amounts)[math.ceil(len(amounts) * 95 / 100) - 1]


def _round_up(usd: float) -> float:
    """Round up to two digits and to whole cents, as a person would write a cap."""
    cents = max(1, math.ceil(round(usd * 100, 6)))
    return float(Context(2, ROUND_CEILING).create_decimal(cents)) / 100
