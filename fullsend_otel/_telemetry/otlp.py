"""Writes spans as the OTLP JSON lines of `run-telemetry.jsonl`. `reading` reads them back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from fullsend_otel._core.state import RunStart, Scalar
from fullsend_otel._core.version import VERSION
from fullsend_otel._telemetry.spans import SCOPE, Span, event_attributes, event_name

# A span's status, by OTLP's numbers.
_OK, ERROR = 1, 2


def encode(start: RunStart, spans: Iterable[Span]) -> bytes:
    """Return the spans as OTLP JSON, a line for each, so that a torn line loses only one."""
    resource = key_values(start.resource or {})
    return msgspec.json.Encoder().encode_lines(
        request(start.trace_id, resource, [span]) for span in spans
    )


def request(trace_id: str, resource: list[dict[str, Any]], spans: Iterable[Span]) -> object:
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
