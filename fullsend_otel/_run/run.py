from __future__ import annotations

import os
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

from opentelemetry.trace import TracerProvider

from fullsend_otel._config.prices import Prices, PricesArgument
from fullsend_otel._core.budget import Limits, amount, whole
from fullsend_otel._core.errors import BudgetExhausted
from fullsend_otel._run import options
from fullsend_otel._run.engine import Engine
from fullsend_otel._run.iteration import Iteration, describe, is_cancellation, is_clean_exit
from fullsend_otel._run.result import RunResult, result_of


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
        timeout_minutes: float | None = None,
        hard_cap: bool = False,
        warn_at: float = 0.8,
        steps: Iterable[Any] | None = None,
        model: str | None = None,
        runtime: str | None = None,
        prices: PricesArgument = None,
        budgets: str | os.PathLike[str] | None = None,
        work_item_id: str | int | None = None,
        labels: Mapping[str, object] | None = None,
        output_dir: str | os.PathLike[str] | Literal[False] | None = None,
        tracer_provider: TracerProvider | None = None,
        export_timeout: float | None = None,
    ) -> None:
        limits = Limits(
            0.0 if max_cost_usd is None else amount("max_cost_usd", max_cost_usd),
            0 if max_tokens is None else whole("max_tokens", max_tokens),
            0 if max_turns is None else whole("max_turns", max_turns),
            0 if max_tool_calls is None else whole("max_tool_calls", max_tool_calls),
            0 if max_iterations is None else whole("max_iterations", max_iterations, least=1),
            0.0 if timeout_minutes is None else amount("timeout_minutes", timeout_minutes),
            options.switch("hard_cap", hard_cap),
            options.warn_at(warn_at),
        )
        self._options = options.Options(
            name=options.text("name", name) or "agent",
            limits=limits,
            steps=options.steps(steps),
            model=options.text("model", model or ""),
            runtime=options.runtime(runtime),
            prices=Prices(prices),
            work_item_id=options.work_item(work_item_id),
            labels=options.labels(labels),
            output_dir=options.output_dir(output_dir),
            tracer_provider=tracer_provider,
            export_timeout=options.export_timeout(export_timeout),
        )
        self._options.budgets = options.budgets(budgets, self._options)
        self._started: Engine | None = None
        self._left_open: Iteration | None = None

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
        return cls(**harness.run_arguments() | given)

    @property
    def result(self) -> RunResult:
        """How the run ended or, inside its block, how it would end now."""
        engine = self._engine
        steps = self._options.steps or []
        return result_of(engine.books.start, engine.snapshot(), steps, engine.books.recorder.path)

    @property
    def remaining_usd(self) -> float | None:
        """What is left of the cap right now, or None if there is none."""
        return self._engine.remaining_usd()

    def iteration(self) -> Iteration:
        """Open the next iteration, for a `with` block. A refusal raises `BudgetExhausted`."""
        self._end_left_open()
        return Iteration(self._engine, self._engine.begin())

    def __iter__(self) -> Iterator[Iteration]:
        return _Loop(self)

    def __aiter__(self) -> AsyncIterator[Iteration]:
        return _Loop(self)

    def __enter__(self) -> Self:
        if self._started:
            raise RuntimeError("a Run is used once; make a new one")
        self._started = Engine(self._options)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        if self._engine.books.forked:
            return None
        try:
            return self._finish(error)
        finally:
            self._engine.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        import asyncio

        try:
            asyncio.get_running_loop()
        except RuntimeError:  # another framework, such as trio
            return self.__exit__(kind, error, traceback)
        if self._engine.books.forked:
            return None
        try:
            return self._finish(error)
        finally:
            # Other tasks go on while the collector answers.
            await asyncio.shield(asyncio.to_thread(self._engine.close))

    @property
    def _engine(self) -> Engine:
        if self._started is None:
            raise RuntimeError("the run has not started; use it as `with Run(...) as run:`")
        return self._started

    def _finish(self, error: BaseException | None) -> bool:
        """Returns whether `error` was only this run's refusal."""
        refusal = self._refusal_in(error)
        stop_reason = detail = ""
        if refusal:
            stop_reason = refusal.stop_reason
        elif error and is_cancellation(error):
            stop_reason = "cancelled"
        elif error and not is_clean_exit(error):
            stop_reason, detail = "error", f"{describe(error)} was raised"
        try:
            self._engine.finish(stop_reason, detail)
        finally:
            self._engine.books.tracing.leave()
        return refusal is not None

    def _refusal_in(self, error: BaseException | None) -> BudgetExhausted | None:
        if isinstance(error, BaseExceptionGroup):  # from a task group
            refusals = [self._refusal_in(each) for each in error.exceptions]
            return refusals[0] if all(refusals) else None
        ours = (
            isinstance(error, BudgetExhausted) and error.run_id == self._engine.books.start.run_id
        )
        return error if ours else None  # type: ignore[return-value]

    def _end_left_open(self) -> None:
        if self._left_open:
            self._left_open._end()
            self._left_open = None


class _Loop:
    """Not a generator: an async one is closed by another task, in another context."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._open: Iteration | None = None
        run._engine.max_iterations = run._engine.max_iterations or 1

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Iteration:
        run = self._run
        run._end_left_open()
        self._open = None
        if run._engine.verified:
            raise StopIteration
        try:
            self._open = run._left_open = run.iteration()
        except BudgetExhausted:
            raise StopIteration from None
        return self._open

    async def __anext__(self) -> Iteration:
        try:
            return next(self)
        except StopIteration:
            raise StopAsyncIteration from None

    def __del__(self) -> None:
        # `break`, `return` and exceptions all drop the iterator at once, in the caller's context.
        if self._open:
            self._open._leave()
