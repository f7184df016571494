"""Runs the agent for one iteration: counts, saves and shows its output, and ends it in time."""

from __future__ import annotations

import os
import subprocess
import termios
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Literal

from fullsend_otel._config.prices import preload_prices
from fullsend_otel._core import explain
from fullsend_otel._core.limits import DOLLAR_LIMITS
from fullsend_otel._core.stop import Rank, Scope, Stop, refusal
from fullsend_otel._core.text import dollars, printable, spend_text
from fullsend_otel._core.usage import CAUTIOUS, Usage
from fullsend_otel._log import log
from fullsend_otel._run.environment import agent_launch
from fullsend_otel._run.live import LiveRun
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._sources.base import (
    Invocation,
    PermanentFailure,
    ProgressLine,
    permanent_failure,
)
from fullsend_otel._sources.claude_launch import models_behind
from fullsend_otel._sources.launchers import launch_environment, with_words
from fullsend_otel._sources.loops import LOOP
from fullsend_otel._sources.stream import Stream, asks_no_model, runtime_of_command, wants_terminal
from fullsend_otel._stores.run_directory import OUTPUT
from fullsend_otel._supervision.console import STDOUT, Console
from fullsend_otel._supervision.process import Child, ChildContext, Exit, Replay, Signals
from fullsend_otel._supervision.tree import ProcessTree

if TYPE_CHECKING:
    from fullsend_otel._supervision.bypass import BypassWatch

# --------------------------------------------------------------------------------------------------
# Decides when an agent that has reached a hard cap is sent a signal.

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
        if not self._run.remaining().reached:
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
        remaining = run.remaining()
        cautious_usd = sum(map(CAUTIOUS.of_tokens, unpriced))
        exceeded = cautious_usd > remaining.usd > 0
        if exceeded:
            detail = explain.uncountable_iteration(state.number, state.models)
            stop = Stop(remaining.dollar_limit, detail, explain.GIVE_A_PRICE, scope=Scope.REQUEST)
            run.stop(stop, self._iteration)
        return exceeded


# --------------------------------------------------------------------------------------------------
# Prints `--progress`: a line for each message and tool call, and then the final answer.

_LINE_LENGTH = 160


class Narrator:
    """Prints an agent's steps as its output is read, each with the spend so far."""

    def __init__(self, stream: Stream, console: Console, spend: Callable[[], str]) -> None:
        self._stream = stream
        self._said = stream.narrate()
        self._console = console
        self._spend = spend
        self._fragments: list[str] = []
        self._answer = ""

    def show(self) -> None:
        """Show what has been said since the last call."""
        while self._said:
            self._show(self._said.pop(0))

    def finish(self, wrapped_up: bool) -> None:
        """Show the remaining steps, and then the agent's error or its final answer.

        If the agent was `wrapped_up` at a limit, its answer is shown in place of an error.
        """
        self.show()
        self._end_message()
        runtime = self._stream.runtime
        if runtime and self._stream.error and not (wrapped_up and self._answer):
            self._event(f"error: {runtime.error_text or runtime.error}")
        elif self._answer:
            for line in ("", *self._answer.strip().split("\n")):
                self._line(line)

    def _show(self, said: ProgressLine) -> None:
        if said.kind == "fragment":
            self._fragments.append(said.text)
            return
        if said.kind == "text":
            # In a known agent's output an empty line is only the remnant of an event.
            if said.text.strip() or not self._stream.recognised:
                self._line(said.text)
            return
        self._end_message()
        if said.kind == "tool":
            self._answer = ""
            self._event(f"tool: {said.text}")
            return
        self._answer = said.text
        if said.kind != "answer":
            self._event(f"says: {said.text}")

    def _end_message(self) -> None:
        """Show the fragments collected so far as one message."""
        text = "".join(self._fragments)
        self._fragments = []
        if text:
            self._show(ProgressLine("message", text))

    def _event(self, text: str) -> None:
        text = " ".join(text[: 100 * _LINE_LENGTH].split())
        cut = "..." if len(text) > _LINE_LENGTH else ""
        self._line(f"[{self._spend()}] {text[:_LINE_LENGTH]}{cut}")

    def _line(self, text: str) -> None:
        shown = printable(text.rstrip("\r").expandtabs(4))
        self._console.write(STDOUT, f"{shown}\n".encode(errors="replace"))


