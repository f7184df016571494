"""Reads from fullsend's stdout what its files lack: above all, each validation's verdict."""

from __future__ import annotations

import re
import time

from fullsend_otel._core.state import IterationState
from fullsend_otel._core.text import spend_text
from fullsend_otel._fullsend.follower import Follower
from fullsend_otel._log import log
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._telemetry import spans

_STEP = re.compile(
    r"\s*[•✓✗→] (Creating sandbox: ([\w.-]+)$|Iteration 1 of|Running agent$|Running validation"
    r"|Validation passed|Validation failed|Run skipped by pre-script|Agent exceeded its budget)"
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Steps:
    """Follows the steps that fullsend prints, and makes a span of each validation."""

    def __init__(self, run: LiveRun, follower: Follower) -> None:
        # The last validation's result, "passed" or "failed".
        self.verdict = ""
        self.timed_out = False
        self._run = run
        self._follower = follower
        self._rest = b""
        # The iteration that is being validated, and when that began.
        self._validating: tuple[IterationState, int] | None = None

    def feed(self, data: bytes) -> None:
        """Read more of fullsend's stdout, which may end in the middle of a line."""
        *lines, rest = (self._rest + data).split(b"\n")
        self._rest = rest[:1000]
        for line in lines:
            if match := _STEP.match(_COLOUR.sub("", line[:1000].decode(errors="replace"))):
                self._take(step=match[1], sandbox=match[2])

    def _take(self, step: str, sandbox: str | None) -> None:
        """Act on one printed step. `sandbox` is the name of the one that it creates, if any."""
        run, follower = self._run, self._follower
        if sandbox:
            follower.sandbox.named(sandbox)
        follower.poll()
        if step == "Agent exceeded its budget":  # fullsend means its time, not its cost.
            self.timed_out = True
        elif follower.running and not self._validating:
            return  # The agent may have printed this line.
        elif step == "Iteration 1 of":
            follower.command.validates = True
        elif step == "Running agent" and not follower.upstream:
            follower.warn_of_missing_directory()
        elif step == "Run skipped by pre-script":
            run.note(skipped=not run.last)
        elif step == "Running validation" and not run.last:
            follower.warn_of_missing_directory()
        elif step == "Running validation" and run.last and not follower.running:
            follower.end_iteration()
            self._validating = run.last.state, time.time_ns()
        elif step.startswith("Validation") and self._validating:
            self.verdict = step.removeprefix("Validation ")
            iteration, start_ns = self._validating
            self._record(iteration, start_ns)
            self._validating = None  # The script's own output follows, and may look the same.

    def _record(self, iteration: IterationState, start_ns: int) -> None:
        """Emit the span of the validation that has just ended, and log its verdict."""
        failed = self.verdict == "failed"
        span = spans.validation_span(
            self._run.start,
            span_id=spans.new_id(),
            times=(start_ns, time.time_ns()),
            number=iteration.number,
            exit_code=1 if failed else 0,
            error="failed" if failed else "",
        )
        self._run.emit(span)
        cost = spend_text(iteration.usage.spend_usd, iteration.cost_source)
        log.info(f"iteration {iteration.number}: validation {self.verdict}; cost {cost}")
