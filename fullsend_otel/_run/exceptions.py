"""What an exception that leaves a `with` block means for the run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

from fullsend_otel._core.contract import Rank, Stop
from fullsend_otel._core.errors import BudgetExhausted
from fullsend_otel._run.live_run import LiveRun
from fullsend_otel._run.options import Options
from fullsend_otel._run.starting import Admission, start_run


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
    limit = _limit_in(run, error) if error else ""
    fault = ""
    if error and not limit and not is_clean_exit(error):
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
    # An SDK or a framework makes an exception of its own out of a refused request.
    return run.state.refused_by if isinstance(error, Exception) else ""