# --------------------------------------------------------------------------------------------------
# Leaves the terminal to an interactive agent.

_STDIN = 0


def at_terminal() -> bool:
    """Return whether our stdin and stdout are both a terminal."""
    return os.isatty(_STDIN) and os.isatty(STDOUT)


def with_flag_if_known(argv: Sequence[str], flag: str) -> Sequence[str]:
    """Add `flag` to a command, unless the command's `--help` runs and does not list it.

    An older release of the agent, or another of its subcommands, would refuse the flag.
    """
    if not flag:
        return argv
    with suppress(OSError, subprocess.TimeoutExpired):
        help_run = subprocess.run(
            with_words(argv, "--help"), input=b"", capture_output=True, timeout=20
        )
        if flag.encode() not in help_run.stdout:
            return argv
    return with_words(argv, flag)


@contextmanager
def handed_over(console: Console, signals: Signals) -> Iterator[None]:
    """Give the terminal to the agent for the block, and restore its modes afterwards.

    Ctrl-C is the agent's alone, and our own lines wait, as they would garble its screen.
    """
    with console.deferring_lines(), signals.ignoring_interrupts():
        modes = termios.tcgetattr(_STDIN)
        try:
            yield
        finally:
            with suppress(termios.error):  # An agent that is killed leaves the terminal raw.
                termios.tcsetattr(_STDIN, termios.TCSANOW, modes)


# --------------------------------------------------------------------------------------------------
# Runs the agent for one iteration: its output is counted, saved and shown.

# What goes to our stdout: the agent's own bytes, a line for each of its steps, or nothing.
Display = Literal["raw", "progress", "quiet"]
IDLE_SECONDS = 30.0
_NOTABLE_OVERSHOOT = 1.25
_OUTPUT_TAIL_BYTES = 400


