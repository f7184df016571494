"""The content of `metrics.json`: upstream's keys, then ours."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

from fullsend_otel._core import explain
from fullsend_otel._core.state import RunStart, RunState
from fullsend_otel._core.usage import Usage

FORMAT_VERSION = 1


def metrics_of(start: RunStart, state: RunState) -> dict[str, Any]:
    usage, tokens = state.usage, state.usage.tokens
    metrics: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "run_id": start.run_id,
        "trace_id": start.trace_id,
        "agent": start.name,
        "work_item_id": start.work_item_id,
        "labels": start.labels,
        "started_at": _timestamp(start.start_ns),
        "ended_at": _timestamp(state.end_ns),
        "outcome": state.outcome,
        "stop_reason": state.stop_reason,
        "reason": explain.reason(start, state),
        "next_step": explain.next_step(start, state),
        "limits_hit": state.limits_hit(start.limits),
        "hard_cap": start.limits.hard_cap,
        "total_cost_usd": usage.reported_usd,
        "spend_usd": usage.spend_usd,
        "cost_source": state.cost_source,
        "iterations": state.iterations,
        "zero_cost_iterations": state.zero_cost_iterations,
        "unknown_cost_iterations": state.unknown_cost_iterations,
        "mismatch_iterations": state.mismatch_iterations,
        "num_turns": usage.turns,
        "tool_calls": usage.tool_calls,
        "spent": spent(state),
        "token_usage": {
            "input": tokens.input,
            "output": tokens.output,
            "reasoning": tokens.reasoning,
            "cache_creation": tokens.cache_write,
            "cache_read": tokens.cache_read,
        },
        "model": state.model,
        "runtime": state.runtime,
    }
    omitted_when_empty = {
        "over_budget": state.over_budget,
        "duration_seconds": state.duration_seconds,
        "max_cost_usd": start.limits.max_cost_usd,
        "shared_budget": state.shared_budget,
        "reserved_usd": start.limits.shared_budget,
        "imported": start.imported,
        "skipped": state.skipped,
        "upstream_run": state.upstream_run,
        "outer_run_id": start.outer_run_id,
        "per_model_usage": {
            model or "unknown": _model_usage(share)
            for model, share in state.models.items()
            if share.tokens.total or (model and share.spend_usd)
        },
    }
    metrics |= {key: value for key, value in omitted_when_empty.items() if value}
    if start.steps is not None:
        metrics["done"] = start.steps[: state.steps_done]
        metrics["remaining"] = start.steps[state.steps_done :]
    return metrics


def spent(state: RunState) -> dict[str, float]:
    """The reading of every meter."""
    return {
        "usd": state.usage.spend_usd,
        "tokens": state.usage.tokens.total,
        "turns": state.usage.turns,
        "tool_calls": state.usage.tool_calls,
        "iterations": state.iterations,
    }


def _model_usage(usage: Usage) -> dict[str, float]:
    return {
        "requests": usage.requests,
        "input_tokens": usage.tokens.input,
        "output_tokens": usage.tokens.output,
        "cache_creation_input_tokens": usage.tokens.cache_write,
        "cache_read_input_tokens": usage.tokens.cache_read,
        "cost_usd": usage.reported_usd,
        "spend_usd": usage.spend_usd,
        "unpriced_tokens": usage.unpriced_tokens,
    }


def _timestamp(time_ns: int) -> str:
    moment = datetime.fromtimestamp(time_ns / 1e9, UTC)
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")
