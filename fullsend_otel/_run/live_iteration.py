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
    """Counts one iteration's usage as it comes, and keeps its stored state up to date."""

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
        """The agent CLI whose output is being read, if it is known."""
        return self.stream.runtime if self.stream else None

    def now_ns(self) -> int:
        """Return the wall time, in a way that does not jump when the clock is set."""
        return self.state.start_ns + time.monotonic_ns() - self._started

    def stop_clock(self) -> None:
        """Set the iteration's end to now, unless it has one."""
        self.state.end_ns = self.state.end_ns or self.now_ns()

    def is_late(self, limits: Limits) -> bool:
        """Return whether the iteration has run for `timeout_minutes`, if that is set."""
        elapsed_ns = (self.state.end_ns or self.now_ns()) - self.state.start_ns
        return 0 < limits.timeout_minutes * 60e9 <= elapsed_ns

    def add(self, events: Iterable[UsageEvent], source: str = OUTPUT) -> list[UsageEvent]:
        """Count usage events, and return them so that the caller can tell if there were any."""
        if listed := list(events):
            if (runtime := self.runtime) and runtime is not self._runtime:
                self.tally.model = self._default_model(runtime)
                self._runtime = runtime
            for warning in self._meter.add(self.tally, source, listed, self.now_ns()):
                self._warn(warning)
            self.update_state()
        return listed

    def update_state(self) -> None:
        """Copy the usage, models and providers known so far into `state`."""
        state, tally, runtime = self.state, self.tally, self.runtime
        state.usage = tally.usage
        state.models = tally.models
        state.cost_source = tally.cost_source
        state.model = (runtime.model if runtime else "") or tally.last_model or tally.model
        if runtime:
            state.runtime = runtime.name
            state.provider = runtime.provider
        if state.usage.tokens.total:
            state.provider = state.provider or look_up(state.model).provider
            billing = tally.billing.get
            state.providers = {m: provider_of(m, billing(m, STANDARD)) for m in state.models}

    def close_stream(self) -> list[UsageEvent]:
        """Read what is left of the output, and return the usage events that it had."""
        if self.stream is None:
            return []
        events = self.add(self.stream.close())
        self.update_state()
        if self.stream.error:
            self.state.stream_error = True
            self.state.error = self.state.error or self.stream.error
        return events

    def _default_model(self, runtime: Runtime) -> str:
        """Return the model for usage that names none: the command line's, or else the run's."""
        given = self.tally.model
        from_command = runtime.invocation.model_argument(runtime.name)
        if not from_command:
            return given
        # Behind a script, an -m may be anybody's: a module's name, or a memory limit.
        is_doubtful = bool(given) and runtime.invocation.arguments_of(runtime.name) is None
        if is_doubtful and self._meter.price_of(from_command, STANDARD) is None:
            return given
        return from_command
