"""Joins a run to the host's OpenTelemetry: its parent, its current context and its provider.

Our spans are plain values, so no sampler can hide spend and a dead run's can be made afterwards.
A host's provider is given a copy of each, under the same id.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from fullsend_otel._core import VERSION
from fullsend_otel._core.state import Event, Scalar
from fullsend_otel._core.text import valid_unicode
from fullsend_otel._log import Warnings
from fullsend_otel._telemetry.spans import SCOPE, Span, event_attributes, event_name, new_id

_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)
# Holds the run, and its iteration or None.
_RUN = context.create_key("fullsend-otel")
_OK = trace.Status(trace.StatusCode.OK)


def disabled() -> bool:
    """Return whether OTEL_SDK_DISABLED turns telemetry off."""
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def current_run(within: context.Context | None = None) -> Any:
    """Return the run and the iteration that the caller's code is inside. Either may be None."""
    return context.get_value(_RUN, within) or context.get_value(_RUN) or (None, None)


def context_inside(run: object) -> context.Context:
    """Return a copy of the current context that is inside `run`, and in no iteration."""
    return context.set_value(_RUN, (run, None))


def api_kind(span: Span) -> trace.SpanKind:
    """Return the span's kind as the OpenTelemetry API names it."""
    return trace.SpanKind(span.kind - 1)  # OTLP counts from 1.


def add_to_current_span(event: Event) -> None:
    """Add an event to whichever of the host's spans is current."""
    trace.get_current_span().add_event(event_name(event), event_attributes(event))


def resource(provider: trace.TracerProvider | None = None) -> dict[str, Scalar]:
    """Return the provider's resource attributes, or else ours and those that OTEL_* sets."""
    found: Mapping[str, object] = {"service.name": "fullsend", "service.version": VERSION}
    if host := getattr(provider, "resource", None):
        found = host.attributes
    elif os.environ.get("OTEL_RESOURCE_ATTRIBUTES") or os.environ.get("OTEL_SERVICE_NAME"):
        from opentelemetry.sdk.resources import OTELResourceDetector

        with suppress(Exception):  # the SDK logs what is wrong with the variables
            found = {**found, **OTELResourceDetector().detect().attributes}
    return {
        valid_unicode(key): value if isinstance(value, int | float) else valid_unicode(str(value))
        for key, value in found.items()
    }


