"""A run's spans: makes them, writes them as OTLP JSON lines, and reads them back."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import astuple

from fullsend_otel._core import VERSION
from fullsend_otel._core.state import Event, IterationState, RunStart, RunState, Scalar
from fullsend_otel._core.usage import Call, Tokens, Tool

# --------------------------------------------------------------------------------------------------
# Describes a run as spans. Live, recovered and imported runs all come through here.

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
    """A finished span as a plain value, which needs no SDK to make, write or read."""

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
    """Return `size` random bytes in hex: 8 for a span's id, or 16 for a trace's."""
    # Not `random`: hosts seed it, and forked workers share its state.
    return os.urandom(size).hex()


def event_name(event: Event) -> str:
    """Return the event's name as a span carries it, with the `fullsend.` prefix."""
    return f"fullsend.{event.name}"


def event_attributes(event: Event) -> Attributes:
    """Return the event's details as a span carries them, with the `fullsend.` prefix."""
    return {f"fullsend.{key}": value for key, value in event.details.items()}


def run_span(start: RunStart, state: RunState) -> Span:
    """Return the root span of a run that has ended, with its totals and its outcome."""
    usage = state.usage
    complete = state.outcome == "complete"
    attributes = _progress(start, state) | _token_totals(usage.tokens)
    attributes |= {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": start.name,
        "exit_code": state.exit_code or (0 if complete else 1),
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
        name="run",
        span_id=start.span_id,
        parent_id=start.parent_span_id,
        start_ns=start.start_ns,
        end_ns=state.end_ns,
        attributes=attributes,
        events=state.events,
        error="" if complete else state.stop_reason,
        kind=CONSUMER if start.remote_parent else INTERNAL,
        links=[(earlier.trace_id, earlier.span_id)] if earlier else (),
    )


def agent_span(start: RunStart, state: RunState, iteration: IterationState) -> Span:
    """Return the span of one iteration, which `state` must already count."""
    usage = iteration.usage
    exit_code = iteration.exit_code
    if exit_code is None:
        exit_code = 1 if iteration.error else 0
    attributes = _progress(start, state) | _token_totals(usage.tokens)
    attributes |= {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": start.name,
        "iteration": iteration.number,
        "exit_code": exit_code,
        "fullsend.cost_source": iteration.cost_source,
        "fullsend.tool_calls": usage.tool_calls,
    }
    if usage.reported_usd or iteration.cost_source == "reported":
        attributes["fullsend.cost_usd"] = _cents(usage.reported_usd)
        attributes["fullsend.iteration.cost_usd"] = usage.reported_usd
    if usage.spend_usd or iteration.cost_source != "unknown":
        attributes["fullsend.iteration.spend_usd"] = max(0.0, usage.spend_usd)
    if usage.plan_part_usd:
        attributes["fullsend.iteration.plan_usd"] = usage.plan_part_usd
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
        name="agent",
        span_id=iteration.span_id,
        parent_id=start.span_id,
        start_ns=iteration.start_ns,
        end_ns=iteration.end_ns,
        attributes=attributes,
        events=iteration.events,
        error=iteration.error,
    )


def call_span(start: RunStart, iteration: IterationState, call: Call, provider: str = "") -> Span:
    """Return the span of one model call, under its iteration's."""
    usage = call.usage
    request = call.request
    sent = request.sent
    error = request.error
    operation = sent.operation if sent else "chat"
    model = sent.asked_model if sent and sent.asked_model else call.model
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
    if usage.plan_part_usd:
        attributes["fullsend.request.plan_usd"] = usage.plan_part_usd
    return Span(
        name=f"{operation} {model}".rstrip(),
        span_id=new_id(),
        parent_id=iteration.span_id,
        start_ns=call.start_ns,
        end_ns=call.end_ns,
        attributes=attributes,
        error=error,
        kind=CLIENT,
    )


def is_call(span: Span) -> bool:
    """Return whether the span is that of a model call."""
    return span.attributes.get("gen_ai.operation.name") in ("chat", "embeddings")


