"""The command's loop: the agent, the validation, and again while the run allows it."""

from __future__ import annotations

import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing

import msgspec

from fullsend_otel._core.stop import Rank, Scope, Stop
from fullsend_otel._core.text import plural, spend_text
from fullsend_otel._core.usage import RunningTotal
from fullsend_otel._log import log
from fullsend_otel._run.environment import child_environment
from fullsend_otel._run.exceptions import started
from fullsend_otel._run.live import LiveRun
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._run.options import Options
from fullsend_otel._sources.base import Runtime
from fullsend_otel._sources.launchers import launched, works_elsewhere
from fullsend_otel._sources.stream import (
    background_mode,
    hiding_usage,
    runtime_of_command,
    shows_usage,
)
from fullsend_otel._supervision.agent import AgentProcess, Display
from fullsend_otel._supervision.console import STDERR, Console, HeldWarnings
from fullsend_otel._supervision.process import (
    Child,
    ChildContext,
    Exit,
    Recording,
    Replay,
    Signals,
    Watchdog,
    report_failed_start,
)
from fullsend_otel._supervision.work_tree import WorkTree
from fullsend_otel._telemetry import spans

# --------------------------------------------------------------------------------------------------
# The base class of the command's own loop and of the fullsend wrapper.


class Runner(ABC):
    """Starts a run, has a subclass do its work, and turns the outcome into an exit status."""

    live_run: LiveRun
    # Set once a person's session has started that is all of the run's work.
    held_warnings: HeldWarnings | None = None

    def __init__(self, options: Options, console: Console) -> None:
        self._options = options
        self._context = ChildContext(console, Signals(), Watchdog())
        # The exit status for a command that is refused or cannot be started, or else 0.
        self._cannot_start = 0
        self._timed_out = False

    @property
    def session(self) -> str:
        """The conversation that a later run may go on with."""
        return ""

    def run(self, begin: Callable[[LiveRun], None] | None = None) -> int:
        """Carry out the run, and return the command's exit status.

        `begin` is called once the run has started, and before any child does.
        """
        with closing(self._context.watchdog), started(self._options) as self.live_run:
            if begin:
                begin(self.live_run)
            status = self._work()
        state = self.live_run.state
        signal = self._context.signals.received
        self._timed_out = state.stop_reason == "timeout"
        if signal and state.stop_reason == "cancelled":
            return 128 + signal
        if state.outcome == "degraded":
            return 124
        return self._cannot_start or status

    def flush(self) -> None:
        """Wait for our output to be written: briefly after a timeout, and not after a signal."""
        self._context.flush(timed_out=self._timed_out)

    @abstractmethod
    def _work(self) -> int:
        """Run the children, and return the exit status to use if no limit or signal ends them."""

    def _failed_to_start(self, program: str, error: OSError) -> int:
        """Stop the run as a program could not be started, and return a shell's status for that."""
        self._cannot_start = report_failed_start(program, error)
        detail = f"a command could not be started: {error.strerror}"
        self.live_run.stop(Stop("error", detail, rank=Rank.FINAL))
        return self._cannot_start


# --------------------------------------------------------------------------------------------------
# Tells the user when an agent is set up so that money would be spent unseen or for nothing.

FEEDBACK_FILE = "FULLSEND_FEEDBACK_FILE"


def warn_if_usage_is_hidden(run: LiveRun, argv: Sequence[str]) -> None:
    """Warn if a known agent will not print its usage, and no proxy is there to count it."""
    already_warned = run.options.proxy_fault or background_mode(argv)
    if not (run.start.proxy or already_warned) and (runtime := hiding_usage(argv)):
        run.warnings.once(
            f"{runtime.name} will not print its usage, so its spend cannot be counted; "
            f"{_how_to_show(run, runtime)}"
        )


def stop_if_usage_was_hidden(run: LiveRun, iteration: LiveIteration, argv: Sequence[str]) -> None:
    """Stop the run if a cap could not count an iteration, as the agent printed no usage.

    Under a hard cap or a shared budget, each retry would get the whole remainder again.
    """
    state = iteration.state
    limit = run.counts_estimates
    runtime = hiding_usage(argv)
    seen = state.usage.spend_usd or state.usage.tokens.total or iteration.tally.metered_by
    # An agent that fails before its first request has not gone round the proxy.
    if limit and runtime and not seen and not (run.start.proxy and state.exit_code):
        cause = f"{runtime.name} did not print its usage"
        detail = f"the cap cannot count iteration {state.number}: {cause}"
        run.stop(Stop(limit, detail, f"{_how_to_show(run, runtime)}, then run again"))


def warn_of_denied_tools(run: LiveRun, iteration: LiveIteration, failed_validation: bool) -> None:
    """Warn if the agent was denied tools, or failed its validation while it could not write."""
    if not (runtime := iteration.runtime):
        return
    advice = f"to permit that, run it with {runtime.permission_flags}"
    if runtime.denied:
        tools = ", ".join(sorted(runtime.denied)[:5])
        run.warnings.once(f"{runtime.name} was denied its tools ({tools}); {advice}", kind="denied")
    elif runtime.read_only and failed_validation:
        run.warnings.once(f"{runtime.name} may not write any file; {advice}", kind="denied")


def warn_of_lost_feedback(run: LiveRun, argv: Sequence[str]) -> None:
    """Warn that the agent left its feedback unread, unless its command names the feedback file."""
    if any(FEEDBACK_FILE in word for word in argv):
        return
    advice = f'have it read stdin, or put "$(cat "${FEEDBACK_FILE}")" in the prompt of a script'
    if launched(argv)[0] == "codex":
        advice = "`codex exec resume` reads stdin only if its prompt is -"
    run.warnings.once(f"the agent did not read the feedback on its stdin; {advice}")


