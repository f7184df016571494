from __future__ import annotations

import time

from fullsend_otel._core.usage import Usage
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._run.live_run import LiveRun

_EXIT_SECONDS = 2.0
_PLAIN_EXIT_SECONDS = 0.1
# The proxy refuses further requests, so nothing is lost by waiting. Gemini CLI takes 8 s to exit.
_PROXY_EXIT_SECONDS = 10.0


class Interrupter:
    """Decides when the hard cap stops an agent.

    The usage that reaches a limit may come with the agent's result, and a signal should not fail
    finished work. So such an agent gets a moment to exit, which ends as soon as it uses more.
    """

    def __init__(self, run: LiveRun, iteration: LiveIteration) -> None:
        self._run = run
        self._iteration = iteration
        self._reached: tuple[float, Usage] | None = None
        self._refused_at = 0.0

    def must_stop(self) -> bool:
        self._run.poll()
        usage, runtime = self._run.usage, self._iteration.runtime
        if self._iteration.state.refused:
            self._refused_at = self._refused_at or time.monotonic()
            if time.monotonic() - self._refused_at > _PROXY_EXIT_SECONDS:
                return True
        if not self._run.room().reached:
            self._reached = None
            return False
        since, usage_then = self._reached = self._reached or (time.monotonic(), usage)
        grace = _PLAIN_EXIT_SECONDS if runtime is None else _EXIT_SECONDS if runtime.finished else 0
        if self._run.start.proxy and not self._iteration.tally.bypassed:
            grace = _PROXY_EXIT_SECONDS
        if usage == usage_then and time.monotonic() - since < grace:
            return False
        return bool(self._run.interrupt(self._iteration))
