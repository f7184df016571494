"""A run as rows that a database can add up. The budget store keeps them: only add fields."""

from __future__ import annotations

from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from fullsend_otel._core.limits import reached
from fullsend_otel._core.text import dollars, plural
from fullsend_otel._stores.metrics import RUNNING, Metrics, beyond, timestamp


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
    # Its `Metrics` as JSON, without the steps, which are the user's text.
    summary: str
    unconfirmed_usd: float
    output_tokens: float
    cache_write_tokens: float
    verified: int
    stopped_by_budget: int
    cache_misses: int
    cache_miss_usd: float
    # The spend by kind of token, as far as that is known.
    input_usd: float
    cache_read_usd: float
    cache_write_usd: float
    output_usd: float
    reasoning_usd: float
    fees_usd: float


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
    # If the run used several models, all of it is in the row that names none.
    unconfirmed_usd: float = 0.0
    output_tokens: float = 0.0
    cache_write_tokens: float = 0.0
    provider: str = ""


class LabelRow(NamedTuple):
    """A row of `fullsend_run_labels`."""

    run_id: str
    label: str
    value: str


def rows_of(run: Metrics) -> tuple[RunRow, list[ModelRow], list[LabelRow]]:
    """Return a run's rows for the three tables: of runs, of models and of labels."""
    models = model_rows(run)
    usd_by_kind = run.usd_by_token_kind
    row = RunRow(
        run_id=run.run_id,
        started_at=timestamp(run.started_at),
        agent=run.agent,
        work_item_id=run.work_item_id,
        outcome=run.reported_outcome,
        stop_reason=run.stop_reason,
        outer_run_id=run.outer_run_id,
        iterations=run.iterations,
        over_budget=int(run.over_budget),
        needs_attention=int(bool(concerns(run))),
        reported_usd=run.reported_usd,
        estimated_usd=run.estimated_usd,
        unknown_cost=int(run.cost_source == "unknown"),
        input_tokens=sum(model.input_tokens for model in models),
        cache_read_tokens=sum(model.cache_read_tokens for model in models),
        summary=msgspec.json.encode(replace(run, done=None, remaining=None)).decode(),
        unconfirmed_usd=run.unconfirmed_usd,
        output_tokens=sum(model.output_tokens for model in models),
        cache_write_tokens=sum(model.cache_write_tokens for model in models),
        verified=1 if run.verified else 0,
        stopped_by_budget=int(run.stopped_by_budget),
        cache_misses=min(run.cache_misses, 2**53),
        cache_miss_usd=run.cache_miss_usd,
        input_usd=usd_by_kind.get("input", 0.0),
        cache_read_usd=usd_by_kind.get("cache_read", 0.0),
        cache_write_usd=usd_by_kind.get("cache_write", 0.0),
        output_usd=usd_by_kind.get("output", 0.0),
        reasoning_usd=usd_by_kind.get("reasoning", 0.0),
        fees_usd=usd_by_kind.get("fees", 0.0),
    )
    labels = [LabelRow(run.run_id, label, value) for label, value in run.labels.items()]
    return row, models, labels


def model_rows(run: Metrics) -> list[ModelRow]:
    """Return a row for each model that the run used, and one for any spend beyond theirs."""
    rows = []
    reported = estimated = 0.0
    # The run's cost is unknown, and no model's row says so yet.
    unknown = run.cost_source == "unknown"
    for model, used in run.per_model_usage.items():
        cache_read = float(used.cache_read_input_tokens)
        row = ModelRow(
            run_id=run.run_id,
            model=model,
            reported_usd=used.reported_usd,
            estimated_usd=beyond(used.spend_usd, used.reported_usd),
            unknown_cost=int(used.unpriced_tokens > 0),
            input_tokens=float(used.input_tokens + used.cache_creation_input_tokens + cache_read),
            cache_read_tokens=cache_read,
            output_tokens=float(used.output_tokens),
            cache_write_tokens=float(used.cache_creation_input_tokens),
            provider=used.provider,
        )
        rows.append(row)
        reported += row.reported_usd
        estimated += row.estimated_usd
        if row.unknown_cost:
            unknown = False
    other_reported = beyond(run.reported_usd, reported)
    other_estimated = beyond(run.estimated_usd, estimated)
    if len(rows) == 1 and not (other_reported or other_estimated):
        # What was missed is most likely its only model's.
        unknown_cost = 1 if unknown else rows[0].unknown_cost
        return [rows[0]._replace(unknown_cost=unknown_cost, unconfirmed_usd=run.unconfirmed_usd)]
    if other_reported or other_estimated or unknown or run.unconfirmed_usd or not rows:
        rows.append(
            ModelRow(
                run_id=run.run_id,
                model="" if rows else run.model,
                reported_usd=other_reported,
                estimated_usd=other_estimated,
                unknown_cost=int(unknown),
                input_tokens=0,
                cache_read_tokens=0,
                unconfirmed_usd=run.unconfirmed_usd,
            )
        )
    return rows


def concerns(run: Metrics) -> dict[str, str]:
    """Return what needs attention in a run, as a phrase for each kind of concern."""
    found = {}
    if run.over_budget:
        found["over_budget"] = "over budget: the cap suppressed a retry"
    elif run.max_cost_usd and reached(run.spend_usd, run.max_cost_usd):
        found["passed_cap"] = f"passed its {dollars(run.max_cost_usd)} cap"
    if run.stopped_by_budget and not run.over_budget and run.stop_reason != "shared_budget":
        found["cut_short"] = f"stopped at {run.stop_reason} before its work was done"
    if run.stop_reason == "shared_budget":
        found["shared_budget"] = "refused or stopped by a shared budget"
    elif run.reserved_usd and not reached(run.reserved_usd, run.spend_usd):
        found["shared_budget"] = f"passed the {dollars(run.reserved_usd)} that it had reserved"
    if run.cost_source == "unknown" and run.outcome != RUNNING:
        iterations = plural(run.unknown_cost_iterations or 1, "iteration")
        found["unknown_cost"] = f"unknown cost in {iterations}"
        if run.unconfirmed_usd:
            found["unknown_cost"] += f": up to {dollars(run.unconfirmed_usd)} is unconfirmed"
    if run.mismatch_iterations:
        found["cost_mismatch"] = "cost mismatch: what was reported is far from its tokens' price"
    if run.stop_reason == "killed":
        found["killed"] = "killed before it ended"
    return found
