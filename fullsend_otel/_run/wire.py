"""Joins a live run to the gate, and to the proxy if it has one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

from fullsend_otel._core.meter import Hold, Refused, Room
from fullsend_otel._core.price import Price
from fullsend_otel._core.usage import HTTP, PROXY, Billing, Usage, UsageEvent
from fullsend_otel._gate.exchange import Answer, Exchange
from fullsend_otel._gate.gate import Gate
from fullsend_otel._run.ambient import Place
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.observer import Observer
from fullsend_otel._run.outer_run import OuterRun

if TYPE_CHECKING:
    from fullsend_otel._proxy.server import Proxy

# An agent that has exited has closed its connections, but the proxy may not have seen that yet.
_SETTLING_SECONDS = 1.0
_FORKED = (
    "a forked process's model requests are counted, but cannot be refused before they are sent; "
    "use threads or tasks, or Run(proxy=True) with iteration.env"
)


class Wire(Observer):
    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._gate = Gate()
        self._proxy: Proxy | None = None
        if run.options.proxy:
            from fullsend_otel._proxy.server import Proxy

            self._proxy = Proxy(run.options.proxy, self._from_proxy, run.warnings.once)

    def environment(self) -> dict[str, str]:
        return self._proxy.env if self._proxy else {}

    def from_client(
        self, iteration: LiveIteration | None, url: str, headers: Mapping[str, str], body: bytes
    ) -> Exchange | Answer | None:
        """A request that this process is about to send."""
        budget = _Budget(self._run, iteration, HTTP)
        return self._gate.open(budget, url, headers, body, model_host=False)

    def before_end(self) -> None:
        if self._proxy:
            self._gate.wait_until_idle(_SETTLING_SECONDS)

    def before_finish(self) -> None:
        if self._proxy:
            self._proxy.close()
        self._gate.close()

    def _from_proxy(
        self, url: str, headers: dict[str, str], body: bytes
    ) -> Exchange | Answer | None:
        if self._gate.has_admitted(body):  # this process is using its own proxy
            return None
        budget = _Budget(self._run, self._run.current, PROXY)
        return self._gate.open(budget, url, headers, body, model_host=True)


class _Budget:
    """One request's view of its run, and of the runs in this process that enclose that one."""

    def __init__(self, run: LiveRun, iteration: LiveIteration | None, source: str) -> None:
        self._run, self._iteration, self._source = run, iteration, source
        outer = next((each.enclosing for each in run.observers if isinstance(each, OuterRun)), None)
        self._outer = _Budget(*outer, source) if outer and not outer.run.ended.is_set() else None
        self._outer_hold: Hold | None = None
        self._outer_is_tighter = False

    def price(self, model: str, billing: Billing) -> Price | None:
        return self._run.options.prices.find(model, billing)

    def room(self) -> Room:
        if self._run.forked:
            return Room()
        with self._run.lock:
            own = self._run.meter.room()
        outer = self._outer.room() if self._outer else own
        self._outer_is_tighter = outer.usd < own.usd or outer.tokens < own.tokens
        return min(own, outer)._replace(tokens=min(own.tokens, outer.tokens))

    def hold(self, most: Usage) -> Hold | Refused | None:
        run = self._run
        if run.forked:
            if run.limits.held(most):
                run.warnings.once(_FORKED)
            return Hold(most)
        run.poll()
        with run.lock:
            run.state.metered = True
            held = run.meter.hold(most)
        if self._outer and isinstance(held, Hold):
            if not isinstance(outer := self._outer.hold(most), Hold):
                self._outer_is_tighter |= bool(outer)
                self.settle(held, ())
                return outer
            self._outer_hold = outer
        return held

    def settle(self, hold: Hold | None, events: Sequence[UsageEvent]) -> None:
        run = self._run
        with nullcontext() if run.forked else run.lock:
            if hold:
                run.meter.release(hold)
            if events and not run.ended.is_set():
                Place(run, self._iteration).charge(self._source, *events)
        if self._outer:  # the inner run has told it of the usage
            self._outer.settle(self._outer_hold, ())

    def write_off(self, most: Usage) -> None:
        if not self._run.forked:
            with self._run.lock:
                self._run.meter.write_off(most)
            if self._outer:
                self._outer.write_off(most)

    def stop(self, limit: str, detail: str) -> None:
        with self._run.lock:
            state = self._iteration.state if self._iteration else None
            self._run.loop.refuse(state, limit, detail)
            self._run.publish()
        if self._outer and self._outer_is_tighter:
            self._outer.stop(limit, detail)
