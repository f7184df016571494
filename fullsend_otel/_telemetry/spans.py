"""Describes a run as spans. Live, recovered and imported runs all come through here."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

from msgspec import Struct

from fullsend_otel._core.calls import Call, Tool
from fullsend_otel._core.state import Event, IterationState, RunStart, RunState, Scalar
from fullsend_otel._core.usage import Tokens

Attributes = dict[str, Scalar]
SCOPE = "fullsend_otel"
# Kinds of span, by OTLP's numbers.
INTERNAL, CLIENT, CONSUMER = 1, 3, 5
# Where the conventions' name for a provider is not the price list's.
_PROVIDERS = {
    "aws": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google": "gcp.gen_ai",
    "moonshotai": "moonshot_ai",
    "x-ai": "x_ai",
}


class Span(Struct):
    name: str
    span_id: str
    parent_id: str
    start_ns: int
    end_ns: int
    attributes: Attributes
    events: Sequence[Event] = ()
    # Empty for a span whose status is Ok.
    error: str = ""
    kind: int = INTERNAL
    # The ids of a trace and of a span in it.
    links: Sequence[tuple[str, str]] = ()
    # Its parent, if that is a subagent's span, which ends after it.
    inside: Span | None = None


def new_id(size: int = 8) -> str:
    # Not `random`: hosts seed it, and forked workers share its state.
    return os.urandom(size).hex()


def event_name(event: Event) -> str:
    return f"fullsend.{event.name}"


def event_attributes(event: Event) -> Attributes:
    return {f"fullsend.{key}": value for key, value in event.details.items()}


def run_span(start: RunStart, state: RunState) -> Span:
    usage, complete = state.usage, state.outcome == "complete"
    attributes = _progress(start, state) | _token_totals(usage.tokens)
    attributes |= {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": start.name,
        "exit_code": state.exit_code or int(not complete),
        "duration_seconds": state.duration_seconds,
        "fullsend.over_budget": state.over_budget,
        "fullsend.outcome": state.outcome,
        "fullsend.stop_reason": state.stop_reason,
        "fullsend.iterations": state.iterations,
        "fullsend.cost_source": state.cost_source,
        "fullsend.cost_usd": _cents(usage.reported_usd),
        "fullsend.num_turns": usage.turns,
        "fullsend.tool_calls": usage.tool_calls,
    }
    if hit := state.limits_hit(start.limits):
        attributes["fullsend.limits_hit"] = ",".join(hit)
    if state.shared_budget:
        attributes["fullsend.shared_budget"] = state.shared_budget
    if state.skipped:
        attributes["fullsend.prescript.skipped"] = True  # the Collector leaves such runs out
    if start.steps is not None:
        attributes["fullsend.steps_done"] = state.steps_done
        attributes["fullsend.steps_remaining"] = len(start.steps) - state.steps_done
    if state.largest_cause:
        attributes["fullsend.largest_cause"] = state.largest_cause
    if earlier := start.resumes:
        attributes["fullsend.resumes"] = earlier.run_id
        attributes["fullsend.job_spend_usd"] = earlier.job_spend_usd + usage.spend_usd
    return Span(
        "run",
        start.span_id,
        start.parent_span_id,
        start.start_ns,
        state.end_ns,
        attributes,
        state.events,
        "" if complete else state.stop_reason,
        CONSUMER if start.remote_parent else INTERNAL,
        [(earlier.trace_id, earlier.span_id)] if earlier else (),
    )


def agent_span(start: RunStart, state: RunState, iteration: IterationState) -> Span:
    """`state` already counts `iteration`."""
    usage = iteration.usage
    attributes = _progress(start, state) | _token_totals(usage.tokens)
    attributes |= {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": start.name,
        "iteration": iteration.number,
        "exit_code": int(bool(iteration.error))
        if iteration.exit_code is None
        else iteration.exit_code,
        "fullsend.cost_source": iteration.cost_source,
        "fullsend.tool_calls": usage.tool_calls,
    }
    if usage.reported_usd or iteration.cost_source == "reported":
        attributes["fullsend.cost_usd"] = _cents(usage.reported_usd)
        attributes["fullsend.iteration.cost_usd"] = usage.reported_usd
    if usage.spend_usd or iteration.cost_source != "unknown":
        attributes["fullsend.iteration.spend_usd"] = max(0.0, usage.spend_usd)
    if usage.spend_usd and not usage.tokens.total:  # no `chat` span will carry this cost
        attributes |= _mlflow_cost(usage.spend_usd)
    attributes |= _model(iteration.model, iteration.provider)
    if iteration.runtime:
        attributes["fullsend.runtime"] = iteration.runtime
    if iteration.stream_error:
        attributes["fullsend.transcript_error"] = True
    if iteration.stopped_by:
        attributes["fullsend.stop_reason"] = iteration.stopped_by
    return Span(
        "agent",
        iteration.span_id,
        start.span_id,
        iteration.start_ns,
        iteration.end_ns,
        attributes,
        iteration.events,
        iteration.error,
    )


def call_span(start: RunStart, iteration: IterationState, call: Call, provider: str = "") -> Span:
    usage, request, sent = call.usage, call.request, call.request.sent
    operation, error = sent.operation if sent else "chat", request.error
    model = (sent and sent.asked_model) or call.model
    optional: Attributes = {
        "gen_ai.response.model": sent.answering_model if sent else request.model,
        "gen_ai.response.id": request.id if request.has_providers_id else "",
        "server.address": sent.host if sent else "",
        "server.port": sent.port if sent else 0,
        "error.type": error,
        "gen_ai.usage.reasoning.output_tokens": usage.tokens.reasoning,
        "fullsend.usage.remainder": call.remainder,
    }
    attributes = _identity(start) | _model(model, provider or iteration.provider)
    attributes |= {"gen_ai.operation.name": operation}
    attributes |= {key: value for key, value in optional.items() if value}
    if usage.tokens.total or not error:
        attributes |= {
            "gen_ai.usage.input_tokens": usage.tokens.prompt,
            "gen_ai.usage.output_tokens": usage.tokens.output,
            "gen_ai.usage.cache_read.input_tokens": usage.tokens.cache_read,
            "gen_ai.usage.cache_write.input_tokens": usage.tokens.cache_write,
            # The conventions' earlier name for the same count, which Phoenix still reads.
            "gen_ai.usage.cache_creation.input_tokens": usage.tokens.cache_write,
        }
    if usage.spend_usd or not (usage.unpriced_tokens or error == "no_reply"):
        attributes["fullsend.request.spend_usd"] = usage.spend_usd
        attributes |= _mlflow_cost(usage.spend_usd)
    name, times = f"{operation} {model}".rstrip(), (call.start_ns, call.end_ns)
    return Span(name, new_id(), iteration.span_id, *times, attributes, (), error, CLIENT)


def is_call(span: Span) -> bool:
    return span.attributes.get("gen_ai.operation.name") in ("chat", "embeddings")


def put_under_subagent(start: RunStart, call: Span, subagent: Span | None) -> Span:
    """Returns the subagent's span, which is made for its first call."""
    name = str(call.attributes["fullsend.subagent"])
    if subagent is None:
        attributes = _identity(start) | {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": name.rpartition(" ")[0],
            "fullsend.subagent": name,
        }
        times = call.start_ns, call.end_ns
        subagent = Span(f"invoke_agent {name}", new_id(), call.parent_id, *times, attributes)
    call.parent_id, call.inside = subagent.span_id, subagent
    subagent.end_ns = max(subagent.end_ns, call.end_ns)
    return subagent


