"""Delivers OTLP JSON lines from a thread of its own, so that no caller waits on the network."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable

from fullsend_otel._telemetry.endpoint import Endpoint
from fullsend_otel._waiting import wait

_BATCH_BYTES = 2**20
_QUEUE_BYTES = 16 * 2**20


class Exporter:
    """Each line comes with a position. `on_accepted` hears how far all were accepted, gap-free."""

    def __init__(self, endpoint: Endpoint, on_accepted: Callable[[int], None]) -> None:
        self._endpoint = endpoint
        self._on_accepted = on_accepted
        self._queue: deque[tuple[bytes, int]] = deque()
        self._queued_bytes = 0
        self._changed = threading.Condition()
        self._deadline = math.inf
        self._lost = ""
        self._trouble = "it did not answer in time"
        # True once it is known that more lines would fare no better.
        self.unreachable = False
        self._done = threading.Event()
        threading.Thread(target=self._work, name="fullsend-export", daemon=True).start()

    def submit(self, lines: bytes, end_position: int) -> None:
        with self._changed:
            position = end_position - len(lines)
            for line in lines.splitlines(keepends=True):
                position += len(line)
                self._queue.append((line, position))
            self._queued_bytes += len(lines)
            # The newest spans hold the totals, so the oldest give way.
            while self._queued_bytes > _QUEUE_BYTES:
                self._queued_bytes -= len(self._queue.popleft()[0])
                self._lost = self._lost or "it fell too far behind"
            self._changed.notify()

    def close(self, timeout: float) -> str:
        """Wait for delivery. Returns why not everything was accepted, or nothing."""
        with self._changed:
            self._deadline = time.monotonic() + timeout
            self._changed.notify()
        done = wait(self._done.wait, timeout)
        with self._changed:
            self._on_accepted = lambda position: None  # the caller's files may be closed by then
            self.unreachable |= not done
            return self._trouble if self.unreachable else self._lost

    def _work(self) -> None:
        try:
            self._deliver_all()
        except Exception as error:
            self._trouble, self.unreachable = f"the exporter raised {type(error).__name__}", True
        self._done.set()

    def _deliver_all(self) -> None:
        from fullsend_otel._telemetry.transport import NotAccepted, connect

        post = None
        while batch := self._next_batch():
            pause, gap_before = 0.2, self._lost
            while True:
                try:
                    post = post or connect(self._endpoint)
                    timeout = min(self._endpoint.timeout, self._deadline - time.monotonic())
                    post([line for line, _ in batch], max(0.01, timeout))
                except NotAccepted as refusal:
                    self._trouble = str(refusal)
                    if refusal.retry_after is None:
                        self._lost = self._trouble
                        break
                    if not self._wait(refusal.retry_after, pause):
                        self.unreachable = True
                        return
                    pause = min(pause * 2, 10)
                else:
                    with self._changed:
                        self._trouble = "it did not answer in time"
                        if not gap_before:
                            self._on_accepted(batch[-1][1])
                    break

    def _next_batch(self) -> list[tuple[bytes, int]]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._deadline < math.inf)
            batch, size = [], 0
            while self._queue and size < _BATCH_BYTES:
                batch.append(self._queue.popleft())
                size += len(batch[-1][0])
            self._queued_bytes -= size
            return batch

    def _wait(self, retry_after: float, pause: float) -> bool:
        """Wait for the next try; False if that is past the deadline."""
        now = time.monotonic()
        allowed, planned = now + retry_after, now + max(retry_after, pause)
        with self._changed:
            was_open = self._deadline == math.inf
            while True:
                if was_open and self._deadline < math.inf:
                    planned = (
                        allowed  # the run is ending: cut our own pause short, not the server's
                    )
                if planned >= self._deadline:
                    return False
                if (left := planned - time.monotonic()) <= 0:
                    return True
                self._changed.wait(min(left, 60))