class Tracing:
    """One run's place in the host's tracing. Making one starts the root span.

    The root's parent is the caller's current span, or else the one that TRACEPARENT names.
    """

    def __init__(
        self, provider: trace.TracerProvider | None, start_ns: int, warnings: Warnings
    ) -> None:
        self._warnings = warnings
        self._outside = context.get_current()
        # A worker, which stands for a run in another process, is never entered.
        self._run: object = None
        self._open: dict[str, trace.Span] = {}
        self._tracer: trace.Tracer | None = None
        self.provider = provider

        parent = trace.get_current_span().get_span_context()
        self.remote_parent = False
        if not parent.is_valid:
            carrier = {
                key: os.environ.get(key.upper(), "") for key in ("traceparent", "tracestate")
            }
            extracted = TraceContextTextMapPropagator().extract(carrier)
            parent = trace.get_current_span(extracted).get_span_context()
            self.remote_parent = parent.is_valid
        self._trace_id = parent.trace_id or int(new_id(16), 16)
        self._trace_state = parent.trace_state
        self.parent_id = f"{parent.span_id:016x}" if parent.is_valid else ""

        root = self._start_host_root(parent, start_ns)
        self.span_id = self._register(root) if root else new_id()
        self.trace_id = f"{self._trace_id:032x}"
        self._inside = self._context(self.span_id, self._outside)

    def enter_run(self, run: object) -> None:
        """Make the root span the caller's current one."""
        self._run = run
        self._inside = context.set_value(_RUN, (run, None), self._inside)
        context.attach(self._inside)

    @property
    def host_exports(self) -> bool:
        """Whether the host's provider samples the run, and so is given a copy of each span."""
        return self._tracer is not None

    def traceparent(self, span_id: str) -> str:
        """Return the W3C traceparent that puts another process's spans under this span."""
        return f"00-{self.trace_id}-{span_id}-01"

    def start(self, name: str, start_ns: int, span_id: str = "") -> str:
        """Open a child of the root. Return its id, which is the host's if the host has a copy."""
        if self._tracer:
            try:
                return self._register(
                    self._tracer.start_span(name, self._inside, start_time=start_ns)
                )
            except Exception as error:
                self._host_failed(error)
        return span_id or new_id()

    def enter(self, span_id: str, iteration: object) -> context.Context:
        """Make an open span current, and return the context to `restore` afterwards."""
        before = context.get_current()
        inside = self._context(span_id, before)
        context.attach(context.set_value(_RUN, (self._run, iteration), inside))
        return before

    def restore(self, before: context.Context, iteration: object) -> None:
        """Undo `enter`, if the caller is still inside that iteration."""
        # Not `detach`, whose token is void in another task, as when an async generator is closed.
        if current_run()[1] is iteration:
            context.attach(before)

    def leave(self) -> None:
        """Undo `enter_run`, if the caller is still inside the run."""
        if self._run and current_run()[0] is self._run:
            context.attach(self._outside)

    def end(self, span: Span) -> None:
        """Give the host its copy of a finished span. One not opened here takes the host's id."""
        if not self._tracer:
            return
        try:
            if outer := span.inside:
                if outer.span_id not in self._open:
                    outer.span_id = self._register(self._start_copy(self._tracer, outer))
                span.parent_id = outer.span_id
            copy = self._open.pop(span.span_id, None)
            if copy is None:
                copy = self._start_copy(self._tracer, span)
                span.span_id = f"{copy.get_span_context().span_id:016x}"
            copy.set_attributes(span.attributes)
            for event in span.events:
                copy.add_event(event_name(event), event_attributes(event), event.time_ns)
            copy.set_status(trace.Status(trace.StatusCode.ERROR, span.error) if span.error else _OK)
            copy.end(span.end_ns)
        except Exception as error:
            self._host_failed(error)

    def _start_copy(self, tracer: trace.Tracer, span: Span) -> trace.Span:
        parent = self._context(span.parent_id, self._inside)
        return tracer.start_span(span.name, parent, api_kind(span), start_time=span.start_ns)

    def _start_host_root(self, parent: trace.SpanContext, start_ns: int) -> trace.Span | None:
        """Start the root in the host's provider. Return None if it is not sampled there."""
        kind = trace.SpanKind.CONSUMER if self.remote_parent else trace.SpanKind.INTERNAL
        under = self._outside
        if parent.is_valid and (self.remote_parent or not parent.trace_flags.sampled):
            # Take the parent as sampled: its sampler did not know that this trace records spend.
            under = self._context(self.parent_id, under, remote=parent.is_remote)
        try:
            self.provider = self.provider or trace.get_tracer_provider()
            tracer = self.provider.get_tracer(SCOPE, VERSION)
            root = tracer.start_span("run", under, kind, start_time=start_ns)
        except Exception as error:
            self._host_failed(error)
            return None
        if root.get_span_context() == parent or not root.is_recording():
            return None
        if not root.get_span_context().trace_flags.sampled:
            return None
        self._tracer = tracer
        self._trace_id = root.get_span_context().trace_id
        return root

    def _register(self, span: trace.Span) -> str:
        span_id = f"{span.get_span_context().span_id:016x}"
        self._open[span_id] = span
        return span_id

    def _context(
        self, span_id: str, base: context.Context, remote: bool = False
    ) -> context.Context:
        span = self._open.get(span_id) or trace.NonRecordingSpan(
            trace.SpanContext(self._trace_id, int(span_id, 16), remote, _SAMPLED, self._trace_state)
        )
        return trace.set_span_in_context(span, base)

    def _host_failed(self, error: Exception) -> None:
        self._warnings.once(
            f"the tracer provider raised {type(error).__name__}; it may lack spans of this run",
            kind="provider",
        )
