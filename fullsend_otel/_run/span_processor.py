from __future__ import annotations

import threading
from dataclasses import dataclass

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from fullsend_otel._log import log
from fullsend_otel._run.books import Books
from fullsend_otel._run.iteration import Iteration
from fullsend_otel._run.letters import Letter
from fullsend_otel._telemetry.model_spans import request_of
from fullsend_otel._telemetry.tracing import current_owner


@dataclass
class _OpenSpan:
    owner: Iteration | Books
    parent: _OpenSpan | None
    # A span inside it was charged, so its own usage would be the same tokens again.
    covered: bool = False


# Shared by all processors, so that adding two charges nothing twice.
_open: dict[tuple[int, int], _OpenSpan] = {}
_lock = threading.Lock()


class UsageSpanProcessor(SpanProcessor):
    """Charges each model span with `gen_ai.usage.*` to the iteration that it ran in, once.

    Add it to the tracer provider that your instrumented client or framework uses.
    """

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        ids = span.get_span_context()
        owner = current_owner(parent_context)
        with _lock:
            parent = _open.get((ids.trace_id, span.parent.span_id)) if span.parent else None
            owner = owner or (parent and parent.owner)
            if isinstance(owner, Iteration | Books):
                _open[ids.trace_id, ids.span_id] = _OpenSpan(owner, parent)

    def on_end(self, span: ReadableSpan) -> None:
        with _lock:
            ended = _open.pop((span.context.trace_id, span.context.span_id), None)
            if ended is None or ended.covered or (request := request_of(span)) is None:
                return
            ancestor = ended.parent
            while ancestor:
                ancestor.covered, ancestor = True, ancestor.parent
        owner = ended.owner
        try:
            if isinstance(owner, Books):
                owner.record(None, Letter(request))
            else:
                owner._engine.books.record(owner._attempt, Letter(request))
        except (RuntimeError, OSError) as error:
            log.warning(f"{request.tokens.total:,} tokens of a model span are not counted: {error}")
