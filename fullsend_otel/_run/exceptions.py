"""What an exception that leaves a `with` block means for the run."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from traceback import walk_tb

from fullsend_otel._core.contract import Rank, Stop
from fullsend_otel._core.errors import CUT, NOT_SENT, NOT_SENT_HEADER, BudgetExhausted
from fullsend_otel._log import log
from fullsend_otel._run.children import Children
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.options import Options
from fullsend_otel._run.starting import Admission, start_run

# Their errors about a reply that was cut short, or about a child that was refused, bear no mark.
_MODEL_LIBRARIES = (
    *("agents.", "anthropic.", "claude_agent_sdk.", "google.genai.", "langchain", "langgraph."),
    *("litellm.", "openai.", "pydantic_ai.", "strands."),
)
_MAX_CAUSES = 20


@contextmanager
def started(options: Options) -> Iterator[LiveRun]:
    """A live run that is finished and closed when the block is left."""
    with closing(start_run(options, Admission(options))) as run:
        try:
            yield run
        except BaseException as error:
            finish(run, error)
            raise
        run.finish()


def finish(run: LiveRun, error: BaseException | None) -> bool:
    """End the run. Returns whether `error` was only a limit's refusal, which is no fault."""
    limit, fault = _limit_in(run, error) if error else "", ""
    if error and limit and not isinstance(error, BudgetExhausted):
        log.warning(f"caught {describe(error)}, which the stop at {limit} caused")
    elif error and not limit and not is_clean_exit(error):
        cancelled = _is_cancellation(error)
        fault = "cancelled" if cancelled else f"{describe(error)} was raised"
        stop = Stop("cancelled") if cancelled else Stop("error", fault)
        run.stop(stop._replace(rank=Rank.FINAL))
    run.finish(limit=limit, error=fault)
    return bool(limit)


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)


def describe(error: BaseException) -> str:
    # Never the message, which can quote a prompt or a key.
    return "cancelled" if _is_cancellation(error) else type(error).__name__


def _is_cancellation(error: BaseException) -> bool:
    """Ctrl-C, and the cancellation of asyncio, trio or any other framework."""
    return not isinstance(error, Exception | SystemExit | GeneratorExit)


def _limit_in(run: LiveRun, error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):  # from a task group
        limits = [_limit_in(run, each) for each in error.exceptions]
        return limits[0] if all(limits) else ""
    if isinstance(error, BudgetExhausted):
        return error.stop_reason if error.run_id == run.start.run_id else ""
    # Not by `__context__`: an error in the code that handles a refusal is a fault of its own.
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES if run.state.refused_by else 0):
        if not isinstance(cause, Exception):
            break
        if _comes_of_a_refusal(run, cause):
            return run.state.refused_by
        cause = cause.__cause__
    return ""


def _comes_of_a_refusal(run: LiveRun, error: Exception) -> bool:
    if f"{type(error).__module__}.".startswith(_MODEL_LIBRARIES):
        return True
    if isinstance(error, subprocess.CalledProcessError):
        calls = run.observer(Children).refused_calls
        return any(frame in calls for frame, _ in walk_tb(error.__traceback__))
    with suppress(Exception):  # The error's class is somebody else's.
        if NOT_SENT in str(error) or CUT in str(error):
            return True
        return NOT_SENT_HEADER in getattr(error, "response", error).headers  # type: ignore[union-attr]
    return False
