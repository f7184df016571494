"""An OpenTelemetry span processor that counts other instrumentations' spans toward a run."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from fullsend_otel._core.usage import Counts, UsageEvent
from fullsend_otel._instrumentation.model_spans import is_tool_call, request_of, scope_of
from fullsend_otel._log import log
from fullsend_otel._run.ambient import Place, here, note_lost_context


@dataclass
class _OpenSpan:
    """A span that has started inside a run and has not ended yet."""

    span: Span
    place: Place
    parent: _OpenSpan | None
    # A span inside it was charged, so its own usage would be the same tokens again.
    covered: bool = False


# Shared by all processors, so that adding two charges nothing twice.
_open: dict[tuple[int, int], _OpenSpan] = {}
_lock = threading.Lock()


class UsageSpanProcessor(SpanProcessor):
    """Charges each model span that has token counts to the iteration that it ran in, once.

    Add it to the tracer provider that your instrumented client or framework uses.
    """

    def __init__(self) -> None:
        # Without this variable LiteLLM makes no span of its own, and writes its usage and prompts
        # on ours.
        os.environ.setdefault("USE_OTEL_LITELLM_REQUEST_SPAN", "true")

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        """Remember the run and the iteration that a span starts in, or else its parent span's."""
        ids = span.get_span_context()
        place = here(parent_context)
        with _lock:
            parent = _open.get((ids.trace_id, span.parent.span_id)) if span.parent else None
            if not place and parent:
                place = parent.place
            if place:
                _open[ids.trace_id, ids.span_id] = _OpenSpan(span, place, parent)

    def on_end(self, span: ReadableSpan) -> None:
        """Charge a span's tokens, unless a span inside it was charged, or count its tool call."""
        request = request_of(span)
        with _lock:
            ended = _open.pop((span.context.trace_id, span.context.span_id), None)
            # What a tool spends is not part of the model call that asked for it.
            ancestor = ended.parent if ended and request else None
            while ancestor and not is_tool_call(ancestor.span):
                ancestor.covered = True
                ancestor = ancestor.parent
        if ended is None:
            if request:
                # Where requests are read, the span may be a late record of one that was counted.
                note_lost_context("a model span", unless_metered=True)
        elif request and not ended.covered:
            _charge(ended.place, span, request)
        elif is_tool_call(span):
            _charge(ended.place, span, Counts(tool_calls=1))


def _charge(place: Place, span: ReadableSpan, event: UsageEvent) -> None:
    try:
        place.charge(f"spans of {scope_of(span)}", event)
    except (RuntimeError, OSError) as error:
        log.warning(f"the usage in a span is not counted: {error}")
