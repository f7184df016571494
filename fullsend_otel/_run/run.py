"""`Run`, the library's way in: a `with` block around a capped loop."""

from __future__ import annotations

import contextvars
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from fullsend_otel._config.prices import PricesArgument
from fullsend_otel._run import exceptions
from fullsend_otel._run.iteration import Entered, Iteration
from fullsend_otel._run.live import LiveRun
from fullsend_otel._run.options import read_options
from fullsend_otel._run.result import RunResult
from fullsend_otel._run.start import Admission, start_run
from fullsend_otel._waiting import in_asyncio

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")


class Run:
    """A capped, traced loop of tries at one piece of work. Use it in a `with` block.

    Loop over it, or open each iteration with `iteration()`. A limit that is None or 0 is
    unlimited, except that a `for` loop makes one iteration unless `max_iterations` is given.
    `output_dir=False` writes no run directory. Bad arguments raise `ConfigError`.
    """

    def __init__(
        self,
        name: str = "agent",
        *,
        max_cost_usd: float | Decimal | None = None,
        max_iterations: int | None = None,
        max_tokens: int | None = None,
        max_turns: int | None = None,
        max_tool_calls: int | None = None,
        max_plan_percent: float | None = None,
        timeout_minutes: float | None = None,
        hard_cap: bool = True,
        warn_at: float = 0.8,
        wrap_up: bool = True,
        steps: Iterable[Any] | None = None,
        model: str | None = None,
        runtime: str | None = None,
        prices: PricesArgument = None,
        budgets: str | os.PathLike[str] | None = None,
        work_item_id: str | int | None = None,
        labels: Mapping[str, object] | None = None,
        output_dir: str | os.PathLike[str] | Literal[False] | None = None,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        export_timeout: float | None = None,
        notify: str | Sequence[str] | None = None,
        proxy: bool = False,
        proxy_hosts: Iterable[str] | None = None,
    ) -> None:
        self._options = read_options(locals())
        self._started: _Loops | None = None

    @classmethod
    def from_harness(
        cls,
        path: str | os.PathLike[str],
        *,
        fullsend_dir: str | os.PathLike[str] | None = None,
        **overrides: Any,
    ) -> Self:
        """Take the name and limits from a fullsend harness. Arguments of `Run` outrank them."""
        from fullsend_otel._config.harness import load_harness

        harness = load_harness(Path(path), Path(fullsend_dir) if fullsend_dir else None)
        given = {key: value for key, value in overrides.items() if value is not None}
        return cls(**harness.run_arguments(given))

    @property
    def result(self) -> RunResult:
        """How the run ended or, inside its block, how it would end now."""
        return self._loops.run.result

    @property
    def remaining_usd(self) -> float | None:
        """What is left of the cap right now, or None if there is none."""
        return self._loops.run.remaining_usd()

    def iteration(self) -> Iteration:
        """Open the next iteration, for a `with` block. A refusal raises `BudgetExhausted`."""
        loops = self._loops
        loops.end_open_iteration()
        return Iteration(Entered(loops.run, loops.run.begin()))

    def __iter__(self) -> Iterator[Iteration]:
        return _Loop(self._loops)

    def __aiter__(self) -> AsyncIterator[Iteration]:
        return _Loop(self._loops)

    def __enter__(self) -> Self:
        self._require_unused()
        self._started = _Loops(start_run(self._options, Admission(self._options)))
        try:
            self._loops.run.wait_for_admission()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        run = self._loops.run
        if run.forked:
            return None
        try:
            return exceptions.finish(run, error, self._loops.later_commands)
        finally:
            run.close()

    async def __aenter__(self) -> Self:
        import asyncio

        if not (in_asyncio() and Admission.may_block(self._options)):
            return self.__enter__()
        self._require_unused()
        admitting = _in_a_thread(partial(Admission, self._options))
        try:
            admission = await asyncio.wrap_future(admitting)
        except asyncio.CancelledError:
            admitting.add_done_callback(_give_up)
            raise
        self._started = _Loops(run := start_run(self._options, admission))
        try:
            if run.is_waiting:
                await asyncio.wrap_future(_in_a_thread(run.wait_for_admission))
        except asyncio.CancelledError as error:
            await self.__aexit__(type(error), error, error.__traceback__)
            raise
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        import asyncio

        run = self._loops.run
        if run.forked or not in_asyncio():
            return self.__exit__(kind, error, traceback)
        try:
            return exceptions.finish(run, error, self._loops.later_commands)
        finally:
            # Other tasks go on while the collector answers.
            await asyncio.shield(asyncio.to_thread(run.close))

    @property
    def _loops(self) -> _Loops:
        if self._started is None:
            raise RuntimeError("the run has not started; use it as `with Run(...) as run:`")
        return self._started

    def _require_unused(self) -> None:
        if self._started:
            raise RuntimeError("a Run is used once; make a new one")


def _in_a_thread(work: Callable[[], T]) -> Future[T]:
    """Do `work` in a new thread. Runs that wait would fill a pool, which others need to end."""
    from concurrent.futures import ThreadPoolExecutor

    own_thread = ThreadPoolExecutor(1, "fullsend-admission")
    future = own_thread.submit(contextvars.copy_context().run, work)
    own_thread.shutdown(wait=False)
    return future


def _give_up(admitting: Future[Admission]) -> None:
    if not admitting.cancelled() and not admitting.exception():
        threading.Thread(target=admitting.result().give_up, name="fullsend-admission").start()


class _Loops:
    """A live run, and the iteration that its last `for` loop opened."""

    def __init__(self, run: LiveRun) -> None:
        self.run = run
        self.open: Entered | None = None
        self.later_commands = exceptions.LaterCommands(lambda: bool(run.info_for_children.address))
        run.listen(self.later_commands.start_at_refusal)

    def end_open_iteration(self) -> None:
        """End the iteration that the last `for` loop opened, if it is still open."""
        if self.open:
            self.open.end()
            self.open = None


class _Loop:
    """The iterator of a `for` loop over a run.

    It is no generator, as an async one is closed by another task, in another context.
    """

    def __init__(self, loops: _Loops) -> None:
        self._loops = loops
        self._open: Entered | None = None

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Iteration:
        loops = self._loops
        loops.end_open_iteration()
        self._open = None
        if (iteration := loops.run.next_iteration()) is None:
            raise StopIteration
        self._open = loops.open = Entered(loops.run, iteration)
        return Iteration(self._open)

    async def __anext__(self) -> Iteration:
        try:
            return next(self)
        except StopIteration:
            raise StopAsyncIteration from None

    def __del__(self) -> None:
        # `break`, `return` and exceptions all drop the iterator at once, in the caller's context.
        if self._open:
            self._open.leave()
