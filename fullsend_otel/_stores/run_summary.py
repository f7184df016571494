"""What reports need to know of a run, and the same as rows that a database can add up.

The shared budget store keeps these rows, so fields may only be added.
"""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from fullsend_otel._core.limits import reached
from fullsend_otel._core.text import dollars, plural
from fullsend_otel._core.usage import CostSource

# Reports have these two outcomes beside a run's own three.
RUNNING, SKIPPED = "running", "skipped"
_Amount = Annotated[float, Meta(ge=0, le=1e300)]
_Count = Annotated[int, Meta(ge=0)]
_Moment = Annotated[datetime, Meta(tz=True)]


class ModelUsage(Struct, gc=False):
    cost_usd: _Amount = 0.0
    spend_usd: _Amount = 0.0
    unpriced_tokens: _Count = 0
    input_tokens: _Amount = 0
    cache_creation_input_tokens: _Amount = 0
    cache_read_input_tokens: _Amount = 0


class Spent(Struct, frozen=True, gc=False):
    tokens: _Count = 0


class RunSummary(Struct, gc=False):
    """The keys of metrics.json that reports use, checked."""

    run_id: str
    started_at: _Moment
    outcome: str
    total_cost_usd: _Amount
    spend_usd: _Amount
    cost_source: CostSource
    ended_at: _Moment | None = None
    trace_id: str = ""
    outer_run_id: str = ""
    # A fullsend run that was wrapped and later imported has two ids, and this in common.
    upstream_run: str = ""
    agent: str = ""
    work_item_id: str = "unknown"
    labels: dict[str, str] = {}
    stop_reason: str = ""
    reason: str = ""
    next_step: str = ""
    over_budget: bool = False
    skipped: bool = False
    imported: bool = False
    max_cost_usd: _Amount = 0.0
    reserved_usd: _Amount = 0.0
    iterations: Annotated[int, Meta(ge=0, le=2**53)] = 0
    unknown_cost_iterations: _Count = 0
    mismatch_iterations: _Count = 0
    num_turns: _Count = 0
    tool_calls: _Count = 0
    duration_seconds: _Amount = 0.0
    spent: Spent = Spent()
    model: str = ""
    runtime: str = ""
    per_model_usage: dict[Annotated[str, Meta(min_length=1)], ModelUsage] = {}

    @property
    def estimated_usd(self) -> float:
        return _beyond(self.spend_usd, self.total_cost_usd)


class RunRow(NamedTuple):
    """A row of `fullsend_runs`. Flags are 0 or 1, so that every database can sum them."""

    run_id: str
    # As `timestamp` writes it, which sorts as text.
    started_at: str
    agent: str
    work_item_id: str
    outcome: str
    stop_reason: str
    # The run whose spend includes this one's, or empty.
    outer_run_id: str
    iterations: int
    over_budget: int
    needs_attention: int
    reported_usd: float
    estimated_usd: float
    unknown_cost: int
    # Cached tokens are included.
    input_tokens: float
    cache_read_tokens: float
    # The `RunSummary` as JSON.
    summary: str


class ModelRow(NamedTuple):
    """A row of `fullsend_run_models`. A run's rows add up to its `RunRow`."""

    run_id: str
    # Empty for spend that no model was named for.
    model: str
    reported_usd: float
    estimated_usd: float
    unknown_cost: int
    input_tokens: float
    cache_read_tokens: float


class LabelRow(NamedTuple):
    """A row of `fullsend_run_labels`."""

    run_id: str
    label: str
    value: str


def summarise(metrics: dict[str, Any]) -> RunSummary:
    """Raises `msgspec.ValidationError` if these are not the contents of a metrics.json."""
    run = msgspec.convert(metrics, RunSummary)
    run.started_at = run.started_at.astimezone(UTC)
    if run.skipped:
        run.outcome = SKIPPED
    return run


def timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def rows_of(run: RunSummary) -> tuple[RunRow, list[ModelRow], list[LabelRow]]:
    models = model_rows(run)
    row = RunRow(
        run.run_id,
        timestamp(run.started_at),
        run.agent,
        run.work_item_id,
        run.outcome,
        run.stop_reason,
        run.outer_run_id,
        run.iterations,
        int(run.over_budget),
        int(bool(concerns(run))),
        run.total_cost_usd,
        run.estimated_usd,
        int(run.cost_source == "unknown"),
        sum(model.input_tokens for model in models),
        sum(model.cache_read_tokens for model in models),
        msgspec.json.encode(run).decode(),
    )
    return row, models, [LabelRow(run.run_id, *label) for label in run.labels.items()]


def model_rows(run: RunSummary) -> list[ModelRow]:
    rows, reported, estimated, unknown = [], 0.0, 0.0, int(run.cost_source == "unknown")
    for model, used in run.per_model_usage.items():
        row = ModelRow(
            run.run_id,
            model,
            used.cost_usd,
            _beyond(used.spend_usd, used.cost_usd),
            int(used.unpriced_tokens > 0),
            used.input_tokens + used.cache_creation_input_tokens + used.cache_read_input_tokens,
            used.cache_read_input_tokens,
        )
        rows.append(row)
        reported, estimated = reported + row.reported_usd, estimated + row.estimated_usd
        unknown = 0 if row.unknown_cost else unknown
    rest = _beyond(run.total_cost_usd, reported), _beyond(run.estimated_usd, estimated), unknown
    if any(rest) or not rows:
        rows.append(ModelRow(run.run_id, "" if rows else run.model, *rest, 0, 0))
    return rows


def concerns(run: RunSummary) -> dict[str, str]:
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


def _beyond(whole: float, part: float) -> float:
    """What is left of `whole`. The residue of adding floats in another order is not money."""
    return whole - part if whole - part > 1e-10 * max(1.0, whole) else 0.0