def stored_subagent_type(call: Span) -> str:
    """Return the type of the subagent that made a call that was read back from a trace, or "".

    A trace stores only the subagent's name on a call, which is its type and a number.
    """
    return str(call.attributes.get("fullsend.subagent", "")).rpartition(" ")[0]


def put_under_subagent(
    start: RunStart, call: Span, subagent: Span | None, subagent_type: str = ""
) -> Span:
    """Make a call's span a child of its subagent's, and return the subagent's.

    For a subagent's first call `subagent` is None, and its span is made here. `subagent_type` is
    left out for a call that was read back from a trace.
    """
    name = str(call.attributes["fullsend.subagent"])
    if subagent is None:
        attributes = _identity(start) | {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": subagent_type or stored_subagent_type(call),
            "fullsend.subagent": name,
        }
        subagent = Span(
            name=f"invoke_agent {name}",
            span_id=new_id(),
            parent_id=call.parent_id,
            start_ns=call.start_ns,
            end_ns=call.end_ns,
            attributes=attributes,
        )
    call.parent_id = subagent.span_id
    call.inside = subagent
    subagent.end_ns = max(subagent.end_ns, call.end_ns)
    return subagent


def tool_span(start: RunStart, iteration: IterationState, tool: Tool) -> Span:
    """Return the span of one tool call. One that did not finish ends with its iteration."""
    if tool.failed:
        error = "failed"
    elif not tool.end_ns:
        error = "did not finish"
    else:
        error = ""
    operation: Attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool.name}
    return Span(
        name=f"execute_tool {tool.name}".rstrip(),
        span_id=new_id(),
        parent_id=iteration.span_id,
        start_ns=tool.start_ns,
        end_ns=tool.end_ns or iteration.end_ns,
        attributes=_identity(start) | operation,
        error=error,
    )


def validation_span(
    start: RunStart, span_id: str, times: tuple[int, int], number: int, exit_code: int, error: str
) -> Span:
    """Return the span of iteration `number`'s validation. `times` are its start and its end."""
    start_ns, end_ns = times
    return Span(
        name="validation",
        span_id=span_id,
        parent_id=start.span_id,
        start_ns=start_ns,
        end_ns=end_ns,
        attributes={"iteration": number, "exit_code": exit_code},
        error=error,
    )


def progress_span(name: str, start: RunStart, state: RunState, parent_id: str, now_ns: int) -> Span:
    """Return a span of no duration with the running totals of an iteration that is still going."""
    attributes = _progress(start, state) | {"iteration": state.iterations}
    return Span(name, new_id(), parent_id, start_ns=now_ns, end_ns=now_ns, attributes=attributes)


def shared_budget_span(start: RunStart, reading: Attributes, now_ns: int) -> Span:
    """Return a span that says how full a shared budget's account is, for alerts and dashboards."""
    attributes = {f"fullsend.{key}": value for key, value in reading.items()}
    attributes["fullsend.run_id"] = start.run_id
    return Span(
        name="shared_budget",
        span_id=new_id(),
        parent_id=start.span_id,
        start_ns=now_ns,
        end_ns=now_ns,
        attributes=attributes,
    )


def grouping(start: RunStart) -> Attributes:
    """Return the attributes that runs are grouped by: the agent's name and the labels.

    None is particular to one run, so metrics have them too.
    """
    labels = {f"fullsend.label.{key}": value for key, value in start.labels.items()}
    return {"fullsend.agent": start.name, **labels}


def _identity(start: RunStart) -> Attributes:
    ids = {"fullsend.run_id": start.run_id, "fullsend.work_item_id": start.work_item_id}
    return {**ids, **grouping(start)}


def _progress(start: RunStart, state: RunState) -> Attributes:
    """Return the running totals as attributes.

    Events that alerts need are mirrored here, as metric connectors see no events.
    """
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
    if state.usage.plan_part_usd:
        attributes["fullsend.plan_usd"] = state.usage.plan_part_usd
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
    """Round to cents, with halves away from zero as upstream does. `round` takes them to even."""
    return math.floor(usd * 100 + 0.5) / 100 if usd < 1e15 else usd


