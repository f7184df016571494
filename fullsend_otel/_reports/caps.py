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
    """Its fields are keys of the JSON report. An amount that cannot be told is None."""

    agent: str
    ended_runs: int
    verified_runs: int
    # They are complete, but nothing checked their work.
    unchecked_runs: int
    # Each of these two amounts is a floor if the count before it is not 0.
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
    known: list[float] = field(default_factory=list)
    floors: list[float] = field(default_factory=list)

    @property
    def amounts(self) -> list[float]:
        return self.known + self.floors

    def __add__(self, other: _Spends) -> _Spends:
        return _Spends(self.known + other.known, self.floors + other.floors)


def agent_costs(summary: Summary) -> list[AgentCosts]:
    """The costliest agent first."""
    agents: dict[str, list[_Spends]] = defaultdict(lambda: [_Spends(), _Spends(), _Spends()])
    for agent, outcome, verified, usd, unknown_cost in summary.spends():
        spends = agents[agent][0 if verified else 1 if outcome == "complete" else 2]
        (spends.floors if unknown_cost else spends.known).append(usd)
    spend = {name: math.fsum(sum(parts, _Spends()).amounts) for name, parts in agents.items()}
    ranked = sorted(agents, key=lambda name: (-spend[name], name))
    return [_costs(agent or NONE, *agents[agent]) for agent in ranked]


def _costs(agent: str, verified: _Spends, unchecked: _Spends, incomplete: _Spends) -> AgentCosts:
    completed, tries = verified + unchecked, verified + incomplete
    every = completed + incomplete
    usd, lost_usd = math.fsum(tries.amounts), math.fsum(incomplete.amounts)
    costs = AgentCosts(
        agent,
        len(every.amounts),
        len(verified.amounts),
        len(unchecked.amounts),
        len(every.floors),
        usd / len(verified.amounts) if verified.amounts and (usd or not tries.floors) else None,
        len(incomplete.floors),
        lost_usd if lost_usd or not incomplete.floors else None,
    )
    if every.known:
        costs.median_usd, costs.p95_usd = statistics.median(every.known), _p95(every.known)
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
    """By nearest rank, so it is what a real run cost."""
    return sorted(amounts)[math.ceil(len(amounts) * 95 / 100) - 1]


def _round_up(usd: float) -> float:
    """To two digits and to whole cents, as a person would write a cap."""
    cents = max(1, math.ceil(round(usd * 100, 6)))
    return float(Context(2, ROUND_CEILING).create_decimal(cents)) / 100
