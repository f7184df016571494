"""Runs `fullsend run` to its end, as one run of ours."""

from __future__ import annotations

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from fullsend_otel._core.explain import UNCHECKED
from fullsend_otel._core.stop import Rank, Scope, Stop, by_outer_run
from fullsend_otel._core.usage import MissingUsage
from fullsend_otel._fullsend.command import Command
from fullsend_otel._fullsend.follower import Follower, Steps
from fullsend_otel._fullsend.iterations import unshown
from fullsend_otel._fullsend.sandbox import Sandbox
from fullsend_otel._fullsend.upstream_run import STOP, StopNote, Watched, ending
from fullsend_otel._run.environment import child_environment
from fullsend_otel._run.live import LiveRun
from fullsend_otel._run.options import Options
from fullsend_otel._stores.files import replace_file, socket_folder
from fullsend_otel._supervision.console import STDOUT, Console
from fullsend_otel._supervision.process import Child, Recording, Replay
from fullsend_otel._supervision.supervisor import Runner

_POLL_SECONDS = 0.02
# How long fullsend gets to notice that its sandbox has been deleted.
_GRACE_SECONDS = 3


class Wrapper(Runner):
    """Runs fullsend as a child process, and holds its iterations to the run's limits."""

    def __init__(self, options: Options, command: Command, console: Console, quiet: bool) -> None:
        super().__init__(options, console)
        self._command = command
        self._quiet = quiet
        options.prints = False
        # A limit or a person has barred an iteration that fullsend wanted.
        self._was_barred = False
        console.may_hold_back = False  # That would stop fullsend's recording, not its agent.
        self._lock = threading.Lock()
        self._exited = threading.Event()
        # Why fullsend could not be followed, if it could not.
        self._fault = ""

    def run(self, begin: Callable[[LiveRun], None] | None = None) -> int:
        """Run fullsend, and leave a stop note in its run directory if we stopped it."""
        status = super().run(begin)
        run = self.live_run
        upstream = self._follower.upstream
        state = run.state
        if upstream and (self._was_barred or state.interrupted or self._sandbox.deleting):
            note = StopNote(
                format_version=1,
                stop_reason=state.stop_reason,
                detail=run.result.reason,
                iterations=state.iterations,
                over_budget=state.over_budget,
                unchecked=state.unchecked,
            )
            with suppress(OSError):  # Only a later import needs this file.
                replace_file(upstream.path / STOP, msgspec.json.encode(note) + b"\n")
        return status

    def _work(self) -> int:
        run = self.live_run
        folder = socket_folder()
        try:
            self._sandbox = Sandbox(folder)
            self._follower = Follower(run, self._command, self._sandbox)
            self._steps = Steps(run, self._follower)
            if limit := run.remaining().reached:
                run.stop(by_outer_run(Stop(limit, rank=Rank.BARRED)))
            barred = run.barred or self._context.signals.received
            status = 124 if barred else self._run_fullsend(folder)
            if not self._cannot_start:
                self._conclude(status)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        if self._fault and not status:
            return 1
        return status

    def _run_fullsend(self, folder: Path) -> int:
        """Run fullsend with `folder` first on its PATH, and return its exit status."""
        signals = self._context.signals
        status = 128  # After an unexpected error, fullsend counts as killed.
        env = child_environment(self.live_run)
        env["PATH"] = f"{folder}{os.pathsep}{env.get('PATH', os.defpath)}"
        thread = threading.Thread(target=self._follow, name="fullsend-follow", daemon=True)
        thread.start()
        try:
            stdin = Replay(Recording(needed_again=False), feedback=b"")
            child = Child(self._context, self._command.argv, env, stdin)
            status = child.wait(
                self._on_output, timeout_seconds=0, must_stop=self._must_stop, pause=lambda: 0.1
            ).status
        except OSError as error:
            status = self._failed_to_start(self._command.argv[0], error)
        finally:
            self._exited.set()
            thread.join()
            self._follower.restore_hidden_iterations()
            # fullsend has deleted the sandbox itself if it has ended with 0 or 1.
            left = bool(signals.received) or (status > 1 and not self._command.keeps_sandbox)
            self._sandbox.close(delete=left, seconds=1.5 if signals.received else 60)
        return status

    @contextmanager
    def _following(self) -> Iterator[None]:
        """Hold the follower's lock, and delete the sandbox if the block raises.

        After any fault the spend cannot be counted, so the cap would not hold.
        """
        with self._lock:
            try:
                yield
            except Exception as error:
                cause = getattr(error, "strerror", None) or type(error).__name__
                self._fault = f"fullsend was stopped, as it could not be followed: {cause}"
                self._sandbox.delete()

    def _follow(self) -> None:
        """Answer fullsend's calls of `openshell` and poll its files, until it has exited.

        This runs in a thread, because fullsend needs our answers while it is being stopped too.
        """
        while not self._exited.is_set():
            called = self._sandbox.wait_for_call(_POLL_SECONDS)
            with self._following():
                if self._context.signals.received:
                    self._sandbox.delete()
                if called:
                    self._sandbox.answer(self._follower.decide)
                self._follower.poll()

    def _on_output(self, data: bytes) -> None:
        if not self._quiet:
            self._context.console.write(STDOUT, data)
        with self._following():
            self._steps.feed(data)

    def _must_stop(self) -> bool:
        """Return whether to signal fullsend. It usually ends by itself once its sandbox is gone.

        If the run has been stopped, this first hides the work that has passed no validation.
        """
        follower = self._follower
        if not self._sandbox.delete_ended:
            return False
        is_overdue = time.monotonic() - follower.deleted_at > _GRACE_SECONDS
        if self._fault or follower.ungated or (follower.running and is_overdue):
            return True
        if not self.live_run.must_end(Scope.RUN):
            return False
        if follower.download_is_due and not is_overdue:
            return False  # Until then fullsend writes to the folder, which would undo the hiding.
        if self._steps.verdict != "passed":
            with self._following():
                follower.hide_iterations(first=1)
        return True

    def _conclude(self, status: int) -> None:
        """Count what fullsend's totals add, and give the run its stop reason."""
        run = self.live_run
        follower = self._follower
        verdict = self._steps.verdict
        with self._following():
            # A run that succeeded has made a directory, so if only one is new, that is the one.
            take_any = status == 0 and len(follower.new_directories()) == 1
            if found := follower.find(take_any):
                found.is_live = False
            follower.poll()
            follower.end_iteration()
        upstream = follower.upstream
        last = run.last.state if run.last else None
        if upstream and (totals := upstream.metrics):
            run.note(over=totals.over_budget)  # fullsend may have a cap of its own.
            if missed := unshown(totals, run.usage, run.state, rounding=1e-6):
                run.charge(None, missed)
        elif not (upstream or last or run.state.skipped) and (status == 0 or self._sandbox.name):
            follower.warn_of_missing_directory()
            run.charge(None, [MissingUsage("fullsend's iterations were not found")])
        run.note(skipped=bool(upstream and upstream.trace.skipped))
        watched = Watched(exit_status=status, verdict=verdict, timed_out=self._steps.timed_out)
        reason, detail = ending(upstream, last, watched)
        unchecked = reason == "verified" and not (detail or verdict or self._command.validates)
        if unchecked:
            detail = f"fullsend succeeded{UNCHECKED}"
        self._was_barred = run.barred
        limited = run.barred or (last and last.stopped_by)  # Then the run knows its ending.
        if self._fault:
            run.stop(Stop("error", self._fault, rank=Rank.FINAL))
        elif self._context.signals.received and reason != "verified":
            run.stop(self._context.signals.cancellation())
        elif run.must_end(Scope.RUN) and reason != "verified":
            return
        elif reason in ("verified", "timeout") or verdict == "passed" or not limited:
            run.stop(Stop(reason, detail, rank=Rank.FINAL, unchecked=unchecked))
