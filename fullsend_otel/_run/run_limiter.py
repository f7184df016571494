"""Shows a live run to the gate, one request at a time."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from fullsend_otel._core.counter import Allowance, CostEstimate, Hold
from fullsend_otel._core.limits import Remaining
from fullsend_otel._core.stop import Stop
from fullsend_otel._core.usage import PROXY, Billing, Metered, Price, Usage, UsageEvent
from fullsend_otel._gate.protocol import Admitted, Limiter
from fullsend_otel._run.live import LiveRun
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._sources import RUNTIMES

_SESSION_HEADERS = [each.session_header for each in RUNTIMES.values() if each.session_header]


class RunLimiter(Limiter):
    """A request's view of its run, with the iteration and the source that it counts toward."""

    def __init__(self, run: LiveRun, iteration: LiveIteration | None, source: str) -> None:
        self.wraps_up = run.options.wrap_up
        self.stops_loops = run.options.stops_loops
        self.is_attended = run.is_attended
        self._run = run
        self._iteration = iteration
        self._source = source
        self._changes_seen = 0

    @classmethod
    def for_proxy(cls, run: LiveRun) -> RunLimiter:
        """Make the view for a request through the proxy, which counts toward the open iteration."""
        return cls(run, run.current, PROXY)

    def price(self, model: str, billing: Billing) -> Price | None:
        return self._run.options.prices.find(model, billing)

    def remaining(self) -> Remaining:
        return self._run.remaining()

    def now_ns(self) -> int:
        return self._iteration.now_ns() if self._iteration else time.time_ns()

    def hold(self, estimate: CostEstimate) -> Admitted | Stop | None:
        self._changes_seen = self._run.waiting.changes
        hold = Hold()
        allowed = self._run.hold(estimate, hold)
        self.waits_for_store = hold.waits_for_store
        return Admitted(hold, allowed) if isinstance(allowed, Allowance) else allowed

    def on_change(self, wake: Callable[[], object]) -> Callable[[], object]:
        return self._run.waiting.add(wake, self._changes_seen)

    def sending(self, hold: Hold, body: bytes) -> None:
        run, is_proxied = self._run, self._source == PROXY
        is_outermost = is_proxied and not run.start.outer_run_id
        if run.info.proxied and not is_outermost:
            run.give_ticket(hold, _digest(body) + os.urandom(4).hex(), is_used=is_proxied)

    def use_ticket(self, body: bytes) -> bool:
        return self._run.use_ticket(partial(_digest, body))

    def settle(
        self, hold: Hold | None, events: Sequence[UsageEvent], most: Usage | None = None
    ) -> None:
        self._run.settle(hold, self._iteration, events, self._source, most)

    def stop(self, stop: Stop) -> None:
        self._run.stop(stop, self._iteration)

    def refusal_text(self, stop: Stop) -> str:
        return self._run.refusal_text(stop)

    def leave_note(self) -> None:
        self._run.leave_wrap_up_note()

    def mark_metered(self) -> None:
        if not (self._iteration and self._source in self._iteration.tally.metered_by):
            self.settle(None, [Metered()])

    def note_session(self, headers: Mapping[str, str]) -> None:
        if self._iteration and not self._iteration.session_on_the_wire:
            named = filter(None, map(headers.get, _SESSION_HEADERS))
            self._iteration.session_on_the_wire = next(named, "")

    def note_uncounted(self, cause: str) -> None:
        self._run.note_uncounted(self._iteration, cause)

    def warn(self, message: str) -> None:
        self._run.warnings.once(message)


def _digest(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()[:16]