def _how_to_show(run: LiveRun, runtime: type[Runtime]) -> str:
    """Return advice on how to have this agent's usage counted."""
    other = "name its host with --proxy-host" if run.start.proxy else "give fullsend-otel --proxy"
    return f"run {runtime.name} with {runtime.output_flags}, or {other}"


# --------------------------------------------------------------------------------------------------
# Shortens a validation's output, for the agent's next prompt.

_FEEDBACK_HALF = 5 * 1024


class Excerpt:
    """The start and the end of a long output: a test runner's verdict comes last."""

    def __init__(self) -> None:
        self._head = self._tail = b""
        self._size = 0

    def add(self, data: bytes) -> None:
        """Take in the next bytes of the output."""
        room = _FEEDBACK_HALF - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-_FEEDBACK_HALF:]
        self._size += len(data)

    def text(self) -> str:
        """Return the start and the end, with a note of how many bytes are left out between them."""
        left_out = self._size - len(self._head) - len(self._tail)
        gap = f"\n[{left_out} bytes left out]\n".encode() if left_out else b""
        return (self._head + gap + self._tail).decode(errors="replace")


# --------------------------------------------------------------------------------------------------
# The command's loop: agent, validation, and again while the run allows it.


class Agent(msgspec.Struct):
    """The agent's command, and how it is to be run and shown."""

    argv: Sequence[str]
    # The command from the second iteration on, if that is another.
    retry_argv: Sequence[str] = ()
    display: Display = "raw"
    # Why the command is not to be run. Its words may hold a secret, and are never repeated.
    refusal: str = ""
    # The conversation that the first iteration goes on with.
    session: str = ""
    # What it is told there.
    resume_prompt: str = ""
    # `argv` is a run of ours, which reports all its spend and stops itself at what is left.
    is_a_run: bool = False

    @property
    def shows_usage(self) -> bool:
        """Whether the command, and any retry command, is a known agent set to print its usage."""
        return all(shows_usage(argv) for argv in (self.argv, self.retry_argv) if argv)

    @property
    def works_elsewhere(self) -> bool:
        """Whether either command starts its work in a container or on another machine."""
        return works_elsewhere(self.argv) or works_elsewhere(self.retry_argv)

    @property
    def background_mode(self) -> str:
        """The words, if any, by which either command hands its work to a background service."""
        return background_mode(self.argv) or background_mode(self.retry_argv)


class Validation(msgspec.Struct):
    """The command that checks the agent's work after each iteration."""

    argv: Sequence[str]
    timeout_minutes: float
    # Whether its output goes to the next iteration's stdin.
    feedback: bool = False
    env: Mapping[str, str] = msgspec.field(default_factory=dict)


class StuckLimit(msgspec.Struct):
    """How many iterations in a row may fail and leave the work tree as it was."""

    iterations: int
    work_tree: WorkTree = msgspec.field(default_factory=WorkTree)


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
        agent = self._last_agent
        found = agent.session() if agent and not agent.lost_conversation else ""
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
            warn_if_usage_is_hidden(run, argv)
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
            self._feedback = os.fsencode(runtime.as_input(argv, self._agent.resume_prompt))
        elif state.number > 1 or run.start.resumes:
            argv = self._agent.retry_argv or argv
        agent = AgentProcess(run, iteration, self._context, argv, self._agent.display)
        if state.number == 1:
            agent.resumed_session = self._agent.session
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
            child = agent.start(self._env(iteration, argv), stdin)
        except OSError as error:
            iteration.never_started = True
            status = self._failed_to_start(argv[0], error)
            run.end(
                iteration, f"a command could not be started: {error.strerror}", exit_code=status
            )
            return
        if agent.interactive and not validation and run.limits.max_iterations <= 1:
            self.held_warnings = HeldWarnings()
        ended = agent.wait(child)
        self._agent_status = ended.status
        succeeded = agent.succeeded(ended)
        cancelled = bool(self._context.signals.received) or run.must_end(Scope.RUN)
        # What the validation writes, such as a log or a cache, is not the agent's work.
        unchanged = not cancelled and tree_before == self._work_tree_fingerprint()
        if stdin.feedback_lost and not ended.stopped:
            warn_of_lost_feedback(run, argv)

        verdict = "ok" if succeeded else state.error or "cut short"
        if validation and not cancelled:
            verdict = "" if succeeded else f"{verdict}, "
            problem = self._validate(iteration, validation)
            succeeded = not problem
            verdict += f"validation {problem or 'passed'}"
        elif validation:
            succeeded = False
        if not (validation and succeeded):
            warn_of_denied_tools(run, iteration, failed_validation=bool(validation))
        if succeeded:
            did = "gave its result" if ended.stopped == "idle" else "exited 0"
            run.judge(iteration, True, unchecked_how="" if validation else f"the agent {did}")
        elif permanent_failure := agent.permanent_failure(ended):
            detail = f"a retry cannot help the agent: {permanent_failure.cause}"
            run.stop(Stop("error", detail, permanent_failure.advice))
        else:
            stop_if_usage_was_hidden(run, iteration, argv)
            self._stop_if_stuck(unchanged and ended.stopped != "limit")
        if succeeded and state.number == 1 and not state.error:
            return  # The run's summary follows, and says the same.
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
            **self._env(iteration, validation.argv, proxied=False),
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
                "the validation may be mistyped: it exited as a shell does when a command is not "
                "found or not executable. The retries still cost money"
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

    def _env(
        self, iteration: LiveIteration, argv: Sequence[str], proxied: bool = True
    ) -> dict[str, str]:
        env = child_environment(self.live_run, iteration, proxied=proxied, argv=argv)
        return {**env, FEEDBACK_FILE: self._feedback_file}
