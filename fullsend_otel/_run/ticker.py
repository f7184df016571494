"""Does what must go on while nobody calls the run, in a thread."""

from __future__ import annotations

import threading
import time
from collections import deque

from fullsend_otel._config import price_list
from fullsend_otel._core.announcements import Announcement
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.observer import Observer
from fullsend_otel._stores.inbox import BUDGET_WARNING
from fullsend_otel._telemetry.spans import progress_span

_TICK_SECONDS = 0.25
# The journal is written at least this often, so that it tells how long a killed run lived.
_HEARTBEAT_SECONDS = 5
# An iteration that ends sooner than this after the budget warning carries the news itself.
_WARNING_SPAN_SECONDS = 1
# A `progress` span follows new spend within the first time, and shows life within the second.
_PROGRESS_SECONDS, _IDLE_PROGRESS_SECONDS = 15, 60
_RATE_SECONDS = 60
_runs: set[LiveRun] = set()


def live_runs() -> list[LiveRun]:
    """Every run that is going on in this process, or was when it was forked."""
    return list(_runs)


class Ticker(Observer):
    def __init__(self, run: LiveRun) -> None:
        self._run, self._saved_at = run, time.monotonic()
        # The iteration in which the budget warning came, and when.
        self._warned: tuple[object, float] = None, 0.0
        # Each is a time, and the spend at that time.
        self._progress = self._saved_at, 0.0
        self._last_minute = deque([self._progress])
        _runs.add(run)
        threading.Thread(target=self._keep_ticking, name="fullsend-run", daemon=True).start()

    def announced(self, announcement: Announcement) -> None:
        if announcement.name == "budget_warning":
            self._warned = self._run.current, time.monotonic()
            self._run.recorder.leave(BUDGET_WARNING, announcement.message)

    def finished(self) -> None:
        _runs.discard(self._run)

    def _keep_ticking(self) -> None:
        while not self._run.ended.wait(_TICK_SECONDS):
            try:
                self._tick(self._run, time.monotonic())
            except Exception as error:  # Its words could quote the agent's output.
                self._run.warnings.once(
                    f"a check that the run makes in the background raised {type(error).__name__}; "
                    "it is tried again, but costs and limits may be seen late"
                )

    def _tick(self, run: LiveRun, now: float) -> None:
        with run.lock:
            if run.ended.is_set():
                return
            current, so_far = run.current, run.so_far()
            self._last_minute.append((now, so_far.usage.spend_usd))
            while now - self._last_minute[1][0] >= _RATE_SECONDS:
                self._last_minute.popleft()
            run.state.spend_a_minute_ago = self._last_minute[0][1]
            if now - self._saved_at > _HEARTBEAT_SECONDS:
                self._saved_at = now
                run.publish()
            if name := self._due_span(so_far.usage.spend_usd, now):
                self._progress = self._last_minute[-1]
                parent_id = (current.state if current else run.start).span_id
                run.emit(progress_span(name, run.start, so_far, parent_id, time.time_ns()))
        if run.recorder.metrics:
            run.recorder.metrics.measure_spend(so_far)
        run.recorder.sync()
        run.poll()
        if current and current.stream:
            price_list.preload()  # while the agent starts, so that its first cost need not wait

    def _due_span(self, spend_usd: float, now: float) -> str:
        (warned_in, warned_at), (sent_at, sent_usd) = self._warned, self._progress
        if warned_in and warned_in is self._run.current and now - warned_at > _WARNING_SPAN_SECONDS:
            self._warned = None, 0.0
            return "budget_warning"
        wait = _IDLE_PROGRESS_SECONDS if spend_usd == sent_usd else _PROGRESS_SECONDS
        return "progress" if now - sent_at >= wait and self._run.recorder.exports_spans else ""
