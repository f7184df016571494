"""The command's loop: agent, validation, and again while the `Run` allows it."""

from __future__ import annotations

import errno
import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from msgspec.structs import replace

from fullsend_otel._core.text import dollars, spend_text
from fullsend_otel._log import log
from fullsend_otel._run.exceptions import started
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.options import Options
from fullsend_otel._run.result import RunResult
from fullsend_otel._sources.stream import runtime_of_command
from fullsend_otel._stores.run_directory import OUTPUT
from fullsend_otel._supervision.capture import Capture, Excerpt
from fullsend_otel._supervision.child import Child, ChildContext, Exit
from fullsend_otel._supervision.console import STDERR, STDOUT, Console
from fullsend_otel._supervision.guard import Guard
from fullsend_otel._supervision.interrupter import Interrupter
from fullsend_otel._supervision.signals import Signals
from fullsend_otel._supervision.stdin import Recording, Replay
from fullsend_otel._telemetry import spans

_NOTABLE_OVERSHOOT = 1.25
_OURS = ("FULLSEND_RUN_DIR", "FULLSEND_REMAINING_USD")
# This run books all that its children spend, and the store's URL holds a password.
_SHARED_BUDGETS = ("FULLSEND_OTEL_BUDGETS", "FULLSEND_OTEL_STORE")


@dataclass
class Validation:
    argv: Sequence[str]
    timeout_minutes: float
    feedback: bool = False
    env: Mapping[str, str] = field(default_factory=dict)


