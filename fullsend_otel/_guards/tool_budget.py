"""A limit on the number and the rate of tool calls, for an agent loop in this process."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from fullsend_otel._core import run_events
from fullsend_otel._core.errors import ConfigError
from fullsend_otel._core.limits import amount, whole
from fullsend_otel._core.text import valid_unicode
from fullsend_otel._core.usage import Counts
from fullsend_otel._guards.tool_quota import ToolQuota
from fullsend_otel._run.context import announce_here, here


class ToolDecision(NamedTuple):
    """The answer of `ToolBudget.allow`, which is true if the call may go ahead.

    If it may not, give `reason` to the model as the tool's result.
    """

    allowed: bool
    reason: str = ""

    def __bool__(self) -> bool:
        return self.allowed


class ToolBudget:
    """Allows `max_calls` tool calls in all, and `rate=(calls, seconds)` in any window."""

    def __init__(
        self,
        max_calls: int | None = None,
        *,
        rate: tuple[int, float] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._quota = ToolQuota(0 if max_calls is None else whole("max_calls", max_calls))
        if rate is not None:
            if not (isinstance(rate, tuple | list) and len(rate) == 2 and amount("rate", rate[1])):
                raise ConfigError("rate must be (calls, seconds), with seconds above 0")
            calls = whole("rate", rate[0], least=1)
            self._quota = self._quota._replace(per_window=calls, window_seconds=float(rate[1]))
        self._clock = clock
        self._lock = threading.Lock()
        self._total = 0
        self._recent: list[float] = []

    def allow(self, tool: str = "") -> ToolDecision:
        """Count one call, unless it is denied. A denial adds a `fullsend.tool_denied` event."""
        with self._lock:
            now = self._clock()
            self._recent = self._quota.in_window(self._recent, now)
            denial = self._quota.denial(self._total, self._recent, now)
            if denial is None:
                self._total += 1
                self._recent.append(now)
        if denial is None:
            with suppress(RuntimeError, OSError):  # its run has ended, or is out of reach
                if inside := here():
                    inside.charge("tool budget", Counts(tool_calls=1))
            return ToolDecision(allowed=True)
        announce_here(run_events.tool_denied(valid_unicode(tool), denial.limit))
        return ToolDecision(allowed=False, reason=denial.reason)
