"""What an exception that leaves a `with` block means for the run."""

from __future__ import annotations

import inspect
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from traceback import walk_stack, walk_tb
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from fullsend_otel._core.errors import CUT, NOT_SENT, NOT_SENT_HEADER, BudgetExhausted
from fullsend_otel._core.run_events import RunEvent
from fullsend_otel._core.stop import Rank, Stop
from fullsend_otel._log import log
from fullsend_otel._run.live import LiveRun
from fullsend_otel._run.options import Options
from fullsend_otel._run.start import Admission, start_run

_MAX_CAUSES = 20
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
# For each run, the modules that were at work when its last HTTP request was sent, if that was a
# model request. Each is given by its globals.
_last_senders: WeakKeyDictionary[LiveRun, list[dict[str, Any]]] = WeakKeyDictionary()


def note_request(run: LiveRun, is_for_a_model: bool) -> None:
    """Take in that the calling code sends an HTTP request inside this run."""
    frames = walk_stack(inspect.currentframe()) if is_for_a_model else ()
    _last_senders[run] = [frame.f_globals for frame, _ in frames]


class LaterCommands:
    """Remembers the calls of `subprocess` that start a child after a run's refusal.

    Their failures are faults of their own, unlike that of a child which was running at the time.
    """

    def __init__(self, has_children: Callable[[], bool]) -> None:
        self.calls: set[FrameType] = set()
        self._has_children = has_children
        self._is_watching = False

    def start_at_refusal(self, event: RunEvent) -> None:
        """Listen to the run's events, and start to remember calls when one is a refusal."""
        if event.name == "interrupting" and self._has_children():
            self._is_watching = True
            _watchers().add(self)

    def close(self) -> None:
        """Stop remembering calls."""
        if self._is_watching:
            _watchers().discard(self)
            self.calls.clear()

    def was_running_at_refusal(self, error: subprocess.CalledProcessError) -> bool:
        """Return whether the call that has raised this error began before the refusal."""
        calls = _subprocess_calls(walk_tb(error.__traceback__))
        return self._is_watching and bool(calls) and self.calls.isdisjoint(calls)


@cache
def _watchers() -> WeakSet[LaterCommands]:
    """Return those who hear of each new child. The first call adds the audit hook for that."""
    watchers: WeakSet[LaterCommands] = WeakSet()

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "subprocess.Popen":
            with suppress(RuntimeError):  # An error here would keep the child from starting.
                for watcher in list(watchers):
                    watcher.calls |= _subprocess_calls(walk_stack(inspect.currentframe()))

    sys.addaudithook(audit)
    return watchers


def _subprocess_calls(frames: Iterator[tuple[FrameType, int]]) -> set[FrameType]:
    """Pick the calls of `subprocess` that start a child, wait for it and raise if it fails."""
    return {
        frame
        for frame, _ in frames
        if frame.f_globals is vars(subprocess) and frame.f_code.co_name in ("run", "check_call")
    }


@contextmanager
def started(options: Options) -> Iterator[LiveRun]:
    """Start a run that is finished and closed when the block is left."""
    with closing(start_run(options, Admission(options))) as run:
        try:
            run.wait_for_admission()
            yield run
        except BaseException as error:
            finish(run, error)
            raise
        run.finish()


def finish(run: LiveRun, error: BaseException | None, later: LaterCommands | None = None) -> bool:
    """End the run. Return whether `error` was only a limit's refusal, which is no fault."""
    limit = _limit_in(run, error, later) if error else ""
    fault = ""
    if later:
        later.close()
    if error and limit and not isinstance(error, BudgetExhausted):
        log.warning(f"caught {describe(error)}, which the stop at {limit} caused")
    elif error and _is_cancellation(error) and not limit:
        fault = "cancelled"
        run.stop(Stop("cancelled", rank=Rank.FINAL))
    elif error and not limit and not is_clean_exit(error):
        fault = f"{describe(error)} was raised"
        run.stop(Stop("error", fault, rank=Rank.FINAL))
    run.finish(limit=limit, error=fault)
    return bool(limit)


def is_clean_exit(error: BaseException) -> bool:
    """Return whether an exception only leaves the block, as `sys.exit(0)` does."""
    return isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)


def describe(error: BaseException) -> str:
    """Name an error for a span. Its message is left out, as it can quote a prompt or a key."""
    return "cancelled" if _is_cancellation(error) else type(error).__name__


def _is_cancellation(error: BaseException) -> bool:
    """Return whether it is Ctrl-C, or the cancellation of asyncio, trio or another framework."""
    return not isinstance(error, Exception | SystemExit | GeneratorExit)


def _limit_in(run: LiveRun, error: BaseException, later: LaterCommands | None) -> str:
    """Return the limit whose refusal has caused an error, if one has."""
    if isinstance(error, BaseExceptionGroup):  # from a task group
        limits = [_limit_in(run, each, later) for each in error.exceptions]
        return limits[0] if all(limits) else ""
    if isinstance(error, BudgetExhausted):
        return error.stop_reason if error.run_id == run.start.run_id else ""
    # Not by `__context__`: an error in the code that handles a refusal is a fault of its own.
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES if run.state.refused_by else 0):
        if not isinstance(cause, Exception):
            break
        if _carries_a_refusal(cause) or _came_with_a_refusal(run, cause, later, error):
            return run.state.refused_by
        cause = cause.__cause__
    return ""


def _came_with_a_refusal(
    run: LiveRun, error: Exception, later: LaterCommands | None, outermost: BaseException
) -> bool:
    """Return whether an error that bears no mark came at a time that ties it to the refusal.

    That is the failure of a child that was running then. Or it is an SDK's complaint about a reply
    that was cut short: an installed library's own error, which it raised after it had sent the
    run's last request.
    """
    if isinstance(error, subprocess.CalledProcessError):
        return later is not None and later.was_running_at_refusal(error)
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    if not (frames and outermost.__traceback__):
        return False
    senders = {
        _package(module)
        for module in _last_senders.get(run, ())
        if _INSTALLED.search(module.get("__file__") or "")
    }
    # The program that has the `with` block may be an installed one too.
    libraries = senders - {_package(outermost.__traceback__.tb_frame.f_globals)}
    return {type(error).__module__.partition(".")[0], _package(frames[-1].f_globals)} <= libraries


def _package(module_globals: dict[str, Any]) -> str:
    return str(module_globals.get("__name__")).partition(".")[0]


def _carries_a_refusal(error: Exception) -> bool:
    with suppress(Exception):  # The error's class is somebody else's.
        if NOT_SENT in str(error) or CUT in str(error):
            return True
        return NOT_SENT_HEADER in getattr(error, "response", error).headers  # type: ignore[union-attr]
    return False