class AgentProcess:
    """One iteration's agent: prepares its command, reads its output and stops it at a limit."""

    def __init__(
        self,
        run: LiveRun,
        iteration: LiveIteration,
        context: ChildContext,
        argv: Sequence[str],
        display: Display,
    ) -> None:
        may_spend = not asks_no_model(argv)
        # The runtime that the command starts directly. It is None for an agent behind a script,
        # which may have more to do after the agent's result.
        self._direct = runtime_of_command(argv) if may_spend else None
        self.interactive = display == "raw" and at_terminal() and wants_terminal(argv)
        run.is_attended = self.interactive
        # What the agent was told that it may spend. It goes by its own prices, so the proxy is
        # left to do that job where there is one.
        self._budget_usd = 0.0
        self._variables: dict[str, str] = {}
        if run.start.proxy and may_spend:
            argv, self._variables = agent_launch(run, argv)
            if self.interactive and self._direct:
                argv = with_flag_if_known(argv, self._direct.no_daemon_flag)
        elif run.limits.hard_cap and self._direct and not self.interactive:
            remaining = run.remaining_usd()
            # The agent counts at list prices, so what is left is put into those.
            model = Invocation(argv).model_argument(self._direct.name) or run.options.model
            share = max(map(run.options.prices.share_of_list, models_behind(model)))
            if remaining and share:
                with_budget = self._direct.with_budget(argv, remaining / share)
                if with_budget != argv:
                    argv = with_budget
                    self._budget_usd = remaining
        if run.limits.act_in_flight and self._direct and not run.start.proxy:
            preload_prices()  # or the agent would spend on while its first cost is priced
        self._run = run
        self._iteration = iteration
        self._context = context
        self._argv = argv
        self._display = display
        self._stream = run.open_stream(iteration, argv)
        self._interrupter = Interrupter(run, iteration)
        self._bypass: BypassWatch | None = None
        self._narrator = None
        if display == "progress":
            self._narrator = Narrator(self._stream, context.console, self._spend_so_far)
        self._output_tail = b""
        self._last_output_at = time.monotonic()
        self._error_when_idle = ""
        # Set for a command that stops itself at a dollar limit, and so needs no signal there.
        self.keeps_to_dollar_limits = False
        # The conversation that the command is to go on with, until it is seen whether it does.
        self.resumed_session = ""
        self.lost_conversation = False

    def start(self, env: Mapping[str, str], stdin: Replay) -> Child:
        """Start the agent's command. Raises `OSError` if it cannot be run."""
        # The agent writes to our stderr by itself, and must not get ahead of a warning about it.
        self._context.console.flush(give_up=lambda: True)
        # Python holds back what it prints to a pipe, so its costs would come only at its exit.
        env = {"PYTHONUNBUFFERED": "1", **env, **self._variables}
        return Child(self._context, self._argv, env, stdin, interactive=self.interactive)

    def wait(self, child: Child) -> Exit:
        """Count the agent's output until it exits or is stopped, and then end the iteration."""
        run = self._run
        iteration = self._iteration
        limits = run.limits
        with closing(run.capture(iteration, OUTPUT)) as capture:

            def on_output(data: bytes) -> None:
                self._read(data)
                capture.write(data)

            if run.start.proxy:
                from fullsend_otel._supervision.bypass import BypassWatch

                self._bypass = BypassWatch(
                    run, iteration, ProcessTree(child.pid, self._context.mark)
                )
            try:
                seconds = limits.timeout_minutes * 60
                if self.interactive:  # At a limit its requests are refused, and a person decides.
                    must_end = partial(run.must_end, Scope.AGENT)
                    with handed_over(self._context.console, self._context.signals):
                        ended = child.wait(on_output, seconds, must_end)
                else:
                    tick = partial(self._tick, child)
                    ended = child.wait(
                        on_output, seconds, must_stop=tick, pause=self._interrupter.pause
                    )
            finally:
                if self._bypass:
                    self._bypass.close()
                self._context.console.status("")
        run.feed(iteration, b"\n")  # the last line may have no end
        if not self.interactive:
            self._stop_if_in_another_conversation()
        if self._stopped_at_our_budget(ended) and not run.interrupt(iteration):
            limit = run.remaining().dollar_limit
            detail = f"the agent stopped itself at the {dollars(self._budget_usd)} left of {limit}"
            run.stop(refusal(limit, detail), iteration)
        if ended.stopped == "idle" and (runtime := self._stream.runtime):
            # What the agent makes of our signal does not change the result that it gave.
            runtime.error = self._error_when_idle
            runtime.finished = True
            ended = Exit(status=1 if runtime.error else 0, stopped=ended.stopped)
        if self._narrator:
            self._narrator.finish(iteration.state.wrapped_up)

        error = ""
        if ended.stopped == "cancelled":
            error = "cancelled"
        elif ended.status:
            error = f"exit status {ended.status}"
        timed_out = ended.stopped == "timeout"
        run.end(iteration, error, exit_code=-1 if timed_out else ended.status, timed_out=timed_out)
        cap = limits.max_cost_usd
        spent = run.state.usage.spend_usd
        if limits.hard_cap and 0 < cap * _NOTABLE_OVERSHOOT < spent:
            log.warning(
                f"spend was {dollars(spent - cap)} past the hard cap before it could be seen; "
                "the agent, and any script around it, must print usage as it goes"
            )
        return ended

    def session(self) -> str:
        """Return the id of the agent's conversation, if it is a known CLI and has had one."""
        if not self._direct:
            return ""
        env = launch_environment(self._argv, os.environ)
        since_ns = self._iteration.state.start_ns
        return self._reported_session or self._direct.session_in_files(self._argv, env, since_ns)

    @property
    def _reported_session(self) -> str:
        return self._stream.session or self._iteration.session_on_the_wire

    def _stop_if_in_another_conversation(self) -> None:
        """Stop the run if the agent was to go on with a conversation, and has begun another."""
        expected = self.resumed_session
        if expected and self._reported_session not in ("", expected):
            self.lost_conversation = True
            detail = "the agent began a new conversation, and did not go on with the stopped one"
            advice = "see that the agent still has that conversation, then resume again"
            stop = Stop("error", detail, advice, scope=Scope.RUN, rank=Rank.FINAL)
            self._run.stop(stop, self._iteration)
        if self._reported_session:
            self.resumed_session = ""  # Later, a person may well start another.

    def succeeded(self, ended: Exit) -> bool:
        """Return whether the agent finished its work, with no error and without being cut short."""
        if self._iteration.state.was_cut_short:
            return False
        runtime = self._stream.runtime
        # A signal that came as the agent was finishing has cost nothing.
        finished = runtime is not None and runtime.finished and not self._stream.error
        return not self._iteration.state.error or (
            ended == Exit(status=0, stopped="limit") and finished
        )

    def permanent_failure(self, ended: Exit) -> PermanentFailure | None:
        """Return the cause of the agent's failure, if it is one that a retry cannot mend."""
        if self._iteration.state.refused:
            return None  # the error is the proxy's refusal
        if (runtime := self._stream.runtime) and self._stream.error:
            return permanent_failure(runtime.error_text, runtime.resets_at)
        if self._direct and not self._stream.recognised and ended.status and not ended.stopped:
            return permanent_failure(self._output_tail.decode(errors="replace"))
        return None

    def _stopped_at_our_budget(self, ended: Exit) -> bool:
        """Return whether the agent stopped itself at the budget that we put in its command."""
        if not (self._budget_usd and self._direct):
            return False
        if runtime := self._stream.runtime:
            return runtime.out_of_budget
        return bool(ended.status) and self._direct.out_of_budget_text.encode() in self._output_tail

    def _read(self, data: bytes) -> None:
        """Count and show a chunk of the agent's output, and stop the run if the agent loops."""
        self._output_tail = (self._output_tail + data[-_OUTPUT_TAIL_BYTES:])[-_OUTPUT_TAIL_BYTES:]
        self._last_output_at = time.monotonic()
        if self._narrator:
            for line in data.splitlines(keepends=True):  # so that each shows the spend at its time
                self._run.feed(self._iteration, line)
                self._narrator.show()
        else:
            self._run.feed(self._iteration, data)
        if self._display == "raw":
            self._context.console.write(STDOUT, data)
        loop_detector = self._stream.loop_detector
        if (
            loop_detector
            and loop_detector.is_looping
            and not self._run.must_end(Scope.ALL_REQUESTS)
        ):
            self._run.stop(LOOP, self._iteration)

    def _tick(self, child: Child) -> str:
        """Refresh the status line, and return why the agent must stop: "limit", "idle" or ""."""
        console = self._context.console
        runtime = self._stream.runtime
        if console.live:
            console.status(self._status_line())
        # A hook's events, which come before the first request, may have an id of their own.
        if self._iteration.state.usage.tokens.total:
            self._stop_if_in_another_conversation()
        stops_itself = (
            self.keeps_to_dollar_limits and self._run.remaining().reached in DOLLAR_LIMITS
        )
        if self._run.must_end(Scope.ALL_REQUESTS) or (
            self._run.limits.hard_cap
            and not stops_itself
            and self._interrupter.must_stop(child.may_be_exiting)
        ):
            return "limit"
        if not console.has_room(STDOUT):
            self._last_output_at = time.monotonic()  # the agent is not silent: we are not reading
        silent = time.monotonic() - self._last_output_at >= IDLE_SECONDS
        if silent and self._direct and runtime and runtime.idle:
            log.warning(
                f"{runtime.name} gave its result {IDLE_SECONDS:g} s ago and has not exited, so it "
                "is stopped; its result stands"
            )
            self._error_when_idle = runtime.error
            return "idle"
        return ""

    def _spend_so_far(self) -> str:
        self._run.poll()
        so_far = self._run.result
        usd = so_far.spend_usd
        source = so_far.cost_source
        runtime = self._stream.runtime
        pending = runtime and runtime.usage_pending and not self._iteration.tally.is_proxied
        if pending:
            source = "unknown"
        return spend_text(usd, source) if usd else "no cost reported"

    def _status_line(self) -> str:
        number = self._iteration.state.number
        cap = self._run.limits.dollar_cap
        line = f"fullsend-otel: iteration {number}, {self._spend_so_far()} so far"
        if cap:
            line += f" of a {dollars(cap)} cap"
        return line
