"""The public `RunResult`, and how it is made from an ended run's state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from fullsend_otel._core import explain
from fullsend_otel._core.state import Outcome, RunStart, RunState
from fullsend_otel._core.text import on_a_plan, one_line, plural, spend_of_cap
from fullsend_otel._core.usage import CostSource
from fullsend_otel._run.options import storable
from fullsend_otel._stores.run_record import Spent


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """How a run ended. `print()` it for a summary."""

    outcome: Outcome
    stop_reason: str
    reason: str
    next_step: str
    largest_cause: str
    over_budget: bool
    limits_hit: list[str]
    total_cost_usd: float
    spend_usd: float
    unconfirmed_usd: float
    plan_usd: float
    cost_source: CostSource
    max_cost_usd: float | None
    iterations: int
    duration_seconds: float
    spent: Mapping[str, float]
    done: list[Any]
    remaining: list[Any]
    run_id: str
    trace_id: str
    run_dir: Path | None

    def __str__(self) -> str:
        money = describe_spend(self)
        counts = [
            plural(int(self.spent[name]), name.replace("_", " ").removesuffix("s"))
            for name in ("iterations", "tokens", "turns", "tool_calls")
            if self.spent[name]
        ]
        lines = [f"{self.outcome}: {self.reason}", f"spent: {', '.join([money, *counts])}"]
        if self.done or self.remaining:
            lines += [_steps("done", self.done), _steps("remaining", self.remaining)]
        if self.next_step:
            lines.append(f"next: {self.next_step}")
        return "\n".join(map(one_line, lines))


def _steps(title: str, steps: list[Any]) -> str:
    """Return a line of the summary that counts the steps and names the first ten."""
    names = [str(storable(step))[:60] for step in steps[:10]]
    if len(steps) > 10:
        names.append("...")
    return f"{title} ({len(steps)}): {', '.join(names) or 'none'}"


def describe_spend(result: RunResult) -> str:
    """Format a run's spend with its cap, and with the part that a subscription has paid for."""
    cap_usd = result.max_cost_usd or 0
    spend = spend_of_cap(result.spend_usd, result.cost_source, result.unconfirmed_usd, cap_usd)
    return spend + on_a_plan(result.plan_usd, result.spend_usd)


def result_of(
    start: RunStart, state: RunState, steps: list[Any], run_dir: Path | None
) -> RunResult:
    """Return the result of an ended run, with its `steps` split into done and remaining."""
    return RunResult(
        outcome=state.outcome,
        stop_reason=state.stop_reason,
        reason=explain.reason(start, state),
        next_step=explain.next_step(start, state),
        largest_cause=state.largest_cause,
        over_budget=state.over_budget,
        limits_hit=state.limits_hit(start.limits),
        total_cost_usd=state.usage.reported_usd,
        spend_usd=state.usage.spend_usd,
        unconfirmed_usd=state.unconfirmed_usd,
        plan_usd=state.usage.plan_part_usd,
        cost_source=state.cost_source,
        max_cost_usd=start.limits.max_cost_usd or None,
        iterations=state.iterations,
        duration_seconds=state.duration_seconds,
        spent=asdict(Spent.of(state)),
        done=steps[: state.steps_done],
        remaining=steps[state.steps_done :],
        run_id=start.run_id,
        trace_id=start.trace_id,
        run_dir=run_dir,
    )
