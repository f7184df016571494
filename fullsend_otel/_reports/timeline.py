"""A run's spans as a tree of what took the time and what cost the money."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from fullsend_otel._core.state import Event
from fullsend_otel._telemetry.reading import number, read_trace, text
from fullsend_otel._telemetry.spans import Span


class Step(Struct):
    # The first word of its span's name, such as agent, chat or execute_tool.
    kind: str
    title: str
    start_ns: int
    end_ns: int
    error: str
    events: Sequence[Event]
    spend_usd: float = 0.0
    # Empty for a step that costs nothing by itself.
    cost_source: str = ""
    tokens: int = 0
    children: list[Step] = []


def read_timeline(lines: Iterable[bytes]) -> tuple[Step | None, int]:
    """The root step, if the lines hold it, and how many of them are damaged."""
    trace = read_trace(lines)
    below: dict[str, list[Span]] = defaultdict(list)
    for span in sorted(trace.spans.values(), key=lambda span: span.start_ns):
        if span.name != "budget_warning":  # the event on its iteration says the same
            below[span.parent_id].append(span)

    def step(span: Span, parent_source: str, levels: int) -> Step:
        made = _step(span, parent_source)
        if levels:
            made.children = [
                step(child, made.cost_source, levels - 1) for child in below[span.span_id]
            ]
        return made

    return next((step(root, "", 2) for root in trace.named("run")), None), trace.damaged_lines


def _step(span: Span, parent_source: str) -> Step:
    kind = span.name.partition(" ")[0]
    step = Step(kind, span.name, span.start_ns, span.end_ns, span.error, span.events)
    if kind in ("run", "agent"):
        key = "fullsend.spend_usd" if kind == "run" else "fullsend.iteration.spend_usd"
        step.spend_usd = number(span, key)
        step.cost_source = text(span, "fullsend.cost_source") or "unknown"
    if kind == "agent":
        step.title = f"agent, iteration {number(span, 'iteration')}"
    if kind == "chat":
        step.spend_usd = number(span, "fullsend.request.spend_usd")
        priced = "fullsend.request.spend_usd" in span.attributes
        step.cost_source = parent_source if priced else "unknown"
    usage = "gen_ai.usage" if kind == "chat" else "fullsend.usage"
    step.tokens = int(
        number(span, f"{usage}.input_tokens") + number(span, f"{usage}.output_tokens")
    )
    return step
