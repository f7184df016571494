"""Follows a running fullsend through its files and stdout, and holds it to our limits."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from fullsend_otel._core.errors import BudgetExhausted
from fullsend_otel._core.limits import DOLLAR_LIMITS
from fullsend_otel._core.state import IterationState
from fullsend_otel._core.stop import Scope
from fullsend_otel._core.text import spend_text
from fullsend_otel._fullsend.command import Command, find_launch
from fullsend_otel._fullsend.iterations import OutputAndTranscripts, complete
from fullsend_otel._fullsend.sandbox import Sandbox
from fullsend_otel._fullsend.upstream_run import (
    AlreadyOurs,
    GrowingOutput,
    UpstreamRun,
    recorded_in,
    stopped_by,
)
from fullsend_otel._log import log
from fullsend_otel._run.live import LiveRun
from fullsend_otel._run.live_iteration import LiveIteration
from fullsend_otel._sources import RUNTIMES
from fullsend_otel._sources.base import Invocation
from fullsend_otel._telemetry import spans

# --------------------------------------------------------------------------------------------------
# Follows a running fullsend: counts its iterations as ours, and holds them to our limits.

_HIDDEN = ".stopped"
_UNGATED = (
    "fullsend's agent does not start through our openshell, so its iterations cannot be checked "
    "before they start. They are still counted, and at a limit the sandbox is deleted, which loses "
    "its work and may come late"
)
_UNKNOWN_LAUNCH = (
    "the command with which fullsend starts its agent is not recognised. Its iterations are still "
    "checked before they start, and counted, but at a hard cap the sandbox is deleted, which loses "
    "its work"
)


class Follower:
    """Counts a running fullsend's iterations, and allows or refuses its calls of `openshell`.

    The caller holds one lock around every method.
    """

    def __init__(self, run: LiveRun, command: Command, sandbox: Sandbox) -> None:
        self.upstream: UpstreamRun | None = None
        # fullsend has started an agent without going through our `openshell`.
        self.ungated = False
        # When we deleted the sandbox at a limit, by `time.monotonic`.
        self.deleted_at = 0.0
        # fullsend has yet to ask for the repository that the last agent has worked on.
        self.download_is_due = False
        self.command = command
        self.sandbox = sandbox
        self._run = run
        self._earlier = set(command.output_dir.glob("*/"))
        # The number of the last iteration that fullsend wanted, allowed or not.
        self._number = 0
        self._requests_at_cap = 0
        self._output = GrowingOutput()
        self._copy: Path | None = None
        self._stops_itself = False
        self._timed_out = False
        self._hidden: list[Path] = []

    @property
    def running(self) -> LiveIteration | None:
        """The open iteration, if its agent has not ended."""
        current = self._run.current
        return current if current and not current.state.end_ns else None

    def decide(self, call: list[str]) -> list[str] | None:
        """Return the arguments for the real `openshell`, or None to refuse the call."""
        self.poll()
        if call[1] == "download":
            return call if self._may_download(Path(call[-1])) else None
        if self.sandbox.deleting:
            return None
        if call[1] != "exec" or self.ungated:
            return call
        launch = find_launch(call[-1])
        outputs = self.upstream.outputs if self.upstream else {}
        newest = max(outputs, default=0)
        if not launch:
            # Whatever it is called, the agent is the command for which fullsend opens this file.
            if newest <= self._number or not outputs[newest]:
                return call
            self._run.warnings.once(_UNKNOWN_LAUNCH)
        if iteration := self.running:  # fullsend falls back to another model.
            if self._run.limits.hard_cap and self._run.interrupt(iteration):
                return None
            if not iteration.state.usage.tokens.total:
                # The first model was not served. The output that said so may be overwritten unread.
                self._open_output(iteration, launch.argv if launch else [])
        elif not self._begin(max(newest, self._number + 1), launch.argv if launch else []):
            return None
        if self._copy or self._number not in outputs:
            self.warn_of_missing_directory()
            self._copy = self.sandbox.copy_output()
        flags = self._budget_flags(launch.argv[0]) if launch else ()
        self._stops_itself = bool(flags)
        return [*call[:-1], launch.with_flags(flags)] if launch and flags else call

    def poll(self) -> None:
        """Read what fullsend has written since the last call, and enforce the limits."""
        if upstream := self.upstream or self.find():
            self._follow(upstream)
        if iteration := self.running:
            self._read_output(iteration)
            if self._must_delete_sandbox(iteration):
                self._delete_sandbox()
        if self._run.must_end(Scope.RUN):
            self._delete_sandbox()

    def find(self, take_any: bool = False) -> UpstreamRun | None:
        """Look for fullsend's run directory among the new ones, and return it once it is known.

        Other runs may be writing to the same folder, and their sandboxes are not ours. With
        `take_any`, a directory need show no sign of being ours.
        """
        for path in self.new_directories():
            if self.upstream:
                break
            with suppress(AlreadyOurs, OSError):
                upstream = UpstreamRun(path, is_live=True)
                if self._is_ours(upstream) or take_any:
                    self.upstream = upstream
                    self.sandbox.named(path.name)
        return self.upstream

    def new_directories(self) -> set[Path]:
        """Return the folders that have appeared in fullsend's output folder since we started."""
        return set(self.command.output_dir.glob("*/")) - self._earlier

    def warn_of_missing_directory(self) -> None:
        """Warn, once, of what cannot be counted without fullsend's run directory."""
        self._run.warnings.once(
            f"fullsend's iterations are not found in {self.command.output_dir}, so only an agent "
            "that it starts through openshell is counted and capped, and its export counts twice"
        )

    def end_iteration(self) -> None:
        """End the open iteration, if any, and add what its transcripts and its span have."""
        self._agent_ended()
        if not (iteration := self._run.current):
            return
        span = self.upstream.trace.agents.get(self._number) if self.upstream else None
        complete(iteration, span, partial(self._run.charge, iteration))
        # An agent that timed out may go on spending unseen, so a hard cap allows no retry.
        no_retry = self._run.limits.hard_cap or self._run.limits.hit(self._run.usage)
        timed_out = self._timed_out or bool(stopped_by(span) == "timeout" and no_retry)
        self._run.end(iteration, exit_code=iteration.state.exit_code or 0, timed_out=timed_out)

    def hide_iterations(self, first: int) -> None:
        """Rename the folders of the iterations from `first` on, so that fullsend finds none.

        After its loop fullsend validates each folder again, even if it has been cancelled, and one
        with no work could pass.
        """
        self.end_iteration()
        if not (upstream := self.upstream):
            return
        for number in upstream.outputs:
            folder = upstream.path / f"iteration-{number}"
            if number >= first and folder not in self._hidden:
                folder.rename(folder.with_suffix(_HIDDEN))
                self._hidden.append(folder)

    def restore_hidden_iterations(self) -> None:
        """Give the folders that `hide_iterations` renamed their names back."""
        for folder in self._hidden:
            with suppress(OSError):
                folder.with_suffix(_HIDDEN).rename(folder)

    def _budget_flags(self, agent: str) -> Sequence[str]:
        """Return the flags, if it has any, that make `agent` stop itself at a hard cap."""
        if agent == "codex" and self._run.limits.act_in_flight:
            self._run.warnings.once(
                "Codex in a sandbox shows its usage only when an iteration ends, so the limits act "
                "only between iterations"
            )
        remaining = self._run.remaining_usd() if self._run.limits.hard_cap else None
        if not remaining:
            return ()
        # Claude Code compares with no tolerance, and ten times $0.10 is just under $1.
        return RUNTIMES[agent].with_budget([agent], remaining - 1e-9)[1:]

    def _may_download(self, destination: Path) -> bool:
        """Return whether fullsend may copy from the sandbox to `destination`.

        fullsend validates and publishes the repository only if it can download it.
        """
        upstream = self.upstream
        last = self._run.last
        if not (upstream and upstream.trace.spans):  # With spans, the agent's span marks its end.
            self._agent_ended()
        if last and last.runtime and last.runtime.out_of_budget and not self.command.validates:
            return False
        if upstream and destination.resolve().is_relative_to(upstream.path.resolve()):
            return True  # These are outputs, transcripts and logs.
        self.download_is_due = False
        if self.sandbox.deleting or self._run.barred:
            self.hide_iterations(first=self._number)
            return False
        return True

    def _is_ours(self, upstream: UpstreamRun) -> bool:
        start = self._run.start
        root = upstream.trace.root
        if upstream.path.name == self.sandbox.name or (root and root.parent_id == start.span_id):
            return True
        return upstream.trace.trace_id == start.trace_id and not start.parent_span_id

    def _follow(self, upstream: UpstreamRun) -> None:
        """Read the run directory again, and begin and end our iterations to match it."""
        run = self._run
        upstream.refresh()
        run.note(upstream_run=upstream.identity)
        has_sandbox = upstream.outputs or (upstream.trace.spans and not upstream.trace.root)
        if has_sandbox and not self.sandbox.has_asked:
            self._give_up_gating()
        for number in (n for n in upstream.iterations if n > self._number):
            self.end_iteration()
            if self.sandbox.deleting and not self.deleted_at:
                break  # The run is cancelled.
            recorded = recorded_in(upstream.trace.agents.get(number))
            if recorded.cost_usd or next(upstream.output(number), b""):
                self._give_up_gating()
            # If the sandbox is gone, fullsend may give up before it asks, but a retry was due.
            if self.ungated or self.deleted_at:
                self._begin(number, [])
        # Once fullsend has written metrics.json, its secret scan rewrites the output in place.
        if self._number in upstream.trace.agents or upstream.metrics:
            self._agent_ended()
            if (current := run.current) and current.runtime and current.runtime.finished:
                self.end_iteration()

    def _give_up_gating(self) -> None:
        self.ungated = True
        self._run.warnings.once(_UNGATED)

    def _begin(self, number: int, argv: list[str]) -> bool:
        """Begin fullsend's iteration `number` as one of ours. Return False if it is refused."""
        self.end_iteration()
        self._number = number
        self._copy = None
        try:
            iteration = self._run.begin()
        except BudgetExhausted:
            if self.ungated:
                self._delete_sandbox()
            return False
        self._open_output(iteration, argv)
        self.download_is_due = True
        return True

    def _open_output(self, iteration: LiveIteration, argv: list[str]) -> None:
        """Start to read the output of the agent that `argv` launches, from its first byte."""
        number = self._number
        self._output = GrowingOutput()
        iteration.stream = OutputAndTranscripts(
            Invocation(argv), lambda: self.upstream.transcripts(number) if self.upstream else []
        )
        iteration.stream.recognised = True  # The user cannot change the agent's flags.

    def _read_output(self, iteration: LiveIteration) -> None:
        path = self._copy or (self.upstream.outputs.get(self._number) if self.upstream else None)
        for chunk in self._output.new_chunks(path):
            self._run.feed(iteration, chunk)

    def _agent_ended(self) -> None:
        if iteration := self.running:
            self._read_output(iteration)
            iteration.stop_clock()

    def _must_delete_sandbox(self, iteration: LiveIteration) -> bool:
        """Return whether the agent must be stopped now, at its timeout or at a hard limit."""
        limits = self._run.limits
        usage = self._run.usage
        if iteration.is_late(limits):
            self._timed_out = True
            return True
        hit = limits.hit(usage) if limits.hard_cap else []
        if not hit or (iteration.runtime and iteration.runtime.finished):
            return False
        if self._stops_itself and set(hit) <= set(DOLLAR_LIMITS):
            # An agent that stops itself keeps its work and exact cost, so allow one more request.
            self._requests_at_cap = self._requests_at_cap or usage.requests
            if usage.requests == self._requests_at_cap:
                return False
        return bool(self._run.interrupt(iteration))

    def _delete_sandbox(self) -> None:
        self.deleted_at = self.deleted_at or time.monotonic()
        self.sandbox.delete()


# --------------------------------------------------------------------------------------------------
# Reads from fullsend's stdout what its files lack: above all, each validation's verdict.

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
