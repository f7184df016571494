"""What a run of each agent costs, the cap that follows, and what else could be saved."""

from __future__ import annotations

import heapq
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context
from functools import cached_property

from fullsend_otel._reports.summary import NONE, Brief, Summary
from fullsend_otel._stores.run_record import RUNNING, SKIPPED, RunRecord

# --------------------------------------------------------------------------------------------------
# What a run of each agent usually costs, and the cap that follows from it.

# From 10, about one suggestion in five cuts over a tenth of the solved runs.
LEAST_COMPLETED_RUNS = 30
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
    # The figure that the suggestion comes from.
    completed_p95_usd: float | None = None
    # That of its latest run, or None if that had no cap.
    current_max_cost_usd: float | None = None

    @property
    def lower_cap_usd(self) -> float | None:
        """The suggested cap, if it is below the current one."""
        suggested = self.suggested_max_cost_usd
        if suggested and suggested < (self.current_max_cost_usd or math.inf):
            return suggested
        return None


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


@dataclass
class _AgentRuns:
    """What is kept of one agent's runs. In the first three, a job of several runs is one."""

    verified: _Spends = field(default_factory=_Spends)
    unchecked: _Spends = field(default_factory=_Spends)
    incomplete: _Spends = field(default_factory=_Spends)
    # The start and the cap of its latest run.
    latest: tuple[str, float] = ("", 0.0)
    # The spend of each run, by the cap that it had.
    by_cap: dict[float, list[float]] = field(default_factory=lambda: defaultdict(list))

    def add(self, run: Brief, resumed_by: dict[str, RunRecord]) -> None:
        """Take in a run. If it was resumed, its job is counted with a later run."""
        if run.outcome == SKIPPED:
            return
        self.by_cap[run.max_cost_usd].append(run.spend_usd)
        # The cap of a run that resumes another is only a top-up.
        if not run.resumes:
            self.latest = max(self.latest, (run.started_at, run.max_cost_usd))
        going_on = resumed_by.get(run.resumes)
        has_worked = run.iterations or (going_on and going_on.run_id == run.run_id)
        if run.run_id in resumed_by or run.outcome == RUNNING or not has_worked:
            return
        if run.verified:
            spends = self.verified
        elif run.outcome == "complete":
            spends = self.unchecked
        else:
            spends = self.incomplete
        amounts = spends.lower_bounds if run.job_spend_is_floor else spends.known
        amounts.append(run.job_spend_usd)


def suggested_cap(completed_usd: list[float]) -> float:
    """Return the cap for an agent whose complete runs cost these amounts."""
    return _round_up(_p95(completed_usd) * (1 + HEADROOM))


def _costs(agent: str, runs: _AgentRuns) -> AgentCosts:
    verified, unchecked, incomplete = runs.verified, runs.unchecked, runs.incomplete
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
        current_max_cost_usd=runs.latest[1] or None,
    )
    if every.known:
        costs.median_usd = statistics.median(every.known)
        costs.p95_usd = _p95(every.known)
    if len(completed.known) < LEAST_COMPLETED_RUNS:
        costs.no_suggestion_because = "too few runs"
    elif not (usual := _p95(completed.known)):
        costs.no_suggestion_because = "no spend"  # and a cap of 0 would mean no cap
    else:
        costs.completed_p95_usd = usual
        cap = costs.suggested_max_cost_usd = suggested_cap(completed.known)
        costs.would_save_usd = math.fsum(
            _saved_by(costs.lower_cap_usd, usd, own_cap)
            for own_cap, amounts in runs.by_cap.items()
            for usd in amounts
        )
        costs.would_cut_verified_runs = sum(each > cap for each in verified.amounts)
        costs.would_cut_unchecked_runs = sum(each > cap for each in unchecked.amounts)
    return costs


def _saved_by(cap_usd: float | None, spend_usd: float, own_cap_usd: float) -> float:
    """Return what a run spent above a cap, if that is lower than the cap that it had."""
    if cap_usd is None or 0 < own_cap_usd <= cap_usd:
        return 0.0
    return max(0.0, spend_usd - cap_usd)


