"""An iteration that is being counted: its state, its tally and the reader of its output."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from fullsend_otel._config.price_list import look_up, provider_of
from fullsend_otel._core.limits import Limits
from fullsend_otel._core.meter import Meter
from fullsend_otel._core.state import IterationState
from fullsend_otel._core.usage import OUTPUT, STANDARD, UsageEvent
from fullsend_otel._sources.base import Runtime
from fullsend_otel._sources.stream import Stream
from fullsend_otel._telemetry import spans


class LiveIteration:
    def __init__(
        self, state: IterationState, meter: Meter, model: str, warn: Callable[[str], None]
    ) -> None:
        self.state = state
        state.model = model
        self.tally = meter.open(model, state.start_ns)
        self.stream: Stream | None = None
        # The agent never started, so its cost is known to be nothing.
        self.never_started = False
        # The caller has said how many tools a model call asked for, even if none.
        self.tools_reported = False
        # The id that the agent's first request gave its conversation.
        self.session_on_the_wire = ""
        self.subagent_spans: dict[str, spans.Span] = {}
        self._meter = meter
        self._warn = warn
        self._runtime: Runtime | None = None
        self._started = time.monotonic_ns()

    @property
    def runtime(self) -> Runtime | None:
        return self.stream.runtime if self.stream else None

    def now_ns(self) -> int:
        """Wall time that does not jump when the clock is set."""
        return self.state.start_ns + time.monotonic_ns() - self._started

    def stop_clock(self) -> None:
        self.state.end_ns = self.state.end_ns or self.now_ns()

    def is_late(self, limits: Limits) -> bool:
        elapsed_ns = (self.state.end_ns or self.now_ns()) - self.state.start_ns
        return 0 < limits.timeout_minutes * 60e9 <= elapsed_ns

    def add(self, events: Iterable[UsageEvent], source: str = OUTPUT) -> list[UsageEvent]:
        """Returns the events, so that the caller can tell if there were any."""
        if listed := list(events):
            if (runtime := self.runtime) and runtime is not self._runtime:
                self._runtime, self.tally.model = runtime, self._default_model(runtime)
            for warning in self._meter.add(self.tally, source, listed, self.now_ns()):
                self._warn(warning)
            self.update_state()
        return listed

    def update_state(self) -> None:
        state, tally, runtime = self.state, self.tally, self.runtime
        state.usage, state.models, state.cost_source = tally.usage, tally.models, tally.cost_source
        state.model = (runtime.model if runtime else "") or tally.last_model or tally.model
        if runtime:
            state.runtime, state.provider = runtime.name, runtime.provider
        if state.usage.tokens.total:
            state.provider = state.provider or look_up(state.model).provider
            billing = tally.billing.get
            state.providers = {m: provider_of(m, billing(m, STANDARD)) for m in state.models}

    def close_stream(self) -> list[UsageEvent]:
        """Read what is left of the output."""
        if self.stream is None:
            return []
        events = self.add(self.stream.close())
        self.update_state()
        if self.stream.error:
            self.state.stream_error = True
            self.state.error = self.state.error or self.stream.error
        return events

    def _default_model(self, runtime: Runtime) -> str:
        ours, theirs = self.tally.model, runtime.invocation.model_argument(runtime.name)
        # Behind a script, an -m may be anybody's: a module's name, or a memory limit.
        doubtful = ours and runtime.invocation.arguments_of(runtime.name) is None
        unpriced = doubtful and self._meter.price_of(theirs, STANDARD) is None
        return ours if not theirs or unpriced else theirs
