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
    def __init__(self, run: LiveRun, follower: Follower) -> None:
        # The last validation's result, "passed" or "failed".
        self.verdict = ""
        self.timed_out = False
        self._run, self._follower, self._rest = run, follower, b""
        self._validating: tuple[IterationState, int] | None = None

    def feed(self, data: bytes) -> None:
        *lines, rest = (self._rest + data).split(b"\n")
        self._rest = rest[:1000]
        for line in lines:
            if match := _STEP.match(_COLOUR.sub("", line[:1000].decode(errors="replace"))):
                self._take(*match.groups())

    def _take(self, step: str, sandbox: str | None) -> None:
        run, follower = self._run, self._follower
        if sandbox:
            follower.sandbox.named(sandbox)
        follower.poll()
        if step == "Agent exceeded its budget":  # of time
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
            self._record(*self._validating)
            self._validating = None  # The script's own output follows, and may look the same.

    def _record(self, iteration: IterationState, start_ns: int) -> None:
        run, number, failed = self._run, iteration.number, self.verdict == "failed"
        times, error = (start_ns, time.time_ns()), "failed" if failed else ""
        run.emit(spans.validation_span(run.start, spans.new_id(), times, number, +failed, error))
        cost = spend_text(iteration.usage.spend_usd, iteration.cost_source)
        log.info(f"iteration {number}: validation {self.verdict}; cost {cost}")
