"""What upstream fullsend's spans say of a run, and which of them an imported run keeps."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from fullsend_otel._core.usage import NO_TOKENS, Tokens
from fullsend_otel._telemetry.reading import Trace, number, read_trace, text
from fullsend_otel._telemetry.spans import Attributes, Span

# Named one by one: upstream can be set to put whole conversations on its spans.
_SAFE_ATTRIBUTES = (
    "gen_ai.operation.name",
    "gen_ai.tool.name",
    "gen_ai.tool.call.id",
    "fullsend.security_trace_id",
    "fullsend.harness.content_sha",
    "fullsend.prescript.skipped",
)


class Recorded(Struct, frozen=True):
    """What upstream recorded of a run or of one iteration. Zero is also what it did not know."""

    cost_usd: float = 0.0
    tokens: Tokens = NO_TOKENS
    turns: int = 0
    tool_calls: int = 0
    iterations: int = 0
    duration_seconds: float = 0.0
    over_budget: bool = False
    model: str = ""
    provider: str = ""
    runtime: str = ""
    models: dict[str, tuple[Tokens, float]] = {}
    exit_code: int | None = None
    stream_error: bool = False


class UpstreamTrace:
    """The spans in fullsend's `run-telemetry.jsonl`, with its root and each iteration's `agent`."""

    def __init__(self, lines: Iterable[bytes]) -> None:
        trace: Trace = read_trace(lines)
        self.trace_id = trace.trace_id
        self.resource = trace.resource
        self.damaged_lines = trace.damaged_lines
        self.spans = trace.spans
        self.root = next(iter(trace.named("run")), None)
        agents = trace.named("agent")
        self.agents = {
            int(number(span.attributes, "iteration")) or place: span
            for place, span in enumerate(agents, 1)
        }
        # A killed run has no root span, but its children name it.
        parents = (span.parent_id for span in (*agents, *trace.named("sandbox_create")))
        self.root_id = self.root.span_id if self.root else next(parents, "")
        names = (
            text(span.attributes, "fullsend.agent", "agent", "gen_ai.agent.name")
            for span in (self.root, *agents)
            if span
        )
        self.agent_name = next(filter(None, names), "")
        self.work_item_id = text(self.root.attributes, "fullsend.work_item_id") if self.root else ""
        self.skipped = bool(
            self.root and number(self.root.attributes, "fullsend.prescript.skipped")
        )

    def merged_with(self, ours: list[Span]) -> list[Span]:
        """Return our spans of the imported run, and upstream's of kinds that we cannot rebuild."""
        for span in ours:
            if theirs := self.spans.get(span.span_id):
                span.attributes |= _safe_attributes(theirs)
        others = [
            # An error's own words can quote a prompt or a secret.
            replace(
                span,
                attributes=_safe_attributes(span),
                events=(),
                error="failed" if span.error else "",
            )
            for span in self.spans.values()
            if span.name.partition(" ")[0] in ("sandbox_create", "execute_tool")
        ]
        return others + ours


def recorded_in(span: Span | None) -> Recorded:
    """Return the figures on a span of fullsend's. With no span they are all zero."""
    if span is None:
        return Recorded()
    tokens = Tokens(
        input=int(number(span.attributes, "gen_ai.usage.input_tokens")),
        output=int(number(span.attributes, "gen_ai.usage.output_tokens")),
        cache_read=int(number(span.attributes, "gen_ai.usage.cache_read.input_tokens")),
        cache_write=int(number(span.attributes, "gen_ai.usage.cache_creation.input_tokens")),
        reasoning=int(number(span.attributes, "gen_ai.usage.reasoning_tokens")),
    )
    exit_code = span.attributes.get("exit_code")
    return Recorded(
        cost_usd=float(number(span.attributes, "fullsend.cost_usd")),
        tokens=tokens,
        turns=int(number(span.attributes, "fullsend.num_turns")),
        tool_calls=int(number(span.attributes, "fullsend.tool_calls")),
        iterations=int(number(span.attributes, "fullsend.iterations")),
        over_budget=span.attributes.get("fullsend.over_budget") is True,
        model=text(span.attributes, "gen_ai.request.model"),
        provider=text(span.attributes, "gen_ai.provider.name", "gen_ai.system"),
        runtime=text(span.attributes, "fullsend.runtime"),
        exit_code=exit_code if type(exit_code) is int and abs(exit_code) < 2**32 else None,
        stream_error=span.attributes.get("fullsend.transcript_error") is True,
    )


def _safe_attributes(span: Span) -> Attributes:
    return {key: span.attributes[key] for key in _SAFE_ATTRIBUTES if key in span.attributes}