def tool_span(start: RunStart, iteration: IterationState, tool: Tool) -> Span:
    return Span(
        f"execute_tool {tool.name}".rstrip(),
        new_id(),
        iteration.span_id,
        tool.start_ns,
        tool.end_ns or iteration.end_ns,
        _identity(start) | {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool.name},
        error="failed" if tool.failed else "" if tool.end_ns else "did not finish",
    )


def validation_span(
    start: RunStart, span_id: str, times: tuple[int, int], number: int, exit_code: int, error: str
) -> Span:
    attributes: Attributes = {"iteration": number, "exit_code": exit_code}
    return Span("validation", span_id, start.span_id, *times, attributes, error=error)


def progress_span(name: str, start: RunStart, state: RunState, parent_id: str, now_ns: int) -> Span:
    """Carries the running totals out of an iteration whose own span will not end for a while."""
    attributes = _progress(start, state) | {"iteration": state.iterations}
    return Span(name, new_id(), parent_id, now_ns, now_ns, attributes)


def shared_budget_span(start: RunStart, reading: Attributes, now_ns: int) -> Span:
    """Says how full one account of a shared budget is, for alerts and dashboards."""
    attributes = {f"fullsend.{key}": value for key, value in reading.items()}
    attributes["fullsend.run_id"] = start.run_id
    return Span("shared_budget", new_id(), start.span_id, now_ns, now_ns, attributes)