# --------------------------------------------------------------------------------------------------
# Writes spans as the OTLP JSON lines of `run-telemetry.jsonl`.

# A span's status, by OTLP's numbers.
_OK, ERROR = 1, 2


def encode_spans(start: RunStart, spans: Iterable[Span]) -> bytes:
    """Return the spans as OTLP JSON, a line for each, so that a torn line loses only one."""
    resource = key_values(start.resource or {})
    return msgspec.json.Encoder().encode_lines(
        otlp_request(start.trace_id, resource, [span]) for span in spans
    )


def otlp_request(trace_id: str, resource: list[dict[str, Any]], spans: Iterable[Span]) -> object:
    """Return the body of an OTLP export request for these spans, ready to encode as JSON."""
    scope = {"name": SCOPE, "version": VERSION}
    scopes = [{"scope": scope, "spans": [_span(trace_id, span) for span in spans]}]
    return {"resourceSpans": [{"resource": {"attributes": resource}, "scopeSpans": scopes}]}


def key_values(attributes: Mapping[str, Scalar]) -> list[dict[str, Any]]:
    """Return attributes as OTLP's list of keys and typed values."""
    return [{"key": key, "value": _any_value(value)} for key, value in attributes.items()]


def _any_value(value: Scalar) -> dict[str, Scalar]:
    if isinstance(value, str):
        return {"stringValue": value}
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue": str(min(value, 2**63 - 1))}
    return {"doubleValue": value}


def _span(trace_id: str, span: Span) -> dict[str, Any]:
    encoded = {
        "traceId": trace_id,
        "spanId": span.span_id,
        "name": span.name,
        "kind": span.kind,
        "startTimeUnixNano": str(span.start_ns),
        "endTimeUnixNano": str(span.end_ns),
        "attributes": key_values(span.attributes),
        "status": {"code": ERROR, "message": span.error} if span.error else {"code": _OK},
    }
    if span.parent_id:
        encoded["parentSpanId"] = span.parent_id
    if span.links:
        encoded["links"] = [{"traceId": trace, "spanId": linked} for trace, linked in span.links]
    if span.events:
        encoded["events"] = [
            {
                "name": event_name(event),
                "timeUnixNano": str(event.time_ns),
                "attributes": key_values(event_attributes(event)),
            }
            for event in span.events
        ]
    return encoded


# --------------------------------------------------------------------------------------------------
# The one reader of OTLP JSON lines, ours or upstream fullsend's.

_Nanoseconds = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_SPEND = {"fullsend.spend_usd", "fullsend.iteration.spend_usd", "fullsend.request.spend_usd"}


class _Value(Struct, rename="camel"):
    """OTLP's AnyValue, of which only the scalar kinds are read."""

    string_value: str | None = None
    bool_value: bool | None = None
    int_value: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    double_value: float | None = None


class _Pair(Struct):
    """OTLP's KeyValue: one attribute."""

    key: str
    value: _Value = field(default_factory=_Value)


class _Event(Struct, rename="camel"):
    """OTLP's Span.Event."""

    name: str = ""
    time_unix_nano: _Nanoseconds = 0
    attributes: list[_Pair] = []


class _Status(Struct):
    """OTLP's Status of a span."""

    code: int = 0
    message: str = ""


class _Ids(Struct, rename="camel"):
    """The ids that name a span, which are all that is read of a link."""

    trace_id: Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{32}\Z")]
    span_id: Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{16}\Z")]


class _Span(_Ids, rename="camel"):
    """OTLP's Span."""

    start_time_unix_nano: _Nanoseconds
    end_time_unix_nano: _Nanoseconds
    parent_span_id: Annotated[str, Meta(pattern=r"^([0-9a-fA-F]{16})?\Z")] = ""
    name: str = ""
    kind: int = 0
    attributes: list[_Pair] = []
    events: list[_Event] = []
    links: list[_Ids] = []
    status: _Status = field(default_factory=_Status)


