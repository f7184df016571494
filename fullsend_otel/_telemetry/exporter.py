"""Delivers OTLP JSON lines from a thread of its own, so that no caller waits on the network."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from fullsend_otel._log import log
from fullsend_otel._telemetry.endpoint import NO_ANSWER, Endpoint, NotAccepted, Rejected
from fullsend_otel._telemetry.spans import read_trace
from fullsend_otel._waiting import BackgroundCall

_BATCH_BYTES = 2**20
_QUEUE_BYTES = 32 * 2**20
# A closing exporter gives the lines before the root span this long to get out of its way.
_HEAD_START_SECONDS = 0.5


class Exporter:
    """Queues the lines of a trace file, and sends them to a collector in batches.

    `on_accepted` is called with the position in the file up to which no line needs sending again.
    Unless it is `patient`, a closed exporter does not wait for a collector that is down to come
    back.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        on_accepted: Callable[[int], None] | None = None,
        patient: bool = False,
    ) -> None:
        self._endpoint = endpoint
        self._on_accepted = on_accepted
        self._patient = patient
        # Each line, with the position of its end in the trace file.
        self._queue: deque[tuple[bytes, int]] = deque()
        self._queued_bytes = 0
        self._changed = threading.Condition()
        self._deadline = math.inf
        # Why some lines were dropped, if any were.
        self._lost = ""
        # Why the current batch has not been accepted yet.
        self._delay_cause = NO_ANSWER
        # The warning to give if the collector rejected any spans.
        self.rejection = ""
        # True once it is known that more lines would fare no better.
        self.unreachable = False
        # The root span was accepted out of turn.
        self.root_is_ahead = False
        self._delivery = BackgroundCall(self._deliver_all, "fullsend-export")

    def submit(self, lines: bytes, end_position: int) -> None:
        """Queue whole lines, which end at `end_position` in the trace file."""
        with self._changed:
            position = end_position - len(lines)
            for line in lines.splitlines(keepends=True):
                position += len(line)
                self._queue.append((line, position))
            self._queued_bytes += len(lines)
            # The newest spans hold the totals, so the oldest are dropped.
            while self._queued_bytes > _QUEUE_BYTES:
                self._queued_bytes -= len(self._queue.popleft()[0])
                self._lost = self._lost or "it fell too far behind"
            self._changed.notify()

    def close(self, timeout: float, *, root_is_last: bool = False) -> str:
        """Wait for delivery, and return why some lines were not delivered, or "".

        With `root_is_last`, the last line is the root span. The alerts need that, so it overtakes
        lines that a slow collector holds up.
        """
        with self._changed:
            self._deadline = time.monotonic() + timeout
            self._changed.notify()
        root = self._take_held_up(timeout) if root_is_last else None
        root_failure = ""
        if root:
            root_line, root_end = root
            ahead = Exporter(self._endpoint)
            ahead.submit(root_line, root_end)
            root_failure = ahead.close(self._seconds_left())
            self.root_is_ahead = not (root_failure or ahead.rejection)
        try:
            self.unreachable = not self._delivery.result(self._seconds_left())
        except TimeoutError:
            self.unreachable = True
        except Exception as error:  # its message can quote a header
            self._delay_cause = f"the exporter raised {type(error).__name__}"
            self.unreachable = True
        failure = (self._delay_cause if self.unreachable else self._lost) or root_failure
        with self._changed:
            if root and self._on_accepted and not failure:
                self._on_accepted(root_end)
            self._on_accepted = None  # the caller's files may be closed by then
        if self.rejection:
            log.warning(self.rejection)
        return failure

    def _take_held_up(self, timeout: float) -> tuple[bytes, int] | None:
        """Take the last line out of the queue, if it is still there after a short wait.

        It is left there if the collector has failed or asked for a pause.
        """
        with suppress(Exception):
            self._delivery.result(min(_HEAD_START_SECONDS, timeout / 3))
        with self._changed:
            return self._queue.pop() if self._queue and self._delay_cause == NO_ANSWER else None

    def _seconds_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def _deliver_all(self) -> bool:
        """Send batches until closed and empty. Return False if it gave up on the collector."""
        from fullsend_otel._telemetry.sdk_exporters import connect

        post = connect(self._endpoint)
        while batch := self._next_batch():
            trace = read_trace(line for line, _ in batch)
            # After a line that was lost, the accepted position must not move on.
            gap = self._lost
            pause = 0.1
            while trace.spans:
                try:
                    post(trace)
                except Rejected as rejection:
                    self.rejection = self.rejection or (
                        f"the collector rejected {rejection.what} in trace {trace.trace_id} "
                        f"({self._endpoint.redact(rejection.reason) or 'it gave no reason'}); "
                        "to send them again, delete the file named delivered in the run's directory"
                    )
                except NotAccepted as failure:
                    self._delay_cause = failure.cause
                    pause = min(pause * 2, 10)
                    if failure.retry_after is None:
                        gap = self._lost = self._delay_cause
                    elif self._wait(min(failure.retry_after, 3600), pause, failure.down):
                        continue
                    else:
                        return False
                break
            with self._changed:
                self._delay_cause = NO_ANSWER
                if self._on_accepted and not gap:
                    self._on_accepted(batch[-1][1])
        return True

    def _next_batch(self) -> list[tuple[bytes, int]]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._deadline < math.inf)
            batch = []
            size = 0
            while self._queue and size < _BATCH_BYTES:
                batch.append(self._queue.popleft())
                size += len(batch[-1][0])
            self._queued_bytes -= size
            return batch

    def _wait(self, retry_after: float, pause: float, down: bool) -> bool:
        """Wait until the next try is due. Return False if there is to be none."""
        now = time.monotonic()
        with self._changed:
            if self._deadline == math.inf:
                # The end of the run cuts our own pause short, but not the collector's.
                self._changed.wait_for(lambda: self._deadline < math.inf, max(retry_after, pause))
                pause = 0
            elif down and not self._patient:
                return False
        due = now + max(retry_after, pause)
        if due >= self._deadline:
            return False
        time.sleep(max(0, due - time.monotonic()))
        return True
