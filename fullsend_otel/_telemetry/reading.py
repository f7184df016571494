"""The one reader of OTLP JSON lines, ours or upstream fullsend's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import astuple

from fullsend_otel._core.state import Event
from fullsend_otel._telemetry.otlp import ERROR
from fullsend_otel._telemetry.spans import CLIENT, CONSUMER, INTERNAL, Attributes, Span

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
                trace.spans[span.span_id.lower()] = _span(span)
    return trace


def is_intact(line: bytes) -> bool:
    """Return whether a line is fit to send: it has spans, and none has an absurd spend.

    Such a spend would spoil a backend's totals for good.
    """
    spans = read_trace([line]).spans.values()
    return bool(spans) and all(
        value == number(span.attributes, key)
        for span in spans
        for key, value in span.attributes.items()
        if key in _SPEND
    )


def _span(span: _Span) -> Span:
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


def number(attributes: Attributes, key: str) -> float:
    """Return an attribute as an amount or a count, or 0 if it is absent or cannot be one."""
    value = attributes.get(key)
    return value if isinstance(value, int | float) and 0 < value < 1e15 else 0


def text(attributes: Attributes, *keys: str) -> str:
    """Return the first of these attributes that holds text, cut to 200 characters, or ""."""
    values = map(attributes.get, keys)
    return next((value[:200] for value in values if value and isinstance(value, str)), "")
