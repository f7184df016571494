"""What an exception that leaves a `with` block means for the run."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from typing import Any
from weakref import WeakSet

from fullsend_otel._core.announcements import Announcement
from fullsend_otel._core.errors import CUT, NOT_SENT, NOT_SENT_HEADER, BudgetExhausted
from fullsend_otel._core.stop import Rank, Stop
from fullsend_otel._log import log
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.options import Options
from fullsend_otel._run.starting import Admission, start_run

# Their errors about a reply that was cut short, or about a child that was refused, bear no mark.
_MODEL_LIBRARIES = (
    *("agents.", "anthropic.", "claude_agent_sdk.", "google.genai.", "langchain", "langgraph."),
    *("litellm.", "openai.", "pydantic_ai.", "strands."),
)
_MAX_CAUSES = 20


class LaterCommands:
    """Remembers the commands that are started after a run's refusal.

    Their failures are faults of their own, unlike that of a child which was running at the time.
    """

    def __init__(self, has_children: Callable[[], bool]) -> None:
        self._has_children = has_children
        # None until the refusal.
        self._commands: list[list[str]] | None = None

    def start_at_refusal(self, event: Announcement) -> None:
        """Listen to the run's events, and start to remember commands when one is a refusal."""
        if event.name == "interrupting" and self._has_children():
            self._commands = []
            _watchers().add(self)

    def add(self, command: Any) -> None:
        """Take in a command that is being started."""
        if self._commands is not None:
            self._commands.append(_words(command))

    def close(self) -> None:
        """Stop remembering commands."""
        if self._commands is not None:
            _watchers().discard(self)

    def may_have_been_refused(self, command: Any) -> bool:
        """Return whether a command that has failed was started before the refusal."""
        if self._commands is None:
            return False
        words = _words(command)  # A shell's own words come before them.
        return not any(later[-len(words) :] == words for later in self._commands)


@cache
def _watchers() -> WeakSet[LaterCommands]:
    """Return those who hear of each new child. The first call adds the audit hook for that."""
    watchers: WeakSet[LaterCommands] = WeakSet()

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "subprocess.Popen":
            with suppress(Exception):  # An error here would keep the child from starting.
                for watcher in list(watchers):
                    watcher.add(arguments[1])

    sys.addaudithook(audit)
    return watchers


def _words(command: Any) -> list[str]:
    is_one_word = isinstance(command, str | bytes | os.PathLike) or not command
    return [str(word) for word in ([command] if is_one_word else command)]


@contextmanager
def started(options: Options) -> Iterator[LiveRun]:
    """Start a run that is finished and closed when the block is left."""
    with closing(start_run(options, Admission(options))) as run:
        try:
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
        if _comes_of_a_refusal(cause, later):
            return run.state.refused_by
        cause = cause.__cause__
    return ""


def _comes_of_a_refusal(error: Exception, later: LaterCommands | None) -> bool:
    if f"{type(error).__module__}.".startswith(_MODEL_LIBRARIES):
        return True
    if isinstance(error, subprocess.CalledProcessError):
        return later is not None and later.may_have_been_refused(error.cmd)
    with suppress(Exception):  # The error's class is somebody else's.
        if NOT_SENT in str(error) or CUT in str(error):
            return True
        return NOT_SENT_HEADER in getattr(error, "response", error).headers  # type: ignore[union-attr]
    return False
