"""The command's loop: agent, validation, and again while the run allows it."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from fullsend_otel._core.stop import Rank, Scope, Stop
from fullsend_otel._core.text import plural, spend_text
from fullsend_otel._core.usage import RunningTotal
from fullsend_otel._log import log
from fullsend_otel._run.environment import child_environment
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._run.options import Options
from fullsend_otel._sources.stream import background_mode, runtime_of_command, shows_usage
from fullsend_otel._supervision import diagnosis
from fullsend_otel._supervision.agent import AgentProcess, Display
from fullsend_otel._supervision.capture import Excerpt
from fullsend_otel._supervision.child import Child, Exit
from fullsend_otel._supervision.console import STDERR, Console
from fullsend_otel._supervision.runner import Runner
from fullsend_otel._supervision.stdin import Recording, Replay
from fullsend_otel._supervision.work_tree import WorkTree
from fullsend_otel._telemetry import spans

_RESUME_PROMPT = (
    b"\nThe budget has been raised, so you may use tools again. Go on from where you stopped.\n"
)


@dataclass
class Agent:
    """The agent's command, and how it is to be run and shown."""

    argv: Sequence[str]
    # The command from the second iteration on, if that is another.
    retry_argv: Sequence[str] = ()
    display: Display = "raw"
    # Why the command is not to be run. Its words may hold a secret, and are never repeated.
    refusal: str = ""
    # The conversation that the first iteration goes on with.
    session: str = ""
    # `argv` is a run of ours, which reports all its spend and stops itself at what is left.
    is_a_run: bool = False

    @property
    def shows_usage(self) -> bool:
        """Whether the command, and any retry command, is a known agent set to print its usage."""
        return all(shows_usage(argv) for argv in (self.argv, self.retry_argv) if argv)

    @property
    def background_mode(self) -> str:
        """The words, if any, by which either command hands its work to a background service."""
        return background_mode(self.argv) or background_mode(self.retry_argv)


@dataclass
class Validation:
    """The command that checks the agent's work after each iteration."""

    argv: Sequence[str]
    timeout_minutes: float
    # Whether its output goes to the next iteration's stdin.
    feedback: bool = False
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass
class StuckLimit:
    """How many iterations in a row may fail and leave the work tree as it was."""

    iterations: int
    work_tree: WorkTree = field(default_factory=WorkTree)


