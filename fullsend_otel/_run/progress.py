"""Decides what is due while nobody calls a run: its heartbeat, and the spans that show progress."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from fullsend_otel._log import Warnings

TICK_SECONDS = 0.25
# The journal is written at least this often, so that it tells how long a killed run lived.
_HEARTBEAT_SECONDS = 5
# An iteration that ends sooner than this after the budget warning carries the event itself.
_WARNING_SPAN_SECONDS = 1
# A `progress` span follows new spend within the first time, and shows life within the second.
_PROGRESS_SECONDS = 15
_IDLE_PROGRESS_SECONDS = 60
_RATE_SECONDS = 60


class _Reading(NamedTuple):
    """The spend at one time."""

    time: float
    spend_usd: float


class Progress:
    """Follows a run's spend from tick to tick. The caller brings the clock."""

    def __init__(self, now: float) -> None:
        self._saved_at = now
        self._last_span = _Reading(now, 0.0)
        self._last_minute = deque([self._last_span])
        # The number of the iteration in which the budget warning came, and when.
        self._warned_in = 0
        self._warned_at = 0.0

    @property
    def spend_a_minute_ago(self) -> float:
        """The spend from which `ps` works out the run's rate."""
        return self._last_minute[0].spend_usd

    def add(self, now: float, spend_usd: float) -> None:
        """Take in the spend at a tick."""
        self._last_minute.append(_Reading(now, spend_usd))
        while now - self._last_minute[1].time >= _RATE_SECONDS:
            self._last_minute.popleft()

    def note_warning(self, now: float, iteration: int) -> None:
        """Take in that the budget warning came in this iteration."""
        self._warned_in, self._warned_at = iteration, now

    def heartbeat_is_due(self, now: float) -> bool:
        """Return whether to write the journal now, though nothing may have changed."""
        if now - self._saved_at <= _HEARTBEAT_SECONDS:
            return False
        self._saved_at = now
        return True

    def due_span(self, iteration: int, exports_spans: bool) -> str:
        """Return the name of the span that is due at the last tick, if any."""
        latest, name = self._last_minute[-1], ""
        is_idle = latest.spend_usd == self._last_span.spend_usd
        pause = _IDLE_PROGRESS_SECONDS if is_idle else _PROGRESS_SECONDS
        is_still_open = iteration and iteration == self._warned_in
        if is_still_open and latest.time - self._warned_at > _WARNING_SPAN_SECONDS:
            self._warned_in, name = 0, "budget_warning"
        elif exports_spans and latest.time - self._last_span.time >= pause:
            name = "progress"
        if name:
            self._last_span = latest
        return name


def start_ticking(
    tick: Callable[[float], None], ended: threading.Event, warnings: Warnings
) -> None:
    """Have a thread call `tick` with the monotonic time, every `TICK_SECONDS` until `ended`."""

    def keep_ticking() -> None:
        while not ended.wait(TICK_SECONDS):
            try:
                tick(time.monotonic())
            except Exception as error:  # Its words could quote the agent's output.
                warnings.once(
                    f"a check that the run makes in the background raised {type(error).__name__}; "
                    "it is tried again, but costs and limits may be seen late"
                )

    threading.Thread(target=keep_ticking, name="fullsend-run", daemon=True).start()