class Supervisor:
    _run: LiveRun

    def __init__(
        self,
        options: Options,
        argv: Sequence[str],
        validation: Validation | None,
        console: Console,
        quiet: bool,
    ) -> None:
        self._options = options
        self._argv = argv
        self._validation = validation
        self._quiet = quiet
        self._context = ChildContext(console, Signals(), Guard())
        self._stdin = Recording(needed_again=options.limits.max_iterations > 1)
        self._feedback = b""
        self._feedback_file = os.devnull
        self._agent_status = self._cannot_start = 0

    @property
    def result(self) -> RunResult:
        return self._run.result

    def run(self) -> int:
        """Returns the command's exit status."""
        signals = self._context.signals
        with closing(self._context.guard), started(self._options) as run:
            self._run, run.prints_output = run, not self._quiet
            while not (signals.received or self._cannot_start) and (each := run.next_iteration()):
                self._iterate(each)
            if signals.received and not run.verified:
                run.abort("cancelled", f"cancelled by {signal.Signals(signals.received).name}")
        result = run.result
        if result.stop_reason == "cancelled":
            return 128 + signals.received
        if result.outcome == "failed":
            return self._cannot_start or (0 if self._validation else self._agent_status) or 1
        return 124 if result.outcome == "degraded" else 0

    def flush(self) -> None:
        """Wait for our readers, as any program does, unless the job is being ended."""
        signals, started = self._context.signals, time.monotonic()
        timed_out = self._run.result.stop_reason == "timeout"
        self._context.console.flush(
            lambda: bool(signals.received) or (timed_out and time.monotonic() - started > 2)
        )

    def _iterate(self, iteration: LiveIteration) -> None:
        run = self._run
        try:
            ended = self._run_agent(iteration)
        finally:
            self._context.console.status("")
        if ended is None:
            return
        state, stream, timed_out = iteration.state, iteration.stream, ended.stopped == "timeout"
        self._agent_status = ended.status
        status = f"exit status {ended.status}" if ended.status else ""
        error = "cancelled" if ended.stopped == "cancelled" else status
        run.end(iteration, error, exit_code=-1 if timed_out else ended.status, timed_out=timed_out)

        cap, spent = run.limits.max_cost_usd, run.state.usage.spend_usd
        if run.limits.hard_cap and 0 < cap * _NOTABLE_OVERSHOOT < spent:
            log.warning(
                f"spend was {dollars(spent - cap)} past the hard cap before it could be seen; "
                "the agent, and any script around it, must print usage as it goes"
            )

        # A signal that came as the agent was finishing has cost nothing.
        finished = stream and stream.runtime and stream.runtime.finished and not stream.error
        succeeded = not state.error or (ended == (0, "limit") and finished)
        verdict = "ok" if succeeded else state.error
        if self._validation and not self._context.signals.received:
            verdict = "" if succeeded else f"{verdict}, "
            problem = self._validate(iteration, self._validation)
            succeeded, verdict = not problem, f"{verdict}validation {problem or 'passed'}"
        elif self._validation:
            succeeded = False
        if succeeded:
            run.judge(iteration, verified=True)
        cost = spend_text(state.usage.spend_usd, state.cost_source)
        log.info(
            f"iteration {state.number} of {run.limits.max_iterations or 1}: {verdict}; "
            f"cost {cost}, {state.duration_seconds:.1f} s"
        )

    def _run_agent(self, iteration: LiveIteration) -> Exit | None:
        run, console = self._run, self._context.console
        argv, limits = self._argv, run.limits
        remaining, runtime = run.remaining_usd(), runtime_of_command(argv)
        if limits.hard_cap and runtime and remaining:
            argv = runtime.with_budget(argv, remaining)
        run.open_stream(iteration, argv)
        try:
            child = Child(
                self._context, argv, self._env(iteration), Replay(self._stdin, self._feedback)
            )
        except OSError as error:
            iteration.never_started = True
            status = self._failed_to_start(argv[0], error)
            run.end(
                iteration, f"a command could not be started: {error.strerror}", exit_code=status
            )
            return None

        def on_output(data: bytes) -> None:
            run.feed(iteration, data)
            capture.write(data)
            if not self._quiet:
                console.write(STDOUT, data)

        def must_stop() -> bool:
            if console.live:
                console.status(self._status_line(iteration))
            return limits.hard_cap and interrupter.must_stop()

        interrupter = Interrupter(run, iteration)
        with closing(Capture(run.recorder, iteration.state.number, OUTPUT)) as capture:
            poll_seconds = 0.01 if limits.hard_cap else 0.25
            return child.wait(on_output, limits.timeout_minutes * 60, must_stop, poll_seconds)

    def _validate(self, iteration: LiveIteration, validation: Validation) -> str:
        """Returns what went wrong, or nothing if it passed."""
        run, excerpt, start_ns = self._run, Excerpt(), time.time_ns()
        span_id = run.tracing.start("validation", start_ns)
        env = {
            **self._env(iteration),
            **validation.env,
            "TRACEPARENT": run.tracing.traceparent(span_id),
        }

        def on_output(data: bytes) -> None:
            capture.write(data)
            excerpt.add(data)
            self._context.console.write(STDERR, data)

        with closing(
            Capture(run.recorder, iteration.state.number, "validation-feedback.txt")
        ) as capture:
            try:
                child = Child(self._context, validation.argv, env, None)
            except OSError as error:
                ended = Exit(self._failed_to_start(validation.argv[0], error), "")
            else:
                ended = child.wait(on_output, validation.timeout_minutes * 60)
        problem = {"timeout": "timed out", "cancelled": "cancelled"}.get(ended.stopped, "")
        problem = problem or (f"failed (exit status {ended.status})" if ended.status else "")
        if ended.status in (126, 127) and not self._cannot_start:
            run.warnings.once(
                "the validation may be mistyped: its exit status is a shell's for a command "
                "that is not found or not executable. Retries are paid for all the same"
            )
        times = start_ns, time.time_ns()
        run.emit(
            spans.validation_span(
                run.start, span_id, times, iteration.state.number, ended.status, problem
            )
        )
        self._feedback_file = str(capture.path or os.devnull)
        if validation.feedback:
            self._feedback = (
                f"\nThe last validation {problem}. Its output:\n\n{excerpt.text()}".encode()
            )
        return problem

    def _failed_to_start(self, program: str, error: OSError) -> int:
        self._cannot_start = 127 if error.errno == errno.ENOENT else 126
        log.error(f"cannot start {program}: {error.strerror}")
        self._run.abort("error", f"a command could not be started: {error.strerror}")
        return self._cannot_start

    def _env(self, iteration: LiveIteration) -> dict[str, str]:
        withheld = (*_OURS, *_SHARED_BUDGETS) if self._options.budgets else _OURS
        inherited = {name: value for name, value in os.environ.items() if name not in withheld}
        return {
            **inherited,
            **self._run.env(iteration),
            "FULLSEND_FEEDBACK_FILE": self._feedback_file,
        }

    def _status_line(self, iteration: LiveIteration) -> str:
        run = self._run
        usage, cap = run.usage, run.limits.dollar_cap
        source = replace(run.state, usage=usage).cost_source
        spend = spend_text(usage.spend_usd, source) if usage.spend_usd else "no cost reported"
        return f"fullsend-otel: iteration {iteration.state.number}, {spend} so far" + (
            f" of a {dollars(cap)} cap" if cap else ""
        )