class Supervisor(Runner):
    """Runs the agent and its validation until an iteration succeeds or the run is stopped."""

    def __init__(
        self,
        options: Options,
        agent: Agent,
        validation: Validation | None,
        console: Console,
        stuck_limit: StuckLimit | None = None,
    ) -> None:
        super().__init__(options, console)
        options.prints = agent.display == "raw"
        self._agent = agent
        self._validation = validation
        self._stuck_limit = stuck_limit
        self._stdin = Recording(needed_again=options.limits.max_iterations > 1)
        self._feedback = b""
        self._feedback_file = os.devnull
        self._agent_status = 0
        self._stuck_iterations = 0
        self._last_agent: AgentProcess | None = None

    @property
    def session(self) -> str:
        found = self._last_agent.session() if self._last_agent else ""
        return found if re.fullmatch(r"\w[\w-]{0,200}", found) else self._agent.session

    def _work(self) -> int:
        run = self.live_run
        signals = self._context.signals
        self._context.console.may_hold_back = not run.limits.act_in_flight
        if refusal := self._agent.refusal:
            self._cannot_start = 2
            detail = f"the command is refused: {refusal}"
            run.stop(Stop("error", detail, advice="correct the command", rank=Rank.FINAL))
        elif run.start.proxy and not run.barred:
            log.info("reading model traffic through a local proxy; --no-proxy turns that off")
        for argv in (self._agent.argv, self._agent.retry_argv):
            diagnosis.warn_if_usage_is_hidden(run, argv)
        while not (signals.received or self._cannot_start):
            iteration = run.next_iteration()
            if not iteration:
                break
            self._iterate(iteration)
        if signals.received and not run.verified:
            run.stop(signals.cancellation())
        if run.result.outcome == "complete":
            return 0
        if self._validation:
            return 1
        return self._agent_status or 1

    def _iterate(self, iteration: LiveIteration) -> None:
        """Run one iteration: the agent, the validation, and the verdict on them."""
        run = self.live_run
        state = iteration.state
        validation = self._validation
        argv = self._agent.argv
        if state.number == 1 and self._agent.session and (runtime := runtime_of_command(argv)):
            argv = runtime.resuming(argv, self._agent.session)
            self._feedback = _RESUME_PROMPT
        elif state.number > 1 or run.start.resumes:
            argv = self._agent.retry_argv or argv
        agent = AgentProcess(run, iteration, self._context, argv, self._agent.display)
        if self._agent.is_a_run and argv is self._agent.argv:
            agent.keeps_to_dollar_limits = True
            run.charge(iteration, [RunningTotal(0.0)])  # If it reports nothing, it cost nothing.
        if mode := background_mode(argv):
            run.note_uncounted(iteration, f"{mode} hands its work to a service, which is not read")
        self._last_agent = agent
        stdin = Replay(self._stdin, b"" if agent.interactive else self._feedback)
        self._feedback = b""
        tree_before = self._work_tree_fingerprint()
        try:
            child = agent.start(self._env(iteration), stdin)
        except OSError as error:
            iteration.never_started = True
            status = self._failed_to_start(argv[0], error)
            run.end(
                iteration, f"a command could not be started: {error.strerror}", exit_code=status
            )
            return
        ended = agent.wait(child)
        self._agent_status = ended.status
        succeeded = agent.succeeded(ended)
        cancelled = bool(self._context.signals.received) or run.must_end(Scope.RUN)
        # What the validation writes, such as a log or a cache, is not the agent's work.
        unchanged = not cancelled and tree_before == self._work_tree_fingerprint()
        if stdin.feedback_lost and not ended.stopped:
            diagnosis.warn_of_lost_feedback(run, argv)

        verdict = "ok" if succeeded else state.error or "cut short"
        if validation and not cancelled:
            verdict = "" if succeeded else f"{verdict}, "
            problem = self._validate(iteration, validation)
            succeeded = not problem
            verdict += f"validation {problem or 'passed'}"
        elif validation:
            succeeded = False
        if not (validation and succeeded):
            diagnosis.warn_of_denied_tools(run, iteration, failed_validation=bool(validation))
        if succeeded:
            did = "gave its result" if ended.stopped == "idle" else "exited 0"
            run.judge(iteration, True, unchecked_how="" if validation else f"the agent {did}")
        elif dead_end := agent.dead_end(ended):
            detail = f"a retry cannot help the agent: {dead_end.cause}"
            run.stop(Stop("error", detail, dead_end.advice))
        else:
            diagnosis.stop_if_usage_was_hidden(run, iteration, argv)
            self._stop_if_stuck(unchanged and ended.stopped != "limit")
        cost = spend_text(state.usage.spend_usd, state.cost_source)
        log.info(
            f"iteration {state.number} of {run.limits.max_iterations or 1}: {verdict}; "
            f"cost {cost}, {state.duration_seconds:.1f} s"
        )

    def _work_tree_fingerprint(self) -> object:
        """Return the work tree's fingerprint, or None if the run has no stuck limit."""
        limit = self._stuck_limit
        if limit is None:
            return None
        return limit.work_tree.fingerprint(left_out=self.live_run.directory)

    def _stop_if_stuck(self, unchanged: bool) -> None:
        """Count a failed iteration, and stop the run if too many in a row changed nothing."""
        self._stuck_iterations = self._stuck_iterations + 1 if unchanged else 0
        if self._stuck_limit and self._stuck_iterations >= self._stuck_limit.iterations:
            tries = plural(self._stuck_iterations, "iteration")
            detail = f"the last {tries} failed and left the work tree as it was"
            self.live_run.stop(Stop("stuck", detail))

    def _validate(self, iteration: LiveIteration, validation: Validation) -> str:
        """Run the validation, and return what went wrong, or "" if it passed."""
        run = self.live_run
        excerpt = Excerpt()
        start_ns = time.time_ns()
        span_id = run.tracing.start("validation", start_ns)
        env = {
            # Tests that fake a service in their own process fail behind a proxy.
            **self._env(iteration, proxied=False),
            **validation.env,
            "TRACEPARENT": run.tracing.traceparent(span_id),
        }

        def on_output(data: bytes) -> None:
            capture.write(data)
            excerpt.add(data)
            self._context.console.write(STDERR, data)

        with closing(run.capture(iteration, "validation-feedback.txt")) as capture:
            try:
                child = Child(self._context, validation.argv, env, stdin=None)
            except OSError as error:
                ended = Exit(status=self._failed_to_start(validation.argv[0], error), stopped="")
            else:
                seconds = validation.timeout_minutes * 60
                ended = child.wait(on_output, seconds, lambda: run.must_end(Scope.RUN))
        stops = {"timeout": "timed out", "cancelled": "cancelled", "limit": "stopped"}
        problem = stops.get(ended.stopped, "")
        if not problem and ended.status:
            problem = f"failed (exit status {ended.status})"
        if ended.status in (126, 127) and not self._cannot_start:
            run.warnings.once(
                "the validation may be mistyped: its exit status is a shell's for a command "
                "that is not found or not executable. Retries are paid for all the same"
            )
        times = start_ns, time.time_ns()
        run.emit(
            spans.validation_span(
                run.start,
                span_id,
                times,
                number=iteration.state.number,
                exit_code=ended.status,
                error=problem,
            )
        )
        self._feedback_file = str(capture.path or os.devnull)
        if validation.feedback:
            self._feedback = (
                f"\nThe last validation {problem}. Its output:\n\n{excerpt.text()}".encode()
            )
        return problem

    def _env(self, iteration: LiveIteration, proxied: bool = True) -> dict[str, str]:
        env = child_environment(self.live_run, iteration, proxied=proxied)
        return {**env, diagnosis.FEEDBACK_FILE: self._feedback_file}
