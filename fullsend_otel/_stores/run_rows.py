"""A run as rows that a database can add up. The budget store keeps them: only add fields."""

from __future__ import annotations

from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from fullsend_otel._core.limits import reached
from fullsend_otel._core.text import dollars, plural
from fullsend_otel._core.why import TOKEN_KINDS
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
    models = model_rows(run)
    row = RunRow(
        run.run_id,
        timestamp(run.started_at),
        run.agent,
        run.work_item_id,
        run.reported_outcome,
        run.stop_reason,
        run.outer_run_id,
        run.iterations,
        int(run.over_budget),
        int(bool(concerns(run))),
        run.reported_usd,
        run.estimated_usd,
        int(run.cost_source == "unknown"),
        sum(model.input_tokens for model in models),
        sum(model.cache_read_tokens for model in models),
        msgspec.json.encode(replace(run, done=None, remaining=None)).decode(),
        run.unconfirmed_usd,
        sum(model.output_tokens for model in models),
        sum(model.cache_write_tokens for model in models),
        int(run.verified),
        int(run.stopped_by_budget),
        min(run.cache_misses, 2**53),
        run.cache_miss_usd,
        *(run.usd_by_token_kind.get(kind, 0.0) for kind in TOKEN_KINDS),
    )
    return row, models, [LabelRow(run.run_id, *label) for label in run.labels.items()]


def model_rows(run: Metrics) -> list[ModelRow]:
    rows, reported, estimated, unknown = [], 0.0, 0.0, int(run.cost_source == "unknown")
    for model, used in run.per_model_usage.items():
        cache_read = float(used.cache_read_input_tokens)
        row = ModelRow(
            run.run_id,
            model,
            used.reported_usd,
            beyond(used.spend_usd, used.reported_usd),
            int(used.unpriced_tokens > 0),
            float(used.input_tokens + used.cache_creation_input_tokens + cache_read),
            cache_read,
            0.0,
            float(used.output_tokens),
            float(used.cache_creation_input_tokens),
            used.provider,
        )
        rows.append(row)
        reported, estimated = reported + row.reported_usd, estimated + row.estimated_usd
        unknown = 0 if row.unknown_cost else unknown
    rest = beyond(run.reported_usd, reported), beyond(run.estimated_usd, estimated), unknown
    if len(rows) == 1 and not any(rest[:2]):  # What was missed is most likely its only model's.
        unknown |= rows[0].unknown_cost
        return [rows[0]._replace(unknown_cost=unknown, unconfirmed_usd=run.unconfirmed_usd)]
    if any(rest) or run.unconfirmed_usd or not rows:
        rows.append(
            ModelRow(run.run_id, "" if rows else run.model, *rest, 0, 0, run.unconfirmed_usd)
        )
    return rows


def concerns(run: Metrics) -> dict[str, str]:
    """What needs attention in a run, by kind."""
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
