"""Decides when an agent that has reached a hard cap is sent a signal."""

from __future__ import annotations

import time
from collections.abc import Callable

from fullsend_otel._core import explain
from fullsend_otel._core.price import CAUTIOUS
from fullsend_otel._core.stop import Scope, Stop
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
        # When a limit was first seen to be reached, and the run's usage at that time.
        self._reached: tuple[float, Usage] | None = None
        self._refused_at = 0.0

    def pause(self) -> float:
        """Return the seconds that may pass, with no output, before `must_stop` is asked again."""
        if self._reached:
            return 0.01
        reads_files = self._iteration.runtime and not self._iteration.tally.is_proxied
        return 0.05 if reads_files and self._run.limits.act_in_flight else 0.5

    def must_stop(self, may_be_exiting: Callable[[], bool]) -> bool:
        """Return whether the agent is to be stopped at once for a limit."""
        self._run.poll()
        if self._stop_for_unpriced_tokens():
            return True
        usage = self._run.usage
        runtime = self._iteration.runtime
        if self._iteration.state.refused:
            # A request in flight may bring the last answer, so the wait starts only after it.
            if self._run.has_requests_in_flight or not self._refused_at:
                self._refused_at = time.monotonic()
            if time.monotonic() - self._refused_at > _PROXY_EXIT_SECONDS:
                return True
        if not self._run.room().reached:
            self._reached = None
            return False
        if self._reached is None:
            self._reached = time.monotonic(), usage
        since, usage_then = self._reached
        if self._iteration.tally.is_proxied and not self._iteration.tally.missed_by_proxy:
            grace = _PROXY_EXIT_SECONDS
        elif runtime is None:
            grace = _PLAIN_EXIT_SECONDS
        elif runtime.finished:
            grace = _EXIT_SECONDS
        else:
            grace = 0
        waited = time.monotonic() - since
        # A large program on a busy machine takes longer to exit than a small one to spend again.
        slow = runtime is None and waited < _EXIT_SECONDS
        if usage == usage_then and (waited < grace or (slow and may_be_exiting())):
            return False
        return bool(self._run.interrupt(self._iteration))

    def _stop_for_unpriced_tokens(self) -> bool:
        """Stop the run, and return True, if unpriced tokens may have cost more than is left.

        Tokens with no price are no spend, but must not run on for ever.
        """
        run = self._run
        state = self._iteration.state
        if not state.usage.unpriced_tokens:
            return False
        unpriced = (usage.tokens for usage in state.models.values() if usage.unpriced_tokens)
        room = run.room()
        cautious_usd = sum(map(CAUTIOUS.of_tokens, unpriced))
        exceeded = cautious_usd > room.usd > 0
        if exceeded:
            detail = explain.blind_cap(state.number, state.models)
            stop = Stop(room.dollar_limit, detail, explain.GIVE_A_PRICE, scope=Scope.REQUEST)
            run.stop(stop, self._iteration)
        return exceeded