def grouping(start: RunStart) -> Attributes:
    """What runs are grouped by. None of it is particular to one run, so metrics have it too."""
    labels = {f"fullsend.label.{key}": value for key, value in start.labels.items()}
    return {"fullsend.agent": start.name, **labels}


def _identity(start: RunStart) -> Attributes:
    ids = {"fullsend.run_id": start.run_id, "fullsend.work_item_id": start.work_item_id}
    return {**ids, **grouping(start)}


def _progress(start: RunStart, state: RunState) -> Attributes:
    """The running totals. Alertable events are mirrored here: metric connectors see no events."""
    attributes: Attributes = {
        **_identity(start),
        "total_cost_usd": state.usage.reported_usd,
        "fullsend.spend_usd": state.usage.spend_usd,
        "fullsend.zero_cost_iterations": state.zero_cost_iterations,
        "fullsend.unknown_cost_iterations": state.unknown_cost_iterations,
        "fullsend.mismatch_iterations": state.mismatch_iterations,
        "fullsend.near_cap": state.near_cap,
        "fullsend.interrupted": state.interrupted,
    }
    if state.unconfirmed_usd:
        attributes["fullsend.unconfirmed_usd"] = state.unconfirmed_usd
    if start.limits.max_cost_usd:
        attributes["fullsend.max_cost_usd"] = start.limits.max_cost_usd
    if start.limits.hard_cap:
        attributes["fullsend.hard_cap"] = True
    if state.metered:
        attributes["fullsend.metered"] = True
    if state.upstream_run:
        attributes["fullsend.upstream_run"] = state.upstream_run
    if start.outer_run_id:
        attributes["fullsend.outer_run_id"] = start.outer_run_id
    if rest := state.after_outer_run():
        attributes["fullsend.after_outer_run.spend_usd"] = max(0.0, rest.usage.spend_usd)
        attributes["fullsend.after_outer_run.total_cost_usd"] = max(0.0, rest.usage.reported_usd)
    if start.imported:
        attributes["fullsend.imported"] = True
    return attributes


def _token_totals(tokens: Tokens) -> Attributes:
    if not tokens.total:
        return {}
    return {
        "fullsend.usage.input_tokens": tokens.prompt,
        "fullsend.usage.output_tokens": tokens.output,
        "fullsend.usage.cache_read.input_tokens": tokens.cache_read,
        "fullsend.usage.cache_creation.input_tokens": tokens.cache_write,
        "fullsend.usage.reasoning_tokens": tokens.reasoning,
    }


def _model(model: str, provider: str) -> Attributes:
    attributes: Attributes = {"gen_ai.request.model": model} if model else {}
    if provider:
        attributes["gen_ai.system"] = provider
        attributes["gen_ai.provider.name"] = _PROVIDERS.get(provider, provider)
    return attributes


def _mlflow_cost(usd: float) -> Attributes:
    return {"mlflow.llm.cost": f'{{"total_cost": {usd}}}'}


def _cents(usd: float) -> float:
    """Halves away from zero, as upstream rounds; Python's `round` takes them to even."""
    return math.floor(usd * 100 + 0.5) / 100 if usd < 1e15 else usd
