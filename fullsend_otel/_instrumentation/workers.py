"""Takes the caller's run along to the work that it gives a thread, a pool or a process."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from opentelemetry import context

from fullsend_otel._nesting.protocol import ParentInfo
from fullsend_otel._run.context import here
from fullsend_otel._run.live import LiveRun
from fullsend_otel._run.options import Options
from fullsend_otel._run.start import start_worker, worker_options
from fullsend_otel._telemetry import tracing

# What a new process calls before its first work for a run.
SetUp = Callable[[], object]
# The run that this process last worked for, by the process's id.
_workers: dict[int, LiveRun] = {}


def start_thread(original: Any) -> None:
    """Wrap `Thread.start`, so that the thread is inside the caller's run."""
    if here():
        thread = original.__self__
        thread.run = partial(_call, context.get_current(), thread.run)
    original()


def submit_to_thread(original: Any, work: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    """Wrap a thread pool's `submit`, so that the work has its caller's context.

    That is done outside a run too, as the pool's thread may have been started inside one.
    """
    interpreters = sys.modules.get("concurrent.futures.interpreter")
    if interpreters and isinstance(original.__self__, interpreters.InterpreterPoolExecutor):
        if inside := here():  # Its workers share no object with us, and cannot load this package.
            inside.run.warnings.once(
                "model requests in an InterpreterPoolExecutor are not counted or capped"
            )
        return original(work, *args, **named)
    return original(partial(_call, context.get_current(), work), *args, **named)


def submit(set_up: SetUp, original: Any, /, *args: Any, **named: Any) -> Any:
    """Wrap a process pool's method that takes work, so that the work is inside the caller's run."""
    if (inside := here()) and args:
        args = (_Work(args[0], inside.run, set_up), *args[1:])
    elif inside and "func" in named:
        named["func"] = _Work(named["func"], inside.run, set_up)
    return original(*args, **named)


def start(set_up: SetUp, original: Any) -> None:
    """Wrap `Process.start`, so that the process is inside the caller's run."""
    process, inside = original.__self__, here()
    if not inside or "run" in vars(process):
        return original()  # type: ignore[no-any-return]
    process.run = _Work(process.run, inside.run, set_up)
    try:
        return original()  # type: ignore[no-any-return]
    finally:
        del process.run


class _Work:
    """Work with its run. A thread or a fork calls it as it is; another process gets it pickled."""

    def __init__(self, work: Callable[..., Any], run: LiveRun, set_up: SetUp) -> None:
        self._work, self._run, self._set_up = work, run, set_up
        self._context = context.get_current()

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        return _call(self._context, self._work, *args, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        self._run.listen_for_children()
        options, info = worker_options(self._run), self._run.info_for_children
        return _WorkElsewhere, (self._work, self._set_up, options, info)


class _WorkElsewhere:
    """Work that has come to another process, where it first joins its run."""

    def __init__(
        self, work: Callable[..., Any], set_up: SetUp, options: Options, info: ParentInfo
    ) -> None:
        self._work, self._set_up, self._options, self._info = work, set_up, options, info

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        worker = _workers.get(os.getpid())
        if not worker or worker.info.address != self._info.address:
            if worker and not worker.ended.is_set():
                worker.finish()
            self._set_up()
            worker = _workers[os.getpid()] = start_worker(self._options, self._info)
        return _call(tracing.context_inside(worker), self._work, *args, **named)


def _call(inside: context.Context, work: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    token = context.attach(inside)
    try:
        return work(*args, **named)
    finally:
        context.detach(token)