def _p95(amounts: list[float]) -> float:
    """Return the 95th percentile by nearest rank, so that it is what a real run cost."""
    return sorted(amounts)[math.ceil(len(amounts) * 95 / 100) - 1]


def _round_up(usd: float) -> float:
    """Round up to two digits and to whole cents, as a person would write a cap."""
    cents = max(1, math.ceil(round(usd * 100, 6)))
    return float(Context(2, ROUND_CEILING).create_decimal(cents)) / 100


# --------------------------------------------------------------------------------------------------
# What could be changed, in dollars and by agent.

# Each kind of saving: its name, and what to try.
SAVINGS = {
    "retries": ("retries", "mend what fails the first iteration"),
    "not_completed": ("runs that never completed", "stop them sooner, or resume them"),
    "cache_misses": ("cache misses", "keep the start of the prompt unchanged"),
    "tool_results": ("large tool results", "have the tools print less"),
    "lower_cap": ("a lower cap", "set the suggested cap"),
}
NOT_COMPLETED = ("degraded", "failed")
_MOST_RUN_IDS = 100


@dataclass
class Saving:
    """The most that one change to one agent could have saved."""

    kind: str
    agent: str
    usd: float = 0.0
    runs: int = 0
    # For each other kind, the most that both can count of the same dollars.
    overlaps: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    _costliest: list[tuple[float, str]] = field(default_factory=list)

    @property
    def run_ids(self) -> list[str]:
        """The runs that have the most of it, in that order."""
        return [run_id for _, run_id in sorted(self._costliest, reverse=True)]

    def add(self, run_id: str, amounts: dict[str, float]) -> None:
        """Count a run, of which `amounts` has each kind of saving."""
        usd = amounts[self.kind]
        self.usd += usd
        self.runs += 1
        for kind, other_usd in amounts.items():
            if kind != self.kind:
                self.overlaps[kind] += min(usd, other_usd)
        push = heapq.heappush if len(self._costliest) < _MOST_RUN_IDS else heapq.heappushpop
        push(self._costliest, (usd, run_id))


class Advice:
    """The costs, caps and savings of the agents in a summary."""

    def __init__(self, summary: Summary) -> None:
        self._summary = summary
        agents: dict[str, _AgentRuns] = defaultdict(_AgentRuns)
        spend: dict[str, float] = defaultdict(float)
        # The agents of which some run could have shown a cache miss.
        self.measured: set[str] = set()
        for run in summary.briefs():
            agent = run.agent or NONE
            agents[agent].add(run, summary.resumed_by)
            spend[agent] += run.spend_usd
            if run.followed_usd or run.cache_miss_usd:
                self.measured.add(agent)
        in_order = sorted(agents, key=lambda agent: (-round(spend[agent], 9), agent))
        every = (_costs(agent, agents[agent]) for agent in in_order)
        # Costliest first, without the agents of which no job has ended.
        self.costs = [each for each in every if each.ended_runs]
        self._lower_caps = {each.agent: each.lower_cap_usd for each in self.costs}

    def savings_of(self, run: Brief | RunRecord) -> dict[str, float]:
        """Return the dollars of each kind of saving that a run has."""
        last = self._summary.last_of_job(run.run_id) or run
        cap_usd = self._lower_caps.get(run.agent or NONE)
        amounts = {
            "retries": run.retry_usd,
            "not_completed": run.spend_usd if last.outcome in NOT_COMPLETED else 0.0,
            "cache_misses": run.cache_miss_usd,
            "tool_results": run.tool_result_usd,
            "lower_cap": _saved_by(cap_usd, run.spend_usd, run.max_cost_usd),
        }
        return {
            kind: min(usd, run.spend_usd) for kind, usd in amounts.items() if usd and run.spend_usd
        }

    @cached_property
    def savings(self) -> list[Saving]:
        """Every agent's savings, the largest first."""
        found: dict[tuple[str, str], Saving] = {}
        for run in self._summary.briefs():
            amounts = self.savings_of(run)
            for kind in amounts:
                key = kind, run.agent or NONE
                if key not in found:
                    found[key] = Saving(*key)
                found[key].add(run.run_id, amounts)
        return sorted(found.values(), key=lambda each: (-round(each.usd, 9), each.agent, each.kind))
