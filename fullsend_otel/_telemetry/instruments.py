"""Describes a run as metrics. Spend comes from its totals, and the rest from its spans."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from fullsend_otel._core import VERSION
from fullsend_otel._core.state import RunStart, RunState
from fullsend_otel._core.usage import split
from fullsend_otel._telemetry.spans import SCOPE, Attributes, Span, grouping, is_call

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

_SPEND = "fullsend.spend"
_RUNS = "fullsend.runs"
_PLAN = "fullsend.plan.utilization"
_AGENT_DURATION = "gen_ai.invoke_agent.duration"
_TOKEN_KINDS = (
    "input_tokens",
    "output_tokens",
    "cache_read.input_tokens",
    "cache_write.input_tokens",
    "reasoning.output_tokens",
)
_CALL_ATTRIBUTES = (
    "gen_ai.operation.name",
    "gen_ai.provider.name",
    "gen_ai.request.model",
    "gen_ai.response.model",
    "server.address",
    "server.port",
)
# A smaller change in spend is only rounding error.
_LEAST_USD = 1e-12


class Measurement(NamedTuple):
    """One value for the instrument of this name."""

    name: str
    value: float
    attributes: Attributes


class Instruments:
    """The instruments of one meter provider, each made on first use."""

    def __init__(self, provider: MeterProvider) -> None:
        self._provider = provider
        self._made: dict[str, Callable[[float, Attributes], None]] = {}

    def record(self, measurements: Iterable[Measurement]) -> None:
        """Add each measurement to the instrument of its name."""
        for name, value, attributes in measurements:
            if name not in self._made:
                self._made[name] = self._make(name)
            self._made[name](value, attributes)

    def _make(self, name: str) -> Any:
        meter = self._provider.get_meter(SCOPE, VERSION)
        if name == _SPEND:
            return meter.create_counter(name, "{USD}", "What agents have spent.").add
        if name == _RUNS:
            return meter.create_counter(name, "{run}", "Runs that have ended.").add
        if name == _PLAN:
            return meter.create_gauge(name, "1", "The used share of a plan's window.").set
        if ".usage." in name:
            return meter.create_counter(name, "{token}").add
        # The conventions' buckets, so that these histograms merge with other senders'.
        if name == _AGENT_DURATION:
            unit, bounds = "s", [0.1 * 2**step for step in range(13)]
        elif name.endswith("duration"):
            unit, bounds = "s", [0.01 * 2**step for step in range(14)]
        else:
            unit, bounds = "{token}", [4**step for step in range(14)]
        return meter.create_histogram(name, unit, explicit_bucket_boundaries_advisory=bounds).record


class RunMetrics:
    """Turns one run's state and spans into measurements, and passes them to `record`.

    Its methods may be called from any thread.
    """

    def __init__(self, start: RunStart, record: Callable[[list[Measurement]], None]) -> None:
        self._record = record
        self._grouping = grouping(start)
        self._is_inner = bool(start.outer_run_id)
        self._recorded_usd: dict[str, float] = {}
        self._lock = threading.Lock()
        self._has_ended = False

    def measure_spend(self, state: RunState, provisional_usd: float = 0.0) -> None:
        """Record how the spend has grown since the last call, and count the run once it ends.

        A counter cannot go down, so the `provisional_usd` that may yet be lowered is kept back.
        """
        self._measure_plan(state)
        # The outer run counts an inner one's spend for as long as it lasts.
        own = state.after_outer_run() if self._is_inner else state
        if not own:
            return
        with self._lock:
            if self._has_ended:
                return
            changes = list(self._growth(own, provisional_usd))
            self._has_ended = bool(state.stop_reason)
        if state.stop_reason and not state.skipped:
            ending: Attributes = {
                "fullsend.outcome": state.outcome,
                "fullsend.stop_reason": state.stop_reason,
                "fullsend.over_budget": state.over_budget,
            }
            changes.append(Measurement(_RUNS, 1, self._grouping | ending))
        self._record(changes)

    def measure_spans(self, spans: Iterable[Span]) -> None:
        """Record the durations of iterations and model calls, and the calls' tokens."""
        self._record([each for span in spans for each in self._of_span(span)])

    def _measure_plan(self, state: RunState) -> None:
        """Record each window's last reading, changed or not: an export empties a gauge."""
        for window in state.plan_windows:
            named = {"fullsend.plan.name": window.plan, "fullsend.plan.window": window.name}
            self._record([Measurement(_PLAN, window.percent / 100, self._grouping | named)])

    def _growth(self, state: RunState, provisional_usd: float) -> Iterator[Measurement]:
        """Yield the spend that is not yet recorded, shared among the models that lag behind.

        A stated total can move cost from one model to another. What was recorded stays where it
        is, so that the sum over all models is right.
        """
        recorded = self._recorded_usd
        growth_usd = state.usage.spend_usd - provisional_usd - sum(recorded.values())
        if growth_usd <= _LEAST_USD:
            return
        spend = {model: usage.spend_usd for model, usage in state.models.items() if model}
        spend[""] = state.usage.spend_usd - sum(spend.values())
        lags = {model: max(0.0, usd - recorded.get(model, 0.0)) for model, usd in spend.items()}
        for model, usd in zip(lags, split(growth_usd, list(lags.values())), strict=True):
            if usd > _LEAST_USD:
                recorded[model] = recorded.get(model, 0.0) + usd
                named: Attributes = {"gen_ai.request.model": model} if model else {}
                yield Measurement(_SPEND, usd, self._grouping | named)

    def _of_span(self, span: Span) -> Iterator[Measurement]:
        of_span = span.attributes
        seconds = (span.end_ns - span.start_ns) / 1e9
        if span.name == "agent":
            named = self._grouping | {"gen_ai.agent.name": of_span["gen_ai.agent.name"]}
            yield Measurement(_AGENT_DURATION, seconds, named)
        if not is_call(span):
            return
        attributes = self._grouping | {
            key: of_span[key] for key in _CALL_ATTRIBUTES if key in of_span
        }
        with_error = attributes | ({"error.type": of_span["error.type"]} if span.error else {})
        embeds = of_span["gen_ai.operation.name"] == "embeddings"
        prefix = f"gen_ai.client.{'embeddings' if embeds else 'inference'}"
        if not of_span.get("fullsend.usage.remainder"):
            yield Measurement(f"{prefix}.duration", seconds, with_error)
        tokens = {kind: int(of_span.get(f"gen_ai.usage.{kind}", 0)) for kind in _TOKEN_KINDS}
        if embeds:
            yield Measurement(
                f"{prefix}.operation.input_tokens", tokens["input_tokens"], with_error
            )
            return
        attributes |= {"gen_ai.token.modality": "unknown"}
        yield from (
            Measurement(f"{prefix}.usage.{kind}", number, attributes)
            for kind, number in tokens.items()
            if number > 0
        )


def host_provider(given: MeterProvider | None) -> MeterProvider | None:
    """Return the `given` meter provider, or else the global one if the program has set one.

    Until it does, the API gives a placeholder of its own.
    """
    # A program that has not imported the API has set none.
    if given or not (api := sys.modules.get("opentelemetry.metrics")):
        return given
    found: MeterProvider = api.get_meter_provider()
    return None if type(found).__name__ == "_ProxyMeterProvider" else found