class _Scope(Struct):
    """OTLP's ScopeSpans: the spans of one instrumentation."""

    spans: list[_Span] = []


class _Resource(Struct):
    """OTLP's Resource: what made the spans."""

    attributes: list[_Pair] = []


class _ResourceSpans(Struct, rename="camel"):
    """OTLP's ResourceSpans: the spans of one resource."""

    resource: _Resource = field(default_factory=_Resource)
    scope_spans: list[_Scope] = []


class _Request(Struct, rename="camel"):
    """OTLP's ExportTraceServiceRequest: one line of a trace file."""

    resource_spans: list[_ResourceSpans]


_decode = msgspec.json.Decoder(_Request, strict=False).decode


class Trace(Struct):
    """The spans that were read from a trace file, and how many lines could not be read."""

    trace_id: str = ""
    resource: Attributes = {}
    # By id, so that a span which was written twice counts once.
    spans: dict[str, Span] = {}
    damaged_lines: int = 0

    def named(self, name: str) -> list[Span]:
        """Return the spans of this name, in the order in which they started."""
        found = (span for span in self.spans.values() if span.name == name)
        return sorted(found, key=lambda span: span.start_ns)


def read_trace(lines: Iterable[bytes]) -> Trace:
    """Parse OTLP JSON lines. A line that cannot be parsed is counted and skipped."""
    trace = Trace()
    for line in lines:
        decoded = line.decode("utf-8-sig", "replace")
        try:
            request = _decode(decoded)
        except (ValueError, RecursionError):
            if decoded.strip():
                trace.damaged_lines += 1
            continue
        for group in request.resource_spans:
            trace.resource = trace.resource or _attributes(group.resource.attributes)
            for span in (span for scope in group.scope_spans for span in scope.spans):
                trace.trace_id = span.trace_id.lower()
                trace.spans[span.span_id.lower()] = _decoded_span(span)
    return trace


def is_intact(line: bytes) -> bool:
    """Return whether a line is fit to send: it has spans, and none has an absurd spend.

    Such a spend would spoil a backend's totals for good.
    """
    spans = read_trace([line]).spans.values()
    return bool(spans) and all(
        value == number_attribute(span.attributes, key)
        for span in spans
        for key, value in span.attributes.items()
        if key in _SPEND
    )


def _decoded_span(span: _Span) -> Span:
    return Span(
        name=span.name,
        span_id=span.span_id.lower(),
        parent_id=span.parent_span_id.lower(),
        start_ns=span.start_time_unix_nano,
        end_ns=max(span.start_time_unix_nano, span.end_time_unix_nano),
        attributes=_attributes(span.attributes),
        events=[_event(each) for each in span.events],
        error=(span.status.message or "failed") if span.status.code == ERROR else "",
        kind=span.kind if span.kind in (CLIENT, CONSUMER) else INTERNAL,
        links=[(link.trace_id, link.span_id) for link in span.links],
    )


def _event(event: _Event) -> Event:
    details = _attributes(event.attributes).items()
    name = event.name.removeprefix("fullsend.")
    return Event(name, event.time_unix_nano, {k.removeprefix("fullsend."): v for k, v in details})


def _attributes(pairs: list[_Pair]) -> Attributes:
    return {pair.key: value for pair in pairs for value in astuple(pair.value) if value is not None}


def number_attribute(attributes: Attributes, key: str) -> float:
    """Return an attribute as an amount or a count, or 0 if it is absent or cannot be one."""
    value = attributes.get(key)
    return value if isinstance(value, int | float) and 0 < value < 1e15 else 0


def text_attribute(attributes: Attributes, *keys: str) -> str:
    """Return the first of these attributes that holds text, cut to 200 characters, or ""."""
    values = map(attributes.get, keys)
    return next((value[:200] for value in values if value and isinstance(value, str)), "")
