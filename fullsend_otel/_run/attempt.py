"""One iteration's accounts: what it is told and what it reads, priced and added up."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from fullsend_otel._config.prices import Prices, provider_of
from fullsend_otel._core.calls import reconcile
from fullsend_otel._core.state import IterationState
from fullsend_otel._core.tally import Tally
from fullsend_otel._core.usage import Notice, UsageEvent
from fullsend_otel._sources.base import Runtime
from fullsend_otel._sources.stream import Stream
from fullsend_otel._telemetry import spans


class Attempt:
    def __init__(
        self, state: IterationState, prices: Prices, model: str, warn: Callable[[str], None]
    ) -> None:
        self.state = state
        state.model = model
        self.tally = Tally(prices.find, model, state.start_ns)
        self.stream: Stream | None = None
        self.step_index = 0
        self.verified = False
        # The agent never started, so its cost is known to be nothing.
        self.never_started = False
        # The caller has said how many tools a model call asked for, even if none.
        self.tools_reported = False
        self._prices = prices
        self._warn = warn
        self._runtime: Runtime | None = None
        self._started = time.monotonic_ns()

    def now_ns(self) -> int:
        """Wall time that does not jump when the clock is set."""
        return self.state.start_ns + time.monotonic_ns() - self._started

    def add(self, events: Iterable[UsageEvent]) -> bool:
        """Returns whether there were any."""
        now_ns, changed = self.now_ns(), False
        for event in events:
            changed = True
            if self.stream and self.stream.runtime and self.stream.runtime is not self._runtime:
                self._runtime = self.stream.runtime
                self.tally.model = self._default_model(self._runtime)
            if isinstance(event, Notice):
                self._warn(event.text)
            else:
                self.tally.add(event, now_ns)
        if changed:
            self.update_state()
        return changed

    def _default_model(self, runtime: Runtime) -> str:
        ours, theirs = self.tally.model, runtime.invocation.model_argument(runtime.name)
        # Behind a script, an -m may be anybody's: a module's name, or a memory limit.
        doubtful = ours and runtime.invocation.arguments_of(runtime.name) is None
        return ours if not theirs or (doubtful and not self._prices.find(theirs)) else theirs

    def update_state(self) -> None:
        state, runtime = self.state, self.stream and self.stream.runtime
        state.usage, state.models, state.cost_source = self.tally.read()
        state.model = (
            (runtime.model if runtime else "") or self.tally.last_model or self.tally.model
        )
        if runtime:
            state.runtime, state.provider = runtime.name, runtime.provider
        if not state.provider and state.usage.tokens.total:
            state.provider = provider_of(state.model)

    def close_stream(self) -> bool:
        """Read what is left of the output. Returns whether it held any usage."""
        if self.stream is None:
            return False
        changed = self.add(self.stream.close())
        self.update_state()
        if self.stream.error:
            self.state.stream_error = True
            self.state.error = self.state.error or self.stream.error
        return changed

    def child_spans(self) -> list[spans.Span]:
        state, tally = self.state, self.tally
        runtime = self.stream and self.stream.runtime
        if not (state.usage.tokens.total or tally.tools) or (runtime and runtime.traces_itself()):
            return []
        calls = reconcile(tally.calls, state.models, tally.traced, state.start_ns, state.end_ns)
        return [spans.chat_span(state, call) for call in calls] + [
            spans.tool_span(state, tool) for tool in tally.tools.values()
        ]
